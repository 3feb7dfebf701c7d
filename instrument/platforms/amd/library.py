"""Makes the shared library through which a HIP program loads instrumented code."""

from __future__ import annotations

from pathlib import Path

from instrument.pipeline.recipe import Recipe
from instrument.platforms import host_runtime
from instrument.platforms.portable import library_header, packaging
from instrument.support.files import write_atomically
from instrument.toolchain import RUNTIME, native

_HEADER = """{mark}
// Link with the library, and then with libamdhip64.
#pragma once

#include <hip/hip_runtime_api.h>

#ifdef __cplusplus
extern "C" {{
#endif

// Loads the library's own kernels on the current device, and binds the tools' state.
hipError_t {name}_load(hipModule_t* module);

// Binds the state of a module that you loaded, from a code object built with the same tools.
hipError_t {name}_bind(hipModule_t module);

// Waits for the device, and takes the results so far. No thread may launch its kernels meanwhile.
hipError_t {name}_collect(hipModule_t module);

// Collects, frees the state, and unloads. Use it in place of hipModuleUnload.
hipError_t {name}_unload(hipModule_t module);

#ifdef __cplusplus
}}
#endif
"""
_FROM_HIP = (
    *("ModuleLoadData", "ModuleUnload", "ModuleGetGlobal", "Malloc", "Free", "MemcpyHtoD"),
    *("MemcpyDtoH", "GetDevice", "SetDevice", "DeviceSynchronize", "GetErrorString"),
)


class Library:
    """The library is `libNAME.so`, with `NAME.h` beside it."""

    def __init__(self, path: Path) -> None:
        self._path, self._header = path, library_header.place(path)
        self._name = library_header.prefix(self._header)

    def write(self, recipe: Recipe, code: bytes, agreement: bytes) -> None:
        launcher = RUNTIME / "amd" / "launcher.cpp"
        naming = [f"-DINSTRUMENT_EXPORT(function)={self._name}_##function"]
        objects = [
            # The code is where hipcc puts it, so that other programs find it too.
            native.embed("__instrument_code", code, ".hip_fatbin", 4096),
            native.embed("__instrument_recipe", agreement + b"\0"),
            native.embed("__instrument_results", recipe.results_path + b"\0"),
            host_runtime.compile(launcher, naming).data,
            *packaging.runtime_objects(recipe.plugins),
        ]
        exported = [f"{self._name}_{each}" for each in ("load", "bind", "collect", "unload")]
        flags = [f"-Wl,--ignore-unresolved-symbol=hip{name}" for name in _FROM_HIP]
        content = packaging.link_library(objects, exported, flags)
        write_atomically(self._path, content, executable=True)
        write_atomically(self._header, _HEADER.format(mark=library_header.MARK, name=self._name))
