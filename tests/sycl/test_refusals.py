"""What is said before DPC++ is needed. Nothing here may fetch it."""

import pytest

from instrument.toolchain.clang import find_clang


@pytest.fixture
def bare(folder):
    return {
        "INSTRUMENT_CACHE": folder.path / "cache",
        "INSTRUMENT_NO_DOWNLOAD": 1,
        "INSTRUMENT_DPCPP": "",
    }


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_tool_that_cannot_work_is_named(folder, bare, tool):
    said = folder.cc("a.cpp", tools=f"count,{tool}", status=2, **bare)
    assert f"the tool {tool} does not work on SYCL" in said


def test_a_flag_that_would_hide_device_code_is_named_even_in_a_response_file(folder, bare):
    (folder.path / "flags").write_text("\ufeff-fsycl\r\n-fsycl-link=image\r\n")
    said = folder.call("instrument-cc", "@flags", "a.o", status=2, **bare).stderr
    assert "the flag -fsycl-link is not supported" in said


def test_fetching_dpcpp_is_announced_and_can_be_forbidden(folder, bare):
    if folder.call("sh", "-c", "command -v icpx; true").stdout:
        pytest.skip("DPC++ is on the PATH")
    assert "INSTRUMENT_NO_DOWNLOAD forbids" in folder.cc("a.cpp", status=2, **bare)
    for forbidden in (0, 1):
        settings = {"INSTRUMENT_NO_DOWNLOAD": forbidden, "INSTRUMENT_CLANG": find_clang().path}
        doctor = folder.call("instrument", "doctor", **bare | settings)
        assert "absent   DPC++" in doctor.stdout
        assert ("proprietary" in doctor.stdout) != forbidden
    assert list((folder.path / "cache").glob("dpcpp*")) == []


@pytest.mark.parametrize(
    ("version", "message"),
    [
        ("Intel(R) oneAPI DPC++/C++ Compiler 2024.1.0", "is DPC++ 2024.1.0, but 2025.3 is needed"),
        ("clang version 22.1.0", "is not Intel's DPC++"),
    ],
)
def test_another_compiler_is_refused(folder, bare, version, message):
    (icpx := folder.path / "icpx").write_text(f"#!/bin/sh\necho '{version}'\n")
    icpx.chmod(0o755)
    assert message in folder.cc("a.cpp", status=2, **bare | {"INSTRUMENT_DPCPP": icpx})
