"""Makes a step of the host's IR: only new code runs, and earlier variables stay where they are."""

from __future__ import annotations

from collections.abc import Iterator

from instrument import ir
from instrument.analysis.calls import live_symbols
from instrument.repl import listing, pruning
from instrument.repl.redefinition import Draft
from instrument.repl.storage import EXPORT_PREFIX, LOCAL_PREFIXES, Home, Storage, keys_of
from instrument.support.errors import InstrumentError

ENTRY = "__instrument_repl_run"
_CONSTRUCTORS, _REGISTER, _LOAD = (
    "llvm.global_ctors",
    "__cuda_register_globals",
    "__cuda_module_ctor",
)
_MANAGED = ".managed."  # in the names of the variables that the front end adds for one


class HostSide:
    """The host module of one step, and what it needs of the device and of earlier steps."""

    def __init__(self, text: str, storage: Storage, draft: Draft) -> None:
        self.module = module = ir.Module(text)
        pruning.forget_used_lists(module)
        self._stubs = dict(self._registered("__cudaRegisterFunction"))
        self._stand_ins = dict(self._registered("__cudaRegisterVar"))
        self._keys = keys_of(module, filter(self._is_shared, module.variables))
        self.storage = storage.after(draft, self._keys.values())
        self._earlier = {name for name, key in self._keys.items() if key in self.storage}
        initialisers = self._define_entry()
        new = [name for name in self._keys if name not in self._earlier and self._is_eager(name)]
        self.has_work = bool(initialisers or new)
        self._live = live_symbols(module, [ENTRY, *new], self._earlier)
        self._refuse_unsupported()

    @property
    def kernels(self) -> list[str]:
        """The kernels that the step can launch, by their symbols on the device."""
        return [kernel for kernel, stub in self._stubs.items() if stub in self._live]

    @property
    def new_device_variables(self) -> list[str]:
        return [name for name, own in self._stand_ins.items() if own not in self._earlier]

    @property
    def has_device_code(self) -> bool:
        return bool(self.kernels or self.new_device_variables)

    def calls(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self._live)

    def home_of(self, variable: ir.Variable, key: str, size: int) -> Home | None:
        """Returns the home of a device variable's stand-in; None if this step first has it."""
        if variable.name not in self._stand_ins:
            self._add_stand_in(variable, key, size)
        name = self._stand_ins[variable.name]
        return self.storage.find(self._keys[name], size) if name in self._earlier else None

    def finish(self, library: int) -> str:
        """Returns the step's final IR, and enters its own variables in `storage`."""
        module, roots = self.module, [ENTRY]
        self._refresh_what_is_shown()
        self._let_interruptions_in()
        self._register_only_own()
        imports = {}
        for name, key in self._keys.items():
            variable = module.variable(name)
            if not variable or name not in self._live:
                continue
            size, threaded = module.layout.size(variable.type), _thread_word(variable)
            if name in self._earlier:
                symbol = self.storage.find(key, size).symbol
                module.add_variable(f"@{symbol} = external {threaded}global {variable.type}")
                imports[name] = f"@{symbol}"
                continue
            symbol = f"{EXPORT_PREFIX}{library}_{len(roots)}"
            is_lazy = variable.is_constant or "<" in key
            self.storage.add(key, Home(symbol, size, is_lazy and " at " not in key))
            if variable.initializer and variable.initializer.text == "undef":
                module.add_variable(_zeroed(variable))
            module.add_variable(f"@{symbol} = {threaded}alias {variable.type}, {variable.value}")
            roots.append(symbol)
        module.replace_symbols(imports)
        if self.has_device_code:
            entry = "{ i32, ptr, ptr }"
            module.add_variable(
                f"@{_CONSTRUCTORS} = appending global [1 x {entry}] "
                f"[{entry} {{ i32 65535, ptr @{_LOAD}, ptr null }}]"
            )
            roots.append(_CONSTRUCTORS)
        pruning.keep_only(module, roots)
        return str(module)

    def _registered(self, callee: str) -> Iterator[tuple[str, str]]:
        """Yields each symbol on the device, with that of its stand-in on the host."""
        function = self.module.function(_REGISTER)
        for call in function.instructions if function else ():
            if call.callee == callee:
                own, name = call.arguments[1].name, self.module.variable(call.arguments[2].name)
                variable = self.module.variable(own)
                if own and name and name.data and not (variable and variable.is_declaration):
                    yield name.data[:-1].decode(errors="surrogateescape"), own

    def _is_shared(self, variable: ir.Variable) -> bool:
        if variable.name in self._stand_ins.values():
            return True
        is_ours = variable.name.startswith(("llvm.", "__cuda_", ".")) or (
            listing.WRAPPER in variable.name
        )
        if (
            is_ours
            or not variable.initializer
            or variable.linkage in ("private", "available_externally")
        ):
            return False
        return not (variable.is_constant and variable.mentioned_symbols())

    def _is_eager(self, name: str) -> bool:
        variable = self.module.variable(name)
        is_own = bool(variable and variable.linkage == "external" and not variable.is_constant)
        return is_own or name.partition(_MANAGED)[0] in self._stand_ins.values()

    def _define_entry(self) -> list[str]:
        """Defines the function that calls the new initialisers, and returns their names."""
        module, unordered, ordered = self.module, [], []
        constructors = module.variable(_CONSTRUCTORS)
        assert constructors and constructors.initializer  # the divider has one
        for entry in ir.elements(constructors.initializer):
            _, callee, subject = ir.elements(entry)
            function = module.function(callee.name)
            if not function or function.name == _LOAD:
                continue
            if function.name.startswith("_GLOBAL__sub_I_"):
                ordered = self._new_initialisers(function)
            elif not subject.name:
                raise _unsupported_attribute()
            elif subject.name not in self._earlier:  # a static member of a template
                unordered.append(function)
        if module.variable("llvm.global_dtors"):
            raise _unsupported_attribute()
        calls = "".join(f"  call void {each.value.text}()\n" for each in (*unordered, *ordered))
        module.add_function(f"define void @{ENTRY}() {{\n{calls}  ret void\n}}")
        return [each.name for each in (*unordered, *ordered)]

    def _new_initialisers(self, caller: ir.Function) -> list[ir.Function]:
        callees = [f for call in caller.instructions if (f := self.module.function(call.callee))]
        start, end = (n for n, f in enumerate(callees) if listing.DIVIDER in f.mentioned_symbols())
        variables = filter(None, map(self.module.variable, self._keys.keys() - self._earlier))
        new = {each.name for each in variables if not each.is_constant}
        of_precompiled_headers = [f for f in callees[:start] if f.mentioned_symbols() & new]
        return of_precompiled_headers + callees[end + 1 :]

    def _refuse_unsupported(self) -> None:
        if "__tls_init" in self._live:
            raise InstrumentError(
                "a thread_local variable outside a function cannot have a constructor here",
                "make it a static variable of a function",
            )

    def _add_stand_in(self, variable: ir.Variable, key: str, size: int) -> None:
        """Registers a variable that clang does not, as the host cannot name a function's static."""
        module = self.module
        name = self._stand_ins[variable.name] = module.unused_name("stand_in")
        own = module.add_variable(f"@{name} = internal global [{size} x i8] undef").value
        # A `__host__ __device__` function has a static variable on each side.
        is_static = variable.name.startswith(LOCAL_PREFIXES)
        self._keys[name] = f"{key} on the device" if is_static else key
        if self._keys[name] in self.storage:
            self._earlier.add(name)
            return
        self._live.add(name)
        function = module.function(_REGISTER)
        assert function  # a kernel or a variable led here
        text = module.add_string(variable.name.encode(errors="surrogateescape"))
        zero, is_constant = (ir.Value.integer(ir.I32, n) for n in (0, variable.address_space == 4))
        arguments = [function.parameters[0].value, own, text, text, zero]
        arguments += [ir.Value.integer(ir.I64, size), is_constant, zero]
        ir.Builder.before(function.blocks[-1].terminator).call("__cudaRegisterVar", arguments)

    def _register_only_own(self) -> None:
        unwanted = {*self._stubs.values(), *self._keys} - (self._live - self._earlier)
        function = self.module.function(_REGISTER)
        for instruction in function.instructions if function else ():
            if any(
                operand.is_global and operand.name in unwanted for operand in instruction.operands
            ):
                instruction.erase()

    def _let_interruptions_in(self) -> None:
        """Polls before library calls: a signal would hardly find a `printf` loop outside libc."""
        for function in self.module.definitions:
            place = function.location if function.name in self._live else None
            is_typed = place and place.file.endswith(">")  # as an input's name does
            for call in function.instructions if is_typed else ():
                callee = self.module.function(call.callee)
                if callee and callee.is_declaration and not callee.name.startswith(("llvm.", "__")):
                    ir.Builder.before(call).call("__instrument_repl_poll")

    def _refresh_what_is_shown(self) -> None:
        module = self.module
        for function in module.definitions:
            if listing.SHOWING_WRAPPER in function.name and function.name.endswith("top_levelEv"):
                names = function.mentioned_symbols().intersection(self._stand_ins.values())
                for variable in filter(None, map(module.variable, sorted(names))):
                    size = ir.Value.integer(ir.I64, module.layout.size(variable.type))
                    builder = ir.Builder.at_start(function.blocks[0])
                    builder.call("__instrument_repl_refresh", [variable.value, size])


def _thread_word(variable: ir.Variable) -> str:
    return "thread_local " if " thread_local" in str(variable).partition(" global ")[0] else ""


def _zeroed(variable: ir.Variable) -> str:
    alignment = f", align {variable.alignment}" if variable.alignment else ""
    return f"{variable.value.text} = internal global {variable.type} zeroinitializer{alignment}"


def _unsupported_attribute() -> InstrumentError:
    return InstrumentError(
        "the attributes constructor, destructor and init_priority are not supported here",
        "call the function in a statement",
    )
