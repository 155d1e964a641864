"""An app's command line, made from its settings."""

import argparse
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from pydantic_core import PydanticUndefined, to_jsonable_python
from rich.text import Text

from dtrain.config import ini
from dtrain.config.config import Config
from dtrain.config.schema import Declared, Schema
from dtrain.config.secrets import text_of
from dtrain.config.sources import FLAG, Given
from dtrain.errors import ConfigError, did_you_mean
from dtrain.log import MASK
from dtrain.utils.text_table import text_table


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See --help.")


class _Give(argparse.Action):
    """Keeps the flags in the order given, as text."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        key = self.dest
        if key == "set":
            key, equals, value = value.partition("=")
            if not equals:
                raise ConfigError(f"--set {key}: write it as section.key=value.")
            key = ini.name(key)
        elif self.nargs == "?" and value in namespace.commands:  # as in `--dashboard train`
            namespace.command, value = value, "true"
        namespace.flags.append(Given(key, value.strip(), FLAG, "text"))


def parse(
    schema: Schema,
    words: Sequence[str],
    commands: Mapping[str, str],
    options: Mapping[str, str],
    switches: Sequence[str],
) -> Any:
    """`commands` and `options`, the flags that belong to commands, come with their help. `switches` take no value."""
    listed = "".join(f"\n  {name:<10}{help_}" for name, help_ in commands.items())
    parser = _Parser(
        usage="%(prog)s [COMMAND] [-c FILE] [--SETTING VALUE ...]",
        description=f"commands:{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", action="append", default=[], metavar="FILE", help="An ini file. The last wins."
    )
    parser.add_argument(
        "--set", action=_Give, metavar="SECTION.KEY=VALUE", help="A value in one of the app's sections."
    )
    parser.add_argument("--explain", action="store_true", help="Print each setting with its origin, and exit.")
    parser.add_argument("--valid_only", "--valid-only", action="store_true", help="The same as the command validate.")
    for name, help_ in options.items():
        if name not in schema:
            kind: Any = {"action": "store_const", "const": True} if name in switches else {"metavar": name.upper()}
            parser.add_argument(f"--{name}", dest=f"option_{name}", help=help_, **kind)
    for topic, members in schema.by_topic().items():
        group = parser.add_argument_group(topic)
        for name, declared in members.items():
            switch: dict[str, Any] = {"nargs": "?", "const": "true"} if bool in declared.kinds else {}
            group.add_argument(
                f"--{name}", action=_Give, metavar=_metavar(declared), help=_help(name, declared), **switch
            )

    spelled = [_one_spelling(word, schema) for word in words]
    namespace, rest = parser.parse_known_args(spelled, argparse.Namespace(flags=[], command=None, commands=commands))
    for word in rest:
        if word.startswith("-"):
            name = word.partition("=")[0]
            meant = schema.meant(ini.name(name.lstrip("-")))
            raise ConfigError(f"{name} is not a setting. " + (f"Did you mean --{meant}?" if meant else "See --help."))
        if word not in commands or namespace.command:
            hint = f" Did you mean -c {word}?" if word.endswith(".ini") else did_you_mean(word, commands)
            raise ConfigError(f"{word} is not expected here.{hint or ' See --help.'}")
        namespace.command = word
    return namespace


def _one_spelling(word: str, schema: Schema) -> str:
    flag, equals, value = word.partition("=")
    name = flag[2:].replace("-", "_")
    return f"--{name}{equals}{value}" if word.startswith("--") and name in schema else word


def _help(name: str, declared: Declared) -> str:
    empty = declared.default in (None, "", [], PydanticUndefined)
    default = "" if empty else f" Default: {shown(declared.default, name)}."
    return f"{declared.help}{default}".strip().replace("%", "%%")


def _metavar(declared: Declared) -> str:
    if declared.choices:
        return "|".join(map(str, declared.choices))
    names = {"int": "N", "float": "X", "bool": "BOOL", "Path": "PATH", "list": "LIST", "dict": "MAPPING"}
    return next((names[n] for kind in declared.kinds if (n := getattr(kind, "__name__", "")) in names), "TEXT")


def shown(value: Any, key: str = "") -> str:
    if text_of(key, value):
        return MASK
    plain = None if value is PydanticUndefined else to_jsonable_python(value)
    return plain if isinstance(plain, str) and plain else json.dumps(plain, ensure_ascii=False)


def explain(config: Config) -> None:
    rows = []
    for key, (*lower, winner) in config.sources.items():
        show = (lambda _: MASK) if key in config.secrets else partial(shown, key=key)
        beaten = (f"{show(entry.value)} ({entry.origin})" for entry in reversed(lower))
        cells = key, show(config.values[key]), winner.origin, ", ".join(beaten)
        rows.append([Text(cell, "" if lower else "dim") for cell in cells])
    print(text_table(("setting", "value", "from", "overrides"), rows, left=4, styled=True))
