"""Gives pytest the fixtures for testing CUDA programs and passes. See docs/testing.md."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from instrument.frameworks import for_pytest

if TYPE_CHECKING:
    from instrument.testing import Harness

_DEVICES = ("cpu", "gpu")


def pytest_addoption(parser: pytest.Parser) -> None:
    if not for_pytest.is_brought():
        for_pytest.pytest_addoption(parser)
    parser.addoption(
        "--instrument-device",
        choices=(*_DEVICES, "both"),
        default="both",
        help="the devices that tests with the `cuda` fixture run on (default: both)",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    """Starts pytest anew under `instrument run`, if `--instrument` needs that."""
    tools = config.getoption(for_pytest.OPTION)
    if not tools or for_pytest.is_brought():
        return None
    from instrument.support.process import run_program

    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.stop_global_capturing()
    # Only `python -m pytest` has the current folder on its path.
    python = [sys.executable, *["-P"] * (os.getcwd() not in sys.path), "-m"]
    run = [*python, "instrument", "run", *(f"--tool={each}" for each in tools)]
    if (device := config.getoption("--instrument-device")) != "both":
        run.append(f"--device={device}")
    return run_program([*run, "--", *python, "pytest", *config.invocation_params.args]).status


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped where there is none")
    config.addinivalue_line("markers", "devices(*names): run `cuda` tests only on these devices")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "cuda_device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("devices")
        needs_gpu = metafunc.definition.get_closest_marker("gpu")
        devices = marker.args if marker else ("gpu",) if needs_gpu else _DEVICES
        if unknown := set(devices) - set(_DEVICES):
            raise pytest.UsageError(f"unknown device {unknown.pop()!r}; choose 'cpu' or 'gpu'")
        chosen = metafunc.config.getoption("--instrument-device")
        left_out = pytest.mark.skip(reason=f"--instrument-device is {chosen}")
        cases = []
        for device in devices:
            marks = [pytest.mark.gpu] if device == "gpu" else []
            if chosen not in (device, "both"):
                marks.append(left_out)
            cases.append(pytest.param(device, marks=marks))
        metafunc.parametrize("cuda_device", cases)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        from instrument.platforms.cuda.gpu import NoGpu, find_gpu

        try:
            find_gpu()
        except NoGpu as error:
            pytest.skip(error.cause)


@pytest.fixture
def cuda(cuda_device: str, request: pytest.FixtureRequest, tmp_path: Path) -> Harness:
    """Builds and runs CUDA programs. The test runs once for each device."""
    from instrument.testing import Harness

    return Harness(cuda_device, tmp_path, request.path.parent)


@pytest.fixture
def device_ir(request: pytest.FixtureRequest, tmp_path: Path) -> object:
    """Gives a function that gives a source's device IR just after the tools have run."""
    from instrument.testing import Harness

    return Harness("gpu", tmp_path, request.path.parent).device_ir
