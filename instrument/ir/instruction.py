"""An instruction: its printed text, decoded when first asked about."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from instrument.ir.debug import Frame
from instrument.ir.decoder import Decoded, Span, decode
from instrument.ir.reader import NAME, IRSyntaxError, Reader, substitute
from instrument.ir.types import LABEL, Type
from instrument.ir.values import Value, unquote, unspell

if TYPE_CHECKING:
    from instrument.ir.function import Block, Function

_HEAD = re.compile(rf"\s*(?:(%{NAME}) = )?(?:(?:tail|musttail|notail) )?(\w+)")
_DIRECT_CALLEE = re.compile(rf'[^@"]*(?:%"[^"]*"[^@"]*)*@({NAME})\(')
_ATTACHMENTS = re.compile(r"(?:, ![-\w.]+ !\d+)*$")
_TERMINATORS = frozenset(
    ["ret", "br", "switch", "indirectbr", "invoke", "callbr", "resume", "unreachable"]
)
_ORDERINGS = ("unordered", "monotonic", "acquire", "release", "acq_rel", "seq_cst")


@dataclass(frozen=True)
class InlineAssembly:
    """The text and constraints of an `asm` statement."""

    template: str
    constraints: tuple[str, ...]
    has_side_effects: bool


class Instruction:
    """An instruction or constant expression. Its operands are as written, but a callee is last."""

    __slots__ = (
        *("_decoded", "_text", "block", "debug_records", "function"),
        *("next", "opcode", "previous", "reference"),
    )

    def __init__(self, function: Function, text: str) -> None:
        self.function = function
        self.block: Block | None = None
        """The block that holds it; None once it is erased, and for a constant expression."""
        self.previous: Instruction | None = None
        self.next: Instruction | None = None
        self.debug_records: tuple[str, ...] = ()
        """The `#dbg_value` lines that stand before it."""
        self._load(text)

    def _load(self, text: str) -> None:
        head = _HEAD.match(text)
        if not head:
            raise IRSyntaxError(f"not an instruction: {text.strip()[:300]}")
        self._text = text
        self._decoded: Decoded | None = None
        self.reference: str | None = head[1]
        """The `%name` of its result, if it has one."""
        self.opcode: str = head[2]

    @property
    def text(self) -> str:
        """The printed form. Assign to it to rewrite the instruction in place."""
        return self._text

    @text.setter
    def text(self, text: str) -> None:
        self.function._forget(self)
        self._load(text)
        self.function._remember(self)

    def __str__(self) -> str:
        return self._text.strip()

    def __repr__(self) -> str:
        return f"<Instruction {self}>"

    @property
    def _parts(self) -> Decoded:
        if self._decoded is None:
            self._decoded = decode(self._text, self.function.module.layout)
        return self._decoded

    @property
    def type(self) -> Type:
        return self._parts.type

    @property
    def value(self) -> Value:
        """Its result, to use as an operand."""
        if self.reference is None:
            raise ValueError(f"this instruction has no result: {self}")
        return Value(self.type, self.reference)

    @property
    def operands(self) -> Sequence[Value]:
        return self._parts.operands

    @property
    def flags(self) -> Sequence[str]:
        """Its keywords: `volatile`, `nsw`, a comparison's predicate, an atomic's operation..."""
        return self._parts.flags

    @property
    def element_type(self) -> Type | None:
        """The type that is accessed, allocated or indexed; for a call, the function's type."""
        return self._parts.element_type

    @property
    def indices(self) -> Sequence[int]:
        """The indices of `extractvalue` and `insertvalue`."""
        return self._parts.indices

    @property
    def alignment(self) -> int | None:
        return self._parts.alignment

    @property
    def ordering(self) -> str | None:
        """The memory ordering of an atomic or fence (on success, for `cmpxchg`)."""
        return next((flag for flag in self.flags if flag in _ORDERINGS), None)

    @property
    def scope(self) -> str | None:
        """The `syncscope` of an atomic or fence; None means the whole system."""
        return self._parts.scope

    @property
    def is_terminator(self) -> bool:
        return self.opcode in _TERMINATORS

    @property
    def successors(self) -> list[Block]:
        if not self.is_terminator:
            return []
        return [self.function.block(label) for label in self.operands if label.type == LABEL]

    @property
    def incoming(self) -> list[tuple[Value, Block]]:
        """A phi's values, each with the block that it comes from."""
        blocks = [self.function.block(Value(LABEL, text)) for text in self._parts.incoming_blocks]
        return list(zip(self.operands, blocks, strict=True))

    @property
    def is_call(self) -> bool:
        return self.opcode in ("call", "invoke", "callbr")

    @property
    def callee(self) -> str | None:
        """The name of the function that it calls directly."""
        if not self.is_call:
            return None
        if found := _DIRECT_CALLEE.match(self._text):
            return unspell(found[1])
        return self.operands[-1].name if self.operands[-1].is_global else None

    @property
    def arguments(self) -> Sequence[Value]:
        return self.operands[: len(self._parts.argument_spans)]

    @property
    def argument_attributes(self) -> Sequence[Sequence[str]]:
        return self._parts.argument_attributes

    def argument_alignment(self, index: int) -> int:
        """Returns the alignment that a call states for a pointer argument, or else 1."""
        words = self.argument_attributes[index]
        return next((int(word[6:]) for word in words if word.startswith("align ")), 1)

    @property
    def assembly(self) -> InlineAssembly | None:
        """The inline assembly that it runs."""
        if not self.is_call or " asm " not in self._text or self.operands[-1].text[:4] != "asm ":
            return None
        reader = Reader(self.operands[-1].text)
        words = []
        while reader.peek()[0] != '"':
            words.append(reader.take())
        template = unquote(reader.take()).decode(errors="replace")
        reader.expect(",")
        constraints = unquote(reader.take()).decode().split(",")
        return InlineAssembly(template, tuple(filter(None, constraints)), "sideeffect" in words)

    @property
    def attributes(self) -> list[str]:
        """A call's function attributes. Assign a list to change them."""
        return self.function.module._expand_attributes(self._parts.attributes)

    @attributes.setter
    def attributes(self, attributes: Iterable[str]) -> None:
        group = self.function.module._attribute_group(attributes)
        self._splice([(self._parts.attributes_span, f" {group}" if group else "")])

    @property
    def metadata(self) -> dict[str, str]:
        """Its attachments, such as `{"dbg": "!12"}`. Assign a dictionary to change them."""
        words = self._text[self._attachments_start() :].replace(",", "").split()
        return {kind[1:]: node for kind, node in zip(words[::2], words[1::2], strict=True)}

    @metadata.setter
    def metadata(self, attachments: dict[str, str]) -> None:
        tail = "".join(f", !{kind} {node}" for kind, node in attachments.items())
        self.text = self._text[: self._attachments_start()] + tail

    def _attachments_start(self) -> int:
        start = self._text.find(", !")
        while start >= 0 and not _ATTACHMENTS.match(self._text, start):
            start = self._text.find(", !", start + 1)
        return len(self._text) if start < 0 else start

    @property
    def stack(self) -> tuple[Frame, ...]:
        """Its source location and the calls that it was inlined through, innermost first."""
        location = self.metadata.get("dbg")
        return self.function.module.metadata.stack(location) if location else ()

    def set_operand(self, index: int, value: Value) -> None:
        """Replaces an operand with one of the same type."""
        if value.type != self.operands[index].type:
            raise TypeError(f"cannot replace {self.operands[index]} with {value} in: {self}")
        self._splice([(self._parts.spans[index], value.text)])

    def set_argument(self, index: int, value: Value, attributes: Iterable[str] = ()) -> None:
        """Replaces a call's argument, its type and attributes too."""
        text = " ".join([str(value.type), *attributes, value.text])
        self._splice([(self._parts.argument_spans[index], text)])

    def add_argument(self, value: Value) -> None:
        """Gives a call one more argument, at the end."""
        end = self._text.rindex(")", 0, self._parts.attributes_span[0])
        self._splice([((end, end), f", {value}" if self.arguments else str(value))])

    def add_incoming(self, value: Value, block: Block) -> None:
        """Gives a phi one more value."""
        end = self._attachments_start()
        comma = "," if self.operands else ""
        self._splice([((end, end), f"{comma} [ {value.text}, {block.label.text} ]")])

    def rename(self, replacements: dict[str, str], *, result: bool = True) -> None:
        """Replaces the `%` and `@` names that it defines or uses, as in `{"%old": "%new"}`."""
        parts = self._parts
        spans = parts.spans + parts.incoming_spans
        if self.reference and result:
            start = self._text.index("%")
            spans.append((start, start + len(self.reference)))
        self._splice(
            (span, substitute(self._text[span[0] : span[1]], replacements)) for span in spans
        )

    def _splice(self, edits: Iterable[tuple[Span, str]]) -> None:
        text = self._text
        for (start, end), replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        self.text = text

    def replace_with(self, value: Value) -> None:
        """Makes all its users use `value`, and erases it."""
        self.function.replace_uses(self.value, value)
        self.erase()

    def erase(self) -> None:
        """Removes it from its block. Anything that still uses it must go too."""
        if self.reference:
            self.function._rename_in_records(self.reference, "poison")
        if self.block:
            self.block._unlink(self)
