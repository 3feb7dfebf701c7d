"""`instrument.Interpreter`. A step takes a compilation, so each session checks many things."""

import os
import signal
import sys
import threading

import pytest
from support import ROOT

from instrument import InstrumentError, Interpreter, Stopped
from instrument.platforms.cuda.gpu import present_gpu
from instrument.repl.runner import Runner


@pytest.fixture
def session(cuda_device):
    with Interpreter(device=cuda_device, echo=False) as interpreter:
        yield interpreter


def errors(step):
    return [(each.kind, each.file, each.line, each.count) for each in step.report.errors]


def test_device_state_outlives_redefinitions_and_errors(session):
    session.run("""
        __device__ int calls, table[4] = {1, 2, 3, 4};
        __constant__ int weights[2] = {10, 20};
        __managed__ int ticket;
        __device__ int next() { static int last = 100; return ++last; }
        __device__ int f(int i) { return table[i] * weights[i % 2]; }
        __global__ void k(int* out) {
          out[threadIdx.x] = f(threadIdx.x);
          if (atomicAdd(&calls, 1) % 4 == 0) ticket = next();
        }
        int* d;
        cudaMalloc(&d, 4 * sizeof(int));
        auto& four = *(int(*)[4])d;
        #define RUN k<<<1, 4>>>(d); cudaDeviceSynchronize();""")
    assert session.run("RUN; four").value == "{10, 40, 30, 80}"

    with pytest.raises(InstrumentError, match=r"<input 3>:2:\d+: error: .* identifier 'missing'"):
        session.run("int calls = 5;\n__device__ int f(int i) { return missing; }")

    step = session.run("""
        __device__ int* third = &table[2];
        __device__ const int* second = weights + 1;
        __device__ int f(int i) { return *third + *second + i; }
        int changed[2] = {0, 500};
        cudaMemcpyToSymbol(weights, changed, sizeof changed);
        RUN;
        printf("%d\\n", ticket);
        four""")
    assert (step.stdout, step.stderr, step.value) == ("102\n", "", "{503, 504, 505, 506}")
    assert session.run("calls * 2").value == "16"

    step = session.run("""
        __device__ int calls = 7;
        __global__ void k(int* out) { printf("%d %d\\n", calls, out[3]); }
        __global__ void wide() { extern __shared__ char bytes[]; bytes[60000] = 1; }
        cudaFuncSetAttribute(wide, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536);
        k<<<1, 1>>>(d);""")
    assert step.stdout == "7 506\n"
    step = session.run("wide<<<1, 1, 65536>>>(); int first = cudaGetLastError();"
                       "k<<<1, 5000>>>(d); first")  # fmt: skip
    assert step.value == "0"
    assert "a CUDA call in <input 7> failed: invalid" in step.stderr


def test_a_cell_can_be_run_again_and_edited(session):
    cell = """
        #include <vector>
        #define LAST (N - 1)
        const int N = 3;
        enum Side { left, right };
        struct Point { int x, scale; Point(int x) : x(x), scale(1) {} int value() const; };
        int Point::value() const { return x; }
        static int scale = 2;
        struct Tally { static int count; };
        int Tally::count = 7;
        __shared__ int tile[4];
        auto [low, high] = std::make_pair(1, 2);
        namespace { int hidden = 1; }
        template <class T> T grow(T x, int by = 1) { return x + by; }
        int tick() { static int ticks; return ++ticks; }
        printf("cell ");
        std::vector<Point> points(N, Point(printf("ran ")));"""
    assert session.run(cell).stdout == "cell ran "
    step = session.run("""
        Point kept(5);
        void show() { printf("%d %d %d %d %d", kept.value(), scale, LAST, grow(10), hidden); }
        int span() { return high - low; }
        tick(), tick(), ++scale, ++Tally::count, show();""")
    assert step.stdout == "5 3 2 11 1"

    step = session.run(f"{cell}\npoints.push_back(kept); show(); tick() + Tally::count + span()")
    assert (step.stdout, step.value) == ("cell ran 5 2 2 11 1", "9")
    assert [line.split()[-4] for line in step.stderr.splitlines()] == ["low", "high"]

    for old, new in [
        ("N = 3", "N = 2"),
        ("left, right", "right, left"),
        ("int x, scale;", "double x; int scale;"),
        ("static int scale = 2", "float scale = 0.5"),
        ("hidden = 1", "hidden = 9"),
        ("by = 1) { return x + by", "by = 3) { return x * by"),
    ]:
        cell = cell.replace(old, new)
    step = session.run(f'{cell}\nshow(); printf(" %g %d %d", scale, LAST, left); points')
    assert step.stdout == "cell ran 5 2 2 30 9 0.5 1 1"
    assert step.value == "{{x = 4, scale = 1}, {x = 4, scale = 1}}"
    assert sorted(step.stderr.splitlines()) == [
        "instrument: until it is defined again, the earlier N stays in show",
        "instrument: until it is defined again, the earlier scale stays in show",
    ]


def test_values(session):
    with pytest.raises(InstrumentError, match="<input 1>:2:10: fatal error: 'none' file not found"):
        session.run("\n#include <none>")
    step = session.run(r"""
        struct Base { bool flag; };
        struct Opaque { Opaque() {} ~Opaque() {} };
        enum class Level : char16_t { high = 7 };
        struct All : Base {
          float f; long long n; unsigned bits : 3; char c, name[8]; const char* text; int* null;
          short grid[2][2]; dim3 shape; Level level; cudaError_t error; std::pair<int, double> pair;
          Opaque opaque;
        };
        All{{true}, 0.1f, -1ll << 40, 5, '\n', "é\"", "text", 0, {{1, 2}, {3, 4}}, dim3(2),
            Level::high, cudaErrorInvalidValue, {1, 1e100}}""")
    assert step.value == (
        '{{flag = true}, f = 0.1, n = -1099511627776, bits = 5, c = \'\\n\', name = "é\\"", '
        'text = "text", null = nullptr, grid = {{1, 2}, {3, 4}}, shape = {x = 2, y = 1, z = 1}, '
        "level = 7, error = cudaErrorInvalidValue, pair = {1, 1e+100}, opaque = <Opaque>}"
    )


def test_tools_come_and_go(session):
    session.run("""__device__ int table[4];
        __global__ void add(int* out, int i) { out[threadIdx.x] += table[i]; }
        int* d; cudaMalloc(&d, 32 * sizeof(int)); cudaMemset(d, 0, 32 * sizeof(int));
        auto pointer = add;
        __device__ void idle() {} __device__ void (*hook)() = idle;
        __global__ void call() { hook(); }
        cudaStream_t stream; cudaStreamCreate(&stream); cudaGraph_t graph; cudaGraphExec_t run;
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);""")
    session.run("""add<<<1, 32, 0, stream>>>(d, 0);
        cudaStreamEndCapture(stream, &graph); cudaGraphInstantiate(&run, graph);""")

    session.switch_on("memcheck")
    step = session.run("add<<<1, 32>>>(d, 3);")
    assert (step.stderr, step.findings, step.report.complete) == ("", [], True)
    for threads in (33, 34):
        step = session.run(f"add<<<1, {threads}>>>(d, 0);")
        assert errors(step) == [("out-of-bounds", "<input 1>", 2, threads - 32)] * 2
        assert "<input 1>:2: error: " in step.stderr
        assert "128-byte device allocation" in step.stderr
        assert "allocated at <input 1>:3" in step.stderr
    step = session.run(
        "add<<<1, 1>>>(d, 4); pointer<<<1, 1>>>(d, 0); cudaGraphLaunch(run, stream);"
    )
    assert ["16-byte device variable 'table'" in each.message for each in step.findings] == [True]
    assert step.report.reasons == [
        "<input 6> launched a kernel which <input 1> built without memcheck",
        "<input 6> launched a graph that may hold a kernel which <input 2> built without memcheck",
    ]

    if session.device == "cpu":  # CUDA does not promise that the pointer works in another module
        (reason,) = session.run("call<<<1, 1>>>();").report.reasons
        assert "may have called a device function which <input 1> built without" in reason

    with pytest.raises(InstrumentError, match="memcheck has run in this session with other"):
        session.switch_on("memcheck:leaks=false")
    session.switch_off("memcheck")
    session.switch_on("count")
    session.switch_on(ROOT / "examples" / "zero_stores.py")
    assert session.tools == ["count", "zero-stores"]
    for _ in range(2):
        step = session.run("add<<<1, 8>>>(d, 0);")
        assert {(row.access, row.count) for row in step.report.sites} == {
            ("read", 16),
            ("write", 8),
        }
        assert [each.message for each in step.findings] == ["8 of 8 stores wrote zero"]

    assert [each.kind for each in session.close().findings] == ["leak"]
    report = session.report()
    assert sum(row.count for row in report.sites) == 48
    assert sum(each.count for each in report.errors) == 2 + 4 + 1
    assert len(report.reasons) == 2 + (session.device == "cpu")
    session.reset()
    assert (session.report().findings, session.tools) == ([], ["count", "zero-stores"])


def test_initcheck_leaves_earlier_memory_alone_and_says_so(session):
    session.run("""int *early, *late, seven = 7;
        cudaMalloc(&early, 4); cudaMemcpy(early, &seven, 4, cudaMemcpyHostToDevice);
        __global__ void show(int* p) { printf("%d ", *p); }""")
    session.switch_on("initcheck")
    (reason,) = session.run("cudaMalloc(&late, 4);").report.reasons
    assert "allocated before it was switched on" in reason
    step = session.run("show<<<1, 1>>>(early); show<<<1, 1>>>(late);")
    assert step.stdout == "7 0 "
    assert errors(step) == [("uninitialized-read", "<input 1>", 3, 1)]


class Interrupter:
    """Stands in for stdout, and presses Ctrl-C once the step has begun."""

    def write(self, text):
        if "begun" in text:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    def flush(self):
        pass


def test_a_step_that_stops_takes_only_itself(cuda_device, monkeypatch):
    monkeypatch.setattr(sys, "stdout", Interrupter())
    session = Interpreter(device=cuda_device)
    session.run("int total = 1; __global__ void poke(volatile int* p) { *p = 1; } void later();")
    for source, message, status in [
        ("++total; int lost = *(volatile int*)8;", "Segmentation fault; it defines nothing", 139),
        ("throw 3;", "threw int", 134),
        ("assert(total < 0);", "failed an assertion at <input 4>:1: total < 0", 134),
        ("exit(3);", r"called exit\(3\)", 3),
    ]:
        with pytest.raises(Stopped, match=message) as stop:
            session.run(source)
        assert (stop.value.status, stop.value.is_lost) == (status, False)
    with pytest.raises(InstrumentError, match=r"later\(\) is used but not defined"):
        session.run("++total; later();")
    with pytest.raises(KeyboardInterrupt, match="<input 7> was interrupted"):
        session.run('puts("begun"); for (volatile int n = 0;; n = !n) {}')
    assert session.run("const char* lost = 0; total").value == "2"

    with pytest.raises(Stopped, match="a kernel of <input 9> failed: an illegal memory") as stop:
        session.run("poke<<<1, 1>>>((int*)8);")
    assert stop.value.is_lost == (cuda_device == "gpu")
    if cuda_device == "cpu":
        assert session.run("poke<<<1, 1>>>(&total); cudaDeviceSynchronize() + total").value == "1"

    with pytest.raises(Stopped, match=r"status 5; all variables, .* starts anew") as stop:
        session.run('puts("last words"); _Exit(5);')
    assert (stop.value.is_lost, stop.value.step.stdout) == (True, "last words\n")
    with pytest.raises(InstrumentError, match="undeclared identifier 'total'"):
        session.run("total")
    with pytest.raises(KeyboardInterrupt, match="could not be interrupted safely; all variables"):
        session.run("""void spin(void*) { puts("begun"); for (volatile int n = 0;; n = !n) {} }
            cudaLaunchHostFunc(0, spin, nullptr);""")
    assert not session.report().complete


HEADER = """
int values[2] = {SEED, 2};
static __device__ int hidden;
#define ADDER(name, amount) __global__ void add_##name() { hidden += amount; }
#define CHECK(call) do { if (call) abort(); } while (0)
"""


def test_headers_their_macros_and_flags(cuda_device, tmp_path, monkeypatch):
    (folder := tmp_path / "é d").mkdir()
    (folder / "own file.h").write_text(HEADER)
    monkeypatch.chdir(folder)
    with Interpreter(device=cuda_device, flags=["-DSEED=41"], echo=False) as session:
        session.run('\ufeff#include "own file.h"\r\nADDER(some, 1);\r\nadd_some<<<1, 1>>>();')
        monkeypatch.chdir(tmp_path)
        session.run('#include "own file.h"\nADDER(some, 10); add_some<<<1, 1>>>();')
        session.run("CHECK(cudaMemcpyFromSymbol(&values[1], hidden, 4))")
        assert session.run("values").value == "{41, 11}"
        (folder / "own file.h").write_text(HEADER.replace("values[2]", "values[3]"))
        with pytest.raises(InstrumentError, match="the type of values has changed"):
            session.run("values")


def test_steps_are_built_for_a_gpu(monkeypatch):
    """With none present, an earlier variable's address is made up, and no kernel can run."""
    if present_gpu():
        pytest.skip("the other tests use the GPU")
    monkeypatch.setattr("instrument.repl.interpreter.find_gpu", lambda: None)
    monkeypatch.setattr(Runner, "_ask", lambda *_: {"address": 0x7F0000001000})
    with Interpreter(device="gpu", echo=False) as session:
        session.run("__device__ int a[4]; __constant__ int b[4]; int n = 41;")
        step = session.run("""__device__ const int* p = &b[1];
            __global__ void k() { a[threadIdx.x] = b[threadIdx.x] + *p; }
            k<<<1, 1>>>(); n + 1""")
    assert step.value == "42"
    assert "a CUDA call in <input 2> failed" in step.stderr


def test_bad_input_is_named():
    for options, message in [
        ({"device": "tpu"}, "there is no device 'tpu'"),
        ({"tools": ["memchek"]}, "did you mean memcheck"),
        ({"tools": "memcheck"}, "are lists"),
        ({"flags": ["-rdc=true"]}, "no -rdc"),
    ]:
        with pytest.raises(InstrumentError, match=message):
            Interpreter(**options)
    session = Interpreter()
    for source, message in [
        ("\nvoid f() {", "<input 1>:2: this { is never closed"),
        ("f());", r"<input 2>:1: this \) has nothing to close"),
        ("a\0", "is not a character of text"),
        (" " * 2**20 + ";", "longer than the limit"),
    ]:
        with pytest.raises(InstrumentError, match=message):
            session.run(source)
    with pytest.raises(InstrumentError, match="the tool count is not on"):
        session.switch_off("count")
    assert session.run("// nothing").value is None
