"""Reads users' files, and writes outputs whole or not at all."""

from __future__ import annotations

import errno
import os
import uuid
from pathlib import Path

from instrument.support.errors import InstrumentError

MAX_INPUT_BYTES = 1 << 30


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("INSTRUMENT_CACHE") or home / "gpu-instrument").absolute()


def cannot_write(path: Path, error: OSError) -> InstrumentError:
    """Returns the error for a file, or for the cache if it is one of the cache's."""
    if not path.is_relative_to(cache := cache_folder()):
        return InstrumentError(f"cannot write {path}: {error.strerror}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return InstrumentError(
            f"the cache folder {cache} is full: {error.strerror}",
            "make room, or set INSTRUMENT_CACHE to another folder; this one may be deleted",
        )
    is_read_only = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
    return InstrumentError(
        f"the cache folder {cache} {'is read-only' if is_read_only else 'cannot be written'}: "
        f"{error.strerror}",
        "set INSTRUMENT_CACHE to a folder that you can write",
    )


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_INPUT_BYTES:
            raise InstrumentError(f"{path} is larger than the limit of 1 GiB")
        return path.read_bytes()
    except OSError as error:
        raise InstrumentError(f"cannot read {path}: {error.strerror}") from None


def write_atomically(path: Path, data: bytes | str, *, executable: bool = False) -> None:
    content = data.encode(errors="surrogateescape") if isinstance(data, str) else data
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if path.is_symlink() or path.is_char_device() or path.is_fifo():
            if path.is_symlink() and (path.is_file() or not path.exists()):
                write_atomically(path.resolve(), content, executable=executable)
            else:  # /dev/stdout and the like must not be replaced
                path.write_bytes(content)
            return
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o777 if executable else 0o666)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def make_folder(path: Path | None) -> None:
    try:
        if path:
            path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InstrumentError(f"cannot make the folder {path}: {error.strerror}") from None


def check_output(path: Path, inputs: list[Path]) -> None:
    """Refuse, before any work is done, an output that cannot be written or is also an input."""
    if path.is_dir():
        raise InstrumentError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InstrumentError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InstrumentError(f"the output {path} is also an input", "choose another output")
