"""A module: a lossless, lazily decoded model of LLVM's printed form."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from instrument.ir.debug import Metadata
from instrument.ir.function import Function
from instrument.ir.instruction import Instruction
from instrument.ir.layout import Layout
from instrument.ir.reader import NAME, IRSyntaxError, Reader, substitute, symbols_in
from instrument.ir.types import PTR, FunctionType
from instrument.ir.values import Value, quote, spell, unquote
from instrument.ir.variable import Variable, elements

LIFTED, OPTIMISED = "!instrument.lifted", "!instrument.optimised"
TAKES_TENSORS = "!instrument.tensors"
_KEEPERS = ("llvm.", "__clang_gpu_used")
_NAMED_TYPE = re.compile(rf"(%{NAME}) = type (.*)")
_PROPERTY = re.compile(r'(source_filename|target datalayout|target triple) = (".*")')
_ATTRIBUTE_GROUP = re.compile(r"attributes (#\d+) = \{(.*)\}")
_METADATA_REFERENCE = re.compile(r'"[^"]*"|!\d+')
_LOCAL_SCOPES = (
    *("DILocation", "DILexicalBlock", "DILexicalBlockFile", "DILocalVariable", "DILabel"),
    *("DIAssignID", ""),
)


class Module:
    """An LLVM module, made from its printed form; `str(module)` gives that back, with any edits."""

    def __init__(self, text: str) -> None:
        self.metadata = Metadata()
        self._lines: list[str | Function | Variable] = []
        self._symbols: dict[str, Function | Variable] = {}
        self._properties: dict[str, str] = {}
        self._named_types: dict[str, str] = {}
        self._group_texts: dict[str, str] = {}
        self._groups: dict[str, list[str]] = {}
        self._new_groups: dict[str, str] = {}
        self._strings: dict[bytes, Value] = {}
        self._last_suffix = 0
        position = 0
        while position < len(text):
            closer = "\n}" if text.startswith("define ", position) else ""
            end = text.find(closer + "\n", position)
            if end < 0 and closer and not text.endswith(closer):
                raise IRSyntaxError(f"a function has no end: {text[position : position + 100]}")
            end = len(text) if end < 0 else end + len(closer)
            self._add_item(text[position:end])
            position = end + 1

    def _add_item(self, text: str) -> None:
        item: str | Function | Variable = text
        if text.startswith("!"):
            item, _, definition = text.partition(" = ")
            self.metadata[item] = definition
        elif text.startswith(("define ", "declare ")):
            item = Function(self, text)
        elif text.startswith("@"):
            item = Variable(text)
        elif found := _NAMED_TYPE.match(text):
            self._named_types[found[1]] = found[2]
        elif found := _ATTRIBUTE_GROUP.match(text):
            self._group_texts[found[1]] = found[2]
        elif found := _PROPERTY.match(text):
            self._properties[found[1]] = unquote(found[2]).decode(errors="surrogateescape")
        if not isinstance(item, str):
            self._symbols[item.name] = item
        self._lines.append(item)

    def __str__(self) -> str:
        printed, unprinted = [], dict.fromkeys(self.metadata.references())
        for item in self._lines:
            if not isinstance(item, str):
                if self._symbols.get(item.name) is item:
                    printed.append(str(item))
            elif item in unprinted:
                del unprinted[item]
                printed.append(f"{item} = {self.metadata.text(item)}")
            else:
                printed.append(item)
        printed += (f"{reference} = {self.metadata.text(reference)}" for reference in unprinted)
        return "\n".join([*printed, ""])

    @property
    def source_filename(self) -> str:
        return self._properties.get("source_filename", "")

    @property
    def triple(self) -> str:
        return self._properties.get("target triple", "")

    @property
    def data_layout(self) -> str:
        return self._properties.get("target datalayout", "")

    def retarget(self, triple: str, data_layout: str) -> None:
        self._lines = [
            line for line in self._lines if not (isinstance(line, str) and line[:7] == "target ")
        ]
        for key, value in (("target triple", triple), ("target datalayout", data_layout)):
            self._properties[key] = value
            self._lines.insert(0, f"{key} = {quote(value.encode())}")
        self.__dict__.pop("layout", None)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.data_layout, self._named_types)

    @property
    def functions(self) -> list[Function]:
        """Its definitions and declarations."""
        return [symbol for symbol in self._symbols.values() if isinstance(symbol, Function)]

    @property
    def definitions(self) -> list[Function]:
        """The functions that have bodies."""
        return [function for function in self.functions if not function.is_declaration]

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.definitions if function.is_kernel]

    @property
    def is_debuggable(self) -> bool:
        """Whether its debug information describes variables, and not only lines."""
        units = self.metadata.listed("!llvm.dbg.cu")
        return any(unit.fields.get("emissionKind") == "FullDebug" for unit in units)

    @property
    def is_lifted(self) -> bool:
        """Whether it was lifted from assembly, and so has no types."""
        return LIFTED in self.metadata

    @property
    def takes_tensors(self) -> bool:
        """Whether a Python program loaded it, so that its kernels may be given views of tensors."""
        return TAKES_TENSORS in self.metadata

    @property
    def was_optimised(self) -> bool:
        """Whether it was lifted from what another compiler had optimised."""
        return OPTIMISED in self.metadata

    @property
    def child_kernels(self) -> list[Function]:
        """The kernels that device code names, and so may launch."""
        variables = (each for each in self.variables if not each.name.startswith(_KEEPERS))
        named = {name for each in variables for name in each.mentioned_symbols()}
        named.update(*(function.mentioned_symbols() for function in self.definitions))
        return [kernel for kernel in self.kernels if kernel.name in named]

    @property
    def variables(self) -> list[Variable]:
        return [symbol for symbol in self._symbols.values() if isinstance(symbol, Variable)]

    def function(self, name: str | None) -> Function | None:
        symbol = self._symbols.get(name or "")
        return symbol if isinstance(symbol, Function) else None

    def variable(self, name: str | None) -> Variable | None:
        symbol = self._symbols.get(name or "")
        return symbol if isinstance(symbol, Variable) else None

    def calls_to(self, names: Iterable[str]) -> list[Instruction]:
        """Returns the direct calls of these functions, decoding only the bodies that name one."""
        present = set(filter(self.function, names))
        callers = (f for f in self.definitions if present and present & f.mentioned_symbols())
        return [call for each in callers for call in each.instructions if call.callee in present]

    def declare(self, name: str, type: FunctionType, attributes: Iterable[str] = ()) -> Function:
        """Returns the function of this name, declared first if there is none."""
        if existing := self.function(name):
            return existing
        parameters = str(type).removeprefix(f"{type.result} ")
        function = self.add_function(f"declare {type.result} @{spell(name)}{parameters}")
        function.attributes = list(attributes)
        return function

    def add_function(self, text: str) -> Function:
        """Adds a function, given in printed form; it replaces any of the same name."""
        function = Function(self, text.strip())
        self._put(function)
        return function

    def add_variable(self, text: str) -> Variable:
        """Adds a variable, given in printed form; it replaces any of the same name."""
        variable = Variable(text.strip())
        self._put(variable)
        return variable

    def _put(self, symbol: Function | Variable) -> None:
        old = self._symbols.get(symbol.name)
        self._symbols[symbol.name] = symbol
        if old and symbol.name.isdigit():  # numbered symbols must stay in order
            self._lines[self._lines.index(old)] = symbol
        else:
            self._lines.append(symbol)

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._symbols:
            self._last_suffix += 1
            name = f"{stem}_{self._last_suffix}"
        return name

    def add_string(self, data: bytes) -> Value:
        """Returns the address of a constant that holds `data` and a final zero."""
        if data not in self._strings:
            self._strings[data] = self.add_variable(
                f"@{self.unused_name('__string')} = private unnamed_addr constant "
                f"[{len(data) + 1} x i8] c{quote(data + bytes(1))}"
            ).value
        return self._strings[data]

    def erase(self, symbol: Function | Variable) -> None:
        del self._symbols[symbol.name]

    def replace_symbols(self, replacements: dict[str, str]) -> None:
        """Replaces every use of each named function or variable with a constant's text."""
        spelled = {"@" + spell(name): text for name, text in replacements.items()}
        for function in self.definitions:
            if not function.mentioned_symbols().isdisjoint(replacements):
                for instruction in function.instructions:
                    if not spelled.keys().isdisjoint(symbols_in(instruction.text, "@")):
                        instruction.text = substitute(instruction.text, spelled)
                    records = instruction.debug_records
                    instruction.debug_records = tuple(substitute(r, spelled) for r in records)
        for variable in self.variables:
            if not variable.mentioned_symbols().isdisjoint(replacements):
                name, equals, rest = str(variable).partition(" = ")
                self.add_variable(name + equals + substitute(rest, spelled))
        for reference in self.metadata.references():
            if "@" in (text := self.metadata.text(reference)):
                self.metadata[reference] = substitute(text, spelled)

    def keep(self, symbols: Iterable[Function | Variable]) -> None:
        """Stops the optimiser from removing these, by listing them in `llvm.compiler.used`."""
        used = self.variable("llvm.compiler.used")
        kept = elements(used.initializer) if used and used.initializer else []
        type = kept[0].type if kept else PTR
        for address in (symbol.value for symbol in symbols):
            cast = Value(type, f"addrspacecast ({address} to {type})")
            kept.append(address if address.type == type else cast)
        if kept:
            self.add_variable(
                f"@llvm.compiler.used = appending global [{len(kept)} x {type}] "
                f'[{", ".join(map(str, kept))}], section "llvm.metadata"'
            )

    def clone(self, function: Function, name: str) -> Function:
        """Adds a copy of a function, with debug information of its own."""
        suffix = tuple(word for word in function.signature.suffix if not word.startswith("comdat"))
        header = function._print_header(name, replace(function.signature, suffix=suffix))
        text = header + "\n" + str(function).partition("\n")[2]
        if function.subprogram:
            text = self._copy_local_metadata(text, function.subprogram)
        return self.add_function(text)

    def _copy_local_metadata(self, text: str, subprogram: str) -> str:
        """Gives `text` copies of the nodes that lead to `subprogram`."""
        referrers: dict[str, list[str]] = {}
        pending = [found for found in _METADATA_REFERENCE.findall(text) if found[0] == "!"]
        seen = set(pending)
        while pending:
            reference = pending.pop()
            node = self.metadata.text(reference)
            kind = node.removeprefix("distinct ")[1:].partition("(")[0]
            if reference == subprogram or kind in _LOCAL_SCOPES or kind[0] == "{":
                for target in _METADATA_REFERENCE.findall(node):
                    if target[0] == "!":
                        referrers.setdefault(target, []).append(reference)
                        if target not in seen:
                            seen.add(target)
                            pending.append(target)
        copies, pending = {}, [subprogram]
        while pending:
            if (reference := pending.pop()) not in copies:
                copies[reference] = self.metadata.add("distinct !{}")
                pending += referrers.get(reference, ())

        def redirect(text: str) -> str:
            return _METADATA_REFERENCE.sub(lambda found: copies.get(found[0], found[0]), text)

        for original, copy in copies.items():
            self.metadata[copy] = redirect(self.metadata.text(original))
        return redirect(text)

    def _expand_attributes(self, words: Iterable[str]) -> list[str]:
        expanded = []
        for word in words:
            if word[0] == "#" and word not in self._groups:
                self._groups[word] = Reader(self._group_texts[word]).remaining_attributes()
            expanded += self._groups.get(word, [word])
        return expanded

    def _attribute_group(self, attributes: Iterable[str]) -> str:
        text = " ".join(dict.fromkeys(attributes))
        if text and text not in self._new_groups:
            number = max((int(group[1:]) for group in self._group_texts), default=-1) + 1
            self._new_groups[text] = f"#{number}"
            self._add_item(f"attributes #{number} = {{ {text} }}")
        return self._new_groups.get(text, "")
