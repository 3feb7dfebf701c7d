"""Python imports this as it starts, under `instrument run`."""

import sys

# Older Pythons must be able to read this file. The runtime reports them.
if sys.version_info >= (3, 9):  # noqa: UP036
    import importlib.machinery
    import importlib.util
    import os

    # Our package may not be installed here, so its folder is imported under a name of its own.
    _here = os.path.dirname(__file__)
    _spec = importlib.machinery.ModuleSpec("_instrument", None, is_package=True)
    _spec.submodule_search_locations = [os.path.dirname(os.path.dirname(_here))]
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    importlib.import_module("_instrument.frameworks.agent").start()

    # The installation may have one of its own, which this one hides.
    _others = [each for each in sys.path if each != _here]
    _hidden = importlib.machinery.PathFinder.find_spec(__name__, _others)
    if _hidden and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
