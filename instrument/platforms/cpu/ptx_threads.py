"""PTX's barriers, warp operations and other instructions that reach the scheduler."""

from __future__ import annotations

from collections.abc import Sequence

from instrument import ir
from instrument.platforms.cpu.abi import FORMATS, WarpOperation
from instrument.platforms.cpu.assembly import Step, instruction
from instrument.platforms.cpu.emitter import Emitter, Word, join
from instrument.platforms.cpu.ptx_memory import address
from instrument.ptx import syntax as ptx
from instrument.ptx.instructions import PRED, U32


def active_lanes(code: Emitter) -> Word:
    """Wait for the lanes that are on their way here, and return their mask."""
    return code.runtime("converge", result=ir.I32)


def _exchange(
    code: Emitter, operation: WarpOperation, mask: Word, operand: Word, source: Word | int = 0
) -> tuple[Word, Word]:
    """This lane's result, and the lanes that took part."""
    both = code.runtime("exchange", operation, mask, operand.resize(64), source, result=ir.I64)
    result, members = both.pieces(2)
    return result, members


def _member_mask(step: Step) -> Word:
    return step.read(len(step.operands) - 1, U32) if step.has("sync") else active_lanes(step.code)


@instruction("activemask")
def _active_mask(step: Step) -> None:
    step.write(active_lanes(step.code))


@instruction("shfl")
def _shuffle(step: Step) -> None:
    word, lane = step.read(1), step.code.lane()
    distance, control = step.read(2) & 31, step.read(3)
    segment = control >> 8 & 31
    first = lane & segment
    limit = first | control & 31 & ~segment
    mode = step.one_of("up", "down", "bfly", "idx")
    if mode == "idx":
        source = first | distance & ~segment
    else:
        source = lane.apply({"up": "sub", "down": "add", "bfly": "xor"}[mode], distance)
    in_range = source.compare("sge" if mode == "up" else "sle", limit)
    source = in_range.choose(source, lane)
    result, _ = _exchange(step.code, WarpOperation.SHUFFLE, _member_mask(step), word, source)
    step.write(result, predicate=in_range)


@instruction("vote")
def _vote(step: Step) -> None:
    vote = step.read(1, PRED)
    ballot, members = _exchange(step.code, WarpOperation.BALLOT, _member_mask(step), vote)
    all_true, any_true = ballot.compare("eq", members), ballot.compare("ne", 0)
    results = {"ballot": ballot, "all": all_true, "any": any_true, "uni": all_true | ~any_true}
    step.write(results[step.one_of(*results)])


@instruction("match")
def _match(step: Step) -> None:
    alike, members = _exchange(step.code, WarpOperation.MATCH, _member_mask(step), step.read(1))
    if step.one_of("any", "all") == "any":
        step.write(alike)
    else:
        all_alike = alike.compare("eq", members)
        step.write(all_alike.choose(members, 0), predicate=all_alike)


@instruction("redux")
def _reduce(step: Step) -> None:
    if step.type.is_real:
        raise step.unsupported
    name = step.one_of("add", "min", "max", "and", "or", "xor").upper()
    if name in ("MIN", "MAX"):
        name += "_SIGNED" if step.type.signed else "_UNSIGNED"
    step.write(_exchange(step.code, WarpOperation[name], _member_mask(step), step.read(1))[0])


@instruction("elect")
def _elect(step: Step) -> None:
    code = step.code
    _, members = _exchange(code, WarpOperation.SYNC, _member_mask(step), code.integer(0))
    leader = members.intrinsic("cttz", code.integer(0, 1))
    step.write(leader, predicate=leader.compare("eq", code.lane()))


@instruction("bar", "barrier")
def _barrier(step: Step) -> None:
    step.has("cta", "aligned")
    code = step.code
    if step.has("warp"):
        _exchange(code, WarpOperation.SYNC, _member_mask(step), code.integer(0))
        return
    if step.has("cluster"):  # which is one block, and has the last barrier to itself
        step.has("release", "acquire", "relaxed")
        if step.one_of("arrive", "wait") == "wait":
            code.runtime("barrier", 15, 0, 1, 0, result=ir.I64)
        return
    kind = step.one_of("sync", "arrive", "red")
    reduces = int(kind == "red")
    has_count = len(step.operands) > 1 + 2 * reduces
    arguments = (
        step.read(reduces, U32),
        step.read(reduces + 1, U32) if has_count else 0,
        int(kind != "arrive"),
        step.read(len(step.operands) - 1, PRED).resize(32) if reduces else 0,
    )
    votes = code.runtime("barrier", *arguments, result=ir.I64)
    if reduces:
        ayes, noes = votes.pieces(2)
        results = {"popc": ayes, "and": noes.compare("eq", 0), "or": ayes.compare("ne", 0)}
        step.write(results[step.one_of(*results)])


@instruction("ldmatrix", "stmatrix")
def _move_matrices(step: Step) -> None:
    """Eight lanes give the rows' addresses of each 8x8 matrix; each lane holds two elements."""
    step.has("sync", "aligned")
    step.one_of("m8n8")
    code, loads, transposes = step.code, step.opcode == "ldmatrix", step.has("trans")
    data = step.operand(1 - loads)
    registers = data.items if isinstance(data, ptx.Group) else (data,)
    if step.type.bits != 16 or len(registers) != int(step.one_of("x1", "x2", "x4")[1:]):
        raise step.unsupported
    own_row, lane, everyone = (
        code.shared_offset(address(step, loads)),
        code.lane(),
        code.integer(-1),
    )
    for matrix, register in enumerate(registers):
        pointers = []
        for half in range(2):
            row, column = lane >> 2, (lane & 3) * 2 + half
            if transposes:
                row, column = column, row
            start, _ = _exchange(code, WarpOperation.SHUFFLE, everyone, own_row, row + 8 * matrix)
            pointers.append(code.shared_pointer(start + column * 2).value)
        if loads:
            halves = [code.word(code.builder.load(ir.I16, pointer)) for pointer in pointers]
            step.program.write(register, join(halves))
        else:
            halves = step.program.read(register, U32).pieces(2)
            for word, pointer in zip(halves, pointers, strict=True):
                code.builder.store(word.value, pointer)
    _exchange(code, WarpOperation.SYNC, everyone, code.integer(0))


@instruction("mma")
def _multiply_matrices(step: Step) -> None:
    """A's registers alternate between a lane's upper and lower row."""
    step.has("sync", "aligned", "row", "col")
    step.one_of("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
    has_wide_sums = step.type.element in ("f32", "s32")
    elements = [(*FORMATS, "s8", "u8").index(each.element) for each in step.types[1:-1]]
    d, a, b, c = (each.items if isinstance(each, ptx.Group) else (each,) for each in step.operands)
    if not has_wide_sums or step.types[0] != step.type or len(elements) != 2 or len(d) != 4:
        raise step.unsupported

    def pair(registers: Sequence[ptx.Operand]) -> Word:
        return join([step.program.read(each, U32) for each in registers]).resize(64)

    given = [(pair(a[row::2]), pair(b), pair(c[2 * row : 2 * row + 2])) for row in range(2)]
    rows = [step.code.runtime("multiply_row", *each, *elements, result=ir.I64) for each in given]
    for register, word in zip(d, (*rows[0].pieces(2), *rows[1].pieces(2)), strict=True):
        step.program.write(register, word)


@instruction("nanosleep")
def _sleep(step: Step) -> None:
    """PTX allows a sleep of no length, so this only ends the thread's turn."""
    step.code.runtime("pause", 0)


@instruction("exit")
def _exit(step: Step) -> None:
    step.code.runtime("exit")


@instruction("trap", "brkpt")
def _trap(step: Step) -> None:
    step.code.trap()
