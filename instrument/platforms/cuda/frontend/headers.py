"""Lists the headers that a compilation sought in vain. A cached one rests on them too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_FOLDER_OPTIONS = ("-I", "-iquote", "-isystem", "-idirafter")
_SYSTEM_FOLDERS = ("/usr/local/include", "/usr/include")
_NAME = rb'\s*([<"])([^<>"\n\0]+)[>"]'
_INCLUDE = re.compile(rb"include(?:_next)?" + _NAME)
# Libraries wrap `__has_include` in macros with names such as `BOOST_HAS_INCLUDE`.
_QUERY = re.compile(rb"(?:has_include|HAS_INCLUDE)\w*\s*\((?:" + _NAME + rb")?")
_MACRO = re.compile(rb"define[ \t]+\w+[ \t]" + _NAME)


def search_paths() -> list[str | None]:
    """Returns the part of the environment that decides which headers clang finds."""
    return [os.environ.get(name) for name in _SEARCH_PATHS]


def absent(options: Sequence[str], used: Sequence[Path], fixed: Sequence[Path]) -> list[Path]:
    """Lists where a new file would hide one that was `used`, or would satisfy a `__has_include`.

    Nobody is expected to add files to the `fixed` folders, which are the toolchain's.
    """
    folders = [each for each in _folders(options) if Path(each) not in fixed]
    unchanging = (*map(str, fixed), "/usr/lib/", "/usr/include/c++/")
    file_names = {path.name for path in used}
    included, queried, beside = set[str](), set[str](), set[str]()
    texts = {path: path.read_bytes() for path in used if path.is_file() and path.suffix != ".pch"}
    # A name may come from a macro, which any of the program's own files may define.
    own = (text for path, text in texts.items() if not str(path).startswith(unchanging))
    in_macros = [name for text in own for name in _MACRO.findall(text)]
    in_macros += re.findall(b"=" + _NAME, os.fsencode("\n".join(options)))
    for path, text in texts.items():
        is_own = not str(path).startswith(unchanging)
        asked = _QUERY.findall(text) if b"has_inc" in text or b"HAS_INC" in text else []
        asked += in_macros if is_own and (b"", b"") in asked else []
        read = _INCLUDE.findall(text) + (in_macros if is_own else [])
        read = [each for each in read if os.path.basename(os.fsdecode(each[1])) in file_names]
        for names, found in ((included, read), (queried, asked)):
            for bracket, name in ((bracket, os.fsdecode(name)) for bracket, name in found if name):
                names.add(name)
                if bracket == b'"' and is_own:
                    beside.add(os.path.join(path.parent, name))
    candidates = beside | {f"{folder}/{name}" for folder in folders for name in included | queried}
    candidates |= {f"{folder}/{name}" for folder in _SYSTEM_FOLDERS for name in queried}
    return [Path(each) for each in sorted(candidates) if not os.path.exists(each)]


def _folders(options: Sequence[str]) -> Iterator[str]:
    words = iter(options)
    for word in words:
        if option := next((each for each in _FOLDER_OPTIONS if word.startswith(each)), None):
            yield os.path.abspath(word.removeprefix(option) or next(words, ""))
    for listed in filter(None, search_paths()):
        yield from map(os.path.abspath, listed.split(":"))
