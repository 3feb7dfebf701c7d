"""The rules of docs/architecture.md."""

import ast
import functools
import re

from support import ROOT

import instrument

# Each imports only from those before it.
LAYERS = [
    *("support", "ir", "binary", "toolchain", "ptx", "sites", "analysis", "dialects"),
    *("results", "plugin", "reports", "run", "pipeline", "platforms"),
    *(
        "frameworks",
        "jit",
        "interposer",
        "repl",
        "cc",
        "testing",
        "pytest_plugin",
        "cli",
        "__main__",
    ),
]


@functools.cache
def imports(folder):
    """Pairs each file with each name that it imports, such as `instrument.ir.Module`."""
    found = []
    for file in sorted((ROOT / folder).rglob("*.py")):
        path = file.relative_to(ROOT)
        installed = ("instrument", *path.parts) if path.parts[0] == "passes" else path.parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = []
                if isinstance(node, ast.ImportFrom):
                    prefix = [*installed[: -node.level], *filter(None, [node.module])]
                found += ((str(path), ".".join([*prefix, n.name])) for n in node.names)
    return found


def importers(package, *folders):
    found = (pair for folder in folders for pair in imports(folder))
    return {file for file, name in found if f"{name}.".startswith(f"{package}.")}


def layer_of(file):
    return file.split("/")[1].removesuffix(".py")


def test_each_layer_imports_only_from_those_before_it():
    files = (str(each.relative_to(ROOT)) for each in (ROOT / "instrument").rglob("*.py"))
    assert set(map(layer_of, files)) == {*LAYERS, "__init__"}
    upward = [
        (file, name)
        for file, name in imports("instrument")
        if name.partition(".")[0] == "instrument"
        and layer_of(file) != "__init__"
        and f"{name}.".split(".")[1] not in LAYERS[: LAYERS.index(layer_of(file)) + 1]
    ]
    assert upward == []


def test_the_manual_lists_the_same_layers():
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Layers")[2]
    listed = re.findall(r"^\| `(\w+)[^`]*` \|", table.partition("\n## ")[0], re.MULTILINE)
    assert listed == [each for each in LAYERS if each != "__main__"]


def test_the_pipeline_names_no_vendor():
    vendors = re.compile(r"cuda|nvidia|nvvm|nvcc|ptx|amd|rocm|\bhip\b|opencl|spir|sycl", re.I)
    files = list((ROOT / "instrument" / "pipeline").glob("*.py"))
    assert files
    assert [(file.name, word) for file in files for word in vendors.findall(file.read_text())] == []


def test_the_mechanism_never_imports_a_bundled_tool():
    assert importers("instrument.passes", "instrument") | importers("passes", "instrument") == set()


def test_tools_use_only_the_public_api():
    public = {f"instrument.{name}" for name in instrument.__all__}
    for package in (instrument.ir, instrument.analysis):
        public |= {f"{package.__name__}.{name}" for name in package.__all__}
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
    assert imports("runtime") == []
    for file in (ROOT / "runtime").rglob("*"):
        if file.suffix in (".h", ".cpp", ".cu"):
            for name in re.findall(r'#include "(.*)"', file.read_text()):
                assert (file.parent / name).resolve().is_relative_to(ROOT / "runtime"), file


def test_one_module_talks_to_llvm_and_one_starts_programs():
    assert importers("llvmlite.binding", "instrument", "passes") == {"instrument/ir/llvm_worker.py"}
    assert importers("subprocess", "instrument", "passes") == {"instrument/support/process.py"}
