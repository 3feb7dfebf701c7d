"""Links libdevice, and answers the reflect queries through which it is configured."""

from __future__ import annotations

from instrument import ir
from instrument.ir import llvm, used_lists
from instrument.pipeline.job import Job
from instrument.platforms.cuda.sdk import find_cuda

_REFLECT = ("__nvvm_reflect", "llvm.nvvm.reflect")
_FLAGS = "!llvm.module.flags"
_FLUSH_TO_ZERO = '!"nvvm-reflect-ftz"'
_PRECISION_QUERIES = (b"__CUDA_PREC_SQRT\0", b"__CUDA_PREC_DIV\0")
_WRAPPING = ("__nv_mul24", "__nv_umul24", "__nv_abs", "__nv_llabs")


def as_library(module: ir.Module) -> str:
    """Returns text that links cleanly into another module."""
    remove_reflect_definitions(module)
    if _FLAGS in module.metadata:  # the main module decides on flushing to zero
        flags = module.metadata[_FLAGS].items
        kept = [flag for flag in flags if _FLUSH_TO_ZERO not in module.metadata[flag].items]
        module.metadata[_FLAGS] = f"!{{{', '.join(kept)}}}"
    return str(module)


def remove_reflect_definitions(module: ir.Module) -> None:
    """Leaves `__nvvm_reflect` only declared.

    Old toolchains define `__nvvm_reflect`, and an anchor for it, in every module.
    """
    anchors = [f for f in module.definitions if "__nvvm_reflect_anchor" in f.name]
    for function in (f for f in module.definitions if f.name == _REFLECT[0]):
        module.erase(function)
        module.declare(function.name, function.type)
    if anchors:
        used_lists.release(module, {anchor.name for anchor in anchors})
    for anchor in anchors:
        anchor.linkage = "internal"
        if not any(anchor.name in each.mentioned_symbols() for each in module.definitions):
            module.erase(anchor)


def link(module: ir.Module, job: Job) -> ir.Module:
    if any(f.is_declaration and f.name.startswith("__nv_") for f in module.functions):
        libdevice = find_cuda().libdevice.read_bytes()
        module = ir.Module(llvm.link(str(module), [libdevice], only_needed=True))
    adapt(module, job)
    return module


def adapt(module: ir.Module, job: Job) -> None:
    """Makes libdevice mean under LLVM what it means under nvcc."""
    _answer_precision_queries(module, job)
    # These are defined to wrap, yet marked as never overflowing, which LLVM acts on.
    for function in filter(None, map(module.function, _WRAPPING)):
        for instruction in function.instructions:
            if "nsw" in instruction.flags:
                instruction.text = instruction.text.replace(" nsw", "", 1)


def _answer_precision_queries(module: ir.Module, job: Job) -> None:
    """Answers libdevice's queries about precision.

    LLVM would answer 0, and so make `sqrtf` approximate where nvcc's is exact.
    """
    queries = {each.name for each in module.variables if each.data in _PRECISION_QUERIES}
    for call in module.calls_to(_REFLECT) if queries else ():
        if ir.decompose(call.function, call.arguments[0]).base.name in queries:
            call.replace_with(ir.Value.integer(ir.I32, not job.flags.fast_math))


def set_flush_to_zero(module: ir.Module, flush: bool) -> None:
    as_library(module)
    module.metadata.append(_FLAGS, f"!{{i32 4, {_FLUSH_TO_ZERO}, i32 {int(flush)}}}")
