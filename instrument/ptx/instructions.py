"""The table of PTX's instructions: what each does besides computing, and with which operands.

Both finding sites and translating to IR read it, for inline PTX and for NVVM's intrinsics alike.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from instrument.ptx.syntax import Group, Memory, Operand, Operation, Statement

STATE_SPACES = ("global", "shared", "local", "const", "param")
_VECTOR_LENGTHS = {"v2": 2, "v4": 4, "v8": 8}
_MATRIX_ROWS = {"m8n8": 8, "m8n16": 8, "m16n8": 8, "m16n16": 16}
_MATRIX_COUNTS = {"x2": 2, "x4": 4}
_UPDATES = {
    **{name: name for name in ("add", "and", "or", "xor", "min", "max")},
    "exch": "xchg",
    "cas": "cmpxchg",
    "inc": "uinc_wrap",
    "dec": "udec_wrap",
}


@dataclass(frozen=True)
class PtxType:
    """A type modifier, such as `u32` or `f16x2`."""

    element: str
    """Its name without the `x2` of a packed type."""
    element_bits: int
    count: int = 1

    @property
    def bits(self) -> int:
        return self.element_bits * self.count

    @property
    def signed(self) -> bool:
        return self.element[0] == "s"

    @property
    def is_real(self) -> bool:
        return self.element.startswith(("f", "bf", "tf", "e"))


_ELEMENT_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "pred": 1,
    "b128": 128,
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "tf32": 32,
    "f64": 64,
}
TYPES = {name: PtxType(name, bits) for name, bits in _ELEMENT_BITS.items()}
TYPES |= {f"{name}x2": PtxType(name, 16, 2) for name in ("f16", "bf16", "s16", "u16")}
TYPES |= {f"{name}x2": PtxType(name, 8, 2) for name in ("e4m3", "e5m2")}
PRED, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]


@dataclass(frozen=True)
class Access:
    """One memory operand of an instruction. `address` to `size` are positions of operands."""

    kind: Literal["read", "write", "atomic"]
    address: int
    value: int | None = None
    result: int | None = None
    size: int | None = None
    """The operand that counts the bytes. Without one, the type and vector modifiers do."""
    space: int = 0
    """The index of this operand's state space, among those that the mnemonic names."""
    alignment: int | None = None
    """The alignment defaults to the size; or for a copy, to the size of its destination."""


Category = Literal[
    "compute", "hint", "jump", "exit", "barrier", "mbarrier", "warp", "fence",
    "access", "matrix", "async_copy", "bulk", "opaque",
]  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """A row of the table."""

    category: Category
    accesses: tuple[Access, ...] = ()
    has_destination: bool = True
    """Whether it writes its first operand, if that is not an address."""


_LOAD = Entry("access", (Access("read", 1, result=0),))
_STORE = Entry("access", (Access("write", 0, value=1),))
_REDUCTION = Entry("access", (Access("atomic", 0, value=1),))
_SMALL_COPY = Entry("async_copy", (Access("read", 1, size=2, space=1), Access("write", 0, size=2)))
_BULK_READ = Access("read", 1, size=2, space=1, alignment=16)
_HINT = Entry("hint", has_destination=False)
_COMPUTE = Entry("compute")

# The longest prefix of a mnemonic that stands here decides. Any other instruction only computes.
_TABLE: dict[str, Entry] = {
    **dict.fromkeys(("ld", "ldu", "multimem.ld_reduce"), _LOAD),
    **dict.fromkeys(("st", "multimem.st"), _STORE),
    **dict.fromkeys(("red", "multimem.red"), _REDUCTION),
    "atom": Entry("access", (Access("atomic", 1, value=2, result=0),)),
    "clusterlaunchcontrol.try_cancel": Entry("access", (Access("write", 0),)),
    "ldmatrix": Entry("matrix", (Access("read", 1, alignment=16),)),
    "stmatrix": Entry("matrix", (Access("write", 0, alignment=16),)),
    **dict.fromkeys(("cp.async.ca", "cp.async.cg"), _SMALL_COPY),
    "cp.async.bulk": Entry("bulk", (_BULK_READ, Access("write", 0, size=2, alignment=16))),
    "cp.reduce.async.bulk": Entry("bulk", (_BULK_READ, Access("atomic", 0, size=2, alignment=16))),
    "st.bulk": Entry("bulk", (Access("write", 0, size=1, alignment=8),)),
    **dict.fromkeys(("bar", "barrier"), Entry("barrier", has_destination=False)),
    **dict.fromkeys(("mbarrier", "cp.async.mbarrier"), Entry("mbarrier")),
    **dict.fromkeys(("shfl", "vote", "match", "redux", "elect"), Entry("warp")),
    "bar.warp": Entry("warp", has_destination=False),
    **dict.fromkeys(("membar", "fence"), Entry("fence")),
    **dict.fromkeys(("bra", "brx", "ret"), Entry("jump", has_destination=False)),
    "exit": Entry("exit"),
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority", "discard", "nanosleep"), _HINT),
    **dict.fromkeys(("cp.async.wait_group", "cp.async.bulk.prefetch"), _HINT),
    **dict.fromkeys(("cp.async.bulk.commit_group", "cp.async.bulk.wait_group"), _HINT),
    **dict.fromkeys(("createpolicy", "txq", "suq"), Entry("hint")),
    # These touch memory through descriptors or other code.
    **dict.fromkeys(("wgmma.mma_async", "tcgen05", "call"), Entry("opaque")),
    **dict.fromkeys(("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor"), Entry("opaque")),
}


def lookup(operation: Operation) -> Entry:
    """Returns an instruction's row. One that has an address but no row is opaque."""
    words = [operation.opcode, *operation.modifiers]
    for count in range(len(words), 0, -1):
        if entry := _TABLE.get(".".join(words[:count])):
            return entry
    return Entry("opaque") if addresses(operation) else _COMPUTE


def addresses(operation: Operation) -> list[Memory]:
    return [each for each in operation.operands if isinstance(each, Memory)]


def destinations(operation: Operation) -> tuple[Operand, ...]:
    """Returns the registers that an instruction writes."""
    first = operation.operands[:1]
    writes = lookup(operation).has_destination or "red" in operation.modifiers
    if not (first and writes) or isinstance(first[0], Memory):
        return ()
    return first[0].items if isinstance(first[0], Group) else first


def written_by(statements: Iterable[Statement]) -> set[Operand]:
    return {each for s in statements if isinstance(s, Operation) for each in destinations(s)}


def types(operation: Operation) -> list[PtxType]:
    """Returns the types that it names, of which the last is that of the sources."""
    return [TYPES[name] for name in operation.modifiers if name in TYPES]


def vector_length(operation: Operation) -> int:
    return max((_VECTOR_LENGTHS.get(name, 1) for name in operation.modifiers), default=1)


def state_spaces(operation: Operation) -> list[str]:
    """Returns the spaces that it names, such as `shared::cta`; a copy's destination is first."""
    return [name for name in operation.modifiers if name.partition("::")[0] in STATE_SPACES]


def atomic_update(operation: Operation) -> str | None:
    """Returns what an atomic does, as LLVM names it: `cmpxchg`, or an operation of `atomicrmw`."""
    name = next((_UPDATES[each] for each in operation.modifiers if each in _UPDATES), None)
    if name in ("add", "min", "max") and any(type.is_real for type in types(operation)):
        return f"f{name}"
    if name in ("min", "max") and not any(type.signed for type in types(operation)):
        return f"u{name}"
    return name


def matrix_rows(operation: Operation) -> int | None:
    """Returns how many rows of 16 bytes `ldmatrix` or `stmatrix` moves, one for each lane."""
    rows = next((_MATRIX_ROWS[each] for each in operation.modifiers if each in _MATRIX_ROWS), None)
    return rows and rows * max(_MATRIX_COUNTS.get(each, 1) for each in operation.modifiers)


def source_limit(copy: Operation) -> Operand | None:
    """Returns how many bytes `cp.async` reads, or a predicate that tells it to read none."""
    has_policy = "L2::cache_hint" in copy.modifiers
    return copy.operands[3] if len(copy.operands) > 3 + has_policy else None


def member_mask(operation: Operation) -> Operand | None:
    """Returns the lanes that a warp operation names, unless it is an old form without `.sync`."""
    return operation.operands[-1] if "sync" in operation.modifiers else None


def barrier_operands(barrier: Operation) -> tuple[Operand, ...]:
    """Returns a named barrier's number, and then any count of threads."""
    return barrier.operands[1:-1] if "red" in barrier.modifiers else barrier.operands


def completes_on_mbarrier(operation: Operation) -> bool:
    """Returns whether a write reports its bytes to an `mbarrier`, which is its last address."""
    return "mbarrier::complete_tx::bytes" in operation.modifiers
