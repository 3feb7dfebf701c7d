"""Accesses in inline PTX that branches, computes addresses, or shares registers."""

import random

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


def random_statement(rng):
    """Forward branches among additions to memory, on the low bits of the thread's number."""
    lines = ["{.reg .pred p<3>; .reg .b32 t;"]
    lines += [f"and.b32 t, %1, {1 << bit}; setp.ne.b32 p{bit}, t, 0;" for bit in range(3)]
    for step in range(6):
        for operation in (f"bra after{rng.randint(step, 5)}", "red.global.add.u32 [%0], 1"):
            predicate = rng.choice(
                ["", *(f"@{sign}p{bit}" for sign in ("", "!") for bit in range(3))]
            )
            lines += [f"{predicate} {operation};"] * (rng.random() < 0.7)
        lines.append(f"after{step}:")
    return " ".join(lines) + "}"


def test_the_hooked_accesses_of_random_branches_are_those_that_are_made(cuda):
    rng, count = random.Random(1), 24
    statements = [
        f'asm volatile("{random_statement(rng)}" :: "l"(sums + {index}), "r"(threadIdx.x));'
        for index in range(count)
    ]
    source = "\n".join([
        f"__managed__ int sums[{count}]; __global__ void k() {{",
        *statements,
        '} int main() { k<<<1, 8>>>(); cudaDeviceSynchronize();',
        'for (int n : sums) printf("%d ", n); }',
    ])  # fmt: skip
    run = cuda.run(source, tools=["count"]).assert_clean()
    made = [int(word) for word in run.stdout.split()]
    assert [run.count("atomic", line=index + 2) for index in range(count)] == made
    assert len(set(made)) > 5
