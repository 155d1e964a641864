"""The source of functions and modules, as syntax trees. Comments, layout and Python's version do not count."""

import ast
import importlib.util
import linecache
import symtable
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from types import CodeType
from typing import Any, NamedTuple

from dtrain.state import digest

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IGNORED_FIELDS = "ctx", "kind", "annotation", "returns", "type_comment", "type_ignores"


class Source(NamedTuple):
    """The digest of a function's or module's source, and the names that the source uses."""

    digest: str
    globals: list[str]  # each use of a global, with the attributes that follow it, as in "losses.focal"
    imports: list[tuple[int, str]]  # the level of a relative import, and the dotted name of what may be a module


@lru_cache(maxsize=4096)  # also so that a later edit of the file is not taken for the code that runs
def of_function(code: CodeType, file: str) -> Source | None:
    """Return a function's Source, or None if it has none, as one that was typed at Python's prompt."""
    tree = _parse_file(file)
    definition = _find_definition(tree, code) if tree else None
    if definition is None:
        return None
    names = _global_names(definition, code)
    used = {name for name in _dotted_names(definition) if name.partition(".")[0] in names}
    return Source(_digest(definition), sorted(used), list(_imports(definition)))


def dotted_names(code: CodeType) -> set[str]:
    """Return the names in a function's source, each with its attributes, as in "self.model.fc". It may have none."""
    tree = _parse_file(code.co_filename)
    definition = _find_definition(tree, code) if tree else None
    return set(_dotted_names(definition)) if definition else set()


def of_file(file: str) -> Source | None:
    tree = _parse_file(file)
    return Source(_digest(tree), [], list(_imports(tree))) if tree else None


def modules_along(dotted: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, package and file of each module that importing this name would run. Nothing is imported."""
    name, *inner = dotted.split(".")
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    while spec:
        if spec.has_location and spec.origin:
            yield spec.name, spec.parent or "", spec.origin
        if not (inner and spec.submodule_search_locations):
            return
        spec = PathFinder.find_spec(f"{spec.name}.{inner.pop(0)}", list(spec.submodule_search_locations))


def _parse_file(file: str) -> ast.Module | None:
    """Parse a file through `linecache`, where a notebook keeps its cells."""
    linecache.checkcache(file)
    return _parse("".join(linecache.getlines(file)))


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # the code was compiled from something else
        return None


@lru_cache(maxsize=32)
def _index_definitions(tree: ast.Module) -> dict[tuple[str, int], list[Definition]]:
    """Index a module's functions and lambdas by name and first line."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            found.setdefault((node.name, first_line), []).append(node)
    return found


def _find_definition(tree: ast.Module, code: CodeType) -> Definition | None:
    candidates = _index_definitions(tree).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # lambdas on one line, with the outer before the inner
        positions = [(line, column) for line, _, column, end in code.co_positions() if end]
        candidates = [
            node
            for node in candidates
            if positions and all(_contains_position(node.body, position) for position in positions)
        ]
    return candidates[-1] if candidates else None


def _contains_position(node: Any, position: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= position < (node.end_lineno, node.end_col_offset)


def _global_names(definition: Definition, code: CodeType) -> set[str]:
    """Return the global names that a function's body uses.

    The definition is wrapped in a function that has its free variables, as it was when it was compiled.
    """
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body[0]
    outer.body = [ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition]
    outer_tables = symtable.symtable(ast.unparse(outer), "<function>", "exec").get_children()
    tables = [inner for table in outer_tables for inner in table.get_children()]
    names: set[str] = set()
    while tables:
        table = tables.pop()
        if table.get_name() != "__annotate__":
            names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
            tables += table.get_children()
    return names


def _dotted_names(node: ast.AST) -> Iterator[str]:
    """Yield each name in the tree together with the attributes that follow it, such as "losses.focal"."""
    base = node
    while isinstance(base, ast.Attribute):
        base = base.value
    if isinstance(base, ast.Name):
        yield ast.unparse(node)
    else:
        for child in ast.iter_child_nodes(base):
            yield from _dotted_names(child)


def _imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            yield from ((node.level, prefix + alias.name) for alias in node.names)


def _digest(node: ast.AST) -> str:
    return digest.of_bytes(ascii(_normalize(node)).encode())


def _normalize(node: Any) -> Any:
    """Convert a tree to lists and tuples, without docstrings, annotations and empty fields.

    The fields that a newer Python adds are empty for older code, so the result does not depend on the version.
    """
    if isinstance(node, list):
        return [_normalize(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _normalize(value)) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    return type(node).__name__, sorted((name, value) for name, value in fields if value not in (None, []))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
