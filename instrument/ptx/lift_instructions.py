"""Lifts each PTX instruction that IR or an NVVM intrinsic can say exactly.

Analyses can then follow it, as they follow clang's code. All other instructions stay assembly:
among them the floating-point ones that ptxas may fuse, since LLVM would fuse other pairs.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from instrument.ptx import instructions
from instrument.ptx.body import names_in
from instrument.ptx.instructions import TYPES, PtxType
from instrument.ptx.lift_values import Values, bits_of
from instrument.ptx.nodes import REAL_TYPES, VOID, Node, constant
from instrument.ptx.syntax import Group, Operation

Lifter = Callable[[Values, Operation], None]

_LIFTERS: list[tuple[re.Pattern[str], Lifter]] = []
_INTEGER = r"[bsu](8|16|32|64)"
_UNSIGNED_TESTS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge", "eq": "eq", "ne": "ne"}
_REAL_TESTS = {"ne": "one", "num": "ord", "nan": "uno"}


def lifts(*patterns: str) -> Callable[[Lifter], Lifter]:
    """Registers what lifts the mnemonics that match. `lift_memory` adds to those here."""

    def register(lifter: Lifter) -> Lifter:
        _LIFTERS.append((re.compile("|".join(patterns)), lifter))
        return lifter

    return register


@functools.lru_cache(maxsize=4096)
def find(mnemonic: str) -> Lifter | None:
    """Returns what lifts an instruction, unless it must stay assembly."""
    return next((lifter for pattern, lifter in _LIFTERS if pattern.fullmatch(mnemonic)), None)


def last_type(op: Operation) -> PtxType:
    return TYPES[op.modifiers[-1]]


def sources(values: Values, op: Operation, count: int) -> list[Node]:
    type = last_type(op)
    if len(op.operands) <= count:
        raise ValueError
    return [values.read(each, type.bits, type.is_real) for each in op.operands[1 : count + 1]]


@lifts(rf"mov\.(pred|b128|f32|f64|{_INTEGER})")
def _move(values: Values, op: Operation) -> None:
    (destination, source), bits = op.operands, last_type(op).bits
    if not any(isinstance(each, Group) for each in op.operands):
        values.write(destination, sources(values, op, 1)[0])
        return
    # A vector is what LLVM turns back into this instruction.
    group = destination if isinstance(destination, Group) else source
    assert isinstance(group, Group)
    width = bits // len(group.items)
    element, vector = f"i{width}", f"<{len(group.items)} x i{width}>"
    if group is source:
        packed = vector_of(values, [values.read(each, width) for each in group.items], element)
        values.write(destination, values.add("pack", f"i{bits}", _BITCAST, (packed, vector)))
        return
    whole = values.add("unpack", vector, _BITCAST, (values.read(source, bits), f"i{bits}"))
    for index, item in enumerate(group.items):
        values.write(item, values.member(whole, index, element))


_BITCAST = "bitcast {0} to {type}"


def vector_of(values: Values, items: list[Node], element: str) -> Node:
    type = f"<{len(items)} x {element}>"
    vector = Node("undef", type)
    for index, item in enumerate(items):
        form = f"insertelement {{0}}, {{1}}, i32 {index}"
        vector = values.add("vector", type, form, (vector, type), (item, element))
    return vector


@lifts(rf"(add|sub|and|or|xor|div|rem)\.(pred|{_INTEGER})")
def _binary(values: Values, op: Operation) -> None:
    sign = ("s" if last_type(op).signed else "u") * (op.opcode in ("div", "rem"))
    values.write(op.operands[0], values.binary(sign + op.opcode, *sources(values, op, 2)))


@lifts(rf"(not|neg)\.(pred|{_INTEGER})")
def _negate(values: Values, op: Operation) -> None:
    (value,) = sources(values, op, 1)
    if op.opcode == "not":
        values.write(op.operands[0], values.binary("xor", value, -1))
    else:
        values.write(op.operands[0], values.binary("sub", constant(0, value.bits), value))


@lifts(rf"(mul|mad)\.(lo|wide)\.{_INTEGER}", r"mul\.hi\.[su](16|32)")
def _multiply(values: Values, op: Operation) -> None:
    type, part = last_type(op), op.modifiers[0]
    bits = type.bits if part == "lo" else 2 * type.bits
    left, right = (values.resize(each, bits, type.signed) for each in sources(values, op, 2))
    result = values.binary("mul", left, right)
    if part == "hi":
        result = values.resize(values.binary("lshr", result, type.bits), type.bits)
    if op.opcode == "mad":
        result = values.binary("add", result, values.read(op.operands[3], bits))
    values.write(op.operands[0], result)


@lifts(rf"(min|max|abs|popc|clz|brev)\.{_INTEGER}")
def _integer_intrinsic(values: Values, op: Operation) -> None:
    names = {"abs": "abs", "popc": "ctpop", "clz": "ctlz", "brev": "bitreverse"}
    given = sources(values, op, 1 if op.opcode in names else 2)
    name = names.get(op.opcode) or ("s" if last_type(op).signed else "u") + op.opcode
    given += [constant(0, 1)] if op.opcode in ("abs", "clz") else []  # no input gives poison
    type, arguments = bits_of(given[0]), ((each, bits_of(each)) for each in given)
    values.write(op.operands[0], values.intrinsic(f"{name}.{type}", type, *arguments, is_pure=True))


@lifts(rf"sh[lr]\.{_INTEGER}")
def _shift(values: Values, op: Operation) -> None:
    """Lifts a shift, which goes on past the width where LLVM's would give poison."""
    (value,), amount = sources(values, op, 1), values.read(op.operands[2], 32)
    opcode = "shl" if op.opcode == "shl" else "ashr" if last_type(op).signed else "lshr"
    masked = amount.arguments[1] if amount.opcode == "and" else amount
    if masked.number is not None and masked.number < value.bits:
        result = values.binary(opcode, value, values.resize(amount, value.bits))
    else:
        arguments = (value, bits_of(value)), (amount, "i32")
        (result,) = values.assembly(f"{op.mnemonic} $0, $1, $2;", [bits_of(value)], arguments)
        result.opcode = opcode
    values.write(op.operands[0], result)


@lifts(r"bfe\.[su](32|64)")
def _extract_field(values: Values, op: Operation) -> None:
    (value,) = sources(values, op, 1)
    start, width = (values.read(each, 32) for each in op.operands[2:])
    if start.number is None or not width.number or start.number + width.number > value.bits:
        arguments = (value, bits_of(value)), (start, "i32"), (width, "i32")
        (result,) = values.assembly(f"{op.mnemonic} $0, $1, $2, $3;", [bits_of(value)], arguments)
    elif last_type(op).signed:
        raised = values.binary("shl", value, value.bits - start.number - width.number)
        result = values.binary("ashr", raised, value.bits - width.number)
    else:
        lowered = values.binary("lshr", value, start.number)
        result = values.binary("and", lowered, (1 << width.number) - 1)
    values.write(op.operands[0], result)


@lifts(r"cvt\.[su](8|16|32|64)\.[su](8|16|32|64)")
def _convert(values: Values, op: Operation) -> None:
    to, (value,) = TYPES[op.modifiers[0]], sources(values, op, 1)
    values.write(op.operands[0], values.resize(value, to.bits, last_type(op).signed), to.signed)


@lifts(rf"selp\.(f32|f64|{_INTEGER})")
def _select(values: Values, op: Operation) -> None:
    condition = values.read(op.operands[3], 1)
    first, second = sources(values, op, 2)
    type = REAL_TYPES.get(op.modifiers[-1]) or bits_of(first)
    values.write(op.operands[0], values.select(condition, first, second, type))


@lifts(
    rf"setp\.(eq|ne|[lg][te]|lo|ls|hi|hs)(\.(and|or|xor))?\.{_INTEGER}",
    r"setp\.((eq|ne|[lg][te])u?|num|nan)(\.(and|or|xor))?\.f(32|64)",
)
def _compare(values: Values, op: Operation) -> None:
    type, test, (left, right) = last_type(op), op.modifiers[0], sources(values, op, 2)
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


@lifts(r"(add|sub|mul|div|fma)\.rn\.f(32|64)")
def _rounded_arithmetic(values: Values, op: Operation) -> None:
    type = REAL_TYPES[op.modifiers[-1]]
    arguments = [(each, type) for each in sources(values, op, 2 + (op.opcode == "fma"))]
    if op.opcode == "fma":
        result = values.intrinsic(f"fma.{op.modifiers[-1]}", type, *arguments, is_pure=True)
    else:
        result = values.add(f"f{op.opcode}", type, f"f{op.opcode} {{0}}, {{1.name}}", *arguments)
    values.write(op.operands[0], result)


@lifts(r"membar\.(cta|gl|sys)", r"bar\.warp\.sync")
def _named_alike(values: Values, op: Operation) -> None:
    values.intrinsic(
        f"nvvm.{op.mnemonic}", VOID, *((values.read(e, 32), "i32") for e in op.operands)
    )


@lifts(r"bar(\.cta)?\.(sync|arrive)", r"barrier(\.cta)?\.(sync|arrive)(\.aligned)?")
def _barrier(values: Values, op: Operation) -> None:
    role = "sync" if "sync" in op.modifiers else "arrive"
    aligned = ".aligned" * (op.opcode == "bar" or "aligned" in op.modifiers)
    name = f"nvvm.barrier.cta.{role}{aligned}.{('all', 'count')[len(op.operands) - 1]}"
    values.intrinsic(name, VOID, *((values.read(each, 32), "i32") for each in op.operands))


@lifts(r"activemask\.b32")
def _active_mask(values: Values, op: Operation) -> None:
    values.write(op.operands[0], values.intrinsic("nvvm.activemask", "i32"))


@lifts(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(values: Values, op: Operation) -> None:
    destination, (value, lane, limits, mask) = op.operands[0], sources(values, op, 4)
    arguments = [(each, "i32") for each in (mask, value, lane, limits)]
    name = f"nvvm.shfl.sync.{op.modifiers[1]}.i32"
    result, *in_range = instructions.leaves([destination])
    if values.used.isdisjoint(names_in(in_range)):
        values.write(result, values.intrinsic(name, "i32", *arguments))
        return
    both = values.intrinsic(f"{name}p", "{ i32, i1 }", *arguments)
    for index, (item, type) in enumerate(zip((result, *in_range), ("i32", "i1"), strict=True)):
        values.write(item, values.member(both, index, type))


@lifts(
    r"vote(\.sync\.(all|any|uni)|\.(all|any|uni)\.sync)\.pred",
    r"vote\.(sync\.ballot|ballot\.sync)\.b32",
)
def _vote(values: Values, op: Operation) -> None:
    (mode,), (destination, vote, mask) = set(op.modifiers[:2]) - {"sync"}, op.operands
    arguments = (values.read(mask, 32), "i32"), (values.read(vote, 1), "i1")
    values.write(
        destination,
        values.intrinsic(f"nvvm.vote.{mode}.sync", f"i{last_type(op).bits}", *arguments),
    )
