"""Parsing a YAML config file.

PyYAML only composes it. Its constructors would make text of 1e-3, False of `name: no`, and keep one of two equal keys.
"""

from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from dtrain.config import ini, values
from dtrain.config.documents import Item, Scalar, Table, syntax_advice
from dtrain.errors import ConfigError

_STANDARD_TAG = "tag:yaml.org,2002:"
_TYPE_NAMES = ("str", "int", "float", "bool", "null", "seq", "map", "python/tuple")
_KNOWN_TAGS = {None, *(_STANDARD_TAG + name for name in _TYPE_NAMES)}
_OWN_SPELLINGS = {"~": "null", ".inf": "inf", "+.inf": "inf", "-.inf": "-inf", ".nan": "nan"}
_MERGE_KEY = Scalar("<<")
_USAGE = "Write `key: value` with a space after the colon, indent with spaces, and put odd text in single quotes."


class _Composer(yaml.BaseLoader):
    def resolve(self, *_: Any) -> None:
        """Guess no type, so that a node has a tag only if the file gives it one."""


def parse(path: Path, text: str) -> Table:
    """The file's keys and values. Raises ConfigError."""
    advice = syntax_advice(text, _USAGE)
    try:
        root = yaml.compose(text, _Composer)
    except yaml.MarkedYAMLError as error:
        why = " ".join(filter(None, [error.context, error.problem]))
        begun = error.context_mark
        where = f", from line {begun.line + 1} on" if begun and begun.line != error.problem_mark.line else ""
        raise ConfigError(f"{path}:{error.problem_mark.line + 1}: this is not YAML{where}: {why}. {advice}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: YAML does not allow the character {chr(error.character)!r}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested more than {values.MAX_DEPTH} deep.") from None
    document = Scalar("") if root is None else _Converter(path).convert(root, depth=0)
    if document == Scalar(""):
        return Table([])
    if not isinstance(document, Table):
        raise ConfigError(f"{path}:{root.start_mark.line + 1}: this is no mapping of settings to values. {advice}")
    return document


class _Converter:
    """Turns nodes into values, with aliases and merge keys written out, as far as a config file may grow."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0

    def convert(self, node: Any, depth: int) -> Any:
        self._size += 1 + len(node.value)
        if depth > values.MAX_DEPTH + 2:  # the document and a section stand around a value
            raise self._error(node, f"it is nested more than {values.MAX_DEPTH} deep.")
        if self._size > ini.MAX_BYTES:
            raise self._error(node, f"its aliases make the file grow past {ini.MAX_BYTES:,} characters.")
        if node.tag not in _KNOWN_TAGS:
            raise self._error(
                node, f"the tag {node.tag.replace(_STANDARD_TAG, '!!')} is not read. Write the value out."
            )
        if isinstance(node, yaml.MappingNode):
            return self._table(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(child, depth + 1) for child in node.value]
        is_text = node.tag == _STANDARD_TAG + "str" if node.tag else bool(node.style)
        return (
            Scalar(node.value, quoted=True) if is_text else Scalar(_OWN_SPELLINGS.get(node.value.lower(), node.value))
        )

    def _table(self, node: Any, depth: int) -> Table:
        own = []
        merged: dict[str, Item] = {}
        for key_node, value_node in node.value:
            key = self.convert(key_node, depth + 1)
            value = self.convert(value_node, depth + 1)
            if not isinstance(key, Scalar):
                raise self._error(key_node, "a key must be a name. Put text that begins with a bracket in quotes.")
            if key != _MERGE_KEY:
                own.append(Item(key, value, key_node.start_mark.line + 1))
                continue
            tables = value if isinstance(value, list) else [value]
            for table in tables:
                if not isinstance(table, Table):
                    raise self._error(key_node, "<< takes a mapping, as in <<: *defaults.")
                merged = {item.key.text: item for item in table.items} | merged
        overridden = {item.key.text for item in own}
        return Table([*(item for name, item in merged.items() if name not in overridden), *own])

    def _error(self, node: Any, why: str) -> ConfigError:
        return ConfigError(f"{self._path}:{node.start_mark.line + 1}: {why}")
