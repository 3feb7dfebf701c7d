"""Words counts and lists for messages."""

from collections.abc import Sequence


def counted(count: int, noun: str, plural: str = "") -> str:
    """Returns text such as `1 file` or `1,200 files`."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Joins at most `most` names, with dots for any others."""
    return ", ".join([*names[:most], "..."] if len(names) > most else names)
