"""Sites of OpenCL C's builtin functions, on any target."""

from __future__ import annotations

from instrument import ir
from instrument.analysis import address_spaces
from instrument.dialects import core, mangling
from instrument.sites import Kind, Ordering, Scope, Site

# The values of `memory_order` and `memory_scope`, as clang's opencl-c-base.h has them.
_ORDERINGS: dict[int | None, Ordering] = {0: "relaxed", 2: "acquire", 3: "release", 4: "acq_rel"}
_SCOPES: dict[int | None, Scope] = {0: "thread", 1: "block", 2: "device", 3: "system", 4: "block"}
_FENCES: dict[str, Ordering] = {
    "mem_fence": "acq_rel",
    "read_mem_fence": "acquire",
    "write_mem_fence": "release",
}
_OLD_ATOMICS = ("add", "sub", "xchg", "inc", "dec", "cmpxchg", "min", "max", "and", "or", "xor")
_SECOND_RESULT_ALIKE = ("fract", "modf", "sincos")
_SECOND_RESULT_INTEGER = ("frexp", "lgamma_r", "remquo")
# They take a pointer, but touch none of the program's data through it.
_HARMLESS = (
    *("printf", "prefetch", "get_fence", "__to_global", "__to_local", "__to_private"),
    *("get_image_", "__translate_sampler_initializer"),
)
_OPAQUE = ("read_image", "write_image", "__read_pipe", "__write_pipe", "__enqueue_kernel")


def builtin(call: ir.Instruction, callee: str) -> core.Sites:
    """Yields the sites of a call of a function that the module only declares."""
    name, _ = mangling.split(callee)
    if name in ("barrier", "work_group_barrier"):
        yield core.barrier(call, name), None
    elif name in _FENCES:
        yield Site("fence", call, name, ordering=_FENCES[name], scope="block"), None
    elif name == "atomic_work_item_fence":
        ordering, scope = _ordering(call.arguments[1]), _scope(call.arguments[2])
        yield Site("fence", call, name, ordering=ordering, scope=scope), None
    elif name.startswith(("atomic_", "atom_")):
        yield from _atomic(call, name)
    elif name.startswith(("vload", "vstore")):
        yield vector_access(call, name)
    elif name in (*_SECOND_RESULT_ALIKE, *_SECOND_RESULT_INTEGER) and takes_pointer(call):
        yield second_result(call, name)
    elif name.startswith(_OPAQUE) or (takes_pointer(call) and not name.startswith(_HARMLESS)):
        raise core.Undecodable(name)
    elif name.startswith("sub_group_"):
        yield Site("warp", call, name), None
    elif name.startswith("work_group_"):  # reductions and the like, which the whole group reaches
        yield core.barrier(call, name), None


def takes_pointer(call: ir.Instruction) -> bool:
    return any(isinstance(argument.type, ir.PointerType) for argument in call.arguments)


def _ordering(value: ir.Value) -> Ordering:
    return _ORDERINGS.get(value.as_int, "seq_cst")


def _scope(value: ir.Value) -> Scope:
    return _SCOPES.get(value.as_int, "system")


def _atomic(call: ir.Instruction, name: str) -> core.Sites:
    verb = name.partition("_")[2].removesuffix("_explicit")
    kind: Kind = "atomic"
    if verb == "load":
        kind, operands = "read", 0
    elif verb in ("init", "store", "flag_clear"):
        kind, operands = "write", int(verb != "flag_clear")
    elif verb in ("inc", "dec", "flag_test_and_set"):
        operands = 0
    elif verb in ("cmpxchg", "compare_exchange_strong", "compare_exchange_weak"):
        operands = 2
    elif verb in (*_OLD_ATOMICS, "exchange") or verb.startswith("fetch_"):
        operands = 1
    else:
        raise core.Undecodable(name)
    is_flag, has_expected = verb.startswith("flag_"), verb.startswith("compare_exchange")
    type = ir.I32 if is_flag else call.arguments[operands].type if operands else call.type
    size = call.function.module.layout.store_size(type)
    site, address = core.access(kind, call, 0, size, name, alignment=size)
    if operands:
        site.value = core.operand(call, operands)
    elif verb in ("inc", "dec") or is_flag:
        site.value = lambda _: ir.Value.integer(ir.I32, verb != "flag_clear")
    if kind != "write" and not is_flag and not has_expected:
        site.result = lambda _: call.value
    if verb != "init":
        # The order follows the operands; an exchange that compares has a second, for failure.
        given = call.arguments[operands + 1 :]
        default: Ordering = "relaxed" if verb in _OLD_ATOMICS else "seq_cst"
        site.ordering = _ordering(given[0]) if given else default
        site.scope = _scope(given[-1]) if len(given) > 1 + has_expected else "device"
    if has_expected:  # it is read, and rewritten in place if the exchange fails
        yield core.access("read", call, 1, size, name, alignment=size)
    yield site, address


def vector_access(call: ir.Instruction, name: str) -> tuple[Site, ir.Value]:
    """Makes the site of `vload4(offset, p)`, `vstore_half2(data, offset, p)` or their kin."""
    is_store = name.startswith("vstore")
    data = call.arguments[0].type if is_store else call.type
    count, element = (data.count, data.element) if isinstance(data, ir.VectorType) else (1, data)
    is_half, is_aligned = "_half" in name, name.startswith(("vloada", "vstorea"))
    each = 2 if is_half else call.function.module.layout.size(element)
    stride = each * (4 if is_aligned and count == 3 else count)

    def address(builder: ir.Builder) -> ir.Value:
        offset, base = call.arguments[is_store : is_store + 2]
        distance = builder.binary("mul", builder.convert(offset, ir.I64), stride)
        return address_spaces.to_generic(builder, builder.offset(base, distance))

    site = Site("write" if is_store else "read", call, name, size=each * count, address=address)
    site.alignment = stride if is_aligned else each
    if not is_half:  # the operand is then a float, and not what memory holds
        site.value = core.operand(call, 0) if is_store else None
        site.result = None if is_store else lambda _: call.value
    return site, call.arguments[is_store + 1]


def second_result(call: ir.Instruction, name: str) -> tuple[Site, ir.Value]:
    """Makes the site of the write that a function such as `sincos(x, &cosine)` makes."""
    type = call.type
    if name in _SECOND_RESULT_INTEGER:
        type = ir.VectorType(type.count, ir.I32) if isinstance(type, ir.VectorType) else ir.I32
    size = call.function.module.layout.size(type)
    return core.access("write", call, len(call.arguments) - 1, size, name, alignment=size)
