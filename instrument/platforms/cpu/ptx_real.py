"""PTX's floating-point instructions and conversions.

Narrow formats are computed as floats, which are wide enough for a second rounding to do no harm.
The `approx` instructions are computed accurately, which their error bounds allow.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from instrument import ir
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.emitter import SEMANTICS, CpuEmitter, CpuInstruction
from instrument.ptx.emitter import Word, join, type_suffix
from instrument.ptx.instructions import PtxType
from instrument.ptx.integer import convert, write_comparison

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


def _widen(code: CpuEmitter, bits: Word, format: str) -> Word:
    """Returns the float or double that some bits stand for."""
    if format in _NATIVE:
        return bits.reinterpret(_NATIVE[format])
    if format == "f16":
        return bits.reinterpret(HALF).cast("fpext", ir.FLOAT)
    if format == "bf16":
        return (bits.resize(32) << 16).reinterpret(ir.FLOAT)
    number = abi.FORMATS.index(format)
    decoded = code.runtime("decode", bits.resize(32), number, result=ir.DOUBLE)
    return decoded.cast("fptrunc", ir.FLOAT)


def _narrow(
    code: CpuEmitter, real: Word, type: PtxType, rounding: str = "rn", saturates: bool = False
) -> Word:
    """Returns the bits of a float or double in another format."""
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
    bits = code.runtime("encode_real", real.cast("fpext", ir.DOUBLE), *how, result=ir.I64)
    return (bits << 13 if format == "tf32" else bits).resize(type.element_bits)


def _is_nan(real: Word) -> Word:
    return real.compare("uno", 0)


def _flush(op: CpuInstruction, real: Word, format: str) -> Word:
    if not op.has("ftz") or format not in _SMALLEST_NORMAL:
        return real
    is_tiny = real.intrinsic("fabs").compare("olt", _SMALLEST_NORMAL[format])
    return real.unless(is_tiny, real.like(0).intrinsic("copysign", real))


def _elements(op: CpuInstruction, index: int) -> list[Word]:
    format = op.type.element
    pieces = op.read(index).pieces(op.type.count)
    return [_flush(op, _widen(op.code, piece, format), format) for piece in pieces]


def _limit(op: CpuInstruction, real: Word) -> Word:
    if op.has("sat"):
        return real.compare("ogt", 0).choose(real.intrinsic("minnum", 1), 0)
    return real.unless(real.compare("ole", 0), 0) if op.has("relu") else real


def _for_each_element(op: CpuInstruction, source_count: int, compute: Callable[..., Word]) -> None:
    if len(op.operands) != source_count + 1 or len(op.types) != 1:
        raise op.unsupported
    results = []
    for sources in zip(*(_elements(op, i + 1) for i in range(source_count)), strict=True):
        real = _limit(op, _flush(op, compute(*sources), op.type.element))
        results.append(_narrow(op.code, real, op.type))
    op.write(join(results))


def _multiply_add_for_narrowing(a: Word, b: Word, c: Word) -> Word:
    """Returns `a * b + c` as a float rounded to odd, so that a second rounding is right."""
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


def _rounded(op: CpuInstruction, operation: str, *sources: Word) -> Word:
    op.has("approx", "full")
    rounding = op.has("rn", "rm", "rp", "rz")
    first = sources[0]
    if rounding not in (None, "rn"):
        how = (abi.ROUNDED_OPERATIONS.index(operation), abi.ROUNDINGS.index(rounding))
        padded = (*sources, first, first)[:3]
        return op.code.runtime(f"rounded_f{first.bits}", *how, *padded, result=first.type)
    if operation == "fma" and op.type.element not in _NATIVE:
        return _multiply_add_for_narrowing(*sources)
    if operation in ("fma", "sqrt"):
        return first.intrinsic(operation, *sources[1:])
    # With no rounding named, ptxas may fuse a product and a sum.
    may_fuse = not rounding and op.type.element in _NATIVE
    return first.apply(f"f{operation} contract" if may_fuse else f"f{operation}", sources[1])


# Each opcode's number of sources, and what it makes of one element of each.
_ARITHMETIC: dict[str, tuple[int, Callable[..., Word]]] = {
    "add": (2, lambda op, a, b: _rounded(op, "add", a, b)),
    "sub": (2, lambda op, a, b: _rounded(op, "add", a, -b)),
    "mul": (2, lambda op, a, b: _rounded(op, "mul", a, b)),
    "div": (2, lambda op, a, b: _rounded(op, "div", a, b)),
    "fma": (3, lambda op, a, b, c: _rounded(op, "fma", a, b, c)),
    "mad": (3, lambda op, a, b, c: _rounded(op, "fma", a, b, c)),
    "rcp": (1, lambda op, a: _rounded(op, "div", a.like(1), a)),
    "sqrt": (1, lambda op, a: _rounded(op, "sqrt", a)),
    "rsqrt": (1, lambda op, a: a.like(1) / _rounded(op, "sqrt", a)),
    "abs": (1, lambda _, a: a.intrinsic("fabs")),
    "neg": (1, lambda _, a: -a),
    "copysign": (2, lambda _, sign, size: size.intrinsic("copysign", sign)),
}


@SEMANTICS.define(*_ARITHMETIC, real=True)
def _arithmetic(op: CpuInstruction) -> None:
    source_count, compute = _ARITHMETIC[op.opcode]
    _for_each_element(op, source_count, partial(compute, op))


@SEMANTICS.define(*_FUNCTIONS, real=True)
def _transcendental(op: CpuInstruction) -> None:
    op.has("approx")
    _for_each_element(op, 1, lambda a: a.intrinsic(_FUNCTIONS[op.opcode]))


@SEMANTICS.define("min", "max", real=True)
def _minimum_or_maximum(op: CpuInstruction) -> None:
    name = op.opcode + ("imum" if op.has("NaN") else "imumnum")

    def choose(a: Word, b: Word) -> Word:
        if not op.has("xorsign", "abs"):
            return a.intrinsic(name, b)
        sign = (a.as_integer() ^ b.as_integer()).reinterpret(a.type)
        return a.intrinsic("fabs").intrinsic(name, b.intrinsic("fabs")).intrinsic("copysign", sign)

    _for_each_element(op, 2, choose)


@SEMANTICS.define("set", "setp", real=True)
def _compare(op: CpuInstruction) -> None:
    predicate = _TESTS[op.one_of(*_TESTS)]
    pairs = zip(_elements(op, 1), _elements(op, 2), strict=True)
    write_comparison(op, [left.compare(predicate, right) for left, right in pairs])


@SEMANTICS.define("testp", real=True)
def _classify(op: CpuInstruction) -> None:
    (real,) = _elements(op, 1)
    classes = op.code.integer(_CLASSES[op.one_of(*_CLASSES)])
    name = f"llvm.is.fpclass.{type_suffix(real.type)}"
    op.write(op.code.word(op.code.builder.call(name, [real.value, classes.value], ir.I1)))


@SEMANTICS.define("slct")
def _select_by_sign(op: CpuInstruction) -> None:
    if op.type.is_real:
        chooses_first = _elements(op, 3)[0].compare("oge", 0)
    else:
        chooses_first = op.read(3).compare("sge", 0)
    op.write(chooses_first.choose(op.read(1, op.types[0]), op.read(2, op.types[0])))


def to_integer(real: Word, type: ir.Type, signed: bool) -> Word:
    """Truncates as a GPU does, which stops at the ends of the range."""
    suffixes = f"{type_suffix(type)}.{type_suffix(real.type)}"
    name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{suffixes}"
    return real.code.word(real.code.builder.call(name, [real.value], type))


def _convert_to_real(op: CpuInstruction, to: PtxType) -> Word:
    word, signed = op.read(1), op.type.signed
    op.has("ftz")
    rounding = op.has(*abi.ROUNDINGS) or "rn"
    if rounding == "rn" and to.element in _NATIVE:
        return _limit(op, word.cast("sitofp" if signed else "uitofp", _NATIVE[to.element]))
    how = (int(signed), abi.FORMATS.index(to.element), abi.ROUNDINGS.index(rounding))
    bits = op.code.runtime("encode_integer", word.resize(64, signed), *how, result=ir.I64)
    return bits.resize(to.bits)


def _convert_real(op: CpuInstruction, bits: Word, to: PtxType) -> Word:
    real = _widen(op.code, bits, op.type.element)
    if op.has("ftz") and "f32" in (op.type.element, to.element):
        real = _flush(op, real, "f32")
    if whole := op.has(*_TO_WHOLE):
        real = real.intrinsic(_TO_WHOLE[whole])
    if to.is_real:
        rounding = op.has(*abi.ROUNDINGS) or "rn"
        return _narrow(op.code, _limit(op, real), to, rounding, bool(op.has("satfinite")))
    op.has("sat")
    result = to_integer(real, ir.IntType(to.bits), to.signed)
    nan_has_top_bit = to.bits == 64 or op.type.element == "f64"
    return result.unless(_is_nan(real), 1 << to.bits - 1) if nan_has_top_bit else result


@SEMANTICS.define("cvt")
def _convert(op: CpuInstruction) -> None:
    if len(op.types) != 2:
        raise op.unsupported
    to = op.types[0]
    if op.type.is_real:  # with two sources, the first goes to the upper half
        sources = op.sources(to.count // op.type.count)[::-1]
        pieces = [piece for source in sources for piece in source.pieces(op.type.count)]
        op.write(join([_convert_real(op, piece, to) for piece in pieces]), to.signed)
    elif to.is_real:
        op.write(_convert_to_real(op, to))
    else:
        convert(op)
