"""Links device code with hooks and libdevice, taking only what is needed."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from instrument import ir
from instrument.ir import llvm, used_lists
from instrument.pipeline.job import Job
from instrument.platforms.cuda import nvlink
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle

_REFLECT = ("__nvvm_reflect", "llvm.nvvm.reflect")
_FLAGS = "!llvm.module.flags"
_FLUSH_TO_ZERO = '!"nvvm-reflect-ftz"'
_PRECISION_QUERIES = (b"__CUDA_PREC_SQRT\0", b"__CUDA_PREC_DIV\0")
_WRAPPING = ("__nv_mul24", "__nv_umul24", "__nv_abs", "__nv_llabs")
_FROM_THE_DRIVER = ("vprintf", "malloc", "free", "__assertfail", "__nv_aligned_device_malloc")


def as_library(module: ir.Module, *, exported: Iterable[str] | None = None) -> str:
    """Text that links cleanly. With `exported`, its other C++ functions stay its own."""
    remove_reflect_definitions(module)
    if _FLAGS in module.metadata:  # the main module decides on flushing to zero
        flags = module.metadata[_FLAGS].items
        kept = [flag for flag in flags if _FLUSH_TO_ZERO not in module.metadata[flag].items]
        module.metadata[_FLAGS] = f"!{{{', '.join(kept)}}}"
    if exported is not None:
        names = set(exported)
        for function in module.definitions:
            if function.name.startswith("_Z") and function.name not in names:
                function.linkage = "weak_odr" if function.is_kernel else "internal"
    return str(module)


def remove_reflect_definitions(module: ir.Module) -> None:
    """Old toolchains define `__nvvm_reflect`, and an anchor for it, in every module."""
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


def link_libraries(module: ir.Module, libraries: Sequence[str], job: Job) -> ir.Module:
    """Also brings in libdevice, and answers the reflect queries that LLVM does not."""
    if libraries:
        module = ir.Module(llvm.link(str(module), libraries, only_needed=True))
    if any(f.is_declaration and f.name.startswith("__nv_") for f in module.functions):
        libdevice = job.toolchain.cuda.libdevice.read_bytes()
        module = ir.Module(llvm.link(str(module), [libdevice], only_needed=True))
    adapt_libdevice(module, job)
    return module


def adapt_libdevice(module: ir.Module, job: Job) -> None:
    """Make libdevice mean under LLVM what it means under nvcc."""
    _answer_precision_queries(module, job)
    # These are defined to wrap, yet marked as never overflowing, which LLVM acts on.
    for function in filter(None, map(module.function, _WRAPPING)):
        for instruction in function.instructions:
            if "nsw" in instruction.flags:
                instruction.text = instruction.text.replace(" nsw", "", 1)


def _answer_precision_queries(module: ir.Module, job: Job) -> None:
    """LLVM would answer 0, and so make `sqrtf` approximate where nvcc's is exact."""
    queries = {each.name for each in module.variables if each.data in _PRECISION_QUERIES}
    for function in module.definitions if queries else ():
        if function.mentioned_symbols() & queries:
            for call in function.instructions:
                if call.callee in _REFLECT and (
                    ir.decompose(function, call.arguments[0]).base.name in queries
                ):
                    call.replace_with(ir.Value.integer(ir.I32, not job.flags.fast_math))


def define_virtual_traps(module: ir.Module) -> None:
    """The tables of abstract classes name these, and on the device no library has them."""
    for name in ("__cxa_pure_virtual", "__cxa_deleted_virtual"):
        if (declared := module.function(name)) and declared.is_declaration:
            module.declare("llvm.trap", ir.FunctionType(ir.VOID, ()))
            body = "  call void @llvm.trap()\n  unreachable"
            module.add_function(f"define internal void @{name}() {{\n{body}\n}}")


def set_flush_to_zero(module: ir.Module, flush: bool) -> None:
    as_library(module)
    module.metadata.append(_FLAGS, f"!{{i32 4, {_FLUSH_TO_ZERO}, i32 {int(flush)}}}")


def internalise(module: ir.Module, keep: Iterable[str] = ()) -> None:
    """Only kernels are seen from outside, so other functions can go once they are inlined."""
    kept = set(keep)
    for function in module.definitions:
        if not function.is_kernel and function.name not in kept and function.linkage != "internal":
            function.linkage = "internal"


def check_signatures(module: ir.Module, libraries: Iterable[ir.Module]) -> None:
    """With opaque pointers, LLVM itself would link a call to a function of another type."""
    for library in libraries:
        for function in library.definitions:
            declared = module.function(function.name)
            if declared and declared.is_declaration and declared.type != function.type:
                raise InstrumentError(
                    f"{demangle(function.name)} is called as {declared.type}, "
                    f"but defined as {function.type}"
                )


def check_defined(module: ir.Module, job: Job, elsewhere: Container[str] = ()) -> None:
    symbols: list[ir.Function | ir.Variable] = [*module.functions]
    symbols += (v for v in module.variables if v.address_space != 3 and v.linkage == "external")
    missing = {
        symbol.name
        for symbol in symbols
        if symbol.is_declaration
        and not symbol.name.startswith(("llvm.", *nvlink.DEVICE_RUNTIME))
        and symbol.name not in elsewhere
        and symbol.name not in _FROM_THE_DRIVER
    }
    mend = "define it with __device__; if it is in another file, compile both with -rdc=true"
    refuse_uses(module, job, missing, mend)


def refuse_uses(module: ir.Module, job: Job, missing: set[str], mend: str) -> None:
    """Fails, at the user's line, if any code uses one of these undefined symbols."""
    for function in module.definitions if missing else ():
        for name in sorted(function.mentioned_symbols() & missing):
            frames = (f for i in function.instructions if name in i.text for f in i.stack)
            own = next((frame for frame in frames if job.is_users(frame.file)), None)
            place = f"{job.display(own.file)}:{own.line}" if own else demangle(function.name)
            kind = "function" if module.function(name) else "variable"
            raise InstrumentError(
                f"{place}: the device {kind} {demangle(name)} is used but not defined", mend
            )
