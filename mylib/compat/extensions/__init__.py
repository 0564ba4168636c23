"""Stand-ins for the compiled extensions of other libraries, with their originals' signatures and conventions.

`provide` adds an importer after Python's own, so it serves only what is missing.
"""

import functools
import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from mylib._imports import when_imported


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
        ),
    ),
    "MultiScaleDeformableAttention": Extension("MultiScaleDeformableAttention", "_attention"),
    "groundingdino": Extension(
        "groundingdino._C",
        "_attention",
        ("groundingdino.models.GroundingDINO.ms_deform_attn.multi_scale_deformable_attn_pytorch",),
    ),
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, extension: Extension) -> None:
        self.extension = extension

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin="mylib") if name == self.extension.module else None

    def exec_module(self, module: ModuleType) -> None:
        source = importlib.import_module(f"{__name__}.{self.extension.source}")
        vars(module).update({name: getattr(source, name) for name in source.__all__})

    def is_in_use(self) -> bool:
        return getattr(sys.modules.get(self.extension.module), "__loader__", None) is self

    def replace_bypass(self, function: str, owner: ModuleType) -> None:
        if self.is_in_use():
            setattr(owner, function, getattr(importlib.import_module(f"{__name__}._bypasses"), function))


_importers = {name: _Importer(extension) for name, extension in EXTENSIONS.items()}


def provide(name: str, *, force: bool = False) -> None:
    """Supplies a compiled extension that is missing. Call it before the library that needs it is imported.

    Args:
        name: "mmcv", "MultiScaleDeformableAttention" or "groundingdino".
        force: stand in even if the real extension is installed, as when it was built for another torch.
    """
    if name not in EXTENSIONS:
        raise ValueError(f"provide: name must be one of {list(EXTENSIONS)}, got {name!r}")
    importer, extension = _importers[name], EXTENSIONS[name]
    if importer.is_in_use():
        return
    bypasses = [path.rpartition(".") for path in extension.bypasses]
    has_real_one = sys.modules.get(extension.module) is not None
    went_without = not has_real_one and any(owner in sys.modules for owner, _, _ in bypasses)
    if went_without or (force and has_real_one):
        raise RuntimeError(f"provide: {name} has been imported already; call provide({name!r}) before that")
    if importer not in sys.meta_path:
        sys.meta_path.append(importer)
        for owner, _, function in bypasses:
            when_imported(owner, functools.partial(importer.replace_bypass, function))
    if force:
        sys.meta_path = [importer, *(finder for finder in sys.meta_path if finder is not importer)]


def standing_in() -> list[str]:
    """The extensions that have been imported from here."""
    return [importer.extension.module for importer in _importers.values() if importer.is_in_use()]


def waiting() -> list[str]:
    """The extensions that are provided, and that nothing has imported yet."""
    provided = [importer.extension.module for importer in _importers.values() if importer in sys.meta_path]
    return [module for module in provided if module not in sys.modules]
