"""Withdraws what clang assumes of a program and nvcc does not.

CUDA programs rely on these, since they work with nvcc, and LLVM would change their results.
"""

from __future__ import annotations

import re

from instrument import ir

DEVICE_OPTIONS = ("-Xclang", "-no-enable-noundef-analysis")
"""A value that only one lane has set is often passed to a shuffle. If that were undefined, the
branch that sets it could be taken by every lane."""

_DYNAMIC_SHARED = re.compile(r"^(@.* = external .*addrspace\(3\) global .*, align )[1248]\b", re.M)
_LOADED_BOOL = re.compile(
    r"^( +(%\d+) = load i8, .*?)(?:, !range !\d+|$)(.*\n +%\d+ = )trunc (?:nuw )?i8 \2 to i1", re.M
)
_SHARED_IN_CONSTANT = re.compile(r"^@\"?__const\..*ptr addrspace\(3\) @", re.M)
_TYPE_TAG = re.compile(r", !tbaa(?:\.struct)? !\d+")


def apply(text: str) -> str:
    text = _DYNAMIC_SHARED.sub(r"\g<1>16", text)  # it is cast to vectors, whatever its type
    text = _LOADED_BOOL.sub(r"\1\3icmp ne i8 \2, 0", text)  # `cudaMemset` may fill one with 0xFF
    return _store_shared_addresses(text) if _SHARED_IN_CONSTANT.search(text) else text


def let_types_alias(module: ir.Module) -> None:
    """Drops type-based alias tags.

    nvcc lets memory be written as one type and read as another. Tools read the tags first.
    """
    for function in module.definitions:
        untagged, count = _TYPE_TAG.subn("", str(function))
        if count:
            module.add_function(untagged)


def _store_shared_addresses(text: str) -> str:
    """clang copies `int* rows[] = {one, other}` from a constant, which cannot hold the address of
    a shared variable."""
    module = ir.Module(text)
    shared = {each.name for each in module.variables if each.address_space == 3}
    constants = {
        each.name: each
        for each in module.variables
        if each.name.startswith("__const.") and each.mentioned_symbols() & shared
    }
    for function in module.definitions:
        if function.mentioned_symbols().isdisjoint(constants):
            continue
        for copy in function.instructions:
            is_copy = (copy.callee or "").startswith("llvm.memcpy")
            if is_copy and (constant := constants.get(copy.arguments[1].name or "")):
                assert constant.initializer
                _store(ir.Builder.before(copy), constant.initializer, copy.arguments[0])
                copy.erase()
    used = set[str]().union(*(each.mentioned_symbols() for each in module.definitions))
    for name in constants.keys() - used:
        module.erase(constants[name])
    return str(module)


def _store(
    builder: ir.Builder, value: ir.Value, address: ir.Value, is_packed: bool = False
) -> None:
    """Stores a constant member by member, so that each pointer can be followed."""
    if value.text[0] not in "[{<":
        builder.emit(f"store {value}, {address}" + (", align 1" if is_packed else ""))
        return
    for index, member in enumerate(ir.elements(value)):
        offset = builder.module.layout.member(value.type, index)[1]
        _store(
            builder, member, builder.offset(address, offset), is_packed or value.text[:2] == "<{"
        )
