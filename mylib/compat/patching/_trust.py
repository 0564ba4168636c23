"""The rule of the switch: a replacement runs only while all the code that it bypasses is the library's own.

That code has two parts. One is the same for every call: the function, and the globals and modules that it names. The
other comes with the arguments: the methods of `self`, and the objects and functions that are passed in or held.
A `Walk` checks each part, and is repeated when a name that it looked up has been given another value.
"""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from mylib._torch import MODULE_HOOKS, submodule_table
from mylib.compat._pair import Arguments
from mylib.compat.patching._origins import LIBRARIES, is_the_users, layers_of, package_of
from mylib.compat.patching._source import Chain
from mylib.compat.patching._walk import Distrusted, Walk

PLAIN = (Tensor, int, float, str, type(None))
"""Values of these types hold no code."""
_CONTAINERS = (list, tuple, dict, nn.ModuleList, nn.ModuleDict)
_MAX_WALKS = 256


class Trust:
    """For one switched function. Its methods give the reason why the replacement must not run, or None."""

    def __init__(self, function: FunctionType, owner: Any, keeps: Sequence[str], bypasses: Sequence[str]) -> None:
        self._function, self.owner, self._keeps = function, owner, frozenset(keeps)
        self._declared = [tuple(path.split(".")) for path in bypasses]
        self.walks: dict[object, Walk] = {}
        self.on_arguments: dict[str, frozenset[Chain]] = {}
        """What the original reads from each argument. The empty chain says that it may call the argument itself."""
        self.named_functions: list[tuple[object, str, FunctionType]] = []

    def objection_to_the_code(self) -> str | None:
        return self._walk(None, self._follow_the_function).objection

    def objection_to(self, arguments: Arguments) -> str | None:
        """Ask `objection_to_the_code` first."""
        seen: set[tuple[int, frozenset[Chain]]] = set()
        for name, chains in self.on_arguments.items():
            if not isinstance(value := arguments.get(name), PLAIN) and (found := self._of_value(value, chains, seen)):
                return found
        return None

    def of_class(self, kind: type, chains: frozenset[Chain]) -> Walk:
        def follow(walk: Walk) -> None:
            wanted = set(chains - {()})
            if () in chains and any("__call__" in vars(base) for base in kind.__mro__):
                wanted |= {("__call__",), ("forward",)} if issubclass(kind, nn.Module) else {("__call__",)}
            walk.members(kind, [chain for chain in wanted if chain[0] != "super"])
            if isinstance(self.owner, type):
                walk.members(kind, [chain[1:] for chain in wanted if chain[0] == "super"], after=self.owner)

        return self._walk((kind, chains), follow)

    def _follow_the_function(self, walk: Walk) -> None:
        self.named_functions = walk.named_functions
        first = layers_of(self._function)[-1].__code__.co_varnames[:1]
        found: dict[str, set[Chain]] = {}
        for root, *rest in (*walk.function(self._function), *self._declared):
            if root in LIBRARIES:
                walk.full_name((root, *rest))
            elif root == "super":
                found.setdefault(first[0], set()).update([(root, *rest)] if rest else [])
            elif rest or root or first[0] not in ("self", "cls"):  # a method that hands `self` on does not call it
                found.setdefault(root or first[0], set()).add(tuple(rest))
        self.on_arguments = {name: frozenset(chains) for name, chains in found.items()}

    def _of_value(self, value: Any, chains: frozenset[Chain], seen: set[tuple[int, frozenset[Chain]]]) -> str | None:
        if isinstance(value, _CONTAINERS) and (found := self._of_items(value, chains, seen)):
            return found
        if type(value) in _CONTAINERS or isinstance(value, ModuleType) or (id(value), chains) in seen:
            return None
        seen.add((id(value), chains))
        if isinstance(value, (FunctionType, MethodType, functools.partial)):
            return self._of_function(value, seen)
        walk = self.of_class(value if isinstance(value, type) else type(value), chains)
        if walk.objection or isinstance(value, type):
            return walk.objection
        held, parts = getattr(value, "__dict__", {}), {}
        if isinstance(value, nn.Module):
            parts = submodule_table(value)
            if () in chains and any(held[hooks] for hooks in MODULE_HOOKS):
                return f"a {type(value).__name__} has hooks"
        for name, rest in walk.on_instance.items():
            if not isinstance(part := held.get(name, parts.get(name)), PLAIN):
                if name in walk.methods:
                    return f"{name} has been replaced on a {type(value).__name__}"
                if found := self._of_value(part, rest, seen):
                    return found
        return None

    def _of_items(self, container: Any, chains: frozenset[Chain], seen: set[Any]) -> str | None:
        """The first item speaks for the kind of the rest, so a long list of data costs nothing."""
        items = container.values() if isinstance(container, (dict, nn.ModuleDict)) else container
        if isinstance(first := next(iter(items), None), PLAIN):
            return None
        rest = frozenset(chain for chain in chains if not (chain and hasattr(container, chain[0])))
        if rest <= {()} and not callable(first):
            return None
        return next(filter(None, (self._of_value(item, rest, seen) for item in items)), None)

    def _of_function(self, value: Any, seen: set[Any]) -> str | None:
        if isinstance(value, functools.partial):
            return self._of_value(value.func, frozenset({()}), seen)
        if is_the_users(value):
            return f"{getattr(value, '__qualname__', value)} is not the library's own"
        if isinstance(value, MethodType):
            return self._of_value(value.__self__, frozenset({(value.__name__,)}), seen)
        if package_of(layers_of(value)[-1]) not in LIBRARIES:
            return None
        return self._walk(value, lambda walk: walk.function(value)).objection

    def _walk(self, key: object, follow: Callable[[Walk], object]) -> Walk:
        walk = self.walks.get(key)
        if walk is None or not walk.is_current():
            walk = Walk(self._keeps)
            try:
                follow(walk)
            except Distrusted as reason:
                walk.objection = str(reason)
            if len(self.walks) >= _MAX_WALKS:  # a program may make classes without end
                self.walks.clear()
            self.walks[key] = walk
        return walk
