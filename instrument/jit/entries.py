"""Makes a kernel of something that a source does not offer as one.

That is a `__device__` function, or an instance of a template that nothing in the source uses.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from instrument import ir
from instrument.jit import signatures, sources
from instrument.jit.types import Signature
from instrument.pipeline.table import Table
from instrument.support.errors import InstrumentError

RESULT = "__instrument_result"
CPP_NAME = re.compile(r"(::)?[^\W\d]\w*(::\w+)*(<[\w\s:,<>*&+\-.\[\]()]*>(::\w+)*)?")
"""The form of a name, which can neither end the expression around it nor start a comment."""
_WANTED = "__instrument_wanted"
_RETURN = "__instrument_return"


@dataclass(frozen=True)
class Wanted:
    """The function that is to become a module's only kernel."""

    name: str
    is_symbol: bool
    """Whether the name is a symbol. Otherwise it is a `CPP_NAME`, which clang looks up."""


def source_naming(wanted: Wanted, source: Path) -> Path:
    """Returns a source that makes clang emit the function, and say which it is."""
    if not CPP_NAME.fullmatch(wanted.name) or any(each in str(source) for each in '"\n'):
        raise InstrumentError(f"cannot look for {wanted.name!r} in {source}")
    text = f'#include "{source}"\n__device__ auto {_WANTED} = &{wanted.name};\n'
    return sources.store(text.encode(errors="surrogateescape"), "wanted.cu")


def make_only_kernel(module: ir.Module, described: ir.Module, wanted: Wanted) -> Signature:
    function = module.function(wanted.name if wanted.is_symbol else None)
    if marker := module.variable(_WANTED):
        function = next(filter(None, map(module.function, marker.mentioned_symbols())), None)
        module.erase(marker)
    if not function or function.is_declaration or function.type.variadic:
        raise InstrumentError(f"{wanted.name} is not a function that can be called from Python")
    signature = signatures.signature_of(described.function(function.name) or function)
    others = [each for each in module.kernels if each is not function]
    users: list[ir.Function | ir.Variable] = [*module.definitions, *module.variables]
    mentioned = {name for each in users for name in each.mentioned_symbols() - {each.name}}
    for kernel in others:
        if kernel.name not in mentioned:
            module.erase(kernel)
    if not function.is_kernel:
        _turn_into_kernel(function, signature)
    return signature


def _turn_into_kernel(function: ir.Function, signature: Signature) -> None:
    """Makes a function a kernel in place, so that findings name it and not a wrapper."""
    module = function.module
    callable_copy = module.clone(function, module.unused_name(f"{function.name}.called"))
    callable_copy.linkage = "internal"
    module.replace_symbols({function.name: callable_copy.value.text})
    old = function.signature
    if signature.result:
        result = module.add_variable(
            f"@{RESULT} = addrspace(1) externally_initialized global "
            f"[{signature.result.size} x i8] zeroinitializer, align 128"
        )
        module.keep([result])
        for hidden in filter(signatures.returned_through, old.parameters):
            place = ir.Value(ir.PTR, f"addrspacecast ({result.value} to ptr)")
            function.replace_uses(hidden.value, place)
    for block in function.blocks:
        if block.terminator.opcode == "ret" and block.terminator.operands:
            ending, metadata = block.terminator, block.terminator.metadata
            ir.Builder.before(ending).call(_RETURN, [ending.operands[0]])
            ending.text = "  ret void"
            ending.metadata = metadata
    parameters = [
        replace(each, attributes=tuple(word for word in each.attributes if word != "returned"))
        for each in old.parameters
        if not signatures.returned_through(each)
    ]
    suffix = tuple(word for word in old.suffix if not word.startswith("comdat"))
    function.set_signature(ir.Signature(("ptx_kernel",), ir.VOID, tuple(parameters), False, suffix))
    function.attributes = ["convergent", *(a for a in function.attributes if a.startswith('"'))]


def define_return(module: ir.Module, table: Table) -> None:
    """Defines the store of the result, after the tools, which would count it as the user's."""
    result, declared = module.variable(RESULT), module.function(_RETURN)
    if result:
        table.added_variables[RESULT] = module.layout.size(result.type)
    if result and declared:
        type = declared.parameters[0].type
        module.add_function(
            f"define internal void @{_RETURN}({type} %value) alwaysinline {{\n"
            f"  store {type} %value, {result.value}\n  ret void\n}}"
        )


def export(module: ir.Module, variable: ir.Variable) -> None:
    """Makes a variable external, so that the host can find it by name, and change it."""
    text = str(variable)
    for linkage in ("internal", "private"):
        text = text.replace(f" = {linkage} ", " = ", 1) if variable.linkage == linkage else text
    module.add_variable(text)
