"""Finds the PTX of the code that a program gave the driver.

The PTX must be that of the code which the driver would run. It runs the nearest cubin that fits
the GPU, and only without one compiles the nearest PTX. So where there is such a cubin, PTX for
another architecture is refused, though the GPU could run it: `__CUDA_ARCH__` makes it other code,
and the host may rely on which it is. CUB, for one, sizes its launches by the `ptxVersion` of the
loaded code, while its kernels choose their tiles by `__CUDA_ARCH__`, so a mixture sorts wrongly.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from instrument.binary import contents, interface
from instrument.binary.elf import Elf
from instrument.binary.embedded_ptx import embedded_ptx
from instrument.binary.fatbin import MAX_IMAGE_BYTES, Image
from instrument.support.damage import Damaged, reading
from instrument.support.errors import InstrumentError

MAX_PTX_BYTES = 1 << 28
_ARCH = re.compile(r"sm_([0-9]+)([af]?)")
_LOC = re.compile(r"\.loc\s")
_DEVICE_RUNTIME_NAME = "cudaGetParameterBufferV2"  # only NVIDIA's libcudadevrt defines it
_DEVICE_RUNTIME_PTX = re.compile(rf"\.visible \.func [^\n]{{,80}} {_DEVICE_RUNTIME_NAME}\(")
_LTO_IR = b"\xed\x43\x4e\x7f", b"BC\xc0\xde"


class NoPtx(InstrumentError):
    """Some device code has no PTX that we may use. The cause says which flag would give it."""


def ptx_of(blobs: Sequence[bytes], arch: str, *, whole: bool = False) -> list[str]:
    """Returns the text of each PTX module in what a program loaded, for a GPU such as `sm_90`.

    Each blob is a fatbin, a cubin, PTX, a host object or an archive. Several are a link's inputs,
    which may follow its output. Inputs that have no PTX are left out if any other has it,
    unless the `whole` is needed.
    """
    if any(len(each) > 2 * MAX_IMAGE_BYTES for each in blobs):
        raise InstrumentError("its module is larger than the limit of 1 GiB")
    modules: list[str] = []
    refusals: list[NoPtx] = []
    expected = 0
    with reading("its module"):
        pieces = [piece for blob in blobs for piece in _pieces(blob)]
        has_output = len(pieces) > 1 and _is_linked(pieces[0], arch)
        for group in (pieces[1:], pieces[:1]) if has_output else (pieces,):
            missing = len(refusals)
            found: list[str] = []
            for piece in group:
                try:
                    found += _of_piece(piece, arch)
                except NoPtx as refusal:
                    refusals.append(refusal)
                if sum(map(len, found)) > MAX_PTX_BYTES:
                    raise InstrumentError("its PTX is larger than the limit of 256 MiB")
            # The output's copies of PTX serve where they make up for inputs that have none.
            modules = max(modules, found, key=len)
            expected = expected or len(found) + len(refusals)
            if modules and len(refusals) == missing:
                break
    if not modules:
        raise refusals[0] if refusals else NoPtx("its module has no device code")
    if whole and len(modules) < expected:
        raise NoPtx(
            f"its function pointers may pass to or from other code, and {refusals[0].cause}"
        )
    return list(dict.fromkeys(modules))


_Piece = Sequence[Image] | Elf | bytes
"""One module: a fatbin's images, a cubin, or what should be PTX."""


def _pieces(blob: bytes) -> list[_Piece]:
    if not blob.startswith(contents.MAGICS):
        return [blob]
    pieces: list[_Piece] = []
    for part in contents.parts_in(blob):
        if part.elf and part.elf.machine == "EM_CUDA":
            pieces.append(part.elf)
        pieces += [each.fatbin.images for each in part.fatbins if each.fatbin.images]
    return pieces


def _is_device_runtime(elf: Elf) -> bool:
    return elf.is_relocatable and any(
        each.section and each.name == _DEVICE_RUNTIME_NAME for each in elf.symbols
    )


def _is_linked(piece: _Piece, arch: str) -> bool:
    if isinstance(piece, Elf | bytes) or any(each.kind == "ptx" for each in piece):
        return False
    cubin = _nearest(piece, "cubin", arch)
    return not cubin or not Elf(cubin.code()).is_relocatable


def _of_piece(piece: _Piece, arch: str) -> list[str]:
    if isinstance(piece, bytes):
        return [_of_text(piece)]
    if not isinstance(piece, Elf):
        return _of_fatbin(piece, arch)
    if modules := embedded_ptx(piece):
        return modules
    raise NoPtx("it was loaded as a cubin with no PTX; compile it with -lineinfo")


def _of_text(code: bytes) -> str:
    if code.startswith(_LTO_IR):
        raise NoPtx("it is LTO IR, with no PTX; link it with -lineinfo, or compile without -dlto")
    code = code.partition(b"\0")[0]
    if b".version" not in code:
        raise Damaged("it is not a fatbin, a cubin or PTX")
    return code.decode("utf-8-sig", errors="replace")


def _of_fatbin(images: Sequence[Image], arch: str) -> list[str]:
    cubin = _nearest(images, "cubin", arch)
    if not cubin:
        if ptx := _nearest(images, "ptx", arch):
            text = _of_text(ptx.code())
            return [] if _DEVICE_RUNTIME_PTX.search(text) else [text]
        raise _refusal(images, arch)
    elf = Elf(cubin.code())
    if _is_device_runtime(elf):
        return []
    number, suffix = _split(cubin.arch)
    source = interface.virtual_arch(elf) or number
    wanted = f"sm_{source}{suffix if source == number else ''}"
    own = [
        _of_text(each.code())
        for each in images
        if each.kind == "ptx" and each.is_readable and each.arch == wanted
    ][:1]
    if own and _LOC.search(own[0]):
        return own
    copies = embedded_ptx(elf)
    if modules := copies if any(map(_LOC.search, copies)) else own or copies:
        return modules
    raise _refusal(images, wanted)


def _split(arch: str) -> tuple[int, str]:
    found = _ARCH.fullmatch(arch)
    if not found:
        raise InstrumentError(f"{arch} is not an architecture such as sm_90")
    return int(found[1]), found[2]


def _nearest(images: Sequence[Image], kind: str, arch: str) -> Image | None:
    """Returns the newest and most specific image of a kind that the GPU can run."""
    gpu = _split(arch)[0]

    def fits(image: Image) -> bool:
        number, suffix = _split(image.arch)
        if suffix == "a":
            return number == gpu
        return number <= gpu and (number // 10 == gpu // 10 or (kind == "ptx" and not suffix))

    def rank(image: Image) -> tuple[int, int]:
        number, suffix = _split(image.arch)
        return number, ("", "f", "a").index(suffix)

    usable = (each for each in images if each.kind == kind and each.is_readable and fits(each))
    return max(usable, key=rank, default=None)


def _refusal(images: Sequence[Image], arch: str) -> NoPtx:
    virtual = arch.replace("sm_", "compute_")
    mend = f"build it with -gencode arch={virtual},code={virtual}"
    others = [each.arch for each in images if each.kind == "ptx" and each.is_readable]
    if others and arch not in others:
        listed = ", ".join(dict.fromkeys(others)).replace("sm_", "compute_")
        return NoPtx(f"its only PTX is for {listed}, which is not the code that runs here; {mend}")
    if any(each.kind == "lto" for each in images):
        return NoPtx(f"it has LTO IR but no PTX; {mend}")
    return NoPtx(f"it has no PTX; {mend}")
