"""Lowers IR to SPIR-V, for OpenCL devices."""

from __future__ import annotations

import struct

from instrument import ir
from instrument.ir import llvm, used_lists
from instrument.pipeline.job import Job
from instrument.platforms.opencl.repairs import repair
from instrument.support.errors import InstrumentError

ARCH = "spirv64"
# The back end asks for this by mistake, when a module with a `printf` has several functions.
_UNNEEDED = "SPV_EXT_relaxed_printf_string_address_space"
_OP_EXTENSION = 10
# Every driver that takes SPIR-V takes this version.
MACHINE = llvm.Machine("spirv64v1.2", options=(f"-spirv-ext=+{_UNNEEDED}",))


def lower(text: str, job: Job) -> bytes:
    module = ir.Module(text)
    used_lists.erase(module)
    repair(module)
    module.retarget(MACHINE.triple, module.data_layout)
    try:
        # The back end keeps ids from one module to the next, which then come out damaged.
        code = llvm.emit_object(str(module), MACHINE, 0, is_last=True)
    except llvm.LLVMAborted as error:
        raise InstrumentError(f"{job.source}: making SPIR-V failed. {error.cause}") from None
    words = len(_UNNEEDED) // 4 + 1
    request = struct.pack(f"<2H{4 * words}s", _OP_EXTENSION, words + 1, _UNNEEDED.encode())
    code = code.replace(request, b"", 1)
    job.keep("spv", code)
    return code
