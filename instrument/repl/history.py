"""Keeps the terminal's history. An entry is a whole input, so one press brings back a kernel."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path

_MAX_ENTRIES = 1000


def load() -> None:
    """Loads the history, and gives `input` line editing. Without readline there is neither."""
    with contextlib.suppress(ImportError, OSError, ValueError, TypeError):
        import readline

        readline.set_auto_history(False)
        readline.parse_and_bind("tab: tab-insert")  # pasted code has tabs
        readline.parse_and_bind("set enable-bracketed-paste on")
        for line in _file().read_text().splitlines()[-_MAX_ENTRIES:]:
            readline.add_history(json.loads(line))


def remember(entry: str) -> None:
    with contextlib.suppress(ImportError, OSError, ValueError):
        import readline

        if entry.strip() and entry != readline.get_history_item(
            readline.get_current_history_length()
        ):
            readline.add_history(entry)
            _file().parent.mkdir(parents=True, exist_ok=True)
            with _file().open("a") as file:  # readline's own format would split it into lines
                print(json.dumps(entry), file=file)


def _file() -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "gpu-instrument" / "history.jsonl"
