"""Demangles c++ names."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any

_MAX_KERNEL_NAME = 100
# In relocatable device code, clang adds this to the names that are a file's own.
_FILE_SUFFIX = re.compile(r"__(intern|static)__[0-9a-f]+$")
_TYPE_NAME = "typeinfo name for "
# DPC++ makes a second kernel, for ranges that it rounds up to whole groups.
_ROUNDED_RANGE = re.compile(
    r"sycl::detail::(?:__pf_kernel_wrapper<|RoundedRangeKernel\w*<sycl::\w+<[^>]*>, \d, )(.*)>"
)
_COMMAND_GROUP = re.compile(
    r"\{lambda\([^()]*\)(#\d+)\}::operator\(\)(?:<sycl::handler>)?\(sycl::handler&\)(?: const)?"
)


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libstdc++.so.6")


@functools.cache
def demangle(name: str) -> str:
    """`_Z5scalePfi` becomes `scale(float*, int)`; other names stay as they are."""
    if not name.startswith("_Z"):
        return name
    function = _library()["__cxa_demangle"]
    function.restype = ctypes.c_void_p
    plain = _FILE_SUFFIX.sub("", name)
    address = function(plain.encode(errors="surrogateescape"), None, None, None)
    if not address:  # a pass may have cloned a kernel, and added a suffix such as `__proved`
        original, _, suffix = name.rpartition("__")
        known = demangle(original) if suffix else original
        return name if known == original else f"{known} [{suffix}]"
    text = ctypes.string_at(address).decode(errors="replace")
    _library().free(ctypes.c_void_p(address))
    return _sycl_kernel(text.removeprefix(_TYPE_NAME)) if text.startswith(_TYPE_NAME) else text


def _sycl_kernel(type: str) -> str:
    """Returns a SYCL kernel's readable name.

    It is named after a type, less what DPC++ adds and the command group that it is made in.
    """
    type = type.replace("sycl::_V1::", "sycl::")
    if wrapped := _ROUNDED_RANGE.fullmatch(type):
        type = wrapped[1].rstrip()
    return _COMMAND_GROUP.sub(r"{lambda\1}", type)


def plain_name(signature: str) -> str:
    """`void ns::scale<float>(float*)` becomes `ns::scale`."""
    kept, depth = [], 0
    for character in signature.replace("(anonymous namespace)::", ""):
        depth += character in "<("
        if not depth:
            kept.append(character)
        depth -= character in ">)"
    return "".join(kept).removesuffix(" const").rpartition(" ")[2]


def short_kernel_name(signature: str) -> str:
    if len(signature) <= _MAX_KERNEL_NAME:
        return signature
    return f"{plain_name(signature)[:_MAX_KERNEL_NAME]}<...>"
