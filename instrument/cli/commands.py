"""Does what each command asks for."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import shutil
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from instrument import platforms
from instrument.cli import executables
from instrument.cli.executables import Plan
from instrument.cli.interpreters import python_for
from instrument.cli.outputs import Outputs
from instrument.interposer.helper import interposing
from instrument.pipeline.job import Job
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.request import Built, Request, check_sources, unused_tools
from instrument.platforms.cuda import bitcode
from instrument.platforms.cuda import build as building
from instrument.platforms.cuda.gpu import choose_device, find_gpu, present_gpu
from instrument.plugin import loading
from instrument.plugin.tool import Tool, option_fields
from instrument.results import folder, merging
from instrument.run import running
from instrument.run.reporting import make_report, require_tools, write_parquet
from instrument.sites import ACCESS_KINDS
from instrument.support import console
from instrument.support.errors import InstrumentError
from instrument.support.files import check_output, make_folder
from instrument.toolchain.flags import SOURCE_SUFFIXES, sort_flags


def run(arguments: Namespace) -> int:
    sources, _ = sort_flags(arguments.rest)
    make_folder(arguments.results)
    outputs = Outputs(arguments, sources)
    if sources and sources[0].suffix == ".py":
        return _run_script(sources[0], arguments, outputs)
    if not arguments.rest and arguments.program:
        name, *arguments.program = arguments.program
        if not (command := shutil.which(name)) and os.sep not in name:
            raise InstrumentError(f"there is no command {name}")
        return _run_executable(Path(command or name), arguments, outputs)
    platform = platforms.implied_by(sources, arguments.arch)
    if platform == "amd":
        raise InstrumentError(
            "code for AMD GPUs is run by a host program of your own",
            "use `instrument build --shared`, and run that program: see docs/amd.md",
        )
    if not platform and len(sources) == 1 and sources[0].suffix not in SOURCE_SUFFIXES:
        found = sources[0] if sources[0].exists() else Path(shutil.which(sources[0]) or sources[0])
        return _run_executable(found, arguments, outputs)
    host = next((source for source in sources if source.suffix != ".cl"), None)
    if platform and not host:
        raise InstrumentError(
            f"{sources[0]} has only kernels, so there is nothing to run",
            "add the source of a host program: see docs/opencl.md",
        )
    if not arguments.tool and not arguments.hooks:
        arguments.tool = ["count"]
    if not platform and arguments.device == "gpu":
        find_gpu()
    request = dataclasses.replace(_request(arguments), results=None)
    if not platform and arguments.device == "auto":
        gpu = present_gpu()
        console.say(
            f"running on the GPU, {gpu.name}" if gpu else "no usable GPU; running on the CPU device"
        )
    with tempfile.TemporaryDirectory() as scratch:
        executable = Path(arguments.keep or scratch, host.stem if host else "program")
        console.relay(_build(request, executable).messages)
        _keep_results_if(any(each.keeps_files for each in request.plugins), executable, arguments)
        has_tools = bool(request.plugins) and not platform
        plan = Plan(request.plugins, request.device) if has_tools else Plan()
        return _run_and_report(executable, plan, arguments, outputs)


def _run_script(script: Path, arguments: Namespace, outputs: Outputs) -> int:
    plan = executables.plan_for_script(script, arguments)
    arguments.program = ["--", str(script), *arguments.program]
    make_folder(arguments.keep)
    _keep_results_if(plan.keeps_files, Path(script.stem), arguments)
    nothing = f"{script} ran no kernel"
    return _run_and_report(python_for(script), plan, arguments, outputs, nothing)


def _run_executable(executable: Path, arguments: Namespace, outputs: Outputs) -> int:
    plan = executables.plan(executable, arguments)
    make_folder(arguments.keep)
    _keep_results_if(plan.keeps_files, executable, arguments)
    nothing = "" if plan.is_built else f"{executable} did not use CUDA"
    return _run_and_report(executable, plan, arguments, outputs, nothing)


def _keep_results_if(is_wanted: bool, executable: Path, arguments: Namespace) -> None:
    if is_wanted and not arguments.results:
        arguments.results = Path(f"{executable.name}.results")
        make_folder(arguments.results)


def _run_and_report(
    executable: Path, plan: Plan, arguments: Namespace, outputs: Outputs, if_empty: str = ""
) -> int:
    settings = {
        "INSTRUMENT_CPU_SEED": arguments.seed,
        "INSTRUMENT_SUPPRESSIONS": arguments.suppressions,
        "INSTRUMENT_MAX_FINDINGS": arguments.max_findings,
    }
    environment = {name: str(value) for name, value in settings.items() if value is not None}
    with contextlib.ExitStack() as stack:
        gaps: Callable[[], list[str]] = list
        if plan.device:
            interposed = stack.enter_context(
                interposing(
                    plan.plugins, plan.device, needs_driver=plan.needs_driver, keep=arguments.keep
                )
            )
            environment, gaps = environment | interposed.environment, interposed.gaps
            environment |= executables.python_environment(plan, arguments)
        outcome = running.run(
            executable,
            arguments.program,
            plugins=loading.load_all(arguments.tool),
            results=arguments.results,
            environment=environment,
            timeout=arguments.timeout,
            if_empty=if_empty,
            gaps=gaps,
        )
    return outputs.deliver(outcome.report, outcome.printed)


def _request(arguments: Namespace) -> Request:
    sources, flags = sort_flags(arguments.rest)
    plugins = loading.load_all(arguments.tool)
    if platforms.implied_by(sources, arguments.arch):
        device = arguments.device
    elif arguments.opencl_device:
        raise InstrumentError("--opencl-device is for OpenCL C, and no source ends in .cl")
    else:
        check_sources(sources)
        device = choose_device(arguments.device)
    make_folder(arguments.keep)
    return Request(
        sources,
        flags,
        plugins,
        arguments.hooks,
        device,
        arguments.arch,
        arguments.keep,
        arguments.results,
        device_name=arguments.opencl_device,
    )


def _build(request: Request, output: Path) -> Built:
    name = platforms.implied_by(request.sources, request.archs) or request.device
    return platforms.find(name).build(request, output)


def build(arguments: Namespace) -> int:
    request = dataclasses.replace(_request(arguments), is_shared=arguments.shared)
    built = _build(request, arguments.output)
    console.relay(built.messages)
    kinds = Counter(
        (side, site["kind"])
        for table in built.tables
        for side in ("device", "host")
        for site in table[f"{side}_sites"]
        if side == "device" or site["kind"] in ACCESS_KINDS
    )
    sites = ", ".join(f"{n} {side} {kind}" for (side, kind), n in sorted(kinds.items()))
    inserted = f"sites: {sites}" if sites else "no sites are instrumented"
    console.say(f"built {arguments.output} for {built.target}; {inserted}")
    return 0


def report(arguments: Namespace) -> int:
    outputs = Outputs(arguments, folder.find_journals(arguments.results))
    plugins = loading.load_all(arguments.tool)
    recording = merging.read(*arguments.results)
    require_tools(recording, plugins)
    if arguments.parquet:
        write_parquet(recording, plugins, arguments.parquet)
    return outputs.deliver(make_report(recording, plugins))


def opt(arguments: Namespace) -> int:
    inputs, flags = sort_flags(arguments.rest)
    if len(inputs) != 1:
        raise InstrumentError(
            "`instrument opt` takes one module", "join several with `instrument link`"
        )
    bitcode.check_suffix(arguments.output, bitcode.OUTPUT_SUFFIXES)
    check_output(arguments.output, inputs)
    make_folder(arguments.keep)
    ptx = bitcode.read_ptx(inputs[0])
    archs = building.choose_archs(arguments.arch or ([bitcode.arch_for(ptx)] if ptx else []), "gpu")
    job = Job(inputs[0], platforms.find("gpu"), flags, archs, arguments.keep)
    recipe = Recipe(loading.load_all(arguments.tool), "gpu")
    if arguments.hooks:
        check_sources([arguments.hooks])
        recipe = building.with_hooks(recipe, dataclasses.replace(job, source=arguments.hooks))
    table = bitcode.optimise(job, recipe, arguments.output, ptx)
    job.keep("sites.json", table.encode())
    console.relay("".join(job.messages) + unused_tools(recipe.plugins, [table.content]))
    return 0


def link(arguments: Namespace) -> int:
    bitcode.check_suffix(arguments.output, bitcode.IR_SUFFIXES)
    check_output(arguments.output, [arguments.main, *arguments.libraries])
    linked = bitcode.link(arguments.main, arguments.libraries, only_needed=arguments.only_needed)
    bitcode.write_ir(linked, arguments.output)
    return 0


def tools(_: Namespace) -> int:
    shared = option_fields(Tool)
    for name in sorted(loading.installed()):
        try:
            (plugin,) = loading.find(name)
        except InstrumentError as error:
            print(f"{name:12}cannot be loaded: {error.cause}")
            continue
        print(f"{name:12}{(inspect.getdoc(plugin) or '').splitlines()[0]}")
        for option, field in option_fields(plugin).items():
            if option not in shared:
                default = "" if field.default is dataclasses.MISSING else field.default
                print(f"{'':14}{option}={default}")
    print(f"{'none':12}Insert nothing.")
    print(f"\nEvery tool also takes the patterns {', '.join(f'{name}=' for name in shared)}.")
    return 0
