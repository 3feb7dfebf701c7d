"""Runs clang over a draft, and mends the draft until clang accepts it or nothing more helps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from instrument.pipeline.job import Job, Translation
from instrument.platforms.cuda import frontend as cuda
from instrument.repl.host_side import HostSide
from instrument.repl.listing import Diagnostic
from instrument.repl.redefinition import Draft
from instrument.repl.step import Output
from instrument.repl.storage import Storage
from instrument.support import cache, process
from instrument.support.errors import InstrumentError
from instrument.support.files import write_atomically
from instrument.toolchain.flags import Flags

_FLAGS = (
    *("-ferror-limit=0", "-Wno-macro-redefined", "-Wno-unused-value", "-Wno-unused-result"),
    # Diagnostics name lines of the file itself, which belong to one piece each.
    *("-Xclang", "-fno-diagnostics-use-presumed-location", "-fno-diagnostics-show-line-numbers"),
)
_MAX_ROUNDS = 32
_MAX_ERRORS_SHOWN = 20


class _Mended(Exception):
    """The draft has changed, so both sides are to be compiled again."""


def flags_for(given: Flags, directories: Iterable[str]) -> Flags:
    searched = (f"-iquote{folder}" for folder in directories)
    return replace(given, compiler=(*_FLAGS, *searched, *given.compiler))


def translate(job: Job, draft: Draft, storage: Storage, output: Output) -> tuple[HostSide, str]:
    """Compiles both sides of the input `job.source`. The device's IR is empty if not needed."""
    translator = _Translator(job, draft)
    while True:
        try:
            host = HostSide(translator.host_ir(), storage, draft)
            # New definitions are checked for the device now, though nothing may use them yet.
            is_needed = host.has_device_code or any(each.is_lasting for each in draft.new)
            device_ir = translator.device_ir() if is_needed else ""
        except _Mended:
            continue
        output.write("stderr", "".join(translator.warnings))
        return host, device_ir if host.has_device_code else ""


class _Translator:
    def __init__(self, job: Job, draft: Draft) -> None:
        self._job, self._draft = job, draft
        self._rounds = 0
        self._first_failure: InstrumentError | None = None
        # Headers are precompiled without the folders that could hold others of the same names.
        self._precompiles = not job.flags.directories("-I") and not any(cuda.search_paths())
        self.warnings: dict[str, None] = {}

    def host_ir(self) -> str:
        return self._translate(cuda.host_ir)

    def device_ir(self) -> str:
        return self._translate(lambda job: cuda.device_ir(job, job.archs[0], for_tools=True))

    def _translate(self, translate: Callable[[Job], Translation]) -> str:
        listing = self._draft.listing(self._precompiles)
        source = _stored(listing.text)
        job = replace(self._job, source=source, precompiled_text=listing.precompiled_text)
        try:
            translation = translate(job)
        except process.ToolFailed as failure:
            if listing.precompiled_text and str(source) not in failure.output:
                self._precompiles = False  # so that the error names the line of its #include
                raise _Mended from None
            errors = [each for each in listing.diagnostics(failure.output, source) if each.is_error]
            self._rounds += 1
            if self._rounds < _MAX_ROUNDS and self._draft.mend(errors):
                self.warnings.clear()
                raise _Mended from None
            self._first_failure = self._first_failure or self._failure(errors, failure.output)
            if self._rounds < _MAX_ROUNDS and self._draft.reconsider(errors):
                raise _Mended from None
            raise self._first_failure from None
        except InstrumentError as error:
            cause = error.cause.replace(str(source), str(self._job.source))
            raise InstrumentError(cause, error.mend) from None
        said = filter(listing.is_news, listing.diagnostics(translation.messages, source))
        self.warnings.update(dict.fromkeys(each.text for each in said))
        return translation.text

    def _failure(self, errors: list[Diagnostic], output: str) -> InstrumentError:
        text = "".join(each.text for each in errors[:_MAX_ERRORS_SHOWN]) or output
        if len(errors) > _MAX_ERRORS_SHOWN:
            text += f"and {len(errors) - _MAX_ERRORS_SHOWN:,} more errors"
        return InstrumentError(f"compiling {self._job.source} failed:\n{text.rstrip()}")


def _stored(text: str) -> Path:
    """Stores text under its digest, so that the cache knows a session that it has seen before."""
    file = cache.directory("products") / f"{cache.digest(text)}.cu"
    if not file.exists():
        write_atomically(file, text)
    return file
