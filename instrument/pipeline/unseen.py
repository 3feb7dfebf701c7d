"""Tells the runtime of host calls behind which kernels run that no tool sees."""

from __future__ import annotations

import os
import re

from instrument import ir
from instrument.dialects import cuda_api
from instrument.job import Job

_LIBRARY = re.compile(
    r"(cublas|cudnn|cufft|curand|cusolver\w*?|cusparse|cutensor|nccl|npp[is]?)[A-Z]"
)
_ONLY_PREPARES = re.compile(
    r"Create|Destroy|[GS]et[A-Z]|Plan|Init|Version|[bB]ufferSize|Estimate|Comm[A-Z]|Group[SE]"
)
_GETS_KERNEL = re.compile(r"(cu|cuda)(Module|Library)(Get|Enumerate)(Function|Kernel)s?")


def note_unseen_kernels(module: ir.Module, job: Job) -> None:
    """Calls in system headers count too, since their kernels are no better seen."""
    declared = [function.name for function in module.functions if function.is_declaration]
    libraries = {n for n in declared if _LIBRARY.match(n) and not _ONLY_PREPARES.search(n)}
    loads = set(filter(cuda_api.loads_kernels, declared))
    # The runtime counts a launch that is made by name. Any other can only be presumed.
    launches = [name for name in declared if cuda_api.wrapper_of(name) and "Launch" in name]
    getters = {
        name
        for name in declared
        if (found := _GETS_KERNEL.fullmatch(name))
        and not any(each.startswith((f"{found[1]}Launch", "cuLaunch")) for each in launches)
    }
    wanted = libraries | loads | getters
    for function in module.definitions if wanted else ():
        for call in function.instructions if wanted & function.mentioned_symbols() else ():
            if call.callee in libraries:
                _say(ir.Builder.before(call), "__instrument_enter_library", call.callee)
                _say(ir.Builder.after(call), "__instrument_leave_library")
            elif call.callee in loads:
                reason = f"{_place(call, job)}: no tool sees the kernels that {call.callee} loads"
                job.warn(f"reports will be incomplete if this runs: {reason}")
            elif call.callee in getters:
                reason = f"{_place(call, job)}: no tool sees the kernel that {call.callee} gives"
                _say(ir.Builder.before(call), "__instrument_note_gap", reason)


def _say(builder: ir.Builder, function: str, *texts: str) -> None:
    module = builder.module
    module.declare(function, ir.FunctionType(ir.VOID, (ir.PTR,) * len(texts)), ["nounwind"])
    builder.call(function, [module.add_string(os.fsencode(each)) for each in texts])


def _place(call: ir.Instruction, job: Job) -> str:
    frames = [each for each in call.stack if job.is_users(each.file)] or call.stack
    return f"{job.display(frames[0].file)}:{frames[0].line}" if frames else str(job.source)
