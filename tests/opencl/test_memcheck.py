"""memcheck on OpenCL's buffers."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import line_of

FAULTS = Path(__file__).parent / "programs" / "faults.cl"


@pytest.fixture
def module(compile_opencl):
    return compile_opencl(FAULTS, ["memcheck"])


def overrun(module, by):
    x, y, c = (np.zeros(32, "f4") for _ in range(3))
    module["overruns"].launch(1, 32, x, y, 128, c, by)
    report = module.results()
    assert report.complete, report.reasons
    return report.findings


def test_each_overrun_is_found_at_its_line_and_its_clean_twin_is_not(module):
    assert overrun(module, 0) == []
    expected = {
        (number, *line.partition("// => ")[2].split(", "))
        for number, line in enumerate(FAULTS.read_text().splitlines(), 1)
        if "// => " in line
    }
    findings = overrun(module, 1)
    words = r"(\w+) of \d+ bytes by work-item .* the 128-byte (.*)"
    assert {(f.line, *re.fullmatch(words, f.message).groups()) for f in findings} == expected
    assert {(f.kind, f.count, f.kernel) for f in findings} == {("out-of-bounds", 1, "overruns")}
    assert findings[0].message == (
        "write of 4 bytes by work-item (0,0,0) of group (0,0,0) starts 4 bytes before the start "
        "of the 128-byte global buffer 'y'"
    )


def test_other_faults_are_counted_exactly_and_skipped(module):
    first, second, bytes = np.zeros(4, "i4"), np.zeros(4, "i4"), np.zeros(8, "i1")
    module["spill"].launch(1, 4, first, second)
    module["misaligned"].launch(1, 1, bytes)
    module["through"].launch(1000, 64, None)
    module["through"].launch(1, 3, None)
    assert not second.any() and not bytes.any()
    found = [(each.kernel, each.kind, each.count) for each in module.results().findings]
    assert found == [
        ("spill", "out-of-bounds", 4),
        ("misaligned", "misaligned", 1),
        ("through", "null-pointer", 64003),
    ]


def test_a_pointer_into_no_known_buffer_is_not_passed_as_clean(module):
    if module.queue.device.type != 2:
        pytest.skip("needs a CPU device, whose kernels can reach the host's memory")
    elsewhere = np.zeros(1, "i4")
    address = np.int64([elsewhere.ctypes.data])
    module["forged"].launch(1, 1, address)
    assert module.results().complete
    module["forged"].launch(1, 2, address)
    (reason,) = module.results().reasons
    assert f"faults.cl:{line_of(FAULTS, 'addresses[0]')}: memcheck cannot check a pointer" in reason


def test_an_index_that_wraps_into_its_buffer_is_found(module):
    places = np.zeros(4, "i4")
    module["wrapped"].launch(1, 1, places, 1, 2)
    module["wrapped"].launch(1, 1, places, 1 << 16, 1 << 16)
    (finding,) = module.results().findings
    assert finding.kind == "index-overflow" and list(places) == [0, 0, 0, 1]
    assert finding.message.endswith(f"{2**32 + 1} was wanted, and it wrapped to 1")
    assert [each.line for each in finding.related] == [line_of(FAULTS, "row * stride")]
