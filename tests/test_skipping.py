"""What a program sees of an access that a guard skips."""

from support import PROGRAMS, cli

GUARD = PROGRAMS / "refuse.py"


def test_a_skipped_read_gives_zero_and_nothing_waits_for_it(cuda):
    run = cuda.run(PROGRAMS / "skipping.cu", tools=[GUARD]).assert_clean()
    assert run.stdout.splitlines() == [
        "reads cudaSuccess 0 0 0 0 0 0 0 0 3 0 0 0 5 2 0 4",
        "exchange cudaSuccess 10",
        "matrix cudaSuccess 0 0",
        "copies cudaSuccess 0 0 0 0 0 0 0 0 5 5 5 5 12 7 1",
    ]


def test_ptxas_takes_what_stands_in_for_each_kind_of_access(tmp_path):
    source = tmp_path / "wide.cu"
    source.write_text(f"""#include "{PROGRAMS / "skipping.cu"}"
    __global__ void more(const int* from, unsigned to, unsigned short mask, __int128* out) {{
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                   ".multicast::cluster [%0], [%1], 16, [%0 + 16], %2;"
                   :: "r"(to), "l"(from), "h"(mask));
      asm volatile("st.async.weak.mbarrier::complete_tx::bytes.u32 [%0], 13, [%0+8];" :: "l"(out));
      asm volatile("ld.b128 %0, [%1]; st.u32 [%1], 0;" : "=q"(*out) : "l"(from));
    }}""")
    cli(
        "build", "--arch=sm_90", f"--tool={GUARD}", "--keep", tmp_path, source, "-o", tmp_path / "a"
    )
    ptx = (tmp_path / "wide.sm_90.ptx").read_text().partition("_Z4more")[2]
    assert ptx.count("mbarrier.complete_tx") == 16 + 1
