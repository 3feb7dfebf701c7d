"""Builds for AMD GPUs as a user would, and runs the result on the simulator."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT, cli

from instrument.ir.llvm import MAJOR_VERSION
from instrument.toolchain import conda, find_host_compiler

ARCHS = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}
EVERY_ARCH = [f"--arch={arch}" for arch in ARCHS]
PROGRAMS, SIMULATOR = ROOT / "tests" / "amd" / "programs", ROOT / "tests" / "amd" / "simulator"


def llvm_program(name):
    """LLVM's readers are installed if the machine has none."""
    name, package = f"{name}-{MAJOR_VERSION}", f"llvm-tools-{MAJOR_VERSION}"
    return shutil.which(name) or conda.obtain(package, [package], f"install {name}") / "bin" / name


def llvm(name, *words):
    done = subprocess.run([llvm_program(name), *words], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return done.stdout


def compile_host(*words):
    flags = "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    subprocess.run([find_host_compiler(), *flags, *words], check=True)


class Host:
    """A host program, with `libkernels.so` built from `words`."""

    def __init__(self, folder, *words, main=PROGRAMS / "host.cpp", headers=SIMULATOR):
        self.folder = Path(folder)
        self.built = cli("build", *words, "--shared", "-o", folder / "libkernels.so").stderr
        compile_host(SIMULATOR / "forward.cpp", "-o", folder / "forward.so")
        finding = f"-I{folder}", f"-isystem{headers}", f"-L{folder}", "-Wl,-rpath,$ORIGIN"
        compile_host(
            "-D__HIP_PLATFORM_AMD__", *finding, main, "-lkernels", "-o", folder / "host.so"
        )

    def run(self, arch, *words, status=0, megabytes=1):
        """How it ended, and its report."""
        simulator = "-m", "amd.simulator.runtime", llvm_program("llvm-objdump"), arch
        done = cli(
            *("run", "--json", "report.json", sys.executable),
            *("--", *simulator, "./forward.so", "./host.so", *words),
            cwd=self.folder,
            status=status,
            PYTHONPATH=ROOT / "tests",
            INSTRUMENT_BUFFER_MB=megabytes,
        )
        report = self.folder / "report.json"
        return done, json.loads(report.read_text()) if status != 2 else None
