"""An app's command line, made from its settings."""

import argparse
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from pydantic_core import PydanticUndefined, to_jsonable_python
from rich.text import Text

from dtrain.config import ini
from dtrain.config.config import Config
from dtrain.config.paths import local_path
from dtrain.config.schema import Declaration, Schema
from dtrain.config.secrets import first_secret
from dtrain.config.sources import FLAG, GivenValue, from_file
from dtrain.errors import ConfigError, did_you_mean
from dtrain.log import MASK
from dtrain.utils.text_table import text_table

_METAVARS = {"int": "N", "float": "X", "bool": "BOOL", "Path": "PATH", "list": "LIST", "dict": "MAPPING"}  # by type


class _Parser(argparse.ArgumentParser):
    """A parser that raises ConfigError where argparse would exit."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")


class _CollectSetting(argparse.Action):
    """An action that appends each setting's flag to `namespace.flags`, in order and still as text."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        key = self.dest
        if key == "set":
            key, equals, value = value.partition("=")
            if not equals:
                raise ConfigError(f"--set {key}: write it as section.key=value.")
            key = ini.normalize_key(key)
        elif self.nargs == "?" and value in namespace.commands:  # as in `--dashboard train`
            namespace.command = value
            value = "true"
        namespace.flags.append(GivenValue(key, value.strip(), FLAG, "text"))


def parse(
    schema: Schema,
    argv: Sequence[str],
    commands: Mapping[str, str],
    options: Mapping[str, str],
    switches: Sequence[str],
) -> argparse.Namespace:
    """Parse an app's command line. The result has the subcommand in `command`, and the settings in `flags`.

    `commands` and `options`, the flags that belong to commands, come with their help. `switches` take no value.
    """
    parser = _base_parser(commands)
    for name, help_text in options.items():
        if name not in schema:
            extra: Any = {"action": "store_const", "const": True} if name in switches else {"metavar": name.upper()}
            parser.add_argument(f"--{name}", dest=f"option_{name}", help=help_text, **extra)
    _add_settings(parser, schema)

    argv = [_normalize_flag(word, schema) for word in argv]
    parsed, unparsed = parser.parse_known_args(argv, argparse.Namespace(flags=[], command=None, commands=commands))
    for word in unparsed:
        if word.startswith("-"):
            raise _unknown_flag_error(word, schema)
        if word not in commands or parsed.command:
            hint = f" Did you mean -c {word}?" if word.endswith(".ini") else did_you_mean(word, commands)
            raise ConfigError(f"{word} is not expected here.{hint or ' See --help.'}")
        parsed.command = word
    for file, key in parsed.setting_from:
        entries = [
            entry for entry in from_file(local_path(file, "--setting_from"), schema) if entry.key.lower() == key.lower()
        ]
        if not entries:
            raise ConfigError(f"--setting_from: {file} does not give {key}.")
        parsed.flags[:0] = entries
    return parsed


def given_options(parsed: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those options that the command line gave."""
    values = {name: getattr(parsed, f"option_{name}", None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _base_parser(commands: Mapping[str, str]) -> _Parser:
    """A parser with the flags that every app and every subcommand has."""
    command_list = "".join(f"\n  {name:<10}{help_text}" for name, help_text in commands.items())
    parser = _Parser(
        usage="%(prog)s [COMMAND] [-c FILE] [--SETTING VALUE ...]",
        description=f"commands:{command_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="FILE", help="An ini, YAML or TOML file. The last wins."
    )
    parser.add_argument(
        "--set", action=_CollectSetting, metavar="SECTION.KEY=VALUE", help="A value in one of the app's sections."
    )
    parser.add_argument(
        "--setting_from",
        action="append",
        default=[],
        nargs=2,
        metavar=("FILE", "KEY"),
        help="Take only KEY from a config file.",
    )
    parser.add_argument("--explain", action="store_true", help="Print each setting with its origin, and exit.")
    parser.add_argument("--valid_only", "--valid-only", action="store_true", help="The same as the command validate.")
    return parser


def _add_settings(parser: _Parser, schema: Schema) -> None:
    """Add a flag for each setting, grouped by topic. That of a bool may go without a value."""
    for topic, members in schema.by_topic().items():
        group = parser.add_argument_group(topic)
        for name, declared in members.items():
            extra: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in declared.types else {}
            group.add_argument(
                f"--{name}", action=_CollectSetting, metavar=_metavar(declared), help=_help(name, declared), **extra
            )


def _unknown_flag_error(word: str, schema: Schema) -> ConfigError:
    flag = word.partition("=")[0]
    hint = schema.hint(ini.normalize_key(flag.lstrip("-")), prefix="--") or "See --help."
    return ConfigError(f"{flag} is not a setting. {hint}")


def _normalize_flag(word: str, schema: Schema) -> str:
    """Turn --batch-size into --batch_size. A word that is no setting's flag is left as it is."""
    flag, equals, value = word.partition("=")
    name = flag[2:].replace("-", "_")
    return f"--{name}{equals}{value}" if word.startswith("--") and name in schema else word


def _help(name: str, declared: Declaration) -> str:
    empty = declared.default in (None, "", [], PydanticUndefined)
    default = "" if empty else f" Default: {format_value(declared.default, name)}."
    return f"{declared.help}{default}".strip().replace("%", "%%")


def _metavar(declared: Declaration) -> str:
    if declared.choices:
        return "|".join(map(str, declared.choices))
    type_names = (getattr(value_type, "__name__", "") for value_type in declared.types)
    return next((_METAVARS[name] for name in type_names if name in _METAVARS), "TEXT")


def format_value(value: Any, key: str = "") -> str:
    """A setting's value for --help and --explain: masked if it holds a secret, and otherwise text or JSON."""
    if first_secret(key, value):
        return MASK
    json_value = None if value is PydanticUndefined else to_jsonable_python(value)
    return json_value if isinstance(json_value, str) and json_value else json.dumps(json_value, ensure_ascii=False)


def explain(config: Config) -> None:
    """Print each setting's value, its origin, and the values that it overrides."""

    def show(key: str, value: Any) -> str:
        return MASK if key in config.secrets else format_value(value, key)

    rows = []
    for key, (*overridden, winner) in config.sources.items():
        overrides = ", ".join(f"{show(key, entry.value)} ({entry.origin})" for entry in reversed(overridden))
        cells = (key, show(key, config.values[key]), winner.origin, overrides)
        style = "" if overridden else "dim"
        rows.append([Text(cell, style) for cell in cells])
    print(text_table(("setting", "value", "from", "overrides"), rows, left=4, styled=True))
