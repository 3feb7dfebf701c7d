"""Takes device code from a front end's IR to a unit, through the steps in `STAGES`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from instrument import ir
from instrument.analysis import CallGraph
from instrument.ir import llvm, used_lists
from instrument.pipeline import counters, debugging, linking, variables
from instrument.pipeline.instrumenter import Instrumenter, refuse_if_instrumented
from instrument.pipeline.job import Job
from instrument.pipeline.normalise import normalise_device
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.unit import DeviceCode, Foreign, Unit
from instrument.plugin.loading import blaming
from instrument.plugin.tool import Pass, Placement
from instrument.support.names import demangle

_SENDERS = ("__instrument_send", "__instrument_begin_message")
_CLEAN_UP = ["always_inliner", "sroa", "global_dead_code_eliminate"]


@dataclass
class Compilation:
    """A compilation is one architecture's module, with what its stages hand on to each other."""

    job: Job
    recipe: Recipe
    table: Table
    arch: str
    module: ir.Module
    is_whole_program: bool
    foreign: Foreign
    libraries: list[str]
    """These are the IR of hook code. The last is the device runtime."""
    own_symbols: set[str] = field(default_factory=set)
    """These kernels and variables were there before any tool ran."""
    exported: set[str] = field(default_factory=set)
    """Other modules may call these functions."""
    imports: list[str] = field(default_factory=list)
    """The program declares these variables, and the hooks file's unit holds them."""
    final_work: list[tuple[Pass, Callable[[ir.Module], None]]] = field(default_factory=list)

    def transform(self, steps: Sequence[str]) -> None:
        self.module = self.job.platform.transform(self.module, self.arch, steps)

    def link(self, libraries: Sequence[str]) -> None:
        platform = self.job.platform
        self.module = platform.link_sdk(platform.link(self.module, libraries), self.job)

    def keep(self, name: str) -> None:
        if self.job.keep_directory:
            self.job.keep(f"{self.arch}.{name}.ll", str(self.module))


Stage = Callable[[Compilation], None]


def prepare(state: Compilation) -> None:
    job, table = state.job, state.table
    job.platform.before_tools(state.module, job, has_tools=bool(state.libraries))
    own = [] if state.is_whole_program else [each.name for each in state.module.definitions]
    module = state.module = job.platform.link_sdk(state.module, job)
    linking.internalise(module, keep=[*own, *state.foreign.needed])
    if table.is_hooks_file:
        variables.export(module)
        for variable in variables.shared(module):
            table.added_variables[variable.name] = module.layout.size(variable.type)


def note_original(state: Compilation) -> None:
    """Records what the program has of its own, which later stages tell from what tools add."""
    module = state.module
    refuse_if_instrumented(module, state.job.source)
    state.own_symbols = {each.name for each in module.kernels} | {v.name for v in module.variables}
    state.exported = set() if state.is_whole_program else {each.name for each in module.functions}
    if state.job.flags.is_device_debuggable:
        debugging.mark_lines(module)


def note_foreign_calls(state: Compilation) -> None:
    """Marks as incomplete the kernels of which tools can see only a part."""
    foreign = state.foreign
    for function in state.module.functions:
        if function.name in (foreign.defined if function.is_declaration else foreign.needed):
            relation = "was built by" if function.is_declaration else "is used by code from"
            reason = f"the device function {demangle(function.name)} {relation} {foreign.compiler}"
            callers = _kernels_using(function) if function.is_declaration else None
            state.table.add_gap(reason, callers)


def _kernels_using(function: ir.Function) -> list[str] | None:
    """Returns None if any kernel may, through a table of functions."""
    module = function.module
    tables = (each for each in module.variables if not each.name.startswith("llvm."))
    if any(function.name in each.mentioned_symbols() for each in tables):
        return None
    calls = CallGraph(module)
    return [each.name for each in module.kernels if function.name in calls.symbols_reached(each)]


def add_hooks_file(state: Compilation) -> None:
    if state.arch not in state.recipe.hooks_ir:
        return
    main, library = state.module, ir.Module(state.recipe.hooks_ir[state.arch])
    used_lists.erase(library)
    # A module on its own has no runtime to find them for it, so it takes them with it.
    shared = variables.shared(library) if state.is_whole_program else []
    names = state.table.imports = [variable.name for variable in shared]
    if names:
        variables.import_by_table(library, names)
    wanted = [function.name for function in main.functions if function.is_declaration]
    for function in library.definitions:
        if function.name not in wanted and not function.name.startswith("instrument_on_"):
            function.linkage = "internal"
    state.libraries = [state.job.platform.as_library(library), *state.libraries]
    if any(each.is_declaration and each.name in names for each in main.variables):
        state.imports = names


def run_tools_on_source(state: Compilation) -> None:
    if plugins := state.recipe.plugins_for("device", "source"):
        state.module = normalise_device(
            state.module,
            state.job.platform.machine(state.arch),
            lambda function: [s for each in plugins for s in each.keeps_in_memory(function)],
        )
        _run_tools(state, "source")


def before_optimising(state: Compilation) -> None:
    state.job.platform.before_optimising(state.module)


def run_tools_on_optimised(state: Compilation) -> None:
    if state.recipe.plugins_for("device", "optimized"):
        state.transform([f"O{state.job.flags.device_level}"])
        _run_tools(state, "optimized")
    state.keep("3-instrumented")


def _run_tools(state: Compilation, placement: Placement) -> None:
    state.keep(f"2-{placement}")
    libraries = [ir.Module(text) for text in state.libraries]
    instrumenter = Instrumenter(
        state.module, "device", state.job, state.table, state.arch, libraries=libraries
    )
    with state.recipe.python_lock:
        instrumenter.run(state.recipe.plugins_for("device", placement))
    state.final_work += instrumenter.final_work
    linking.check_signatures(state.module, libraries)


def after_tools(state: Compilation) -> None:
    state.job.platform.after_tools(state.module, state.job)


def link_hooks(state: Compilation) -> None:
    state.link(state.libraries)
    if state.imports:
        variables.import_by_table(state.module, state.imports)
    # LLVM passes a hook's structs in registers only if both sides name the same target.
    for function in state.module.definitions if state.module.is_lifted else ():
        function.attributes = [a for a in function.attributes if not a.startswith('"target-')]
    counters.define_markers(state.module, state.recipe.plugins)
    linking.internalise(state.module, keep=[*state.exported, *state.foreign.needed])
    _note_additions(state)
    state.keep("4-linked")


def _note_additions(state: Compilation) -> None:
    """Lists what tools added in the table.

    The host code registers only what is in the source; the runtime registers the rest.
    """
    module, table = state.module, state.table
    added = [
        variable
        for variable in module.variables
        if variable.name not in state.own_symbols
        and variable.name not in table.imports
        and variable.linkage not in ("internal", "private")
        and variable.address_space in variables.SPACES
        and not variable.is_declaration
    ]
    kernels = [kernel for kernel in module.kernels if kernel.name not in state.own_symbols]
    table.sends_messages |= any(map(module.function, _SENDERS))
    module.keep([*added, *kernels])
    for variable in added:
        table.added_variables[variable.name] = module.layout.size(variable.type)
    table.added_kernels += [each.name for each in kernels if each.name not in table.added_kernels]


def optimise(state: Compilation) -> None:
    steps = state.job.platform.optimisation(state.job.flags.device_level)
    state.transform([*steps, "global_dead_code_eliminate"])


def place_counters(state: Compilation) -> None:
    if counters.lower(state.module, state.recipe.plugins, state.table, state.job.platform):
        state.link(state.libraries[-1:])
        _note_additions(state)
        state.transform(_CLEAN_UP)


def run_final_work(state: Compilation) -> None:
    for plugin, work in state.final_work:
        with blaming(f"the pass {plugin.name}"):
            with state.recipe.python_lock:
                work(state.module)
            state.transform(_CLEAN_UP)


def bind_state(state: Compilation) -> None:
    state.job.platform.bind_state(state.module)


def note_recursion(state: Compilation) -> None:
    if state.job.platform.has_stack_limit:
        calls = CallGraph(state.module)  # a kernel that launches itself gets a new stack each time
        recursing = calls.reaching(lambda each: not each.is_kernel and calls.is_recursive(each))
        state.table.recursive_kernels |= {each.name for each in recursing if each.is_kernel}


def finish(state: Compilation) -> None:
    job = state.job
    job.platform.after_optimising(state.module)
    if job.flags.is_device_debuggable:
        debugging.restore(state.module)
    state.keep("5-final")
    if state.is_whole_program:
        job.platform.check_defined(state.module, job, state.foreign.defined)


STAGES: tuple[Stage, ...] = (
    prepare,
    note_original,
    note_foreign_calls,
    add_hooks_file,
    run_tools_on_source,
    before_optimising,
    run_tools_on_optimised,
    after_tools,
    link_hooks,
    optimise,
    place_counters,
    run_final_work,
    bind_state,
    note_recursion,
    finish,
)
_FOR_TOOLS = frozenset(STAGES) - {prepare, before_optimising, after_tools, optimise, finish}


def stages_through(last: Stage) -> tuple[Stage, ...]:
    return STAGES[: STAGES.index(last) + 1]


def stages_with(added: Stage, *, after: Stage) -> tuple[Stage, ...]:
    earlier = stages_through(after)
    return (*earlier, added, *STAGES[len(earlier) :])


def compile_device(
    job: Job,
    recipe: Recipe,
    front_end: Callable[[str], str],
    table: Table | None = None,
    *,
    is_whole_program: bool = True,
    foreign: Sequence[Path] = (),
    stages: Sequence[Stage] = STAGES,
) -> Unit:
    """Takes the IR that `front_end` gives for each of the job's architectures through the stages.

    Pass a `table` if other code, such as the host's, has sites in the same one. `foreign` names
    objects of the vendor's compiler, with which the code will be linked.
    """
    table = table or Table(job, recipe.plugins)
    plain = [stage for stage in stages if stage not in _FOR_TOOLS]

    def compile_for(arch: str) -> DeviceCode:
        described = job.platform.read_foreign(foreign, arch, job)
        llvm.warm_up(job.platform.machine(arch).options)
        with ThreadPoolExecutor(1) as pool:
            hooks = pool.submit(recipe.hook_libraries, job, arch)
            text = front_end(arch)
        libraries = [job.take(each) for each in hooks.result()]
        job.keep(f"{arch}.1-input.ll", text)

        def run(chosen: Sequence[Stage]) -> str:
            module = ir.Module(text)
            state = Compilation(
                job, recipe, table, arch, module, is_whole_program, described, libraries
            )
            for stage in chosen:
                stage(state)
            return str(state.module)

        if not libraries:
            return DeviceCode(arch, run(plain), None, foreign)
        unfinished = [stage for stage in plain if stage is not finish]
        return DeviceCode(arch, run(stages), lambda: run(unfinished), foreign)

    return Unit(job, table, [compile_for(arch) for arch in job.archs])
