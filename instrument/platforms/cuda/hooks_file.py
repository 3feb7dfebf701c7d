"""Makes a tool of `--hooks FILE.cu`, the user's own hook functions.

The file is compiled once as a unit of the program, which owns its variables. Its device functions
are also linked into every module, where they reach those variables through pointers.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from instrument import ir, sites
from instrument.plugin.hooks import hook
from instrument.plugin.tool import Pass, Tool
from instrument.sites import Selector, Side
from instrument.support.errors import InstrumentError
from instrument.support.names import demangle, plain_name

_ACCESS = ir.FunctionType(ir.VOID, (ir.PTR, ir.I64, ir.I32))
_ACCESS_PARAMETERS = "const void* address, size_t size, unsigned site"


@dataclass(frozen=True)
class _Known:
    side: Side
    selector: Selector | None
    type: ir.FunctionType = _ACCESS
    parameters: str = _ACCESS_PARAMETERS

    def declaration(self, name: str) -> str:
        space = "__device__ " if self.side == "device" else ""
        return f'extern "C" {space}void {name}({self.parameters})'


_KNOWN = {
    "instrument_on_read": _Known("device", sites.reads()),
    "instrument_on_write": _Known("device", sites.writes()),
    "instrument_on_atomic": _Known("device", sites.atomics()),
    "instrument_on_host_read": _Known("host", sites.reads("host")),
    "instrument_on_host_write": _Known("host", sites.writes("host")),
    "instrument_on_launch": _Known(  # the runtime calls it
        "host",
        None,
        ir.FunctionType(ir.VOID, (ir.PTR, ir.I64, ir.I32, ir.I64, ir.I32)),
        "const char* kernel, dim3 grid, dim3 block",
    ),
}


def defined_hooks(file: Path, modules: dict[Side, ir.Module]) -> list[str]:
    """Lists the hooks that a file defines, after checking that each is declared as it must be."""
    found: dict[str, set[Side]] = {}
    for side, module in modules.items():
        for function in module.definitions:
            name = plain_name(demangle(function.name))
            if not name.startswith("instrument_on_") or "::" in name:
                continue
            place = f"{file}:{function.location.line}" if function.location else str(file)
            if name not in _KNOWN:
                raise InstrumentError(
                    f"{place}: there is no hook called {name}", f"choose from {', '.join(_KNOWN)}"
                )
            mend = f"declare it as {_KNOWN[name].declaration(name)}"
            if name != function.name or function.linkage == "internal":
                raise InstrumentError(f'{place}: the hook {name} is not extern "C"', mend)
            if side == _KNOWN[name].side and (
                function.type != _KNOWN[name].type or function.is_kernel
            ):
                raise InstrumentError(f"{place}: the hook {name} has the wrong signature", mend)
            found.setdefault(name, set()).add(side)
    for name, sides in found.items():
        if (needed := _KNOWN[name].side) not in sides:
            raise InstrumentError(
                f"{file}: the hook {name} is defined for the {sides.pop()}, "
                f"but it is needed on the {needed}",
                f"declare it as {_KNOWN[name].declaration(name)}",
            )
    if not found:
        raise InstrumentError(
            f"{file} defines no hook", f"define any of {', '.join(_KNOWN)}, and not as inline"
        )
    return [name for name in _KNOWN if name in found]


def as_tool(names: list[str]) -> Pass:
    """Returns a tool whose hooks call the user's."""
    members: dict[str, object] = {"name": "hooks", "__module__": __name__, "cuda": "", "cpp": ""}
    for name in names:
        known = _KNOWN[name]
        if known.selector:
            language = "cuda" if known.side == "device" else "cpp"
            members[language] = f"{members[language]}{known.declaration(name)};\n"
            body = f"{name}(access.address, access.size, site);"
            members[name] = (
                hook(known.selector, cuda=body)
                if known.side == "device"
                else hook(known.selector, cpp=body)
            )
    tool: Pass = type("Hooks", (Tool,), members)()
    return tool
