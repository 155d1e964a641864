"""Settings' values: as people type them in an ini file or on a command line, and the parts that they consist of."""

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
_WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("none", "null", ""), None),
}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_SPACE = re.compile(r"\s*")
_ITEM = re.compile(rf"{QUOTED}|[^,\[\](){{}}\n]*")
_KEY = re.compile(rf"({QUOTED}|[^,:\[\](){{}}\n]++)\s*:")


def text(source: str) -> str:
    """The text itself, less one pair of quotes. JSON's escapes hold in double quotes, unless it is no JSON."""
    if source[:1] in ("“", "”", "\u2018", "\u2019"):
        raise ValueError("it has typographic quotes; type plain ones")
    if not re.fullmatch(QUOTED, source):
        return source
    with suppress(ValueError):
        return str(json.loads(source))
    return source[1:-1]


def parse(source: str) -> Any:
    """JSON, and also bare words, single quotes, Python's spellings and trailing commas. Raises ValueError."""
    if re.fullmatch(r"[-+]?\d+,\d+", source):
        raise ValueError("the comma is ambiguous; write a number as 0.01 or 1024, and a list in [brackets]")
    if source[:1] not in _CLOSERS:
        return _scalar(source)
    value, end = _value(source, 0, 0)
    if end < len(source):
        raise ValueError(f"{source[end : end + 20]!r} follows the closing bracket; put one more pair around it all")
    return value


def _scalar(word: str) -> Any:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    for number in (int, float):
        with suppress(ValueError):
            return number(word)
    return text(word)


def _skip(source: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(source, at)) else at


def _value(source: str, at: int, depth: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where the next thing starts."""
    closer = _CLOSERS.get(source[at : at + 1])
    if closer is None:
        if not (item := _ITEM.match(source, at)) or not item[0]:
            raise ValueError(f"a value or a closing bracket is missing before {source[at : at + 20] or 'the end'!r}")
        return _scalar(item[0].strip()), _skip(source, item.end())
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    keys, items, at = [], [], _skip(source, at + 1)
    while not source.startswith(closer, at):
        if closer == "}":
            if not (key := _KEY.match(source, at)):
                raise ValueError(f"a key and a colon are missing before {source[at : at + 20] or 'the end'!r}")
            keys.append(text(key[1].strip()))
            at = _skip(source, key.end())
        value, at = _value(source, at, depth + 1)
        items.append(value)
        if source.startswith(",", at):
            at = _skip(source, at + 1)
        elif not source.startswith(closer, at):
            raise ValueError(f"a comma or {closer} is missing before {source[at : at + 20] or 'the end'!r}")
    return dict(zip(keys, items, strict=True)) if closer == "}" else items, _skip(source, at + 1)


def leaves(value: Any, names: tuple[str, ...] = (), in_list: bool = False) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each single thing in a value, the keys of mappings included, with the names that it stands under.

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
        is_pair, before = in_list and len(value) == 2, None
        for item in value:
            if isinstance(before, str) and (is_pair or re.fullmatch(r"--[\w-]+", before)):
                yield from leaves(item, (*names, before), in_list=True)
            else:
                yield from leaves(item, names, in_list=True)
            before = item
    else:
        yield names, value
