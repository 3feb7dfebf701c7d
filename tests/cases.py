"""Runs programs of many cases, whose faults are marked `// BUG CASE KIND`; see cases.h."""

import os
import re
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from instrument.platforms.cuda.gpu import present_gpu


def marked_faults(source):
    """For each case, the line and kind in its comment."""
    return {
        case: (number, found[2])
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if (found := re.search(r"// BUG (\S+) (\S+)", line))
        for case in found[1].split(",")
    }


def lines_of(finding):
    """A finding about two accesses, or two barriers, belongs to either line."""
    return {finding.line, *(o.line for o in finding.related if o.role.startswith("other "))}


def faults_in(run, expected):
    return {
        (line, each.kind)
        for each in run.report.errors
        for line in lines_of(each) & {line for line, _ in expected} or [each.line]
    }


def in_batches(expected):
    """The correct cases, and then faulty ones that their lines tell apart.

    A GPU's driver starts only a few processes a second, however many cores there are.
    """
    batches, seen = defaultdict(list), Counter()
    for case, faults in expected.items():
        lines = tuple(line for line, _ in faults)
        seen[lines] += 1
        batches[seen[lines] if faults else 0].append(case)
    return [tuple(each) for each in batches.values()]


def share_of(run, faults):
    own = [each for each in run.findings if any(line in lines_of(each) for line, _ in faults)]
    return replace(run, report=replace(run.report, findings=own)) if faults else run


def check_cases(program, source, *, has_twins, seeds=()):
    """Each seed is one more schedule of the CPU device."""
    faults, text = marked_faults(source), source.read_text()
    cases = re.findall(r"CASE\((\w+)\)", text)
    assert set(faults) <= set(cases)
    expected = {case: {faults[case]} if case in faults else set() for case in cases}
    if has_twins:
        expected = {f"ok_{case}": set() for case in cases} | {c: expected[c] for c in faults}
    # In a batch, a stray finding on another case's line goes unseen, so batches are kept for GPUs.
    is_batched = "run_each(" in text and present_gpu()
    batches = in_batches(expected) if is_batched else [(case,) for case in expected]

    def run(trial):
        batch, seed = trial
        environment = {"INSTRUMENT_CPU_SEED": str(seed)} if seed else None
        return program.run(*batch, environment=environment)

    trials = [(batch, seed) for seed in (None, *seeds) for batch in batches]
    with ThreadPoolExecutor(min(3, os.cpu_count())) as pool:
        runs = dict(zip(trials, pool.map(run, trials), strict=True))
    wrong = []
    for (batch, seed), run in runs.items():
        wanted = {fault for case in batch for fault in expected[case]}
        differences = faults_in(run, wanted) ^ wanted
        if differences or (batch != ("crash",) and (run.exit_code or not run.report.complete)):
            wrong.append(f"{batch}, seed {seed}, {differences}: {run!r}")
    assert not wrong, "\n".join(wrong)
    return {
        case: share_of(runs[batch, None], expected[case]) if batch[1:] else runs[batch, None]
        for batch in batches
        for case in batch
    }
