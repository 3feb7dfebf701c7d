"""Relocatable device code: tools see all of it at once, at the device link."""

import contextlib
import dataclasses
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import line_of, program, refusal, seeded

from instrument import Tool, hook, sites
from instrument.pipeline.request import Request
from instrument.platforms.cuda import relocatable
from instrument.platforms.cuda.build import build, compile_object, device_link
from instrument.plugin.loading import describe, load_all
from instrument.support.errors import InstrumentError
from instrument.testing import Program
from instrument.toolchain.flags import Flags

PROGRAMS = Path(__file__).parent / "programs"
MAIN, OTHER = PROGRAMS / "across_main.cu", PROGRAMS / "across_other.cu"
FIRST = 1 * 3 + 7 + (2 + 4 + 1000) + 10000 + (20 + 40 + 1000)
OUTPUT = f"{FIRST} 13 16 19, 101 201\n"


def compiled(source, folder, device="cpu", tools=()):
    output = folder / f"{source.stem}-{'-'.join(tools)}.o"
    request = Request([source], Flags(relocatable=True), load_all(tools), device=device)
    compile_object(request, output)
    return output


def linking(*inputs):
    return Request([], Flags(linker=tuple(map(str, inputs))))


def test_separate_steps_as_a_build_system_takes_them(cuda, tmp_path):
    tools = ["memcheck", "count"]
    main, other = (compiled(source, tmp_path, cuda.device, tools) for source in (MAIN, OTHER))
    subprocess.run(["ar", "rcs", tmp_path / "libother.a", other], check=True)
    inputs = [main, f"-L{tmp_path}", "-lother"]
    command = [program("g++"), "-o", tmp_path / "app", *inputs]
    forgotten = subprocess.run(command, capture_output=True, text=True)
    assert "device_link_of_across_main_cu" in forgotten.stderr

    device_link(linking(*inputs), tmp_path / "linked.o")
    subprocess.run([*command, tmp_path / "linked.o"], check=True)
    app = Program(tmp_path / "app", "", load_all(tools))
    run = app.run("clean").assert_clean()
    assert run.stdout == OUTPUT, run
    rows = {(Path(row.file), row.line) for row in run.report.sites if "is_static" in row.kernel}
    assert {(MAIN, line_of(MAIN, "this static")), (OTHER, line_of(OTHER, "other static"))} <= rows
    assert {"is_static(int*)", "(anonymous namespace)::is_anonymous(int*)"} <= {
        row.kernel for row in run.report.sites
    }
    assert run.count("write", kernel="in_both") == 2
    error = app.run("overread").assert_finding("out-of-bounds", line=line_of(OTHER, "fetches"))
    assert error.kernel.startswith("scale") and Path(error.stack[1].file) == MAIN

    # Our own link does the device link, unless one is among its inputs.
    for more in ([], [tmp_path / "linked.o"]):
        build(linking(*inputs, *more), tmp_path / "app")
        assert app.run("clean").assert_clean().stdout == OUTPUT


def test_an_archive_that_has_its_own_device_link_can_be_linked_again(tmp_path):
    main, other = (compiled(source, tmp_path) for source in (MAIN, OTHER))
    device_link(linking(other), tmp_path / "own.o")
    subprocess.run(["ar", "rcs", "libother.a", other, "own.o"], cwd=tmp_path, check=True)
    subprocess.run(["ar", "rcsT", "libthin.a", other.name], cwd=tmp_path, check=True)
    for archive in ("libother.a", "libthin.a"):
        build(linking(main, tmp_path / archive), tmp_path / "app")
        assert Program(tmp_path / "app", "", []).run("clean").stdout == OUTPUT


def test_a_link_that_cannot_work_says_why(tmp_path):
    def complaint(*inputs):
        with pytest.raises(InstrumentError) as caught:
            device_link(linking(*inputs), tmp_path / "linked.o")
        assert not (tmp_path / "linked.o").exists()
        return str(caught.value)

    main, other = (compiled(source, tmp_path) for source in (MAIN, OTHER))
    place = f"{MAIN}:{line_of(MAIN, 'put(to')}"
    assert f"{place}: the device function put(int*, int, int) is used but not" in complaint(main)
    (twice := tmp_path / "twice.cu").write_text("__device__ int offset;\n")
    said = complaint(main, other, compiled(twice, tmp_path))
    assert f"offset is defined for the device in both {OTHER} and {twice}" in said
    said = complaint(main, compiled(OTHER, tmp_path, tools=["memcheck", "count"]))
    assert "with memcheck, count, but is being linked for the CPU with no tool" in said
    assert "there is no file" in complaint(tmp_path / "absent.o")
    assert "-rdc=true" in refusal("build", "--device", "cpu", MAIN, OTHER, "-o", tmp_path / "app")


PART = relocatable.Part("a_cu_1", "a.cu", "cpu", [], {}, {"sm_90": "; IR"})


@seeded(200)
@given(st.lists(st.text(), max_size=3), st.binary(), st.data())
def test_records_are_found_anywhere_and_damage_is_refused(texts, filler, data):
    parts = [dataclasses.replace(PART, source=text) for text in texts]
    file = filler + b"".join(relocatable.encode([part]) + filler for part in parts)
    assert list(relocatable.decode(file, "x.o")) == parts

    start = data.draw(st.integers(0, len(file)))
    damaged = file[:start] + data.draw(st.binary(max_size=4)) + file[start + 4 :]
    try:
        assert all(part in parts for part in relocatable.decode(damaged, "x.o"))
    except InstrumentError as error:
        assert "x.o" in error.cause


def test_a_newer_format_is_refused(monkeypatch):
    monkeypatch.setattr(relocatable, "FORMAT", 2)
    record = relocatable.encode([PART])
    monkeypatch.undo()
    with pytest.raises(InstrumentError, match="format 2"):
        list(relocatable.decode(record, "x.o"))


@pytest.mark.parametrize("is_old, top_byte", [(True, 0xA5), (False, 0xA6)])
def test_messages_are_written_for_the_runtime_that_the_objects_carry(tmp_path, is_old, top_byte):
    """The first release's takes a word for a header only if its top byte is 0xA5."""

    class Sender(Tool):
        on_entry = hook(sites.entries(), cuda="instrument::send(7, site, 42);")

    plugins = [*load_all(["count"]), Sender()]
    tools = list(map(describe, plugins))
    for each in tools if is_old else ():
        del each["is_checker"]
    code = 'target triple = "nvptx64-nvidia-cuda"\ndefine ptx_kernel void @k() {\n  ret void\n}\n'
    part = relocatable.Part("a_cu_1", "a.cu", "gpu", tools, {}, {"sm_90": code})
    (old := tmp_path / "a.o").write_bytes(relocatable.encode([part]))
    request = Request([], Flags(linker=(str(old),)), plugins, keep=tmp_path)
    device_link(request, tmp_path / "out.o")
    header = top_byte << 56 | 1 << 48 | 7 << 32  # one word, of type 7
    assert str(header - 2**64) in (tmp_path / "out.linked.sm_90.5-final.ll").read_text()


def test_a_record_that_does_not_name_checkers_links_unless_it_has_one():
    for name, is_refused in (("count", False), ("memcheck", True)):
        (tool,) = map(describe, load_all([name]))
        stored = {key: value for key, value in tool.items() if key != "is_checker"}
        part = relocatable.Part("a_cu_1", "a.cu", "cpu", [stored], {}, {"sm_90": "; IR"})
        refusal = pytest.raises(InstrumentError, match="compile it again")
        with refusal if is_refused else contextlib.nullcontext():
            relocatable.check_alike(relocatable.Inputs([part], []), "cpu", [tool])
