"""The declarations of a Settings class as a flat table, and the validation of one value against its declaration."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, SecretStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from dtrain.config import values
from dtrain.config.paths import GIVE_A_LOCAL_PATH, run_path, url_scheme
from dtrain.config.settings import FOLD_SETTINGS, SHADOWABLE_SETTINGS, TOPICS, Settings
from dtrain.errors import ConfigError, closest_match

# What other trainers call these settings.
_ALIASES = {
    **dict.fromkeys(("lr", "learning_rate"), "lr_initial"),
    **dict.fromkeys(("epochs", "max_epochs", "num_epochs"), "max_ep"),
    "seed": "random_seed",
    "optimizer": "optim",
}
# Arguments of Lightning's Trainer: the setting that takes the place of each, and how it differs.
_LIGHTNING_NAMES = {
    **dict.fromkeys(
        ("devices", "gpus", "num_devices", "num_gpus", "num_processes"),
        ("nproc", "It is the number of ranks to start on this host, or auto for one on each GPU."),
    ),
    "accelerator": ("device", "It is auto by default."),
    "accumulate_grad_batches": ("accumulate", "It divides batch_size, so multiply that too."),
    "gradient_clip_val": ("clip_norm", ""),
    "check_val_every_n_epoch": ("validate_ep", ""),
    "val_check_interval": ("validate_steps", ""),
    "limit_train_batches": ("limit_train", "It counts samples."),
    "limit_val_batches": ("limit_valid", "It counts samples."),
    "max_time": ("time_limit", ""),
    "default_root_dir": ("work_dir", ""),
    "ckpt_path": ("model_dir", "The run in it is resumed. To start from a checkpoint's weights, give init_from."),
    "logger": ("loggers", "It takes names, such as tensorboard."),
    "sync_batchnorm": ("sync_bn", ""),
    "strategy": ("nproc", "Several ranks train as with DDP, and with shard as with FSDP."),
}
# Those that no setting stands for.
_ADVICE = {
    "callbacks": (
        "dtrain runs no Lightning callback. It always saves checkpoints, patience stops early, and dt.Hook objects in"
        " hooks= run your own code."
    ),
    "num_nodes": "For several hosts, start the program with torchrun, srun or horovodrun.",
    "fast_dev_run": "For a dry run, use the command check.",
    "datamodule": "Give a LightningDataModule as the second argument.",
    "train_dataloaders": "Give the training loader as the second argument.",
    "val_dataloaders": "Give the validation loader as the third argument.",
}
APP_TOPIC = "The app's settings"
_TEXT_TYPES = {str, Path, SecretStr, NoneType}
_SETTINGS_THAT_TAKE_URLS = ("model_dir", "work_dir", "init_from", "fork_from", "replay")
_VALIDATION_RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Declaration:
    """One setting's type, limits, default and help."""

    field: FieldInfo
    default: Any
    by_app: bool  # the app, not dtrain, gave the default
    takes_urls: bool = False  # and holds the path of the URL's working copy

    @property
    def help(self) -> str:
        return self.field.description or ""

    @property
    def live(self) -> bool:
        """Whether the setting may change while the run goes on."""
        return bool(self._extra.get("live"))

    @property
    def fixed(self) -> str:
        """The reason that a resumed run cannot change the setting, or "" if it can."""
        return str(self._extra.get("fixed", ""))

    @property
    def _extra(self) -> Mapping[str, Any]:
        return self.field.json_schema_extra if isinstance(self.field.json_schema_extra, dict) else {}

    @cached_property
    def types(self) -> set[Any]:
        """The types that the setting may have, with a Literal's choices counted as their types."""
        return {type(item) if is_choice else item for item, is_choice in _alternatives(self.field.annotation)}

    @cached_property
    def choices(self) -> list[Any]:
        """The values that the setting's Literal allows, if it has one."""
        return [item for item, is_choice in _alternatives(self.field.annotation) if is_choice]

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        annotated: Any = Annotated[self.field.annotation, self.field]
        return TypeAdapter(annotated, config=_VALIDATION_RULES)

    def from_text(self, source: str) -> Any:
        """Parse a value as a user typed it. A text setting keeps the text, so that `name = no` is a name."""
        if not self.types <= _TEXT_TYPES:
            return values.parse(source)
        if NoneType in self.types and source.lower() in ("", "none", "null"):
            return None
        return values.unquote(source)

    def validate(self, value: Any) -> Any:
        """Validate a value and convert it to the declared type. Raises ValueError, saying what is allowed."""
        if isinstance(value, bool) and self.types & {int, float} and bool not in self.types:
            raise ValueError("it should be a number")
        if isinstance(value, str):  # a choice may be given in any letter case
            value = next((choice for choice in self.choices if str(choice).lower() == value.lower()), value)
        if isinstance(value, str | PurePath) and url_scheme(value) and self.takes_urls:
            return run_path(value)
        try:
            value = self._adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(validation_message(error)) from None
        self._refuse_urls(value)
        if isinstance(value, Path):
            if any(character < " " for character in str(value)):
                raise ValueError("a backslash in double quotes is an escape; drop the quotes or use single ones")
            return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        return value

    def _refuse_urls(self, value: Any) -> None:
        if any(isinstance(leaf, PurePath) and url_scheme(leaf) for _, leaf in values.leaves(value)):
            is_builtin = any(self.field is field for field in Settings.model_fields.values())
            fix = GIVE_A_LOCAL_PATH if is_builtin else "If the app reads URLs, declare the setting as str, not as Path."
            raise ValueError(f"it is a URL, and only local paths work. {fix}")


def validation_message(error: ValidationError) -> str:
    """Pydantic's first complaint, worded to follow a setting's name and value."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    return first["msg"].replace("Input should", "it should").split(", unable to")[0]


class _Alternative(NamedTuple):
    """One member of a union: a type, or one choice of a Literal."""

    item: Any
    is_choice: bool


def _alternatives(annotation: Any) -> Iterator[_Alternative]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        yield from _alternatives(arguments[0])
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from _alternatives(argument)
    elif origin is Literal:
        for choice in arguments:
            yield _Alternative(choice, is_choice=True)
    else:
        yield _Alternative(origin or annotation, is_choice=False)


def _only_changes_default(name: str, by_app: Declaration, builtin_field: FieldInfo) -> bool:
    """Whether an app's declaration is the same as dtrain's, at most with another default."""
    builtin = Declaration(builtin_field, builtin_field.default, by_app=False)
    if builtin.live or name in FOLD_SETTINGS:  # dtrain would steer, or divide the data again, by the app's values
        return by_app.help == builtin.help
    try:
        builtin.validate(by_app.default)
    except ValueError:
        return False
    return by_app.help in ("", builtin.help) and by_app.types <= builtin.types


class Schema(dict[str, Declaration]):
    """The declarations of a Settings class, by name. Those of a nested model are named `section.key`."""

    def __init__(self, settings: type[Settings]) -> None:
        if not (isinstance(settings, type) and issubclass(settings, Settings)):
            raise ConfigError("An estimator's Settings must be a subclass: class Settings(dt.Settings).")
        self.settings = settings
        self.closed_sections: set[str] = set()  # sections that take only their declared keys
        self.open_sections: dict[str, Mapping[str, Any]] = {}  # those that take any key, with their defaults
        self.shadowed: set[str] = set()  # dtrain's names that the app uses for something else
        for name, field in settings.model_fields.items():
            self._declare(name, field)

    def _declare(self, name: str, field: FieldInfo) -> None:
        """Add one field of the Settings class, as a section or as a single setting."""
        default = field.get_default(call_default_factory=True)
        field_type = get_origin(field.annotation) or field.annotation
        builtin = Settings.model_fields.get(name)
        may_be_shadowed = name in SHADOWABLE_SETTINGS
        if (
            may_be_shadowed
            and builtin
            and not _only_changes_default(name, Declaration(field, default, by_app=True), builtin)
        ):
            self.shadowed.add(name)
            builtin = None
        if isinstance(field_type, type) and issubclass(field_type, BaseModel):
            self.closed_sections.add(name)
            for key, inner in field_type.model_fields.items():
                inner_default = getattr(default, key, inner.get_default(call_default_factory=True))
                self[f"{name}.{key}"] = Declaration(inner, inner_default, by_app=builtin is None)
        elif isinstance(field_type, type) and issubclass(field_type, Mapping):
            self.open_sections[name] = default if isinstance(default, Mapping) else {}
        else:
            # An app that gives one of dtrain's settings another default keeps its type, range and help.
            by_app = builtin is None or field.json_schema_extra is None or default != builtin.default
            takes_urls = builtin is not None and name in _SETTINGS_THAT_TAKE_URLS
            self[name] = Declaration(builtin or field, default, by_app, takes_urls)

    def by_topic(self) -> dict[str, dict[str, Declaration]]:
        """The declarations under their headings. Those that the app has made, or given a default, come first."""
        topics: dict[str, dict[str, Declaration]] = {APP_TOPIC: {}}
        topic = APP_TOPIC
        for name, declared in self.items():
            topic = TOPICS.get(name, topic)
            topics.setdefault(APP_TOPIC if declared.by_app else topic, {})[name] = declared
        return {topic: members for topic, members in topics.items() if members}

    def suggest(self, name: str, cutoff: float = 0.6) -> str | None:
        """The setting that an unknown name was probably meant for."""
        return _ALIASES.get(name) or closest_match(name.lower(), self, cutoff)

    def hint(self, name: str, prefix: str = "") -> str:
        """What to tell someone who gave an unknown name, or "". `prefix` goes before a setting's name, as "--" does."""
        if name in _ADVICE:
            return _ADVICE[name]
        meant, difference = _LIGHTNING_NAMES.get(name) or (self.suggest(name), "")
        return f"Did you mean {prefix}{meant}? {difference}".rstrip() if meant else ""
