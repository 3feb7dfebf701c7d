"""A new front end, stage or platform needs no driver of its own."""

from pathlib import Path

import pytest

from instrument import platforms
from instrument.binary import fatbin
from instrument.pipeline import device
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.plugin.loading import load_all
from instrument.plugin.tool import DEVICE_NAMES
from instrument.toolchain.flags import Flags

KERNEL = """target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
define ptx_kernel void @fill(ptr addrspace(1) %out) {
  store i32 7, ptr addrspace(1) %out
  ret void
}"""


@pytest.mark.parametrize("name", DEVICE_NAMES)
def test_each_device_that_plugins_know_is_a_platform(name):
    assert platforms.find(name).name == name


def test_a_front_end_is_a_function_and_a_stage_can_be_added():
    seen = []

    def note(state):
        seen.append((state.arch, len(state.table.sites["device"])))

    job = Job(Path("fill.ll"), platforms.find("gpu"), Flags(), ("sm_80", "sm_90"))
    stages = device.stages_with(note, after=device.after_tools)
    unit = device.compile_device(
        job, Recipe(load_all(["count"]), "gpu"), lambda arch: KERNEL, stages=stages
    )
    assert seen[:2] == [("sm_80", 1), ("sm_90", 2)]
    assert {(each["kind"], each["size"]) for each in unit.table.content["device_sites"]} == {
        ("write", 4)
    }
    (made,) = fatbin.split(unit.lower())
    assert sorted((each.arch, each.kind) for each in made.images) == [
        (arch, kind) for arch in job.archs for kind in ("cubin", "ptx")
    ]
