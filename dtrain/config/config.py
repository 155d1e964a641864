"""The settings of one start, resolved into a frozen context."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr, ValidationError
from pydantic_core import to_jsonable_python

from dtrain.config import ini, secrets
from dtrain.config.opt import Frozen
from dtrain.config.schema import reason
from dtrain.config.sources import APP, CONTEXT, DEFAULT, FLAG, KEYWORD, OPTIMIZER, STORED, Given, Sources
from dtrain.errors import ConfigError
from dtrain.log import MASK
from dtrain.utils import private


class Config:
    """Checked values with their origins. `earlier` says where each stored value first came from."""

    def __init__(self, sources: Sources, earlier: Mapping[str, str]) -> None:
        self.schema, self.sources, self._earlier = sources.schema, sources, earlier
        self.values = {key: sources.winner(key) for key in sources}
        self.cwd, self._whole_paths = Path.cwd(), False
        # Each secret's text. A setting's first is under its key, and any others under "key#2" and so on.
        self.secrets = self._find_secrets()
        for key in ("name", "tag"):
            if key in self.secrets:
                raise ConfigError(f"{sources[key][-1]} holds a secret, and would put it in the name of a run's folder.")
        self.ctx = self.frozen(self.values)
        if self.ctx.max_steps and self.origin("max_ep") in (DEFAULT, APP):
            self.adopt("max_ep", None, "max_steps")
        if not self.ctx.max_steps and not self.ctx.max_ep:
            raise self.mistake("max_ep", "the run needs a length; give max_ep or max_steps")
        if self.ctx.lr_minimal > self.ctx.lr_initial and self.origin("lr_initial") != DEFAULT:
            raise self.mistake("lr_minimal", f"it is above lr_initial, {self.ctx.lr_initial}")

    def _find_secrets(self) -> dict[str, str]:
        found = {key: secrets.find(key, value) for key, value in self.values.items()}
        # A short one may be part of other text by chance, unless ${key} has put it there.
        telling = [
            text for key, texts in found.items() for text in texts if len(text) >= 8 or self.sources.interpolated(key)
        ]
        for key, texts in found.items():
            if self.sources[key][-1].origin != DEFAULT:
                texts += [text for text in telling if secrets.holds(self.values[key], text)]
            if texts and key in self.schema and SecretStr in self.schema[key].kinds:  # the command line is stored
                texts += [entry.value for entry in self.sources[key][:-1] if entry.origin == FLAG and entry.value]
        return {
            key if number == 1 else f"{key}#{number}": text
            for key, texts in found.items()
            for number, text in enumerate(dict.fromkeys(texts), 1)
        }

    def frozen(self, values: Mapping[str, Any]) -> Frozen:
        """A context of these values, once the app's own validators have passed them."""
        if self._whole_paths:
            values = {**values, **{key: self.cwd / values[key] for key in self._paths() if values[key]}}
        nested, settings = _nest(values), self.schema.settings
        if private.validators(settings):
            try:
                checked = settings.model_validate({k: v for k, v in nested.items() if v is not None})
            except ValidationError as error:
                place = ".".join(map(str, error.errors()[0]["loc"])) or "The settings"
                raise ConfigError(f"{place}: {reason(error)}") from None
            nested |= checked.model_dump(exclude_unset=True)
        return Frozen({name: {} for name in self.schema.open} | nested)

    def paths(self) -> list[str]:
        """The stored settings that name files and folders, apart from the run's own."""
        return [key for key in self._paths() if key not in self.secrets]

    def _paths(self) -> list[str]:
        return [k for k, value in self.values.items() if isinstance(value, Path) and k not in ("model_dir", "work_dir")]

    def fix_paths(self) -> None:
        """From now on the context has whole paths, which keep their meaning if the working folder changes."""
        self._whole_paths = True
        self.ctx = self.frozen(self.values)

    def builtin(self, key: str) -> Any:
        return self.sources.builtin(key)

    def loggers(self) -> list[str]:
        return list(dict.fromkeys([*self.builtin("loggers"), *["tensorboard"] * self.ctx.tensorboard]))

    def given_secrets(self) -> list[str]:
        """The settings that hold a secret, and that a later start must be given again."""
        return [key for key in self.values if key in self.secrets and self.origin(key) not in (DEFAULT, APP)]

    def origin(self, key: str) -> str:
        origin = self.sources[key][-1].origin
        return self._earlier.get(key, origin) if origin == STORED else origin

    def mistake(self, key: str, why: object) -> ConfigError:
        return self.sources[key][-1].mistake(why)

    def adopt(self, key: str, value: Any, origin: str) -> None:
        """Record a value that follows from the others or from what was built, so that the run keeps it."""
        self.sources[key].append(Given(key, value, origin))
        self.values[key] = value
        self.ctx = self.frozen(self.values)

    def plain(self) -> dict[str, Any]:
        """The values as JSON holds them, less the secrets and the run's own folder."""
        return {
            key: to_jsonable_python(value)
            for key, value in self.values.items()
            if key not in ("model_dir", *self.secrets)
        }

    def origins(self) -> dict[str, str]:
        return {key: self.origin(key) for key in self.values}

    def to_ini(self) -> str:
        plain = self.plain()
        own = {key: plain.pop(key) for key in list(plain) if self.origin(key) == OPTIMIZER}
        sections = _nest({key: value for key, value in plain.items() if "." in key})
        text = ini.write({"args": {key: value for key, value in plain.items() if "." not in key}, **sections})
        notes = [f"# The optimizer's own {key} is {value}.\n" for key, value in own.items()]
        notes += [f"# {key!r} holds a secret, so it is left out. Give it again.\n" for key in self.given_secrets()]
        return "".join(notes) + text

    def overridden_flags(self) -> Iterator[str]:
        for key, (*lower, winner) in self.sources.items():
            if winner.origin in (CONTEXT, KEYWORD) and any(entry.origin == FLAG for entry in lower):
                shown = MASK if key in self.secrets else repr(winner.value)
                yield f"--{key} has no effect: the code sets {key} = {shown} ({winner.origin})."


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        section, dot, key = name.partition(".")
        (nested.setdefault(section, {}) if dot else nested)[key or section] = value
    return nested
