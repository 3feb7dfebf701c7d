"""Defines and parses the command line."""

from __future__ import annotations

import argparse
import difflib
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

from instrument.cli import commands, doctor
from instrument.support.errors import InstrumentError


def parse(words: list[str]) -> argparse.Namespace:
    """Parses a command. Words that are not our options go to `rest`; after `--`, to `program`."""
    split = words.index("--") if "--" in words else len(words)
    parser = _parser()
    own, rest = _separate(words[:split], parser)
    arguments = parser.parse_args(own)
    arguments.rest, arguments.program = rest, words[split + 1 :]
    if arguments.program and words[0] != "run":
        raise InstrumentError("only `instrument run` takes arguments after --")
    return arguments


def _separate(words: list[str], parser: argparse.ArgumentParser) -> tuple[list[str], list[str]]:
    """Splits our options from the rest, in which argparse would take `-ofoo` and lose order."""
    if not words or words[0] not in ("run", "build", "opt"):
        return words, []
    actions: Any = next(action.choices for action in parser._actions if action.choices)
    options = actions[words[0]]._option_string_actions
    own, rest, pending = [words[0]], [], words[:0:-1]
    while pending:
        word = pending.pop()
        action = options.get(word.partition("=")[0] if word.startswith("--") else word)
        if not action:
            _refuse_near_miss(word.partition("=")[0], words[0], actions)
            rest.append(word)
        else:
            own.append(word)
            if action.nargs != 0 and "=" not in word and pending:
                own.append(pending.pop())
    return own, rest


def _refuse_near_miss(option: str, command: str, parsers: Any) -> None:
    """Refuses a misspelt or misplaced option of ours, which would otherwise go to the compiler."""
    others = [name for name in parsers if option in parsers[name]._option_string_actions]
    if others:
        mend = f"it belongs to `instrument {others[0]}`"
    elif option.startswith("--") and (
        close := difflib.get_close_matches(option, parsers[command]._option_string_actions, 1, 0.8)
    ):
        mend = f"did you mean {close[0]}?"
    else:
        return
    raise InstrumentError(f"`instrument {command}` has no option {option}", mend)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _repl(arguments: argparse.Namespace) -> int:
    from instrument.repl import terminal  # no other command should wait for its libraries

    return terminal.converse(arguments.tool, arguments.device)


def _binary_command(arguments: argparse.Namespace) -> int:
    from instrument.cli import binaries  # no other command should wait for its libraries

    return binaries.replace(arguments) if "output" in arguments else binaries.inspect(arguments)


def _add_binary_options(inspect: argparse.ArgumentParser, replace: argparse.ArgumentParser) -> None:
    for each in (inspect, replace):
        each.add_argument("binary", type=Path, metavar="BINARY")
    inspect.add_argument("--sites", action="store_true", help="list every instrumented site")
    inspect.add_argument("--json", type=Path, metavar="FILE", help="write it all as data")
    inspect.add_argument(
        "--extract", type=Path, metavar="DIR", help="save the PTX and cubins, or the sections"
    )
    replace.add_argument("code", type=Path, nargs="?", metavar="NEW.ptx|NEW.cubin")
    replace.add_argument("--fatbin", type=int, metavar="N", help="which one, as inspect counts")
    replace.add_argument("--section", metavar="NAME=FILE", help="swap an ELF section instead")
    replace.add_argument(
        "--symbol",
        action="append",
        default=[],
        metavar="NAME=OFFSET:SIZE",
        help="where a symbol lies in the new section; repeatable",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="instrument", description="Instrument CUDA programs through LLVM."
    )
    parser.add_argument("--version", action="version", version=version("gpu-instrument"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, command: object, help: str, usage: str | None = None
    ) -> argparse.ArgumentParser:
        usage = usage and f"instrument {name} [options] {usage}"
        subparser = subparsers.add_parser(
            name, help=help, description=help, usage=usage, allow_abbrev=False
        )
        subparser.set_defaults(command=command)
        return subparser

    run = add(
        "run",
        commands.run,
        "run a program under tools, building it first if it is source, and report",
        "(SOURCE... [compiler flags] | EXECUTABLE | SCRIPT.py) [-- program arguments]\n"
        "       instrument run [options] -- COMMAND [arguments]",
    )
    build = add(
        "build",
        commands.build,
        "build an instrumented executable or shared library",
        "SOURCE... [compiler flags] -o OUTPUT",
    )
    report = add("report", commands.report, "report on stored results")
    opt = add(
        "opt",
        commands.opt,
        "instrument, link and lower LLVM IR or PTX",
        "IN.bc|.ll|.ptx [-O0..3] [-ftz=true] -o OUT.bc|.ll|.ptx|.cubin|.fatbin",
    )
    link = add("link", commands.link, "link LLVM modules, without duplicate reflect symbols")
    inspect = add("inspect", _binary_command, "list or extract the device code in a binary")
    replace = add("replace", _binary_command, "put edited device code into a copy of a binary")
    repl = add("repl", _repl, "run CUDA a statement at a time")
    add("tools", commands.tools, "list the installed tools and their options")
    check = add("doctor", doctor.doctor, "show what was found, what is missing, and how to mend it")
    check.add_argument(
        "--opencl-flags",
        action="store_true",
        help="print only the flags with which a host program finds OpenCL",
    )

    for each in (run, build, opt, report, repl):
        each.add_argument(
            "--tool",
            action="append",
            default=[],
            metavar="NAME[:key=value,...]|FILE.py",
            help="a tool to use; repeatable",
        )
    for each in (run, build, opt):
        each.add_argument("--hooks", type=Path, metavar="FILE.cu", help="your own hook functions")
        each.add_argument(
            "--arch",
            action="append",
            default=[],
            metavar="sm_90",
            help="repeatable; the default is the GPU present, or else sm_90",
        )
        each.add_argument("--keep", type=Path, metavar="DIR", help="save every stage's output")
    for each, default in ((run, "auto"), (build, "gpu"), (repl, "auto")):
        each.add_argument(
            "--device",
            choices=("auto", "gpu", "cpu"),
            default=default,
            help=f"where kernels run; auto takes a GPU if there is one (default: {default})",
        )
    for each in (run, build):
        each.add_argument("--results", type=Path, metavar="DIR", help="where raw results go")
        each.add_argument(
            "--opencl-device",
            default="",
            metavar="TEXT",
            help="compile OpenCL C for the device with this in its or its platform's name",
        )
    build.add_argument("--shared", action="store_true", help="make a shared library")
    for each in (run, report):
        each.add_argument("--json", type=Path, metavar="FILE", help="write the report as data")
        each.add_argument("--html", type=Path, metavar="FILE", help="write it as a web page")
        each.add_argument("--sarif", type=Path, metavar="FILE", help="write it for code scanning")
        each.add_argument(
            "--source-root", type=Path, metavar="DIR", help="where the sources are, if they moved"
        )
        each.add_argument(
            "--allow-incomplete",
            action="store_true",
            help="exit with 0, not 67, if a checker's run is incomplete",
        )
        each.add_argument(
            "--baseline",
            type=Path,
            metavar="RESULTS|FILE.json",
            help="compare with an earlier run",
        )
        each.add_argument(
            "--fail-on",
            action="append",
            default=[],
            metavar="FIGURE[:N%]|findings",
            help="fail if that is worse than in the baseline; repeatable",
        )
    run.add_argument(
        "--timeout", type=_seconds, metavar="SECONDS", help="end the program after this long"
    )
    run.add_argument(
        "--suppressions", type=Path, metavar="FILE", help="findings to leave out, as KIND:PLACE"
    )
    run.add_argument(
        "--max-findings", type=int, metavar="N", help="keep at most N findings (default: 1000)"
    )
    run.add_argument("--seed", type=int, help="vary the CPU device's schedule, repeatably")
    report.add_argument(
        "results", type=Path, nargs="+", metavar="RESULTS", help="results folders, to be merged"
    )
    report.add_argument("--parquet", type=Path, metavar="DIR", help="export a trace's tables")
    link.add_argument("--only-needed", action="store_true", help="take only what is referenced")
    link.add_argument("main", type=Path, metavar="MAIN.bc")
    link.add_argument("libraries", type=Path, nargs="+", metavar="LIBRARY.bc")
    _add_binary_options(inspect, replace)
    for each in (build, opt, link, replace):
        each.add_argument("-o", "--output", type=Path, required=True, metavar="OUTPUT")
    return parser
