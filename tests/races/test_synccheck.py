from pathlib import Path

import pytest
from cases import check_cases
from support import line_of

SOURCE = Path(__file__).parent / "programs" / "divergence.cu"


@pytest.mark.parametrize("level", ["-O0", "-O3"])
def test_faults_and_their_twins(cuda, level):
    program = cuda.build(SOURCE, tools=["synccheck"], flags=[level])
    runs = check_cases(program, SOURCE, has_twins=True)

    def message(case):
        return " ".join(finding.message for finding in runs[case].findings)

    assert "but thread (992,0,0) went past it and ended" in message("skipped_by_warp")
    assert runs["two_barriers"].findings[0].related[0].role == "other barrier"
    assert "gave the mask 0xffffffff, but lane 16 went past" in message("absent_lanes")
    assert "waiting at a block barrier" in message("lanes_at_barrier")
    assert "lane 3, its own, is not in it" in message("own_lane")

    early = {(each.severity, each.kind, each.line) for each in program.run("returns").findings}
    assert early == {
        ("warning", "barrier-divergence", line_of(SOURCE, "returned before the barrier")),
        ("warning", "warp-mask", line_of(SOURCE, "returned before the shuffle")),
    }


def test_a_value_from_an_absent_lane_is_reported_only_if_it_is_used(cuda):
    source = SOURCE.with_name("sources.cu")
    # memcheck puts branches of its own around the uses.
    program = cuda.build(source, tools=["memcheck:leaks=false", "synccheck"], flags=["-O3"])
    (finding,) = check_cases(program, source, has_twins=True)["sum"].findings
    assert "thread (0,0,0) of block (0,0,0) used a value that this shuffle read" in finding.message
    assert [(each.role, each.line) for each in finding.related] == [
        ("used", line_of(source, "// the sum is used"))
    ]
