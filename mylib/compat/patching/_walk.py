"""Finds all the code that a function can reach, and checks that each object in memory is what its file defines.

Such a walk takes milliseconds. It notes every name that it looked up, so a later call only checks those for changes.
"""

import ast
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from mylib._torch import can_dynamo_compare
from mylib.compat.patching import _releases
from mylib.compat.patching._origins import LIBRARIES, is_a_stranger, is_the_users, layers_of, package_of
from mylib.compat.patching._redirect import is_redirected
from mylib.compat.patching._source import Binding, Chain, Import, Source, chains_in, digest

_ABSENT: Any = object()


class Distrusted(Exception):
    """Some code that a replacement would bypass is not the library's own. The text says which."""


class Walk:
    def __init__(self, keeps: Collection[str]) -> None:
        self._keeps = keeps
        self._places: dict[tuple[int, str], tuple[Callable[[str, Any], Any], str, Any]] = {}
        self._functions: dict[FunctionType, tuple[Any, ...]] = {}
        self._parameters: dict[FunctionType, list[Chain]] = {}
        self.objection: str | None = None
        self.definitions: list[tuple[Source, str, Binding]] = []
        """All that it has vouched for."""
        self.unimported: set[str] = set()
        """The modules that it could not follow, since nothing has imported them yet."""
        self.classes: set[type] = set()
        """Those of the switched libraries that the code names."""
        self.named_functions: list[tuple[object, str, FunctionType]] = []
        """The functions that it found in modules and classes of the switched libraries."""
        self.on_instance: dict[str, frozenset[Chain]] = {}
        """For `members`: the attributes that an instance may hold, and what is read from each."""
        self.methods: set[str] = set()
        """For `members`: those among them that are methods of the class."""

    def is_current(self) -> bool:
        for get, name, value in self._places.values():
            if get(name, _ABSENT) is not value:
                return False
        for function, (code, defaults) in self._functions.items():
            if function.__code__ is not code or function.__defaults__ is not defaults:
                return False
        return True

    def function(self, value: Any, name: str | None = None) -> list[Chain]:
        """Vouches for a function and the globals that it names. Returns what it reads from its parameters.

        The first parameter is called "" there. `name` is where it was found, if not in an argument.
        """
        if is_redirected(value):
            self._watch(value)
        *wrappers, inner = layers = layers_of(value)
        shown = name or getattr(inner, "__qualname__", type(inner).__name__)
        for layer in layers:
            if isinstance(layer, FunctionType):
                self._watch(layer)
        if not isinstance(inner, FunctionType):
            raise Distrusted(f"{shown} has been replaced")
        source = _source_of(inner.__globals__)
        if (found := source.definition_of(inner.__code__)) is None:
            raise Distrusted(f"{shown} has other code than its file")
        qualified, statement = found
        outside = [layer for layer in wrappers if package_of(layer) != package_of(inner)]  # it may wrap its own
        has_extra = len(outside) > len(getattr(statement, "decorator_list", ())) and inner.__qualname__ == qualified
        if has_extra or any(is_a_stranger(package_of(layer), source.imported_packages) for layer in wrappers):
            raise Distrusted(f"{shown} has been wrapped")
        if inner not in self._parameters:
            self._parameters[inner] = []  # so that recursion ends
            self._require_released(source, qualified, statement)
            if not _has_its_defaults(value if is_redirected(value) and not wrappers else inner, statement):
                raise Distrusted(f"the defaults of {shown} have been changed")
            self._parameters[inner] = self._follow_names(inner, source, statement)
        return self._parameters[inner]

    def members(self, kind: type, chains: Iterable[Chain], after: type | None = None) -> None:
        """Vouches for what these chains reach on a class, and for all that those methods reach through `self`.

        With `after`, the chains start at `super(after, self)`.
        """
        start = kind.__mro__.index(after) + 1 if after in kind.__mro__ else 0
        pending = [(chain, kind.__mro__[start:]) for chain in chains]
        done = set()
        while pending:
            chain, classes = entry = pending.pop()
            if entry in done or any(name in self._keeps for name in chain):
                continue
            done.add(entry)
            name = chain[0]
            self.on_instance[name] = self.on_instance.get(name, frozenset()) | {chain[1:]}
            for index, owner in enumerate(classes):
                if (member := self._read(owner, name)) is _ABSENT:
                    continue
                if isinstance(function := getattr(kind, name, None), FunctionType):
                    self.named_functions.append((kind, name, function))
                for root, *rest in self._member(kind, owner, name, member):
                    if rest and root in ("", "super"):
                        pending.append((tuple(rest), classes[index + 1 :] if root else kind.__mro__))
                break

    def full_name(self, chain: Chain) -> None:
        if (module := sys.modules.get(chain[0])) is not None:
            self._onward(module, chain[1:])

    def _follow_names(self, function: FunctionType, source: Source, statement: ast.stmt) -> list[Chain]:
        code, imports = function.__code__, dict(source.imports_in(statement))
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        local, on_parameters = {*code.co_varnames, *code.co_cellvars}, []
        for chain in dict.fromkeys(chains_in(statement)):
            root, rest = chain[0], chain[1:]
            if any(name in self._keeps for name in chain):
                continue
            if root in parameters or root == "super":
                on_parameters.append(("" if root in parameters[:1] else root, *rest))
            elif root in imports:
                origin, attribute = imports[root]
                if (module := self._read_module(origin)) is not None:
                    self._onward(module, (attribute, *rest) if attribute else rest)
            elif root not in local and root in function.__globals__:
                self._onward(self._in_module(function.__globals__, root), rest)
        return on_parameters

    def _onward(self, value: Any, rest: Chain) -> None:
        if isinstance(value, ModuleType) and rest:
            self._onward(self._in_module(vars(value), rest[0]), rest[1:])
        elif isinstance(value, type) and package_of(value) in LIBRARIES:
            made = ("__post_init__",) if hasattr(value, "__dataclass_fields__") else ("__init__",)
            self.classes.add(value)
            if (id(value), (chain := rest or made)[0]) not in self._places:
                before = self.on_instance, self.methods
                self.on_instance, self.methods = {}, set()  # these are another object's
                self.members(value, [chain])
                self.on_instance, self.methods = before

    def _in_module(self, namespace: dict[str, Any], name: str) -> Any:
        module, value = namespace["__name__"], namespace.get(name, _ABSENT)
        package, is_new = module.partition(".")[0], (id(namespace), name) not in self._places
        self._places[id(namespace), name] = namespace.get, name, value
        if not is_new or value is _ABSENT:
            return value
        is_followed = package in LIBRARIES or any(function.__globals__ is namespace for function in self._parameters)
        if is_followed and str(namespace.get("__file__")).endswith((".py", ".pyc")):
            if isinstance(value, FunctionType) and module in sys.modules and can_dynamo_compare(value):
                self.named_functions.append((sys.modules[module], name, value))
            if not (isinstance(value, ModuleType) and value.__name__ == f"{module}.{name}"):  # a package's own module
                self._as_bound(_source_of(namespace), name, value)
        elif callable(value):
            expected = [package, "mylib"] if is_followed else [package]  # it may be an extension that mylib provides
            if any(is_a_stranger(package_of(layer), expected) for layer in layers_of(value)):
                raise Distrusted(f"{module}.{name} has been replaced")
        return value

    def _member(self, kind: type, owner: type, name: str, member: Any) -> list[Chain]:
        is_property = isinstance(member, (property, functools.cached_property))
        is_static = isinstance(member, staticmethod)
        if is_property:
            member = member.fget if isinstance(member, property) else member.func
        elif isinstance(member, (staticmethod, classmethod)):
            member = member.__func__
        if callable(member) and not is_property:
            self.methods.add(name)
        if package_of(owner) in LIBRARIES:
            chains = self._as_bound(_source_of(_namespace_of(owner)), f"{owner.__qualname__}.{name}", member)
            return [] if is_static else chains
        is_data = is_property and not any(package_of(base) in LIBRARIES for base in kind.__mro__)
        if callable(member) and is_the_users(member) and not is_data:
            raise Distrusted(f"{owner.__name__}.{name} is not the library's own")
        return []

    def _as_bound(self, source: Source, name: str, value: Any) -> list[Chain]:
        """Vouches for the value of a name in a file."""
        shown, bindings = f"{source.module}.{name}", source.bindings.get(name, [])
        is_function = callable(value) and isinstance(layers_of(value)[-1], FunctionType)
        if is_function:
            self._watch(layers_of(value)[-1])
        binding = next((binding for binding in bindings if _gives(source, name, binding, value)), None)
        if binding is None and (bindings or (callable(value) and not _is_passed_on(name, value))):
            raise Distrusted(f"{shown} has been replaced")
        if binding is not None and not (is_function and isinstance(binding, ast.FunctionDef)):
            self._require_released(source, name, binding)
        if is_function and package_of(layers_of(value)[-1]) in (*LIBRARIES, source.module.partition(".")[0]):
            return self.function(value, shown)
        if isinstance(binding, Import) and binding.attribute and (origin := sys.modules.get(binding.module)):
            self._in_module(vars(origin), binding.attribute)
        return []

    def _require_released(self, source: Source, name: str, binding: Binding) -> None:
        self.definitions.append((source, name, binding))
        if source.doubt and not _releases.is_released(digest(name, binding)):
            raise Distrusted(f"{source.module}.{name} is unknown: {source.doubt}")

    def _read(self, owner: type, name: str) -> Any:
        value = vars(owner).get(name, _ABSENT)
        if owner.__module__ != "builtins":
            self._places[id(owner), name] = vars(owner).get, name, value
        return value

    def _read_module(self, name: str) -> ModuleType | None:
        """A module that a function imports may be missing today, and then be imported and changed."""
        self._places[id(sys.modules), name] = sys.modules.get, name, sys.modules.get(name, _ABSENT)
        if name not in sys.modules:
            self.unimported.add(name)
        return sys.modules.get(name)

    def _watch(self, function: FunctionType) -> None:
        self._functions[function] = function.__code__, function.__defaults__


def _gives(source: Source, name: str, binding: Binding, value: Any) -> bool:
    """Whether running that statement of the file could have given this value."""
    inner = layers_of(value)[-1] if callable(value) else value
    if isinstance(binding, Import):
        origin = sys.modules.get(binding.module)
        if binding.attribute is None:
            return value is origin
        if value is getattr(origin, "__dict__", {}).get(binding.attribute, _ABSENT):
            package = binding.module.partition(".")[0]
            if package not in LIBRARIES or not isinstance(inner, FunctionType):
                return True
        return _is_passed_on(binding.attribute, value) or _is_renamed(binding, value)
    if isinstance(binding, ast.ClassDef):
        return isinstance(value, type) and (value.__module__, value.__qualname__) == (source.module, name)
    if isinstance(binding, (ast.FunctionDef, ast.AsyncFunctionDef)):
        if isinstance(inner, FunctionType) and (found := source.definition_of(inner.__code__)) and found[1] is binding:
            return True
        # Some decorators keep no trace of what they wrap. They give a closure or an object of their own.
        is_made = "<locals>" in inner.__qualname__ if isinstance(inner, FunctionType) else not inspect.isbuiltin(inner)
        return bool(binding.decorator_list) and is_made and not is_the_users(value)
    if isinstance(binding, ast.Constant) and binding.value is not None and name not in source.variables:
        return isinstance(value, enum.Enum) or (type(value) is type(binding.value) and value == binding.value)
    return not (callable(value) and is_the_users(value))


def _is_passed_on(name: str, value: Any) -> bool:
    """Whether it is a function or class of that name in a switched library, which any module may import."""
    inner = layers_of(value)[-1] if callable(value) else value
    return package_of(inner) in LIBRARIES and getattr(inner, "__qualname__", None) == name


def _is_renamed(binding: Import, value: Any) -> bool:
    """Whether the module that it comes from has it under another name than its own, and by its file."""
    namespace = getattr(sys.modules.get(binding.module), "__dict__", {})
    if binding.attribute is None or namespace.get(binding.attribute, _ABSENT) is not value:
        return False
    source = _source_of(namespace)
    return any(_gives(source, binding.attribute, other, value) for other in source.bindings.get(binding.attribute, ()))


def _has_its_defaults(function: FunctionType, statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.FunctionDef) or statement.name != function.__code__.co_name:
        return True
    written, values = statement.args.defaults, function.__defaults__ or ()
    return len(written) == len(values) and all(
        type(value) is type(node.value) and value == node.value
        for node, value in zip(written, values, strict=True)
        if isinstance(node, ast.Constant)
    )


def _namespace_of(owner: type) -> dict[str, Any]:
    return vars(inspect.getmodule(owner) or ModuleType(owner.__module__))


_sources: dict[int, tuple[dict[str, Any], object, Source]] = {}


def _source_of(namespace: dict[str, Any]) -> Source:
    """A module that is loaded again has a new spec, and its file is then read again."""
    known, spec = _sources.get(id(namespace)), namespace.get("__spec__")
    if known is None or known[1] is not spec:
        module, file = namespace.get("__name__", ""), namespace.get("__file__") or ""
        try:
            source = Source(module, namespace.get("__package__") or "", Path(file))
        except (OSError, SyntaxError, ValueError, ImportError) as error:
            raise Distrusted(f"the source of {module} cannot be read") from error
        known = _sources[id(namespace)] = namespace, spec, source
    return known[2]
