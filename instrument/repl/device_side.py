"""Makes a step of the device's IR: its kernels use the variables that earlier steps hold."""

from __future__ import annotations

from collections.abc import Mapping

from instrument import ir
from instrument.analysis.calls import CallGraph, live_symbols
from instrument.pipeline import variables
from instrument.repl import pruning
from instrument.repl.host_side import HostSide
from instrument.repl.storage import Home, keys_of
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle

_CONSTANT = 4


def prepare(text: str, host: HostSide) -> tuple[str, dict[str, Home]]:
    """Returns the step's module, and the variables in it that are only placeholders.

    They stay variables until `place_variables`, so that tools see their names, sizes and spaces.
    """
    module = ir.Module(text)
    pruning.forget_used_lists(module)
    shared = {each.name: each for each in variables.shared(module)}
    keys = keys_of(module, shared.values())
    roots = [*host.kernels, *host.new_device_variables]
    homes: dict[str, Home | None] = {}
    # An earlier variable's initialiser is not followed, so each is looked up as it is reached.
    while fresh := (
        live_symbols(module, roots, [name for name in shared if homes.get(name, True)])
        & shared.keys() - homes.keys()
    ):
        for name in sorted(fresh):
            size = module.layout.size(shared[name].type)
            homes[name] = host.home_of(shared[name], keys[name], size)
    earlier = {name: home for name, home in homes.items() if home}
    pruning.forget_annotations(module, [shared[name] for name in earlier])
    for name in earlier:
        module.add_variable(_placeholder(shared[name]))
    pruning.keep_only(module, roots)
    own = [shared[name] for name in homes if name not in earlier]
    for variable in own:  # so that CUDA can find each by its name
        module.add_variable(str(variable).replace(" = internal ", " = ", 1))
    module.keep(own)
    return str(module), earlier


def place_variables(text: str, addresses: Mapping[str, int]) -> str:
    """Puts the address of each placeholder's real variable in its place."""
    if not addresses:
        return text
    module = ir.Module(text)
    for variable in filter(None, map(module.variable, addresses)):
        address = f"inttoptr (i64 {addresses[variable.name]} to "
        cast, generic = f"addrspacecast ({variable.value} to ptr)", f"{address}ptr)"
        module.erase(variable)
        for other in module.variables:
            if cast in str(other):
                module.add_variable(str(other).replace(cast, generic))
        for function in module.definitions:
            if variable.name in function.mentioned_symbols():
                for instruction in function.instructions:
                    if cast in instruction.text:
                        instruction.text = instruction.text.replace(cast, generic)
        if variable.address_space != _CONSTANT:
            module.replace_symbols({variable.name: f"{address}{variable.value.type})"})
        elif any(variable.name in each.mentioned_symbols() for each in module.definitions):
            raise InstrumentError(  # another module's constant bank has no address in that space
                f"the __constant__ variable {demangle(variable.name)} cannot be reached this way",
                "define it in the same input as the launch",
            )
    return str(module)


def _placeholder(variable: ir.Variable) -> str:
    space, alignment = variable.address_space, variable.alignment or 1
    return (
        f"{variable.value.text} = addrspace({space}) externally_initialized global "
        f"{variable.type} zeroinitializer, align {alignment}"
    )


def function_pointers(text: str) -> tuple[bool, bool]:
    """Returns whether a module makes pointers to device functions, and whether it calls any."""
    calls = CallGraph(ir.Module(text))
    return any(not each.is_declaration for each in calls.address_taken), bool(calls.indirect_calls)
