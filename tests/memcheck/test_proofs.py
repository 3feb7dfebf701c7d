"""Holds the launch's proof, and the checks that it stands in for, against Python's arithmetic."""

import re
from collections import Counter
from dataclasses import dataclass
from random import Random

import numpy as np
import pytest
from index_expressions import Kernel, Loops, Tiles, TooManyRoundsError, UndefinedError, arguments
from nvcc_programs import built_by_nvcc
from random_ptx import HEAD

import instrument

KERNELS, TILES, LAUNCHES, LARGEST = 40, 8, 50, 4096
MAIN = r"""
int main(int, char** argv) {
  FILE* launches = fopen(argv[1], "r");
  std::vector<int> ones(LARGEST, 1);
  int *total, *p, kernel, size, start, blocks, threads, a, b, sum;
  cudaMalloc(&total, sizeof(int));
  for (unsigned u; fscanf(launches, "%d %d %d %d %d %d %d %u", &kernel, &size, &start, &blocks,
                          &threads, &a, &b, &u) == 8;) {
    cudaMalloc(&p, size * sizeof(int));
    cudaMemcpy(p, ones.data(), size * sizeof(int), cudaMemcpyDefault);
    cudaMemset(total, 0, sizeof(int));
    kernels[kernel]<<<blocks, threads>>>(p + start, total, a, b, u);
    cudaMemcpy(&sum, total, sizeof(int), cudaMemcpyDefault);
    fprintf(stderr, "made %d reads\n", sum);
    cudaFree(p);
  }
  return cudaFree(total);
}
"""


@dataclass
class Launch:
    kernel: int
    size: int
    start: int
    arguments: tuple
    indices: list

    def is_inside(self, index):
        return 0 <= self.start + index.actual < self.size

    def is_valid(self, index):
        return self.is_inside(index) and index.wanted == index.actual and not index.has_overflowed


def launches_of(random, number, kernel, is_optimised=False):
    """Each is on an array that just holds the reads near its start, or is one element short."""
    for _ in range(LAUNCHES):
        given = arguments(random, kernel.block_sizes)
        try:
            indices = list(kernel.indices(*given, is_optimised))
        except (TooManyRoundsError, UndefinedError):
            continue
        near = [0, *(each.actual for each in indices if abs(each.actual) < LARGEST // 2)]
        before, after = random.choice([(0, 0), (0, 0), (9, 99), (0, -1), (-1, 0)])
        start = max(0, before - min(near))
        size = min(max(start + max(near) + 1 + after, start + 1), LARGEST)
        yield Launch(number, size, start, given, indices)


def outcomes(stderr, launches, kernels):
    """The variant and the sum of each launch. A variant is shown only when it changes."""
    variants, remaining = {}, iter(launches)
    for variant, name, made in re.findall(r"(\w+) variant of (\w+)|made (-?\d+) reads", stderr):
        if variant:
            variants[name] = variant
        else:
            yield variants[kernels[next(remaining).kernel].name], int(made)


def source_for(kernels, launches, folder):
    """It makes the launches that it reads from a file in that folder."""
    lines = (" ".join(map(str, (e.kernel, e.size, e.start, *e.arguments))) for e in launches)
    (folder / "launches").write_text("\n".join(lines))
    source = "#include <cstdio>\n#include <vector>\n" + "".join(map(str, kernels))
    source += f"decltype(&kernel0) kernels[] = {{{', '.join(each.name for each in kernels)}}};"
    return source + MAIN.replace("LARGEST", str(LARGEST))


@pytest.mark.parametrize("seed", [1])
def test_random_indices(cuda, tmp_path, seed):
    random = Random(seed)
    kernels = [Kernel(random, f"kernel{number}") for number in range(KERNELS)]
    kernels += [Tiles(random, f"kernel{KERNELS + number}") for number in range(TILES)]
    launches = [each for pair in enumerate(kernels) for each in launches_of(random, *pair)]
    source = source_for(kernels, launches, tmp_path)
    program = cuda.build(source, tools=["memcheck:show_variants=true"], flags=["-O3", "-w"])
    run = program.run(tmp_path / "launches", timeout=600)  # a GPU may be shared with other tests
    assert run.exit_code == 0 and run.report.complete

    skipped, hidden, seen = Counter(), Counter(), Counter()
    for launch, (variant, made) in zip(
        launches, outcomes(run.stderr, launches, kernels), strict=True
    ):
        kernel, indices = kernels[launch.kernel], launch.indices
        certain = [each for each in indices if not each.is_doubtful]
        valid = sum(map(launch.is_valid, certain))
        either = sum(launch.is_inside(each) for each in indices if each.is_doubtful)
        story = f"{kernel}{launch.size=}, {launch.start=}, {launch.arguments=}, {variant=}"
        assert valid <= made <= valid + either, story
        wrapped_inside = sum(map(launch.is_inside, certain)) - valid
        skipped[kernel.name] += len(indices) - made
        hidden[kernel.name] += wrapped_inside
        if indices:
            seen[variant if made == len(indices) else "wraps" if wrapped_inside else "outside"] += 1

    reported, overflows = Counter(), Counter()
    for finding in run.findings:
        name = finding.kernel.partition("(")[0]
        reported[name] += finding.count
        overflows[name] += finding.count * (finding.kind == "index-overflow")
    assert reported == skipped and overflows >= hidden
    # The sample holds all kinds, and proofs are not avoided.
    assert seen["wraps"] >= 20 and seen["outside"] >= 200, seen
    assert seen["proved"] >= 2 * (seen["resolved"] + seen["general"]), seen


@pytest.mark.parametrize("seed", [1])
def test_random_indices_from_nvcc(cuda_device, tmp_path, seed):
    """Only unsigned arithmetic wraps here. PTX may hide that it did, but not where a read fell."""
    random = Random(seed)
    kernels = [(Loops if n % 3 else Kernel)(random, f"kernel{n}") for n in range(KERNELS)]
    kernels += [Tiles(random, f"kernel{KERNELS + number}") for number in range(TILES)]
    launches = [each for pair in enumerate(kernels) for each in launches_of(random, *pair, True)]
    (source := tmp_path / "random.cu").write_text(source_for(kernels, launches, tmp_path))
    with built_by_nvcc(source, cuda_device, tmp_path, "-O3") as program:
        run = program.run(tmp_path / "launches")
    assert run.exit_code == 0 and run.report.complete, run

    seen, wrong = Counter(), {}
    for launch, (variant, made) in zip(
        launches, outcomes(run.stderr, launches, kernels), strict=True
    ):
        kernel, indices = kernels[launch.kernel], launch.indices
        valid = sum(launch.is_valid(each) for each in indices if not each.is_doubtful)
        if not valid <= made <= sum(map(launch.is_inside, indices)):
            story = f"{launch.size=}, {launch.start=}, {launch.arguments=}, {variant=}, {made=}"
            wrong.setdefault(str(kernel), f"{story}, {valid=}")
        if indices:
            seen[variant if made == len(indices) else "faulty"] += 1
    assert not wrong, "\n".join(map("".join, wrong.items()))
    assert seen["faulty"] >= 200, seen
    assert seen["proved"] >= 2 * (seen["resolved"] + seen["general"]), seen


TILED = """.extern .shared .align 16 .b8 room[];
.visible .entry tiled(.param .u64 .ptr .global p) .reqntid 128 {
  .reg .b64 %d<2>; .reg .b32 %r<9>; .reg .pred %p;
  ld.param.u64 %d0, [p]; mov.u32 %r0, %tid.x; mov.u32 %r1, %ctaid.x;
  // A row of 96, under a mask that shares only the thread with its index.
  and.b32 %r2, %r0, 127; mad.lo.s32 %r3, %r1, 96, %r2; mad.wide.s32 %d1, %r3, 4, %d0;
  and.b32 %r4, %r0, 96; setp.ne.b32 %p, %r4, 96; @%p st.global.b32 [%d1], 1;
  // Rows of 48, reversed.
  mul.hi.s32 %r4, %r3, 715827883; shr.s32 %r4, %r4, 3; mul.lo.s32 %r4, %r4, 96;
  sub.s32 %r4, %r4, %r3; mad.wide.s32 %d1, %r4, 4, %d0; @%p st.global.b32 [%d1+188], 1;
  // A swizzle, and an address that is made from another.
  mov.b32 %r5, room; shl.b32 %r6, %r2, 3; selp.b32 %r7, 0, 2112, %p; xor.b32 %r6, %r6, %r7;
  add.s32 %r6, %r5, %r6; st.shared.b32 [%r6], 1;
  and.b32 %r7, %r0, 7; mad.lo.s32 %r8, %r7, 128, %r5; mad.lo.s32 %r8, %r7, -112, %r8;
  st.shared.b32 [%r8], 1;
}"""


def test_the_indices_of_tile_compilers_are_proved(cuda_device, capfd):
    with instrument.compile(HEAD + TILED, ["memcheck:show_variants=true"], cuda_device) as module:
        for size, shared in ((96 * 50, 3072), (96 * 50 - 1, 3072), (96 * 50, 3064)):
            module["tiled"].launch(50, 128, np.zeros(size, np.int32), shared=shared)
        assert sum(each.count for each in module.results().findings) == 2 + 50
    shown = re.findall(r"(\w+) variant of", capfd.readouterr().err)
    assert shown == ["proved", "resolved", "general"]
