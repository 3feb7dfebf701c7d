"""Edits are checked by LLVM: it verifies the result, and runs it or folds it to a constant."""

import pytest

from instrument import ir
from instrument.ir import llvm

TEXT = llvm.read("""
target triple = "nvptx64-nvidia-cuda"
%struct.Pair = type { i8, [3 x i32] }
@"a name" = addrspace(3) global %struct.Pair undef, align 4
@ten = internal constant i32 10
@twenty = internal constant i32 20

define internal i32 @work(i32 %0) !dbg !3 {
  %2 = load i32, ptr @ten, align 4, !dbg !5
  %3 = icmp sgt i32 %0, 5
  br i1 %3, label %4, label %6
4:
  %5 = mul nsw i32 %0, %2, !dbg !6
    #dbg_value(i32 %5, !8, !DIExpression(), !5)
  br label %6
6:
  %7 = phi i32 [ %5, %4 ], [ %2, %1 ]
  switch i32 %0, label %8 [
    i32 1, label %9
    i32 2, label %9
  ]
8:
  br label %9
9:
  %10 = phi i32 [ %7, %8 ], [ -1, %6 ], [ -1, %6 ]
  ret i32 %10
}

define ptr @field(i64 %i) {
  %p = getelementptr %struct.Pair, ptr addrspacecast (ptr addrspace(3) @"a name" to ptr),
      i64 1, i32 1, i64 %i
  ret ptr %p
}

!llvm.dbg.cu = !{!0}
!llvm.module.flags = !{!2}
!0 = distinct !DICompileUnit(language: DW_LANG_C, file: !1, emissionKind: FullDebug)
!1 = !DIFile(filename: "caf\\C3\\A9.cu", directory: "/src")
!2 = !{i32 2, !"Debug Info Version", i32 3}
!3 = distinct !DISubprogram(name: "work", file: !1, line: 1, type: !4, unit: !0,
    spFlags: DISPFlagDefinition)
!4 = !DISubroutineType(types: !{})
!5 = !DILocation(line: 2, column: 3, scope: !3)
!6 = !DILocation(line: 21, column: 9, scope: !7, inlinedAt: !5)
!7 = distinct !DISubprogram(name: "inner", file: !1, line: 20, type: !4, unit: !0,
    spFlags: DISPFlagDefinition)
!8 = !DILocalVariable(name: "product", scope: !3)
""")


@pytest.fixture
def module():
    return ir.Module(TEXT)


def only(module, opcode):
    (found,) = (i for i in module.function("work").instructions if i.opcode == opcode)
    return found


def results(module, function="work"):
    """What the function gives for 1, 3 and 7."""
    callers = "".join(
        f"define i32 @of{n}() {{\n%r = call i32 @{function}(i32 {n})\nret i32 %r\n}}\n"
        for n in (1, 3, 7)
    )
    text = llvm.transform(str(module) + callers, llvm.Machine(module.triple), ["O2"])
    folded = ir.Module(text)
    return [folded.function(f"of{n}").blocks[0].terminator.operands[0].as_int for n in (1, 3, 7)]


def test_reading(module):
    assert results(module) == [-1, 10, 70]
    product = only(module, "mul")
    assert (product.type, product.flags) == (ir.I32, ["nsw"])
    assert product.stack == (
        ir.Frame("/src/café.cu", 21, 9, "inner"),
        ir.Frame("/src/café.cu", 2, 3, "work"),
    )
    work = module.function("work")
    assert work.definition(product.operands[1]) is only(module, "load")
    assert [user.opcode for user in work.users(product.operands[1])] == ["mul", "phi"]
    shared, field = module.variable("a name"), module.function("field")
    assert (shared.address_space, module.layout.size(shared.type)) == (3, 16)
    assert ir.decompose(field, field.blocks[0].terminator.operands[0]) == ir.Address(
        shared.value, 16 + 4, ((field.parameters[0].value, 4),)
    )


def test_insert(module):
    product = only(module, "mul")
    builder = ir.Builder.after(product)
    more = builder.binary("add", product.value, 1)
    added = product.function.definition(more)
    product.function.replace_uses(product.value, more, keep=[added])
    assert added.stack == product.stack
    assert results(module) == [-1, 10, 71]


def test_replace_and_erase(module):
    only(module, "mul").replace_with(ir.Value.integer(ir.I32, 4))
    assert "mul" not in str(module)
    assert results(module) == [-1, 10, 4]


def test_operands_keep_their_type(module):
    comparison = only(module, "icmp")
    with pytest.raises(TypeError, match="cannot replace i32 5 with i64 2"):
        comparison.set_operand(1, ir.Value.integer(ir.I64, 2))
    comparison.set_operand(1, ir.Value.integer(ir.I32, 2))
    assert results(module) == [-1, 30, 70]


def test_make_conditional(module):
    load = only(module, "load")
    argument = load.function.parameters[0].value
    ir.make_conditional(load, ir.Builder.before(load).compare("ne", argument, 3))
    assert results(module) == [-1, 0, 70]


def test_code_under_a_condition_and_on_an_edge(module):
    work = module.function("work")
    builder = ir.Builder.at_start(work.blocks[0])
    slot = builder.alloca(ir.I32)
    builder.store(ir.Value.integer(ir.I32, 0), slot)
    with builder.when(builder.compare("eq", work.parameters[0].value, 7)) as inner:
        inner.store(ir.Value.integer(ir.I32, 100), slot)
    switch, end = only(module, "switch"), only(module, "ret")
    ir.Builder.on_edge(switch.block, end.block).store(ir.Value.integer(ir.I32, 1000), slot)
    builder = ir.Builder.before(end)
    end.set_operand(0, builder.binary("add", end.operands[0], builder.load(ir.I32, slot)))
    assert results(module) == [999, 10, 170]


def test_a_clone_is_independent(module):
    module.clone(module.function("work"), "copy")
    only(module, "mul").replace_with(ir.Value.integer(ir.I32, 4))
    assert results(module, "copy") == [-1, 10, 70]
    assert module.function("copy").subprogram != module.function("work").subprogram


def test_replacing_a_symbol(module):
    module.replace_symbols({"ten": "@twenty"})
    module.erase(module.variable("ten"))
    assert results(module) == [-1, 20, 140]


def test_attributes_calls_and_strings(module):
    field = module.function("field")
    field.attributes, field.linkage = ["noinline", '"key"="a value"'], "weak_odr"
    builder = ir.Builder.at_start(field.blocks[0])
    builder.call("show", [module.add_string(b'say "\xff"\n')])
    with pytest.raises(TypeError, match="show has the type void \\(ptr\\)"):
        builder.call("show")
    again = ir.Module(llvm.read(str(module)))
    field = again.function("field")
    assert (field.attributes, field.linkage) == (["noinline", '"key"="a value"'], "weak_odr")
    assert again.variable(field.blocks[0].first.arguments[0].name).data == b'say "\xff"\n\0'
