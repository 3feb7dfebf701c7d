"""PTX's loads, stores, atomics, fences, address spaces and asynchronous copies."""

from __future__ import annotations

from instrument import ir
from instrument.platforms.cpu import abi
from instrument.platforms.cpu.assembly import Step, instruction
from instrument.platforms.cpu.emitter import Emitter, Word, join
from instrument.ptx.instructions import U32, U64
from instrument.ptx.instructions import Type as PtxType

SHARED = ("shared", "shared::cta", "shared::cluster")
_OTHER_SPACES = ("global", "local", "const", "param", "param::entry")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak")
_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release"}
_REAL_TYPES = {"f16": "half", "bf16": "bfloat", "f32": "float", "f64": "double"}
_WIDEST_ATOMIC_BITS = 128


def address(step: Step, index: int) -> Word:
    """An address operand, in the space that the instruction names."""
    step.has(*_OTHER_SPACES, *_SCOPES, *_CACHE_OPERATORS)
    step.ignore("L1::", "L2::")
    return step.address(index, shared=bool(step.has(*SHARED)))


def _data_type(step: Step) -> PtxType:
    vector = step.has("v2", "v4", "v8")
    return PtxType("b", step.type.bits * int(vector[1:])) if vector else step.type


def _access_words(step: Step, bits: int, repeatable: bool) -> tuple[str, str]:
    """What goes before and after the operands of a load or store."""
    ordering = step.has(*_ORDERINGS)
    volatile = "volatile " if step.has("volatile", "mmio") else ""
    alignment = f", align {bits // 8}"
    if not (ordering or volatile or repeatable):
        return "", alignment
    if bits > _WIDEST_ATOMIC_BITS:
        return "volatile ", alignment
    return "atomic " + volatile, f" {_ORDERINGS[ordering or 'relaxed']}{alignment}"


@instruction("ld", "ldu")
def _load(step: Step) -> None:
    type = ir.IntType(_data_type(step).bits)
    # A load in `asm volatile` may be a spin loop's, so it must happen each time.
    repeatable = step.program.is_volatile and not step.has("nc")
    before, after = _access_words(step, type.bits, repeatable)
    loaded = step.code.builder.emit(f"load {before}{type}, {address(step, 1).value}{after}", type)
    step.write(step.code.word(loaded), step.type.signed)


@instruction("st")
def _store(step: Step) -> None:
    word = step.read(1, _data_type(step))
    before, after = _access_words(step, word.bits, False)
    step.code.builder.emit(f"store {before}{word.value}, {address(step, 0).value}{after}")
    _complete_if_asynchronous(step)


def _complete_if_asynchronous(step: Step) -> None:
    """`st.async` and `red.async` report their bytes to an `mbarrier`."""
    if step.has("async") and step.has("mbarrier::complete_tx::bytes"):
        _arrive(step, address(step, 2), bytes=-_data_type(step).bits // 8)


def _read_modify_write(step: Step, operation: str, pointer: Word, bits: Word) -> Word:
    name = {"exch": "xchg", "inc": "uinc_wrap", "dec": "udec_wrap"}.get(operation, operation)
    if step.type.is_real and operation != "exch":
        name, bits = "f" + name, bits.reinterpret(ir.FloatType(_REAL_TYPES[step.type.element]))
    elif operation in ("min", "max") and not step.type.signed:
        name = "u" + name
    text = f"atomicrmw {name} {pointer.value}, {bits.value} seq_cst"
    return step.code.word(step.code.builder.emit(text, bits.type)).as_integer()


@instruction("atom", "red")
def _atomic(step: Step) -> None:
    step.has(*_ORDERINGS, "acq_rel", "noftz")
    operation = step.one_of("add", "and", "or", "xor", "min", "max", "inc", "dec", "exch", "cas")
    first = int(step.opcode == "atom")
    pointer, operand = address(step, first), step.read(first + 1, _data_type(step))
    builder = step.code.builder
    if operation == "cas":
        text = f"cmpxchg {pointer.value}, {operand.value}, {step.read(3).value} seq_cst seq_cst"
        pair = builder.emit(text, ir.StructType((operand.type, ir.I1)))
        step.write(step.code.word(builder.extract(pair, 0)))
        return
    # Each element of a vector is atomic by itself.
    olds = []
    for index, piece in enumerate(operand.pieces(operand.bits // step.type.element_bits)):
        element = step.code.word(builder.offset(pointer.value, index * piece.bits // 8))
        olds.append(_read_modify_write(step, operation, element, piece))
    if first:
        step.write(join(olds))
    _complete_if_asynchronous(step)


@instruction("fence", "membar")
def _fence(step: Step) -> None:
    step.ignore("")
    # A block's threads share one OS thread, so among them only the compiler could reorder.
    scope = ' syncscope("singlethread")' if step.has("cta") else ""
    step.code.builder.emit(f"fence{scope} seq_cst")


@instruction("prefetch", "prefetchu", "applypriority", "discard", "griddepcontrol", "setmaxnreg")
def _hint(step: Step) -> None:
    """These only affect speed, given that a stream's kernels never overlap here."""
    step.ignore("")


@instruction("createpolicy")
def _cache_policy(step: Step) -> None:
    step.ignore("")
    step.write(step.code.integer(0, 64))


@instruction("cvta")
def _convert_address(step: Step) -> None:
    step.has(*_OTHER_SPACES)
    word, leaves_generic = step.read(1), step.has("to")
    if step.has(*SHARED):
        word = step.code.shared_offset(word) if leaves_generic else step.code.shared_pointer(word)
    step.write(word)


@instruction("mapa", "getctarank")
def _in_cluster(step: Step) -> None:
    """Every cluster is one block, whose rank is zero."""
    step.has(*SHARED)
    step.write(step.read(1) if step.opcode == "mapa" else step.code.integer(0))


def _lies_between(word: Word, start: Word, end: Word) -> Word:
    return (word - start).compare("ult", end - start)


def _is_constant(code: Emitter, word: Word) -> Word:
    """The linker gathers all `__constant__` variables in one section, and names its ends."""
    section = abi.CONSTANT_SECTION
    if not code.module.variable(f"__start_{section}"):
        anchor = f'@cpu.constant = private addrspace(4) global i8 0, section "{section}"'
        code.module.keep([code.module.add_variable(anchor)])
        for end in ("start", "stop"):
            code.module.add_variable(f"@__{end}_{section} = external hidden global i8")
    ends = (ir.Value(ir.PTR, f"@__{end}_{section}") for end in ("start", "stop"))
    return _lies_between(word, *(code.word(end).as_integer() for end in ends))


@instruction("isspacep")
def _is_in_space(step: Step) -> None:
    code, word = step.code, step.read(1, U64)
    space = step.one_of(*SHARED, "local", "const", "global")
    if space == "const":
        step.write(_is_constant(code, word))
        return
    shared = code.is_shared(word)
    local = _lies_between(word, code.fixed(abi.STACK_LOW), code.fixed(abi.STACK_HIGH))
    if space == "global":
        step.write(~(shared | local | _is_constant(code, word)))
    else:
        step.write(local if space == "local" else shared)


def _copy(code: Emitter, to: Word, source: Word, size: Word) -> None:
    arguments = [to.value, source.value, size.resize(64).value, code.integer(0, 1).value]
    code.builder.call("llvm.memmove.p0.p0.i64", arguments)


def _arrive(
    step: Step, barrier: Word, count: Word | int = 0, drops: int = 0, bytes: Word | int = 0
) -> Word:
    return step.code.runtime("mbarrier_arrive", barrier, count, drops, bytes, result=ir.I64)


@instruction("cp")
def _asynchronous_copy(step: Step) -> None:
    """Copies finish at once, so there is never anything to wait for."""
    step.one_of("async")
    step.ignore("L2")
    if step.has("commit_group", "wait_group", "wait_all", "prefetch"):
        step.ignore("")
    elif step.has("mbarrier"):
        step.one_of("arrive")
        _arrive(step, address(step, 0), count=int(bool(step.has("noinc"))))
    elif step.has("bulk"):
        _bulk_copy(step)
    else:
        _small_copy(step)


def _bulk_copy(step: Step) -> None:
    to_global = step.one_of(*SHARED, "global") == "global"
    from_global = not to_global and step.has("global")
    to, source = step.address(0, shared=not to_global), step.address(1, shared=not from_global)
    size = step.read(2, U32)
    _copy(step.code, to, source, size)
    if step.one_of("bulk_group", "mbarrier::complete_tx::bytes") != "bulk_group":
        _arrive(step, step.address(3, shared=True), bytes=-size)


def _small_copy(step: Step) -> None:
    """An optional operand says how much of the source to use; zeros fill the rest."""
    code = step.code
    to, source, size = address(step, 0), step.address(1, shared=False), step.read(2, U32)
    if len(step.operands) > 3 + bool(step.has("L2::cache_hint")):
        zero, no = code.integer(0, 8).value, code.integer(0, 1).value
        code.builder.call("llvm.memset.p0.i64", [to.value, zero, size.resize(64).value, no])
        given = step.read(3, U32)
        if step.program.is_predicate(step.operand(3)):
            given = size.unless(given.compare("ne", 0), 0)
        size = size.intrinsic("umin", given)
    _copy(code, to, source, size)


@instruction("mbarrier")
def _memory_barrier(step: Step) -> None:
    step.has(*_ORDERINGS, "noComplete")
    code = step.code
    if arrival := step.has("arrive", "arrive_drop"):
        barrier, drops = address(step, 1), int(arrival == "arrive_drop")
        amount = step.read(2, U32) if len(step.operands) > 2 else 1
        count, bytes = (1, amount) if step.has("expect_tx") else (amount, 0)
        step.write(_arrive(step, barrier, count, drops, bytes))
    elif change := step.has("expect_tx", "complete_tx"):
        size = step.read(1, U32)
        _arrive(step, address(step, 0), bytes=size if change == "expect_tx" else -size)
    elif step.has("test_wait", "try_wait"):
        parity = step.read(2, U32) if step.has("parity") else (step.read(2, U64) >> 32).resize(32)
        passed = code.runtime("mbarrier_passed", address(step, 1), parity, result=ir.I32)
        step.write(passed.compare("ne", 0))
    elif step.has("pending_count"):
        step.write(step.read(1).resize(32))
    elif step.one_of("init", "inval") == "init":
        code.runtime("mbarrier_init", address(step, 0), step.read(1, U32))
    else:
        address(step, 0)
