"""Formats a run's figures and answers, the same in the terminal and on the page."""

import json
import math
from typing import Any

MISSING = "-"

# The words after a run's state, by the reason in its status.
_ENDINGS = {
    "max_ep": "on reaching `max_ep`",
    "max_steps": "on reaching `max_steps`",
    "time_limit": "on reaching `time_limit`",
    "patience": "as its `patience` ran out",
    "command": "by the command `stop`",
    "rollback": "at the checkpoint that it was rolled back to",
    "early stopping": "by its own `stop`",
    "hosts changed": "as its hosts changed",
}


def number(value: Any) -> str:
    """Format a number to four significant digits, or a large one in full. Takes "NaN" and "Infinity" too."""
    try:
        value = float(value)
    except (TypeError, ValueError):
        return MISSING
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def setting_in_full(value: Any) -> str:
    """Format a setting's value in full, as one would write it in a config."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def setting(value: Any) -> str:
    """Format a setting's value for a table: floats are rounded, and control characters escaped."""
    return f"{value:.6g}" if isinstance(value, float) else printable(setting_in_full(value))


def duration(seconds: Any) -> str:
    """Format seconds in their two largest units, as in 1h 05m."""
    if not isinstance(seconds, int | float) or not math.isfinite(seconds):
        return MISSING
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def command(ack: dict[str, Any]) -> str:
    """Format the command in an ack as `dtrain ctl` takes it."""
    words = [ack.get("a"), ack.get("key"), ack.get("val")]
    if ack.get("key") == "lr":  # "lr 0.1" is short for "set lr 0.1"
        words = words[1:]
    if ack.get("a") == "fork" and isinstance(order := ack.get("val"), dict):
        settings = order.get("settings", {}).items()
        words = ["fork", order.get("at"), *(f"{'lr' if key == 'fork_lr' else key}={text}" for key, text in settings)]
    return " ".join(f"{word:.6g}" if isinstance(word, float) else str(word) for word in words if word is not None)


def ending(state: str, reason: Any) -> str:
    """Say why a run is in a state, in words that can follow the state's name."""
    text = str(reason)
    if text in _ENDINGS:
        return _ENDINGS[text]
    if state == "pruned" and text.startswith("in "):
        return f"as it was {text}"
    return f"by {text}" if text.startswith(("SIG", "KeyboardInterrupt", "TrialPruned")) else text


def outcome(ack: dict[str, Any]) -> str:
    """Describe the result of a command, from its ack."""
    if ack.get("fork"):
        verb = "is still starting" if ack.get("starting") else "trains"
        return f"{ack['fork']} {verb} from step {number(ack.get('s'))}" if ack.get("ok") else str(ack.get("why"))
    if not ack.get("ok"):
        return f"refused: {ack.get('why')}"
    if ack.get("a") == "rollback":
        undo = f"; `rollback {ack['undo']}` undoes that" if ack.get("undo") else ""
        direction = "on" if (ack.get("s") or 0) > (ack.get("left") or 0) else "back"
        return f"went {direction} from step {number(ack.get('left'))} to {number(ack.get('s'))}{undo}"
    verb = "holds from" if ack.get("a") in ("set", "scale", "reset", "divide", "divide_valid") else "accepted at"
    return f"{verb} step {number(ack.get('s'))}"
