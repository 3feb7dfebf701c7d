"""Orderings, scopes, alignments and spaces of sites. The meanings are those of the PTX manual."""

from typing import get_args

import pytest
from support import ROOT

from instrument import Pass, ir, sites
from instrument.plugin import description


def assembly(text, *arguments):
    constraints = ",".join("r" if each.startswith("i32") else "l" for each in arguments)
    return f'call void asm sideeffect "{text}", "{constraints}"({", ".join(arguments)})'


def on_barrier(mnemonic):
    return assembly(f"{mnemonic} _, [$0];", "i32 %own")


def intrinsic(name, arguments="", result="void"):
    return f"call {result} @llvm.nvvm.{name}({arguments})"


BARRIER = "ptr addrspace(3) @tile"
ORDERINGS = {
    'fence syncscope("singlethread") seq_cst': ("seq_cst", "thread"),
    'fence syncscope("cluster") acquire': ("acquire", "cluster"),
    assembly("fence.acq_rel.cluster;"): ("acq_rel", "cluster"),
    assembly("fence.gpu;"): ("acq_rel", "device"),
    assembly("fence.proxy.async;"): ("acq_rel", "none"),
    intrinsic("fence.sc.cluster"): ("seq_cst", "cluster"),
    intrinsic("membar.gl"): ("seq_cst", "device"),
    intrinsic("fence.release.sync_restrict.space.cta.scope.cluster"): ("release", "cluster"),
    assembly("red.cluster.global.add.u32 [$0], 1;", "ptr %p"): ("relaxed", "cluster"),
    assembly("bar.sync 0;"): ("acq_rel", "block"),
    assembly("bar.arrive 1, 64;"): ("release", "block"),
    assembly("barrier.cluster.arrive;"): ("release", "cluster"),
    assembly("barrier.cluster.arrive.relaxed.aligned;"): ("relaxed", "cluster"),
    intrinsic("barrier.cluster.arrive.relaxed"): ("relaxed", "cluster"),
    intrinsic("barrier.cluster.wait"): ("acquire", "cluster"),
    on_barrier("mbarrier.arrive.expect_tx.shared.b64"): ("release", "block"),
    on_barrier("mbarrier.arrive.relaxed.cta.shared.b64"): ("relaxed", "block"),
    on_barrier("mbarrier.arrive.release.cluster.shared::cluster.b64"): ("release", "cluster"),
    on_barrier("mbarrier.try_wait.parity.shared.b64"): ("acquire", "block"),
    on_barrier("mbarrier.test_wait.relaxed.cluster.b64"): ("relaxed", "cluster"),
    on_barrier("mbarrier.complete_tx.shared.b64"): ("relaxed", "block"),
    on_barrier("mbarrier.init.shared.b64"): ("plain", "block"),
    intrinsic("mbarrier.test.wait.shared", f"{BARRIER}, i64 0", "i1"): ("acquire", "block"),
    intrinsic("mbarrier.arrive.relaxed.scope.cta.space.cta", f"{BARRIER}, i32 1", "i64"): (
        "relaxed",
        "block",
    ),
    intrinsic("mbarrier.arrive.scope.cta.space.cluster", "ptr addrspace(7) null, i32 1"): (
        "release",
        "block",
    ),
}
NON_COHERENT = {
    "load i32, ptr addrspace(1) %g, !invariant.load !{}": True,
    "load i32, ptr addrspace(1) %g": False,
    intrinsic("ldg.global.i.i32.p0", "ptr %p, i32 4", "i32"): True,
    assembly("{.reg .b32 t; ld.global.nc.L1::no_allocate.b32 t, [$0];}", "ptr %p"): True,
    assembly("{.reg .b32 t; ld.global.ca.b32 t, [$0];}", "ptr %p"): False,
}
COPIED = "i32 %own", "ptr %p", "i32 %n"
COMPLETES = "mbarrier::complete_tx::bytes"
# The space, size and alignment of the source, and of the destination.
COPIES = {
    assembly("cp.async.cg.shared.global [$0], [$1], 16, $2;", *COPIED): (
        ("global", None, 16),
        ("shared", 16, 16),
    ),
    assembly("cp.async.ca.shared.global [$0], [$1], 8, 3;", *COPIED): (
        ("global", 3, 8),
        ("shared", 8, 8),
    ),
    assembly(f"cp.async.bulk.shared::cluster.global.{COMPLETES} [$0], [$1], $2, [$0];", *COPIED): (
        ("global", None, 16),
        ("shared", None, 16),
    ),
    assembly("cp.async.bulk.global.shared::cta.bulk_group [$1], [$0], 64;", *COPIED): (
        ("shared", 64, 16),
        ("global", 64, 16),
    ),
    assembly(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [$1], [$0], $2;", *COPIED
    ): (("shared", None, 16), ("global", None, 16)),
}
STORE = "st.shared::cluster.u32 [$0 + 4], 1;"
# Whether it may be another block's, and how far into `tile` it is known to be.
IN_CLUSTER = {
    assembly(STORE, "i32 %own"): (False, None),
    assembly(STORE, "i32 %peer"): (True, 4),
    assembly(STORE, "i32 %n"): (True, None),
    assembly(
        "{.reg .b32 a; mapa.shared::cluster.u32 a, $0, 1; st.shared::cluster.u32 [a], 1;}",
        "i32 %own",
    ): (True, 0),
    "store i32 1, ptr %mapped": (True, 0),
}
# How far into `tile` the mbarrier of its last site is.
MBARRIERS = {
    assembly("mbarrier.init.shared.b64 [$0 + 8], 1;", "i32 %own"): 8,
    assembly("mbarrier.arrive.shared::cluster.b64 _, [$0 + 16];", "i32 %peer"): 16,
    assembly("cp.async.mbarrier.arrive.b64 [$0];", "ptr %generic"): 0,
    assembly(f"st.async.shared::cluster.{COMPLETES}.u32 [$0], 1, [$0 + 24];", "i32 %peer"): 24,
    intrinsic("mbarrier.inval.shared", BARRIER): 0,
}


def variable_behind(function, value):
    """The variable that an address is a constant offset from, and that offset."""
    offset = 0
    while (source := function.definition(value)) and not source.is_call:
        if source.opcode == "add":
            offset += source.operands[1].as_int
        elif source.opcode == "getelementptr":
            offset += ir.step_of(source).constant
        value = source.operands[0]
    return offset if value.name == "tile" else None


class Survey(Pass):
    def run(self, module, context):
        self.undecoded = [site.operation for site in context.undecoded]
        self.sites, self.offsets, self.mbarriers, self.identities = {}, {}, {}, {}
        for site in context.sites:
            if site.kind not in ("block", "entry", "exit"):
                self.sites.setdefault(int(site.function.name[1:]), []).append(site)
            if site.mbarrier:
                self.mbarriers[site] = variable_behind(site.function, site.mbarrier(site.before()))
            if site.barrier_id:
                identity = site.barrier_id(site.before())
                self.identities[site] = variable_behind(site.function, identity)
            if site.own_address:
                own = site.own_address(site.before())
                self.offsets[site] = variable_behind(site.function, own)


ALL = [*ORDERINGS, *NON_COHERENT, *COPIES, *IN_CLUSTER, *MBARRIERS]


@pytest.fixture(scope="module")
def survey():
    return Survey()


@pytest.fixture
def sites_of(survey, device_ir, tmp_path):
    if not hasattr(survey, "sites"):
        kernels = [
            f"""define ptx_kernel void @k{index}(ptr %p, ptr addrspace(1) %g, i32 %n) {{
              %own = ptrtoint ptr addrspace(3) @tile to i32
              %peer = call i32 asm "mapa.shared::cluster.u32 $0, $1, 1;", "=r,r"(i32 %own)
              %generic = addrspacecast ptr addrspace(3) @tile to ptr
              %mapped = call ptr @llvm.nvvm.mapa(ptr %generic, i32 1)
              {instruction}
              ret void
            }}"""
            for index, instruction in enumerate(ALL)
        ]
        head = ['target triple = "nvptx64-nvidia-cuda"']
        head += ["@tile = internal addrspace(3) global [64 x i32] undef"]
        (tmp_path / "kernels.ll").write_text("\n".join([*head, *kernels]))
        device_ir(tmp_path / "kernels.ll", tools=[survey])
    assert not survey.undecoded
    return lambda instruction: survey.sites[ALL.index(instruction)]


@pytest.mark.parametrize("instruction", ORDERINGS)
def test_ordering_and_scope(sites_of, instruction):
    (site,) = sites_of(instruction)
    assert (site.ordering, site.scope) == ORDERINGS[instruction]
    assert site.in_cluster == ("::cluster" in instruction or "space.cluster" in instruction)


@pytest.mark.parametrize("instruction", NON_COHERENT)
def test_non_coherent_loads(sites_of, instruction):
    assert [site.is_non_coherent for site in sites_of(instruction)] == [NON_COHERENT[instruction]]


@pytest.mark.parametrize("instruction", COPIES)
def test_a_copys_alignment_does_not_depend_on_how_much_it_reads(sites_of, instruction):
    found = tuple((site.space, site.size, site.alignment) for site in sites_of(instruction))
    assert found == COPIES[instruction]


@pytest.mark.parametrize("instruction", IN_CLUSTER)
def test_another_blocks_shared_memory_is_told_from_the_blocks_own(sites_of, survey, instruction):
    (site,) = sites_of(instruction)
    assert (site.in_cluster, survey.offsets.get(site)) == IN_CLUSTER[instruction]
    assert site.space == ("generic" if site.in_cluster else "shared")


@pytest.mark.parametrize("instruction", MBARRIERS)
def test_the_address_of_an_mbarrier(sites_of, survey, instruction):
    assert survey.mbarriers[sites_of(instruction)[-1]] == MBARRIERS[instruction]


def test_an_mbarrier_at_an_offset_is_told_from_others(sites_of, survey):
    (site,) = sites_of(assembly("mbarrier.init.shared.b64 [$0 + 8], 1;", "i32 %own"))
    assert survey.identities[site] == 8


def test_the_header_of_enums_is_up_to_date():
    assert (ROOT / "runtime/include/instrument/enums.h").read_text() == description.header()


def test_kinds_and_spaces_keep_the_numbers_that_traces_store():
    assert " ".join(get_args(sites.Kind)).startswith("read write atomic ")
    assert " ".join(get_args(sites.Space)).startswith(
        "generic global shared local constant param host"
    )
