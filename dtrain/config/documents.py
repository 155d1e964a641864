"""The tree of keys and values in a YAML or TOML file, and how it becomes an ini file's entries.

Values stay text, in the syntax of `values.parse`. So a setting's type decides what `no` or `1.10` means, as in ini.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import ini, values
from dtrain.errors import ConfigError


class Scalar(NamedTuple):
    """A key or a single value, as it was typed."""

    text: str
    quoted: bool = False  # then it is text, whatever it looks like


class Item(NamedTuple):
    """One key of a table, with its value: a Scalar, a Table, or a list of values."""

    key: Scalar
    value: Any
    line: int


class Table(NamedTuple):
    """A mapping, in which a key may be repeated."""

    items: list[Item]


IsSection = Callable[[str, dict[str, Any]], bool]  # given a name and a mapping, whether that is no setting's value


def entries(path: Path, document: Table, is_section: IsSection) -> Iterator[ini.Entry]:
    """The entries of a document. What is in no section belongs to [args], which may also be written out."""
    for item in document.items:
        name = _setting_name(item.key)
        if name == "args" and isinstance(item.value, Table):
            yield from entries(path, item.value, is_section)
        elif isinstance(item.value, Table) and is_section(name, _shallow_values(item.value)):
            ini.check_section_name(name, f"{path}:{item.line}")
            for inner in item.value.items:
                yield _entry(path, name, inner)
        elif not (name in ("args", "debug") and item.value == Scalar("")):  # a heading with nothing under it
            yield _entry(path, "args", item)


def syntax_advice(text: str, usage: str) -> str:
    """Advice for text that does not parse. A no-break space, as web pages have them, would not be seen otherwise."""
    return "It has a no-break space (U+00A0). Type a plain one." if "\u00a0" in text else usage


def _setting_name(key: Scalar) -> str:
    return key.text if key.quoted else ini.normalize_key(key.text)


def _shallow_values(table: Table) -> dict[str, Any]:
    """A table's numbers, with None for any other value."""
    return {item.key.text: _number(item.value) for item in table.items}


def _number(value: Any) -> float | None:
    try:
        return float(value.text) if isinstance(value, Scalar) and not value.quoted else None
    except ValueError:
        return None


def _entry(path: Path, section: str, item: Item) -> ini.Entry:
    value = item.value
    text = value.text if isinstance(value, Scalar) and not value.quoted else _as_text(path, value)
    return ini.Entry(section, _setting_name(item.key), text, item.line)


def _as_text(path: Path, value: Any) -> str:
    """A value as an ini file would have it between brackets."""
    if isinstance(value, Table):
        _refuse_repeated_keys(path, value)
        pairs = (f"{_quote(item.key.text)}: {_as_text(path, item.value)}" for item in value.items)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_as_text(path, item) for item in value)}]"
    if value.quoted or not values.is_bare_item(ini.REFERENCE.sub("x", value.text)):
        return _quote(value.text)
    return value.text or "null"


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refuse_repeated_keys(path: Path, table: Table) -> None:
    first_set_on: dict[str, int] = {}
    for key, _, line in table.items:
        if key.text in first_set_on:
            raise ConfigError(f"{path}:{line}: {key.text} is set on line {first_set_on[key.text]} too. Keep one.")
        first_set_on[key.text] = line
