"""Lowers IR to a code object for an AMD GPU."""

from __future__ import annotations

import re
from pathlib import Path

from instrument import ir
from instrument.ir import llvm
from instrument.pipeline.job import Job
from instrument.platforms.amd import sdk
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.toolchain.clang import find_clang
from instrument.toolchain.commands import TO_OUTPUT, Word, produce

TRIPLE = "amdgcn-amd-amdhsa"
DEFAULT_ARCH = "gfx942"
LANES = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}
_CODE_OBJECT_VERSION = 5  # which every ROCm 6 and 7 loads
CLANG_OPTIONS = ("-nogpulib", f"-mcode-object-version={_CODE_OBJECT_VERSION}")
_GENERIC = "U3AS0"
_UNSAFE_MATH = {"-ffast-math", "-cl-fast-relaxed-math", "-cl-unsafe-math-optimizations"}
_FINITE_MATH = {"-ffast-math", "-cl-fast-relaxed-math", "-cl-finite-math-only"}
_NO_DENORMALS = {"-fgpu-flush-denormals-to-zero", "-cl-denorms-are-zero"}


def check_arch(arch: str) -> None:
    if arch not in LANES:
        raise InstrumentError(
            f"{arch!r} is not an architecture that AMD code can be built for",
            f"choose from {', '.join(LANES)}",
        )


def machine(arch: str) -> llvm.Machine:
    # That pass notes which ids and hidden arguments a kernel does without, and its descriptor then
    # asks for none of them. Hooks that come later may need them, so only `lower` runs it.
    return llvm.Machine(TRIPLE, arch, options=("-amdgpu-attributor-enable=false",))


def lower(module: ir.Module, job: Job, arch: str) -> bytes:
    """Links ROCm's libraries too. It takes clang, since llvmlite cannot assemble inline code."""
    if job.language == ".cl":
        _respell_builtins(module)
    clang, text = find_clang().command, str(module)
    command: list[Word] = [*clang, f"--target={TRIPLE}", f"-mcpu={arch}", *CLANG_OPTIONS]
    command += [f"-O{job.flags.device_level}", "-Wno-override-module", "-Wno-linker-warnings"]
    for library in _libraries(job, arch):
        command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", library]
    what = f"making code for {arch} from {job.source}"
    command += ["-fno-crash-diagnostics", "-c", "-xir", "-", *TO_OUTPUT]
    try:
        compiled = produce(command, what, stdin=text.encode(), files={})
    except process.ToolFailed as error:  # a stack dump follows each error of the back end
        raise InstrumentError(error.cause.partition("\nPLEASE submit")[0]) from None
    job.messages.append(compiled.messages)
    link: list[Word] = [sdk.linker(), "-shared", "--no-undefined", "code.o", "-o", "out"]
    code = produce(link, what, files={"code.o": compiled.data}).data
    job.keep(f"{arch}.hsaco", code)
    return code


def _respell_builtins(module: ir.Module) -> None:
    """Renames OpenCL's builtins as ROCm has them.

    ROCm's clang puts the generic address space in a mangled name, and LLVM's leaves it out.
    """
    declared = [
        function
        for function in module.functions
        if function.is_declaration
        and function.name.startswith("_Z")
        and ir.PTR in function.type.parameters
    ]
    if not declared:
        return
    library = sdk.device_libraries() / "opencl.bc"

    def list_names() -> cache.Product:
        functions = ir.Module(llvm.read(library.read_bytes())).definitions
        return cache.Product(" ".join(f.name for f in functions if _GENERIC in f.name).encode())

    listed = cache.obtain(cache.digest("builtins", cache.identify_program(library)), list_names)
    theirs = {_in_either_spelling(name): name for name in listed.data.decode().split()}
    for function in declared:
        if name := theirs.get(_in_either_spelling(function.name)):
            defined = module.declare(name, function.type, function.attributes)
            module.replace_symbols({function.name: defined.value.text})


def _in_either_spelling(symbol: str) -> str:
    """Returns what both spellings of a name have in common.

    Naming the space also renumbers the references to earlier types.
    """
    return re.sub("S[0-9]_", "S_", symbol.replace(_GENERIC, ""))


def _libraries(job: Job, arch: str) -> list[Path]:
    """Lists each library before those that it needs. The small ones steer the others."""
    flags = {*job.flags.compiler, *job.flags.device}
    is_exact = job.language == ".hip" or "-cl-fp32-correctly-rounded-divide-sqrt" in flags
    switches = {
        "unsafe_math": flags & _UNSAFE_MATH,
        "finite_only": flags & _FINITE_MATH,
        "daz_opt": flags & _NO_DENORMALS,
        "correctly_rounded_sqrt": is_exact,
        "wavefrontsize64": LANES[arch] == 64,
    }
    names = ["opencl", "ocml", "ockl"] if job.language == ".cl" else ["ocml", "ockl"]
    names += [f"oclc_{name}_{'on' if is_on else 'off'}" for name, is_on in switches.items()]
    names += [f"oclc_isa_version_{arch[3:]}", f"oclc_abi_version_{_CODE_OBJECT_VERSION}00"]
    folder = sdk.device_libraries()
    return [folder / f"{name}.bc" for name in names]
