"""Lifts each PTX instruction that IR or an NVVM intrinsic can say exactly.

Analyses can then follow it, as they follow clang's code. All other instructions stay assembly:
among them the floating-point ones that ptxas may fuse, since LLVM would fuse other pairs.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from instrument.ptx import instructions
from instrument.ptx.body import GENERIC_SPACES, names_in
from instrument.ptx.flow import is_in_parameter
from instrument.ptx.instructions import TYPES, PtxType
from instrument.ptx.lift_values import Values, bits_of, split_address
from instrument.ptx.nodes import GENERIC, GLOBAL, REAL_TYPES, SHARED, VOID, Node, constant
from instrument.ptx.syntax import Group, Name, Operation

Lifter = Callable[[Values, Operation], None]

_LIFTERS: list[tuple[re.Pattern[str], Lifter]] = []
_INTEGER = r"[bsu](8|16|32|64)"
_SPACE = r"(\.(global|shared|shared::cta))?"
_DATA = r"(\.v[248])?\.([bsu](8|16|32|64)|f32|f64)"
_UNSIGNED_TESTS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge", "eq": "eq", "ne": "ne"}
_REAL_TESTS = {"ne": "one", "num": "ord", "nan": "uno"}


def _lifts(*patterns: str) -> Callable[[Lifter], Lifter]:
    def register(lifter: Lifter) -> Lifter:
        _LIFTERS.append((re.compile("|".join(patterns)), lifter))
        return lifter

    return register


@functools.lru_cache(maxsize=4096)
def find(mnemonic: str) -> Lifter | None:
    """Returns what lifts an instruction, unless it must stay assembly."""
    return next((lifter for pattern, lifter in _LIFTERS if pattern.fullmatch(mnemonic)), None)


def _type(op: Operation) -> PtxType:
    return TYPES[op.modifiers[-1]]


def _sources(values: Values, op: Operation, count: int) -> list[Node]:
    type = _type(op)
    if len(op.operands) <= count:
        raise ValueError
    return [values.read(each, type.bits, type.is_real) for each in op.operands[1 : count + 1]]


@_lifts(rf"mov\.(pred|b128|f32|f64|{_INTEGER})")
def _move(values: Values, op: Operation) -> None:
    (destination, source), bits = op.operands, _type(op).bits
    if not any(isinstance(each, Group) for each in op.operands):
        values.write(destination, *_sources(values, op, 1))
        return
    # A vector is what LLVM turns back into this instruction.
    group = destination if isinstance(destination, Group) else source
    assert isinstance(group, Group)
    width = bits // len(group.items)
    element, vector = f"i{width}", f"<{len(group.items)} x i{width}>"
    if group is source:
        packed = _vector(values, [values.read(each, width) for each in group.items], element)
        values.write(destination, values.add("pack", f"i{bits}", _BITCAST, (packed, vector)))
        return
    whole = values.add("unpack", vector, _BITCAST, (values.read(source, bits), f"i{bits}"))
    for index, item in enumerate(group.items):
        values.write(item, values.member(whole, index, element))


_BITCAST = "bitcast {0} to {type}"


def _vector(values: Values, items: list[Node], element: str) -> Node:
    type = f"<{len(items)} x {element}>"
    vector = Node("undef", type)
    for index, item in enumerate(items):
        form = f"insertelement {{0}}, {{1}}, i32 {index}"
        vector = values.add("vector", type, form, (vector, type), (item, element))
    return vector


@_lifts(rf"(add|sub|and|or|xor|div|rem)\.(pred|{_INTEGER})")
def _binary(values: Values, op: Operation) -> None:
    sign = ("s" if _type(op).signed else "u") * (op.opcode in ("div", "rem"))
    values.write(op.operands[0], values.binary(sign + op.opcode, *_sources(values, op, 2)))


@_lifts(rf"(not|neg)\.(pred|{_INTEGER})")
def _negate(values: Values, op: Operation) -> None:
    (value,) = _sources(values, op, 1)
    if op.opcode == "not":
        values.write(op.operands[0], values.binary("xor", value, -1))
    else:
        values.write(op.operands[0], values.binary("sub", constant(0, value.bits), value))


@_lifts(rf"(mul|mad)\.(lo|wide)\.{_INTEGER}", r"mul\.hi\.[su]32")
def _multiply(values: Values, op: Operation) -> None:
    type, part = _type(op), op.modifiers[0]
    bits = type.bits if part == "lo" else 2 * type.bits
    left, right = (values.resize(each, bits, type.signed) for each in _sources(values, op, 2))
    result = values.binary("mul", left, right)
    if part == "hi":
        result = values.resize(values.binary("lshr", result, type.bits), type.bits)
    if op.opcode == "mad":
        result = values.binary("add", result, values.read(op.operands[3], bits))
    values.write(op.operands[0], result)


@_lifts(rf"(min|max|abs|popc|clz|brev)\.{_INTEGER}")
def _integer_intrinsic(values: Values, op: Operation) -> None:
    names = {"abs": "abs", "popc": "ctpop", "clz": "ctlz", "brev": "bitreverse"}
    given = _sources(values, op, 1 if op.opcode in names else 2)
    name = names.get(op.opcode) or ("s" if _type(op).signed else "u") + op.opcode
    given += [constant(0, 1)] if op.opcode in ("abs", "clz") else []  # no input gives poison
    type, arguments = bits_of(given[0]), ((each, bits_of(each)) for each in given)
    values.write(op.operands[0], values.intrinsic(f"{name}.{type}", type, *arguments, is_pure=True))


@_lifts(rf"sh[lr]\.{_INTEGER}")
def _shift(values: Values, op: Operation) -> None:
    """Lifts a shift, which goes on past the width where LLVM's would give poison."""
    (value,), amount = _sources(values, op, 1), values.read(op.operands[2], 32)
    opcode = "shl" if op.opcode == "shl" else "ashr" if _type(op).signed else "lshr"
    masked = amount.arguments[1] if amount.opcode == "and" else amount
    if masked.number is not None and masked.number < value.bits:
        result = values.binary(opcode, value, values.resize(amount, value.bits))
    else:
        arguments = (value, bits_of(value)), (amount, "i32")
        (result,) = values.assembly(f"{op.mnemonic} $0, $1, $2;", [bits_of(value)], arguments)
        result.opcode = opcode
    values.write(op.operands[0], result)


@_lifts(r"bfe\.[su](32|64)")
def _extract_field(values: Values, op: Operation) -> None:
    (value,) = _sources(values, op, 1)
    start, width = (values.read(each, 32) for each in op.operands[2:])
    if start.number is None or not width.number or start.number + width.number > value.bits:
        arguments = (value, bits_of(value)), (start, "i32"), (width, "i32")
        (result,) = values.assembly(f"{op.mnemonic} $0, $1, $2, $3;", [bits_of(value)], arguments)
    elif _type(op).signed:
        raised = values.binary("shl", value, value.bits - start.number - width.number)
        result = values.binary("ashr", raised, value.bits - width.number)
    else:
        lowered = values.binary("lshr", value, start.number)
        result = values.binary("and", lowered, (1 << width.number) - 1)
    values.write(op.operands[0], result)


@_lifts(r"cvt\.[su](8|16|32|64)\.[su](8|16|32|64)")
def _convert(values: Values, op: Operation) -> None:
    to, (value,) = TYPES[op.modifiers[0]], _sources(values, op, 1)
    values.write(op.operands[0], values.resize(value, to.bits, _type(op).signed), to.signed)


@_lifts(rf"selp\.(f32|f64|{_INTEGER})")
def _select(values: Values, op: Operation) -> None:
    condition = values.read(op.operands[3], 1)
    first, second = _sources(values, op, 2)
    type = REAL_TYPES.get(op.modifiers[-1]) or bits_of(first)
    values.write(op.operands[0], values.select(condition, first, second, type))


@_lifts(rf"setp\.\w+(\.(and|or|xor))?\.(f32|f64|{_INTEGER})")
def _compare(values: Values, op: Operation) -> None:
    type, test, (left, right) = _type(op), op.modifiers[0], _sources(values, op, 2)
    if real := REAL_TYPES.get(type.element):
        test = _REAL_TESTS.get(test) or ("u" if test[2:] else "o") + test[:2]
        outcome = values.add(
            "fcmp", "i1", f"fcmp {test} {{0}}, {{1.name}}", (left, real), (right, real)
        )
    else:
        test = _UNSIGNED_TESTS.get(test) or ("s" if type.signed else "u") + test
        outcome = values.compare(test, left, right)
    other = values.read(op.operands[3], 1) if len(op.modifiers) > 2 else None
    destination = op.operands[0]
    for index, item in enumerate(
        destination.items if isinstance(destination, Group) else [destination]
    ):
        result = values.binary("xor", outcome, 1) if index else outcome
        values.write(item, values.binary(op.modifiers[1], result, other) if other else result)


@_lifts(r"(add|sub|mul|div|fma)\.rn\.f(32|64)")
def _rounded_arithmetic(values: Values, op: Operation) -> None:
    type = REAL_TYPES[op.modifiers[-1]]
    arguments = [(each, type) for each in _sources(values, op, 2 + (op.opcode == "fma"))]
    if op.opcode == "fma":
        result = values.intrinsic(f"fma.{op.modifiers[-1]}", type, *arguments, is_pure=True)
    else:
        result = values.add(f"f{op.opcode}", type, f"f{op.opcode} {{0}}, {{1.name}}", *arguments)
    values.write(op.operands[0], result)


@_lifts(r"cvta(\.to)?\.(global|local|const|param|param::entry|shared|shared::cta)\.u(32|64)")
def _convert_address(values: Values, op: Operation) -> None:
    """Lifts `cvta`. Only an address in shared memory is ever anything but generic."""
    (address,), leaves_generic = _sources(values, op, 1), op.modifiers[0] == "to"
    if op.modifiers[-2].startswith("shared"):
        before, after = (GENERIC, SHARED) if leaves_generic else (SHARED, GENERIC)
        result = values.add("cast", after, "addrspacecast {0} to {type}", (address, before))
    elif leaves_generic and op.modifiers[1] != "global":
        result = values.in_window(address)
    else:
        result = values.cast(address, GENERIC)
    values.write(op.operands[0], result)


@_lifts(r"isspacep\.(global|shared|local|const)")
def _is_in_space(values: Values, op: Operation) -> None:
    pointer = values.read(op.operands[1], 64), GENERIC
    values.write(
        op.operands[0], values.intrinsic(f"nvvm.{op.mnemonic}", "i1", pointer, is_pure=True)
    )


@_lifts(r"mapa\.u64")
def _map_to_rank(values: Values, op: Operation) -> None:
    arguments = (values.read(op.operands[1], 64), GENERIC), (values.read(op.operands[2], 32), "i32")
    values.write(op.operands[0], values.intrinsic("nvvm.mapa", GENERIC, *arguments, is_pure=True))


@_lifts(r"alloca(\.local)?\.u64")
def _allocate(values: Values, op: Operation) -> None:
    alignment = values.read(op.operands[2], 32).number if op.operands[2:] else 8
    size = values.read(op.operands[1], 64), "i64"
    slot = values.effect("alloca", GENERIC, f"alloca i8, {{0}}, align {alignment or 8}", size)
    values.write(op.operands[0], slot)


@_lifts(r"stack(save|restore)\.u64")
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


def _data(op: Operation, index: int) -> tuple[PtxType, str, list[Name]]:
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


@_lifts(rf"ld(\.volatile)?{_SPACE}{_DATA}", rf"ld\.global\.nc{_DATA}", f"ld{_ANY_GENERIC_SPACE}")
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


@_lifts(rf"st(\.volatile)?{_SPACE}{_DATA}", f"st{_ANY_GENERIC_SPACE}")
def _store(values: Values, op: Operation) -> None:
    type, element, items = _data(op, 1)
    stored = [values.read(each, type.bits, type.is_real) for each in items]
    if parameter := _scalar_parameter(values, op, 0):
        for index, value in enumerate(stored):
            _insert(values, parameter[0], value, parameter[1] + index * type.bits)
        return
    value = _vector(values, stored, element) if len(items) > 1 else stored[0]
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


@_lifts(rf"atom{_RELAXED}\.(add|min|max|and|or|xor|exch|cas){_RELAXED}\.[bsu](32|64)")
def _atomic(values: Values, op: Operation) -> None:
    type, name, address = (
        f"i{_type(op).bits}",
        instructions.atomic_update(op),
        _address(values, op, 1),
    )
    given = [(values.read(each, _type(op).bits), type) for each in op.operands[2:]]
    scope = ' syncscope("device")'
    tail = f"monotonic, align {_type(op).bits // 8}"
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


@_lifts(r"membar\.(cta|gl|sys)", r"bar\.warp\.sync")
def _named_alike(values: Values, op: Operation) -> None:
    values.intrinsic(
        f"nvvm.{op.mnemonic}", VOID, *((values.read(e, 32), "i32") for e in op.operands)
    )


@_lifts(r"bar(\.cta)?\.(sync|arrive)", r"barrier(\.cta)?\.(sync|arrive)(\.aligned)?")
def _barrier(values: Values, op: Operation) -> None:
    role = "sync" if "sync" in op.modifiers else "arrive"
    aligned = ".aligned" * (op.opcode == "bar" or "aligned" in op.modifiers)
    name = f"nvvm.barrier.cta.{role}{aligned}.{('all', 'count')[len(op.operands) - 1]}"
    values.intrinsic(name, VOID, *((values.read(each, 32), "i32") for each in op.operands))


@_lifts(r"activemask\.b32")
def _active_mask(values: Values, op: Operation) -> None:
    values.write(op.operands[0], values.intrinsic("nvvm.activemask", "i32"))


@_lifts(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(values: Values, op: Operation) -> None:
    destination, (value, lane, limits, mask) = op.operands[0], _sources(values, op, 4)
    arguments = [(each, "i32") for each in (mask, value, lane, limits)]
    name = f"nvvm.shfl.sync.{op.modifiers[1]}.i32"
    result, *in_range = instructions.leaves([destination])
    if values.used.isdisjoint(names_in(in_range)):
        values.write(result, values.intrinsic(name, "i32", *arguments))
        return
    both = values.intrinsic(f"{name}p", "{ i32, i1 }", *arguments)
    for index, (item, type) in enumerate(zip((result, *in_range), ("i32", "i1"), strict=True)):
        values.write(item, values.member(both, index, type))


@_lifts(
    r"vote(\.sync\.(all|any|uni)|\.(all|any|uni)\.sync)\.pred",
    r"vote\.(sync\.ballot|ballot\.sync)\.b32",
)
def _vote(values: Values, op: Operation) -> None:
    (mode,), (destination, vote, mask) = set(op.modifiers[:2]) - {"sync"}, op.operands
    arguments = (values.read(mask, 32), "i32"), (values.read(vote, 1), "i1")
    values.write(
        destination, values.intrinsic(f"nvvm.vote.{mode}.sync", f"i{_type(op).bits}", *arguments)
    )
