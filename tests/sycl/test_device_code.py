"""What we make of SYCL's device code and names, on inputs that need no DPC++."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import seeded

from instrument import ir
from instrument.analysis.generic_pointers import GenericPointers
from instrument.ir import llvm
from instrument.ir.downgrade import for_llvm_21
from instrument.ir.values import quote
from instrument.support.names import demangle
from instrument.toolchain.clang import find_clang

# OpenCL C 2.0 has the same generic pointers. Unoptimised, each goes through memory.
POINTERS = """
typedef struct { int *first, *second; } Two;
void see_global(int*), see_shared(int*), see_local(int*), see_generic(int*);
int* same(int* given) { return given; }
void in_callee(Two* two) { see_shared(two->first); }

kernel void run(global int* data, local int* tile, global ulong* numbers, int n) {
  int own, *table[2] = {data, tile};
  Two two = {tile, data}, copy = two;
  see_shared(copy.first + n);
  see_global(copy.second);
  in_callee(&copy);
  see_local(same(&own));
  see_global((int*)numbers[n]);
  see_shared((int*)(((ulong)(int*)tile + 15) & ~15));
  see_shared(table[1]);
  see_generic(table[n]);
  see_generic(n ? (int*)data : (int*)tile);
}
"""


def test_pointers_are_followed_through_memory_integers_and_calls():
    options = "--target=spir64", "-xcl", "-cl-std=CL2.0", "-O0", "-S", "-emit-llvm", "-", "-o", "-"
    command = [*find_clang().command, *options]
    module = ir.Module(subprocess.check_output(command, input=POINTERS, text=True))
    pointers = GenericPointers(module)
    calls = [i for f in module.definitions for i in f.instructions if "see_" in (i.callee or "")]
    assert len(calls) == POINTERS.count("see_") - 4
    found = [f"see_{pointers.space_of(call.function, call.arguments[0])}" for call in calls]
    assert found == [call.callee for call in calls]


@seeded(100)
@given(st.lists(st.sampled_from([" nocreateundeforpoison", ", atomGroup: 1", '"', "\n", "é"])))
def test_what_llvm_21_lacks_is_dropped_but_not_from_strings(parts):
    text = quote("".join(parts).encode())
    module = ir.Module(
        f"define void @f() #0 {{\n  %slot = alloca i32\n"
        "  call void @llvm.lifetime.start.p0(ptr %slot)\n  ret void\n}\n"
        "declare void @llvm.lifetime.start.p0(ptr)\n"
        f'attributes #0 = {{ nounwind nocreateundeforpoison "key"={text} }}\n'
        f"!empty = !{{}}\n!kept = !{{!0}}\n!0 = !{{!{text}}}\n"
    )
    older = for_llvm_21(module)
    llvm.verify(older)
    assert f'{{ nounwind "key"={text} }}' in older
    assert f"!0 = !{{!{text}}}" in older
    assert "lifetime" not in older
    assert "!empty" not in older


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZTSZ4mainE5Scale", "main::Scale"),
        ("_ZTSN4sycl3_V16detail19__pf_kernel_wrapperIZ4mainE5ScaleEE", "main::Scale"),
        (
            "_ZTSN4sycl3_V16detail18RoundedRangeKernelINS0_4itemILi1ELb1EEELi1E"
            "Z4mainEUlNS0_2idILi1EEEE_EE",
            "main::{lambda(sycl::id<1>)#1}",
        ),
        (
            "_ZTSZZ4mainENKUlRN4sycl3_V17handlerEE0_clES2_EUlNS0_7nd_itemILi1EEEE_",
            "main::{lambda#2}::{lambda(sycl::nd_item<1>)#1}",
        ),
    ],
)
def test_a_kernel_is_named_after_its_type(symbol, name):
    assert demangle(symbol) == name
