"""Sites inside inline PTX, from a table of what each opcode does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from instrument import ir
from instrument.dialects import clusters, nvvm
from instrument.dialects.core import Undecodable
from instrument.dialects.ptx_fallback import Completion, Fallback, Step
from instrument.dialects.ptx_flow import Flow, conjunction
from instrument.dialects.ptx_registers import Registers, type_bits
from instrument.dialects.ptx_syntax import (
    Memory,
    Operation,
    PTXSyntaxError,
    parse,
)
from instrument.sites import Kind, Operand, Site, Space

_SPACES: dict[str, Space] = {
    "global": "global",
    "shared": "shared",
    "local": "local",
    "const": "constant",
    "param": "param",
}
_VECTOR_LENGTHS = {"v2": 2, "v4": 4, "v8": 8}


@dataclass(frozen=True)
class _Access:
    """One memory operand of an opcode. Numbers are positions among its operands."""

    kind: Kind
    address: int
    value: int | None = None
    result: int | None = None
    space: int = 0
    """Which of the state spaces that the mnemonic names is this operand's."""
    size: Callable[[Operation, Registers], int | Operand] | None = None
    """Without this, the size follows from the type and vector modifiers."""
    alignment: int | None = None
    """Without this, it is the size; or for a copy, the size of its destination."""


def _matrix_row(operation: Operation, _: Registers) -> int:
    if nvvm.MATRIX_ROWS.keys().isdisjoint(operation.modifiers):
        raise Undecodable(operation.mnemonic)
    return 16


def _amount(operation: Operation, registers: Registers, position: int) -> int | Operand:
    size = registers.constant(operation.operands[position])
    return registers.read(operation.operands[position], ir.I64) if size is None else size


_copied = partial(_amount, position=2)


def _copied_from_source(operation: Operation, registers: Registers) -> int | Operand:
    """`cp.async` may read fewer bytes than it writes, or be told by a predicate to read none."""
    has_policy = "L2::cache_hint" in operation.modifiers
    if len(operation.operands) - has_policy < 4:
        return _copied(operation, registers)
    limit = operation.operands[3]
    if not registers.is_predicate(limit):
        return _amount(operation, registers, 3)
    ignore, whole = registers.read(limit, ir.I1), registers.read(operation.operands[2], ir.I64)
    return lambda builder: builder.select(ignore(builder), ir.Value(ir.I64, "0"), whole(builder))


_BULK_SOURCE = _Access("read", 1, space=1, size=_copied, alignment=16)
# The longest prefix of a mnemonic that stands here decides.
_ACCESSES: dict[str, tuple[_Access, ...]] = {
    "ld": (_Access("read", 1, result=0),),
    "ldu": (_Access("read", 1, result=0),),
    "st": (_Access("write", 0, value=1),),
    "atom": (_Access("atomic", 1, value=2, result=0),),
    "red": (_Access("atomic", 0, value=1),),
    "st.bulk": (_Access("write", 0, size=partial(_amount, position=1), alignment=8),),
    "multimem.ld_reduce": (_Access("read", 1, result=0),),
    "multimem.st": (_Access("write", 0, value=1),),
    "multimem.red": (_Access("atomic", 0, value=1),),
    "clusterlaunchcontrol.try_cancel": (_Access("write", 0),),
    "ldmatrix": (_Access("read", 1, size=_matrix_row, alignment=16),),
    "stmatrix": (_Access("write", 0, size=_matrix_row, alignment=16),),
    **dict.fromkeys(
        ("cp.async.ca", "cp.async.cg"),
        (
            _Access("read", 1, space=1, size=_copied_from_source),
            _Access("write", 0, size=_copied),
        ),
    ),
    "cp.async.bulk": (_BULK_SOURCE, _Access("write", 0, size=_copied, alignment=16)),
    "cp.reduce.async.bulk": (_BULK_SOURCE, _Access("atomic", 0, size=_copied, alignment=16)),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "discard", "createpolicy"), ()),
    **dict.fromkeys(("cp.async.bulk.prefetch", "txq", "suq"), ()),
    **dict.fromkeys(("cp.async.bulk.commit_group", "cp.async.bulk.wait_group"), ()),
}
_OTHERS: dict[str, Kind] = {
    **dict.fromkeys(("bar", "barrier", "mbarrier", "cp.async.mbarrier"), "barrier"),
    **dict.fromkeys(("shfl", "vote", "match", "redux", "elect", "bar.warp"), "warp"),
    **dict.fromkeys(("membar", "fence"), "fence"),
    "exit": "exit",
}
# These touch memory through descriptors or other code, not through a bracketed address.
_OPAQUE = (
    *("wgmma.mma_async", "tcgen05", "call"),
    *("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"),
)


def _prefixes(operation: Operation) -> Iterator[str]:
    words = [operation.opcode, *operation.modifiers]
    return (".".join(words[:count]) for count in range(len(words), 0, -1))


def assembly(call: ir.Instruction, template: str) -> Iterator[tuple[Site, ir.Value | None]]:
    """The sites of an asm statement, each access with the argument that its address comes from."""
    try:
        statements = parse(template)
    except PTXSyntaxError as error:
        raise Undecodable(f"{' '.join(template.split())[:80]} ({error.cause})") from None
    registers, fallback = Registers(call), Fallback(call)
    flow = Flow(statements, registers)
    for statement in statements:
        if isinstance(statement, Operation):
            try:
                found = list(_sites(call, statement, registers, flow))
                _add_to_fallback(fallback, statement, [site for site, _ in found], registers)
                yield from found
            except (IndexError, Undecodable):
                raise Undecodable(statement.mnemonic) from None
        flow.advance(statement)
        registers.execute(statement)


def _add_to_fallback(
    fallback: Fallback, operation: Operation, sites: list[Site], registers: Registers
) -> None:
    if not (sites and sites[0].address):
        fallback.synchronises |= bool(sites)
        return
    predicate = registers.read(operation.predicate, ir.I1) if operation.predicate else None
    completes = "mbarrier::complete_tx::bytes" in operation.modifiers
    completion = _completion(operation, sites[-1], registers) if completes else None
    if completes:
        sites[-1].mbarrier = _mbarrier(sites[-1].instruction, operation, registers)
    fallback.steps.append(Step(operation, sites, predicate, completion))
    for site in sites:
        site.fallback = fallback


def _completion(operation: Operation, write: Site, registers: Registers) -> Completion:
    position = {"cp": 3, "clusterlaunchcontrol": 1}.get(operation.opcode, 2)
    barrier = operation.operands[position]
    if not isinstance(barrier, Memory):
        raise Undecodable
    multicasts = "multicast::cluster" in operation.modifiers
    mask = registers.read(operation.operands[position + 1], ir.I32) if multicasts else None
    if any(each.startswith("shared") for each in operation.modifiers):
        return Completion(registers.read(barrier.items[0], ir.I32), write.build_size, mask)
    generic, shared = registers.address(barrier.items[0], "generic")[0], ir.PointerType(3)
    return Completion(lambda at: at.convert(generic(at), shared), write.build_size, mask)


def _sites(
    call: ir.Instruction, operation: Operation, registers: Registers, flow: Flow
) -> Iterator[tuple[Site, ir.Value | None]]:
    for prefix in _prefixes(operation):
        if prefix in _OPAQUE:
            raise Undecodable
        if prefix in _OTHERS:
            site = _site(_OTHERS[prefix], call, operation)
            if site.kind == "warp" and "sync" in operation.modifiers:
                site.value = registers.read_if_known(operation.operands[-1], ir.I32)
            if prefix in ("bar", "barrier"):
                site.value = _thread_count(operation, registers)
            if operation.predicate:
                site.predicate = registers.read_if_known(operation.predicate, ir.I1)
            if "mbarrier" in prefix and (site.predicate or not operation.predicate):
                site.mbarrier = _mbarrier(call, operation, registers)
            yield site, None
            return
        if prefix in _ACCESSES:
            for form in _ACCESSES[prefix]:
                yield _access(form, call, operation, registers, flow.conditions())
            return
    if any(isinstance(operand, Memory) for operand in operation.operands):
        raise Undecodable


def _mbarrier(call: ir.Instruction, operation: Operation, registers: Registers) -> Operand | None:
    """It is the last address among the operands."""
    addresses = [each.items[0] for each in operation.operands if isinstance(each, Memory)]
    space = next((each for each in operation.modifiers if each.startswith("shared")), "")
    try:
        address, origin = registers.address(addresses[-1], "shared" if space else "generic")
        if space == "shared::cluster" and not (origin and clusters.is_own(call.function, origin)):
            return clusters.in_own_block(registers.address_in_cluster(addresses[-1]))
    except (IndexError, Undecodable):
        return None
    return address


def _thread_count(barrier: Operation, registers: Registers) -> Operand | None:
    """None for a barrier of the whole block, and zero for a count that cannot be read."""
    operands = barrier.operands[1:-1] if "red" in barrier.modifiers else barrier.operands
    if len(operands) < 2:
        return None
    return registers.read_if_known(operands[1], ir.I32) or (lambda _: ir.Value.integer(ir.I32, 0))


def _site(kind: Kind, call: ir.Instruction, operation: Operation) -> Site:
    return nvvm.qualified(Site(kind, call, operation.mnemonic), operation.mnemonic.split("."))


def _access(
    form: _Access,
    call: ir.Instruction,
    operation: Operation,
    registers: Registers,
    conditions: list[Operand],
) -> tuple[Site, ir.Value | None]:
    site = _site(form.kind, call, operation)
    named = [each for each in operation.modifiers if each.partition("::")[0] in _SPACES]
    space = named[form.space] if named else ""
    site.space = _SPACES.get(space.partition("::")[0], "generic")
    site.is_non_coherent = "nc" in operation.modifiers or operation.opcode == "ldu"
    if form.kind == "read" and operation.opcode == "cp":  # a reduction qualifies its destination
        site.ordering, site.scope = "plain", "none"
    memory = operation.operands[form.address]
    if not isinstance(memory, Memory) or len(memory.items) != 1 or site.space == "param":
        raise Undecodable
    site.address, origin = registers.address(memory.items[0], site.space)
    if space == "shared::cluster" and not (origin and clusters.is_own(call.function, origin)):
        site.address, origin = registers.address_in_cluster(memory.items[0]), None
        clusters.mark(site)
    if operation.predicate:
        conditions.append(registers.read(operation.predicate, ir.I1))

    size = form.size(operation, registers) if form.size else _typed_size(operation)
    whole = _copied(operation, registers) if form.size is _copied_from_source else size
    site.alignment = (
        form.alignment or (min(whole & -whole, 32) if isinstance(whole, int) else 0) or 1
    )
    if isinstance(size, int):
        site.size = size
    else:
        site.size, site.length = None, size
        conditions.append(lambda builder: builder.compare("ne", size(builder), 0))
    if form.size is _matrix_row:
        conditions.append(lambda builder: nvvm.supplies_matrix_row(builder, operation.modifiers))
        site.agreement = nvvm.in_all_lanes
    if conditions:
        site.predicate = conjunction(conditions)

    if site.size and not form.size:
        bits = ir.IntType(8 * site.size)
        if form.value is not None:
            position = form.value + ("cas" in operation.modifiers)
            site.value = registers.read_if_known(operation.operands[position], bits)
        if form.result is not None:
            site.result = registers.result(operation, operation.operands[form.result], bits)
    return site, origin


def _typed_size(operation: Operation) -> int:
    bits = next(filter(None, map(type_bits, reversed(operation.modifiers))), None)
    if not bits:
        raise Undecodable
    lengths = (_VECTOR_LENGTHS.get(modifier, 1) for modifier in operation.modifiers)
    return bits // 8 * max(lengths)
