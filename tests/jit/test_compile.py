"""`instrument.compile`: launches, arguments, names and device functions."""

import ctypes
import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
from support import line_of

import instrument
from instrument import InstrumentError

KERNELS = Path(__file__).parent / "programs" / "kernels.cu"
FLOATS = np.zeros(4, np.float32)


@pytest.fixture
def module(cuda_device):
    with instrument.compile(KERNELS, tools=["memcheck"], device=cuda_device) as compiled:
        yield compiled


def test_saxpy(module, cuda_device):
    x, y = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    module["saxpy"].launch(4, 256, 1000, 2.0, x, y)
    assert (y == 2 * x + 1).all()
    report = module.results()
    assert (report.findings, report.complete, report.device) == ([], True, cuda_device)


def test_scalars_of_every_width(module):
    out = np.zeros(8)
    given = -128, 65535, 2**53, 0.1, 1.5, True, np.uint8(1), (0, ctypes.c_float(7))
    module["widths"].launch(1, 1, *given, out)
    assert out.tolist() == [-128, 65535, 2**53, 0.1, 1.5, 1, 1, 7]


@dataclasses.dataclass
class Span:
    count: int
    data: object
    steps: object
    is_on: bool


def test_structs_may_hold_arrays(module):
    data = np.array([10.0, 20, 30])
    by_name = {"steps": [2, 0, 1], "is_on": True, "data": data, "count": 5}
    for span in (by_name, tuple(by_name.values()), Span(**by_name)):
        out = np.zeros(3)
        module["gather"].launch(1, 3, span, out)
        assert out.tolist() == [35, 15, 25]
    assert not module.results().findings
    module["gather"].launch(1, 3, {**by_name, "steps": np.array([0, 1, 3], np.int16)}, out)
    (finding,) = module.results().findings
    assert finding.line == line_of(KERNELS, "// gathers")
    assert "just past the end of the 24-byte array 'span'" in finding.message


def test_a_copy_is_not_confused_with_an_earlier_one_at_its_address(module):
    low, high = sorted((np.zeros(3), np.zeros(3)), key=lambda each: each.ctypes.data)
    for data, out in [(low, high), (high, low)] * 4:
        module["gather"].launch(1, 3, ([0, 1, 2], True, data, 0), out)
    module["gather"].launch(1, 3, ([0, 1, 3], True, low, 0), high)
    (finding,) = module.results().findings
    assert "the 24-byte array 'span'" in finding.message


def test_structs_from_ctypes_and_numpy(module):
    class Inner(ctypes.Structure):
        _fields_ = (("steps", ctypes.c_short * 3), ("is_on", ctypes.c_bool))

    record = np.array(([1, 2, 3], True), [("steps", "i2", 3), ("is_on", "?")])
    for given in (Inner((1, 2, 3), True), record, record[()], bytes(Inner((1, 2, 3), True))):
        assert module["flipped"](given)._asdict() == {"steps": [3, 0, 1], "is_on": False}


def test_arrays_of_structs(module):
    pairs = np.arange(8, dtype=np.float32)
    module["swap_halves"].launch(1, 2, pairs)
    assert pairs.tolist() == [2, 3, 0, 1, 6, 7, 4, 5]
    fields = [("mass", "f4"), ("speed", "f8")]
    particles, out = np.array([(2, 3), (4, 5)], np.dtype(fields, align=True)), np.zeros(2)
    module["momenta"].launch(1, 2, particles, out)
    assert out.tolist() == [6, 20]
    with pytest.raises(TypeError, match="must be an array of Particle"):
        module["momenta"].launch(1, 2, np.zeros(4, fields), out)  # it lacks the padding


def test_shapes_null_and_more_shared_memory_than_the_default(module):
    out = np.zeros(1, np.uint32)
    module["shape"].launch((1, 3, 2), [4, 5], out, None)
    assert out[0] == 1243
    values = np.arange(64, dtype=np.int32)
    module["reverse"].launch(1, 64, values, shared=60 << 10)
    assert values.tolist() == list(range(64))[::-1]
    assert not module.results().findings


def test_views_of_one_array_stay_one_array_and_keep_their_own_extents(module):
    values = np.arange(8, dtype=np.int32)
    module["add_into"].launch(1, 4, values[:4], values[4:])
    assert values.tolist() == [0, 1, 2, 3, 4, 6, 8, 10]
    module["add_into"].launch(1, 3, values[:2], values)  # the third read is skipped
    assert values.tolist() == [0, 2, 2, 3, 4, 6, 8, 10]
    (finding,) = module.results().findings
    assert "past the end of the 8-byte array 'from'" in finding.message


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((4, 1.0, FLOATS), "takes 4 arguments, and got 3"),
        ((4.0, 1.0, FLOATS, FLOATS), "argument 1 .* int n, must be an integer, not a float"),
        ((2**31, 1.0, FLOATS, FLOATS), "must be from -2147483648 to 2147483647"),
        ((4, FLOATS[:1], FLOATS, FLOATS), "float a, must be a number, not a ndarray"),
        ((4, "1", FLOATS, FLOATS), "must be a number, not a str"),
        ((4, 1e300, FLOATS, FLOATS), "cannot hold 1e"),
        (
            (4, 1.0, np.zeros(4), FLOATS),
            r"const float\* x, must be an array of float, not of float64",
        ),
        ((4, 1.0, np.zeros(4, "i4"), FLOATS), "not of int32"),
        ((4, 1.0, np.zeros(4, ">f4"), FLOATS), "a device cannot read"),
        ((2, 1.0, FLOATS[::2], FLOATS), "has gaps"),
        ((4, 1.0, FLOATS[::-1], FLOATS), "runs backwards"),
        ((4, 1.0, FLOATS, np.frombuffer(bytes(16), "f4")), "is read-only"),
        ((4, 1.0, FLOATS, 12345), "for an address, use ctypes.c_void_p"),
        ((4, 1.0, FLOATS, [1.0]), "must be an array, not a list"),
    ],
)
@pytest.mark.devices("cpu")
def test_arguments_are_checked(module, values, message):
    with pytest.raises(InstrumentError, match=message):
        module["saxpy"].launch(1, 4, *values)
    assert module["launches"].read() == 0


def test_bad_launches_are_refused(module):
    for grid in (0, -1, (1, 1, 1, 1), 1.0):
        with pytest.raises(TypeError, match="grid"):
            module["saxpy"].launch(grid, 1, 4, 1.0, FLOATS, FLOATS)
    with pytest.raises(instrument.KernelError, match=r"the block \(2048, 1, 1\)"):
        module["saxpy"].launch(1, 2048, 4, 1.0, FLOATS, FLOATS)
    with pytest.raises(TypeError, match="must have the members steps, is_on, data, count"):
        module["gather"].launch(1, 1, {"steps": 1}, np.zeros(1))
    with pytest.raises(TypeError, match="is not a device function"):
        module["saxpy"](4, 1.0, FLOATS, FLOATS)
    module["saxpy"].launch(1, 4, 4, 1.0, FLOATS, FLOATS)
    assert module["launches"].read() == 1


def test_names(module):
    floats, ints = np.ones(1, np.float32), np.ones(1, np.int32)
    for name in ("maths::scale", "maths::scale<float,3>", "maths::scale<float, 3>(float *)"):
        module[name].launch(1, 1, floats)
    module["maths::scale<int>"].launch(1, 1, ints)  # nothing in the source uses this one
    assert (floats[0], ints[0], module["launches"].read()) == (27, 2, 4)
    module["fill(int*)"].launch(1, 1, ints)
    module["_Z4fillPf"].launch(1, 1, floats)
    assert (ints[0], floats[0]) == (1, 2)
    with pytest.raises(KeyError, match=r"name one of fill\(int\*\), fill\(float\*\)"):
        module["fill"]
    assert {"saxpy", "sum_of", "weights"} <= set(module)


@pytest.mark.devices("cpu")
def test_a_missing_name_lists_the_others(module):
    listed = "kernels saxpy, gather.*device functions sum_of, .*variables launches"
    with pytest.raises(InstrumentError, match=listed + ".*\n.*did you mean saxpy") as caught:
        module["saxpi"]
    assert "clang" not in str(caught.value)
    with pytest.raises(KeyError, match=listed):
        module["saxpy; int x = 0"]
    with pytest.raises(KeyError, match="undeclared identifier 'nothing'"):
        module["twice<nothing>"]
    with pytest.raises(KeyError, match="name one instance, as in twice<float>"):
        module["twice"]


def test_device_functions(module):
    assert module["sum_of"](np.arange(10, dtype=np.float32), 4) == 6
    assert module["factorial"](20) == 2432902008176640000
    assert module["is_odd"](7) is True
    assert module["twice<double>"](0.25) == 0.5
    value = np.array([40], np.int32)
    assert module["increment"](value, 2) is None
    assert value[0] == 42
    assert not module.results().findings
    assert module["sum_of"](np.ones(3, np.float32), 4) == 3
    (finding,) = module.results().findings
    assert finding.kernel == "sum_of(float const*, int)"
    assert [frame.line for frame in finding.stack] == [line_of(KERNELS, "sum_of's line")]


def test_functions_and_kernels_share_their_variables(module):
    assert module["weights"].read() == [1, 2, 3]
    module["launches"].write(9)
    module["saxpy"].launch(1, 1, 0, 0, None, None)
    assert module["weighed"](1) == 2 * 10 + 0.5
    module["weights"].write(np.array([0, 7, 0], np.float32))
    assert module["weighed"](1) == 7 * 10 + 1.5
    assert module["hidden"].read() == 2.5
    assert not module.results().findings


def test_earlier_functions_link_into_later_kernels(cuda_device):
    def compiled(source, *link):
        return instrument.compile(source, ["count"], cuda_device, link=link)

    first = compiled("""
        static __device__ int calls; __constant__ int step = 10;
        __device__ int next() { return step * ++calls; }""")
    second = compiled(
        """static __device__ int calls = 1000; __device__ int next();
        __device__ int both() { return next() + ++calls; }""",
        first,
    )
    third = compiled("__device__ int both(); __global__ void k(int* o) { *o = both(); }", second)
    assert first["next"]() == 10
    first["step"].write(100)
    first.close()  # what uses its variables keeps them
    out = np.zeros(1, np.int32)
    third["k"].launch(1, 1, out)
    assert (out[0], second["calls"].read()) == (200 + 1001, 1001)
    assert sum(row.count for row in third.results().sites if row.access == "write") == 3
    with pytest.raises(InstrumentError, match=r"next\(\) is used but not defined"):
        compiled("__device__ int next(); __global__ void k() { next(); }")


IR = """
target triple = "nvptx64-nvidia-cuda"
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
define i32 @plus(i32 %a, i32 %b) { %sum = add i32 %a, %b
  ret i32 %sum }
define ptx_kernel void @iota(ptr %out, i32 %start) {
  %lane = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %at = getelementptr i32, ptr %out, i32 %lane
  %value = call i32 @plus(i32 %lane, i32 %start)
  store i32 %value, ptr %at
  ret void
}
"""


def test_llvm_ir_as_text_and_bitcode(cuda_device):
    from llvmlite import binding

    for source in (IR, binding.parse_assembly(IR).as_bitcode()):
        module, out = instrument.compile(source, "memcheck", cuda_device), np.zeros(3, np.int32)
        module["iota"].launch(1, 4, out, -1)
        assert (out.tolist(), module["plus"](2, -5)) == ([-1, 0, 1], -3)
        assert "12-byte array 'out'" in module.results().findings[0].message


def test_flags_headers_and_odd_text(cuda_device, tmp_path, monkeypatch):
    folder = tmp_path / "dossier é"
    folder.mkdir()
    monkeypatch.chdir(folder)
    source = '\ufeff#include "b.h"\r\n__global__ void k(int* o) { o[N] = B; }\r\n'
    for value in (1, 2):  # the cache must notice the header
        (folder / "b.h").write_text(f"#define B {value}")
        module = instrument.compile(source, "count", cuda_device, flags="-DN=1", name="mon é.cu")
        module["k"].launch(1, 1, out := np.zeros(2, np.int32))
        assert out[1] == value
    assert [(row.file, row.line) for row in module.results().sites] == [("mon é.cu", 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "__global__ void k() { oops; }"}, r"kernel.cu:1:23: error: use of undeclared"),
        ({"source": "define void @k( {"}, "is not valid IR"),
        ({"source": 'target triple = "x86_64-linux"'}, "the IR is for x86_64"),
        ({"source": "kernel.cu"}, "for a file, give a pathlib.Path"),
        ({"source": Path("absent.cu")}, "absent.cu"),
        ({"source": 3}, "cannot compile int objects"),
        ({"source": " " * (2**26 + 1)}, "more than 64 MiB"),
        ({"source": "", "tools": ["memchek"]}, "did you mean memcheck"),
        ({"source": "", "device": "tpu"}, "there is no device 'tpu'"),
        ({"source": "", "name": "../a.cu"}, "cannot name a source"),
        ({"source": "", "flags": ["-rdc=true"]}, "join modules with link"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input(arguments, message):
    with pytest.raises(InstrumentError) as caught:
        instrument.compile(**{"device": "cpu", **arguments})
    assert re.search(message, str(caught.value))


def test_a_gpu_image_is_made_for_each_kind_of_unit():
    """Where there is no GPU, ptxas is still the judge of what would be loaded."""
    from instrument.jit import building, engine, entries, sources
    from instrument.plugin.loading import load_all
    from instrument.toolchain.flags import Flags

    source = sources.take(KERNELS)
    settings = building.Settings(engine.engine_for("gpu"), load_all(["count"]), "sm_90", Flags())
    whole = building.build(source, settings)
    wanted = entries.Wanted("weighed", is_symbol=False)
    part = building.build(source, settings, wanted=wanted, earlier=whole.own_variables)
    assert {each.image[:4] for each in (whole, part)} == {(0xBA55ED50).to_bytes(4, "little")}
    assert (part.imports, len(part.kernels)) == (["launches", "_ZL6hidden"], 1)


def test_a_compiler_abort_is_an_exception():
    from instrument.jit import building, engine, sources
    from instrument.toolchain.flags import Flags

    source = sources.take("""
        declare i32 @llvm.nvvm.redux.sync.add(i32, i32)
        define ptx_kernel void @k(ptr %o) {
          %sum = call i32 @llvm.nvvm.redux.sync.add(i32 1, i32 -1)
          store i32 %sum, ptr %o
          ret void }""")
    with pytest.raises(InstrumentError, match="LLVM aborted"):
        building.build(source, building.Settings(engine.engine_for("gpu"), [], "sm_75", Flags()))
