"""Opt: a nested mapping with attribute access."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from dtrain.errors import ConfigError, did_you_mean


class Opt(dict[str, Any]):
    """A dict whose keys are also attributes: `Opt(lr=0.1, model={"depth": 18}).model.depth`.

    Nested mappings become Opts. `a + b` fills a's gaps from b, and `a * b` lets b override, both at every depth.
    A missing attribute reads as None. A key that is also a method's name, such as "items", is read by subscript.
    """

    def __init__(self, values: Any = (), /, **more: Any) -> None:
        super().__init__({key: self._nested(value) for key, value in dict(values, **more).items()})

    @classmethod
    def _nested(cls, value: Any) -> Any:
        """Convert a mapping to this class on its way in. Any other value is stored as it is."""
        return cls(value) if isinstance(value, Mapping) else value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in self:  # copy, pickle and notebooks probe for such names
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, self._nested(value))

    def update(self, values: Any = (), /, **more: Any) -> None:
        """Update as `dict.update` does: a nested mapping is replaced, where `*` would merge it."""
        super().update(Opt(values, **more))

    def __mul__(self, other: Mapping[str, Any]) -> "Opt":
        if not isinstance(other, Mapping):
            return NotImplemented
        merged = Opt(self)
        for key, value in other.items():
            both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Opt)
            merged[key] = merged[key] * value if both_nested else value
        return merged

    def __add__(self, other: Mapping[str, Any]) -> "Opt":
        return Opt(other) * self if isinstance(other, Mapping) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *map(str, self)]

    def __repr__(self) -> str:
        return f"Opt({super().__repr__()})"

    def copy(self) -> "Opt":
        """A copy that can be changed at any depth of Opts. Other values, such as lists, are shared."""
        return Opt(self)

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain dicts, at every depth."""
        return {key: value.to_dict() if isinstance(value, Opt) else value for key, value in self.items()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Make an Opt of a mapping, as `Opt(values)` does."""
        return cls(values)

    def dumps(self) -> str:
        """Convert to JSON text. Paths become strings."""
        from pydantic_core import to_jsonable_python

        return json.dumps(self, default=to_jsonable_python)

    @classmethod
    def loads(cls, text: str) -> Self:
        """Parse the JSON text of an object, such as `dumps` gives."""
        return cls(json.loads(text))


class UnknownSetting(ConfigError, AttributeError, KeyError):
    """A read of a setting that does not exist. `hasattr` and `getattr` with a default still work."""

    __str__ = ConfigError.__str__


class Frozen(Opt):
    """Resolved settings. They cannot be written, and an unknown name raises."""

    def __missing__(self, name: str) -> NoReturn:
        raise UnknownSetting(f"{name} is not a setting.{did_you_mean(str(name), map(str, self))}")

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def _refuse_write(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError('Settings are frozen once resolved. Change a live one with trainer.command("set", ...).')

    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = popitem = clear = _refuse_write
