"""`instrument-cc -fsycl`: runs DPC++'s own steps, with ours in between. See docs/sycl.md."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from instrument.cc import plan, settings
from instrument.cc.arguments import asks_for_sycl
from instrument.cc.plan import Subcommand
from instrument.platforms.sycl.build import SyclLink
from instrument.platforms.sycl.platform import AS_WRITTEN, SyclPlatform
from instrument.platforms.sycl.sdk import Dpcpp, find_dpcpp
from instrument.plugin import loading
from instrument.plugin.tool import Pass
from instrument.support import console, process
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, make_folder, write_atomically
from instrument.toolchain.options import read_options

_NOT_LINKED_HERE = "device code is instrumented where the whole program or library is linked"
_REFUSED = {
    "--offload-new-driver": "its linker wrapper hides the device code",
    "-fsycl-link": _NOT_LINKED_HERE,
    "-fsyclbin": _NOT_LINKED_HERE,
    "-r": _NOT_LINKED_HERE,
    "-fsycl-allow-device-image-dependencies": "each library's device code is instrumented alone",
}
# It only spares the link of device code across files, which is the step that we need.
_SEPARATELY = "-fno-sycl-rdc"
_CUDA_RUNTIME = b"__instrument_join_runtime"


def run(words: Sequence[str]) -> int:
    options = read_options(words)
    given = {option.name.partition("=")[0] for option in options}
    for flag in sorted(given & _REFUSED.keys()):
        raise InstrumentError(f"the flag {flag} is not supported: {_REFUSED[flag]}", "leave it out")
    specs = settings.tool_specs(os.environ.get("INSTRUMENT_TOOLS", ""))
    plugins = loading.load_all(specs)
    SyclPlatform().recipe(plugins)  # before a download of gigabytes
    dpcpp = find_dpcpp()
    words, keep = _take_keep_folder(words)
    added = ["-fno-sycl-early-optimizations"] if asks_for_sycl(words) else []
    added += ["-fsycl-rdc"] if _SEPARATELY in given else []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        found = _ask([dpcpp.path, "-###", *words, *added], scratch)
        if "-###" in given or not any(map(_concerns_us, found.steps)):
            status = process.run_program([dpcpp.path, *words]).status
            return console.USAGE_STATUS if status else 0
        console.relay(found.messages)
        _check_targets(found.steps)
        for step in (each for each in found.steps if _is_final(each, scratch)):
            check_output(Path(step.output), [Path(o.value) for o in options if not o.name])
        if "-fsycl-device-only" in given and plugins:
            console.say(f"warning: the output is not instrumented: {_NOT_LINKED_HERE}")
        _replay(found.steps, dpcpp, plugins, scratch, keep)
    return 0


def _take_keep_folder(words: Sequence[str]) -> tuple[list[str], Path | None]:
    """Takes our own flags out of the command.

    `--keep` and `--keep-dir`, as for nvcc, are the only flags that DPC++ is not given.
    """
    rest, folder, pending = [], "", list(words)
    while pending:
        word = pending.pop(0)
        name, equals, value = word.partition("=")
        if name == "--keep-dir":
            folder = value if equals else pending.pop(0)
        elif word != "--keep":
            rest.append(word)
    keep = Path(folder) if "--keep" in words else None
    make_folder(keep)
    return rest, keep


def _ask(command: process.Command, scratch: Path) -> plan.Plan:
    """Asks DPC++ what it would run. The steps' own files will be in `scratch`."""
    try:
        said = process.run_tool(command, "DPC++", environment={"TMPDIR": str(scratch)}).stderr
    except process.ToolFailed as error:
        raise InstrumentError(
            f"DPC++ failed:\n{plan.parse(error.output).messages}".strip()
        ) from None
    found = plan.parse(said)
    for word in (word for step in found.steps for word in step.words):
        if folder := re.search(rf"{re.escape(str(scratch))}/[^/]+(?=/)", word):
            make_folder(Path(folder[0]))  # the driver removes it as it ends
    return found


def _concerns_us(step: Subcommand) -> bool:
    return step.compiles_device_code or step.takes_linked_device_code or step.is_link


def _check_targets(steps: Sequence[Subcommand]) -> None:
    for step in steps:
        if step.compiles_device_code and not step.value("-triple").startswith("spir64"):
            raise InstrumentError(
                f"SYCL cannot be instrumented for the target {step.value('-triple')}",
                "choose -fsycl-targets=spir64 or spir64_x86_64",
            )


def _replay(
    steps: Sequence[Subcommand], dpcpp: Dpcpp, plugins: list[Pass], scratch: Path, keep: Path | None
) -> None:
    last = steps[-1]
    link = SyclLink(dpcpp, plugins, Path(last.output), keep) if last.is_link else None
    if link:
        settings.warn_if_no_tool_is_chosen()
    for number, step in enumerate(steps):
        if step.compiles_device_code:
            step = _as_written(step)
        elif step.takes_linked_device_code and plugins:
            if not link:
                raise InstrumentError(f"this command links no program, and {_NOT_LINKED_HERE}")
            rewritten = scratch / f"instrumented-{number}.ll"
            write_atomically(rewritten, link.instrument(Path(step.words[-1])))
            step = step.replacing(step.words[-1], str(rewritten))
        elif link and step is last:
            step = _with_runtime(step, link, dpcpp, scratch)
        _run_step(step, scratch)


def _as_written(step: Subcommand) -> Subcommand:
    """Makes a compilation leave device code unoptimised, with its lines.

    DPC++'s driver takes a request for lines alone as one for no optimisation, and drops it.
    """
    has_lines = any(word.startswith("-debug-info-kind=") for word in step.words)
    lines = [] if has_lines else ["-debug-info-kind=line-tables-only"]
    return step.adding([*lines, "-default-function-attr", AS_WRITTEN])


def _with_runtime(step: Subcommand, link: SyclLink, dpcpp: Dpcpp, scratch: Path) -> Subcommand:
    # The loader does not know where DPC++ is.
    step = step.adding(["-rpath", str(dpcpp.library_directory)])
    if not (runtime := link.runtime()):
        return step
    console.relay(link.messages)
    write_atomically(scratch / "runtime.o", runtime)
    # First, so that it is constructed before the program's own variables, and outlives them.
    linker, *rest = step.words
    return Subcommand((linker, str(scratch / "runtime.o"), *rest, *link.LINKER_FLAGS))


def _is_final(step: Subcommand, scratch: Path) -> bool:
    return bool(step.output) and scratch not in Path(step.output).parents


def _run_step(step: Subcommand, scratch: Path) -> None:
    """Runs one of DPC++'s commands.

    An object or a program is made beside the other files, and then put in its place whole.
    """
    output, made = step.output, scratch / "output"
    is_final = _is_final(step, scratch)
    finished = process.run_tool(
        (step.writing_to(made) if is_final else step).words,
        f"DPC++'s {step.description}",
        environment={"TMPDIR": str(scratch)},
    )
    console.relay(finished.stderr)
    print(finished.stdout, end="")
    if not is_final:
        return
    if step.is_link and _CUDA_RUNTIME in made.read_bytes():
        raise InstrumentError(
            f"an input of {output} was compiled by instrument-cc for CUDA, as it had no -fsycl",
            "set INSTRUMENT_DEVICE=sycl, and compile it again",
        )
    write_atomically(Path(output), made.read_bytes(), executable=step.is_link)
