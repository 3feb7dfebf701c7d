"""Reads the types of functions and variables from debug information, or failing that from IR."""

from __future__ import annotations

from dataclasses import replace

from instrument import ir
from instrument.jit.types import Field, Kind, Opaque, Pointer, Record, Row, Scalar, Signature, Type
from instrument.support.names import demangle

_ALIGNMENT = 16
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("DW_ATE_signed", "DW_ATE_signed_char"), "int"),
    **dict.fromkeys(("DW_ATE_unsigned", "DW_ATE_unsigned_char", "DW_ATE_UTF"), "uint"),
    "DW_ATE_float": "float",
    "DW_ATE_boolean": "bool",
}
_NARROW_FLOATS: dict[str, Kind] = {"__half": "float", "__nv_bfloat16": "bfloat", "__bf16": "bfloat"}
_POINTERS = {"DW_TAG_pointer_type": "*", "DW_TAG_reference_type": "&"}
_POINTERS["DW_TAG_rvalue_reference_type"] = "&&"


def signature_of(function: ir.Function) -> Signature:
    layout = function.module.layout
    own = [each for each in function.parameters if not returned_through(each)]
    hidden = next(filter(None, map(returned_through, function.parameters)), None)
    returned = hidden or function.signature.result
    result = None if returned == ir.VOID else _from_ir(returned, layout)
    types = [_from_ir(each.by_value or each.type, layout) for each in own]
    names = [each.value.name or "" for each in own]
    names = [name if name.isidentifier() else str(n) for n, name in enumerate(names, 1)]

    metadata = function.module.metadata
    program = metadata[function.subprogram].fields if function.subprogram else {}
    listed = metadata[program["type"]].fields["types"] if "type" in program else ""
    items = metadata[listed].items if listed in metadata else ()
    if len(items) == len(own) + 1:
        described = [_Described(metadata).type(each) for each in items]
        result = described[0] if result else None
        for index, type in enumerate(described[1:]):
            if type and isinstance(types[index], Pointer) and not isinstance(type, Pointer):
                type = Pointer(type.name, type, is_const=True, is_reference=True)  # as the ABI does
            types[index] = type or types[index]
        retained = program.get("retainedNodes", "")
        for node in (metadata[each] for each in metadata[retained].items) if retained else ():
            if "arg" in node.fields and node.string("name"):
                names[int(node.fields["arg"]) - 1] = node.string("name")

    fields, end = [], 0
    for name, type in zip(names, types, strict=True):
        fields.append(Field(name, end, type))
        end += -(-type.size // _ALIGNMENT) * _ALIGNMENT
    title = demangle(function.name)
    if title == function.name:
        title += f"({', '.join(each.name for each in types)})"
    return Signature(function.name, title, tuple(fields), result, function.is_kernel)


def untyped(signature: Signature) -> Signature:
    """Returns a signature as PTX has it, where an integer may stand for anything of its size."""

    def loosened(field: Field) -> Field:
        type = field.type
        if isinstance(type, Scalar) and type.kind == "integer" and type.size > 1:
            return replace(field, type=replace(type, kind="bits"))
        return field

    return replace(signature, parameters=tuple(map(loosened, signature.parameters)))


def type_of(variable: ir.Variable, module: ir.Module) -> Type:
    metadata = module.metadata
    if variable.debug_info:
        declared = metadata[metadata[variable.debug_info].fields["var"]]
        type = _Described(metadata).type(declared.fields["type"])
        if type and type.size == module.layout.size(variable.type):
            return type
    return _from_ir(variable.type, module.layout)


def returned_through(parameter: ir.Parameter) -> ir.Type | None:
    """Returns the result's type, if the caller passes a place for it in this parameter."""
    word = next((each for each in parameter.attributes if each.startswith("sret(")), None)
    return ir.parse_type(word[len("sret(") : -1]) if word else None


def _from_ir(given: ir.Type, layout: ir.Layout) -> Type:
    type, name, size = layout.resolve(given), str(given), layout.size(given)
    if isinstance(type, ir.IntType):
        return Scalar(name, size, "bool" if type.bits == 1 else "integer")
    if isinstance(type, ir.FloatType) and size <= 8:
        return Scalar(name, size, "bfloat" if name == "bfloat" else "float")
    if isinstance(type, ir.PointerType):
        return Pointer(name, None)
    if isinstance(type, ir.ArrayType | ir.VectorType):
        element = _from_ir(type.element, layout)
        is_packed = element.size * type.count > size
        return Opaque(name, size) if is_packed else Row(name, size, element, type.count)
    if isinstance(type, ir.StructType):
        members = [layout.member(type, index) for index in range(len(type.fields))]
        fields = (Field(f"field{n}", at, _from_ir(t, layout)) for n, (t, at) in enumerate(members))
        return Record(name, size, tuple(fields))
    return Opaque(name, size)


class _Described:
    """Reads types from debug information."""

    def __init__(self, metadata: ir.debug.Metadata) -> None:
        self._metadata = metadata
        self._pointers_entered = 0

    def type(self, reference: str) -> Type | None:
        """Returns the type that a node describes; None for void, and for what is only declared."""
        if reference not in self._metadata:
            return None
        node = self._metadata[reference]
        tag, name = node.fields.get("tag", ""), node.string("name")
        base, size = node.fields.get("baseType", "null"), int(node.fields.get("size", 0)) // 8
        if name in _NARROW_FLOATS and size == 2:
            return Scalar(name, size, _NARROW_FLOATS[name])
        if node.kind == "DIBasicType":
            kind = _KINDS.get(node.fields.get("encoding", ""))
            is_plain = kind and (size <= 8 or kind != "float")
            return Scalar(name, size, kind) if kind and is_plain else Opaque(name, size or 8)
        if tag in _POINTERS:
            return self._pointer(base, _POINTERS[tag])
        if tag == "DW_TAG_array_type":
            return self._row(node, self.type(base), size)
        if tag in ("DW_TAG_structure_type", "DW_TAG_class_type") and size:
            return self._record(node, size)
        if tag == "DW_TAG_enumeration_type":
            return replace(self.type(base) or Scalar("", size, "integer"), name=name)
        if size:
            return Opaque(name or "union", size)
        inner = self.type(base)  # a typedef or a qualifier
        return replace(inner, name=name) if inner and name else inner

    def _pointer(self, base: str, mark: str) -> Pointer:
        is_const, reference, name = False, base, ""
        while reference in self._metadata and not self._metadata[reference].fields.get("size"):
            node = self._metadata[reference]
            is_const |= node.fields.get("tag") == "DW_TAG_const_type"
            reference, name = node.fields.get("baseType", "null"), name or node.string("name")
        name = (
            name or (reference in self._metadata and self._metadata[reference].string("name")) or ""
        )
        # Only the layout of what it points to is checked, so one level is enough, and ends a list.
        self._pointers_entered += 1
        target = self.type(base) if self._pointers_entered <= 2 else None
        self._pointers_entered -= 1
        name = name or (target.name if target else "void")
        return Pointer(f"{'const ' if is_const else ''}{name}{mark}", target, is_const, mark != "*")

    def _row(self, node: ir.debug.Node, element: Type | None, size: int) -> Type | None:
        if not element or not size:
            return None
        count = size // element.size
        is_vector = "DIFlagVector" in node.fields.get("flags", "")
        if is_vector and (ranges := self._metadata[node.fields["elements"]].items):
            count = int(self._metadata[ranges[0]].fields["count"])
        return Row(f"{element.name}[{count}]", size, element, count)

    def _record(self, node: ir.debug.Node, size: int) -> Type:
        name = node.string("name") or "struct"
        fields: list[Field] = []
        listed = node.fields.get("elements", "")
        for member in (
            (self._metadata[each] for each in self._metadata[listed].items) if listed else ()
        ):
            tag, flags = member.fields.get("tag"), member.fields.get("flags", "")
            if tag not in ("DW_TAG_member", "DW_TAG_inheritance") or "DIFlagStaticMember" in flags:
                continue
            type = self.type(member.fields["baseType"])
            offset = int(member.fields.get("offset", 0)) // 8
            if not type or any(
                f"DIFlag{f}" in flags for f in ("BitField", "Virtual", "Artificial")
            ):
                return Opaque(name, size)
            if isinstance(type, Record) and not member.string("name"):
                fields += (replace(each, offset=offset + each.offset) for each in type.fields)
            else:
                fields.append(Field(member.string("name") or type.name, offset, type))
        return Record(name, size, tuple(fields))
