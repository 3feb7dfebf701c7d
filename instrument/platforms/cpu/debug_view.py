"""Shows gdb what is not an ordinary variable here: `threadIdx` and its kin, and shared memory."""

from __future__ import annotations

from collections.abc import Mapping

from instrument import ir
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import CpuEmitter

_BUILT_IN = {"threadIdx": "tid", "blockIdx": "ctaid", "blockDim": "ntid", "gridDim": "nctaid"}


def describe_thread(module: ir.Module, shared_offsets: Mapping[str, int]) -> None:
    """Describes them all from one variable, which follows the running thread.

    `shared_offsets` gives the place in the block's window for each variable's debug information.
    """
    metadata = module.metadata
    unit = metadata["!llvm.dbg.cu"].items[0]

    def behind(variable: str, *offsets: int) -> str:
        steps = ", ".join(f"DW_OP_deref, DW_OP_plus_uconst, {offset}" for offset in offsets)
        return metadata.add(
            f"!DIGlobalVariableExpression(var: {variable}, expr: !DIExpression({steps}))"
        )

    unsigned = metadata.add(
        '!DIBasicType(name: "unsigned int", size: 32, encoding: DW_ATE_unsigned)'
    )
    members = ", ".join(
        metadata.add(
            f'!DIDerivedType(tag: DW_TAG_member, name: "{axis}", baseType: {unsigned}, size: 32, '
            f"offset: {32 * index})"
        )
        for index, axis in enumerate("xyz")
    )
    triple = metadata.add(
        f"!DICompositeType(tag: DW_TAG_structure_type, size: 96, elements: !{{{members}}})"
    )
    built_in = [
        behind(
            metadata.add(
                f'distinct !DIGlobalVariable(name: "{name}", scope: {unit}, type: {triple}, '
                "isLocal: true, isDefinition: true)"
            ),
            abi.GEOMETRY[f"{register}.x"].offset,
        )
        for name, register in _BUILT_IN.items()
    ]
    shared = [
        behind(metadata[description].fields["var"], abi.SHARED_WINDOW.offset, offset)
        for description, offset in shared_offsets.items()
    ]
    for each in metadata["!llvm.dbg.cu"].items:
        _list_variables(module, each, built_in if each == unit else [])
    attachments = "".join(f", !dbg {each}" for each in (*built_in, *shared))
    view = module.add_variable(f"@cpu.view = internal thread_local global ptr null{attachments}")
    for function in (each for each in module.definitions if each.subprogram):
        # Another thread may have run during any call of the runtime, or of what calls it.
        calls = (
            i
            for i in function.instructions
            if i.is_call and not (i.callee or "").startswith("llvm.")
        )
        for builder in [ir.Builder.at_start(function.blocks[0]), *map(ir.Builder.after, calls)]:
            builder.emit(f"store volatile {CpuEmitter(builder).thread()}, {view.value}")


def _list_variables(module: ir.Module, unit: str, more: list[str]) -> None:
    metadata = module.metadata
    if listed := metadata[unit].fields.get("globals"):
        metadata[listed] = f"!{{{', '.join([*metadata[listed].items, *more])}}}"
    elif more:
        listed = metadata.add(f"!{{{', '.join(more)}}}")
        metadata[unit] = f"{metadata.text(unit).removesuffix(')')}, globals: {listed})"
