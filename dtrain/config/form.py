"""The settings that the dashboard's forms and the command `fork` may change, with their range and help."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from dtrain.config import values
from dtrain.config.config import Config
from dtrain.config.schema import Declaration
from dtrain.config.secrets import first_secret
from dtrain.config.settings import FORK_SETTINGS, OPERATIONAL_SETTINGS, Settings
from dtrain.config.sources import CONTEXT, FLAG, KEYWORD, GivenValue
from dtrain.errors import ConfigError

# Of the settings that say where and how a run is carried out, these help a fork to fit beside its parent.
_OPERATIONAL_FOR_FORKS = ("device", "gpu0", "threads", "checkpoint_activations")
_NOT_FOR_FORKS = {*OPERATIONAL_SETTINGS, *FORK_SETTINGS, "model_dir"} - {*_OPERATIONAL_FOR_FORKS, "fork_lr"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_PLAIN_WORD = re.compile(r"(\w[\w+-]*)?")
_NAMES_A_PATH = re.compile(r"(^|[_.])(dir|directory|folder|file|filename|path|root|url)s?($|[_.])", re.IGNORECASE)


def describe_settings(config: Config, live: Collection[str]) -> dict[str, dict[str, Any]]:
    """The field `declared` of a start message: each setting that is `live`, or that a fork can be given."""
    described = {}
    for key in config.values:
        declared = config.schema.get(key)
        can_fork = not _why_not_for_forks(config, key)
        if key in live or can_fork:
            fields = {
                "help": declared and declared.help,
                "range": declared and _describe_range(declared),
                "choices": declared and _choices(declared),
                "live": key in live,
                "fork": can_fork,
                "app": _is_apps_own(config, key),
            }
            described[key] = {name: value for name, value in fields.items() if value}
    return described


def check_fork_setting(config: Config, key: str, text: str) -> None:
    """Raise ConfigError unless a fork that the run starts may be given this text for a setting.

    Whoever has the run's token chooses the text, and must not choose a path or code by it.
    """
    if key not in config.values:
        raise ConfigError(f"{key} is not a setting. {config.schema.hint(key)}".rstrip())
    if why := _why_not_for_forks(config, key):
        raise ConfigError(f"{key} {why}")
    entry = GivenValue(key, text, FLAG, "text")
    value = config.sources.value(entry)
    if first_secret(key, value):
        raise ConfigError(f"{key} would hold a secret, and commands are recorded. Give it on a command line")
    declared = config.schema.get(key)
    is_read_by_app = _is_apps_own(config, key) or key == "dataset"
    if is_read_by_app and not (declared and value in declared.choices) and _could_be_path_or_code(config, value):
        raise entry.setting_error("it could be a path or code. A command gives the app only numbers and plain words")


def _why_not_for_forks(config: Config, key: str) -> str:
    declared = config.schema.get(key)
    types = declared.types if declared else {type(config.values[key])}
    is_path = any(isinstance(kind, type) and issubclass(kind, PurePath) for kind in types)
    is_named_as_secret = str in types and first_secret(key, "any text")
    if key in config.secrets or SecretStr in types or is_named_as_secret:
        return "is a secret, which only a command line can give"
    if is_path or (str in types and _NAMES_A_PATH.search(key)):
        return "is a path, which only a command line can give"
    if key in _NOT_FOR_FORKS and key not in config.schema.shadowed:
        return "says where or how a run is carried out, which only a command line can choose"
    if config.sources[key][-1].origin in (CONTEXT, KEYWORD):
        return "is set by the app's code"
    return ""


def _is_apps_own(config: Config, key: str) -> bool:
    name = key.partition(".")[0]
    return name not in Settings.model_fields or name in config.schema.shadowed


def _could_be_path_or_code(config: Config, value: Any) -> bool:
    for _, leaf in values.leaves(value):
        if isinstance(leaf, PurePath):
            return True
        if isinstance(leaf, str) and leaf and (not _PLAIN_WORD.fullmatch(leaf) or _exists(config.cwd / leaf)):
            return True
    return False


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # the name is too long for one
        return False


def _choices(declared: Declaration) -> list[str]:
    """All the values that a setting can have, as text, or none if they cannot be listed."""
    choices = [str(choice) for choice in declared.choices]
    open_types = declared.types - {type(choice) for choice in declared.choices}
    if bool in open_types:
        choices += ["true", "false"]
    if type(None) in open_types:
        choices.append("none")
    return [] if open_types - {bool, type(None)} else choices


def _constraints(annotated: Any) -> Iterator[Any]:
    """The metadata of a field or of a type, including that of a union's members, as in `PositiveInt | None`."""
    if isinstance(annotated, FieldInfo):
        yield from annotated.metadata
        yield from _constraints(annotated.annotation)
    elif get_origin(annotated) in (Annotated, Union, UnionType):
        for argument in get_args(annotated):
            yield argument
            yield from _constraints(argument)


def _describe_range(declared: Declaration) -> str:
    """The limits of a number, as in "at least 0, below 1"."""
    limits = [
        f"{words} {getattr(constraint, name):,.12g}"
        for name, words in _BOUNDS.items()
        for constraint in _constraints(declared.field)
        if isinstance(getattr(constraint, name, None), int | float)
    ]
    if declared.types - {type(None)} == {int}:
        limits.insert(0, "a whole number")
    text = ", ".join(limits)
    return f"{text}, or none" if text and type(None) in declared.types else text
