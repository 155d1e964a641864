"""Parsing a TOML config file. tomllib gives the values, and is asked once more for each statement, to find its line."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import ini, values
from dtrain.config.documents import Item, Scalar, Table, syntax_advice
from dtrain.errors import ConfigError

# Strings and comments, so that they are passed over; brackets; and the ends of lines.
_TOKEN = re.compile(r"""(?s)"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|""" + rf"{values.QUOTED}|#[^\n]*|[\[\]{{}}\n]")
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")
_USAGE = "Write `key = value`, with text in quotes (a path in single ones), true or false, and numbers such as 0.5."

KeyPath = tuple[str, ...]


class _Statement(NamedTuple):
    """A [header] or a `key = value`, which may have several lines."""

    text: str
    line: int


def parse(path: Path, text: str) -> Table:
    """The file's keys and values. Raises ConfigError."""
    try:
        statements = _first_statements(path, text)
        return _convert(_loads(path, _Statement(text, 1)), (), statements)
    except RecursionError:
        raise ConfigError(f"{path} is nested more than {values.MAX_DEPTH} deep.") from None


def _loads(path: Path, source: _Statement) -> dict[str, Any]:
    try:
        return tomllib.loads(source.text, parse_float=Scalar)
    except tomllib.TOMLDecodeError as error:
        position = _POSITION.search(str(error))
        line = source.line + (int(position[1]) - 1 if position and position[1] else 0)
        advice = syntax_advice(source.text, _USAGE)
        why = _POSITION.sub("", str(error))
        raise ConfigError(f"{path}:{line}: this is not TOML: {why[:1].lower()}{why[1:]}. {advice}") from None


def _split(text: str) -> Iterator[_Statement]:
    start = 0
    line = 1
    depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        elif token[0] == "\n" and depth <= 0:
            yield _Statement(text[start : token.end()], line)
            line += text.count("\n", start, token.end())
            start = token.end()
    yield _Statement(text[start:], line)


def _first_statements(path: Path, text: str) -> dict[KeyPath, _Statement]:
    """The statement that first names each key. A value that is given twice gets the error that it gets in ini."""
    found: dict[KeyPath, _Statement] = {}
    table: KeyPath = ()
    is_in_array = False  # of tables, each of which has the same keys
    for statement in _split(text):
        is_header = statement.text.lstrip().startswith("[")
        keys = list(_key_paths(_loads(path, statement), () if is_header else table))
        if is_header:
            table = keys[-1][0]
            is_in_array = statement.text.lstrip().startswith("[[") or table in found
        for key, is_table in keys:
            if key in found and not (is_header or is_table or is_in_array):
                section, *names = key if len(key) > 1 else ("args", *key)
                raise ini.repeated_key_error(
                    path, ini.Entry(section, ".".join(names), "", statement.line), found[key].line
                )
            found.setdefault(key, statement)
    return found


def _key_paths(table: dict[str, Any], prefix: KeyPath) -> Iterator[tuple[KeyPath, bool]]:
    """Each key at any depth, and whether its value is a table."""
    for key, value in table.items():
        yield (*prefix, key), isinstance(value, dict)
        if isinstance(value, dict):
            yield from _key_paths(value, (*prefix, key))


def _convert(value: Any, key: KeyPath, statements: dict[KeyPath, _Statement]) -> Any:
    if isinstance(value, dict):
        items = []
        for name, inner in value.items():
            inner_key = (*key, name) if (*key, name) in statements else key  # a table in an array has the array's line
            statement = statements[inner_key]
            quoted = bool(re.search(rf"""(["']){re.escape(name)}\1\s*[=.\]]""", statement.text))
            items.append(Item(Scalar(name, quoted), _convert(inner, inner_key, statements), statement.line))
        return Table(items)
    if isinstance(value, list):
        return [_convert(item, key, statements) for item in value]
    if isinstance(value, Scalar):
        return value
    return Scalar(str(value).lower()) if isinstance(value, int) else Scalar(str(value), quoted=True)
