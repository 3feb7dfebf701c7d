import functools
import json

import pytest
from support import cli, nvcc

from instrument.platforms.cuda.sdk import find_cuda


@pytest.fixture(scope="session")
def by_nvcc(tmp_path_factory):
    """Builds as a user would for that device: without a GPU, with CUDA's runtime shared."""

    @functools.cache
    def build(device, source, name, *flags):
        output = tmp_path_factory.mktemp("by nvcc é") / name
        folder = tmp_path_factory.mktemp("lib")  # NVIDIA's wheels lack this name
        (folder / "libcudart.so").symlink_to(find_cuda().library_directory / "libcudart.so.13")
        shared = ["-cudart=shared", f"-L{folder}"] if device == "cpu" else []
        nvcc(*flags, *shared, source, "-o", output)
        return output

    return build


@pytest.fixture
def run(cuda_device, tmp_path):
    def run(*words, tool="memcheck", **options):
        report = tmp_path / "report.json"
        done = cli(
            "run", "--device", cuda_device, "--tool", tool, "--json", report, *words, **options
        )
        return json.loads(report.read_text()) | {"stdout": done.stdout, "stderr": done.stderr}

    return run
