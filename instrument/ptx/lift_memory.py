"""Lifts the PTX instructions on addresses and memory that IR can say exactly."""

from __future__ import annotations

from collections.abc import Sequence

from instrument.ptx import instructions
from instrument.ptx.body import GENERIC_SPACES
from instrument.ptx.flow import is_in_parameter
from instrument.ptx.instructions import PtxType
from instrument.ptx.lift_instructions import last_type, lifts, sources, vector_of
from instrument.ptx.lift_values import Values, split_address
from instrument.ptx.nodes import GENERIC, GLOBAL, REAL_TYPES, SHARED, VOID, Node
from instrument.ptx.syntax import Group, Name, Operand, Operation

_SPACE = r"(\.(global|shared|shared::cta))?"
_DATA = r"(\.v[248])?\.([bsu](8|16|32|64)|f32|f64)"


@lifts(r"cvta(\.to)?\.(global|local|const|param|param::entry|shared|shared::cta)\.u(32|64)")
def _convert_address(values: Values, op: Operation) -> None:
    """Lifts `cvta`. Only an address in shared memory is ever anything but generic."""
    (address,), leaves_generic = sources(values, op, 1), op.modifiers[0] == "to"
    if op.modifiers[-2].startswith("shared"):
        before, after = (GENERIC, SHARED) if leaves_generic else (SHARED, GENERIC)
        result = values.add("cast", after, "addrspacecast {0} to {type}", (address, before))
    elif leaves_generic and op.modifiers[1] != "global":
        result = values.in_window(address)
    else:
        result = values.cast(address, GENERIC)
    values.write(op.operands[0], result)


@lifts(r"isspacep\.(global|shared|local|const)")
def _is_in_space(values: Values, op: Operation) -> None:
    pointer = values.read(op.operands[1], 64), GENERIC
    values.write(
        op.operands[0], values.intrinsic(f"nvvm.{op.mnemonic}", "i1", pointer, is_pure=True)
    )


@lifts(r"mapa\.u64")
def _map_to_rank(values: Values, op: Operation) -> None:
    arguments = (values.read(op.operands[1], 64), GENERIC), (values.read(op.operands[2], 32), "i32")
    values.write(op.operands[0], values.intrinsic("nvvm.mapa", GENERIC, *arguments, is_pure=True))


@lifts(r"alloca(\.local)?\.u64")
def _allocate(values: Values, op: Operation) -> None:
    alignment = values.read(op.operands[2], 32).number if op.operands[2:] else 8
    size = values.read(op.operands[1], 64), "i64"
    slot = values.effect("alloca", GENERIC, f"alloca i8, {{0}}, align {alignment or 8}", size)
    values.write(op.operands[0], slot)


@lifts(r"stack(save|restore)\.u64")
def _save_or_restore_stack(values: Values, op: Operation) -> None:
    if op.opcode == "stacksave":
        values.write(op.operands[0], values.intrinsic("stacksave.p0", GENERIC))
    else:
        values.intrinsic("stackrestore.p0", VOID, (values.read(op.operands[0], 64), GENERIC))


def _address(values: Values, op: Operation, index: int, more: int = 0) -> tuple[Node, str]:
    base, offset = split_address(op.operands[index])
    start = values.named(base.text) if isinstance(base, Name) else values.read(base, 64)
    space = "".join(instructions.state_spaces(op))
    type = SHARED if space.startswith("shared") else GLOBAL if space == "global" else GENERIC
    if start.type == SHARED and start.opcode == "symbol" and type == GENERIC:
        start = values.add("cast", GENERIC, "addrspacecast {0} to {type}", (start, SHARED))
    return values.binary("add", start, offset + more), type


def _data(op: Operation, index: int) -> tuple[PtxType, str, Sequence[Operand]]:
    """Returns the type that a load or a store names, as IR has it too, and its registers."""
    type, data = instructions.types(op)[-1], op.operands[index]
    items = list(data.items) if isinstance(data, Group) else [data]
    if len(items) != instructions.vector_length(op):
        raise ValueError
    return type, REAL_TYPES.get(type.element) or f"i{type.bits}", items


def _scalar_parameter(values: Values, op: Operation, index: int) -> tuple[str, int] | None:
    """Returns the parameter that an access is to, if that is kept as a register, and the bit."""
    base, offset = split_address(op.operands[index])
    variable = values.registers.get(base.text) if isinstance(base, Name) else None
    if not (variable and isinstance(base, Name) and variable.space == "param"):
        return None
    if not 0 <= offset < variable.size:
        raise ValueError
    return base.text, 8 * offset


def _volatility(op: Operation) -> str:
    return "volatile " if "volatile" in op.modifiers else ""


_ANY_GENERIC_SPACE = rf"(\.[\w:]+)*\.({'|'.join(GENERIC_SPACES)})(\.[\w:]+)+"


@lifts(rf"ld(\.volatile)?{_SPACE}{_DATA}", rf"ld\.global\.nc{_DATA}", f"ld{_ANY_GENERIC_SPACE}")
def _load(values: Values, op: Operation) -> None:
    type, element, items = _data(op, 0)
    size = type.bits // 8
    if parameter := _scalar_parameter(values, op, 1):
        whole, start = values.get(parameter[0]), parameter[1]
        parts = (values.binary("lshr", whole, start + n * type.bits) for n in range(len(items)))
        loaded = [values.resize(each, type.bits) for each in parts]
    elif is_in_parameter(op):  # field by field, as tools know arguments
        places = (_address(values, op, 1, size * index) for index in range(len(items)))
        loaded = [
            values.add("load", element, f"load {{type}}, {{0}}, align {size}", p) for p in places
        ]
    else:
        form = f"load {_volatility(op)}{{type}}, {{0}}, align {size * len(items)}"
        if "nc" in op.modifiers or "const" in op.modifiers:
            form += f", !invariant.load {values.shared.metadata.add('!{}')}"
        vector = f"<{len(items)} x {element}>" if len(items) > 1 else ""
        whole = values.effect("load", vector or element, form, _address(values, op, 1))
        loaded = (
            [values.member(whole, n, element) for n in range(len(items))] if vector else [whole]
        )
    for item, value in zip(items, loaded, strict=True):
        values.write(item, value, type.signed)


@lifts(rf"st(\.volatile)?{_SPACE}{_DATA}", f"st{_ANY_GENERIC_SPACE}")
def _store(values: Values, op: Operation) -> None:
    type, element, items = _data(op, 1)
    stored = [values.read(each, type.bits, type.is_real) for each in items]
    if parameter := _scalar_parameter(values, op, 0):
        for index, value in enumerate(stored):
            _insert(values, parameter[0], value, parameter[1] + index * type.bits)
        return
    value = vector_of(values, stored, element) if len(items) > 1 else stored[0]
    form = f"store {_volatility(op)}{{0}}, {{1}}, align {type.bits // 8 * len(items)}"
    data = value, value.type if len(items) > 1 else element
    values.effect("store", VOID, form, data, _address(values, op, 0))


def _insert(values: Values, register: str, field: Node, start: int) -> None:
    old = values.get(register)
    if field.bits < old.bits:
        rest = values.binary("and", old, ~((1 << field.bits) - 1 << start))
        field = values.binary(
            "or", rest, values.binary("shl", values.resize(field, old.bits), start)
        )
    values.write(Name(register), field)


# LLVM leaves out the scope of most atomics, which is right only for the default.
_RELAXED = r"(\.(relaxed|gpu|global|shared|shared::cta))*"


@lifts(rf"atom{_RELAXED}\.(add|min|max|and|or|xor|exch|cas){_RELAXED}\.[bsu](32|64)")
def _atomic(values: Values, op: Operation) -> None:
    type, name, address = (
        f"i{last_type(op).bits}",
        instructions.atomic_update(op),
        _address(values, op, 1),
    )
    given = [(values.read(each, last_type(op).bits), type) for each in op.operands[2:]]
    scope = ' syncscope("device")'
    tail = f"monotonic, align {last_type(op).bits // 8}"
    if len(given) != 1 + (name == "cmpxchg"):
        raise ValueError
    if name == "cmpxchg":
        form = f"cmpxchg {{0}}, {{1}}, {{2}}{scope} monotonic {tail}"
        old = values.member(
            values.effect(name, f"{{ {type}, i1 }}", form, address, *given), 0, type
        )
    else:
        old = values.effect(
            "atomicrmw", type, f"atomicrmw {name} {{0}}, {{1}}{scope} {tail}", address, *given
        )
    values.write(op.operands[0], old)
