"""A study's settings: those that it sweeps, and those that its trials share."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticUndefined, to_jsonable_python

from dtrain.config.config import Config
from dtrain.config.schema import Schema
from dtrain.config.sources import FLAG, KEYWORD, Given, Sources
from dtrain.config.spec import RunSpec
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.studies.space import Space

SWEEP = "sweep"  # the section, and the origin of the values that a study gives


class StudyPlan:
    """Owns the space and the settings that all trials share. Without a `space`, it is the section [sweep]."""

    def __init__(self, schema: Schema, given: Sequence[Given], space: Mapping[str, Any] | None) -> None:
        sources, prefix = Sources(schema, given, {}), f"{SWEEP}."
        if space is None:
            if SWEEP in (*schema, *schema.open, *schema.closed):
                raise ConfigError("This app has a sweep of its own, so give the space in Python: dt.sweep(App, space).")
            last = [entries[-1] for key, entries in sources.items() if key.startswith(prefix)]
            entries = [Given(entry.key.removeprefix(prefix), sources.value(entry), entry.origin) for entry in last]
            given = [entry for entry in given if not entry.key.startswith(prefix)]
        elif isinstance(space, Mapping):
            entries = [Given(str(key), value, SWEEP) for key, value in space.items()]
        else:
            raise ConfigError(f'The space is {space!r:.60}. Give a dict, as in {{"lr_initial": [0.01, 0.1]}}.')
        self.space, self.given = Space(entries, sources), given
        for entry in given:
            if entry.key in self.space.keys and entry.origin in (FLAG, KEYWORD):
                raise ConfigError(f"{entry} would have no effect, since it is swept. Give it in one place.")
        self.config = RunSpec.configure(schema, self.given_to(self.space.first), None)
        if any(secret in str(self.space.axes) for secret in self.config.secrets.values() if len(secret) >= 8):
            raise ConfigError("A swept value has a secret in it, and a study stores the values that it sweeps.")
        self.defaults = {
            k: to_jsonable_python(d.default) for k, d in schema.items() if d.default is not PydanticUndefined
        }

    def given_to(self, settings: Mapping[str, Any]) -> list[Given]:
        return [*self.given, *(Given(key, value, SWEEP) for key, value in settings.items())]

    def config_of(self, settings: Mapping[str, Any]) -> Config:
        """The shared settings with these on top, resolved."""
        return RunSpec.configure(self.config.schema, self.given_to(settings), None)


def label(settings: Mapping[str, Any], separator: str = " ") -> str:
    return separator.join(f"{key}={display.setting(value)}" for key, value in settings.items())
