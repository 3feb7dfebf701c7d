"""Names the C header that goes beside a library of kernels: `NAME.h` for `libNAME.so`."""

from __future__ import annotations

import re
from pathlib import Path

from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, read_bytes

MARK = "/* Made by gpu-instrument, and replaced by each build. */"


def place(library: Path) -> Path:
    """Refuses to take the place of a file that we did not make."""
    stem = library.name.partition(".")[0].removeprefix("lib")
    header = library.with_name(f"{stem or 'kernels'}.h")
    check_output(header, [])
    if header == library:
        raise InstrumentError(f"{library} is the name of the library's header", "end it with .so")
    if header.exists() and not read_bytes(header).startswith(MARK.encode()):
        raise InstrumentError(
            f"the library's header would replace {header}, which we did not make",
            "give the library another name or folder",
        )
    return header


def prefix(header: Path) -> str:
    """Returns what the names of the library's functions start with."""
    name = re.sub(r"\W", "_", header.stem, flags=re.ASCII)
    return name if name[:1].isalpha() else f"kernels{name}"
