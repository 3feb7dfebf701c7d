"""What has broken instrumentation tools before."""

import json
import re
import subprocess

import pytest
from support import PROGRAMS, WORKLOADS, cli, line_of

from instrument.platforms.cuda.sdk import find_cuda

SOURCE, PROBING, HEAVY = (
    PROGRAMS / f"{name}.cu" for name in ("regressions", "probing_hooks", "heavy_hooks")
)
READ = "read shared={} root=1.4142135"  # the float nearest to the root of 2
WRITE = "write shared={} lanes=00000001 odd=00000000"


@pytest.mark.parametrize("flags", ["-O3", "-O3 -g", "-O0 -g"])
def test_hooks_in_hard_places(cuda, flags):
    program = cuda.build(SOURCE, hooks=PROBING, flags=flags.split())

    def lines(case):
        return program.run(case).assert_clean().stdout.splitlines()

    assert lines("twice") == [READ.format(0), READ.format(0), WRITE.format(0), "4 8 4"]
    assert lines("spaces") == [
        *(WRITE.format(1), WRITE.format(0), READ.format(1), READ.format(0), WRITE.format(0)),
        "11 4 4",
    ]
    assert sorted(lines("diverged")) == [
        "1 4 4",
        "write shared=0 lanes=11111111 odd=00000000",
        "write shared=0 lanes=eeeeeeee odd=aaaaaaaa",
    ]
    assert lines("by value") == [WRITE.format(0), "42 4 4"]


def test_template_kernels_with_two_lambdas(cuda):
    run = cuda.run(SOURCE, tools=["count"], flags=["-O3"], arguments=["lambdas"]).assert_clean()
    assert run.stdout == "-11 -11 4\n"
    assert sorted((row.access, row.count) for row in run.report.sites) == [
        *(("read", 2), ("read", 32), ("write", 2), ("write", 32))
    ]
    assert len({row.kernel for row in run.report.sites}) == 2


def test_stale_attributes_of_optimised_ir_do_not_drop_a_hook(tmp_path):
    (source := tmp_path / "in.ll").write_text("""target triple = "nvptx64-nvidia-cuda"
        define internal i32 @peek(ptr readonly captures(none) %at) noinline #0 {
          %value = load i32, ptr %at
          ret i32 %value
        }
        define ptx_kernel void @k(ptr %at) memory(argmem: read) {
          %first = call i32 @peek(ptr %at) #0
          %second = call i32 @peek(ptr %at) #0
          ret void
        }
        attributes #0 = { nounwind willreturn nosync memory(argmem: read) }""")
    for tool, calls in (("none", 0), ("count", 2)):
        cli("opt", "--tool", tool, source, "-o", tmp_path / "out.ll")
        assert len(re.findall("call .*@peek", (tmp_path / "out.ll").read_text())) == calls


def test_a_full_block_still_launches(cuda):
    run = cuda.run(SOURCE, hooks=HEAVY, flags=["-O3"], arguments=["full"]).assert_clean()
    assert run.stdout == "0 1 1023\n"


def registers(ptx, kernel, folder):
    (folder / "in.ptx").write_text(ptx)
    command = [find_cuda().program("ptxas"), "-v", "-arch=sm_90", "in.ptx", "-o", "out"]
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return int(re.search(rf"{kernel}.*?Used (\d+) registers", said.stderr, re.DOTALL)[1])


def test_initcheck_leaves_a_small_kernel_its_full_occupancy(tmp_path):
    options = ["--tool=initcheck", "--arch=sm_90", "--keep", tmp_path]
    cli("build", *options, "-O3", WORKLOADS / "triad.cu", "-o", tmp_path / "program")
    ptx = (tmp_path / "triad.sm_90.ptx").read_text()
    assert registers(ptx, "_Z5triad", tmp_path) <= 65536 // 2048


def test_what_ptxas_is_given(tmp_path):
    """Needs no GPU: ptxas itself says how many registers and how much stack a kernel takes."""
    options = ["--hooks", HEAVY, "--tool=count", "--arch=sm_90", "--keep", tmp_path]
    cli("build", *options, "-O3", SOURCE, "-o", tmp_path / "program")
    ptx = (tmp_path / "regressions.sm_90.ptx").read_text()

    capped, free = (
        registers(text, "full_block", tmp_path) for text in (ptx, re.sub(r"\.maxnreg \d+", "", ptx))
    )
    assert capped <= 65536 // 1024 < free
    assert "by_value" in ptx
    assert "__local_depot" not in ptx


def test_ptxas_is_kept_from_packing_a_seventh_bit_into_predicates(tmp_path):
    source = tmp_path / "vote.ll"
    source.write_text("""target triple = "nvptx64-nvidia-cuda"
        define ptx_kernel void @k(ptr %out, i32 %key) {
          %bit = and i32 %key, 64
          %is_set = icmp ne i32 %bit, 0
          %lanes = call i32 @llvm.nvvm.vote.ballot.sync(i32 -1, i1 %is_set)
          store i32 %lanes, ptr %out
          ret void
        }""")
    for tool, is_hidden in (("none", False), ("count", True)):
        cli("opt", f"--tool={tool}", source, "-o", tmp_path / "vote.ptx")
        ptx = (tmp_path / "vote.ptx").read_text()
        assert bool(re.search(r"ld\.const.*seventh_bits", ptx)) == is_hidden


def test_a_macro_with_a_common_name_leaves_the_implicit_headers_alone(cuda, tmp_path):
    source = tmp_path / "macros.cu"
    source.write_text(
        "__global__ void k() { printf(TEXT, TWICE(N), uc); }\n"
        "#ifdef GONE\n#error\n#endif\n"
        "int main() { k<<<1, 1>>>(); return cudaDeviceSynchronize(); }\n"
    )
    flags = ["-DN=21", "-D", "uc", "-DTWICE(x)=2*x", '-DTEXT="%d %d"', "-DGONE", "-UGONE"]
    assert cuda.run(source, flags=flags).stdout == "42 1"


def test_scoped_minima_and_maxima_of_unsigned_numbers(cuda, tmp_path):
    source = tmp_path / "extremes.cu"
    source.write_text("""
        __device__ unsigned long long wide[2] = {5, 5};
        __global__ void k() {
          __shared__ unsigned narrow[2];
          narrow[0] = narrow[1] = 5;
          unsigned old = atomicMax_block(narrow, 0x80000000u);
          atomicMin_block(narrow + 1, 0x80000000u);
          atomicMax_system(wide, 1ull << 63), atomicMin_system(wide + 1, 1ull << 63);
          printf("%u %x %x %llx %llx", old, narrow[0], narrow[1], wide[0], wide[1]);
        }
        int main() { k<<<1, 1>>>(); return cudaDeviceSynchronize(); }""")
    run = cuda.run(source, tools=["count"])
    assert run.stdout == "5 80000000 5 8000000000000000 5"
    assert sum(row.count for row in run.report.sites if row.access == "atomic") == 4


def test_a_launch_through_a_handle_is_checked(cuda):
    source = PROGRAMS / "handles.cu"
    run = cuda.run(source, tools=["memcheck", "racecheck"])
    run.assert_finding("out-of-bounds", line=line_of(source, "// overruns"))
    run.assert_finding("data-race", line=line_of(source, "// races"))
    assert run.report.complete, run


@pytest.mark.gpu
def test_a_launch_by_the_driver_is_checked_or_incomplete(cuda):
    source = PROGRAMS / "handles.cu"
    run = cuda.run(source, tools=["memcheck", "racecheck"], flags=["-DDRIVER"])
    run.assert_finding("out-of-bounds", line=line_of(source, "// overruns"))
    assert ["racecheck" in reason for reason in run.report.reasons] == [True], run


# Six levels fit the default stack of 1 KB, of which racecheck's own state would take most.
RECURSIVE = """
__device__ __noinline__ int descend(int* data, int level) {
  volatile int own[12];
  own[level] = data[level];
  return level ? descend(data, level - 1) * 2 + own[level] : 0;
}
extern "C" __global__ void deep(int* data, int levels) {
  __syncwarp();
  __threadfence();
  atomicAdd(data + 8, descend(data, levels));
}
extern "C" __global__ void flat(int* data) { data[threadIdx.x] = 1; }
int main(int count, char**) {
  int *data, total = 0;
  cudaMalloc(&data, 9 * sizeof(int));
  flat<<<1, 9>>>(data);
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  if (count > 1) cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
  deep<<<1, 32, 0, cudaStreamPerThread>>>(data, 5);
  if (count > 1) {
    cudaStreamEndCapture(cudaStreamPerThread, &graph);
    cudaGraphInstantiate(&executable, graph);
    cudaGraphLaunch(executable, cudaStreamPerThread);
  }
  cudaMemcpy(&total, data + 8, sizeof total, cudaMemcpyDefault);
  printf("%d", total);
}
"""


@pytest.mark.parametrize("arguments", [[], ["captured"]], ids=["launched", "captured"])
@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_hooks_leave_a_recursive_kernel_its_stack(cuda, level, arguments):
    program = cuda.build(RECURSIVE, tools=["racecheck"], flags=[level])
    assert program.run(*arguments).assert_clean().stdout == str(1 + 32 * (2**5 - 1))


def test_the_site_table_names_the_kernels_that_recurse(tmp_path):
    launching = "__global__ void again(int n) { if (n) again<<<1, 1>>>(n - 1); }"
    (tmp_path / "k.cu").write_text(RECURSIVE + launching)
    options = "-rdc=true", "--tool=initcheck", "--device=gpu", "--keep=."
    cli("build", "k.cu", *options, "-o", "k", cwd=tmp_path)
    table = json.loads((tmp_path / "k.linked.sites.json").read_text())
    assert table["recursive_kernels"] == ["deep"]
