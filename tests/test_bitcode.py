"""`instrument opt` and `instrument link`."""

import re
import struct
import subprocess

import pytest
from support import PROGRAMS, ROOT, cli, program, refusal

from instrument.platforms.cuda.sdk import find_cuda
from instrument.toolchain.clang import find_clang

# As LLVM 7 to 14 wrote it: typed pointers, kernels named in metadata, and a reflect anchor.
OLD = """target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
@llvm.used = appending global [1 x i8*] [i8* bitcast (i32 ()* @_Z21__nvvm_reflect_anchorv to i8*)],
    section "llvm.metadata"
@query = private constant [1 x i8] zeroinitializer
define i32 @__nvvm_reflect(i8* %name) { ret i32 0 }
define i32 @_Z21__nvvm_reflect_anchorv() {
  %answer = call i32 @__nvvm_reflect(i8* getelementptr ([1 x i8], [1 x i8]* @query, i64 0, i64 0))
  ret i32 %answer
}
"""
MAIN = (
    OLD
    + """declare float @helper(float)
define void @kernel(float* %data) {
  %value = load float, float* %data
  %result = call float @helper(float %value)
  store float %result, float* %data
  ret void
}
!nvvm.annotations = !{!0}
!0 = !{void (float*)* @kernel, !"kernel", i32 1}
"""
)
LIBRARY = (
    OLD
    + """declare float @__nv_sqrtf(float)
define float @helper(float %x) {
  %root = call float @__nv_sqrtf(float %x)
  ret float %root
}
define float @unused(float %x) { ret float %x }
"""
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.ll").write_text(MAIN)
    (tmp_path / "library.ll").write_text(LIBRARY)
    return tmp_path


@pytest.fixture
def linked(folder):
    cli("link", "--only-needed", "main.ll", "library.ll", "-o", "linked.bc")
    return folder / "linked.bc"


def defined(path):
    return set(re.findall(r"^define .*?@(\w+)", path.read_text(), re.MULTILINE))


def test_link_takes_all_or_only_what_is_needed(folder):
    cli("link", "main.ll", "library.ll", "-o", "all.ll")
    cli("link", "--only-needed", "main.ll", "library.ll", "library.ll", "-o", "needed.ll")
    assert defined(folder / "all.ll") == {"kernel", "helper", "unused"}
    assert defined(folder / "needed.ll") == {"kernel", "helper"}
    said = refusal("link", "main.ll", "library.ll", "library.ll", "-o", "twice.ll")
    assert "multiply defined" in said
    assert "--only-needed" in said


def test_link_takes_nvidias_libdevice(linked, folder):
    cli("link", "--only-needed", linked, find_cuda().libdevice, "-o", "out.ll")
    assert defined(folder / "out.ll") == {"kernel", "helper", "__nv_sqrtf"}


def test_bitcode_of_an_older_llvm(folder):
    assembler = program("llvm-as-14", "llvm-as-13", "llvm-as-12", "llvm-as-11")
    for name in ("main.ll", "library.ll"):
        subprocess.run([assembler, name], check=True)
    cli("link", "main.bc", "library.bc", "-o", "linked.bc")
    cli("opt", "--tool=count", "linked.bc", "-o", "out.ptx")
    assert ".entry kernel" in (folder / "out.ptx").read_text()


@pytest.mark.parametrize(
    ("flags", "instruction"), [([], "sqrt.rn.f32"), (["-ftz=true"], "sqrt.rn.ftz.f32")]
)
def test_reflect_is_resolved(linked, folder, flags, instruction):
    """The instructions are those that nvcc gives for `sqrtf` under the same flags."""
    cli("opt", linked, *flags, "-o", "out.ptx")
    ptx = (folder / "out.ptx").read_text()
    assert set(re.findall(r"sqrt\.\S+", ptx)) == {instruction}
    assert "reflect" not in ptx


def test_reflect_is_resolved_without_optimising(linked, folder):
    cli("opt", linked, "-O0", "-o", "out.cubin")
    assert b"reflect" not in (folder / "out.cubin").read_bytes()


def test_hooks_follow_the_programs_flush_to_zero(tmp_path):
    options = "--hooks", PROGRAMS / "root_hooks.cu", "--arch=sm_90", "--keep", tmp_path
    cli("build", *options, "-ftz=true", PROGRAMS / "plugins.cu", "-o", tmp_path / "out")
    ptx = (tmp_path / "plugins.sm_90.ptx").read_text()
    assert set(re.findall(r"sqrt\.\S+", ptx)) == {"sqrt.rn.ftz.f32"}
    assert ".extern .func" not in ptx


def images(fatbin):
    """The kind and architecture of each entry: 1 is PTX, and 2 a cubin."""
    magic, _, position, size = struct.unpack_from("<IHHQ", fatbin)
    assert (magic, position + size) == (0xBA55ED50, len(fatbin))
    while position < len(fatbin):
        kind, _, header, size = struct.unpack_from("<HHIQ", fatbin, position)
        yield kind, struct.unpack_from("<I", fatbin, position + 28)[0]
        position += header + size


def test_a_fatbin_holds_ptx_and_a_cubin_for_each_architecture(linked, folder):
    archs = "--arch=sm_80", "--arch=sm_90"
    cli("opt", linked, "--tool=count", *archs, "-o", "out.fatbin")
    assert sorted(images((folder / "out.fatbin").read_bytes())) == [
        (1, 80),
        (1, 90),
        (2, 80),
        (2, 90),
    ]
    assert "only a .fatbin" in refusal("opt", linked, *archs, "-o", "out.cubin")


def test_a_program_for_several_architectures(cuda, tmp_path):
    archs = "--arch=sm_75", "--arch=sm_90"
    options = "--tool=count", "--device", cuda.device, *archs
    assert "instrument: 32 writes" in cli("run", *options, PROGRAMS / "endings.cu").stderr


def test_opt_inserts_a_hooks_file(linked, folder):
    cli("opt", linked, "--hooks", PROGRAMS / "probing_hooks.cu", "-o", "out.ll")
    assert "@vprintf" in (folder / "out.ll").read_text()
    cli("opt", "out.ll", "-o", "out.cubin")
    assert (folder / "out.cubin").read_bytes().startswith(b"\x7fELF")


def test_a_module_owns_the_variables_of_its_hooks(linked, folder):
    done = cli("opt", linked, "--hooks", PROGRAMS / "root_hooks.cu", "-o", "out.ptx")
    ptx = (folder / "out.ptx").read_text()
    assert re.search(r"\.global .* root = 0f40000000;", ptx)
    assert re.search(r"st\.global\S*\s+\[root\]", ptx)
    assert done.stderr == ""
    assert "cannot be launched" in cli("opt", linked, "--tool=count", "-o", "out.ptx").stderr


def test_opt_instruments_host_ir(folder):
    clang = find_clang().command
    (folder / "host.c").write_text("int data[3]; int main() { return data[1] + data[2]; }")
    (folder / "hooks.cu").write_text("""#include <cstdio>
        extern "C" void instrument_on_host_read(const void*, size_t size, unsigned) {
          printf("%zu ", size);
        }""")
    subprocess.run([*clang, "-c", "-emit-llvm", "-fPIC", "host.c"], check=True)
    cli("opt", "host.bc", "--hooks", "hooks.cu", "-o", "out.bc")
    subprocess.run([*clang, "-c", "-fPIC", "out.bc"], check=True)
    subprocess.run([program("g++"), "out.o", "-o", "out"], check=True)
    assert subprocess.run(["./out"], capture_output=True, check=True).stdout == b"4 4 "


def test_a_module_is_not_instrumented_twice(linked):
    cli("opt", "--tool=count", linked, "-o", "once.bc")
    said = refusal("opt", "--tool", ROOT / "examples/zero_stores.py", "once.bc", "-o", "twice.bc")
    assert "once.bc is already instrumented, with count" in said


def test_an_undefined_function_never_reaches_ptxas(folder):
    said = refusal("opt", "main.ll", "-o", "out.cubin")
    assert "the device function helper is used but not defined" in said


def test_modules_that_do_not_belong_together(folder):
    (folder / "host.ll").write_text('target triple = "x86_64-pc-linux-gnu"\n')
    assert "host.ll is for x86_64" in refusal("link", "main.ll", "host.ll", "-o", "out.ll")
    (folder / "other.ll").write_text("define i32 @helper() { ret i32 0 }")
    said = refusal("link", "main.ll", "other.ll", "-o", "out.ll")
    assert "helper is called as float (float), but defined as i32 ()" in said


def test_truncated_bitcode(linked):
    whole = linked.read_bytes()
    for size in (4, 101, len(whole) // 8 * 4):
        linked.write_bytes(whole[:size])
        assert "truncated or damaged" in refusal("opt", linked, "-o", "out.ll")


def test_bitcode_of_a_newer_llvm(linked):
    """The identification block ends with the epoch, which LLVM raises when it breaks the format."""
    data = bytearray(linked.read_bytes())
    end = 12 + 4 * int.from_bytes(data[8:12], "little")
    block = int.from_bytes(data[12:end], "little")
    # The last bit that is set belongs to the 5-bit abbreviation just before the epoch's value.
    data[12:end] = (block | 1 << block.bit_length() + 2).to_bytes(end - 12, "little")
    linked.write_bytes(data)
    said = refusal("opt", linked, "-o", "out.ll")
    assert "written by a newer LLVM" in said
    assert "clang 22 or older" in said


def test_an_llvm_abort_is_survived(folder):
    (folder / "redux.ll").write_text("""target triple = "nvptx64-nvidia-cuda"
        define ptx_kernel void @k(ptr %out) {
          %sum = call i32 @llvm.nvvm.redux.sync.add(i32 1, i32 -1)
          store i32 %sum, ptr %out
          ret void
        }""")
    said = refusal("opt", "redux.ll", "--arch=sm_75", "-o", "out.ptx")
    assert "llvm.nvvm.redux.sync.add" in said
    assert "pass a newer --arch" in said
    assert len(said.splitlines()) <= 4


def test_ir_text_saved_on_windows(folder):
    (folder / "windows.ll").write_bytes(LIBRARY.replace("\n", "\r\n").encode("utf-8-sig"))
    cli("link", "--only-needed", "main.ll", "windows.ll", "-o", "out.ll")
    assert defined(folder / "out.ll") == {"kernel", "helper"}


def test_a_function_with_many_calls_stays_internal(tmp_path):
    names = {"often": "internal", "often2": "", "odd.name": "internal"}
    functions = "".join(
        f"define {linkage} i32 @{name}(ptr %p) noinline {{ %v = load volatile i32, ptr %p\n"
        "ret i32 %v }\n"
        for name, linkage in names.items()
    )
    calls = "".join(f"call i32 @{name}(ptr %p)\n" for name in names) * 300
    (tmp_path / "k.ll").write_text(
        f'target triple = "nvptx64-nvidia-cuda"\n{functions}'
        f"define ptx_kernel void @k(ptr %p) {{ {calls} ret void }}"
    )
    cli("opt", tmp_path / "k.ll", "-o", tmp_path / "k.ptx")
    ptx = (tmp_path / "k.ptx").read_text()
    defined = re.findall(r"^(\S* ?)\.func .*?(\S+)\($", ptx, re.M)
    assert {name: word for word, name in defined} == {
        "often": "",
        "often2": ".visible ",
        "odd_$_name": "",
    }
    subprocess.run([find_cuda().program("ptxas"), "-arch=sm_90", "k.ptx"], cwd=tmp_path, check=True)
