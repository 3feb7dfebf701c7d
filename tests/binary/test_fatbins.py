"""`inspect` and `replace` on what nvcc and we build."""

import contextlib
import json
import random
import subprocess
from pathlib import Path

import pytest
from support import ROOT, cli, program, refusal, seeded

from instrument import InstrumentError
from instrument.platforms.cuda.gpu import present_gpu
from instrument.platforms.cuda.sdk import find_cuda

pytest.importorskip("elftools")
pytest.importorskip("cramjam")
from instrument.binary import fatbin, interface
from instrument.binary.contents import open_parts
from instrument.cli import inspection
from instrument.platforms.cuda import replacing
from instrument.support.damage import Damaged, reading

PROGRAMS = Path(__file__).parent / "programs"
SCALE = "_Z5scalePic4Pairi"
LAYOUT = [(0, 8), (8, 1), (16, 16), (32, 4)]  # of (int*, char, Pair, int), by C's rules


def call(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done


def padded(cubin):
    """As a fatbin holds it. Newer toolkits make cubins whose size is no multiple of eight."""
    return cubin + bytes(-len(cubin) % 8)


def cuda_tool(name, *words, cwd=None):
    path = find_cuda().program(name)
    return call(path if path.exists() else pytest.skip(f"needs {name}"), *words, cwd=cwd)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """nvcc's object for scale.cu, with its stages; and a second object, with another kernel."""
    folder = tmp_path_factory.mktemp("nvcc")
    arch = present_gpu().arch if present_gpu() else "sm_90"
    common = f"-arch={arch}", "-c", "-Xcompiler=-fPIC"
    cuda_tool("nvcc", *common, "--keep", "-maxrregcount=32", PROGRAMS / "scale.cu", cwd=folder)
    (folder / "other.cu").write_text('extern "C" __global__ void other() {}\n')
    cuda_tool("nvcc", *common, "other.cu", cwd=folder)
    call(program("g++"), "-c", "-fPIC", PROGRAMS / "spy.cpp", cwd=folder)
    (folder / f"scale.{arch}.cubin").rename(folder / "scale.cubin")
    return folder


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def link(built, *inputs, output="app"):
    spy = built / "spy.o", "-Wl,--wrap=__cudaRegisterFatBinary"
    cudart = find_cuda().library_directory / "libcudart_static.a"
    call("g++", *inputs, *spy, cudart, "-ldl", "-lrt", "-pthread", "-o", output)
    return Path(output)


def edited(ptx, growth):
    """Adds 5000 in place of 1000, and a table that no compression can shrink."""
    assert ptx.count(", 1000;") == 1
    numbers = ",".join(map(str, random.Random(0).randbytes(growth)))
    table = f".visible .global .b8 added_numbers[{growth}] = {{{numbers}}};\n" * bool(growth)
    Path("new.ptx").write_text(ptx.replace(", 1000;", ", 5000;") + table)
    return Path("new.ptx")


def replace(binary, code, output="out"):
    (part,) = open_parts(binary)
    Path(output).write_bytes(replacing.replace(part, replacing.Code.read(code), None).content)
    Path(output).chmod(0o755)
    return Path(output)


def registered(*command):
    return [each.images for each in fatbin.split(call(*command).stderr)]


def test_inspect_lists_and_extracts(built):
    call("ar", "rc", "lib.a", link(built, "-shared", built / "other.o", output="a long name é.so"))
    call("ar", "r", "lib.a", built / "scale.o", built / "spy.o")
    shown = cli("inspect", "lib.a", "--json", "r.json", "--extract", "x").stdout
    assert "lib.a(a long name é.so): shared library\n" in shown
    assert "kernel   scale(int*, char, Pair, int)\n    function twice(int)\n" in shown
    images = json.loads(Path("r.json").read_text())["parts"][1]["fatbins"][0]["images"]
    assert sorted(each["kind"] for each in images) == ["cubin", "ptx"]
    for image in images:
        (kernel,) = image["kernels"]
        assert [(each["offset"], each["size"]) for each in kernel["parameters"]] == LAYOUT
        assert image["variables"] == [{"symbol": "table", "name": "table", "size": 16}]
    (cubin,) = Path("x").glob("scale.o.1.sm_*.cubin")
    assert padded(cubin.read_bytes()) == padded((built / "scale.cubin").read_bytes())
    cubin.with_suffix(".ptx").write_text("my edits")
    assert "exists, and differs" in refusal("inspect", "lib.a", "--extract", "x")
    assert "static library" in refusal("replace", "lib.a", cubin, "-o", "out")


@pytest.mark.parametrize(("mode", "name"), [("none", ""), ("speed", "lz4"), ("size", "zstd")])
def test_compressed_fatbins(built, mode, name):
    sm = interface.of_ptx((built / "scale.ptx").read_bytes()).arch[3:]
    options = [f"--compress-mode={mode}", *["--compress-all"] * bool(name), "--create=a.fatbin"]
    cuda_tool("fatbinary", "-64", *options, f"--image3=kind=elf,sm={sm},file={built}/scale.cubin")
    (part,) = open_parts(Path("a.fatbin"))
    (image,) = part.fatbins[0].fatbin.images
    assert image.compression == name
    assert padded(image.code()) == padded((built / "scale.cubin").read_bytes())
    new = edited((built / "scale.ptx").read_text(), 0)
    cuda_tool("ptxas", f"-arch=sm_{sm}", new, "-o", "new.cubin")
    (part,) = open_parts(replace(Path("a.fatbin"), Path("new.cubin")))
    (image,) = part.fatbins[0].fatbin.images
    assert (image.compression, padded(image.code())) == (
        name,
        padded(Path("new.cubin").read_bytes()),
    )


@pytest.mark.parametrize("form", ["object", "-pie", "-no-pie", "-shared"])
def test_cuda_is_handed_the_new_code(built, form):
    """The second object's fatbin follows the one that changes, so it has to move."""
    objects = built / "scale.o", built / "other.o"
    if form == "object":
        call("ld", "-r", *objects, "-o", binary := Path("both.o"))
    else:
        binary = link(built, form, *objects)

    def launch(path):
        if form == "-shared":
            call("g++", f"./{path}", "-o", "user")
        elif form == "object":
            link(built, path, output="user")
        return registered("./user" if form in ("object", "-shared") else f"./{path}")

    _, untouched = launch(binary)
    for step, growth in enumerate([20_000, 0, 40_000]):
        new = edited((built / "scale.ptx").read_text(), growth)
        binary = replace(binary, new, f"out{step}")
        if step == 2 and form != "object":
            call("strip", binary)
        changed, other = launch(binary)
        by_kind = {each.kind: each for each in changed}
        arch = by_kind["cubin"].arch
        cuda_tool("ptxas", f"-arch={arch}", "-maxrregcount=32", new, "-o", "expected.cubin")
        assert by_kind["cubin"].code().startswith(Path("expected.cubin").read_bytes())
        assert (b", 5000;" in by_kind["ptx"].code(), other) == (True, untouched)
        assert by_kind["ptx"].options == "-maxrregcount=32"
        assert call("readelf", "-lSW", binary).stderr == b""


@pytest.mark.gpu
@pytest.mark.parametrize("maker", ["nvcc", "nvcc -rdc", "instrument"])
def test_a_replaced_kernel_runs(maker):
    source, library = PROGRAMS / "scale.cu", f"-L{find_cuda().library_directory}"
    nvcc = "nvcc", f"-arch={present_gpu().arch}", library
    if maker == "instrument":
        cli("build", "--tool=count", source, "-o", "old")
    else:
        cuda_tool(*nvcc, *["-dc"] * ("rdc" in maker), source, "-o", "old")
    cli("inspect", "old", "--extract", "x")
    (ptx,) = Path("x").glob("*.ptx")
    cli("replace", "old", edited(ptx.read_text(), 20_000), "-o", "new")
    if "rdc" in maker:
        cuda_tool(*nvcc, Path("new").rename("new.o"), "-o", "new")
    assert call("./new").stdout == b"5042\n"
    assert call("env", "CUDA_FORCE_PTX_JIT=1", "./new").stdout == b"5042\n"
    if "rdc" not in maker:  # and back again, to a smaller cubin
        cli("replace", "new", ptx.with_suffix(".cubin"), "-o", "back")
        assert call("./back").stdout == b"1042\n"


def test_what_does_not_match_is_named(built):
    ptx = (built / "scale.ptx").read_text()
    arch = interface.of_ptx(ptx.encode()).arch
    for old, new, message in [
        (f".target {arch}", ".target sm_75", f"is PTX for sm_75, but the fatbin has .* for {arch}"),
        (f".u8 {SCALE}_param_1", f".u16 {SCALE}_param_1", "2 has 2 bytes at offset 8, not 1 at 8"),
        ("_param_3\n)", "_param_3, .param .u8 more\n)", "it takes 5 parameters, not 4"),
        (SCALE, "_Z5scalePf", r"Pair, int\) is missing; it has scale\(float\*\)"),
        ("table[16]", "table[32]", "the variable table has 32 bytes, not 16"),
        (", 1000;", ", oops;", "assembling new.ptx for sm_.* failed:\n.*line"),
    ]:
        Path("new.ptx").write_text(ptx.replace(old, new))
        with pytest.raises(InstrumentError, match=message):
            replace(built / "scale.o", Path("new.ptx"))
    cuda_tool("ptxas", "-c", f"-arch={arch}", built / "scale.ptx", "-o", "new.cubin")
    assert "it must be linked" in refusal("replace", built / "scale.o", "new.cubin", "-o", "out")
    assert not Path("out").exists()


def test_the_command_takes_windows_text_and_says_what_stays_old(built):
    ptx = (built / "scale.ptx").read_text()
    sm = interface.of_ptx(ptx.encode()).arch[3:]
    Path("old.ptx").write_text(ptx.replace(f"sm_{sm}", "sm_75"))
    images = (
        f"--image3=kind=ptx,sm={sm},file={built}/scale.ptx",
        "--image3=kind=ptx,sm=75,file=old.ptx",
    )
    cuda_tool("fatbinary", "-64", "--create=one", *images)
    Path("two").write_bytes(Path("one").read_bytes() * 2)
    Path("né w.ptx").write_text(f"// é\n{ptx}", encoding="utf-8-sig", newline="\r\n")
    assert "--fatbin N" in refusal("replace", "two", "né w.ptx", "-o", "out")
    assert "is also an input" in refusal("replace", "two", "né w.ptx", "-o", "two")
    said = cli("replace", "two", "né w.ptx", "--fatbin=2", "-o", "out").stderr
    assert f"in fatbin 2, replaced the ptx for sm_{sm}\n" in said
    assert "the old code remains in the ptx for sm_75" in said


def test_inspect_shows_tools_and_sites(cuda):
    path = cuda.build(ROOT / "tests/programs/endings.cu", tools=["count"]).path
    shown = cli("inspect", path, "--sites").stdout
    assert f"endings.cu, instrumented for the {cuda.device.upper()} with count\n" in shown
    assert "endings.cu:9 write global store fill(int*)" in " ".join(shown.split())


def test_ptx_declarations():
    found = interface.of_ptx(
        b"""// .entry commented(.param .u8 a) {
        .target sm_90a, debug
        .file 1 "a // .entry quoted() {"
        .extern .func (.param .b32 r) vprintf(.param .b64 a, .param .b64 b);
        .extern .global .u32 elsewhere;
        .global .attribute(.managed) .align 8 .v2 .f32 grid [3][2] = {1};
        .global .b8 $str[3];
        .weak .func helper() .noreturn { trap; }
        .entry bare { ret; }
        .visible .entry k(.param .u8 a, .param .u64 .ptr .global .align 1 b,
                          /* , */ .param .align 16 .b8 c[20]) .maxntid 64, 1, 1
        { ld.global.u32 %r1, [a]; }"""
    )
    kernels = {"bare": [], "k": [(0, 1), (8, 8), (16, 20)]}
    assert found == interface.Interface("sm_90a", kernels, ["helper"], {"grid": 48})


hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
quick = seeded(150)


@quick
@given(
    st.lists(
        st.sampled_from([*'(),[]{;"\n9', ".entry k", ".func", ".global ", ".b0 ", ".align 0", "/*"])
    )
)
def test_any_ptx_has_an_interface(pieces):
    assert interface.of_ptx(".target sm_90\n{}".format("".join(pieces)).encode()).arch == "sm_90"


@quick
@given(
    st.sampled_from(["scale.o", "scale.cubin", "scale.fatbin", "archive"]),
    st.randoms(use_true_random=True),
)
def test_damaged_binaries_are_refused_or_described(built, name, chance):
    if name == "archive":
        call("ar", "rc", name, built / "other.o")
    content = bytearray((Path(name) if name == "archive" else built / name).read_bytes())
    for _ in range(3):  # headers are at both ends
        at = chance.choice([chance.randrange(200), -chance.randrange(9, 2000) % (len(content) - 8)])
        content[at : at + 4] = chance.choice([b"\xff" * 4, bytes(4), b"\1\0\0\0", b""])
    Path("bad").write_bytes(content)
    with contextlib.suppress(InstrumentError), reading("bad"):
        assert list(
            inspection.describe("bad", inspection.as_json(open_parts(Path("bad"))), with_sites=True)
        )


def test_damage_is_named(built):
    Path("cut").write_bytes((built / "scale.fatbin").read_bytes()[:-100])
    assert "cut is damaged: a fatbin is cut short by 100 bytes" in refusal("inspect", "cut")
    assert "is not an ELF file" in refusal("inspect", built / "scale.ptx")
    (whole,) = fatbin.split((built / "scale.fatbin").read_bytes())
    stored = next(each.stored for each in whole.images if each.compression)
    for at, value, message in [(60, 1, "limit of 512 MiB"), (57, 0xFF, "cannot be decompressed")]:
        with pytest.raises(Damaged, match=message):
            fatbin.Image(stored[:at] + bytes([value]) + stored[at + 1 :]).code()
