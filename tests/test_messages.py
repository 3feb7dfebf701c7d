"""A message goes to the tool that sent it, whatever its type and whichever tools run beside it."""

import numpy as np
import pytest

import instrument
from instrument import Tool, hook, sites

# memcheck's own under CUDA and OpenCL, and that of a failed assertion.
TYPES = 0x100, 0, 0x4000, 0x7FFF
LISTENER = """
struct Listener final : instrument::Observer {
  void on_message(const instrument::Message& message) override {
    std::string words = std::to_string(message.type) + " " + std::to_string(message.as<int>());
    instrument::report({"listener", words, "", instrument::Severity::note, message.site, {}, 1});
  }
};
static const bool is_listening = (instrument::observe(new Listener), true);
"""


def sending(value):
    sends = (f"instrument::send({each}, site, {value});" for each in TYPES)
    return hook(sites.entries(), cuda="".join(sends))


class First(Tool):
    cpp = LISTENER.replace("Listener", "First")
    on_entry = sending(11)


class Second(Tool):
    cpp = LISTENER.replace("Listener", "Second")
    on_entry = sending(22)


def check(report):
    """Both threads send, and the second of them overruns."""
    assert report.complete
    heard = {f"{each} {value}": 2 for each in TYPES for value in (11, 22)}
    assert {each.kind: each.count for each in report.findings} == {**heard, "out-of-bounds": 1}


def test_tools_that_use_the_same_types_hear_only_themselves(cuda):
    source = """__global__ void fill(int* data) { data[threadIdx.x] = 1; }
    int main() { int* data; cudaMalloc(&data, 4); fill<<<1, 2>>>(data); cudaFree(data); }
    """
    check(cuda.run(source, tools=[First, "memcheck", Second]).report)


def test_so_do_they_in_opencl():
    pytest.importorskip("pyopencl")
    source = "kernel void fill(global int* data) { data[get_local_id(0)] = 1; }"
    module = instrument.compile(source, [First(), "memcheck", Second()], language="opencl")
    module["fill"].launch(1, 2, np.zeros(1, "i4"))
    check(module.results())
