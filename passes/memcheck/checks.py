"""Puts a check before each access of one function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instrument import Context, Site, ir
from instrument.analysis import roots

from .alignment import required_alignment, unaligned_parts
from .conditions import Conditions
from .index_proofs import Proof, prove
from .indices import Indices, Term
from .origins import RESOLVED, Bounds, Origins
from .overflow import Overflows
from .ranges import Ranges
from .views import test_views

PROVED, DECLARED_PROVED = "__memcheck_proved", "__memcheck_declared_proved"
"""Placeholders: whether the launch proved all obligations, or those on variables and overflow."""
_KINDS = ("read", "write", "atomic")
_NULL = ir.Value(ir.PTR, "null")
_FALSE, _TRUE = ir.Value.integer(ir.I1, 0), ir.Value.integer(ir.I1, 1)


@dataclass
class _Check:
    site: Site
    address: ir.Value
    length: ir.Value
    bounds: Bounds
    roots: set[ir.Value]
    alignment: int
    is_declared: bool
    """Whether its object is a variable, as opposed to an allocation."""
    predicate: ir.Value | None
    terms: list[Term]
    """Its address, and any address that it writes."""
    is_provable: bool = False
    is_alignment_provable: bool = False

    @property
    def is_expected_to_hold(self) -> bool:
        """Whether its obligation is seldom false.

        If such a obligation fails, the slowest variant runs. A mask often hides why one holds.
        """
        return self.is_declared and (not self.predicate or self.site.transfer == "tile")

    @property
    def is_of_barrier(self) -> bool:
        """Whether it checks an `mbarrier`, at which threads would hang if it were skipped."""
        return bool(self.site.mbarrier) and self.site.address is self.site.mbarrier


class FunctionChecks:
    """The checks of one function's accesses, and the obligations that let a launch omit them."""

    def __init__(self, function: ir.Function, origins: Origins, context: Context) -> None:
        self._function, self._origins, self._context = function, origins, context
        self._checks: list[_Check] = []
        self._placeholders: dict[str, ir.Value] = {}
        self.proofs: dict[Term, Proof] = {}
        """The index arithmetic that a launch can show not to overflow."""

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self._function, self._origins.leaves)

    @property
    def addresses(self) -> list[Term]:
        return [term for check in self._checks for term in check.terms]

    def collect(self, sites: Sequence[Site], indices: Indices) -> None:
        for site in sites:
            assert site.address
            builder = site.before()
            # All blocks of a cluster lay their shared memory out alike.
            address = (site.own_address or site.address)(builder)
            bounds = self._origins.bounds(address)
            found = set(roots(self._function, address, through_mapa=True))
            alignment = required_alignment(site, found)
            is_declared = all(map(self._origins.extent, found))
            length = site.build_size(builder)
            predicate = site.predicate(builder) if site.predicate else None
            terms = [indices.add(self._function, address, may_be_large=not is_declared)]
            if handed := _address_handed_on(site):
                terms.append(indices.add(self._function, handed, may_be_large=True))
            check = _Check(
                site, address, length, bounds, found, alignment, is_declared, predicate, terms
            )
            if handed or not self._is_plainly_safe(check):
                self._checks.append(check)

    def add_late_use(self, site: Site, has_ended: ir.Value, description: ir.Value) -> None:
        """Checks a variable whose scope has ended, as an object with no room."""
        builder, zero = site.before(), ir.Value.integer(ir.I64, 0)
        length = site.build_size(builder)
        bounds = Bounds(zero, builder.select(has_ended, zero, length), description)
        self._checks.append(_Check(site, _NULL, length, bounds, set(), 1, True, None, []))

    def _is_plainly_safe(self, check: _Check) -> bool:
        offset, size, length = check.bounds.offset.as_int, check.bounds.size.as_int, check.site.size
        if offset is None or size is None or length is None:
            return False
        is_aligned = offset % check.alignment == 0 and self._is_root_aligned(check)
        return 0 <= offset <= size - length and is_aligned

    def _is_root_aligned(self, check: _Check) -> bool:
        extents = map(self._origins.extent, check.roots)
        return check.site.space in ("local", "param") or all(
            extent and extent[1] >= check.alignment for extent in extents
        )

    def simplify(self) -> None:
        replaced = self._origins.simplify()
        for check in self._checks:
            check.bounds = Bounds(*(replaced.get(each, each) for each in check.bounds.values))

    def plan(self) -> dict[str, Any]:
        """Returns what the host must work out at each launch, and marks the provable checks."""
        ranges = Ranges(self.conditions)
        alignments = [1] * len(self._origins.arguments)
        obligations: dict[tuple[int, ...], int] = {}
        # The optimiser does better with local arrays, by unrolling the loops over them.
        # A barrier's check is cheap, and its obligation could spoil the proof of all the others.
        checks = [c for c in self._checks if c.site.space != "local" and not c.is_of_barrier]
        for check in checks:
            block = check.site.instruction.block
            assert block
            wanted = check.bounds.offset, check.length, check.bounds.size
            found = [each for value in wanted if (each := ranges.at(value, block, check.predicate))]
            if len(found) == len(wanted):
                check.is_provable = True
                check.is_alignment_provable = self._plan_alignment(check, alignments)
                alignment = check.alignment if check.is_alignment_provable else 1
                obligation = *(each.index for each in found), alignment, check.is_expected_to_hold
                obligations.setdefault(obligation, check.site.index)
            elif starts := self._starts_that_align(check):
                check.is_alignment_provable = self._plan_alignment(check, alignments)
                for start in starts if check.is_alignment_provable else ():
                    triple = ranges.as_aligned(start, check.alignment)
                    obligation = *(each.index for each in triple), 1, False
                    obligations.setdefault(obligation, check.site.index)
        accesses = (
            (term, check.site, check.is_provable and check.is_expected_to_hold)
            for check in checks
            for term in check.terms
        )
        self.proofs = prove(accesses, ranges)
        for proof in self.proofs.values():
            for triple in proof.obligations:
                obligation = *(each.index for each in triple), 1, proof.is_expected_to_hold
                obligations.setdefault(obligation, proof.site.index)
        nodes, numbers = ranges.graph.needed_by(
            [n for obligation in obligations for n in obligation[:3]]
        )
        uses: list[list[_Check]] = [[] for _ in alignments]
        for check in self._checks:
            for argument in self._arguments_of(check):
                uses[argument].append(check)
        return {
            "parameters": len(self._function.parameters),
            "pointers": [
                [argument.index, argument.offset, alignment, *_summary(own)]
                for argument, alignment, own in zip(
                    self._origins.arguments, alignments, uses, strict=True
                )
            ],
            "nodes": nodes,
            "has_unproved_writes": any(
                each.site.kind != "read" and not each.is_provable for own in uses for each in own
            ),
            "has_masks": any(each.predicate and each.is_provable for each in self._checks),
            "obligations": [
                [*(numbers[n] for n in obligation[:3]), *obligation[3:], site]
                for obligation, site in obligations.items()
            ],
        }

    def _arguments_of(self, check: _Check) -> list[int]:
        found = map(self._origins.argument_of, check.roots)
        return sorted({each for each in found if each is not None})

    def _starts_that_align(self, check: _Check) -> list[ir.Value]:
        """Returns where arguments stand in their objects, if only that can misalign an access."""
        if check.alignment == 1 or any(map(self._origins.extent, check.roots)):
            return []
        parts = unaligned_parts(self._function, check.bounds.offset, check.alignment)
        leaves = (self._origins.leaves.get(each, ("",)) for each in parts)
        return parts if all(leaf[0] == "start" for leaf in leaves) else []

    def _plan_alignment(self, check: _Check, alignments: list[int]) -> bool:
        """Returns whether an aligned offset will do, asking the host for an aligned start."""
        if self._is_root_aligned(check):
            return True
        arguments = [self._origins.argument_of(root) for root in check.roots]
        for argument in arguments:
            if argument is not None:
                alignments[argument] = max(alignments[argument], check.alignment)
        return None not in arguments

    def verdicts(self, overflows: Overflows) -> list[tuple[Site, ir.Value]]:
        """Calls the check of each access, and gives what says whether it may go ahead."""
        called = [(check, self._call(check, overflows)) for check in self._checks]
        return [(check.site, allowed) for check, allowed in called if not check.is_of_barrier]

    def proof_of(self, term: Term) -> ir.Value | None:
        if not (proof := self.proofs.get(term)):
            return None
        return self._placeholder(DECLARED_PROVED if proof.is_expected_to_hold else PROVED)

    def _placeholder(self, name: str) -> ir.Value:
        if name not in self._placeholders:
            self._placeholders[name] = self._origins.entry.call(name, [], ir.I1)
        return self._placeholders[name]

    def _call(self, check: _Check, overflows: Overflows) -> ir.Value:
        site, builder = check.site, check.site.before()
        # A finding names a variable by its offset. Showing the address too would cost registers,
        # and would keep a stack slot or parameter out of them.
        address = _NULL if check.is_declared else check.address
        by_offset = (check.is_declared or site.space != "local") and self._is_root_aligned(check)
        position = check.bounds.offset if by_offset else builder.convert(check.address, ir.I64)

        proof = DECLARED_PROVED if check.is_expected_to_hold else PROVED
        proved = self._placeholder(proof) if check.is_provable else _FALSE
        slots = _NULL
        if check.is_declared:
            is_certain = _TRUE
        elif all(map(self._origins.is_direct, check.roots)):
            is_certain = self._placeholder(RESOLVED)
        else:
            is_certain, slots = _FALSE, self._origins.slots
        overflow = overflows.of(builder, check.terms)
        is_aligned = self._placeholder(proof) if check.is_alignment_provable else _FALSE
        conditions = check.predicate or _TRUE, is_certain, proved, is_aligned, *overflow[:2]
        number = self._context.site_number(site, builder)
        description = ir.Value.integer(ir.I32, _KINDS.index(site.kind) | check.alignment << 8)
        arguments = [
            *(number, description, address, check.length, *check.bounds.values, position, slots),
            *(*conditions, overflow.wanted, overflow.description),
        ]
        allowed = builder.call("__memcheck_check", arguments, ir.I1)
        if site.kind != "read" and not check.is_declared and self._function.module.takes_tensors:
            access = number, description, check.length
            is_made = builder.binary("and", allowed, check.predicate or _TRUE)
            given = self._arguments_of(check)
            test_views(builder, self._origins, given, check.bounds, access, is_made)
        return allowed


def _summary(checks: Sequence[_Check]) -> tuple[int, bool]:
    """Returns the site of the first access through a pointer, or -1, and whether any writes."""
    return checks[0].site.index if checks else -1, any(c.site.kind != "read" for c in checks)


def _address_handed_on(site: Site) -> ir.Value | None:
    """Returns the pointer that a site writes to global memory, for cuBLAS or others to use."""
    store = site.instruction
    is_handed_on = store.opcode == "store" and site.space == "global"
    return store.operands[0] if is_handed_on and store.element_type == ir.PTR else None
