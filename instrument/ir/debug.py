"""Metadata nodes, and the source locations that they describe."""

from __future__ import annotations

import os
from dataclasses import dataclass

from instrument.ir.reader import Reader
from instrument.ir.values import unquote


@dataclass(frozen=True)
class Frame:
    """One level of an inlined call stack."""

    file: str
    line: int
    column: int
    function: str


@dataclass(frozen=True)
class Node:
    """A metadata node: `!DIFile(filename: "a.cu")` has a kind and fields, and a tuple has items."""

    kind: str
    fields: dict[str, str]
    items: tuple[str, ...]

    def string(self, field: str) -> str:
        return unquote(self.fields.get(field, '""')).decode(errors="surrogateescape")


class Metadata:
    """A module's metadata, by reference: `!12`, or a name such as `!llvm.module.flags`."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._nodes: dict[str, Node] = {}
        self._stacks: dict[str, tuple[Frame, ...]] = {}
        self._added: dict[str, str] = {}
        self._next_number = 0

    def __contains__(self, reference: str) -> bool:
        return reference in self._texts

    def __getitem__(self, reference: str) -> Node:
        if reference not in self._nodes:
            self._nodes[reference] = _parse_node(self._texts[reference])
        return self._nodes[reference]

    def __setitem__(self, reference: str, text: str) -> None:
        self._texts[reference] = text
        self._nodes.pop(reference, None)
        if reference[1:].isdigit():
            self._next_number = max(self._next_number, int(reference[1:]) + 1)

    def text(self, reference: str) -> str:
        return self._texts[reference]

    def references(self) -> list[str]:
        return list(self._texts)

    def add(self, text: str) -> str:
        """Adds a node, given as text, and returns its reference."""
        if text.startswith("distinct") or text not in self._added:
            self._added[text] = f"!{self._next_number}"
            self[self._added[text]] = text
        return self._added[text]

    def append(self, name: str, text: str) -> None:
        """Adds a node to a named list, such as `!llvm.module.flags`."""
        items = self[name].items if name in self else ()
        self[name] = f"!{{{', '.join([*items, self.add(text)])}}}"

    def listed(self, name: str) -> list[Node]:
        """Returns the nodes of a named list."""
        return [self[item] for item in self[name].items] if name in self else []

    def stack(self, reference: str) -> tuple[Frame, ...]:
        """Returns the frames of a location or subprogram, innermost first."""
        if reference not in self._stacks:
            node = self[reference]
            scope = self[node.fields["scope"]] if node.kind == "DILocation" else node
            file = self[scope.fields["file"]] if "file" in scope.fields else Node("", {}, ())
            while scope.kind != "DISubprogram":
                scope = self[scope.fields["scope"]]
            frame = Frame(
                os.path.normpath(os.path.join(file.string("directory"), file.string("filename"))),
                int(node.fields.get("line", 0)),
                int(node.fields.get("column", 0)),
                scope.string("name"),
            )
            outer = node.fields.get("inlinedAt")
            self._stacks[reference] = (frame, *(self.stack(outer) if outer else ()))
        return self._stacks[reference]


def _parse_node(text: str) -> Node:
    reader = Reader(text)
    reader.accept("distinct")
    kind = reader.take()[1:]
    reader.take()
    fields, items = {}, []
    while reader.peek() not in (")", "}"):
        key = None
        if reader.peek(1) == ":":
            key = reader.take()
            reader.take()
        start = reader.position
        while reader.peek() not in (",", ")", "}"):
            reader.skip_group()
        if key:
            fields[key] = reader.text_from(start)
        else:
            items.append(reader.text_from(start))
        reader.accept(",")
    return Node(kind, fields, tuple(items))
