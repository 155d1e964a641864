"""Reading and writing ini files.

configparser is not used: it takes an indented key for part of the value above, rejects a closing bracket in the
first column, and cuts a quoted value at a `#`.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config import values
from dtrain.errors import ConfigError, nearest

MAX_BYTES = 1_000_000

_QUOTED = rf"(?<![^\s=:,\[({{])(?:{values.QUOTED})"  # an apostrophe inside a word opens nothing
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)[#;].*")
_HEADER = re.compile(r"\[\s*+([\w -]++)\]\s*+(?:[#;].*)?")
_ENTRY = re.compile(rf"({values.QUOTED}|[\w.][\w. \t-]*+)\s*+[=:](.*)")


class Entry(NamedTuple):
    section: str
    key: str
    text: str
    line: int


def name(spelling: str) -> str:
    """A key as typed, in its one spelling. Quotes keep it as it is."""
    spelling = spelling.strip()
    return values.text(spelling) if spelling[:1] in "\"'" else re.sub(r"[\s-]+", "_", spelling.lower())


def read(path: Path) -> Iterator[Entry]:
    """Every entry of the file, with its value as text. Raises ConfigError."""
    lines = [_COMMENT.sub(lambda match: match[1] or "", line).rstrip() for line in _text(path).split("\n")]
    section, seen, number = "", dict[tuple[str, str], int](), 0
    while number < len(lines):
        line, number = lines[number].strip(), number + 1
        place, first = f"{path}:{number}", number
        if header := _HEADER.fullmatch(line):
            section = _section(name(header[1]), place)
        elif entry := _ENTRY.fullmatch(line):
            key = name(entry[1])
            if not section:
                raise ConfigError(f"{place}: {key} comes before any section header. Put [args] above it.")
            if seen.setdefault((section, key), first) != first:
                raise ConfigError(f"{place}: [{section}] {key} is set on line {seen[section, key]} too. Keep one.")
            text, number = _whole_value(entry[2].strip(), lines, number)
            yield Entry(section, key, text, first)
        elif line:
            raise ConfigError(f"{place}: {line[:60]!r} is neither `key = value` nor a [section].")


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES:,} characters for a config file.")
    return text


def _section(section: str, place: str) -> str:
    meant = "args" if section in ("default", "arguments", "settings") else nearest(section, ("args", "debug"), 0.75)
    if meant not in (None, section) and section != "tags":
        raise ConfigError(f"{place}: [{section}] would not be read as settings. Did you mean [{meant}]?")
    return section


def _whole_value(text: str, lines: list[str], number: int) -> tuple[str, int]:
    """A value goes on while its brackets are open, and may start on the next line if that is indented."""
    following = lines[number] if number < len(lines) else ""
    if not text and following[:1].isspace() and not _ENTRY.fullmatch(following.strip()):
        text, number = following.strip(), number + 1
    parts = [text]
    depth = _depth(text) if text.startswith(("[", "(", "{")) else 0
    while depth > 0 and number < len(lines) and not re.match(r"\s*+\w++\s*+=", lines[number]):
        parts.append(lines[number].strip())
        depth += _depth(lines[number])
        number += 1
    return "\n".join(parts).strip(), number


def _depth(line: str) -> int:
    bare = re.sub(_QUOTED, "", line)
    return sum(map(bare.count, "[({")) - sum(map(bare.count, "])}"))


def spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("$", "$$")


def write(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """Text that reads back as the same JSON values."""
    lines = []
    for section, entries in sections.items():
        lines += [f"[{section}]", *(_line(key, value) for key, value in entries.items()), ""]
    return "\n".join(lines)


def with_value(text: str, name: str, old: Any, new: Any) -> str:
    """`write`'s text with another value for a setting, such as "seed" or "model.depth", unless it has been edited."""
    section, key = name.split(".", 1) if "." in name else ("args", name)
    entry = rf"(^\[{re.escape(section)}\]\n(?:(?!\[).*\n)*?){re.escape(_line(key, old))}$"
    return re.sub(entry, lambda found: found[1] + _line(key, new), text, count=1, flags=re.MULTILINE)


def without(text: str, names: Collection[str]) -> str:
    """`write`'s text less these settings of the section [args]."""
    args = re.compile(r"^\[args\]\n(?:(?!\[).*\n)*", re.MULTILINE)
    entry = re.compile(rf"^({'|'.join(map(re.escape, names))}) = .*\n", re.MULTILINE)
    return args.sub(lambda found: entry.sub("", found[0]), text, count=1)


def _line(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[a-z0-9_.]+', key) else json.dumps(key)} = {spelled(value)}"
