"""Reading what `icpx -###` prints. These tests need no DPC++."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import seeded

from instrument.cc import plan
from instrument.support.errors import InstrumentError
from instrument.toolchain.clang import find_clang

BANNER = (
    "Intel(R) oneAPI DPC++/C++ Compiler 2025.3.2 (2025.3.2.20260112)\n"
    "Target: x86_64-unknown-linux-gnu\nThread model: posix\nInstalledDir: /intel/bin/compiler\n"
)
words = st.text(st.sampled_from('ab "\\$\n\r\té-='), max_size=8)


def printed(command):
    escapes = str.maketrans({each: "\\" + each for each in '"\\$'})
    return "".join(f' "{word.translate(escapes)}"' for word in command) + "\n"


@seeded(300)
@given(st.lists(st.lists(words, min_size=1, max_size=4), max_size=3))
def test_any_words_come_back(commands):
    found = plan.parse(BANNER + "".join(map(printed, commands)))
    assert ([list(step.words) for step in found.steps], found.messages) == (commands, "")


@seeded(300)
@given(st.text(st.sampled_from('a "\\\n'), max_size=30))
def test_any_text_is_read_or_refused(text):
    try:
        assert all(step.words for step in plan.parse(text).steps)
    except InstrumentError as error:
        assert "a step that we cannot read" in str(error)


def test_clangs_own_quoting_is_read():
    """DPC++'s driver is clang's."""
    definition = '-DTEXT="$a \\ é\n b"'
    command = [*find_clang().command, "-###", "-xc", "/dev/null", definition, "-o", "my app"]
    compiler, linker = plan.parse(
        subprocess.run(command, capture_output=True).stderr.decode()
    ).steps
    assert definition[2:] in compiler.words
    assert (compiler.is_link, linker.is_link, linker.value("-o")) == (False, True, "my app")


def test_queries_are_not_steps_and_warnings_are_kept():
    query = '"/intel/bin/clang-offload-bundler" "-type=o" "-input=a.o" "-list" \n'
    warning = 'icpx: warning: argument "-x" unused\n'
    found = plan.parse(warning + BANNER + query + printed(["/intel/bin/sycl-post-link", "a.bc"]))
    assert [step.takes_linked_device_code for step in found.steps] == [True]
    assert found.messages == warning


def test_a_step_that_is_cut_short_is_refused():
    with pytest.raises(InstrumentError, match="cannot read"):
        plan.parse(' "/usr/bin/ld" "-o" "ap')
