"""SYCL programs of several files, libraries and targets."""

import sys

import pytest
from support import ROOT, program

from instrument.platforms.sycl.sdk import find_dpcpp

pytestmark = pytest.mark.dpcpp

FILES = {
    "Makefile": """\
FLAGS = -fsycl -fsycl-targets=spir64,spir64_x86_64 -O2 -Wall -Werror -MMD "@my flags.rsp"
app: main.o plain.o libpart.a
\t$(CXX) $(FLAGS) main.o plain.o -L. -lpart -o $@
libpart.a: part.o
\tar rcs $@ $^
plain.o: plain.cpp
\t$(CXX) -c $<
%.o: %.cpp
\t$(CXX) $(FLAGS) -c $<
-include main.d
""",
    "my flags.rsp": '-I "thé $headers"\r\n-DFIRST=1\r\n',
    "thé $headers/both.h": """\ufeff#include <sycl/sycl.hpp>\r
SYCL_EXTERNAL void store(int* to, int value);\r
void in_part(sycl::queue& queue, int* data);\r
template <int n> void add(sycl::queue& queue, int* data) {\r
  queue.parallel_for(n, [=](sycl::id<1> i) { data[i] += FIRST; }).wait();\r
}\r
""",
    "plain.cpp": "int seven() { return 7; }\n",
    "part.cpp": """#include "both.h"
void store(int* to, int value) { *to = value; }
void in_part(sycl::queue& queue, int* data) { add<8>(queue, data); }
""",
    "main.cpp": """#include "both.h"
int seven();
int main() {
  sycl::queue queue;
  int *data = sycl::malloc_shared<int>(8, queue), value = seven();
  queue.parallel_for(8, [=](sycl::id<1> i) { store(data + i, i ? 0 : value); }).wait();
  add<8>(queue, data);
  in_part(queue, data);
  printf("%d\\n", data[0]);
}
""",
}
LIBRARY = """#include <sycl/sycl.hpp>
extern "C" void NAME(int items) {
  sycl::queue queue;
  int* data = sycl::malloc_shared<int>(items, queue);
  queue.parallel_for<class NAME>(items, [=](sycl::id<1> i) { data[i] = 1; }).wait();
}
"""


def write(folder, files):
    for name, text in files.items():
        (folder.path / name).parent.mkdir(exist_ok=True)
        (folder.path / name).write_text(text)


def rows(report):
    return {(row["file"], row["line"], row["access"]): row["count"] for row in report["sites"]}


def test_make_with_an_archive_and_two_targets(folder):
    write(folder, FILES)
    assert "set INSTRUMENT_DEVICE=sycl" in folder.call("make", "CXX=instrument-cc", status=2).stderr
    (folder.path / "plain.o").unlink()
    folder.call("make", "CXX=instrument-cc", INSTRUMENT_DEVICE="sycl")
    report = folder.run("./app")
    header = "thé $headers/both.h"
    assert (report["output"], report["complete"]) == ("9\n", True)
    assert rows(report) == {
        ("part.cpp", 2, "write"): 8,
        (header, 5, "read"): 16,
        (header, 5, "write"): 16,
    }
    assert "thé\\ $$headers/both.h" in (folder.path / "main.d").read_text()

    # Tools are chosen at the link, so the objects can stay.
    (folder.path / "app").unlink()
    made = folder.call("make", "CXX=instrument-cc", tools=ROOT / "examples" / "zero_stores.py")
    assert " -c " not in made.stdout
    (finding,) = folder.run("./app")["findings"]
    assert (finding["file"], finding["message"]) == ("part.cpp", "7 of 8 stores wrote zero")


def test_cmake(folder):
    cmake = program("cmake", f"{sys.prefix}/bin/cmake")
    project = """cmake_minimum_required(VERSION 3.25)
project(fill CXX)
add_library(fill SHARED fill.cpp)
add_executable(app main.cpp)
target_link_libraries(app fill)
"""
    main = 'extern "C" void fill(int);\nint main() { fill(24); }\n'
    files = {
        "CMakeLists.txt": project,
        "fill.cpp": LIBRARY.replace("NAME", "fill"),
        "main.cpp": main,
    }
    write(folder, files)
    folder.call(cmake, "-B", "build", CXX="instrument-cc", CXXFLAGS="-fsycl")
    folder.call(cmake, "--build", "build")
    report = folder.run("build/app")
    assert rows(report) == {(str(folder.path / "fill.cpp"), 5, "write"): 24}


def test_libraries_that_are_loaded_late_and_code_that_we_did_not_compile(folder):
    names, dpcpp = ("unseen", "first", "second"), find_dpcpp()
    write(folder, {f"{name}.cpp": LIBRARY.replace("NAME", name) for name in names})
    plain = dpcpp.path, "-fsycl", "-fPIC"
    folder.call(*plain, "-c", "unseen.cpp")
    folder.call(*plain, "-shared", "unseen.o", f"-Wl,-rpath,{dpcpp.library_directory}", "-ounseen")
    for name in names[1:]:
        folder.cc("-fPIC", "-shared", f"{name}.cpp", "-o", name)
    script = "import ctypes, sys\nfor n in sys.argv[1:]: ctypes.CDLL('./' + n)[n](len(n))"

    report = folder.run(sys.executable, "-c", script, "first", "second", "first")
    expected = {("first.cpp", 5, "write"): 10, ("second.cpp", 5, "write"): 6}
    assert (rows(report), report["complete"]) == (expected, True)

    report = folder.run(sys.executable, "-c", script, "unseen", "first", "unseen")
    assert rows(report) == {("first.cpp", 5, "write"): 5}
    assert report["reasons"] == ["the kernel unseen::unseen ran, but was not instrumented"]

    reason = "unseen.cpp was not compiled by instrument-cc"
    assert reason in folder.cc("-shared", "unseen.o", "-o", "unseen")
    report = folder.run(sys.executable, "-c", script, "unseen")
    assert [row["count"] for row in report["sites"]] == [6]
    assert reason in report["reasons"][0]


def test_with_no_tool_the_program_is_plain(folder):
    source = ROOT / "examples" / "sycl" / "transpose.cpp"
    assert "INSTRUMENT_TOOLS is not set" in folder.cc(source, tools="")
    done = folder.call("./a.out")
    assert (done.stdout, done.stderr) == ("out[1][2] is 129\n", "")


def test_failures_are_dpcpps_own_and_leave_the_output_alone(folder):
    write(
        folder, {"bad.cpp": "int x = ;\n", "part.cpp": "int f(); int main() { f(); }", "app": "old"}
    )
    for words, message in [
        (["bad.cpp"], "bad.cpp:1:9: error: expected expression"),
        (["part.cpp"], "undefined reference to `f()'"),
        (["absent.cpp"], "no such file or directory: 'absent.cpp'"),
        (["part.cpp", "--nonsense"], "'--nonsense'"),
        (["part.cpp", "-fsycl-targets=nvptx64-nvidia-cuda", "-nogpulib"], "nvptx64"),
    ]:
        assert message in folder.cc(*words, "-o", "app", status=2)
        assert (folder.path / "app").read_text() == "old"
    assert "there is no folder absent" in folder.cc("part.cpp", "-o", "absent/app", status=2)
    assert "is also an input" in folder.cc("-c", "part.cpp", "-o", "part.cpp", status=2)


def test_questions_and_preprocessing_go_to_dpcpp(folder):
    write(folder, {"a.cpp": "SYCL_LANGUAGE_VERSION\n"})
    assert "DPC++" in folder.call("instrument-cc", "-fsycl", "--version").stdout
    assert "202012L" in folder.call("instrument-cc", "-fsycl", "-E", "a.cpp").stdout
    assert str(find_dpcpp().path) in folder.call("instrument", "doctor").stdout
