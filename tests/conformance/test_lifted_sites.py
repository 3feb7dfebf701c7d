"""Tools learn the same of an operation whether clang compiled it or nvcc did."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path

from support import nvcc

from instrument import Pass
from instrument.ptx import lifter
from instrument.ptx.module import parse_module

SOURCE = Path(__file__).parent / "programs" / "sites.cu"
STATEMENT = re.compile(r"  (?!__shared__|cuda::atomic_ref)")
KINDS = ("read", "write", "atomic", "barrier", "fence", "warp")
NOT_FACTS = ("instruction", "operation", "stack", "location", "fallback")


class Facts(Pass):
    def __init__(self):
        self.by_line = defaultdict(list)

    def run(self, module, context):
        for site in context.sites:
            # libcu++ has a copy for atomics in local memory, which nvcc sees to be dead.
            if site.kind in KINDS and site.space != "local" and site.transfer != "copy":
                line = next(each.line for each in site.stack if each.file.endswith(SOURCE.name))
                self.by_line[SOURCE.read_text().splitlines()[line - 1], line].append(
                    {
                        name: callable(fact) or dataclasses.is_dataclass(fact) or fact
                        for name, fact in vars(site).items()
                        if name not in NOT_FACTS and name[0] != "_"
                    }
                )


def test_each_line_has_the_same_sites(device_ir, tmp_path):
    nvcc("-ptx", "-lineinfo", SOURCE, "-o", tmp_path / "sites.ptx")
    lifted = lifter.lift([parse_module((tmp_path / "sites.ptx").read_text())])
    (tmp_path / "sites.ll").write_text(lifted.text)
    ours, theirs = Facts(), Facts()
    device_ir(SOURCE, tools=[ours])
    device_ir(tmp_path / "sites.ll", tools=[theirs])
    statements = [line for line in SOURCE.read_text().splitlines() if STATEMENT.match(line)]
    assert {text for text, _ in ours.by_line} == set(statements)
    assert theirs.by_line == ours.by_line
