"""PTX's integer, logic and bit instructions, as IR that means the same on any target."""

from __future__ import annotations

from instrument.ptx.emitter import Word, join
from instrument.ptx.instructions import PRED, TYPES, U32
from instrument.ptx.translation import Computation, Semantics

INTEGER = Semantics[Computation]()

# For each value of the selector's two low bits, the four bytes that a `prmt` mode picks.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_ONES = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}
_SIMD_OPERATIONS = ("vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax", "vset")


def clamp(word: Word, bits: int, signed: bool) -> Word:
    """Limits a wider signed number to the range of a type."""
    highest = (1 << bits - signed) - 1
    return word.intrinsic("smax", -highest - 1 if signed else 0).intrinsic("smin", highest)


def divide(opcode: str, left: Word, right: Word) -> Word:
    """Divides as a GPU does, which never traps."""
    by_zero = right.compare("eq", 0)
    would_trap = by_zero
    if opcode[0] == "s":
        would_trap |= right.compare("eq", -1) & left.compare("eq", 1 << left.bits - 1)
    return left.apply(opcode, right.unless(would_trap, 1)).unless(by_zero, -1)


def shift(opcode: str, word: Word, amount: Word) -> Word:
    """Shifts as a GPU does, which goes on past the word's width."""
    if opcode == "ashr":
        return word.apply(opcode, amount.intrinsic("umin", word.bits - 1).resize(word.bits))
    too_far = amount.compare("uge", word.bits)
    return word.apply(opcode, amount.resize(word.bits)).unless(too_far, 0)


def _low_mask(like: Word, width: Word) -> Word:
    return ~shift("shl", like.like(-1), width)


def _add_with_carry(op: Computation, left: Word, right: Word) -> Word:
    subtracts = op.opcode.startswith("sub")
    bits = left.bits
    if op.has("sat"):
        return left.intrinsic("ssub.sat" if subtracts else "sadd.sat", right)
    opcode = "sub" if subtracts else "add"
    if not op.opcode.endswith("c") and not op.has("cc"):
        return left.apply(opcode, right)
    total = left.resize(2 * bits).apply(opcode, right.resize(2 * bits))
    # After a subtraction the flag means no borrow. The manual has it otherwise, but nvcc's division
    # of 128 bits follows `subc.cc` with `addc`, and counts on this.
    if op.opcode.endswith("c"):
        total = total.apply(opcode, (~op.carry if subtracts else op.carry).resize(2 * bits))
    if op.has("cc"):
        op.carry = (total >> bits).resize(1) ^ int(subtracts)
    return total.resize(bits)


@INTEGER.define("add", "sub", "addc", "subc")
def _add(op: Computation) -> None:
    pairs = zip(*(word.pieces(op.type.count) for word in op.sources(2)), strict=True)
    op.write(join([_add_with_carry(op, left, right) for left, right in pairs]))


@INTEGER.define("mul", "mad", "madc", "mul24", "mad24")
def _multiply(op: Computation) -> None:
    bits, signed = op.type.bits, op.type.signed
    used = 24 if op.opcode.endswith("24") else bits
    left, right = (op.read(i).resize(used).resize(2 * bits, signed) for i in (1, 2))
    product = left * right
    part = op.one_of("lo", "hi", "wide")
    if part != "wide":
        product = (product >> 2 * used - bits if part == "hi" else product).resize(bits)
    if op.opcode.startswith("mad"):
        product = _add_with_carry(op, product, op.read(3, TYPES[f"b{product.bits}"]))
    op.write(product)


@INTEGER.define("div", "rem")
def _divide(op: Computation) -> None:
    op.write(divide(("s" if op.type.signed else "u") + op.opcode, *op.sources(2)))


def _extreme(which: str, signed: bool, left: Word, right: Word) -> Word:
    return left.intrinsic(("s" if signed else "u") + which, right)


@INTEGER.define("min", "max")
def _minimum_or_maximum(op: Computation) -> None:
    pairs = zip(*(word.pieces(op.type.count) for word in op.sources(2)), strict=True)
    chosen = [_extreme(op.opcode, op.type.signed, left, right) for left, right in pairs]
    op.write(join([word.intrinsic("smax", 0) for word in chosen] if op.has("relu") else chosen))


def _distance(signed: bool, left: Word, right: Word) -> Word:
    return _extreme("max", signed, left, right) - _extreme("min", signed, left, right)


@INTEGER.define("sad")
def _sum_of_distances(op: Computation) -> None:
    left, right, addend = op.sources(3)
    op.write(_distance(op.type.signed, left, right) + addend)


@INTEGER.define("abs", "neg")
def _sign(op: Computation) -> None:
    (word,) = op.sources(1)
    op.write(-word if op.opcode == "neg" else word.intrinsic("smax", -word))


@INTEGER.define("dp4a", "dp2a")
def _dot_product(op: Computation) -> None:
    left, right, total = op.sources(3)
    factors = right.pieces(4)
    if op.opcode == "dp2a":
        factors = factors[:2] if op.one_of("lo", "hi") == "lo" else factors[2:]
    for a, b in zip(left.pieces(len(factors)), factors, strict=True):
        total += a.resize(32, op.types[0].signed) * b.resize(32, op.type.signed)
    op.write(total)


@INTEGER.define(*(name + lanes for name in _SIMD_OPERATIONS for lanes in "24"))
def _simd(op: Computation) -> None:
    name, count = op.opcode[:-1], int(op.opcode[-1])
    left, right, total = op.sources(3)
    results = []
    for a, b in zip(left.pieces(count), right.pieces(count), strict=True):
        a, b = a.resize(32, op.types[-2].signed), b.resize(32, op.type.signed)
        if name == "vset":
            test = op.one_of("eq", "ne", "lt", "le", "gt", "ge")
            result = a.compare(test if test in ("eq", "ne") else "s" + test, b).resize(32)
        elif name == "vavrg":
            result = (a + b + (a + b).compare("sge", 0).resize(32)).apply("ashr", 1)
        elif name == "vabsdiff":
            result = _distance(True, a, b)
        elif name in ("vmin", "vmax"):
            result = _extreme(name[1:], True, a, b)
        else:
            result = a.apply(name[1:], b)
        results.append(clamp(result, 32 // count, op.types[0].signed) if op.has("sat") else result)
    packed = join([result.resize(32 // count) for result in results])
    op.write(sum(results, total) if op.has("add") else packed)


@INTEGER.define("mov")
def _move(op: Computation) -> None:
    if op.has("v2", "v4"):
        raise op.unsupported
    op.write(op.read(1))


def convert(op: Computation) -> None:
    """Converts between two integer types."""
    to, word = op.types[0], op.read(1)
    if op.has("sat"):
        word = clamp(word.resize(128, op.type.signed), to.bits, to.signed)
    op.write(word.resize(to.bits, op.type.signed), to.signed)


INTEGER.define("cvt")(convert)


@INTEGER.define("and", "or", "xor")
def _logic(op: Computation) -> None:
    left, right = op.sources(2)
    op.write(left.apply(op.opcode, right))


@INTEGER.define("not", "cnot")
def _not(op: Computation) -> None:
    (word,) = op.sources(1)
    op.write(~word if op.opcode == "not" else word.compare("eq", 0))


@INTEGER.define("lop3")
def _lookup_logic(op: Computation) -> None:
    *inputs, table = op.sources(4)
    result = table.like(0)
    for row in range(8):
        term = -(table >> row & 1)
        for word, weight in zip(inputs, (4, 2, 1), strict=True):
            term &= word if row & weight else ~word
        result |= term
    op.write(result)


@INTEGER.define("shl", "shr")
def _shift(op: Computation) -> None:
    opcode = "shl" if op.opcode == "shl" else "ashr" if op.type.signed else "lshr"
    op.write(shift(opcode, op.read(1), op.read(2, U32)))


def _limited(op: Computation, amount: Word) -> Word:
    wraps = op.one_of("clamp", "wrap") == "wrap"
    return amount & 31 if wraps else amount.intrinsic("umin", 32)


@INTEGER.define("shf")
def _funnel_shift(op: Computation) -> None:
    low, high, amount = op.sources(3)
    both, amount = join([low, high]), _limited(op, amount).resize(64)
    op.write((both << amount >> 32 if op.one_of("l", "r") == "l" else both >> amount).resize(32))


@INTEGER.define("popc")
def _count_ones(op: Computation) -> None:
    op.write(op.read(1).intrinsic("ctpop").resize(32))


def _leading_zeros(word: Word) -> Word:
    return word.intrinsic("ctlz", word.code.integer(0, 1)).resize(32)


@INTEGER.define("clz")
def _count_leading_zeros(op: Computation) -> None:
    op.write(_leading_zeros(op.read(1)))


@INTEGER.define("bfind")
def _find_highest_bit(op: Computation) -> None:
    (word,) = op.sources(1)
    if op.type.signed:
        word ^= word.apply("ashr", word.bits - 1)
    zeros = _leading_zeros(word)
    found = zeros if op.has("shiftamt") else zeros.like(word.bits - 1) - zeros
    op.write(found.unless(word.compare("eq", 0), -1))


@INTEGER.define("brev")
def _reverse(op: Computation) -> None:
    op.write(op.read(1).intrinsic("bitreverse"))


def _extend_field(field: Word, width: Word, signed: bool) -> Word:
    mask = _low_mask(field, width)
    if not signed:
        return field & mask
    is_negative = (field & (mask ^ mask >> 1)).compare("ne", 0)
    return is_negative.choose(field | ~mask, field & mask)


@INTEGER.define("bfe")
def _extract_field(op: Computation) -> None:
    start, width = (op.read(index, U32) & 0xFF for index in (2, 3))
    field = shift("ashr" if op.type.signed else "lshr", op.read(1), start)
    op.write(_extend_field(field, width, op.type.signed))


@INTEGER.define("szext")
def _extend(op: Computation) -> None:
    word, width = op.sources(2)
    op.write(_extend_field(word, _limited(op, width), op.type.signed))


@INTEGER.define("bfi")
def _insert_field(op: Computation) -> None:
    field, base = op.read(1), op.read(2)
    start, width = (op.read(index, U32) & 0xFF for index in (3, 4))
    mask = shift("shl", _low_mask(base, width), start)
    op.write(base & ~mask | shift("shl", field, start) & mask)


@INTEGER.define("bmsk")
def _bit_mask(op: Computation) -> None:
    start, width = (_limited(op, word) for word in op.sources(2))
    op.write(shift("shl", _low_mask(start, width), start))


@INTEGER.define("prmt")
def _permute(op: Computation) -> None:
    low, high, selectors = op.sources(3)
    if mode := op.has(*_PERMUTATIONS):
        table = join([op.code.integer(row, 16) for row in _PERMUTATIONS[mode]])
        selectors = table >> ((selectors & 3) * 16).resize(64)
    source, picked = join([low, high]), []
    for selector in selectors.resize(16).pieces(4):
        byte = (source >> (selector & 7).resize(64) * 8).resize(8)
        picked.append(byte.unless(selector.compare("slt", 0), byte.apply("ashr", 7)))
    op.write(join(picked))


@INTEGER.define("selp")
def _select(op: Computation) -> None:
    op.write(op.read(3, PRED).choose(op.read(1), op.read(2)))


def write_comparison(op: Computation, outcomes: list[Word]) -> None:
    """Finishes `set` or `setp`, given the outcome for each element."""
    if op.opcode == "setp" and len(outcomes) == 1:
        outcomes = [outcomes[0], ~outcomes[0]]
    if combination := op.has("and", "or", "xor"):
        outcomes = [outcome.apply(combination, op.read(3, PRED)) for outcome in outcomes]
    if op.opcode == "setp":
        op.write(outcomes[0], predicate=outcomes[1])
        return
    result = op.types[0]
    truth = op.code.integer(_ONES.get(result.element, -1), result.bits // len(outcomes))
    op.write(join([outcome.choose(truth, 0) for outcome in outcomes]))


@INTEGER.define("set", "setp")
def _compare(op: Computation) -> None:
    unsigned = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge", "eq": "eq", "ne": "ne"}
    test = op.one_of(*unsigned, "lt", "le", "gt", "ge")
    predicate = unsigned.get(test) or ("s" if op.type.signed else "u") + test
    write_comparison(op, [op.read(1).compare(predicate, op.read(2))])
