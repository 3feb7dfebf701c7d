"""Swapping ELF sections. GNU binutils make the files and read the results."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, cli, program, refusal, seeded

from instrument import InstrumentError
from instrument.platforms.sycl.sdk import find_dpcpp

pytest.importorskip("elftools")
pytest.importorskip("cramjam")
from instrument.binary import sections
from instrument.binary.elf import Elf
from instrument.support.damage import reading

FIRST, SECOND = b"il_cs_2_0 ; first\nend\n", b"IL_CS_2_0 ; second\nEND."
AMD_MACHINE = (0x3FD).to_bytes(2, "little")
LEGACY = """
    .macro part section, name, file
    .section \\section
    .type \\name, @object
    \\name: .incbin "\\file"
    .size \\name, . - \\name
    .endm
    part .amdil, __OpenCL_first_amdil, first
    part .amdil, __OpenCL_second_amdil, second
    part .debugil, __OpenCL_first_debugil, first
    .section .llvmir
    .balign 16
    .ascii "the bitcode"
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assemble(text, bits=64):
    Path("first").write_bytes(FIRST)
    Path("second").write_bytes(SECOND)
    output_of(program("as"), f"--{bits}", "-o", "plain.o", input=text.encode())
    return Path("plain.o").read_bytes()


def as_legacy(content):
    """As AMD's runtime wrote them: no type, a machine of its own, and flags."""
    flags = 36 if content[4] == 1 else 48
    return b"".join(
        [content[:16], bytes(2), AMD_MACHINE, content[20:flags], b"\7", content[flags + 1 :]]
    )


def symbols(path):
    rows = re.findall(
        r"\d+: (\w+) +(\d+) OBJECT .* (\S+)", output_of("readelf", "-sW", path).decode()
    )
    return {name.removeprefix("__OpenCL_"): (int(at, 16), int(size)) for at, size, name in rows}


def content_of(path, section):
    dump = output_of("readelf", "-x", section, path).decode()
    return bytes.fromhex(
        "".join(line[13:48] for line in dump.splitlines() if line.startswith("  0x"))
    )


def swap(content, name, new, **given):
    with reading("it"):
        Path("out").write_bytes(sections.swap(Elf(content), name, new, given))
    return "out"


@pytest.mark.parametrize("bits", [32, 64])
def test_a_legacy_binary_keeps_its_header_and_gets_true_symbols(bits):
    Path("old").write_bytes(old := as_legacy(assemble(LEGACY, bits)))
    shown = cli("inspect", "old", "--extract", "x").stdout
    assert f"{bits}-bit ELF of type NONE, machine 1021, flags 0x7\n  kernel   first\n" in shown
    longer = FIRST.replace(b"first", b"first" + b" and more" * 999)
    Path("x/amdil").write_bytes(Path("x/amdil").read_bytes().replace(FIRST, longer))
    cli("replace", "old", "--section", ".amdil=x/amdil", "-o", "new")
    assert symbols("new") == {
        "first_amdil": (0, len(longer)),
        "second_amdil": (len(longer), len(SECOND)),
        "first_debugil": (0, len(FIRST)),
    }
    assert [content_of("new", name) for name in (".amdil", ".debugil", ".llvmir")] == [
        *(longer + SECOND, FIRST, b"the bitcode")
    ]
    headers = [output_of("readelf", "-h", name).splitlines() for name in ("old", "new")]
    assert [a.split(b":")[0] for a, b in zip(*headers, strict=True) if a != b] == [
        b"  Start of section headers"
    ]
    assert symbols(swap(old, ".debugil", b"x"))["first_debugil"] == (0, 1)


def test_ambiguous_symbols_must_be_given():
    Path("old").write_bytes(old := as_legacy(assemble(LEGACY)))
    with pytest.raises(InstrumentError, match="not clear where"):  # whose is the new text?
        swap(old, ".amdil", FIRST + b"between" + SECOND)
    Path("il").write_bytes(b"0123456789")
    words = (
        "replace",
        "old",
        "--section=.amdil=il",
        "-o",
        "new",
        "--symbol=__OpenCL_first_amdil=0:4",
    )
    assert "lie in the new .amdil: __OpenCL_second_amdil\n" in refusal(*words)
    assert "would end past" in refusal(*words, "--symbol=__OpenCL_second_amdil=4:7")
    cli(*words, "--symbol=__OpenCL_second_amdil=4:0x6")
    assert (symbols("new")["first_amdil"], symbols("new")["second_amdil"]) == ((0, 4), (4, 6))


@pytest.mark.parametrize("new", [b"short", FIRST * 3])
def test_what_objcopy_leaves_stale_is_diagnosed_and_mended(new):
    assemble(LEGACY)
    Path("il").write_bytes(new)
    output_of("objcopy", "--update-section", ".debugil=il", "plain.o")
    Path("edited").write_bytes(as_legacy(Path("plain.o").read_bytes()))
    problem = f"__OpenCL_first_debugil ends at byte {len(FIRST)} of .debugil, which has {len(new)}"
    assert problem in cli("inspect", "edited", status=1).stdout
    mended = swap(Path("edited").read_bytes(), ".debugil", new)
    assert symbols(mended)["first_debugil"] == (0, len(new))
    assert list(sections.stale_symbols(Elf(Path(mended).read_bytes()))) == []


PROGRAM = """
    .globl _start
    _start: mov $1, %eax; mov $1, %edi; lea tail(%rip), %rsi; mov $4, %edx; syscall
    mov $60, %eax; xor %edi, %edi; syscall
    .section .greeting, "a"
    .ascii "head, body, "
    tail: .ascii "tail"
"""


def test_references_follow_an_edit_and_loaded_sections_cannot_grow():
    old = assemble(PROGRAM)
    with pytest.raises(InstrumentError, match=r"\.rela\.text patches places in its old content"):
        swap(old, ".text", b"\x90")
    with pytest.raises(InstrumentError, match=r"\.rela\.text refers to a place in it"):
        swap(old, ".greeting", b"all is new here, tail", tail=(17, 0))
    output_of("ld", swap(old, ".greeting", b"head and neck, body, tail"), "-o", "app")
    assert output_of("./app") == b"tail"
    linked = Path("app").read_bytes()
    with pytest.raises(
        InstrumentError, match="is loaded into memory, so it cannot go from 25 to 26"
    ):
        swap(linked, ".greeting", bytes(26))
    Path(swap(linked, ".greeting", b"head and neck, body, TAIL")).chmod(0o755)
    assert output_of("./out") == b"TAIL"
    with pytest.raises(InstrumentError, match=r"no section \.symtab that can be replaced"):
        swap(linked, ".symtab", b"")


@pytest.mark.dpcpp
@pytest.mark.parametrize("order", [1, -1], ids=["larger", "smaller"])
def test_a_swapped_section_runs_on_intels_opencl_runtime(order):
    runtime = next(find_dpcpp().library_directory.rglob("libintelocl.so"))
    host = sys.executable, ROOT / "tests" / "binary" / "programs" / "opencl_host.py", runtime
    formulas = ["7", "(i * i * i + (i ^ 5)) % 11"][::order]
    for name, formula in zip(("old", "other"), formulas, strict=True):
        body = f"int i = get_global_id(0); p[i] = {formula};"
        Path("k.cl").write_text(f"kernel void fill(global int* p) {{ {body} }}")
        output_of(*host, "compile", "k.cl", name)
    cli("inspect", "other", "--extract", "parts")
    cli("replace", "old", "--section", ".ocl.obj=parts/ocl.obj", "-o", "new")
    assert order * (len(content_of("new", ".ocl.obj")) - len(content_of("old", ".ocl.obj"))) > 0
    for name, formula in zip(("old", "new"), formulas, strict=True):
        expected = [eval(formula, {"i": i}) for i in range(8)]
        assert [*map(int, output_of(*host, "run", name).split())] == expected


hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
quick = seeded(200)


def test_an_edit_inside_one_symbol_never_misplaces_the_other():
    old = assemble(LEGACY)

    @quick
    @given(
        st.integers(0, len(FIRST)),
        st.integers(0, 9),
        st.sampled_from([b"", b"I", b"\n", b"end\nIL"]),
    )
    def check(at, cut, added):
        edited = FIRST[:at] + added + FIRST[at + cut :]
        try:
            new = Elf(sections.swap(Elf(old), ".amdil", edited + SECOND, {}))
        except InstrumentError:
            assert at + cut >= len(FIRST) - len(added) - 1  # only near the boundary
            return
        (second,) = (each for each in new.symbols if "second" in each.name)
        assert (second.offset, second.size) == (len(edited), len(SECOND))

    check()


def test_a_damaged_file_is_refused_or_swapped():
    old = assemble(LEGACY)

    @quick
    @given(st.integers(4, len(old) - 1), st.sampled_from([0, 1, 2, 0x80, 0xFF]))
    def check(at, value):
        with contextlib.suppress(InstrumentError):
            swapped = swap(old[:at] + bytes([value]) + old[at + 1 :], ".debugil", b"new text")
            assert b"new text" in Path(swapped).read_bytes()

    check()


def test_sections_with_no_type_as_intels_runtime_writes_them():
    old = bytearray(assemble('.section .ocl.obj\n.ascii "object"\n.section .ocl.ver\n.long 7'))
    for each in Elf(bytes(old)).named(".ocl.obj", ".ocl.ver"):
        old[each.position + 4] = 0
    Path("old").write_bytes(old)
    assert "section .ocl.obj, 6 bytes" in cli("inspect", "old").stdout
    new = swap(bytes(old), ".ocl.obj", b"a larger object")
    assert (content_of(new, ".ocl.obj"), content_of(new, ".ocl.ver")) == (
        b"a larger object",
        b"\7\0\0\0",
    )
