"""PTX's special registers, such as `%laneid`."""

from __future__ import annotations

from instrument import ir
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import Emitter, Unsupported, Word

_FIELDS = {
    **abi.GEOMETRY,
    "smid": abi.WORKER,
    "gridid": abi.GRID_ID,
    "dynamic_smem_size": abi.DYNAMIC_SHARED_BYTES,
    "total_smem_size": abi.TOTAL_SHARED_BYTES,
    # Every cluster is one block.
    **{f"clusterid.{axis}": abi.GEOMETRY[f"ctaid.{axis}"] for axis in "xyz"},
    **{f"nclusterid.{axis}": abi.GEOMETRY[f"nctaid.{axis}"] for axis in "xyz"},
}
_CONSTANTS = {
    "WARP_SZ": abi.WARP_SIZE,
    "warpsize": abi.WARP_SIZE,
    "nwarpid": 64,
    "nsmid": abi.MAX_WORKERS,
    "envreg0": 0,
    "is_explicit_cluster": 0,
    "cluster_ctarank": 0,
    "cluster_nctarank": 1,
    **{f"cluster_ctaid.{axis}": 0 for axis in "xyz"},
    **{f"cluster_nctaid.{axis}": 1 for axis in "xyz"},
    "reserved_smem_offset_begin": 0,
    "reserved_smem_offset_0": 0,
    "reserved_smem_offset_1": 64,
    "reserved_smem_offset_end": abi.RESERVED_SHARED_BYTES,
    "reserved_smem_offset_cap": abi.RESERVED_SHARED_BYTES,
}
_CLOCKS = ("clock", "clock64", "clock_hi", "globaltimer", "globaltimer_lo", "globaltimer_hi")


def read_special_register(code: Emitter, written: str) -> Word:
    name = written.lstrip("%")
    if name in _FIELDS:
        return code.fixed(_FIELDS[name])
    if name in _CONSTANTS:
        return code.integer(_CONSTANTS[name])
    if name in _CLOCKS:
        now = code.runtime("nanoseconds", result=ir.I64)
        return now >> 32 if name.endswith("_hi") else now
    if name in ("envreg1", "envreg2"):  # where cooperative groups look for the grid's barrier
        workspace = code.fixed(abi.GRID_WORKSPACE)
        return workspace >> 32 if name == "envreg1" else workspace & 0xFFFFFFFF
    if name == "warpid":
        return code.fixed(abi.RANK).apply("udiv", abi.WARP_SIZE)
    if name == "laneid":
        return code.lane()
    if name.startswith("lanemask_"):
        own = code.integer(1) << code.lane()
        below = own - 1
        masks = {"eq": own, "lt": below, "le": below | own, "ge": ~below, "gt": ~(below | own)}
        if mask := masks.get(name.removeprefix("lanemask_")):
            return mask
    raise Unsupported(f"the PTX register {written}")
