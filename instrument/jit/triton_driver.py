"""Stands in for Triton's driver, so that it compiles for the CPU device as for a GPU."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

CAPABILITY = 80  # the newest whose matrix instructions belong to one warp
_DEVICE = -1  # Triton keeps kernels by device, and these must not be found for a GPU
_SHARED_BYTES = 163 << 10
_MOST_THREADS = 1024


class CpuDriver:
    """Triton's view of the CPU device. Launches never come here: see triton_kernels.py."""

    def __init__(self) -> None:
        self.utils = self

    def get_current_device(self) -> int:
        return _DEVICE

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", CAPABILITY, 32)

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return {
            "max_shared_mem": _SHARED_BYTES,
            "max_num_regs": 1 << 16,
            "multiprocessor_count": os.cpu_count() or 1,
            "warpSize": 32,
        }

    def launcher_cls(self, source: Any, metadata: Any) -> None:
        return None

    def load_binary(self, *description: Any) -> tuple[None, None, int, int, int]:
        """Returns a stand-in module and function, with registers, spills and the largest block."""
        return None, None, 32, 0, _MOST_THREADS

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def measure(
            run: Callable[[], object], *, quantiles: Sequence[float], **_: Any
        ) -> list[float]:
            start = time.perf_counter()
            run()
            return [1000 * (time.perf_counter() - start)] * len(quantiles)

        return measure
