"""Every value given for each setting, in order of precedence, and the reading of the one that wins."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import SecretStr
from pydantic_core import PydanticSerializationError, PydanticUndefined, to_jsonable_python

from dtrain.config import files, ini, values
from dtrain.config.context import get_ctx
from dtrain.config.schema import Schema
from dtrain.config.secrets import first_secret
from dtrain.config.settings import SHADOWABLE_SETTINGS, Settings
from dtrain.errors import ConfigError, closest_match
from dtrain.log import MASK

# The origins of values, lowest precedence first. Config files rank between STORED and FLAG, with "file:line" as origin.
DEFAULT = "default"
APP = "app"  # the app's default
STORED = "stored"  # by the run that is being resumed
FLAG = "command line"
CONTEXT = "dt.ctx"
KEYWORD = "keyword"
OPTIMIZER = "optimizer"  # read from the user's optimizer at each start, so never stored or written as given

# How similar an unknown name must be to a known one to count as a typo, where unknown names are otherwise allowed.
_CONTEXT_TYPO_CUTOFF = 0.8
_SECTION_KEY_TYPO_CUTOFF = 0.88

_DOLLAR = re.compile(rf"\$\$|{ini.REFERENCE.pattern}|\$")  # an escaped $, a ${reference}, or a stray $


@dataclass(frozen=True)
class GivenValue:
    """One source's value for one setting."""

    key: str
    value: Any
    origin: str
    form: Literal["value", "text", "ini"] = "value"  # text is still to be parsed, and ini text to be interpolated

    def __str__(self) -> str:
        """The place where the value was given, for messages."""
        if self.form == "ini":
            section, _, key = self.key.partition(".")
            return f"{self.origin}: [{section}] {key}" if key else f"{self.origin}: [args] {section}"
        return f"--{self.key}" if self.origin == FLAG else f"{self.origin}: {self.key}"

    def setting_error(self, why: object) -> ConfigError:
        """An error to raise, which names the place, the value (masked if it is a secret) and `why` that is wrong."""
        text = repr(self.value) if self.form == "value" else self.value
        shown = MASK if first_secret(self.key, self.value) else " ".join(text[:200].split())
        full_stop = "" if str(why).endswith((".", "?")) else "."
        return ConfigError(f"{self} = {shown}: {why}{full_stop}")


def from_file(file: Path, schema: Schema) -> Iterator[GivenValue]:
    """The values that a config file gives."""
    for entry in files.read(file.expanduser(), partial(_is_section, schema)):
        yield GivenValue(entry.name, entry.text, f"{file}:{entry.line}", "ini")


def from_ini(file: Path) -> Iterator[GivenValue]:
    """The values that an ini file gives. Its headers say what is a section, so it needs no app's schema."""
    return from_file(file, Schema(Settings))


def collect_given_values(
    schema: Schema, config_files: Sequence[Path], flags: Sequence[GivenValue], keywords: Mapping[str, Any]
) -> list[GivenValue]:
    """Every value that the user gives at this start, lowest precedence first."""
    given = [entry for file in config_files for entry in from_file(file, schema)]
    # The context may carry values for other purposes, but a near miss is more likely a typo.
    from_context = {
        name: value
        for name, value in get_ctx().items()
        if name in schema or isinstance(value, Mapping) or schema.suggest(name, _CONTEXT_TYPO_CUTOFF)
    }
    return [*given, *flags, *_flatten(schema, from_context, CONTEXT), *_flatten(schema, keywords, KEYWORD)]


def _flatten(schema: Schema, source: Mapping[str, Any], origin: str) -> Iterator[GivenValue]:
    """One entry for each value, with a mapping that is a section split into `section.key` entries."""
    for name, value in source.items():
        if isinstance(value, Mapping) and _is_section(schema, name, value):
            for key, inner in value.items():
                yield GivenValue(f"{name}.{key}", inner, origin)
        else:
            yield GivenValue(name, value, origin)


def _is_section(schema: Schema, name: str, value: Mapping[str, Any]) -> bool:
    """Whether a mapping is a section. It is not if it can be the value of the setting that it names, or nearly."""
    if not _can_be_shadowed(schema, name):
        take_mappings = [key for key, declared in schema.items() if dict in declared.types and "." not in key]
        return name not in schema and not closest_match(name, take_mappings, _SECTION_KEY_TYPO_CUTOFF)
    return dict not in schema[name].types or not all(type(item) in (int, float) for item in value.values())


def _can_be_shadowed(schema: Schema, name: str) -> bool:
    """Whether one of dtrain's settings gives its name up to a section of the app."""
    return name in SHADOWABLE_SETTINGS and name in schema and not schema[name].by_app


class Sources(dict[str, list[GivenValue]]):
    """All the values given for each setting, lowest precedence first, so that the last one wins.

    `stored` are the values of the run being resumed.
    """

    def __init__(self, schema: Schema, given: Sequence[GivenValue], stored: Mapping[str, Any]) -> None:
        self.schema = schema
        self._interpolated_texts: dict[str, str] = {}  # what each ${key} has expanded to
        keys = (*stored, *(entry.key for entry in given))
        for section in {key.partition(".")[0] for key in keys if "." in key}:
            if _can_be_shadowed(schema, section):
                schema.shadowed.add(section)
                del schema[section]
        defaults = [
            GivenValue(key, declared.default, APP if declared.by_app else DEFAULT) for key, declared in schema.items()
        ]
        stored_entries = [
            GivenValue(key, value, STORED) for key, value in stored.items() if key in schema or "." in key
        ]
        for entry in (*defaults, *_flatten(schema, schema.open_sections, APP), *stored_entries):
            self.setdefault(entry.key, []).append(entry)
        for entry in given:
            for resolved in self._resolve_name(entry):
                self.setdefault(resolved.key, []).append(resolved)

    def winning_value(self, key: str) -> Any:
        """The validated value of a setting, from the source with the highest precedence."""
        return self.value(self[key][-1])

    def builtin(self, key: str) -> Any:
        """The value of one of dtrain's settings, which is its default where the app has shadowed the name."""
        return Settings.model_fields[key].default if key in self.schema.shadowed else self.winning_value(key)

    def was_interpolated(self, key: str) -> bool:
        """Whether a value that has been read so far refers to this setting by ${key}."""
        return key in self._interpolated_texts

    def _resolve_name(self, entry: GivenValue) -> list[GivenValue]:
        """The entry under its declared name, or the entries of a section that was given as one mapping.

        Raises ConfigError if the name is no setting.
        """
        schema = self.schema
        if declared_key := next((key for key in schema if key.lower() == entry.key.lower()), None):
            return [GivenValue(declared_key, entry.value, entry.origin, entry.form)]
        is_section = entry.key in schema.open_sections and entry.form != "value"
        if is_section or (entry.key in schema.shadowed and isinstance(entry.value, Mapping)):
            mapping = self.value(entry)
            if isinstance(mapping, dict):
                return list(_flatten(schema, {entry.key: mapping}, entry.origin))
        section, dot, _ = entry.key.partition(".")
        if not dot or section in schema.closed_sections:
            hint = schema.hint(entry.key)
        elif section in schema:
            raise ConfigError(f"{entry}: {section} is a setting, so it cannot be a section too. Rename the section.")
        else:
            suggestion = self._mistyped_section_key(entry)
            if suggestion is None:
                return [entry]
            hint = f"Did you mean {suggestion}?"
        raise ConfigError(f"{entry} is not a setting. {hint}".rstrip())

    def _mistyped_section_key(self, entry: GivenValue) -> str | None:
        """The key of an app's section that a flag nearly names, and so was meant to override.

        Keys that differ only in a final number, such as layer1 and layer2, are no typos of each other.
        """
        if entry.origin != FLAG:
            return None
        match = closest_match(entry.key, [key for key in self if "." in key], _SECTION_KEY_TYPO_CUTOFF)
        if match is None or match.rstrip("0123456789") == entry.key.rstrip("0123456789"):
            return None
        return match

    def value(self, entry: GivenValue) -> Any:
        """Interpolate, parse and validate one entry's value. Raises ConfigError."""
        declared = self.schema.get(entry.key)
        if entry.value is PydanticUndefined:
            raise ConfigError(f"{entry.key} has no default. Give it, as in --{entry.key} VALUE.")
        try:
            value = self._interpolate(entry.value, (entry.key,)) if entry.form == "ini" else entry.value
            if entry.form != "value":
                value = declared.from_text(value) if declared else values.parse(value)
            is_trusted_default = entry.origin == DEFAULT or (entry.origin == APP and value is None)
            if declared and not is_trusted_default:
                value = declared.validate(value)
            to_jsonable_python(value)
        except PydanticSerializationError:
            raise entry.setting_error(
                "settings are stored with the run, so they must be numbers, text or lists"
            ) from None
        except ValueError as error:
            raise entry.setting_error(error) from None
        return value

    def _interpolate(self, text: str, chain: tuple[str, ...]) -> str:
        """Replace ${key} and ${section:key} by the values that won, whatever their source.

        `chain` has the settings that are being expanded, and ends with the one that `text` belongs to.
        """
        size = len(text)

        def substitute(match: re.Match[str]) -> str:
            nonlocal size
            if match[0] == "$$":
                return "$"
            if match[1] is None:
                raise ValueError("$ starts a ${key}; the environment is not read. Write ~ for home, or $$ for a $")
            expansion = self._expand_reference(match[1], chain)
            size += len(expansion)
            if size > ini.MAX_BYTES:
                raise ValueError(f"it grows past {ini.MAX_BYTES:,} characters")
            return expansion

        return _DOLLAR.sub(substitute, text)

    def _expand_reference(self, reference: str, chain: tuple[str, ...]) -> str:
        """The text that ${reference} stands for."""
        key = self._referenced_key(reference, referrer=chain[-1])
        written = "${" + reference + "}"
        if key not in self:
            raise ValueError(f"{written} names no setting")
        if key in chain or len(chain) > values.MAX_DEPTH:
            raise ValueError(f"{written} refers to itself, or is nested more than {values.MAX_DEPTH} deep")
        if key not in self._interpolated_texts:
            entry = self[key][-1]
            if entry.value is None:
                raise ValueError(f"{written} has no value")
            value = entry.value.get_secret_value() if isinstance(entry.value, SecretStr) else entry.value
            text = self._interpolate(value, (*chain, key)) if entry.form == "ini" else str(value)
            self._interpolated_texts[key] = values.unquote(text)
        return self._interpolated_texts[key]

    def _referenced_key(self, reference: str, referrer: str) -> str:
        """The setting that a reference names. Without a section, the referrer's section is tried before [args]."""
        section, colon, name = (ini.normalize_key(part) for part in reference.rpartition(":"))
        if colon:
            return name if section == "args" else f"{section}.{name}"
        sibling = f"{referrer.partition('.')[0]}.{name}"
        return sibling if sibling in self else name
