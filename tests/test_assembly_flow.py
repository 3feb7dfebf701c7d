"""Accesses in inline PTX that branches, computes addresses, or shares registers."""

from recorder import AccessLog
from support import PROGRAMS, line_of, marked_counts, reported_counts

SOURCE = PROGRAMS / "assembly_flow.cu"


def test_only_the_threads_that_make_an_access_are_hooked(cuda):
    log = AccessLog()
    run = cuda.run(SOURCE, tools=["count", log]).assert_clean()
    assert run.stdout == "1 0 3 2 4 2 0 2 0 5 32 "
    assert reported_counts(run.report) == marked_counts(SOURCE)

    def addresses(text):
        rows = (row for row in log["before"] if row.site.line == line_of(SOURCE, text))
        return {row.thread: row.address for row in rows}

    data = addresses("past:")[0]
    assert addresses("mad.wide") == {t: data + 4 * (200 + (t // 2 or -1)) for t in range(32)}
    assert addresses("@is_odd") == {t: data + 4 * (224 + t) for t in range(1, 32, 2)}
