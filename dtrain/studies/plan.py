"""A study's settings: those that it sweeps, and those that its trials share."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import PydanticUndefined, to_jsonable_python

from dtrain.config.config import Config
from dtrain.config.schema import Schema
from dtrain.config.sources import FLAG, KEYWORD, GivenValue, Sources
from dtrain.config.spec import RunSpec
from dtrain.data.connect import chosen_fold
from dtrain.errors import ConfigError
from dtrain.link import display
from dtrain.studies.space import Space

SWEEP = "sweep"  # the ini section, and the origin of the values that a study gives
SWEEP_PREFIX = f"{SWEEP}."
MIN_SECRET_LENGTH = 8  # a shorter secret could occur in a swept value by chance


class StudyPlan:
    """A study's search space, and the settings that all its trials share.

    Without a `space`, the section [sweep] gives it. `config` is the resolved settings of the first trial.
    """

    def __init__(self, schema: Schema, given: Sequence[GivenValue], space: Mapping[str, Any] | None) -> None:
        sources = Sources(schema, given, {})
        if space is None:
            swept = _read_sweep_section(schema, sources)
            given = [entry for entry in given if not entry.key.startswith(SWEEP_PREFIX)]
        elif isinstance(space, Mapping):
            swept = [GivenValue(str(key), value, SWEEP) for key, value in space.items()]
        else:
            raise ConfigError(f'The space is {space!r:.60}. Give a dict, as in {{"lr_initial": [0.01, 0.1]}}.')
        self.space = Space([*swept, *_all_folds(swept, Sources(schema, given, {}))], sources)
        self._shared_entries = given
        self._check_nothing_swept_is_also_given()
        self.config = RunSpec.configure(schema, self.entries_with(self.space.first_settings), None)
        self._check_no_secret_is_swept()
        chosen_fold(self.config)  # which raises for a fold without folds
        self.defaults = {
            key: to_jsonable_python(declared.default)
            for key, declared in schema.items()
            if declared.default is not PydanticUndefined
        }

    def entries_with(self, settings: Mapping[str, Any]) -> list[GivenValue]:
        """The shared settings as they were given, with `settings` on top."""
        return [*self._shared_entries, *(GivenValue(key, value, SWEEP) for key, value in settings.items())]

    def config_with(self, settings: Mapping[str, Any]) -> Config:
        """Resolve the shared settings with `settings` on top."""
        return RunSpec.configure(self.config.schema, self.entries_with(settings), None)

    def _check_nothing_swept_is_also_given(self) -> None:
        for entry in self._shared_entries:
            if entry.key in self.space.keys and entry.origin in (FLAG, KEYWORD):
                raise ConfigError(f"{entry} would have no effect, since it is swept. Give it in one place.")

    def _check_no_secret_is_swept(self) -> None:
        for secret in self.config.secrets.values():
            if len(secret) >= MIN_SECRET_LENGTH and secret in str(self.space.axes):
                raise ConfigError("A swept value has a secret in it, and a study stores the values that it sweeps.")


def _all_folds(swept: Sequence[GivenValue], shared: Sources) -> list[GivenValue]:
    """The entry that sweeps every fold, if there are `folds` and the user has chosen none of them."""
    total = shared.builtin("folds")
    is_chosen = shared.builtin("fold") is not None or any(entry.key.lower() == "fold" for entry in swept)
    if not total or is_chosen:
        return []
    return [GivenValue("fold", list(range(total)), SWEEP)]


def _read_sweep_section(schema: Schema, sources: Sources) -> list[GivenValue]:
    """The last entry for each key of [sweep], without the section's prefix."""
    if SWEEP in (*schema, *schema.open_sections, *schema.closed_sections):
        raise ConfigError("This app has a sweep of its own, so give the space in Python: dt.sweep(App, space).")
    last_entries = [entries[-1] for key, entries in sources.items() if key.startswith(SWEEP_PREFIX)]
    return [
        GivenValue(entry.key.removeprefix(SWEEP_PREFIX), sources.value(entry), entry.origin) for entry in last_entries
    ]


def format_settings(settings: Mapping[str, Any], separator: str = " ") -> str:
    """Format settings for a log line or a folder's name, as in `lr_initial=0.1 optim=SGD`."""
    return separator.join(f"{key}={display.setting(value)}" for key, value in settings.items())
