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
from dtrain.errors import ConfigError, closest_match

MAX_BYTES = 1_000_000
REFERENCE = re.compile(r"\$\{([^}$]*)\}")  # to another setting

_QUOTED = rf"(?<![^\s=:,\[({{])(?:{values.QUOTED})"  # an apostrophe inside a word opens nothing
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)[#;].*")
_HEADER = re.compile(r"\[\s*+([\w -]++)\]\s*+(?:[#;].*)?")
_ENTRY = re.compile(rf"({values.QUOTED}|[\w.][\w. \t-]*+)\s*+[=:](.*)")
_NEXT_ENTRY = re.compile(r"\s*+\w++\s*+=")  # ends a value whose brackets were never closed
_SECTION_TYPO_CUTOFF = 0.75


class Entry(NamedTuple):
    """One `key = value` of a file, with the value still as text."""

    section: str
    key: str
    text: str
    line: int

    @property
    def name(self) -> str:
        """The setting that it gives, such as "max_ep" or "model.depth"."""
        return self.key if self.section == "args" else f"{self.section}.{self.key}"


def normalize_key(spelling: str) -> str:
    """A key in lower case, with underscores for spaces and dashes. A quoted key is kept as it is."""
    spelling = spelling.strip()
    if spelling[:1] in "\"'":
        return values.unquote(spelling)
    return re.sub(r"[\s-]+", "_", spelling.lower())


def parse(path: Path, content: str) -> Iterator[Entry]:
    """Every entry of a file's content, with its value as text. Raises ConfigError."""
    lines = [_strip_comment(line) for line in content.split("\n")]
    section = ""
    next_index = 0
    while next_index < len(lines):
        line = lines[next_index].strip()
        next_index += 1
        line_number = next_index
        place = f"{path}:{line_number}"
        if header := _HEADER.fullmatch(line):
            section = normalize_key(header[1])
            check_section_name(section, place)
        elif entry := _ENTRY.fullmatch(line):
            key = normalize_key(entry[1])
            if not section:
                raise ConfigError(f"{place}: {key} comes before any section header. Put [args] above it.")
            text, next_index = _read_multiline_value(entry[2].strip(), lines, next_index)
            yield Entry(section, key, text, line_number)
        elif line:
            raise ConfigError(f"{place}: {line[:60]!r} is neither `key = value` nor a [section].")


def _strip_comment(line: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or "", line).rstrip()


def repeated_key_error(path: Path, entry: Entry, first_line: int) -> ConfigError:
    return ConfigError(f"{path}:{entry.line}: [{entry.section}] {entry.key} is set on line {first_line} too. Keep one.")


def check_section_name(section: str, place: str) -> None:
    """Refuse a near miss of [args] or [debug], which would silently be read as one of the app's sections."""
    if section in ("default", "arguments", "settings"):
        suggestion: str | None = "args"
    else:
        suggestion = closest_match(section, ("args", "debug"), _SECTION_TYPO_CUTOFF)
    if suggestion not in (None, section) and section != "tags":
        raise ConfigError(f"{place}: [{section}] would not be read as settings. Did you mean [{suggestion}]?")


def _read_multiline_value(text: str, lines: list[str], next_index: int) -> tuple[str, int]:
    """The complete value that begins with `text`, and the index of the line after it.

    A value goes on while its brackets are open, and may start on the next line if that is indented.
    """
    following = lines[next_index] if next_index < len(lines) else ""
    if not text and following[:1].isspace() and not _ENTRY.fullmatch(following.strip()):
        text = following.strip()
        next_index += 1
    parts = [text]
    depth = _bracket_balance(text) if text.startswith(("[", "(", "{")) else 0
    while depth > 0 and next_index < len(lines) and not _NEXT_ENTRY.match(lines[next_index]):
        parts.append(lines[next_index].strip())
        depth += _bracket_balance(lines[next_index])
        next_index += 1
    return "\n".join(parts).strip(), next_index


def _bracket_balance(line: str) -> int:
    """How many more brackets a line opens than it closes, outside quotes."""
    unquoted = re.sub(_QUOTED, "", line)
    return sum(map(unquoted.count, "[({")) - sum(map(unquoted.count, "])}"))


def format_value(value: Any) -> str:
    """A value as `write` puts it in a file: JSON, with each $ escaped."""
    return json.dumps(value, ensure_ascii=False).replace("$", "$$")


def write(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the sections as ini text that reads back as the same JSON values."""
    lines = []
    for section, entries in sections.items():
        lines += [f"[{section}]", *(_format_entry(key, value) for key, value in entries.items()), ""]
    return "\n".join(lines)


def replace_value(text: str, name: str, old: Any, new: Any) -> str:
    """Replace the value of a setting, such as "seed" or "model.depth", in text that `write` made.

    The text is returned unchanged if the user has edited that line.
    """
    section, key = name.split(".", 1) if "." in name else ("args", name)
    entry = rf"(^\[{re.escape(section)}\]\n(?:(?!\[).*\n)*?){re.escape(_format_entry(key, old))}$"
    return re.sub(entry, lambda found: found[1] + _format_entry(key, new), text, count=1, flags=re.MULTILINE)


def remove_settings(text: str, names: Collection[str]) -> str:
    """Remove these settings from the section [args] of text that `write` made."""
    args = re.compile(r"^\[args\]\n(?:(?!\[).*\n)*", re.MULTILINE)
    entry = re.compile(rf"^({'|'.join(map(re.escape, names))}) = .*\n", re.MULTILINE)
    return args.sub(lambda found: entry.sub("", found[0]), text, count=1)


def _format_entry(key: str, value: Any) -> str:
    if not re.fullmatch(r"[a-z0-9_.]+", key):
        key = json.dumps(key)  # quotes keep `normalize_key` from changing it
    return f"{key} = {format_value(value)}"
