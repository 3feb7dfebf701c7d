"""Sites inside AMDGPU inline assembly.

Only an access whose address is an operand of the statement is decoded. Whatever else might touch
memory is undecodable.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from instrument import ir
from instrument.dialects import core
from instrument.ptx.syntax import bindings
from instrument.sites import Kind, Site, Space

_COMMENT = re.compile(r"/\*.*?\*/|(?://|;)[^\n]*", re.DOTALL)
_PLACEHOLDER = re.compile(r"\$(?:([0-9]{1,4})|\{([0-9]{1,4})\})")
_ACCESS = re.compile(
    r"(?P<family>global|flat|ds)_(?:"
    r"(?P<move>load|read|store|write)_"
    r"(?:[bui](?P<bits>8|16|32|64|96|128)|(?P<unit>[us]?byte|[us]?short|dword(?:x[234])?))"
    r"|(?:atomic_)?(?:add|sub|inc|dec|and|or|xor|[su]?min|[su]?max|swap)(?:_rtn)?"
    r"(?:_[buif](?P<operand_bits>32|64)|(?P<is_double>_x2))?)"
)
_UNITS = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_SPACES: dict[str, Space] = {"global": "global", "flat": "generic", "ds": "shared"}
_CACHE_POLICIES = ("glc", "slc", "dlc", "scc", "sc0", "sc1", "nt")
_WAITS = ("s_waitcnt", "s_nop", "s_sleep", "s_setprio", "s_delay_alu", "s_clause")
_FENCES = ("buffer_wb", "buffer_inv", "buffer_gl0_inv", "buffer_gl1_inv")
_WARP_OPERATIONS = ("ds_bpermute", "ds_permute", "ds_swizzle", "v_readlane", "v_readfirstlane")
_SCALAR_BUT_NOT_ARITHMETIC = (
    *("s_load", "s_store", "s_buffer", "s_scratch", "s_atomic"),
    *("s_endpgm", "s_call", "s_swappc", "s_setpc", "s_rfe"),
)


@dataclass(frozen=True)
class Statement:
    """A statement is one line of AMDGPU assembly, in lower case."""

    mnemonic: str
    operands: tuple[str, ...]
    modifiers: tuple[str, ...]


def parse(template: str) -> list[Statement]:
    """Returns a template's statements, among which are its labels and directives."""
    statements = []
    for line in _COMMENT.sub(" ", template).lower().splitlines():
        if words := re.sub(r"\s*([,:])\s*", r"\1", line).split():
            operands = tuple(words[1].split(",")) if len(words) > 1 else ()
            statements.append(Statement(words[0], operands, tuple(words[2:])))
    return statements


def assembly(call: ir.Instruction, template: str) -> core.Sites:
    statements = [each for each in parse(template) if not each.mnemonic.startswith(_WAITS)]
    for statement in statements:
        mnemonic = statement.mnemonic
        if mnemonic == "s_barrier":
            yield core.barrier(call, mnemonic), None
        elif mnemonic.startswith(_FENCES) and ":" not in mnemonic:
            yield Site("fence", call, mnemonic, ordering="acq_rel", scope="device"), None
        elif mnemonic.startswith(_WARP_OPERATIONS) and ":" not in mnemonic:
            yield Site("warp", call, mnemonic), None
        elif (form := _ACCESS.fullmatch(mnemonic)) and len(statements) == 1:
            # Another instruction could change its operands, or which lanes run it.
            yield _access(call, statement, form)
        elif (
            not mnemonic.startswith(("v_", "s_"))
            or mnemonic.startswith(_SCALAR_BUT_NOT_ARITHMETIC)
            or ":" in mnemonic
        ):
            raise core.Undecodable(mnemonic)


def _access(
    call: ir.Instruction, statement: Statement, form: re.Match[str]
) -> tuple[Site, ir.Value | None]:
    move, family, operands = form["move"], form["family"], list(statement.operands)
    kind: Kind = "atomic" if not move else "read" if move in ("load", "read") else "write"
    site = Site(kind, call, statement.mnemonic, space=_SPACES[family], size=_size(form))
    if family == "global" and (not operands or operands.pop() != "off"):  # no scalar base
        raise core.Undecodable(statement.mnemonic)
    has_result = kind == "read" or (kind == "atomic" and len(operands) == 3)
    if len(operands) != has_result + 1 + (kind != "read"):
        raise core.Undecodable(statement.mnemonic)
    place, offset = _input(call, operands[has_result], statement), _offset(call, statement)

    def address(builder: ir.Builder) -> ir.Value:
        base = call.arguments[place]
        if family == "ds":  # the bits are an offset into shared memory, whatever their type
            base = builder.convert(builder.convert(base, ir.I32), ir.PointerType(3))
        return builder.offset(builder.convert(base, ir.PTR), offset)

    site.address = address
    if kind != "read":
        data, bits = _input(call, operands[-1], statement), ir.IntType(8 * _size(form))
        site.value = lambda builder: builder.convert(call.arguments[data], bits)
    if kind == "atomic":
        site.ordering, site.scope = "relaxed", "block" if family == "ds" else "device"
    # There is no `result`: the register is filled later, after a wait that may be elsewhere.
    return site, call.arguments[place] if family == "flat" else None


def _size(form: re.Match[str]) -> int:
    if form["unit"]:
        return next(size for unit, size in _UNITS.items() if form["unit"].endswith(unit))
    return int(form["bits"] or form["operand_bits"] or (64 if form["is_double"] else 32)) // 8


def _input(call: ir.Instruction, operand: str, statement: Statement) -> int:
    """Returns the position of the argument that `$N` stands for."""
    assert call.assembly
    found, bound = _PLACEHOLDER.fullmatch(operand), bindings(call.assembly)
    number = int(found[1] or found[2]) if found else len(bound)
    if number >= len(bound) or (argument := bound[number].argument) is None:
        raise core.Undecodable(statement.mnemonic)
    return argument


def _offset(call: ir.Instruction, statement: Statement) -> int:
    offset: int | None = 0
    for modifier in statement.modifiers:
        name, _, value = modifier.partition(":")
        if name == "offset" and re.fullmatch(r"-?(0x[0-9a-f]{1,8}|0|[1-9][0-9]{0,8})", value):
            offset = int(value, 0)
        elif name == "offset":
            offset = call.arguments[_input(call, value, statement)].as_int
        elif modifier not in _CACHE_POLICIES:
            raise core.Undecodable(statement.mnemonic)
    if offset is None:
        raise core.Undecodable(statement.mnemonic)
    return offset
