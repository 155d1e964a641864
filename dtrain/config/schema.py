"""What a Settings class declares, as a flat table, and the checking of one value against it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, SecretStr, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from dtrain.config import values
from dtrain.config.paths import GIVE_A_LOCAL_PATH, url_scheme
from dtrain.config.settings import TOPICS, YIELDING, Settings
from dtrain.errors import ConfigError, nearest

# What other trainers call these settings.
_ALIASES = {
    **dict.fromkeys(("lr", "learning_rate"), "lr_initial"),
    **dict.fromkeys(("epochs", "max_epochs", "num_epochs"), "max_ep"),
    "seed": "random_seed",
    "optimizer": "optim",
}
APP_TOPIC = "The app's settings"
_RULES = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)


@dataclass(frozen=True)
class Declared:
    field: FieldInfo
    default: Any
    by_app: bool  # the app, not dtrain, gave the default

    @property
    def help(self) -> str:
        return self.field.description or ""

    @property
    def live(self) -> bool:
        return bool(self._extra.get("live"))

    @property
    def fixed(self) -> str:
        """Why a resumed run cannot change it, if it cannot."""
        return str(self._extra.get("fixed", ""))

    @property
    def _extra(self) -> Mapping[str, Any]:
        return self.field.json_schema_extra if isinstance(self.field.json_schema_extra, dict) else {}

    @cached_property
    def kinds(self) -> set[Any]:
        """The types that it may have, with a Literal's choices counted as their types."""
        return {type(kind) if chosen else kind for kind, chosen in _alternatives(self.field.annotation)}

    @cached_property
    def choices(self) -> list[Any]:
        return [kind for kind, chosen in _alternatives(self.field.annotation) if chosen]

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        annotated: Any = Annotated[self.field.annotation, self.field]
        return TypeAdapter(annotated, config=_RULES)

    def from_text(self, source: str) -> Any:
        """Text settings keep the text, so that `name = no` is a name."""
        if not self.kinds <= {str, Path, SecretStr, NoneType}:
            return values.parse(source)
        if NoneType in self.kinds and source.lower() in ("", "none", "null"):
            return None
        return values.text(source)

    def check(self, value: Any) -> Any:
        """The value in its declared type. Raises ValueError, saying what is allowed."""
        if isinstance(value, bool) and self.kinds & {int, float} and bool not in self.kinds:
            raise ValueError("it should be a number")
        if isinstance(value, str):
            value = next((c for c in self.choices if str(c).lower() == value.lower()), value)
        try:
            value = self._adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(reason(error)) from None
        if any(isinstance(leaf, PurePath) and url_scheme(leaf) for _, leaf in values.leaves(value)):
            is_dtrains = any(self.field is field for field in Settings.model_fields.values())
            fix = GIVE_A_LOCAL_PATH if is_dtrains else "If the app reads URLs, declare the setting as str, not as Path."
            raise ValueError(f"it is a URL, and only local paths work. {fix}")
        if isinstance(value, Path):
            if any(character < " " for character in str(value)):
                raise ValueError("a backslash in double quotes is an escape; drop the quotes or use single ones")
            return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        return value


def reason(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    return first["msg"].replace("Input should", "it should").split(", unable to")[0]


def _alternatives(annotation: Any) -> Iterator[tuple[Any, bool]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _alternatives(argument)
    elif origin is Literal:
        yield from ((choice, True) for choice in arguments)
    else:
        yield origin or annotation, False


def _is_only_a_default(own: Declared, base: FieldInfo) -> bool:
    """Whether an app's declaration is dtrain's own, at most with another default."""
    ours = Declared(base, base.default, False)
    try:
        ours.check(own.default)
    except ValueError:
        return False
    return own.help in ("", ours.help) and own.kinds <= ours.kinds


class Schema(dict[str, Declared]):
    """Declarations by name. Those of a nested model are named `section.key`."""

    def __init__(self, settings: type[Settings]) -> None:
        if not (isinstance(settings, type) and issubclass(settings, Settings)):
            raise ConfigError("An estimator's Settings must be a subclass: class Settings(dt.Settings).")
        self.settings = settings
        self.closed: set[str] = set()  # sections that take only their declared keys
        self.open: dict[str, Mapping[str, Any]] = {}  # declared sections that take any key, with their defaults
        self.taken: set[str] = set()  # dtrain's names that the app has for something else
        for name, field in settings.model_fields.items():
            default, kind = (
                field.get_default(call_default_factory=True),
                get_origin(field.annotation) or field.annotation,
            )
            base = Settings.model_fields.get(name)
            if name in YIELDING and base and not _is_only_a_default(Declared(field, default, True), base):
                self.taken.add(name)
                base = None
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                self.closed.add(name)
                for key, inner in kind.model_fields.items():
                    value = getattr(default, key, inner.get_default(call_default_factory=True))
                    self[f"{name}.{key}"] = Declared(inner, value, base is None)
            elif isinstance(kind, type) and issubclass(kind, Mapping):
                self.open[name] = default if isinstance(default, Mapping) else {}
            else:
                # An app that gives one of dtrain's settings another default keeps its type, range and help.
                by_app = base is None or field.json_schema_extra is None or default != base.default
                self[name] = Declared(base or field, default, by_app)

    def by_topic(self) -> dict[str, dict[str, Declared]]:
        """The declarations under their headings. Those that the app has made, or given a default, come first."""
        topics: dict[str, dict[str, Declared]] = {APP_TOPIC: {}}
        topic = APP_TOPIC
        for name, declared in self.items():
            topic = TOPICS.get(name, topic)
            topics.setdefault(APP_TOPIC if declared.by_app else topic, {})[name] = declared
        return {topic: members for topic, members in topics.items() if members}

    def meant(self, name: str, cutoff: float = 0.6) -> str | None:
        """The setting that an unknown name was probably meant for."""
        return _ALIASES.get(name) or nearest(name.lower(), self, cutoff)
