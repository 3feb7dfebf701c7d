"""Replaces what only a GPU has, or does differently, with native IR that does the same."""

from __future__ import annotations

from instrument import ir
from instrument.platforms.cpu import abi, children
from instrument.platforms.cpu.assembly import Program, Registers
from instrument.platforms.cpu.emitter import Emitter, Unsupported
from instrument.platforms.cpu.ptx_integer import divide, shift
from instrument.platforms.cpu.ptx_real import to_integer
from instrument.platforms.cpu.ptx_threads import active_lanes
from instrument.ptx import intrinsics
from instrument.ptx import syntax as ptx

_LIBRARY = {
    "vprintf": "vprintf",
    "malloc": "malloc",
    "free": "free",
    "__assertfail": "assert_fail",
    "__nv_aligned_device_malloc_impl": "aligned_malloc",
}


def lower_library_calls(module: ir.Module) -> None:
    """Send calls of undefined functions to the runtime, and never to the host's of that name."""
    children.pass_structs_by_address(module)
    provided = {name: abi.RUNTIME_PREFIX + ours for name, ours in _LIBRARY.items()}
    provided |= children.RUNTIME_CALLS
    replacements = {}
    for function in module.functions:
        if not function.is_declaration or function.name.startswith("llvm."):
            continue
        if function.name in provided:
            name = provided[function.name]
            stand_in = module.declare(name, function.type, ["nounwind", "nomerge"])
        else:
            name = module.unused_name("cpu.missing")
            stand_in = module.add_function(f"define internal void @{name}() {{\n  ret void\n}}")
            code = Emitter.before(stand_in.blocks[0].terminator)
            code.fail_unsupported(f"the device function {function.name}")
            stand_in.attributes = ["noinline", "optnone"]
        replacements[function.name] = stand_in.value.text
        module.erase(function)
    module.replace_symbols(replacements)


def lower_function(function: ir.Function, *, keep_geometry: bool) -> None:
    """With `keep_geometry`, the intrinsics for `threadIdx` and its kin stay as they are."""
    instructions = list(function.instructions)
    programs = {
        instruction: _parse(assembly)
        for instruction in instructions
        if (assembly := instruction.assembly)
    }
    registers = Registers(programs.values())
    # Backwards, so that splitting a block has little to move.
    for instruction in reversed(instructions):
        if not instruction.is_call:
            _lower_ordinary(instruction)
            continue
        callee = instruction.callee or ""
        if keep_geometry and intrinsics.special_register(callee) in abi.GEOMETRY:
            continue
        if instruction in programs or callee.startswith(intrinsics.PREFIX):
            _lower_ptx(instruction, programs.get(instruction, ()), registers)
        elif callee in ("llvm.trap", "llvm.debugtrap"):
            Emitter.before(instruction).trap()
            instruction.erase()
        elif callee == abi.RUNTIME_PREFIX + "vprintf":
            active_lanes(Emitter.before(instruction))  # so that a warp prints in lane order


def _parse(assembly: ir.InlineAssembly) -> tuple[ptx.Statement, ...]:
    try:
        return ptx.parse(assembly.template)
    except ptx.PTXSyntaxError:
        text = " ".join(assembly.template.split())
        return (ptx.Operation(f"in `{text[:80]}`", (), ()),)


def _lower_ptx(
    call: ir.Instruction, statements: tuple[ptx.Statement, ...], registers: Registers
) -> None:
    try:
        if assembly := call.assembly:
            bindings = ptx.bindings(assembly)
            result = Program(
                call, statements, bindings, registers, assembly.has_side_effects
            ).lower()
        else:
            result = _lower_intrinsic(call, registers)
    except Unsupported as missing:
        Emitter.before(call).fail_unsupported(str(missing))
        result = ir.Value(call.type, "zeroinitializer")
    if result and call.reference:
        call.replace_with(result)
    else:
        call.erase()


def _lower_intrinsic(call: ir.Instruction, registers: Registers) -> ir.Value | None:
    name = call.callee or ""
    if name.startswith(intrinsics.PREFIX + "internal.addrspace.wrap"):
        return ir.Builder.before(call).convert(call.arguments[0], call.type)
    try:
        if assembly := intrinsics.as_assembly(call):
            statements = ptx.parse(assembly.template)
            return Program(call, statements, ptx.bindings(assembly), registers).lower()
    except (Unsupported, ptx.PTXSyntaxError):
        pass
    raise Unsupported(f"the intrinsic {name}")


def _lower_ordinary(instruction: ir.Instruction) -> None:
    """What LLVM leaves undefined, programs expect to go as it does on a GPU."""
    opcode = instruction.opcode
    if opcode in ("udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr"):
        left, right = instruction.operands
        if isinstance(left.type, ir.IntType) and right.as_int is None:
            code = Emitter.before(instruction)
            lower = shift if "sh" in opcode else divide
            instruction.replace_with(lower(opcode, code.word(left), code.word(right)).value)
    elif opcode in ("fadd", "fsub"):
        _fuse_with_product(instruction)
    elif opcode in ("fptosi", "fptoui"):
        real = Emitter.before(instruction).word(instruction.operands[0])
        instruction.replace_with(to_integer(real, instruction.type, opcode == "fptosi").value)
    elif opcode in ("ptrtoint", "ptrtoaddr") and instruction.operands[0].type == abi.SHARED_POINTER:
        code = Emitter.before(instruction)
        offset = code.shared_offset(code.word(instruction.operands[0]))
        instruction.replace_with(offset.reinterpret(instruction.type).value)
    elif opcode == "inttoptr" and instruction.type == abi.SHARED_POINTER:
        code = Emitter.before(instruction)
        instruction.replace_with(code.shared_pointer(code.word(instruction.operands[0])).value)
    elif opcode == "fence" and instruction.scope not in (None, "block", "singlethread"):
        ir.Builder.before(instruction).emit(f"fence {instruction.ordering}")
        instruction.erase()
    elif opcode == "unreachable":
        Emitter.before(instruction).trap()


def _fuse_with_product(addition: ir.Instruction) -> None:
    """A GPU's compilers fuse wherever they may; x86's only if the product has no other use."""

    def may_fuse(instruction: ir.Instruction) -> bool:
        return "contract" in instruction.flags or "fast" in instruction.flags

    function, (left, right) = addition.function, addition.operands
    products = [
        (len(function.users(operand)), index, source)
        for index, operand in enumerate((left, right))
        if (source := function.definition(operand)) and source.opcode == "fmul" and may_fuse(source)
    ]
    if not products or not may_fuse(addition) or addition.type not in (ir.FLOAT, ir.DOUBLE):
        return
    _, index, product = min(products)  # as LLVM chooses between two
    code = Emitter.before(addition)
    first, second, addend = map(code.word, (*product.operands, left if index else right))
    if addition.opcode == "fsub":
        first, addend = (-first, addend) if index else (first, -addend)
    addition.replace_with(first.intrinsic("fmuladd", second, addend).value)
