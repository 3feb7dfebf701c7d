"""A CUDA extension that is built with no PTX, on a GPU."""

import os

import cases
import torch
from torch.utils.cpp_extension import load

os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
extension = load("filling", [__file__.removesuffix(".py") + ".cu"], extra_cuda_cflags=["-O0"])


def in_bounds():
    rows = torch.empty(4, 30, device="cuda")
    extension.fill(rows[:, :10], 10)
    torch.ops.filling.fill(rows[:, 10:], 20)
    assert rows.sum().item() == 120


def operator_rows():
    torch.ops.filling.fill(torch.empty(4, 30, device="cuda")[:, :10], 11)


def function_tail():
    extension.fill(torch.empty(1, 30, device="cuda"), 31)  # => function_tail launched


cases.run(in_bounds, operator_rows, function_tail)
