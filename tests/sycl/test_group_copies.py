"""SYCL's group copies, in IR written as DPC++ spells them, so that DPC++ is not needed."""

import pytest

from instrument import ir
from instrument.dialects import group_copies
from instrument.dialects.discovery import discover
from instrument.ir import llvm

WORK_GROUP, SUBGROUP = 2, 3
EVENT = 'target("spirv.Event")'
COPY = f"spir_func {EVENT} @_Z22__spirv_GroupAsyncCopyiPU3AS3iPU3AS1Kimm9ocl_event"
WAIT = "spir_func void @_Z23__spirv_GroupWaitEventsiiP9ocl_event"


@pytest.mark.parametrize(
    ("scope", "expected", "undecoded"),
    [(WORK_GROUP, [("read", "global", 4), ("write", "shared", 4)], 0), (SUBGROUP, [], 2)],
)
def test_only_a_whole_groups_copy_is_spelled_out(scope, expected, undecoded):
    module = ir.Module(llvm.read(f"""target triple = "spir64-unknown-unknown"
    declare {COPY}(i32, ptr addrspace(3), ptr addrspace(1), i64, i64, {EVENT})
    declare {WAIT}(i32, i32, ptr addrspace(4))
    define spir_kernel void @k(ptr addrspace(3) %to, ptr addrspace(1) %from) {{
      call {COPY}(i32 {scope}, ptr addrspace(3) %to, ptr addrspace(1) %from, i64 8, i64 2,
        {EVENT} zeroinitializer)
      call {WAIT}(i32 {WORK_GROUP}, i32 1, ptr addrspace(4) null)
      ret void
    }}"""))  # fmt: skip
    group_copies.define(module, group_copies.SPIRV)
    found = discover(ir.Module(llvm.read(str(module))), "device", set())
    assert [(s.kind, s.space, s.size) for s in found.sites if s.address] == expected
    assert sum(site.is_block_barrier for site in found.sites) == (scope == WORK_GROUP)
    assert len(found.undecoded) == undecoded
