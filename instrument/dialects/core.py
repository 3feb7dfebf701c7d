"""Sites of LLVM's own instructions and intrinsics, on any target."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import cast

from instrument import ir
from instrument.analysis import address_spaces
from instrument.analysis.address_spaces import to_generic
from instrument.sites import Kind, Operand, Ordering, Scope, Site, Update, Verdicts

Sites = Iterator[tuple[Site, ir.Value | None]]
"""What a decoder yields: each site, with the pointer whose space it has."""

_ORDERINGS: dict[str | None, Ordering] = {
    "unordered": "relaxed",
    "monotonic": "relaxed",
    "acquire": "acquire",
    "release": "release",
    "acq_rel": "acq_rel",
    "seq_cst": "seq_cst",
}
_SCOPES: dict[str, Scope] = {
    "singlethread": "thread",
    "block": "block",
    "cluster": "cluster",
    "device": "device",
    "agent": "device",
    **dict.fromkeys(("workgroup", "wavefront", "subgroup"), "block"),
}
_LARGEST_VALUE = 16
MEMORY_OPCODES = frozenset(["load", "store", "atomicrmw", "cmpxchg", "fence"])


class Undecodable(Exception):
    """An instruction touches memory in a way that we cannot describe."""


def operand(instruction: ir.Instruction, index: int) -> Operand:
    # Read when it is built: an earlier guard may have replaced the operand since.
    return lambda _: instruction.operands[index]


def pointer(instruction: ir.Instruction, index: int) -> Operand:
    return lambda builder: to_generic(builder, instruction.operands[index])


def access(
    kind: Kind, user: ir.Instruction, index: int, size: int | None, name: str, alignment: int = 1
) -> tuple[Site, ir.Value]:
    """Returns a site whose address is an operand, and that operand."""
    site = Site(kind, user, name, size=size, alignment=alignment, address=pointer(user, index))
    return site, user.operands[index]


def barrier(call: ir.Instruction, operation: str, scope: Scope = "block") -> Site:
    """Makes the site of a barrier at which a whole block, or the whole grid, waits."""
    site = Site("barrier", call, operation, scope=scope, role="sync")
    site.barrier = "block" if scope == "block" else "grid"
    return site


def memory_instruction(instruction: ir.Instruction) -> tuple[Site, ir.Value | None]:
    """Returns the site of one of MEMORY_OPCODES."""
    opcode = instruction.opcode
    address: ir.Value | None = None
    if opcode == "fence":
        site = Site("fence", instruction, opcode)
    else:
        assert instruction.element_type
        size = instruction.function.module.layout.store_size(instruction.element_type)
        kind: Kind = "read" if opcode == "load" else "write" if opcode == "store" else "atomic"
        site, address = access(kind, instruction, int(opcode == "store"), size, opcode)
        site.alignment = instruction.alignment or 1
        if isinstance(instruction.element_type, ir.VectorType):
            site.vector_length = instruction.element_type.count
        if opcode == "load":
            site.is_non_coherent = _is_from_ldg(instruction)
        else:
            site.value = operand(instruction, 0 if opcode == "store" else -1)
        if opcode == "cmpxchg":
            site.update = "cmpxchg"
            site.result = lambda builder: builder.extract(instruction.value, 0)
            site.fallback = partial(_exchange_with_zero, instruction)
        elif opcode != "store":
            site.result = lambda _: instruction.value
        if opcode == "atomicrmw":
            name = next(flag for flag in instruction.flags if flag != "volatile")
            site.operation, site.update = f"atomicrmw.{name}", cast(Update, name)
    if site.kind == "atomic" and _is_from_cuda_function(instruction):
        site.ordering, site.scope = "relaxed", "device"
    elif instruction.ordering:
        site.ordering = _ORDERINGS[instruction.ordering]
        site.scope = _SCOPES.get((instruction.scope or "").removesuffix("-one-as"), "system")
    elif "volatile" in instruction.flags:
        site.ordering = "volatile"
    return site, address


def _exchange_with_zero(exchange: ir.Instruction, _: Verdicts, builder: ir.Builder) -> ir.Value:
    """Stands in for `cmpxchg`. It succeeds if zero was expected, so that a retry loop ends."""
    expected = exchange.operands[1]
    succeeds = builder.compare("eq", expected, ir.Value(expected.type, "zeroinitializer"))
    return builder.emit(
        f"insertvalue {exchange.type} zeroinitializer, {succeeds}, 1", exchange.type
    )


def _is_from_ldg(load: ir.Instruction) -> bool:
    """Returns whether it is `__ldg`, which clang spells as an invariant load from global memory."""
    is_nvvm = address_spaces.of(load.function.module).family == "nvvm"
    is_global = load.operands[0].type == ir.PointerType(1)
    return is_nvvm and is_global and "invariant.load" in load.metadata


def _is_from_cuda_function(atomic: ir.Instruction) -> bool:
    """Returns whether it is `atomicAdd` or its kin, which clang orders more strongly than CUDA."""
    return any(frame.file.endswith("__clang_cuda_device_functions.h") for frame in atomic.stack[:1])


def memory_intrinsic(call: ir.Instruction, callee: str) -> Iterator[tuple[Site, ir.Value]]:
    """Yields the sites of `memcpy`, `memmove` and `memset`, and nothing for other intrinsics."""
    operation = callee.split(".")[1]
    takes_pointer = operation == "x86" and any(each.type == ir.PTR for each in call.arguments)
    if operation in ("masked", "vp") or (takes_pointer and "flush" not in callee):
        raise Undecodable(callee)
    if operation not in ("memcpy", "memmove", "memset"):
        return
    size = call.arguments[2].as_int
    parts: list[tuple[Kind, int]] = [("read", 1), ("write", 0)]
    found: list[tuple[Site, ir.Value]] = []
    for kind, index in parts[operation == "memset" :]:
        site, address = access(kind, call, index, size, operation, _alignment(call, index))
        found.append((site, address))
        site.transfer = "fill" if operation == "memset" else "copy"
        if size is None:
            site.length = lambda builder: builder.convert(call.arguments[2], ir.I64)
        if operation == "memset":
            site.value = _repeated(call, size)
        elif size:
            site.value = _leading_bytes(call, 1, size) if kind == "write" else None
            site.result = _leading_bytes(call, 0, size) if kind == "read" else None
    if operation != "memset":
        (read, _), (write, _) = found
        read.fallback = partial(fill_destination, read, write)
    yield from found


def fill_destination(read: Site, write: Site, verdicts: Verdicts, builder: ir.Builder) -> None:
    """Stands in for a copy: where only its source is refused, it writes zeros."""
    if read not in verdicts:
        return
    assert write.address
    is_intrinsic = write.transfer == "copy"
    fills = None if is_intrinsic else builder.binary("xor", verdicts[read], 1)
    if write in verdicts:
        fills = builder.binary("and", fills, verdicts[write]) if fills else verdicts[write]
    with builder.when(fills) as at:
        destination = write.instruction.arguments[0] if is_intrinsic else write.address(at)
        _fill(at, destination, write.build_size(at), write.alignment)


def _fill(builder: ir.Builder, destination: ir.Value, size: ir.Value, alignment: int) -> None:
    assert isinstance(destination.type, ir.PointerType)
    arguments = [destination, ir.Value.integer(ir.I8, 0), size, ir.Value.integer(ir.I1, 0)]
    name = f"llvm.memset.p{destination.type.address_space}.i64"
    builder.module.declare(name, ir.FunctionType(ir.VOID, tuple(each.type for each in arguments)))
    pointer = f"{destination.type} align {alignment} {destination.text}"
    builder.emit(f"call void @{name}({pointer}, {', '.join(map(str, arguments[1:]))})")


def branch(jump: ir.Instruction) -> Site:
    """Makes a branch's site. Its ways are its distinct successors: for `br`, 0 if true."""

    def way(builder: ir.Builder) -> ir.Value:
        condition, *others = jump.operands
        if jump.opcode == "br":
            return builder.convert(builder.binary("xor", condition, 1), ir.I32)
        ways = list(dict.fromkeys(others[::2]))
        taken = ir.Value.integer(ir.I32, 0)
        for case, label in zip(others[1::2], others[2::2], strict=True):
            number = ir.Value.integer(ir.I32, ways.index(label))
            taken = builder.select(builder.compare("eq", condition, case), number, taken)
        return taken

    site = Site("branch", jump, jump.opcode, value=way)
    test = jump.function.definition(jump.operands[0])
    if test and test.block and not (jump.stack and jump.stack[0].line):
        site.stack = test.stack or site.stack
    return site


def by_value_arguments(call: ir.Instruction) -> Iterator[tuple[Site, ir.Value]]:
    """Yields a read for each struct that a call passes by value."""
    structs: dict[Site, int] = {}

    def call_with_zeros(verdicts: Verdicts, builder: ir.Builder) -> ir.Value | None:
        pointers = {}
        for site, allowed in verdicts.items():
            given = call.arguments[structs[site]]
            bytes = ir.ArrayType(site.size or 0, ir.I8)
            zeros = builder.alloca(bytes, _alignment(call, structs[site]))
            _fill(builder, zeros, site.build_size(builder), 1)
            pointers[site] = builder.select(allowed, given, builder.convert(zeros, given.type))
        again = builder.repeat(call)
        for site, chosen in pointers.items():
            again.set_operand(structs[site], chosen)
        return again.value if again.reference else None

    if "byval(" in call.text:
        for index in range(len(call.arguments)):
            if passed := _as_parameter(call, index).by_value:
                size = call.function.module.layout.size(passed)
                site, address = access("read", call, index, size, "byval")
                site.transfer, site.fallback, structs[site] = "argument", call_with_zeros, index
                yield site, address


def _alignment(call: ir.Instruction, index: int) -> int:
    return _as_parameter(call, index).alignment or 1


def _as_parameter(call: ir.Instruction, index: int) -> ir.Parameter:
    return ir.Parameter(ir.PTR, "", tuple(call.argument_attributes[index]))


def _repeated(memset: ir.Instruction, size: int | None) -> Operand:
    if _lacks_odd_integers(memset):
        bytes = ir.ArrayType(min(size or 1, _LARGEST_VALUE), ir.I8)
        return lambda builder: builder.aggregate(bytes, [memset.arguments[1]] * bytes.count)
    type = ir.IntType(8 * min(size or 1, _LARGEST_VALUE))
    ones = ir.Value.integer(type, int.from_bytes(b"\1" * (type.bits // 8)))
    return lambda builder: builder.binary("mul", builder.convert(memset.arguments[1], type), ones)


def _leading_bytes(copy: ir.Instruction, index: int, size: int) -> Operand:
    if _lacks_odd_integers(copy):
        bytes = ir.ArrayType(min(size, _LARGEST_VALUE), ir.I8)

        def gather(builder: ir.Builder) -> ir.Value:
            places = (builder.offset(copy.arguments[index], n) for n in range(bytes.count))
            return builder.aggregate(bytes, [builder.load(ir.I8, place) for place in places])

        return gather
    type = ir.IntType(8 * min(size, _LARGEST_VALUE))
    return lambda builder: builder.emit(
        f"load {type}, {copy.arguments[index]}, align {_alignment(copy, index)}", type
    )


def _lacks_odd_integers(instruction: ir.Instruction) -> bool:
    """Returns whether the target is SPIR-V, which has only integers of 8, 16, 32 and 64 bits."""
    return address_spaces.of(instruction.function.module) is address_spaces.SPIR
