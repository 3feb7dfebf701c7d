"""Keeps a PTX instruction as inline assembly, with its registers as operands."""

from __future__ import annotations

from instrument.ptx import instructions
from instrument.ptx import syntax as ptx
from instrument.ptx.body import GENERIC_SPACES, names_in
from instrument.ptx.lift_values import PURE, Values, bits_of, split_address
from instrument.ptx.nodes import GENERIC, SHARED, Node

_WITH_HANDLES = ("tex", "tld4", "txq", "suld", "sust", "sured", "suq")
_CLOSERS = {"{": "}", "(": ")"}


def lift(values: Values, operation: ptx.Operation, guard: ptx.Operand | None) -> None:
    _Assembly(values, operation).lift(guard)


class _Assembly:
    """One asm statement in the making. Its results are its first placeholders."""

    def __init__(self, values: Values, operation: ptx.Operation) -> None:
        self._values, self._operation = values, operation
        written = names_in(instructions.destinations(operation))
        self._results = list(dict.fromkeys(each.partition(".")[0] for each in written))
        self._arguments: list[tuple[Node, str]] = []
        self._spaces = instructions.state_spaces(operation)
        self._before: list[str] = []
        self._after: list[str] = []

    def lift(self, guard: ptx.Operand | None) -> None:
        operation, values = self._operation, self._values
        count = instructions.lookup(operation).results
        operands = [self._spell(each, n < count) for n, each in enumerate(operation.operands)]
        words = [operation.opcode, *operation.modifiers]
        if instructions.addresses(operation):
            words = [each for each in words if each not in GENERIC_SPACES]
        template = f"{'.'.join(words)} {', '.join(operands)}".rstrip() + ";"
        if guard:
            template = f"@{self._spell(guard)} {template}"
        if self._before:
            template = " ".join(["{", *self._before, template, *self._after, "}"])
        types = [values.type_of(each).replace("i8", "i16") for each in self._results]
        keeps = guard or instructions.accumulates(operation)
        ties = range(len(types) if keeps else 0)
        self._arguments += (self._register(self._results[each]) for each in ties)
        results = values.assembly(template, types, self._arguments, ties, _attributes(operation))
        for register, result in zip(self._results, results, strict=True):
            values.write(ptx.Name(register), result)

    def _register(self, name: str) -> tuple[Node, str]:
        """Returns a register as an argument. LLVM has none of 8 bits, so it takes one of 16."""
        value, type = self._values.get(name), self._values.type_of(name)
        return (self._values.resize(value, 16), "i16") if type == "i8" else (value, type)

    def _narrowed(self, name: str, placeholder: str, is_written: bool) -> str:
        """Gives `cvt` the 8-bit register that it insists on. Loads and stores take wider ones."""
        if self._operation.opcode != "cvt" or self._values.type_of(name) != "i8":
            return placeholder
        byte = f"byte{placeholder[1:]}"
        self._before.append(f".reg .b8 {byte};")
        if is_written:
            self._after.append(f"cvt.u16.u8 {placeholder}, {byte};")
        else:
            self._before.append(f"cvt.u8.u16 {byte}, {placeholder};")
        return byte

    def _argument(self, value: Node, type: str) -> str:
        self._arguments.append((value, type))
        return f"${len(self._results) + len(self._arguments) - 1}"

    def _spell(self, operand: ptx.Operand, is_written: bool = False) -> str:
        match operand:
            case ptx.Name("_"):
                return "_"
            case ptx.Name(text):
                name, dot, selector = text.partition(".")
                if is_written:
                    placeholder = f"${self._results.index(name)}"
                    return self._narrowed(name, placeholder, True) + dot + selector
                if name not in self._values.registers:
                    value = self._values.named(text)
                    if value.type in (GENERIC, SHARED):  # an address is as wide as its instruction
                        bits = instructions.types(self._operation)[-1].bits
                        value = self._values.read(operand, bits)
                    return self._argument(value, bits_of(value))
                placeholder = self._argument(*self._register(name))
                return self._narrowed(name, placeholder, False) + dot + selector
            case ptx.Number(number, text):
                return text or (str(number) if isinstance(number, int) else f"{number:.17e}")
            case ptx.Negated(inner):
                return "!" + self._spell(inner)
            case ptx.Arithmetic("-", ptx.Number(0), inner):
                return "-" + self._spell(inner)
            case ptx.Group(bracket, items):
                spelled = [self._spell(each, is_written) for each in items]
                if bracket == "|":
                    return "|".join(spelled)
                return bracket + ", ".join(spelled) + _CLOSERS[bracket]
            case ptx.Memory([address, *more]):
                return f"[{', '.join([self._address(operand, address), *map(self._spell, more)])}]"
        raise ValueError

    def _address(self, memory: ptx.Operand, address: ptx.Operand) -> str:
        """Passes an address as a pointer, so that tools can follow it to its object."""
        operation, values = self._operation, self._values
        base, offset = split_address(address)
        start = values.named(base.text) if isinstance(base, ptx.Name) else values.read(base, 64)
        index = next(
            n for n, each in enumerate(instructions.addresses(operation)) if each is memory
        )
        # A copy names two spaces. Any barrier that follows is in that of its destination.
        space = [*self._spaces[index:], *self._spaces, ""][0]
        if operation.opcode in _WITH_HANDLES or (start.bits < 64 and "shared" not in space):
            type = bits_of(start)
        else:
            type = SHARED if "shared" in space else GENERIC
        return self._argument(start, type) + (f"+{offset}" if offset else "")


def _attributes(operation: ptx.Operation) -> str:
    if instructions.is_pure(operation):
        return PURE
    attributes = "convergent nounwind" if instructions.is_convergent(operation) else "nounwind"
    if instructions.affects_memory(operation):
        return attributes
    return f"{attributes} memory(inaccessiblemem: readwrite)"
