"""Installs packages from conda-forge into the cache, once, and without root."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from instrument.support import cache, console
from instrument.support.errors import InstrumentError


class WillBeFetched(InstrumentError):
    """A package is not there yet, but a build may install it."""


def obtain(
    name: str,
    specs: Sequence[str],
    mend: str,
    *,
    install: bool = True,
    dependencies: bool = True,
    notice: str = "",
) -> Path:
    """Returns the folder, called `name`, that holds the packages. `mend` says how to do without it.

    `notice` is what a user should know of them before they are fetched.
    """
    notice = f" ({notice})" if notice else ""
    prefix = cache.directory() / name
    if not (prefix / "complete").exists():
        if os.environ.get("INSTRUMENT_NO_DOWNLOAD", "0") not in ("", "0"):
            raise InstrumentError(
                f"{name} was not found, and INSTRUMENT_NO_DOWNLOAD forbids fetching it", mend
            )
        if not install:
            raise WillBeFetched(
                f"{name} was not found",
                f"the first build that needs it fetches it from conda-forge{notice}; or {mend}",
            )
        _install(prefix, specs, mend, dependencies, notice)
    return prefix


def _install(
    prefix: Path, specs: Sequence[str], mend: str, dependencies: bool, notice: str
) -> None:
    import asyncio

    import rattler

    async def fetch() -> None:
        records = await rattler.solve(
            ["conda-forge"], list(specs), virtual_packages=rattler.VirtualPackage.detect()
        )
        if not dependencies:
            wanted = [rattler.MatchSpec(spec) for spec in specs]
            records = [each for each in records if any(spec.matches(each) for spec in wanted)]
        await rattler.install(records, prefix, cache_dir=downloads, show_progress=True)

    name = prefix.name
    downloads = prefix.with_name(f"{name}.downloads")
    with cache.locked(prefix.with_name(f"{name}.lock")):
        if (prefix / "complete").exists():  # another build installed it while we waited
            return
        console.say(
            f"{name} was not found; installing it once from conda-forge into {prefix}{notice}; "
            "INSTRUMENT_NO_DOWNLOAD=1 forbids this"
        )
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            asyncio.run(fetch())
        except Exception as error:
            cache.check_room()  # a full disk is a likelier cause than this error shows
            raise InstrumentError(f"installing {name} failed: {error}", mend) from None
        shutil.rmtree(downloads, ignore_errors=True)
        (prefix / "complete").touch()
