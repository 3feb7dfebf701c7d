"""AMD code objects and offload bundles that clang made, before and after edits."""

import contextlib
import re
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
from support import cli, program, refusal, seeded

from instrument import InstrumentError
from instrument.binary import bundle
from instrument.binary.contents import open_parts
from instrument.binary.elf import Elf
from instrument.cli import inspection
from instrument.platforms.amd import sdk as rocm
from instrument.support.damage import reading
from instrument.toolchain.clang import find_clang

SOURCE = b"""
kernel void first(global int* p, char c) { *p = c; }
kernel void second(global int* p) { local int all[9]; all[*p] = 1; *p = all[p[1]]; }"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compile_for(*target, source=SOURCE):
    command = [
        find_clang().path,
        *target,
        "-w",
        "-O2",
        "-nogpulib",
        "-xcl",
        "-c",
        "-",
        "-ok.o",
    ]
    subprocess.run(command, input=source, check=True)


@pytest.fixture
def linked():
    compile_for("--target=amdgcn-amd-amdhsa", "-mcpu=gfx942")
    subprocess.run([rocm.linker(), "-shared", "k.o", "-o", "k.hsaco"], check=True)
    return Path("k.hsaco").read_bytes()


def section(content, name):
    elf = Elf(content)
    return elf.data(*elf.named(name))


def test_a_code_object_of_32_bits():
    compile_for("--target=r600", "-mcpu=cypress", source=SOURCE.splitlines()[1])
    assert Path("k.o").read_bytes()[4] == 1
    assert "AMD code object\n  function first\n" in cli("inspect", "k.o").stdout


def test_loaded_code_can_neither_grow_nor_move(linked):
    text = section(linked, ".text")
    words = "replace", "k.hsaco", "--section=.text=text", "-o", "out"
    Path("text").write_bytes(text + bytes(4))
    assert ".text is loaded into memory, so it cannot go from" in refusal(*words)
    Path("text").write_bytes(text[:4] + text[8:])
    assert re.search("loaded into memory, so .*second.* cannot move", refusal(*words))


def test_a_descriptor_that_an_edit_broke_is_diagnosed(linked):
    descriptors = bytearray(section(linked, ".rodata"))
    descriptors[17] ^= 1  # where the first kernel's code is
    descriptors[64] += 4  # the second's shared memory
    Path("new").write_bytes(descriptors)
    cli("replace", "k.hsaco", "--section=.rodata=new", "-o", "out")
    shown = cli("inspect", "out", status=1).stdout
    assert "problem: first.kd starts its kernel at" in shown
    assert "problem: second.kd gives 40 shared bytes, but the metadata gives 36" in shown


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_bundles_that_llvm_made(linked, options):
    target = "hipv4-amdgcn-amd-amdhsa--gfx942"
    bundler = [program("clang-offload-bundler-22"), "--type=o", "--bundle-align=4096", *options]
    bundler += [f"--targets=host-x86_64-unknown-linux-gnu,{target}", "--output=bundle"]
    subprocess.run([*bundler, "--input=/dev/null", "--input=k.hsaco"], check=True)
    made = Path("bundle").read_bytes()
    twice = made + bytes(-len(made) % 4096) + made  # as a linker joins them
    assert [each for each in bundle.entries(twice) if each[1]] == [(target, linked)] * 2
    assert "offload bundle" in refusal("replace", "bundle", "--section=.text=k.o", "-o", "out")


hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies


def test_damage_to_a_bundle_or_to_metadata_is_refused_or_read(linked):
    whole, notes = bundle.make({"gfx942": linked}), section(linked, ".note")
    start = whole.index(notes)

    @seeded(150)
    @given(st.integers(0, 160) | st.integers(start, start + len(notes)), st.integers(0, 255))
    def check(at, value):
        Path("bad").write_bytes(whole[:at] + bytes([value]) + whole[at + 1 :])
        with contextlib.suppress(InstrumentError), reading("bad"):
            found = inspection.as_json(open_parts(Path("bad")))
            assert list(inspection.describe("bad", found, with_sites=True))

    check()


@seeded(100)
@given(st.binary(min_size=1, max_size=40), st.integers(4, 60), st.integers(0, 255))
def test_a_compressed_bundle_is_read_whole_or_refused(code, at, value):
    plain = bundle.make({"gfx90a": code})
    packed = zlib.compress(plain)
    whole = struct.pack("<4sHHII8x", b"CCOB", 2, 0, 24 + len(packed), len(plain)) + packed
    assert [content for _, content in bundle.entries(whole)] == [b"", code]
    with contextlib.suppress(InstrumentError), reading("it"):
        damaged = whole[:at] + bytes([value]) + whole[at + 1 :]
        assert [content for _, content in bundle.entries(damaged)] == [b"", code]
