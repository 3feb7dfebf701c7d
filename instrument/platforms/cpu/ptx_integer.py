"""PTX's integer, logic and bit instructions."""

from __future__ import annotations

from instrument import ir
from instrument.platforms.cpu.assembly import Step, instruction
from instrument.platforms.cpu.emitter import Word, join
from instrument.ptx.instructions import PRED, TYPES, U32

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
    """Limit a wider signed number to the range of a type."""
    highest = (1 << bits - signed) - 1
    return word.intrinsic("smax", -highest - 1 if signed else 0).intrinsic("smin", highest)


def divide(opcode: str, left: Word, right: Word) -> Word:
    """Division that, as on a GPU, never traps."""
    by_zero = right.compare("eq", 0)
    would_trap = by_zero
    if opcode[0] == "s":
        would_trap |= right.compare("eq", -1) & left.compare("eq", 1 << left.bits - 1)
    return left.apply(opcode, right.unless(would_trap, 1)).unless(by_zero, -1)


def shift(opcode: str, word: Word, amount: Word) -> Word:
    """A shift that, as on a GPU, goes on past the word's width."""
    if opcode == "ashr":
        return word.apply(opcode, amount.intrinsic("umin", word.bits - 1).resize(word.bits))
    too_far = amount.compare("uge", word.bits)
    return word.apply(opcode, amount.resize(word.bits)).unless(too_far, 0)


def _low_mask(like: Word, width: Word) -> Word:
    return ~shift("shl", like.like(-1), width)


def _add_with_carry(step: Step, left: Word, right: Word) -> Word:
    subtracts = step.opcode.startswith("sub")
    bits = left.bits
    if step.has("sat"):
        return left.intrinsic("ssub.sat" if subtracts else "sadd.sat", right)
    opcode = "sub" if subtracts else "add"
    total = left.resize(2 * bits).apply(opcode, right.resize(2 * bits))
    if step.opcode.endswith("c"):
        total = total.apply(opcode, step.carry.resize(2 * bits))
    if step.has("cc"):
        step.carry = (total >> bits).resize(1)
    return total.resize(bits)


@instruction("add", "sub", "addc", "subc")
def _add(step: Step) -> None:
    pairs = zip(*(word.pieces(step.type.count) for word in step.sources(2)), strict=True)
    step.write(join([_add_with_carry(step, left, right) for left, right in pairs]))


@instruction("mul", "mad", "madc", "mul24", "mad24")
def _multiply(step: Step) -> None:
    bits, signed = step.type.bits, step.type.signed
    used = 24 if step.opcode.endswith("24") else bits
    left, right = (step.read(i).resize(used).resize(2 * bits, signed) for i in (1, 2))
    product = left * right
    part = step.one_of("lo", "hi", "wide")
    if part != "wide":
        product = (product >> 2 * used - bits if part == "hi" else product).resize(bits)
    if step.opcode.startswith("mad"):
        product = _add_with_carry(step, product, step.read(3, TYPES[f"b{product.bits}"]))
    step.write(product)


@instruction("div", "rem")
def _divide(step: Step) -> None:
    step.write(divide(("s" if step.type.signed else "u") + step.opcode, *step.sources(2)))


def _extreme(which: str, signed: bool, left: Word, right: Word) -> Word:
    return left.intrinsic(("s" if signed else "u") + which, right)


@instruction("min", "max")
def _minimum_or_maximum(step: Step) -> None:
    pairs = zip(*(word.pieces(step.type.count) for word in step.sources(2)), strict=True)
    chosen = [_extreme(step.opcode, step.type.signed, left, right) for left, right in pairs]
    step.write(join([word.intrinsic("smax", 0) for word in chosen] if step.has("relu") else chosen))


def _distance(signed: bool, left: Word, right: Word) -> Word:
    return _extreme("max", signed, left, right) - _extreme("min", signed, left, right)


@instruction("sad")
def _sum_of_distances(step: Step) -> None:
    left, right, addend = step.sources(3)
    step.write(_distance(step.type.signed, left, right) + addend)


@instruction("abs", "neg")
def _sign(step: Step) -> None:
    (word,) = step.sources(1)
    step.write(-word if step.opcode == "neg" else word.intrinsic("smax", -word))


@instruction("dp4a", "dp2a")
def _dot_product(step: Step) -> None:
    left, right, total = step.sources(3)
    factors = right.pieces(4)
    if step.opcode == "dp2a":
        factors = factors[:2] if step.one_of("lo", "hi") == "lo" else factors[2:]
    for a, b in zip(left.pieces(len(factors)), factors, strict=True):
        total += a.resize(32, step.types[0].signed) * b.resize(32, step.type.signed)
    step.write(total)


@instruction(*(name + lanes for name in _SIMD_OPERATIONS for lanes in "24"))
def _simd(step: Step) -> None:
    name, count = step.opcode[:-1], int(step.opcode[-1])
    left, right, total = step.sources(3)
    results = []
    for a, b in zip(left.pieces(count), right.pieces(count), strict=True):
        a, b = a.resize(32, step.types[-2].signed), b.resize(32, step.type.signed)
        if name == "vset":
            test = step.one_of("eq", "ne", "lt", "le", "gt", "ge")
            result = a.compare(test if test in ("eq", "ne") else "s" + test, b).resize(32)
        elif name == "vavrg":
            result = (a + b + (a + b).compare("sge", 0).resize(32)).apply("ashr", 1)
        elif name == "vabsdiff":
            result = _distance(True, a, b)
        elif name in ("vmin", "vmax"):
            result = _extreme(name[1:], True, a, b)
        else:
            result = a.apply(name[1:], b)
        results.append(
            clamp(result, 32 // count, step.types[0].signed) if step.has("sat") else result
        )
    packed = join([result.resize(32 // count) for result in results])
    step.write(sum(results, total) if step.has("add") else packed)


@instruction("mov")
def _move(step: Step) -> None:
    if step.has("v2", "v4"):
        raise step.unsupported
    step.write(step.read(1))


@instruction("and", "or", "xor")
def _logic(step: Step) -> None:
    left, right = step.sources(2)
    step.write(left.apply(step.opcode, right))


@instruction("not", "cnot")
def _not(step: Step) -> None:
    (word,) = step.sources(1)
    step.write(~word if step.opcode == "not" else word.compare("eq", 0))


@instruction("lop3")
def _lookup_logic(step: Step) -> None:
    *inputs, table = step.sources(4)
    result = table.like(0)
    for row in range(8):
        term = -(table >> row & 1)
        for word, weight in zip(inputs, (4, 2, 1), strict=True):
            term &= word if row & weight else ~word
        result |= term
    step.write(result)


@instruction("shl", "shr")
def _shift(step: Step) -> None:
    opcode = "shl" if step.opcode == "shl" else "ashr" if step.type.signed else "lshr"
    step.write(shift(opcode, step.read(1), step.read(2, U32)))


def _limited(step: Step, amount: Word) -> Word:
    wraps = step.one_of("clamp", "wrap") == "wrap"
    return amount & 31 if wraps else amount.intrinsic("umin", 32)


@instruction("shf")
def _funnel_shift(step: Step) -> None:
    low, high, amount = step.sources(3)
    both, amount = join([low, high]), _limited(step, amount).resize(64)
    step.write(
        (both << amount >> 32 if step.one_of("l", "r") == "l" else both >> amount).resize(32)
    )


@instruction("popc")
def _count_ones(step: Step) -> None:
    step.write(step.read(1).intrinsic("ctpop").resize(32))


def _leading_zeros(word: Word) -> Word:
    return word.intrinsic("ctlz", word.code.integer(0, 1)).resize(32)


@instruction("clz")
def _count_leading_zeros(step: Step) -> None:
    step.write(_leading_zeros(step.read(1)))


@instruction("bfind")
def _find_highest_bit(step: Step) -> None:
    (word,) = step.sources(1)
    if step.type.signed:
        word ^= word.apply("ashr", word.bits - 1)
    zeros = _leading_zeros(word)
    found = zeros if step.has("shiftamt") else zeros.like(word.bits - 1) - zeros
    step.write(found.unless(word.compare("eq", 0), -1))


@instruction("fns")
def _find_nth_set(step: Step) -> None:
    step.write(step.code.runtime("find_nth_set", *step.sources(3), result=ir.I32))


@instruction("brev")
def _reverse(step: Step) -> None:
    step.write(step.read(1).intrinsic("bitreverse"))


def _extend_field(field: Word, width: Word, signed: bool) -> Word:
    mask = _low_mask(field, width)
    if not signed:
        return field & mask
    is_negative = (field & (mask ^ mask >> 1)).compare("ne", 0)
    return is_negative.choose(field | ~mask, field & mask)


@instruction("bfe")
def _extract_field(step: Step) -> None:
    start, width = (step.read(index, U32) & 0xFF for index in (2, 3))
    field = shift("ashr" if step.type.signed else "lshr", step.read(1), start)
    step.write(_extend_field(field, width, step.type.signed))


@instruction("szext")
def _extend(step: Step) -> None:
    word, width = step.sources(2)
    step.write(_extend_field(word, _limited(step, width), step.type.signed))


@instruction("bfi")
def _insert_field(step: Step) -> None:
    field, base = step.read(1), step.read(2)
    start, width = (step.read(index, U32) & 0xFF for index in (3, 4))
    mask = shift("shl", _low_mask(base, width), start)
    step.write(base & ~mask | shift("shl", field, start) & mask)


@instruction("bmsk")
def _bit_mask(step: Step) -> None:
    start, width = (_limited(step, word) for word in step.sources(2))
    step.write(shift("shl", _low_mask(start, width), start))


@instruction("prmt")
def _permute(step: Step) -> None:
    low, high, selectors = step.sources(3)
    if mode := step.has(*_PERMUTATIONS):
        table = join([step.code.integer(row, 16) for row in _PERMUTATIONS[mode]])
        selectors = table >> ((selectors & 3) * 16).resize(64)
    source, picked = join([low, high]), []
    for selector in selectors.resize(16).pieces(4):
        byte = (source >> (selector & 7).resize(64) * 8).resize(8)
        picked.append(byte.unless(selector.compare("slt", 0), byte.apply("ashr", 7)))
    step.write(join(picked))


@instruction("selp")
def _select(step: Step) -> None:
    step.write(step.read(3, PRED).choose(step.read(1), step.read(2)))


def write_comparison(step: Step, outcomes: list[Word]) -> None:
    """Finish `set` or `setp`, given the outcome for each element."""
    if step.opcode == "setp" and len(outcomes) == 1:
        outcomes = [outcomes[0], ~outcomes[0]]
    if combination := step.has("and", "or", "xor"):
        outcomes = [outcome.apply(combination, step.read(3, PRED)) for outcome in outcomes]
    if step.opcode == "setp":
        step.write(outcomes[0], predicate=outcomes[1])
        return
    result = step.types[0]
    truth = step.code.integer(_ONES.get(result.element, -1), result.bits // len(outcomes))
    step.write(join([outcome.choose(truth, 0) for outcome in outcomes]))


@instruction("set", "setp")
def _compare(step: Step) -> None:
    unsigned = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge", "eq": "eq", "ne": "ne"}
    test = step.one_of(*unsigned, "lt", "le", "gt", "ge")
    predicate = unsigned.get(test) or ("s" if step.type.signed else "u") + test
    write_comparison(step, [step.read(1).compare(predicate, step.read(2))])
