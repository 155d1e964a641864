"""The errors that dtrain raises on purpose. Each message is complete without a traceback."""

import difflib
import signal
from collections.abc import Collection, Iterable


class Error(Exception):
    """The base of every error that dtrain raises on purpose, such as for a full disk. The message names the cause."""


class ConfigError(Error, ValueError):
    """A mistake in the settings, the estimator or the input. The message gives the place, the value and the fix."""


class WriteError(Error):
    """A folder cannot be written to."""


class LostContact(Error):
    """Another rank has ended, or does not answer."""


class PeerFailed(Error):
    """Another rank has raised an exception, and said so."""


class Diverged(Error):
    """The loss or the weights stopped being finite at `step`."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


def describe_error(error: BaseException) -> str:
    """An exception in one line, as a run's status gives it. Only those that are not dtrain's name their type."""
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def describe_exit(status: int) -> str:
    """How a process has ended, as the end of a sentence about it. A negative status is that of a signal."""
    if status >= 0:
        return f"has exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}  # most real-time signals have none
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def closest_match(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` most resembles, if any does."""
    matches = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    match = closest_match(name, known)
    return f" Did you mean {match}?" if match else ""


def join_names(names: Collection[str], most: int = 8) -> str:
    """Join names for a message, as in "a, b and 3 more" where there are more than `most`."""
    text = ", ".join(list(names)[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text
