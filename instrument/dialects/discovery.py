"""Finds all the sites of a module."""

from __future__ import annotations

from dataclasses import dataclass, field

from instrument import ir
from instrument.analysis.uses import slot_uses
from instrument.dialects import core, device_runtime
from instrument.dialects.dialect import Dialect, dialect_of
from instrument.sites import Side, Site
from instrument.support.names import demangle

OURS = ("__instrument_", "instrument_on_")
_CUDA_GLUE = ("__cuda_register_globals", "__cuda_module_ctor", "__cuda_module_dtor")


@dataclass
class Discovery:
    """The sites of a module, and the instructions that could not be decoded."""

    sites: list[Site] = field(default_factory=list)
    undecoded: list[Site] = field(default_factory=list)
    """Instructions that touch memory in ways we cannot describe; `operation` says what."""


def discover(
    module: ir.Module, side: Side, ignored: set[str], dialect: Dialect | None = None
) -> Discovery:
    """Finds the sites of every function but the `ignored`, which belong to hooks."""
    found, dialect = Discovery(), dialect or dialect_of(module)
    for function in module.definitions:
        if not function.name.startswith((*OURS, *_CUDA_GLUE)) and function.name not in ignored:
            _FunctionSites(function, side, ignored, found, dialect).collect()
    return found


class _FunctionSites:
    """A collector adds one function's sites to a discovery."""

    def __init__(
        self,
        function: ir.Function,
        side: Side,
        ignored: set[str],
        found: Discovery,
        dialect: Dialect,
    ) -> None:
        self._function = function
        self._side = side
        self._ignored = ignored
        self._found = found
        self._dialect = dialect
        self._spaces = dialect.spaces(function)
        self._in_plain_variable: dict[ir.Value, bool] = {}

    def collect(self) -> None:
        for block in self._function.blocks:
            if self._side == "device":
                self._add_block(block)
            for instruction in block.instructions:
                try:
                    for site, pointer in list(self._decode(instruction)):
                        self._add(site, pointer)
                except core.Undecodable as what:
                    self._found.undecoded.append(Site("call", instruction, str(what), self._side))

    def _add_block(self, block: ir.Block) -> None:
        first = next(i for i in block.instructions if i.opcode not in ("phi", "alloca"))
        sites = [Site("block", first)]
        sites[0].stack = next((i.stack for i in block.instructions if i.stack), sites[0].stack)
        if block is self._function.blocks[0]:
            sites.insert(0, Site("entry", first, demangle(self._function.name)))
        for site in sites:
            site._starts = block
            self._add(site, None)

    def _add(self, site: Site, pointer: ir.Value | None) -> None:
        if site.size == 0 and site.address:
            return
        if pointer and (
            self._is_in_plain_variable(pointer) or self._dialect.is_hidden(self._function, pointer)
        ):
            return
        site.side = self._side
        if self._side == "host":
            site.space = "host"
        elif pointer and site.space == "generic":
            self._dialect.place(site, pointer, self._spaces)
        self._found.sites.append(site)

    def _is_in_plain_variable(self, pointer: ir.Value) -> bool:
        """Returns whether it leads to a variable that ends up in registers if no hook sees it."""
        known, chain = self._in_plain_variable, []
        while pointer not in known:  # every step is remembered, as `*p++` makes long chains
            source = self._function.definition(pointer)
            if source and source.opcode in ("getelementptr", "addrspacecast"):
                chain.append(pointer)
                known[pointer], pointer = False, source.operands[0]
            else:
                known[pointer] = source is not None and (
                    slot_uses(source).is_plain_variable
                    if source.opcode == "alloca"
                    else device_runtime.gives_parameter_buffer(source)
                )
        known.update(dict.fromkeys(chain, known[pointer]))
        return known[pointer]

    def _decode(self, instruction: ir.Instruction) -> core.Sites:
        on_device = self._side == "device"
        if instruction.opcode in core.MEMORY_OPCODES:
            yield core.memory_instruction(instruction)
        elif instruction.opcode == "ret" and on_device:
            yield Site("exit", instruction, "ret"), None
        elif instruction.opcode in ("br", "switch") and on_device:
            if len(set(instruction.successors)) > 1:
                yield core.branch(instruction), None
        elif instruction.is_call:
            callee = instruction.callee or ""
            if callee.startswith("llvm."):
                yield from self._dialect.intrinsic(instruction, callee)
            elif (assembly := instruction.assembly) and on_device:
                yield from self._dialect.assembly(instruction, assembly)
            elif assembly:
                _refuse_host_assembly(assembly)
            elif callee.startswith(OURS) or callee in self._ignored:
                return
            elif on_device:
                yield from self._dialect.call(instruction, callee)
            else:
                yield from core.by_value_arguments(instruction)


def _refuse_host_assembly(assembly: ir.InlineAssembly) -> None:
    """Raises Undecodable for host assembly that may touch memory. An empty statement does not."""
    has_memory_operand = any("*" in each or each == "~{memory}" for each in assembly.constraints)
    if "(" in assembly.template or ("$" in assembly.template and has_memory_operand):
        raise core.Undecodable(" ".join(assembly.template.split())[:80])
