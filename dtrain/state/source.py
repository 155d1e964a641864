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
    digest: str
    globals: list[str]  # each use of one, with the attributes that follow it, as in "losses.focal"
    imports: list[tuple[int, str]]  # the level of a relative one, and the dotted name of what may be a module


@lru_cache(maxsize=4096)  # also so that a later edit of the file is not taken for the code that runs
def of_function(code: CodeType, file: str) -> Source | None:
    """None if there is no source, as for a function that was typed at Python's prompt."""
    tree = _tree(file)
    definition = _definition(tree, code) if tree else None
    if definition is None:
        return None
    names = _global_names(definition, code)
    used = {name for name in _dotted_names(definition) if name.partition(".")[0] in names}
    return Source(_digest(definition), sorted(used), list(_imports(definition)))


def of_file(file: str) -> Source | None:
    tree = _tree(file)
    return Source(_digest(tree), [], list(_imports(tree))) if tree else None


def modules_along(dotted: str) -> Iterator[tuple[str, str, str]]:
    """The name, package and file of each module that importing this name would run. Nothing is imported."""
    name, *inner = dotted.split(".")
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    while spec:
        if spec.has_location and spec.origin:
            yield spec.name, spec.parent or "", spec.origin
        if not (inner and spec.submodule_search_locations):
            return
        spec = PathFinder.find_spec(f"{spec.name}.{inner.pop(0)}", list(spec.submodule_search_locations))


def _tree(file: str) -> ast.Module | None:
    """A notebook keeps its cells in `linecache`."""
    linecache.checkcache(file)
    return _parsed("".join(linecache.getlines(file)))


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # the code was compiled from something else
        return None


@lru_cache(maxsize=32)
def _definitions(tree: ast.Module) -> dict[tuple[str, int], list[Definition]]:
    """By name and first line."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            found.setdefault((node.name, first_line), []).append(node)
    return found


def _definition(tree: ast.Module, code: CodeType) -> Definition | None:
    candidates = _definitions(tree).get((code.co_name, code.co_firstlineno), [])
    if len(candidates) > 1:  # lambdas on one line, with the outer before the inner
        places = [(line, column) for line, _, column, end in code.co_positions() if end]
        candidates = [node for node in candidates if places and all(_holds(node.body, place) for place in places)]
    return candidates[-1] if candidates else None


def _holds(node: Any, place: tuple[Any, Any]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno, node.end_col_offset)


def _global_names(definition: Definition, code: CodeType) -> set[str]:
    """Those of its body. It is put into a function that has its free variables, as it was when it was compiled."""
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass").body[0]
    outer.body = [ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition]
    tables, names = symtable.symtable(ast.unparse(outer), "<function>", "exec").get_children(), set()
    tables = [inner for table in tables for inner in table.get_children()]
    while tables:
        table = tables.pop()
        if table.get_name() != "__annotate__":
            names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
            tables += table.get_children()
    return names


def _dotted_names(node: ast.AST) -> Iterator[str]:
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
    return digest.of_bytes(ascii(_plain(node)).encode())


def _plain(node: Any) -> Any:
    """Without docstrings and annotations, and without empty fields, which is how a newer Python's begin."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _plain(value)) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS)
    return type(node).__name__, sorted((name, value) for name, value in fields if value not in (None, []))


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
