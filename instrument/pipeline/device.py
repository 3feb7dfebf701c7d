"""The device side: from a front end's IR to instrumented, linked and optimised IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from instrument import ir
from instrument.analysis.calls import CallGraph
from instrument.ir import used_lists
from instrument.pipeline import counters, debugging, hooks_file, linking
from instrument.pipeline.instrumenter import Instrumenter, refuse_if_instrumented
from instrument.pipeline.job import Job
from instrument.pipeline.normalise import normalise_device
from instrument.pipeline.recipe import Recipe
from instrument.pipeline.table import Table
from instrument.pipeline.target import DeviceCode
from instrument.platforms.cuda import nvlink, tensor_maps
from instrument.plugin.loading import blaming
from instrument.plugin.tool import Pass, Placement
from instrument.support.names import demangle

_SENDERS = ("__instrument_send", "__instrument_begin_message")
_CLEAN_UP = ["always_inliner", "sroa", "global_dead_code_eliminate"]


def _kernels_using(function: ir.Function) -> list[str] | None:
    """None if any kernel may, through a table of functions."""
    module = function.module
    tables = (each for each in module.variables if not each.name.startswith("llvm."))
    if any(function.name in each.mentioned_symbols() for each in tables):
        return None
    calls = CallGraph(module)
    return [each.name for each in module.kernels if function.name in calls.symbols_reached(each)]


class DeviceBuild:
    def __init__(
        self, job: Job, recipe: Recipe, arch: str, table: Table, foreign: Sequence[Path] = ()
    ) -> None:
        """`foreign` holds device code that nvcc built, with which this module will be linked."""
        self._foreign = foreign
        self._foreign_names = nvlink.symbols_of(foreign, arch, job)
        self._job, self._recipe, self._arch, self._table = job, recipe, arch, table
        self._backend = recipe.backend
        self._optimisation = self._backend.optimisation(job.flags.device_level)
        self._plugins = recipe.plugins_for("device")
        self.dependencies: list[Path] = []
        self._libraries: list[str] = []
        self._runtime = ""
        self._final_work: list[tuple[Pass, Callable[[ir.Module], None]]] = []

    def compile_hooks(self) -> None:
        """Separate from `run`, so that it can overlap the front end."""
        if self._plugins:
            products = self._recipe.tool_libraries(self._job, self._arch)
            products.append(self._recipe.runtime_library(self._job, self._arch))
            for product in products:
                self.dependencies += product.dependencies
                self._job.messages.append(product.messages)
            self._libraries = [product.data.decode() for product in products]
            self._runtime = self._libraries[-1]

    def run(self, text: str, *, is_whole_program: bool = True) -> DeviceCode:
        job = self._job
        job.keep(f"{self._arch}.1-input.ll", text)
        module = self.prepare(text, is_whole_program)
        if not self._plugins:
            return DeviceCode(
                self._arch, self._finish(module, is_whole_program), None, self._foreign
            )
        refuse_if_instrumented(module, job.source)
        self._note_foreign_calls(module)
        own_symbols = {each.name for each in module.kernels} | {v.name for v in module.variables}
        own_functions = set() if is_whole_program else {each.name for each in module.functions}
        imports = self._add_hooks_library(module, is_whole_program)
        if job.flags.is_device_debuggable:
            debugging.mark_lines(module)
        module = self.instrument(module)
        self._backend.after_tools(module, job)
        module = self._backend.link(module, self._libraries, job, self._arch)
        if imports:
            hooks_file.import_variables(module, imports)
        counters.define_markers(module, self._recipe.plugins)
        linking.internalise(module, keep=own_functions | self._foreign_names.needed)
        self._note_additions(module, own_symbols)
        job.keep(f"{self._arch}.4-linked.ll", str(module))
        module = self._transform(module, [*self._optimisation, "global_dead_code_eliminate"])
        if counters.lower(module, counters.field_names(self._recipe.plugins), self._table):
            module = self._backend.link(module, [self._runtime], job, self._arch)
            self._note_additions(module, own_symbols)
            module = self._transform(module, _CLEAN_UP)
        for plugin, work in self._final_work:
            with blaming(f"the pass {plugin.name}"):
                with self._recipe.python_lock:
                    work(module)
                module = self._transform(module, _CLEAN_UP)
        module = self._backend.bind_state(module, job, self._arch)
        if self._recipe.device == "gpu":
            calls = CallGraph(module)  # a kernel that launches itself gets a new stack each time
            recursing = calls.reaching(lambda each: not each.is_kernel and calls.is_recursive(each))
            self._table.recursive_kernels |= {each.name for each in recursing if each.is_kernel}
        return DeviceCode(
            self._arch,
            self._checked(module, is_whole_program),
            lambda: self._optimise(self.prepare(text, is_whole_program)),
            self._foreign,
        )

    def instrument(self, module: ir.Module) -> ir.Module:
        job = self._job
        if plugins := self._recipe.plugins_for("device", "source"):
            module = normalise_device(
                module,
                self._backend.machine(self._arch),
                lambda function: [s for each in plugins for s in each.keeps_in_memory(function)],
            )
            job.keep(f"{self._arch}.2-source.ll", str(module))
            self._instrument(module, "source")
        self._backend.before_optimising(module)
        if self._recipe.plugins_for("device", "optimized"):
            module = self._transform(module, [f"O{job.flags.device_level}"])
            job.keep(f"{self._arch}.2-optimized.ll", str(module))
            self._instrument(module, "optimized")
        job.keep(f"{self._arch}.3-instrumented.ll", str(module))
        return module

    def prepare(self, text: str, is_whole_program: bool) -> ir.Module:
        module = ir.Module(text)
        self._backend.before_tools(module, self._job, has_tools=bool(self._plugins))
        own_functions = () if is_whole_program else [each.name for each in module.definitions]
        module = self._backend.link(module, (), self._job, self._arch)
        linking.internalise(module, keep=[*own_functions, *self._foreign_names.needed])
        if self._table.is_hooks_file:
            hooks_file.export_variables(module)
            for variable in hooks_file.shared_variables(module):
                self._table.added_variables[variable.name] = module.layout.size(variable.type)
        return module

    def _note_foreign_calls(self, module: ir.Module) -> None:
        """A tool that sees only part of a kernel cannot vouch for it."""
        theirs, needed = self._foreign_names.defined, self._foreign_names.needed
        for function in module.functions:
            if function.name in (theirs if function.is_declaration else needed):
                relation = "was built by" if function.is_declaration else "is used by code from"
                reason = f"the device function {demangle(function.name)} {relation} nvcc"
                callers = _kernels_using(function) if function.is_declaration else None
                self._table.add_gap(reason, callers)

    def _add_hooks_library(self, main: ir.Module, is_whole_program: bool) -> list[str]:
        """Returns the names of the variables that belong to the hooks file's own unit."""
        if self._arch not in self._recipe.hooks_ir:
            return []
        library = ir.Module(self._recipe.hooks_ir[self._arch])
        used_lists.erase(library)
        # A module on its own has no runtime to find them for it, so it takes them with it.
        shared = hooks_file.shared_variables(library) if is_whole_program else []
        names = [variable.name for variable in shared]
        declared = [variable.name for variable in main.variables if variable.is_declaration]
        self._table.imports = names
        if names:
            hooks_file.import_variables(library, names)
        wanted = [function.name for function in main.functions if function.is_declaration]
        for function in library.definitions:
            if function.name not in wanted and not function.name.startswith("instrument_on_"):
                function.linkage = "internal"
        self._libraries.insert(0, linking.as_library(library))
        # The program itself may declare one of them `extern`.
        return names if set(names) & set(declared) else []

    def _instrument(self, module: ir.Module, placement: Placement) -> None:
        libraries = [ir.Module(text) for text in self._libraries]
        instrumenter = Instrumenter(
            module,
            "device",
            self._job,
            self._table,
            device=self._recipe.device,
            arch=self._arch,
            libraries=libraries,
            dialect=self._backend.dialect,
        )
        with self._recipe.python_lock:
            instrumenter.run(self._recipe.plugins_for("device", placement))
        self._final_work += instrumenter.final_work
        linking.check_signatures(module, libraries)

    def _note_additions(self, module: ir.Module, own: set[str]) -> None:
        """The host code registers only what is in the source; the runtime registers the rest."""
        added = [
            variable
            for variable in module.variables
            if variable.name not in own
            and variable.name not in self._table.imports
            and variable.linkage not in ("internal", "private")
            and variable.address_space in (1, 4)
            and not variable.is_declaration
        ]
        kernels = [kernel for kernel in module.kernels if kernel.name not in own]
        self._table.sends_messages |= any(map(module.function, _SENDERS))
        module.keep([*added, *kernels])
        for variable in added:
            self._table.added_variables[variable.name] = module.layout.size(variable.type)
        known = self._table.added_kernels
        known += [kernel.name for kernel in kernels if kernel.name not in known]

    def _transform(self, module: ir.Module, steps: list[str]) -> ir.Module:
        return self._backend.transform(module, self._arch, steps)

    def _optimise(self, module: ir.Module) -> str:
        self._backend.before_optimising(module)
        self._backend.after_tools(module, self._job)
        return str(self._transform(module, [*self._optimisation, "global_dead_code_eliminate"]))

    def _finish(self, module: ir.Module, is_whole_program: bool) -> str:
        return self._checked(ir.Module(self._optimise(module)), is_whole_program)

    def _checked(self, module: ir.Module, is_whole_program: bool) -> str:
        tensor_maps.keep_in_place(module)
        if self._job.flags.is_device_debuggable:
            debugging.restore(module)
        self._job.keep(f"{self._arch}.5-final.ll", str(module))
        if is_whole_program:
            self._backend.check_defined(module, self._job, self._foreign_names.defined)
        return str(module)
