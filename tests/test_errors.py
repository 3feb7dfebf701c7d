"""Each mistake gets a short message with its cause and, where there is one, its mend."""

import subprocess

import pytest
from support import PROGRAMS, cli, program, refusal

from instrument.platforms.cuda.gpu import present_gpu

SOURCE = PROGRAMS / "endings.cu"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "COMMAND"),
        ("run", "no source file is given"),
        ("run absent.cu", "there is no file absent.cu"),
        ("run absent", "there is no file absent"),
        ("run notes.txt", "neither an executable nor a source"),
        ("build notes.txt -o out", "not a source file that we know"),
        ("build a.cu", "-o"),
        ("build a.cu -o a.cu", "is also an input"),
        ("build a.cu -o .", "it is a folder"),
        ("build a.cu -o absent/out", "there is no folder absent"),
        ("build a.cu -o out -- x", "only `instrument run`"),
        ("build a.cu -o out --arch sm_20", "unknown architecture 'sm_20'"),
        ("build a.cu -o out -arch=sm_90", "use --arch"),
        ("build a.cu -o out -I", "-I needs a value"),
        ("build a.cu -o out --hooks absent.cu", "there is no file absent.cu"),
        ("build a.cu -o out --json r.json", "belongs to `instrument run`"),
        ("run a.cu -o out", "belongs to `instrument build`"),
        ("run a.cu --tools count", "did you mean --tool?"),
        ("run a.cu --tool absent.py", "cannot read absent.py"),
        ("run a.cu --timeout 0", "not a positive number"),
        ("run a.cu --json absent/r.json", "there is no folder absent"),
        ("run a.cu --results notes.txt", "cannot make the folder notes.txt"),
        ("report absent", "no results at absent"),
        ("report .", "no results in ."),
        ("report notes.txt", "is not a results file"),
        ("opt notes.txt -o out.exe", "end its name with .bc, .ll, .ptx"),
        ("opt notes.txt -o out.ll", "notes.txt:1:1"),
        ("opt a.cu -o out.ll", "a.cu is empty"),
    ],
)
def test_bad_usage(tmp_path, words, message):
    (tmp_path / "a.cu").touch()
    (tmp_path / "notes.txt").write_text("some notes\n")
    assert message in refusal(*words.split(), cwd=tmp_path)


@pytest.mark.parametrize(
    ("source", "messages"),
    [
        (
            "__device__ int absent(int);\n__global__ void k(int* p) { *p = absent(1); }",
            ["a.cu:2: the device function absent(int) is used but not defined", "__device__"],
        ),
        ("int main() {\n  return wrong;\n}", ["a.cu:2:10: error: use of undeclared identifier"]),
        ("void absent();\nint main() { absent(); }", ["linking failed", "absent()"]),
    ],
    ids=["device function", "syntax", "host function"],
)
def test_a_program_that_cannot_be_built(tmp_path, source, messages):
    (tmp_path / "a.cu").write_text(source)
    said = refusal("build", "--tool=count", "a.cu", "-o", "out", cwd=tmp_path)
    assert [message for message in messages if message not in said] == []
    assert not (tmp_path / "out").exists()


def test_a_pass_that_leaves_invalid_ir_is_named(tmp_path):
    (tool := tmp_path / "vandal.py").write_text(
        "from instrument import Pass\n"
        "class Vandal(Pass):\n"
        "    def run(self, module, context):\n"
        "        module.kernels[0].blocks[0].terminator.erase()\n"
    )
    options = "--tool=count", "--tool", tool, "--keep", tmp_path
    assert "the pass vandal left invalid IR" in refusal("run", *options, SOURCE)
    assert "fill" in (tmp_path / "endings.device.invalid.ll").read_text()


@pytest.mark.skipif(present_gpu() is not None, reason="needs a machine with no GPU")
def test_no_gpu(tmp_path):
    cli("build", "--tool=count", SOURCE, "-o", tmp_path / "app")
    for words in (["--device=gpu", SOURCE], [tmp_path / "app"]):
        cause, mend = refusal("run", *words).splitlines()
        assert "no GPU" in cause
        assert "--device cpu" in mend


@pytest.mark.skipif(present_gpu() is not None, reason="the real driver would be loaded")
def test_too_old_a_driver(tmp_path):
    (source := tmp_path / "driver.cpp").write_text("""#include <cstring>
        extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
        extern "C" int cuGetProcAddress_v2(const char* name, void** found, int, long, int*) {
          *found = strcmp(name, "cuDriverGetVersion") ? nullptr : (void*)cuDriverGetVersion;
          return 0;
        }""")
    library = tmp_path / "libcuda.so.1"
    subprocess.run([program("g++"), "-shared", "-fPIC", source, "-o", library], check=True)
    said = refusal("run", "--device=gpu", SOURCE, LD_LIBRARY_PATH=tmp_path)
    assert "too old: it supports CUDA 12.4" in said
    assert "580" in said
