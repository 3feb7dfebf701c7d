"""Measures what a tool adds to one step of whole PyTorch programs. It needs a GPU.

All the programs warm up together, with the tool and without, and are then timed in turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = Path(__file__).parent / "workloads" / "models.py"
NAMES = ["train_eager", "train_compiled", "graph_inference", "tma_product"]


def start(*command):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(program, question):
    print(question, file=program.stdin, flush=True)
    return json.loads(program.stdout.readline() or sys.exit(f"{program.args} has ended"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--tool", default="memcheck")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = sys.executable, "-m", "instrument", "run", "--tool", options.tool, "--json"
        pairs = {
            name: (
                start(sys.executable, MODELS, name),
                start(*run, Path(scratch, name), MODELS, "--", name),
            )
            for name in options.names
        }
        for pair in pairs.values():
            for program in pair:
                ask(program, "time")
        rows = [
            measure(name, *pair, options.rounds, Path(scratch, name))
            for name, pair in pairs.items()
        ]
    print("| Program | Plain, ms | Slowdown | Launches checked | Kernel time checked | Result |")
    print("|---|---|---|---|---|---|")
    print(*rows, sep="\n")


def measure(name, plain, checked, rounds, report_file):
    times = [(ask(plain, "time"), ask(checked, "time")) for _ in range(rounds)]
    launches, verdict = ask(plain, "kernels"), ask(checked, "verdict")
    plain.communicate(), checked.communicate()
    report = json.loads(report_file.read_text())
    whole = {row["kernel"] for row in report["coverage"] if row["checked"] == row["launches"]}
    own = [time for kernel, time in launches if kernel in whole]
    cells = [
        f"{statistics.median(before for before, _ in times):.3f}",
        f"{statistics.median(after / before for before, after in times):.2f}",
        f"{len(own)} of {len(launches)}",
        f"{sum(own) / sum(time for _, time in launches):.0%}",
        f"{verdict}, {len(report['findings'])} findings{', incomplete' * (not report['complete'])}",
    ]
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
