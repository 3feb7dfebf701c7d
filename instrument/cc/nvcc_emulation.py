"""Answers what build systems ask of nvcc: its version, and where its toolkit is."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path

from instrument.platforms.cuda.sdk import Cuda, find_cuda
from instrument.support import cache
from instrument.support.files import write_atomically
from instrument.toolchain import find_host_compiler
from instrument.toolchain.flags import Flags

PROBES = ("CMakeCUDACompilerId.cu", "CMakeCUDACompilerABI.cu")
"""The sources of CMake's test programs. It reads their output, so no tool may add to that."""


def version(cuda: Cuda) -> str:
    release = "{}.{}".format(*cuda.version)
    return (
        "instrument-cc, which stands in for nvcc: NVIDIA (R) Cuda compiler driver\n"
        f"Cuda compilation tools, release {release}, V{release}.0\n"
    )


def verbose_lines(device: str, arch: str) -> str:
    """Returns the part of what `nvcc -v` prints that CMake parses."""
    top = toolkit(find_cuda(), device)
    libraries = f'"-L{top}/lib64/stubs" "-L{top}/lib64"'
    lines = [
        f"_HERE_={top}/bin",
        f"TOP={top}",
        f"NVVMIR_LIBRARY_DIR={top}/nvvm/libdevice",
        f"PATH={os.environ.get('PATH', '')}",
        f'INCLUDES="-I{top}/include"',
        f'SYSTEM_INCLUDES="-isystem" "{top}/include/cccl"',
        f"LIBRARIES={libraries}",
        f"instrument-cc -arch {arch.replace('sm_', 'compute_')}",
        f'"{find_host_compiler()}" {libraries} -lcudadevrt -lcudart_static -lrt -lpthread -ldl',
    ]
    return "".join(f"#$ {line}\n" for line in lines)


def without_toolkit(flags: Flags) -> Flags:
    """Drops include paths into our folder of links, whose headers would pass for the user's."""
    ours = tuple(f"{option}{cache.directory('toolkits')}/" for option in ("-I", "-isystem"))
    return replace(flags, compiler=tuple(f for f in flags.compiler if not f.startswith(ours)))


def toolkit(cuda: Cuda, device: str) -> Path:
    """Returns a folder of links with an installed toolkit's layout, which NVIDIA's wheels lack."""
    top = cache.directory("toolkits", cache.digest(cuda, device))
    include, stubs = (cache.directory(str(top), name) for name in ("include", "lib64/stubs"))
    links = {top / name: cuda.root / name for name in ("bin", "nvvm", "extras")}
    for each in filter(None, (cuda.supplement, cuda)):
        libraries = sorted(each.library_directory.glob("lib*"))
        links |= {stubs.parent / re.sub(r"(?<=\.so)[.\d]+$", "", f.name): f for f in libraries}
        links |= {stubs.parent / file.name: file for file in libraries}
        links |= {stubs / file.name: file for file in each.library_directory.glob("stubs/lib*")}
        links |= {include / file.name: file for file in each.root.glob("include/*")}
    # Our objects carry the CUDA runtime, and for the CPU device the driver too.
    static = cuda.library_directory / "libcudart_static.a"
    scripts = {top / "lib64" / "libcudart.so": f'INPUT("{static}" -lrt -lpthread -ldl)\n'}
    if device == "cpu":
        scripts[stubs / "libcuda.so"] = "/* The objects hold the CPU device's driver. */\n"
    for link, file in links.items():
        if link not in scripts and file.exists():
            with contextlib.suppress(FileExistsError):
                link.symlink_to(file)
    for path, text in scripts.items():
        if not path.exists():
            write_atomically(path, text)
    return top
