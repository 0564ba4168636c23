"""What a module's file defines, read from its syntax tree. Nothing here looks at the objects in memory."""

import ast
import hashlib
import importlib.machinery
import importlib.util
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from mylib.compat.patching import _releases

Chain = tuple[str, ...]
"""A name and the attributes that are read from it: `self.coder.decode` is ("self", "coder", "decode")."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NOT_BEHAVIOUR = {"annotation", "returns", "type_comment", "kind"}


class Import(NamedTuple):
    module: str
    attribute: str | None
    """None for `import module`."""


Binding = Import | ast.AST
"""What gives a name its value: an import, a `def`, a `class`, or the right side of an assignment."""


class Source:
    def __init__(self, module: str, package: str, path: Path) -> None:
        content = path.read_bytes()
        tree = ast.parse(content)
        self.module, self._package = module, package
        self.doubt = _releases.doubt_about(module, path, content)
        """None if the whole file is known to be a covered release's."""
        self.bindings: dict[str, list[Binding]] = {}
        """By qualified name. A name has several if the file chooses, as with `try: import ...`."""
        self._statements: list[tuple[str, ast.stmt]] = []
        self._read(tree.body, "")
        imports = (found for bindings in self.bindings.values() for found in bindings if isinstance(found, Import))
        self.imported_packages = {found.module.partition(".")[0] for found in imports}
        self.variables = set(
            re.findall(r"\w+", " ".join(re.findall(r"(?m)^\s+global (.*)", content.decode("latin-1"))))
        )
        """The globals that its own functions change."""
        # As an import would get it: a cached file may come from another build of Python, which compiles differently.
        code = importlib.machinery.SourceFileLoader(module, str(path)).get_code(module)
        self._codes = set(_codes_in(code)) if code else set()

    def definition_of(self, code: CodeType) -> tuple[str, ast.stmt] | None:
        """The outermost function or assignment that holds this code, if the file compiles to it."""
        if code in self._codes:
            for name, statement in self._statements:
                first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
                if first <= code.co_firstlineno <= (statement.end_lineno or first):
                    return name, statement
        return None

    def imports_in(self, statement: ast.AST) -> Iterator[tuple[str, Import]]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    yield alias.asname or top, Import(alias.name if alias.asname else top, None)
            elif isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), self._package)
                yield from ((alias.asname or alias.name, Import(origin, alias.name)) for alias in node.names)

    def _read(self, nodes: Iterable[ast.AST], scope: str) -> None:
        for node in nodes:
            found: Iterable[tuple[str, Binding]] = ()
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                found = self.imports_in(node)
            elif isinstance(node, ast.ClassDef):
                found = [(node.name, node)]
                self._read(node.body, f"{scope}{node.name}.")
            elif isinstance(node, _FUNCTIONS):
                found = [(node.name, node)]
                self._statements.append((scope + node.name, node))
            elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                found = [(target.id, node.value) for target in targets if isinstance(target, ast.Name)]
                self._statements += [(scope + name, node) for name, _ in found]
            elif not isinstance(node, ast.expr):
                self._read(ast.iter_child_nodes(node), scope)
            for name, binding in found:
                self.bindings.setdefault(scope + name, []).append(binding)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def digest(name: str, binding: Binding) -> str:
    """It is blind to comments, layout, docstrings and annotations, and is the same in every release of Python."""
    if isinstance(binding, Import):
        meaning: object = ".".join(filter(None, binding))
    else:
        meaning = _meaning(binding.bases if isinstance(binding, ast.ClassDef) else binding)  # methods have their own
    return hashlib.sha256(ascii((name, meaning)).encode()).hexdigest()[:12]


def _meaning(node: object) -> object:
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _NOT_BEHAVIOUR]
    return type(node).__name__, [(name, _meaning(value)) for name, value in fields if value not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def chains_in(node: ast.AST) -> Iterator[Chain]:
    """Every name that the code reads, with its attributes. `super().step` is ("super", "step")."""
    if chain := _chain(node):
        yield chain
        return
    for field, value in ast.iter_fields(node):
        if field not in (*_NOT_BEHAVIOUR, "decorator_list"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from chains_in(child)


def _chain(node: ast.AST) -> Chain | None:
    match node:
        case ast.Name(name, ast.Load()):
            return (name,)
        case ast.Call(ast.Name("super")):
            return ("super",)
        case ast.Attribute(base, name, ast.Load()) | ast.Call(ast.Name("getattr"), [base, ast.Constant(str(name)), *_]):
            return (start := _chain(base)) and (*start, name)
    return None
