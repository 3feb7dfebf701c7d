import json

import pytest
from support import cli


@pytest.fixture
def run(cuda_device, tmp_path):
    def run(*words, tool="memcheck", **options):
        report = tmp_path / "report.json"
        done = cli(
            "run", "--device", cuda_device, "--tool", tool, "--json", report, *words, **options
        )
        return json.loads(report.read_text()) | {"stdout": done.stdout, "stderr": done.stderr}

    return run
