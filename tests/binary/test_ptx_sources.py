"""The PTX that we find in a loaded module is nvcc's own, with its lines."""

import contextlib
import re
import struct
import subprocess
from pathlib import Path

import pytest
from support import program, seeded

from instrument import InstrumentError
from instrument.binary import fatbin, line_table
from instrument.binary.contents import open_parts
from instrument.binary.elf import Elf
from instrument.binary.ptx_sources import NoPtx, ptx_of
from instrument.platforms.cuda.sdk import find_cuda
from instrument.ptx.lifter import lift
from instrument.ptx.module import parse_module
from instrument.support.damage import Damaged

given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")

PROGRAMS = Path(__file__).parent / "programs"
OTHER = """#include "inlined.cuh"
__device__ __forceinline__ void store(float* p, float value) { p[3] = value; }
__global__ void other(float* p) { store(p, outer(p, threadIdx.x)); }
"""
TINY = ".version 8.0\n.target {}\n.address_size 64\n.visible .entry tiny() {{ ret; }}\n"


def tool(folder, name, *words):
    command = [program(find_cuda().program(name), name), *map(str, words)]
    subprocess.run(command, cwd=folder, check=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The stages of lines.cu, of another source, and of their link."""
    folder = tmp_path_factory.mktemp("naïve folder")
    (folder / "other.cu").write_text(OTHER)
    lines, arch = PROGRAMS / "lines.cu", "-arch=sm_90"
    tool(folder, "nvcc", arch, "-ptx", "-lineinfo", lines, "-o", "whole.ptx")
    tool(folder, "ptxas", arch, "-lineinfo", "whole.ptx", "-o", "whole.cubin")
    tool(folder, "nvcc", arch, "-ptx", "-G", lines, "-o", "debug.ptx")
    tool(folder, "ptxas", arch, "-g", "debug.ptx", "-o", "debug.cubin")
    tool(folder, "nvcc", arch, "-dc", "-lineinfo", "--keep", f"-I{PROGRAMS}", lines, "other.cu")
    names = ",".join(["_Z6gatherPfPKfi", "_Z5countPi", "_Z5otherPf"])
    tool(
        folder, "nvlink", arch, f"--kernels-used={names}", "lines.o", "other.o", "-o", "both.cubin"
    )
    tool(folder, "fatbinary", "--create=both.fatbin", "--image3=kind=elf,sm=90,file=both.cubin")
    return folder


def accesses(text):
    """Each access to memory, with the file, line and inlined function of each of its frames."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text))
    labelled = re.findall(r"(\$L__info_string\d+):((?:\s*\.b8[ \d,]+)+)", text)
    names = {label: bytes(map(int, re.findall(r"\b\d+", data))) for label, data in labelled}
    loc = r"\.loc\s+((\d+) (\d+) \d+)(?:, function_name (\S+), inlined_at (\d+ \d+ \d+))?"
    stacks, stack, found = {None: ()}, (), []
    for line in map(str.strip, text.splitlines()):
        if at := re.match(loc, line):
            frame = Path(files[at[2]]).resolve(), int(at[3]), names.get(at[4])
            stack = stacks[at[1]] = (*stacks[at[5]], frame)
        elif re.match(r"(@\S+ )?(ld|st|atom)\.(?!param)", line):
            found.append((line, stack))
    assert found
    return found


def code(text):
    """The text without its debug information, comments and white space."""
    ignored = r"//.*|\.(loc|file)\s.*|\.section[^}]*\}|, debug\b"
    return "".join(re.sub(ignored, "", text).split())


@pytest.mark.parametrize("name", ["whole", "debug"])
def test_a_cubin_gives_nvccs_code_and_lines(built, name, tmp_path):
    original = (built / f"{name}.ptx").read_text()
    (found,) = ptx_of([(built / f"{name}.cubin").read_bytes()], "sm_90")
    assert code(found) == code(original)
    assert accesses(found) == accesses(original)
    (tmp_path / "found.ptx").write_text(found)
    tool(tmp_path, "ptxas", "-arch=sm_90", "-lineinfo", "-Werror", "found.ptx")


def test_a_linked_cubin_gives_each_module_with_its_own_names(built):
    found = ptx_of([(built / "both.cubin").read_bytes()], "sm_90")
    originals = [(built / f"{name}.ptx").read_text() for name in ("lines", "other")]
    assert [*map(code, found)] == [*map(code, originals)]
    assert accesses(found[1]) == accesses(originals[1])
    # nvlink drops the function that nothing calls, with its lines.
    assert accesses(found[0])[1:] == accesses(originals[0])[1:]


def test_tritons_cubin_gives_its_lines(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(PROGRAMS.parents[1] / "jit" / "programs")
    from triton.backends.compiler import GPUTarget
    from triton_kernels import add

    types = dict(zip(add.arg_names, ["*fp32"] * 3 + ["i32", "constexpr"], strict=True))
    source = triton.compiler.ASTSource(add, types, {"BLOCK": 256})
    made = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
    (found,) = ptx_of([made["cubin"]], "sm_90")
    assert accesses(found) == accesses(made["ptx"])


def test_the_lines_within_tritons_asm_statements_are_not_counted(tmp_path):
    (tmp_path / "read.ptx").write_text(
        """.version 8.0
        .target sm_90
        .address_size 64
        .file 1 "/a.py"
        .entry k(.param .u64 p) {
          .reg .b32 %r<2>; .reg .b64 %d;
          .loc 1 5 1
          ld.param.u64 %d, [p];
          // begin inline asm
          .loc 1 7 1
          mov.u32 %r0, 0x0;
          .loc 1 8 1
          mov.u32 %r1, 0x0;
          .loc 1 9 1
          ld.global.v2.b32 { %r0, %r1 }, [ %d + 0 ];
          // end inline asm
          .loc 1 12 1
          st.global.v2.b32 [ %d + 8 ], { %r1, %r0 };
        }"""
    )
    tool(tmp_path, "ptxas", "-arch=sm_90", "-lineinfo", "read.ptx", "-o", "read.cubin")
    for name in ("read.ptx", "read.cubin"):
        (text,) = ptx_of([(tmp_path / name).read_bytes()], "sm_90")
        lines = re.findall(r"DILocation\(line: (\d+)", lift([parse_module(text)]).text)
        assert "7" in lines and "9" not in lines


def test_a_links_inputs_come_once_and_without_the_device_runtime(built):
    runtime = find_cuda().library_directory / "libcudadevrt.a"
    both, lines, other = (
        (built / name).read_bytes() for name in ("both.fatbin", "lines.fatbin", "other.o")
    )
    want = [code((built / f"{name}.ptx").read_text()) for name in ("lines", "other")]
    for blobs in [both, lines, runtime.read_bytes(), other], [lines, other, lines]:
        assert [*map(code, ptx_of(blobs, "sm_90"))] == want
    (ptx,) = (i for i in open_parts(runtime)[0].fatbins[0].fatbin.images if i.kind == "ptx")
    for images in open_parts(runtime)[0].fatbins[0].fatbin.images, [ptx]:
        with pytest.raises(NoPtx, match="no device code"):
            ptx_of([fatbin.join(images)], ptx.arch)


def fatbin_of(folder, *images):
    """`90` is PTX, and `80>90` is a cubin for sm_90 that was assembled from PTX for sm_80."""
    words = []
    for each in images:
        virtual, _, real = each.partition(">")
        (folder / f"{virtual}.ptx").write_text(TINY.format(f"sm_{virtual}"))
        if real:
            tool(folder, "ptxas", f"-arch=sm_{real}", f"{virtual}.ptx", "-o", f"{real}.cubin")
        kind, file = ("elf", f"{real}.cubin") if real else ("ptx", f"{virtual}.ptx")
        words.append(f"--image3=kind={kind},sm={real or virtual},file={file}")
    tool(folder, "fatbinary", "--create=all.fatbin", *words)
    return (folder / "all.fatbin").read_bytes()


@pytest.mark.parametrize(
    ("images", "gpu", "target"),
    [
        ("75 80 89", "sm_86", "sm_80"),
        ("90 90a 90>90 90a>90a", "sm_90", "sm_90a"),
        ("90 90a", "sm_90", "sm_90a"),
        ("90 90a 90a>90a", "sm_100", "sm_90"),
        ("75 75>75", "sm_90", "sm_75"),
        ("75 80 75>90", "sm_90", "sm_75"),
        ("80 86 80>80", "sm_86", "sm_80"),
    ],
)
def test_the_ptx_is_that_of_the_code_that_would_run(tmp_path, images, gpu, target):
    (found,) = ptx_of([fatbin_of(tmp_path, *images.split())], gpu)
    assert re.search(r"\.target (\w+)", found)[1] == target


@pytest.mark.parametrize(
    ("images", "gpu", "cause"),
    [
        ("90>90", "sm_90", "has no PTX; build it with -gencode arch=compute_90,code=compute_90$"),
        ("75 90>90", "sm_90", "only PTX is for compute_75, .*code=compute_90$"),
        ("90 90a>90a", "sm_90", "only PTX is for compute_90, .*code=compute_90a$"),
        ("90", "sm_80", "only PTX is for compute_90, .*code=compute_80$"),
    ],
)
def test_other_code_is_refused_with_the_flag_that_would_do(tmp_path, images, gpu, cause):
    with pytest.raises(NoPtx, match=cause):
        ptx_of([fatbin_of(tmp_path, *images.split())], gpu)


def test_a_cubins_own_copy_beats_other_ptx_and_ptx_without_lines(built, tmp_path):
    for arch in 75, 90:
        (tmp_path / "tiny.ptx").write_text(TINY.format(f"sm_{arch}"))
        images = f"elf,sm=90,file={built}/whole.cubin", f"ptx,sm={arch},file=tiny.ptx"
        tool(tmp_path, "fatbinary", "--create=x.fatbin", *(f"--image3=kind={i}" for i in images))
        (found,) = ptx_of([(tmp_path / "x.fatbin").read_bytes()], "sm_90")
        assert accesses(found) == accesses((built / "whole.ptx").read_text())


def test_text_and_what_is_no_module(tmp_path):
    text = TINY.format("sm_90")
    assert ptx_of([b"\xef\xbb\xbf" + text.encode() + b"\0junk"], "sm_90") == [text]
    fatbin_of(tmp_path, "90>90")
    with pytest.raises(NoPtx, match="-lineinfo"):
        ptx_of([(tmp_path / "90.cubin").read_bytes()], "sm_90")
    with pytest.raises(InstrumentError, match="damaged: it is not a fatbin, a cubin or PTX"):
        ptx_of([b"junk"], "sm_90")
    with pytest.raises(InstrumentError, match="larger than the limit"):
        ptx_of([bytes(2 * fatbin.MAX_IMAGE_BYTES + 1)], "sm_90")


@seeded(150)
@given(data=st.data())
def test_damage_is_refused_or_harmless(built, data):
    blob = bytearray(
        (built / data.draw(st.sampled_from(["both.cubin", "both.fatbin"]))).read_bytes()
    )
    tables = Elf((built / "both.cubin").read_bytes()).named(".debug_line", ".nv_debug_line_sass")
    ranges = [(0, len(blob)), *((each.start, each.start + each.size) for each in tables)]
    places = st.one_of(*(st.integers(start, end - 1) for start, end in ranges))
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=6)):
        blob[place] = byte
    with contextlib.suppress(InstrumentError):
        assert all(isinstance(each, str) for each in ptx_of([bytes(blob)], "sm_90"))


@seeded(20)
@given(
    st.lists(
        st.tuples(st.integers(1, 5000), st.integers(1, 2), st.integers(1, 1 << 20)), min_size=1
    )
)
def test_line_tables_read_as_the_assembler_wrote_them(tmp_path_factory, steps):
    lines, want, address = ['.file 1 "one/a.cu"', '.file 2 "b.cu"'], [], 0
    for size, file, line in steps:
        lines += f".loc {file} {line}", "nop", f".skip {size - 1}"
        want.append((address, ["one/a.cu", "b.cu"][file - 1], line))
        address += size
    output = tmp_path_factory.getbasetemp() / "lines.o"
    command = [program("as"), "--gdwarf-3", "-W", "-o", output]
    subprocess.run(command, input="\n".join([*lines, ""]), text=True, check=True)
    elf = Elf(output.read_bytes())
    table = elf.data(*elf.named(".debug_line"))
    (found,) = line_table.sequences(table)
    assert [(row.address, found.files[row.file], row.line) for row in found.rows] == want
    with pytest.raises(Damaged):
        line_table.sequences(struct.pack("<I", len(table)) + table[4:])
