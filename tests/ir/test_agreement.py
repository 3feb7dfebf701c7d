"""Our model of real modules, held against LLVM's own."""

import llvmlite.binding as binding
import pytest
from support import PROGRAMS, WORKLOADS

from instrument import ir, platforms
from instrument.ir import llvm
from instrument.pipeline.job import Job
from instrument.platforms.cuda import frontend as cuda
from instrument.platforms.cuda import lowering as nvidia
from instrument.toolchain.flags import sort_flags

SOURCES = [*sorted(WORKLOADS.glob("*.cu")), PROGRAMS / "accesses.cu", PROGRAMS / "assembly.cu"]


def compiled(source, side, flags):
    given = sort_flags(flags.split())[1]
    # As the harness does, so that the workloads' other tests share these translations.
    job = Job(source, platforms.find("gpu"), given, ("sm_90",), precompiles_headers=not given.debug)
    if side == "host":
        text = cuda.host_ir(job).text
        machine = llvm.Machine(ir.Module(text).triple, "x86-64")
    else:
        text, machine = cuda.device_ir(job, "sm_90", for_tools=False).text, nvidia.machine("sm_90")
    return llvm.transform(text, machine, ["O3"], vectorize=True) if flags == "-O3" else text


def in_llvms_order(instruction):
    """LLVM keeps some operands in another order than it prints them, and some not at all."""
    operands = list(instruction.operands)
    if instruction.opcode == "br":
        return operands[:1] + operands[:0:-1]
    if instruction.opcode == "switch":
        return operands[:2] + operands[3::2]
    if instruction.opcode == "alloca":
        return operands or [ir.Value(ir.I32, "1")]
    return operands[:2] if instruction.opcode == "shufflevector" else operands


def spelled(type):
    return str(type).partition(" = type ")[0]


def compare_function(ours, theirs):
    assert ours.is_declaration == theirs.is_declaration
    assert str(ours.type) == str(theirs.global_value_type)
    assert ours.linkage == theirs.linkage.name.removesuffix("_any").replace(
        "external_w", "extern_w"
    )
    names = {a: p.reference for a, p in zip(theirs.arguments, ours.parameters, strict=True)}
    pairs = []
    for block, their_block in zip(ours.blocks, theirs.blocks, strict=True):
        names[their_block] = block.label.text
        pairs += zip(block.instructions, their_block.instructions, strict=True)
    names.update((their, our.reference) for our, their in pairs)
    for our, their in pairs:
        assert (our.opcode, str(our.type)) == (their.opcode, spelled(their.type)), our
        for value, operand in zip(in_llvms_order(our), their.operands, strict=True):
            assert str(value.type) == spelled(operand.type), our
            if value.is_local:
                assert value.text == names[operand], our
            elif value.is_global:
                assert operand.name == value.name or value.name.isdigit(), our
            elif value.as_int is not None and value.type.bits <= 64:
                assert value.as_int % 2**value.type.bits == operand.get_constant_value(), our
            else:
                assert operand not in names, our
        if our.is_call:
            assert our.callee == (operand.name or None if operand not in names else None), our
        if our.opcode == "phi":
            assert [b.label.text for _, b in our.incoming] == [
                names[block] for block in their.incoming_blocks
            ]
        assert all(frame.file and frame.function for frame in our.stack[:-1]), our


@pytest.mark.parametrize("flags", ["-O0 -g", "-O3"])
@pytest.mark.parametrize("side", ["device", "host"])
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_round_trip_and_agreement(source, side, flags):
    text = compiled(source, side, flags)
    ours, theirs = ir.Module(text), binding.parse_assembly(text, binding.create_context())

    assert ours.definitions

    assert (ours.triple, ours.data_layout) == (theirs.triple, theirs.data_layout)
    for function, their in zip(ours.functions, theirs.functions, strict=True):
        assert function.name == their.name
        compare_function(function, their)
    for their in theirs.global_variables:
        if variable := ours.variable(their.name):
            assert str(variable.type) == spelled(their.global_value_type)
            assert str(variable.value.type) == str(their.type)
            assert variable.is_declaration == their.is_declaration
        else:
            assert not their.name
    sizes = binding.create_target_data(theirs.data_layout)
    for struct in theirs.struct_types:
        if struct.name and not str(struct).endswith("opaque"):
            type = ir.parse_type(spelled(struct))
            assert ours.layout.size(type) == sizes.get_abi_size(struct), struct.name
            assert ours.layout.alignment(type) == sizes.get_abi_alignment(struct), struct.name

    is_unchanged = str(ours) == text  # not in the assertion, whose diff would take minutes
    assert is_unchanged, "decoding changed the module"
