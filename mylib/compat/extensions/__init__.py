"""What mylib provides for the compiled extensions of other libraries, with their signatures and conventions.

`provide` adds an importer after Python's own, so it serves only what is missing.
"""

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from mylib._imports import AfterImport
from mylib.compat.patching import _ledger
from mylib.compat.patching._rebind import rebind


class Extension(NamedTuple):
    module: str
    """The name under which its library imports it."""
    source: str
    """The module here whose `__all__` it gets."""
    bypasses: tuple[str, ...] = ()
    """Python functions that do the extension's work without it. They are replaced by those of `_bypasses`."""


EXTENSIONS = {
    "mmcv": Extension(
        "mmcv._ext",
        "_mmcv",
        (
            "mmcv.ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch",
            "mmcv.ops.diff_iou_rotated.diff_iou_rotated_2d",
            "mmcv.ops.carafe.carafe_naive",
            "mmcv.ops.masked_conv.masked_conv2d",
        ),
    ),
    "MultiScaleDeformableAttention": Extension("MultiScaleDeformableAttention", "_attention"),
    "groundingdino": Extension(
        "groundingdino._C",
        "_attention",
        ("groundingdino.models.GroundingDINO.ms_deform_attn.multi_scale_deformable_attn_pytorch",),
    ),
    "sam2": Extension("sam2._C", "_sam2"),
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, extension: Extension) -> None:
        self.extension = extension
        self.bypasses = [path.rpartition(".")[::2] for path in extension.bypasses]
        self.imports = AfterImport(dict(self.bypasses).__contains__, self._replace_bypasses)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="mylib") if name == self.extension.module else None

    def exec_module(self, module: ModuleType) -> None:
        source = importlib.import_module(f"{__name__}.{self.extension.source}")
        vars(module).update({name: getattr(source, name) for name in source.__all__})

    def is_in_use(self) -> bool:
        return getattr(sys.modules.get(self.extension.module), "__loader__", None) is self

    def _replace_bypasses(self, owner: ModuleType) -> None:
        for name in [name for module, name in self.bypasses if module == owner.__name__ and self.is_in_use()]:
            replacement = getattr(importlib.import_module(f"{__name__}._bypasses"), name)
            if (function := vars(owner).get(name)) is not None:
                _ledger.hold((owner, name, function), self, functools.partial(rebind, owner, name, replacement))


class Provision:
    """What `provide` returns. It is also a context manager."""

    def __init__(self, name: str) -> None:
        self._name = name

    def undo(self) -> None:
        """Later imports no longer find the extension, and its library has its own functions back.

        A module that has imported the extension keeps it.
        """
        importer = _importers[self._name]
        importer.imports.stop()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not importer]
        _ledger.release(importer)
        if importer.is_in_use():
            del sys.modules[importer.extension.module]

    def __enter__(self) -> "Provision":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


_importers = {name: _Importer(extension) for name, extension in EXTENSIONS.items()}


def provide(name: str, *, force: bool = False) -> Provision:
    """Supplies a compiled extension that is missing. Call it before the library that needs it is imported.

    Args:
        name: "mmcv", "MultiScaleDeformableAttention", "groundingdino" or "sam2".
        force: supply it even if the real extension is installed, as when it was built for another torch.

    Returns:
        A handle with `undo()`. Dropping it changes nothing.
    """
    if name not in EXTENSIONS:
        raise ValueError(f"provide: name must be one of {list(EXTENSIONS)}, got {name!r}")
    importer, extension = _importers[name], EXTENSIONS[name]
    if importer.is_in_use():
        return Provision(name)
    has_real_one = sys.modules.get(extension.module) is not None
    went_without = not has_real_one and any(owner in sys.modules for owner, _ in importer.bypasses)
    if went_without or (force and has_real_one):
        raise RuntimeError(f"provide: {name} has been imported already; call provide({name!r}) before that")
    if importer not in sys.meta_path:
        sys.meta_path.append(importer)
        importer.imports.start()
    if force:
        sys.meta_path = [importer, *(finder for finder in sys.meta_path if finder is not importer)]
    return Provision(name)


def in_use() -> list[str]:
    """The extensions that have been imported from here."""
    return [importer.extension.module for importer in _importers.values() if importer.is_in_use()]


def waiting() -> list[str]:
    """The extensions that are provided, and that nothing has imported yet."""
    provided = [importer.extension.module for importer in _importers.values() if importer in sys.meta_path]
    return [module for module in provided if module not in sys.modules]
