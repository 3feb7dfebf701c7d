"""PTX's floating-point instructions and conversions.

Narrow formats are computed as floats, which are wide enough for a second rounding to do no harm.
The `approx` instructions are computed accurately, which their error bounds allow.
"""

from __future__ import annotations

from collections.abc import Callable

from instrument import ir
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.assembly import Step, instruction
from instrument.platforms.cpu.emitter import Word, join, type_suffix
from instrument.platforms.cpu.ptx_integer import clamp, write_comparison
from instrument.ptx.instructions import Type as PtxType

HALF = ir.FloatType("half")
_NATIVE = {"f32": ir.FLOAT, "f64": ir.DOUBLE}
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}
_TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_FUNCTIONS = {"sin": "sin", "cos": "cos", "ex2": "exp2", "lg2": "log2", "tanh": "tanh"}
_ORDERED_TESTS = {"eq": "oeq", "ne": "one", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_TESTS = _ORDERED_TESTS | {f"{test}u": f"u{test}" for test in _ORDERED_TESTS}
_TESTS |= {"num": "ord", "nan": "uno"}
_CLASSES = {  # as llvm.is.fpclass numbers them
    "finite": 0x1F8,
    "infinite": 0x204,
    "number": 0x3FC,
    "notanumber": 0x003,
    "normal": 0x168,
    "subnormal": 0x090,
}


def widen(bits: Word, format: str) -> Word:
    """The float or double that some bits stand for."""
    if format in _NATIVE:
        return bits.reinterpret(_NATIVE[format])
    if format == "f16":
        return bits.reinterpret(HALF).cast("fpext", ir.FLOAT)
    if format == "bf16":
        return (bits.resize(32) << 16).reinterpret(ir.FLOAT)
    number = abi.FORMATS.index(format)
    decoded = bits.code.runtime("decode", bits.resize(32), number, result=ir.DOUBLE)
    return decoded.cast("fptrunc", ir.FLOAT)


def narrow(real: Word, type: PtxType, rounding: str = "rn", saturates: bool = False) -> Word:
    """The bits of a float or double in another format."""
    format = type.element
    if format == "f64":
        return real.cast("fpext", ir.DOUBLE).as_integer()
    if format == "f32" and (rounding == "rn" or real.type == ir.FLOAT):
        return real.cast("fptrunc", ir.FLOAT).as_integer()
    if format in ("f16", "bf16") and (real.type, rounding, saturates) == (ir.FLOAT, "rn", False):
        if format == "f16":
            bits = real.cast("fptrunc", HALF).as_integer()
        else:
            bits = real.as_integer()
            bits = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).resize(16)
        return bits.unless(_is_nan(real), 0x7FFF)
    how = (abi.FORMATS.index(format), abi.ROUNDINGS.index(rounding), int(saturates))
    bits = real.code.runtime("encode_real", real.cast("fpext", ir.DOUBLE), *how, result=ir.I64)
    return (bits << 13 if format == "tf32" else bits).resize(type.element_bits)


def _is_nan(real: Word) -> Word:
    return real.compare("uno", 0)


def _flush(step: Step, real: Word, format: str) -> Word:
    if not step.has("ftz") or format not in _SMALLEST_NORMAL:
        return real
    is_tiny = real.intrinsic("fabs").compare("olt", _SMALLEST_NORMAL[format])
    return real.unless(is_tiny, real.like(0).intrinsic("copysign", real))


def _elements(step: Step, index: int) -> list[Word]:
    format = step.type.element
    pieces = step.read(index).pieces(step.type.count)
    return [_flush(step, widen(piece, format), format) for piece in pieces]


def _limit(step: Step, real: Word) -> Word:
    if step.has("sat"):
        return real.compare("ogt", 0).choose(real.intrinsic("minnum", 1), 0)
    return real.unless(real.compare("ole", 0), 0) if step.has("relu") else real


def _for_each_element(step: Step, source_count: int, compute: Callable[..., Word]) -> None:
    if len(step.operands) != source_count + 1 or len(step.types) != 1:
        raise step.unsupported
    results = []
    for sources in zip(*(_elements(step, i + 1) for i in range(source_count)), strict=True):
        real = _limit(step, _flush(step, compute(*sources), step.type.element))
        results.append(narrow(real, step.type))
    step.write(join(results))


def _multiply_add_for_narrowing(a: Word, b: Word, c: Word) -> Word:
    """`a * b + c` as a float rounded to odd, so that rounding it again gives the right answer."""
    a, b, c = (word.cast("fpext", ir.DOUBLE) for word in (a, b, c))
    product = a * b
    total = product + c
    share = total - product
    lost = (product - (total - share)) + (c - share)
    nearest = total.cast("fptrunc", ir.FLOAT)
    error = total - nearest.cast("fpext", ir.DOUBLE) + lost
    bits = nearest.as_integer()
    overshot = error.compare("olt", 0) ^ bits.compare("slt", 0)
    odd = bits - overshot.resize(32) | 1
    return error.compare("one", 0).choose(odd, bits).reinterpret(ir.FLOAT)


def _rounded(step: Step, operation: str, *sources: Word) -> Word:
    step.has("approx", "full")
    rounding = step.has("rn", "rm", "rp", "rz")
    first = sources[0]
    if rounding not in (None, "rn"):
        how = (abi.ROUNDED_OPERATIONS.index(operation), abi.ROUNDINGS.index(rounding))
        padded = (*sources, first, first)[:3]
        return step.code.runtime(f"rounded_f{first.bits}", *how, *padded, result=first.type)
    if operation == "fma" and step.type.element not in _NATIVE:
        return _multiply_add_for_narrowing(*sources)
    if operation in ("fma", "sqrt"):
        return first.intrinsic(operation, *sources[1:])
    # With no rounding named, ptxas may fuse a product and a sum.
    may_fuse = not rounding and step.type.element in _NATIVE
    return first.apply(f"f{operation}" + " contract" * may_fuse, sources[1])


@instruction("add", "mul", "div", real=True)
def _binary(step: Step) -> None:
    _for_each_element(step, 2, lambda a, b: _rounded(step, step.opcode, a, b))


@instruction("sub", real=True)
def _subtract(step: Step) -> None:
    _for_each_element(step, 2, lambda a, b: _rounded(step, "add", a, -b))


@instruction("fma", "mad", real=True)
def _multiply_add(step: Step) -> None:
    _for_each_element(step, 3, lambda a, b, c: _rounded(step, "fma", a, b, c))


@instruction("rcp", real=True)
def _reciprocal(step: Step) -> None:
    _for_each_element(step, 1, lambda a: _rounded(step, "div", a.like(1), a))


@instruction("sqrt", real=True)
def _square_root(step: Step) -> None:
    _for_each_element(step, 1, lambda a: _rounded(step, "sqrt", a))


@instruction("rsqrt", real=True)
def _reciprocal_square_root(step: Step) -> None:
    _for_each_element(step, 1, lambda a: a.like(1) / _rounded(step, "sqrt", a))


@instruction(*_FUNCTIONS, real=True)
def _transcendental(step: Step) -> None:
    step.has("approx")
    _for_each_element(step, 1, lambda a: a.intrinsic(_FUNCTIONS[step.opcode]))


@instruction("abs", "neg", real=True)
def _sign(step: Step) -> None:
    _for_each_element(step, 1, lambda a: -a if step.opcode == "neg" else a.intrinsic("fabs"))


@instruction("copysign", real=True)
def _copy_sign(step: Step) -> None:
    _for_each_element(step, 2, lambda sign, size: size.intrinsic("copysign", sign))


@instruction("min", "max", real=True)
def _minimum_or_maximum(step: Step) -> None:
    name = step.opcode + ("imum" if step.has("NaN") else "imumnum")

    def choose(a: Word, b: Word) -> Word:
        if not step.has("xorsign", "abs"):
            return a.intrinsic(name, b)
        sign = (a.as_integer() ^ b.as_integer()).reinterpret(a.type)
        return a.intrinsic("fabs").intrinsic(name, b.intrinsic("fabs")).intrinsic("copysign", sign)

    _for_each_element(step, 2, choose)


@instruction("set", "setp", real=True)
def _compare(step: Step) -> None:
    predicate = _TESTS[step.one_of(*_TESTS)]
    pairs = zip(_elements(step, 1), _elements(step, 2), strict=True)
    write_comparison(step, [left.compare(predicate, right) for left, right in pairs])


@instruction("testp", real=True)
def _classify(step: Step) -> None:
    (real,) = _elements(step, 1)
    classes = step.code.integer(_CLASSES[step.one_of(*_CLASSES)])
    name = f"llvm.is.fpclass.{type_suffix(real.type)}"
    step.write(step.code.word(step.code.builder.call(name, [real.value, classes.value], ir.I1)))


@instruction("slct")
def _select_by_sign(step: Step) -> None:
    if step.type.is_real:
        chooses_first = _elements(step, 3)[0].compare("oge", 0)
    else:
        chooses_first = step.read(3).compare("sge", 0)
    step.write(chooses_first.choose(step.read(1, step.types[0]), step.read(2, step.types[0])))


def to_integer(real: Word, type: ir.Type, signed: bool) -> Word:
    """Truncation that, as on a GPU, stops at the ends of the range."""
    suffixes = f"{type_suffix(type)}.{type_suffix(real.type)}"
    name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{suffixes}"
    return real.code.word(real.code.builder.call(name, [real.value], type))


def _convert_integer(step: Step, to: PtxType) -> Word:
    word, signed = step.read(1), step.type.signed
    if not to.is_real:
        if step.has("sat"):
            word = clamp(word.resize(128, signed), to.bits, to.signed)
        return word.resize(to.bits, signed)
    step.has("ftz")
    rounding = step.has(*abi.ROUNDINGS) or "rn"
    if rounding == "rn" and to.element in _NATIVE:
        return _limit(step, word.cast("sitofp" if signed else "uitofp", _NATIVE[to.element]))
    how = (int(signed), abi.FORMATS.index(to.element), abi.ROUNDINGS.index(rounding))
    bits = step.code.runtime("encode_integer", word.resize(64, signed), *how, result=ir.I64)
    return bits.resize(to.bits)


def _convert_real(step: Step, bits: Word, to: PtxType) -> Word:
    real = widen(bits, step.type.element)
    if step.has("ftz") and "f32" in (step.type.element, to.element):
        real = _flush(step, real, "f32")
    if whole := step.has(*_TO_WHOLE):
        real = real.intrinsic(_TO_WHOLE[whole])
    if to.is_real:
        rounding = step.has(*abi.ROUNDINGS) or "rn"
        return narrow(_limit(step, real), to, rounding, bool(step.has("satfinite")))
    step.has("sat")
    result = to_integer(real, ir.IntType(to.bits), to.signed)
    nan_has_top_bit = to.bits == 64 or step.type.element == "f64"
    return result.unless(_is_nan(real), 1 << to.bits - 1) if nan_has_top_bit else result


@instruction("cvt")
def _convert(step: Step) -> None:
    if len(step.types) != 2:
        raise step.unsupported
    to = step.types[0]
    if not step.type.is_real:
        step.write(_convert_integer(step, to), to.signed)
        return
    # With two sources, the first goes to the upper half.
    sources = step.sources(to.count // step.type.count)[::-1]
    pieces = [piece for source in sources for piece in source.pieces(step.type.count)]
    step.write(join([_convert_real(step, piece, to) for piece in pieces]), to.signed)
