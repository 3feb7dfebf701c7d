"""Ties host code to its device code, and tells our runtime what CUDA's is told."""

from __future__ import annotations

from collections.abc import Sequence

from instrument import ir
from instrument.pipeline.instrumenter import UNIT, unit_of
from instrument.platforms.cuda import frontend
from instrument.platforms.cuda.platform import DEVICE_CODE
from instrument.results import site_table
from instrument.toolchain import native

PRIVATE_SYMBOLS = (DEVICE_CODE, UNIT)
"""These tie one source's objects together, and become local when those are merged."""

_WRAPPER = "__cuda_fatbin_wrapper"
_WRAPPER_MAGIC = 0x466243B1
_REGISTER_LINKED = "__cudaRegisterLinkedBinary"
# Constructors' priorities. All are before the program's own, which may allocate and launch.
_UNIT, _MODULE, _END_OF_LINK = 101, 200, 210


def unit_object(
    table: bytes, default_results: bytes = b"", is_hooks_file: bool = False, more: str = ""
) -> bytes:
    """Defines `Unit`, of runtime/host/runtime.h, and registers it before any constructor runs."""
    assembly = f"""
        .section {site_table.SECTION},"a",@progbits
        .Ltable: .incbin "table"
        .byte 0
        .section .rodata
        .Lresults: .byte {", ".join(map(str, default_results + bytes(1)))}
        .text
        .Lregister: leaq {UNIT}(%rip), %rdi
        jmp __instrument_register_unit@PLT
        .section .init_array.{_UNIT:05},"aw",@init_array
        .balign 8
        .quad .Lregister
        .data
        .balign 8
        .globl {UNIT}
        .hidden {UNIT}
        .weak instrument_on_launch
        {UNIT}: .quad 0, 0, .Ltable, {len(table)}, .Lresults
        .quad {"instrument_on_launch" if is_hooks_file else 0}
    """
    return native.assemble(assembly + more, {"table": table})


def device_link_assembly(link_symbols: Sequence[str], foreign_modules: Sequence[str]) -> str:
    """Returns `more` for `unit_object`, which makes its `Unit` a `DeviceLink`."""
    lines = [f".quad .Lwrapper, 0, {len(foreign_modules) + 1}"]
    for symbol in link_symbols:
        lines += [f".globl {symbol}", f".hidden {symbol}", f".set {symbol}, {UNIT}"]
    for module in foreign_modules:
        # As in nvcc's own link: each such module is brought in, and is marked as linked.
        lines += [".data", f".quad __fatbinwrap{module}"]
        lines += ['.section __nv_module_id,"a"', f'.asciz "def {module}"', ".text"]
        lines += [f".globl {_REGISTER_LINKED}{module}", f"{_REGISTER_LINKED}{module}: jmp .Lend"]
    return (
        "\n".join(lines)
        + f"""
        .section .nvFatBinSegment,"aw",@progbits
        .balign 8
        .Lwrapper: .long {_WRAPPER_MAGIC}, 1
        .quad {DEVICE_CODE}, 0
        .text
        .Lend_ours: xor %edi, %edi
        .Lend: mov %rdi, %rsi
        leaq {UNIT}(%rip), %rdi
        jmp __instrument_end_linked@PLT
        .section .init_array.{_END_OF_LINK:05},"aw",@init_array
        .balign 8
        .quad .Lend_ours
    """
    )


def tie_to_device_code(module: ir.Module, link_symbol: str | None) -> None:
    """Makes host code register our device code.

    `link_symbol` stands for the device link, if the device code is relocatable.
    """
    wrapper, constructor = module.variable(_WRAPPER), module.function("__cuda_module_ctor")
    if link_symbol:
        unit = module.add_variable(f"@{link_symbol} = external hidden global i8").value
    if not wrapper or not constructor:
        return
    placeholder = next(filter(None, map(module.variable, wrapper.mentioned_symbols())))
    if link_symbol:
        _register_with_link(constructor, unit)
    elif placeholder.section == frontend.FATBIN_SECTION:
        unit = unit_of(module)
        code = module.add_variable(f"@{DEVICE_CODE} = external hidden constant i8")
        module.add_variable(str(wrapper).replace(f"{placeholder.value},", f"{code.value},"))
    else:
        return
    module.add_variable(f"{placeholder.value.text} = private constant i8 0")
    if constructors := module.variable("llvm.global_ctors"):
        entry = "i32 {}, ptr @__cuda_module_ctor,"
        module.add_variable(str(constructors).replace(entry.format(65535), entry.format(_MODULE)))
    for function in filter(None, (module.function("__cuda_register_globals"), constructor)):
        for call in function.instructions:
            builder = ir.Builder.before(call)
            if call.callee == "__cudaRegisterFunction":
                builder.call("__instrument_register_kernel", [unit, *call.arguments[1:3]])
            elif call.callee == "__cudaRegisterVar":
                size = builder.convert(call.arguments[5], ir.I64)
                arguments = [unit, *call.arguments[1:3], size, call.arguments[6]]
                builder.call("__instrument_register_variable", arguments)
            elif call.callee == "__cudaRegisterFatBinaryEnd":
                builder.call("__instrument_register_device_code", [unit, call.arguments[0]])


def _register_with_link(constructor: ir.Function, link: ir.Value) -> None:
    """Registers with the device link, and removes what would make nvcc's tools take this for an
    object of theirs.
    """
    module = constructor.module
    for call in constructor.instructions:
        if (call.callee or "").startswith(_REGISTER_LINKED):
            register_globals, wrapper, identity, _ = call.arguments
            ir.Builder.before(call).call("__instrument_register_linked", [link, register_globals])
            call.erase()
            module.add_variable(f"{identity.text} = private constant i8 0")
            module.add_variable(f"{wrapper.text} = private constant i8 0")
    for alias in module.variables:
        if alias.name.startswith("__fatbinwrap"):
            module.erase(alias)
