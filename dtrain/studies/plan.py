"""A study's settings, and the trials that follow from them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import PydanticUndefined, to_jsonable_python

from dtrain.config.schema import Schema
from dtrain.config.settings import INCIDENTAL
from dtrain.config.sources import FLAG, KEYWORD, Given, Sources
from dtrain.config.spec import RunSpec
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.studies.space import Point, Space

SWEEP = "sweep"  # the section, and the origin of the values that a study gives
MAX_LABEL = 80


class Trial(NamedTuple):
    settings: dict[str, Any]  # the swept ones
    folder: Path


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
        self._defaults = {
            k: to_jsonable_python(d.default) for k, d in schema.items() if d.default is not PydanticUndefined
        }
        plain, apart = self.config.plain(), (*INCIDENTAL, *self.space.keys)
        self._shared = {key: value for key, value in plain.items() if key not in apart and not key.startswith(prefix)}

    def given_to(self, settings: Mapping[str, Any]) -> list[Given]:
        return [*self.given, *(Given(key, value, SWEEP) for key, value in settings.items())]

    def digest(self, settings: Mapping[str, Any]) -> str:
        """Names the shared settings with these on top. Defaults are left out, so that an app can gain a setting."""
        every = {**self._shared, **settings}
        chosen = {key: value for key, value in every.items() if self._defaults.get(key, PydanticUndefined) != value}
        return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:10]

    def trials(self, point: Point, root: Path) -> list[Trial]:
        """One for each seed. It is found by its digest, so it stays the same trial when the space grows around it."""
        trials = []
        for settings in (point | seed for seed in self.space.seeds):
            digest = self.digest(settings)
            name = re.sub(r"[^\w.,%+=-]+", "", label(settings, ","))[:MAX_LABEL]
            trials.append(Trial(settings, min(root.glob(f"*-{digest}"), default=root / f"{name}-{digest}")))
        return trials


def label(settings: Mapping[str, Any], separator: str = " ") -> str:
    return separator.join(f"{key}={display.setting(value)}" for key, value in settings.items())
