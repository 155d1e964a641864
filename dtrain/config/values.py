"""Parses settings' values as people type them in an ini file or on a command line, and walks over their parts."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

MAX_DEPTH = 20

QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_CONSTANTS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null", ""), None),
}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_TYPOGRAPHIC_QUOTES = ("“", "”", "\u2018", "\u2019")
_SPACE = re.compile(r"\s*")
_ITEM = re.compile(rf"{QUOTED}|[^,\[\](){{}}\n]*")
_KEY = re.compile(rf"({QUOTED}|[^,:\[\](){{}}\n]++)\s*:")


def unquote(source: str) -> str:
    """Remove one pair of quotes, if the text has them. In double quotes, JSON's escapes hold if they are valid."""
    if source[:1] in _TYPOGRAPHIC_QUOTES:
        raise ValueError("it has typographic quotes; type plain ones")
    if not re.fullmatch(QUOTED, source):
        return source
    with suppress(ValueError):
        return str(json.loads(source))
    return source[1:-1]


def parse(source: str) -> Any:
    """Parse JSON, and also bare words, single quotes, Python's spellings and trailing commas. Raises ValueError."""
    if re.fullmatch(r"[-+]?\d+,\d+", source):
        raise ValueError("the comma is ambiguous; write a number as 0.01 or 1024, and a list in [brackets]")
    if source[:1] not in _CLOSERS:
        return _parse_scalar(source)
    value, end = _parse_at(source, 0, 0)
    if end < len(source):
        raise ValueError(f"{source[end : end + 20]!r} follows the closing bracket; put one more pair around it all")
    return value


def is_bare_item(text: str) -> bool:
    """Whether a text can stand between brackets without quotes."""
    return bool(_ITEM.fullmatch(text))


def _parse_scalar(word: str) -> Any:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return unquote(word)


def _skip_space(source: str, position: int) -> int:
    match = _SPACE.match(source, position)
    return match.end() if match else position


def _missing_error(what: str, source: str, position: int) -> ValueError:
    return ValueError(f"{what} missing before {source[position : position + 20] or 'the end'!r}")


def _parse_at(source: str, position: int, depth: int) -> tuple[Any, int]:
    """The value that starts at `position`, and the position of whatever follows it."""
    closer = _CLOSERS.get(source[position : position + 1])
    if closer is not None:
        return _parse_collection(source, position, depth, closer)
    item = _ITEM.match(source, position)
    if not item or not item[0]:
        raise _missing_error("a value or a closing bracket is", source, position)
    return _parse_scalar(item[0].strip()), _skip_space(source, item.end())


def _parse_collection(source: str, position: int, depth: int, closer: str) -> tuple[Any, int]:
    """The list or dict whose opening bracket is at `position`, and the position of whatever follows it."""
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    is_dict = closer == "}"
    keys = []
    items = []
    position = _skip_space(source, position + 1)
    while not source.startswith(closer, position):
        if is_dict:
            key = _KEY.match(source, position)
            if not key:
                raise _missing_error("a key and a colon are", source, position)
            keys.append(unquote(key[1].strip()))
            position = _skip_space(source, key.end())
        item, position = _parse_at(source, position, depth + 1)
        items.append(item)
        if source.startswith(",", position):
            position = _skip_space(source, position + 1)
        elif not source.startswith(closer, position):
            raise _missing_error(f"a comma or {closer} is", source, position)
    collection = dict(zip(keys, items, strict=True)) if is_dict else items
    return collection, _skip_space(source, position + 1)


def leaves(value: Any, names: tuple[str, ...] = (), in_list: bool = False) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each scalar in a nested value, the keys of mappings included, with the names that it is nested under.

    Lists give names too: [["Accept", "x"]], [{"name": "Accept", "value": "x"}] and ["--accept", "x"].
    """
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    elif isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield (), key
            name = value.get("name", value.get("key", key)) if key == "value" else key
            yield from leaves(item, (*names, str(name)))
    elif isinstance(value, list | tuple | deque):
        is_pair = in_list and len(value) == 2
        previous = None
        for item in value:
            if isinstance(previous, str) and (is_pair or re.fullmatch(r"--[\w-]+", previous)):
                yield from leaves(item, (*names, previous), in_list=True)
            else:
                yield from leaves(item, names, in_list=True)
            previous = item
    else:
        yield names, value
