"""The settings of one start, resolved into a frozen context."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_core import to_jsonable_python

from dtrain.config import ini, secrets
from dtrain.config.opt import Frozen
from dtrain.config.paths import address_of
from dtrain.config.schema import validation_message
from dtrain.config.sources import APP, CONTEXT, DEFAULT, FLAG, KEYWORD, OPTIMIZER, STORED, GivenValue, Sources
from dtrain.errors import ConfigError
from dtrain.log import MASK
from dtrain.utils import private

# A shorter secret may be part of another setting's text by chance, unless ${key} has put it there.
_MIN_DISTINCTIVE_SECRET_LENGTH = 8
_RUN_FOLDER_SETTINGS = ("model_dir", "work_dir")


class Config:
    """The validated value of every setting, with its origin. `ctx` has them as a frozen context.

    `stored_origins` says where each stored value of a resumed run first came from.
    """

    def __init__(self, sources: Sources, stored_origins: Mapping[str, str]) -> None:
        self.schema = sources.schema
        self.sources = sources
        self._stored_origins = stored_origins
        self.values = {key: sources.winning_value(key) for key in sources}
        self.cwd = Path.cwd()
        self._absolute_paths = False
        # Each secret's text. A setting's first is under its key, and any others under "key#2" and so on.
        self.secrets = self._find_secrets()
        for key in ("name", "tag"):
            if key in self.secrets:
                raise ConfigError(f"{sources[key][-1]} holds a secret, and would put it in the name of a run's folder.")
        self.ctx = self.build_ctx(self.values)
        if self.ctx.max_steps and self.origin("max_ep") in (DEFAULT, APP):
            self.set_derived("max_ep", None, "max_steps")
        if not self.ctx.max_steps and not self.ctx.max_ep:
            raise self.setting_error("max_ep", "the run needs a length; give max_ep or max_steps")
        if self.ctx.lr_minimal > self.ctx.lr_initial and self.origin("lr_initial") != DEFAULT:
            raise self.setting_error("lr_minimal", f"it is above lr_initial, {self.ctx.lr_initial}")

    def _find_secrets(self) -> dict[str, str]:
        """Find each setting's secrets, including those that it repeats from another setting."""
        found = {key: secrets.find(key, value) for key, value in self.values.items()}
        distinctive = [
            text
            for key, texts in found.items()
            for text in texts
            if len(text) >= _MIN_DISTINCTIVE_SECRET_LENGTH or self.sources.was_interpolated(key)
        ]
        numbered = {}
        for key, texts in found.items():
            *overridden, winner = self.sources[key]
            if winner.origin != DEFAULT:
                texts += [text for text in distinctive if secrets.contains(self.values[key], text)]
            if texts and key in self.schema and SecretStr in self.schema[key].types:
                # An overridden flag is a secret too, because the command line is stored.
                texts += [entry.value for entry in overridden if entry.origin == FLAG and entry.value]
            for number, text in enumerate(dict.fromkeys(texts), 1):
                numbered[key if number == 1 else f"{key}#{number}"] = text
        return numbered

    def build_ctx(self, values: Mapping[str, Any]) -> Frozen:
        """Build a frozen context of these values, once the app's pydantic validators have passed them."""
        if self._absolute_paths:
            values = {**values, **{key: self.cwd / values[key] for key in self._path_keys() if values[key]}}
        nested = _nest(values)
        settings_class = self.schema.settings
        if private.validators(settings_class):
            try:
                validated = settings_class.model_validate({k: v for k, v in nested.items() if v is not None})
            except ValidationError as error:
                place = ".".join(map(str, error.errors()[0]["loc"])) or "The settings"
                raise ConfigError(f"{place}: {validation_message(error)}") from None
            nested |= validated.model_dump(exclude_unset=True)
        return Frozen({name: {} for name in self.schema.open_sections} | nested)

    def paths(self) -> list[str]:
        """The names of the stored settings that are files and folders, apart from the run's folder."""
        return [key for key in self._path_keys() if key not in self.secrets]

    def _path_keys(self) -> list[str]:
        return [
            key for key, value in self.values.items() if isinstance(value, Path) and key not in _RUN_FOLDER_SETTINGS
        ]

    def make_paths_absolute(self) -> None:
        """Make the context's paths absolute, so that they keep their meaning if the working folder changes."""
        self._absolute_paths = True
        self.ctx = self.build_ctx(self.values)

    def builtin(self, key: str) -> Any:
        """The value of one of dtrain's settings, which is its default where the app has shadowed the name."""
        return self.sources.builtin(key)

    def loggers(self) -> list[str]:
        """The names of the loggers that are switched on, each once."""
        names = list(self.builtin("loggers"))
        if self.ctx.tensorboard:
            names.append("tensorboard")
        return list(dict.fromkeys(names))

    def given_secrets(self) -> list[str]:
        """The settings that hold a secret, and that a later start must be given again."""
        return [key for key in self.values if key in self.secrets and self.origin(key) not in (DEFAULT, APP)]

    def origin(self, key: str) -> str:
        """Where a setting's value came from. For a stored value, that is where it first came from."""
        origin = self.sources[key][-1].origin
        return self._stored_origins.get(key, origin) if origin == STORED else origin

    def setting_error(self, key: str, why: object) -> ConfigError:
        """An error to raise about a setting, which names its origin, its value and `why` that is wrong."""
        return self.sources[key][-1].setting_error(why)

    def set_derived(self, key: str, value: Any, origin: str) -> None:
        """Record a value that follows from the others or from what was built, so that the run keeps it."""
        self.sources[key].append(GivenValue(key, value, origin))
        self.values[key] = value
        self.ctx = self.build_ctx(self.values)

    def json_values(self) -> dict[str, Any]:
        """The values in JSON's types, without the secrets and `model_dir`."""
        return {
            key: address_of(value) if isinstance(value, Path) else to_jsonable_python(value)
            for key, value in self.values.items()
            if key not in ("model_dir", *self.secrets)
        }

    def origins(self) -> dict[str, str]:
        return {key: self.origin(key) for key in self.values}

    def to_ini(self) -> str:
        """The text of the run's config.ini. Comments stand in for secrets and for what the optimizer decided."""
        values = self.json_values()
        from_optimizer = {key: values.pop(key) for key in list(values) if self.origin(key) == OPTIMIZER}
        args = {key: value for key, value in values.items() if "." not in key}
        sections = _nest({key: value for key, value in values.items() if "." in key})
        notes = [f"# The optimizer's own {key} is {value}.\n" for key, value in from_optimizer.items()]
        notes += [f"# {key!r} holds a secret, so it is left out. Give it again.\n" for key in self.given_secrets()]
        return "".join(notes) + ini.write({"args": args, **sections})

    def overridden_flags(self) -> Iterator[str]:
        """A warning for each flag that has no effect because the code sets the same setting."""
        for key, (*overridden, winner) in self.sources.items():
            if winner.origin in (CONTEXT, KEYWORD) and any(entry.origin == FLAG for entry in overridden):
                shown = MASK if key in self.secrets else repr(winner.value)
                yield f"--{key} has no effect: the code sets {key} = {shown} ({winner.origin})."


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turn {"section.key": value} into {"section": {"key": value}}."""
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, dot, key = name.partition(".")
        if dot:
            nested.setdefault(section, {})[key or section] = value
        else:
            nested[name] = value
    return nested
