"""A cached translation rests on the headers that were absent, as on those that were read."""

import pytest

from instrument import platforms
from instrument.pipeline.job import Job
from instrument.platforms.cuda import frontend as cuda
from instrument.toolchain.flags import sort_flags

FILES = {
    "main.c": """#include <sys/types.h>
#include "lib/outer.h"
#include <deep/plain>
#define WRAPPED_HAS_INCLUDE(name) __has_include(name)
#define NAMED "named.h"
#if __has_include("beside.h") || __has_include(<far/angled.h>) || __has_include(NAMED)
#define FOUND
#elif WRAPPED_HAS_INCLUDE(<wrapped.h>) || __has_include(GIVEN)
#define FOUND
#endif
#ifdef FOUND
int has_appeared;
#endif
""",
    "lib/outer.h": '#include "inner.h"\n',
    "second/inner.h": "",
    "second/deep/plain": "",
}


@pytest.mark.parametrize(
    "header",
    [
        *("beside.h", "second/far/angled.h", "named.h", "first/wrapped.h", "variable/given.h"),
        *("first/sys/types.h", "first/deep/plain", "lib/inner.h"),
    ],
)
def test_a_header_that_appears_is_noticed(tmp_path, monkeypatch, header):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CPATH", "variable")
    for name, text in FILES.items():
        write(name, text)
    flags = sort_flags(["-Ifirst", "-isystem", "second", "-DGIVEN=<given.h>"])[1]
    job = Job(tmp_path / "main.c", platforms.find("gpu"), flags, ())
    assert "@has_appeared" not in cuda.host_ir(job).text
    write(header, "#define FOUND\n")
    assert "@has_appeared" in cuda.host_ir(job).text
