"""Holds a kernel's writes to the views of tensors that it is given. See tensors.h."""

from __future__ import annotations

from collections.abc import Iterable

from instrument import ir

from .origins import OBJECT, ROOM, START, VIEW, Bounds, Origins


def test_views(
    builder: ir.Builder,
    origins: Origins,
    arguments: Iterable[int],
    bounds: Bounds,
    access: tuple[ir.Value, ir.Value, ir.Value],
    is_made: ir.Value,
) -> None:
    """Tests a write against the view of whichever argument it goes through.

    `access` is its site, description and length. The write goes ahead in any case.
    """
    for argument in arguments:
        start, ticket, view, room = (
            origins.given(name, argument) for name in (START, OBJECT, VIEW, ROOM)
        )
        is_own = builder.binary("and", is_made, builder.compare("eq", bounds.object, ticket))
        offset = builder.binary("sub", bounds.offset, start)
        builder.call("__memcheck_check_view", [*access, offset, ticket, view, room, is_own])
