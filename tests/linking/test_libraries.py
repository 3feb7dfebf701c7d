"""Objects and libraries, linked by gcc and loaded by plain C: one runtime and one report."""

import subprocess
from pathlib import Path

import pytest
from support import cli, line_of, program

from instrument.pipeline.request import Request
from instrument.platforms.cuda.build import compile_object
from instrument.platforms.cuda.sdk import find_cuda
from instrument.plugin.loading import load_all
from instrument.testing import Program

PROGRAMS = Path(__file__).parent / "programs"
FILL, SUM, HOST = (PROGRAMS / name for name in ("fill.cu", "sum.cu", "host.c"))
TOOLS = ["memcheck", "count"]
TOTAL = sum(range(32))


def shared(source, output, device, tools=TOOLS, *flags):
    options = [word for tool in tools for word in ("--tool", tool)]
    cli("build", "--shared", "--device", device, *options, source, *flags, "-o", output)
    return output


def link(output, *words):
    cuda = find_cuda()
    folders = [f"-I{cuda.root / 'include'}", f"-L{cuda.library_directory}"]
    subprocess.run([program("gcc"), HOST, *folders, *words, "-ldl", "-o", output], check=True)
    return Program(output, "", load_all(TOOLS))


def check_one_report(host, *libraries, is_linked=True):
    run = host.run("clean", *libraries).assert_clean()
    assert run.stdout == f"{TOTAL}\n" * 2, run
    assert len(run.report.processes) == 1
    assert run.count("write", line=line_of(FILL, "fills")) == 32
    assert run.count("read", line=line_of(SUM, "sums")) == 2 * 32

    # One library allocates and another reads, so only a shared memcheck knows both lines.
    (error,) = host.run("overread", *libraries).report.errors
    assert (error.kind, error.line, error.count) == ("out-of-bounds", line_of(SUM, "sums"), 2)
    assert [each.line for each in error.related] == [line_of(FILL, "allocates")]
    if is_linked:  # gcc's own calls of CUDA are seen too
        assert not run.findings
        host.run("freed", *libraries).assert_finding("use-after-free", line=line_of(SUM, "sums"))
        host.run("own_overrun", *libraries).assert_finding("out-of-bounds", file="fill.cu")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "é x").mkdir()
    return tmp_path / "é x"


def test_a_shared_library_is_called_from_c_and_dlopen_joins_it(cuda, folder):
    fill = shared(FILL, folder / "libfill.so", cuda.device)
    # It hides all but its own function, which must not stop it from finding the runtime.
    (folder / "exports").write_text("{ global: sum; local: *; };")
    hiding = f"-Wl,--version-script={folder / 'exports'},--gc-sections,-Bsymbolic"
    adder = shared(SUM, folder / "libsum.so", cuda.device, TOOLS, hiding)
    check_one_report(link(folder / "linked", "-DLINKED", fill), adder)
    check_one_report(link(folder / "loading"), adder, fill, is_linked=False)

    alone = subprocess.run(
        ["./loading", "overread", adder, fill], cwd=folder, capture_output=True, text=True
    )
    assert alone.returncode == 66 and alone.stderr.count("out-of-bounds") == 1, alone.stderr
    assert len(list((folder / "loading.results").iterdir())) == 1


@pytest.mark.parametrize("linker", ["bfd", "gold", "lld"])
def test_objects_need_nothing_more_from_a_plain_link(cuda, folder, linker):
    program(f"ld.{linker}")
    for source in (FILL, SUM):
        request = Request([source], plugins=load_all(TOOLS), device=cuda.device)
        compile_object(request, folder / f"{source.stem}.o")
    subprocess.run(["ar", "rcs", "libfill.a", "fill.o"], cwd=folder, check=True)
    # As a project would link them, with CUDA's own runtime. The program exports sum.o to itself.
    inputs = [folder / "sum.o", folder / "libfill.a", "-lcudart_static", "-lstdc++", "-lm"]
    options = ["-DLINKED", f"-fuse-ld={linker}", "-rdynamic", "-Wl,--gc-sections,--fatal-warnings"]
    check_one_report(link(folder / "host", *options, *inputs), "")


@pytest.mark.devices("cpu")
def test_libraries_that_were_built_differently(cuda, folder):
    host, fill = link(folder / "host"), shared(FILL, folder / "libfill.so", "cpu")
    unchecked = shared(SUM, folder / "libsum.so", "cpu", ["count"])
    run = host.run("overread", unchecked, fill)
    assert run.count("read", line=line_of(SUM, "sums")) == 2 * 33
    assert run.report.reasons == [f"{SUM} was built without memcheck, and its kernels ran"]

    # A tool that comes late still checks what was allocated before it came.
    counted = shared(FILL, folder / "libcounted.so", "cpu", ["count"])
    run = host.run("clean", shared(SUM, folder / "libchecked.so", "cpu"), counted)
    assert run.stdout == f"{TOTAL}\n" * 2 and not run.report.errors and not run.report.complete

    for_gpu = shared(SUM, folder / "libgpu.so", "gpu", ["none"])
    run = host.run("clean", for_gpu, fill)
    assert run.exit_code == 2 and f"{for_gpu} and {fill} differ in the device" in run.stderr
