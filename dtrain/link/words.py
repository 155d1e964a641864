"""The command that started a run, with other settings."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any


def as_keywords(settings: Mapping[str, Any]) -> str:
    """For a run that was started from Python."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def with_flags(words: Sequence[str], settings: Mapping[str, Any], without: Collection[str] = ()) -> list[str]:
    """The settings go last, in place of any flags for them or for the names in `without`."""
    dropped = {f"--{spelling}" for name in (*settings, *without) for spelling in (name, name.replace("_", "-"))}
    pairs = zip(["", *words], words, strict=False)
    kept = [word for before, word in pairs if before not in dropped and word.partition("=")[0] not in dropped]
    return [*kept, *(word for name, value in settings.items() for word in (f"--{name}", str(value)))]
