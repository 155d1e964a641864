"""Every value given for each setting, in order of precedence, and the reading of the one that wins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr
from pydantic_core import PydanticSerializationError, PydanticUndefined, to_jsonable_python

from dtrain.config import ini, values
from dtrain.config.context import get_ctx
from dtrain.config.schema import Schema
from dtrain.config.secrets import text_of
from dtrain.config.settings import YIELDING, Settings
from dtrain.errors import ConfigError, nearest
from dtrain.log import MASK

DEFAULT, APP, STORED, FLAG, CONTEXT, KEYWORD = "default", "app", "stored", "command line", "dt.ctx", "keyword"
OPTIMIZER = "optimizer"  # taken from the user's own at each start, so never stored or written as given


@dataclass(frozen=True)
class Given:
    """One source's value for one setting."""

    key: str
    value: Any
    origin: str
    form: Literal["value", "text", "ini"] = "value"  # text is still to be parsed, and ini text to be interpolated

    def __str__(self) -> str:
        section, _, key = self.key.partition(".")
        if self.form == "ini":
            return f"{self.origin}: " + (f"[{section}] {key}" if key else f"[args] {section}")
        return f"--{self.key}" if self.origin == FLAG else f"{self.origin}: {self.key}"

    def mistake(self, why: object) -> ConfigError:
        shown = " ".join((self.value if self.form != "value" else repr(self.value))[:200].split())
        return ConfigError(
            f"{self} = {MASK if text_of(self.key, self.value) else shown}: {why}"
            + ("" if str(why).endswith((".", "?")) else ".")
        )


def from_ini(file: Path) -> Iterator[Given]:
    for section, key, text, line in ini.read(file.expanduser()):
        yield Given(key if section == "args" else f"{section}.{key}", text, f"{file}:{line}", "ini")


def all_given(
    schema: Schema, files: Sequence[Path], flags: Sequence[Given], keywords: Mapping[str, Any]
) -> list[Given]:
    """What the user gives at this start, lowest precedence first."""
    given = [entry for file in files for entry in from_ini(file)]
    # The context may carry values for other purposes, but a near miss is more likely a slip.
    carried = {
        name: value
        for name, value in get_ctx().items()
        if name in schema or isinstance(value, Mapping) or schema.meant(name, 0.8)
    }
    return [*given, *flags, *_flatten(schema, carried, CONTEXT), *_flatten(schema, keywords, KEYWORD)]


def _flatten(schema: Schema, source: Mapping[str, Any], origin: str) -> Iterator[Given]:
    for name, value in source.items():
        if isinstance(value, Mapping) and (name not in schema or (name in YIELDING and not schema[name].by_app)):
            yield from (Given(f"{name}.{key}", inner, origin) for key, inner in value.items())
        else:
            yield Given(name, value, origin)


class Sources(dict[str, list[Given]]):
    """By setting, lowest precedence first. `stored` are the values of the run being resumed."""

    def __init__(self, schema: Schema, given: Sequence[Given], stored: Mapping[str, Any]) -> None:
        self.schema = schema
        self._texts: dict[str, str] = {}
        for section in {key.partition(".")[0] for key in (*stored, *(entry.key for entry in given)) if "." in key}:
            if section in YIELDING and section in schema and not schema[section].by_app:
                schema.taken.add(section)
                del schema[section]
        defaults = [Given(key, d.default, APP if d.by_app else DEFAULT) for key, d in schema.items()]
        kept = [Given(key, value, STORED) for key, value in stored.items() if key in schema or "." in key]
        for entry in (*defaults, *_flatten(schema, schema.open, APP), *kept):
            self.setdefault(entry.key, []).append(entry)
        for entry in given:
            for part in self._named(entry):
                self.setdefault(part.key, []).append(part)

    def winner(self, key: str) -> Any:
        return self.value(self[key][-1])

    def builtin(self, key: str) -> Any:
        """The value of one of dtrain's settings, which is its default where the app has taken the name."""
        return Settings.model_fields[key].default if key in self.schema.taken else self.winner(key)

    def interpolated(self, key: str) -> bool:
        """Whether a value that has been read so far refers to this setting by ${key}."""
        return key in self._texts

    def _named(self, entry: Given) -> list[Given]:
        """The entry, or a whole section's entries, once the name is known to be right."""
        schema, (section, dot, _) = self.schema, entry.key.partition(".")
        if declared := next((key for key in schema if key.lower() == entry.key.lower()), None):
            return [Given(declared, entry.value, entry.origin, entry.form)]
        if entry.key in schema.open and entry.form != "value" and isinstance(whole := self.value(entry), dict):
            return list(_flatten(schema, {entry.key: whole}, entry.origin))
        if not dot or section in schema.closed:
            meant = schema.meant(entry.key)
        elif section in schema:
            raise ConfigError(f"{entry}: {section} is a setting, so it cannot be a section too. Rename the section.")
        else:
            # A section is the app's own, but a flag that nearly names one of its keys was meant to override it.
            siblings = [key for key in self if "." in key]
            meant = nearest(entry.key, siblings, 0.88) if entry.origin == FLAG else None
            if meant is None or meant.rstrip("0123456789") == entry.key.rstrip("0123456789"):
                return [entry]
        raise ConfigError(f"{entry} is not a setting." + (f" Did you mean {meant}?" if meant else ""))

    def value(self, entry: Given) -> Any:
        declared = self.schema.get(entry.key)
        if entry.value is PydanticUndefined:
            raise ConfigError(f"{entry.key} has no default. Give it, as in --{entry.key} VALUE.")
        try:
            value = self._interpolate(entry.value, (entry.key,)) if entry.form == "ini" else entry.value
            if entry.form != "value":
                value = declared.from_text(value) if declared else values.parse(value)
            if declared and not (entry.origin == DEFAULT or (entry.origin == APP and value is None)):
                value = declared.check(value)
            to_jsonable_python(value)
        except PydanticSerializationError:
            raise entry.mistake("settings are stored with the run, so they must be numbers, text or lists") from None
        except ValueError as error:
            raise entry.mistake(error) from None
        return value

    def _interpolate(self, text: str, chain: tuple[str, ...]) -> str:
        """Replace ${key} and ${section:key} by the values that won, whatever their source."""
        size = len(text)

        def look_up(match: re.Match[str]) -> str:
            nonlocal size
            if match[0] == "$$":
                return "$"
            if match[1] is None:
                raise ValueError("$ starts a ${key}; the environment is not read. Write ~ for home, or $$ for a $")
            section, colon, name = (ini.name(part) for part in match[1].rpartition(":"))
            own = f"{chain[-1].partition('.')[0]}.{name}"
            key = (name if section == "args" else f"{section}.{name}") if colon else own if own in self else name
            if key not in self:
                raise ValueError(f"{match[0]} names no setting")
            if key in chain or len(chain) > values.MAX_DEPTH:
                raise ValueError(f"{match[0]} refers to itself, or is nested more than {values.MAX_DEPTH} deep")
            if key not in self._texts:
                if (entry := self[key][-1]).value is None:
                    raise ValueError(f"{match[0]} has no value")
                given = entry.value.get_secret_value() if isinstance(entry.value, SecretStr) else entry.value
                inner = self._interpolate(given, (*chain, key)) if entry.form == "ini" else str(given)
                self._texts[key] = values.text(inner)
            if (size := size + len(self._texts[key])) > ini.MAX_BYTES:
                raise ValueError(f"it grows past {ini.MAX_BYTES:,} characters")
            return self._texts[key]

        return re.sub(r"\$\$|\$\{([^}$]*)\}|\$", look_up, text)
