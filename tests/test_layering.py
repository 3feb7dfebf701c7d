"""The rules of docs/architecture.md."""

import ast
import re

from support import ROOT

import instrument


def imports(folder):
    """Each file with each name that it imports, such as `instrument.ir.Module`."""
    for file in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                path, prefix = file.relative_to(ROOT), []
                if isinstance(node, ast.ImportFrom):
                    installed = ["instrument"] * (folder == "passes") + list(path.parts)
                    prefix = installed[: -node.level] + [node.module] * bool(node.module)
                yield from ((str(path), ".".join([*prefix, n.name])) for n in node.names)


def importers(package, *folders):
    found = (pair for folder in folders for pair in imports(folder))
    return {file for file, name in found if f"{name}.".startswith(f"{package}.")}


def test_the_mechanism_never_imports_a_bundled_tool():
    assert importers("instrument.passes", "instrument") | importers("passes", "instrument") == set()


def test_tools_use_only_the_public_api():
    public = {f"instrument.{name}" for name in instrument.__all__}
    public |= {f"instrument.ir.{name}" for name in instrument.ir.__all__}
    public |= {f"instrument.analysis.{name}" for name in instrument.analysis.__all__}
    used = [pair for folder in ("passes", "examples") for pair in imports(folder)]
    assert ("passes/count.py", "instrument.Tool") in used
    assert [
        (file, name)
        for file, name in used
        if name.startswith("instrument.")
        and name not in public
        and not name.startswith(("instrument.passes.", "instrument.sites."))
    ] == []


def test_the_runtime_depends_on_nothing_else():
    assert list(imports("runtime")) == []
    for file in (ROOT / "runtime").rglob("*"):
        if file.suffix in (".h", ".cpp", ".cu"):
            for name in re.findall(r'#include "(.*)"', file.read_text()):
                assert (file.parent / name).resolve().is_relative_to(ROOT / "runtime"), file


def test_one_module_talks_to_llvm_and_one_starts_programs():
    assert importers("llvmlite.binding", "instrument", "passes") == {"instrument/ir/llvm_worker.py"}
    assert importers("subprocess", "instrument", "passes") == {"instrument/support/process.py"}


def test_the_ir_model_stands_alone():
    ours = {name for _, name in imports("instrument/ir") if name.startswith("instrument.")}
    assert {name.split(".")[1] for name in ours} == {"ir", "support"}
