"""Links the symbols of PTX modules by name, and spells them and their definitions as IR."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Sequence

from instrument.ir.values import quote, spell
from instrument.ptx.declarations import NAME, Variable, excerpt
from instrument.ptx.emitter import Unsupported
from instrument.ptx.module import Function, Module
from instrument.ptx.nodes import GENERIC, SHARED, Node, constant, literal
from instrument.ptx.syntax import Number, PTXSyntaxError, parse_operands

Symbol = Function | Variable
MAX_INITIALISED_BYTES = 1 << 28

_ADDRESS_SPACES = {"global": 1, "shared": 3, "const": 4}
_COMPILERS_OWN = re.compile(r"\$str|_\$_str|__unnamed|__const_\$|__cudart_|__PRETTY_FUNCTION__")
_STRENGTHS = {"extern": 0, "common": 1, "weak": 2, "visible": 3}
_ADDRESS = re.compile(
    rf"(?:0[xX](?P<mask>[fF]{{2}}0*)\()?(?:generic\((?P<generic>{NAME})\)|(?P<name>{NAME}))"
    r"(?:\+(?P<offset>-?\d{1,18}))?(?(mask)\))"
)
_LONGEST_PADDED_STRING = 1 << 12


class Symbols:
    """The functions and variables of some modules, each with a name that no other has."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self.named: dict[str, Symbol] = {}
        self._names: dict[Symbol, str] = {}
        self._homes: dict[Variable, Module] = {}
        private: list[Symbol] = []
        for module in modules:
            self._homes |= dict.fromkeys(module.variables.values(), module)
            own: list[Symbol] = [*module.functions.values(), *module.variables.values()]
            for symbol in own:
                if not symbol.linkage:
                    private.append(symbol)
                elif self._outranks(symbol, self.named.get(symbol.name)):
                    self.named[symbol.name] = symbol
        self._names |= {symbol: name for name, symbol in self.named.items()}
        for symbol in private:
            self.add(symbol)

    @staticmethod
    def _outranks(symbol: Symbol, earlier: Symbol | None) -> bool:
        def rank(each: Symbol) -> tuple[int, int]:
            size = each.size if isinstance(each, Variable) and each.linkage == "common" else 0
            return _STRENGTHS[each.linkage] * each.is_defined, size

        return not earlier or rank(symbol) > rank(earlier)

    def add(self, symbol: Symbol) -> None:
        """Names a symbol that only its own module or function can see."""
        if symbol not in self._names:
            name = symbol.name if symbol.name not in self.named else ""
            self._names[symbol] = name = name or f"{symbol.name}${len(self.named)}"
            self.named[name] = symbol

    def find(self, module: Module, name: str) -> Symbol | None:
        """Returns what a name means in a module, which may be another module's definition."""
        own = module.functions.get(name) or module.variables.get(name)
        return self.named[own.name] if own and own.linkage else own

    def used_by(self, symbol: Symbol) -> list[Symbol]:
        module = symbol.module if isinstance(symbol, Function) else self._homes[symbol]
        return [each for name in sorted(symbol.references) if (each := self.find(module, name))]

    def name(self, symbol: Symbol) -> str:
        return self._names[symbol]

    def spelling(self, symbol: Symbol) -> str:
        return "@" + spell(self._names[symbol])

    def address(self, symbol: Symbol) -> Node:
        """Returns a pointer to a symbol, which is generic unless it is into shared memory."""
        name = self.spelling(symbol)
        if isinstance(symbol, Function):
            return Node("symbol", GENERIC, name=name)
        if symbol.space == "shared":
            return Node("symbol", SHARED, name=name)
        cast = f"addrspacecast (ptr addrspace({_space(symbol)}) {name} to ptr)"
        return Node("symbol", GENERIC, name=cast)

    def definition(self, variable: Variable) -> str:
        """Returns a variable as a line of IR."""
        head = f"{self.spelling(variable)} ="
        space, tail = f"addrspace({_space(variable)})", f", align {variable.alignment}"
        if not variable.is_defined:
            return f"{head} external {space} global {storage_type(variable)}{tail}"
        if variable.space == "shared":
            return f"{head} internal {space} global {storage_type(variable)} undef{tail}"
        if _COMPILERS_OWN.match(variable.name) and not variable.references:
            return f"{head} private unnamed_addr {space} constant {self._value(variable)}{tail}"
        if self._names[variable] != variable.name:
            raise Unsupported(f"the variable {variable.name}, which two modules define")
        return f"{head} {space} externally_initialized global {self._value(variable)}{tail}"

    def _value(self, variable: Variable) -> str:
        """Returns a variable's type and initial value, which are bytes between any addresses."""
        if not variable.initialiser:
            return f"{storage_type(variable)} zeroinitializer"
        if variable.size > MAX_INITIALISED_BYTES:
            raise Unsupported(f"an initialised variable of over {MAX_INITIALISED_BYTES >> 20} MiB")
        fields: list[tuple[str, str]] = []
        data, size = bytearray(), 0
        for piece in self._pieces(variable):
            size += len(piece) if isinstance(piece, bytes) else 8
            if isinstance(piece, bytes):
                data += piece
            else:
                fields += [*_bytes(data), ("ptr", piece)]
                data = bytearray()
        if (rest := variable.size - size) < 0:
            raise PTXSyntaxError(f"{variable.name[:200]} has too many initial values")
        if rest <= _LONGEST_PADDED_STRING:
            fields += _bytes(data + bytes(rest))
        else:
            fields += [*_bytes(data), (f"[{rest} x i8]", "zeroinitializer")]
        if len(fields) == 1:
            return _typed(variable, data + bytes(rest)) if size and data else " ".join(fields[0])
        types, values = (
            ", ".join(each) for each in ((t for t, _ in fields), map(" ".join, fields))
        )
        return f"<{{ {types} }}> <{{ {values} }}>"

    def _pieces(self, variable: Variable) -> Iterator[bytes | str]:
        assert variable.type
        width = variable.type.bits // 8
        for text in _elements("".join(variable.initialiser.split()), variable.dimensions):
            if text.isdigit() and (text[0] != "0" or text == "0") and not variable.type.is_real:
                yield (int(text) & (1 << 8 * width) - 1).to_bytes(width, "little")
            elif not (found := _ADDRESS.fullmatch(text)):
                (number,) = parse_operands(text)
                if not isinstance(number, Number):
                    raise PTXSyntaxError(f"{excerpt(text)} is no initial value")
                bits = number_bits(number, 8 * width, variable.type.is_real)
                yield bits.to_bytes(width, "little")
            elif len(found["mask"] or "ff") == 2:  # the other bytes of the address follow
                yield self._address_in(variable, found, is_whole=width == 8 or bool(found["mask"]))

    def _address_in(self, variable: Variable, found: re.Match[str], *, is_whole: bool) -> str:
        target = self.find(self._homes[variable], found["generic"] or found["name"])
        space = target.space if isinstance(target, Variable) else "global"
        if not (target and is_whole and space in ("global", "const" if found["generic"] else "")):
            raise Unsupported(f"the initial value {excerpt(found[0])}")
        pointer = self.address(target).name
        offset = found["offset"]
        return f"getelementptr (i8, ptr {pointer}, i64 {int(offset)})" if offset else pointer


def _space(variable: Variable) -> int:
    if not variable.type or variable.space not in _ADDRESS_SPACES:
        raise Unsupported(f"the texture or surface reference {variable.name}")
    return _ADDRESS_SPACES[variable.space]


def _element_type(variable: Variable) -> str:
    assert variable.type
    return {"f32": "float", "f64": "double"}.get(variable.type.element) or f"i{variable.type.bits}"


def storage_type(variable: Variable) -> str:
    element = _element_type(variable)
    return f"[{math.prod(variable.dimensions)} x {element}]" if variable.dimensions else element


def _typed(variable: Variable, data: bytes | bytearray) -> str:
    """Returns a scalar as the number that it is, and anything else as bytes."""
    type = _element_type(variable)
    if variable.dimensions:
        return " ".join(_bytes(data)[0])
    return f"{type} {literal(constant(int.from_bytes(data, 'little'), 8 * len(data)), type)}"


def _bytes(data: bytes | bytearray) -> list[tuple[str, str]]:
    return [(f"[{len(data)} x i8]", "c" + quote(bytes(data)))] if data else []


def _elements(text: str, dimensions: Sequence[int]) -> list[str]:
    """Flattens an initialiser, whose inner rows may each be shorter than they are declared."""
    if text.count("{") <= 1:
        return [each for each in text.strip("{}").split(",") if each]
    elements: list[str] = []
    starts: list[int] = []
    for token in re.findall(r"[{}]|[^{},]+", text):
        if token == "{":
            starts.append(len(elements))
        elif token != "}":
            elements.append(token)
        else:
            start = starts.pop()
            elements += ["0"] * (start + math.prod(dimensions[len(starts) :]) - len(elements))
    return elements


def number_bits(number: Number, bits: int, is_real: bool) -> int:
    """Returns the bits that a literal stands for, in an operand of this width."""
    if number.text[:2].lower() == {32: "0f", 64: "0d"}.get(bits):
        return int(number.text[2:], 16)
    if isinstance(number.value, int) and not (is_real and bits >= 32):
        return number.value & (1 << bits) - 1
    return int.from_bytes(struct.pack({16: ">e", 32: ">f", 64: ">d"}[bits], number.value))
