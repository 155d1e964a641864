"""Rewrites the command that started a run, to suggest one with other settings."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any


def as_keywords(settings: Mapping[str, Any]) -> str:
    """Format settings as keyword arguments, for a run that was started from Python."""
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def with_flags(argv: Sequence[str], settings: Mapping[str, Any], without: Collection[str] = ()) -> list[str]:
    """Append flags for the settings to a command line, and remove its flags for them and for the names in `without`."""
    dropped = {f"--{spelling}" for name in (*settings, *without) for spelling in (name, name.replace("_", "-"))}
    result = []
    for previous, word in pairwise(["", *argv]):
        if previous not in dropped and word.partition("=")[0] not in dropped:
            result.append(word)
    for name, value in settings.items():
        result += [f"--{name}", str(value)]
    return result
