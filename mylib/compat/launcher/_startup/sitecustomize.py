"""Python imports this as it starts, in each process of `python -m mylib run`.

It waits for the first import of a library that mylib switches, or of an extension that it provides. Until then torch
is not loaded, so helper processes start as fast as ever, and what a program puts in the environment before it imports
torch still counts.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))


def _load(name: str, folders: list[str]) -> ModuleType | None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _wait_for_a_client(settings: dict) -> None:
    def find_a_missing_extension(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in settings["extensions"]:
            return None
        start(None)
        return importlib.util.find_spec(name)

    def start(module: ModuleType | None) -> None:
        if last_resort not in sys.meta_path:  # an extension started it while it was being found
            return
        hook.stop()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not last_resort]
        if importlib.util.find_spec("mylib") is None:  # it was found in the working directory
            sys.path.append(os.path.dirname(_PACKAGE))
        importlib.import_module("mylib.compat.launcher").start(settings)

    imports = _load("_imports", [_PACKAGE])  # not through the package, which loads torch
    assert imports is not None
    hook = imports.AfterImport(settings["libraries"].__contains__, start, outermost=True)
    hook.start()
    last_resort: Any = SimpleNamespace(find_spec=find_a_missing_extension)
    sys.meta_path.append(last_resort)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
_settings = json.loads(os.environ.get("MYLIB_RUN", "{}"))
if _settings.get("prefix") == sys.prefix:  # another environment may have another torch
    _wait_for_a_client(_settings)
sys.modules[__name__] = _load("sitecustomize", sys.path) or sys.modules[__name__]  # the one that this file hides
