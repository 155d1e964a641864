"""Reading a config file, whether it is ini, YAML or TOML, as entries whose values are still text."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from dtrain.config import documents, ini, toml_file, yaml_file
from dtrain.errors import ConfigError

_PARSERS_BY_SUFFIX = {".yaml": yaml_file.parse, ".yml": yaml_file.parse, ".toml": toml_file.parse}  # all else is ini


def read(path: Path, is_section: documents.IsSection) -> Iterator[ini.Entry]:
    """Every entry of the file. Raises ConfigError."""
    text = _read_text(path)
    parse = _PARSERS_BY_SUFFIX.get(path.suffix.lower())
    entries = documents.entries(path, parse(path, text), is_section) if parse else ini.parse(path, text)
    return _refusing_repeats(path, entries)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(ini.MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config file: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > ini.MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {ini.MAX_BYTES:,} characters for a config file.")
    return text


def _refusing_repeats(path: Path, entries: Iterable[ini.Entry]) -> Iterator[ini.Entry]:
    first_set_on: dict[str, int] = {}
    for entry in entries:
        if entry.name in first_set_on:
            raise ini.repeated_key_error(path, entry, first_set_on[entry.name])
        first_set_on[entry.name] = entry.line
        yield entry
