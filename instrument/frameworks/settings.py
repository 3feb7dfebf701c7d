"""Carries a run's tools and device to its Python processes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

_VARIABLE = "INSTRUMENT_SCRIPT"


def environment(tools: Sequence[str], names: Sequence[str], device: str) -> dict[str, str]:
    """Returns the variables for a run. `tools` are as the user gave them."""
    return {
        _VARIABLE: json.dumps({"tools": list(tools), "names": list(names), "device": device}),
        # The preloaded library puts this on Python's path.
        "INSTRUMENT_PYTHON_STARTUP": os.path.join(os.path.dirname(__file__), "startup"),
    }


def tools() -> list[str]:
    return list(_read().get("tools", []))


def tool_names() -> list[str]:
    return list(_read().get("names", []))


def device() -> str:
    return str(_read().get("device", "auto"))


def _read() -> dict[str, Sequence[str]]:
    return dict(json.loads(os.environ.get(_VARIABLE) or "{}"))
