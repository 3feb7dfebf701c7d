"""Works out which launches of a run were checked, and whether that is enough for a verdict."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from instrument.results.journal import Journal
from instrument.results.model import Coverage
from instrument.support.names import short_kernel_name


def by_kernel(journals: Sequence[Journal]) -> list[Coverage]:
    """Returns a row for each kernel that was launched, added up over all processes."""
    rows: dict[str, Coverage] = {}
    for row, _ in (each for journal in journals for each in journal.launches):
        earlier = rows.get(row.kernel) or replace(row, launches=0, checked=0)
        rows[row.kernel] = replace(
            earlier,
            launches=earlier.launches + row.launches,
            checked=earlier.checked + row.checked,
            reason=earlier.reason or row.reason,
        )
    return [rows[kernel] for kernel in sorted(rows) if rows[kernel].launches]


def require_tool(journals: Sequence[Journal], tool: str) -> Iterator[str]:
    """Marks as unchecked what was built without a tool that was asked for, and yields why."""
    is_in_none = all(tool not in each.tools for each in journals)
    for journal in journals:
        if tool not in journal.tools and (journal.launches or is_in_none):
            reason = f"{journal.process.source or journal.process.name} was built without {tool}"
            journal.launches = [
                (row if row.is_library else replace(row, checked=0, reason=reason), seen_by)
                for row, seen_by in journal.launches
            ]
            yield reason


def idle_checkers(journals: Sequence[Journal], checkers: Collection[str]) -> Iterator[str]:
    """Yields a reason for each checker that had nothing to check in any process."""
    launches = [each for journal in journals for each in journal.launches]
    for tool in checkers:
        if all(each.is_idle for each in journals):
            yield f"{tool} checked nothing, since the program did not use a device"
        elif launches and not any(tool in seen_by for _, seen_by in launches):
            first = launches[0][0]
            cause = first.reason or f"it was built without {tool}"
            yield f"{tool} checked no launch; as for {short_kernel_name(first.kernel)}, {cause}"
