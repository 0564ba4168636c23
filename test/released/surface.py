"""The names, signatures, schemas and C++ declarations of the mylib that is imported, as plain data."""

import importlib
import inspect
import re
from pathlib import Path

import torch

import mylib

PACKAGES = ("mylib", "mylib.ops", "mylib.compat", "mylib.layers", "mylib.onnx")


def parameters_of(function) -> list[dict]:
    def describe(parameter):
        default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        return {"name": parameter.name, "kind": parameter.kind.name} | default

    return [describe(parameter) for parameter in inspect.signature(function).parameters.values()]


def _own_members(cls) -> list[str]:
    own = [base for base in cls.__mro__ if base.__module__.startswith("mylib")]
    return sorted({name for base in own for name in vars(base) if name in ("__init__", "__call__") or name[0] != "_"})


def python_names() -> dict[str, list[dict] | None]:
    """Each public name with its parameters, or None if it is no function."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = found[f"{package.__name__}.{name}"] = getattr(package, name)
            for member in _own_members(value) if inspect.isclass(value) else ():
                found[f"{package.__name__}.{name}.{member}"] = getattr(value, member)
    return {name: parameters_of(value) if inspect.isfunction(value) else None for name, value in found.items()}


def schemas() -> dict[str, str]:
    """Private operators count too: stored backward graphs name them."""
    found = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("mylib::")]
    return {schema.name: str(schema) for schema in sorted(found, key=str)}


def _split_parameters(text: str) -> list[str]:
    return [" ".join(part.split()) for part in re.split(r",(?![^<>{}]*[>}])", text)]


def headers() -> dict[str, dict[str, list[str]]]:
    """For each installed header, its exported functions: the result type, then each parameter."""
    declaration = re.compile(r"^MYLIB_API\s+([^(;]+?)\s+(\w+)\(([^;]*)\);", re.MULTILINE)
    return {
        path.name: {
            name: [" ".join(result.split()), *_split_parameters(parameters)]
            for result, name, parameters in declaration.findall(path.read_text())
        }
        for path in sorted((Path(mylib.__file__).parent / "include/mylib").glob("*.h"))
    }
