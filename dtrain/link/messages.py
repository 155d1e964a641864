"""What travels over the datalink: one JSON object a line. docs/datalink.md lists the messages.

The keys are short: "t" is a message's kind, "v" the format, "ts" the time, "s" the step and "a" a command's action.
The kind `tb` reports training steps, `tm` a validation, and `ack` the result of a command.
"""

import math
import re
import time
from collections.abc import Collection, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json, to_json

from dtrain.errors import ConfigError
from dtrain.link import display

FORMAT = 1
Message = dict[str, Any]

# The fields of `tb` and `tm` messages that are not metrics.
RESERVED = frozenset({"t", "v", "ts", "ep", "s", "lr", "losses", "by_hand", "best"})
MAX_TEXT = 100_000  # characters in a `text` message
MAX_ROWS = 200  # in a `table` message
MAX_CLASSES = 20  # in a `confusion` message
MAX_FORKS = 3  # that commands have started from one run and its forks, and that train at a time

# What a steering command can ask for. `Command` says how to add one.
Action = Literal[
    "set", "scale", "reset", "pause", "resume", "save", "validate", "stop", "status", "rollback", "profile", "skip",
    "divide", "divide_valid", "fork",
]  # fmt: skip
# The actions by which a run records the passes that it needed once memory ran out, with the phase of each.
DIVIDING_ACTIONS = {"divide": "train", "divide_valid": "valid"}
# The actions that affect the weights that the run ends with.
CHANGING_ACTIONS = ("set", "scale", "reset", "skip", *DIVIDING_ACTIONS)
_MAX_RATE_OR_FACTOR = 1e30


def encode(kind: str, /, **fields: Any) -> bytes:
    """Encode a message as one line of strict JSON.

    Non-finite numbers become "NaN", "Infinity" and "-Infinity", which `float` reads.
    """
    message = {"t": kind, "v": FORMAT, "ts": round(time.time(), 3), **fields}
    return to_json(message, inf_nan_mode="strings") + b"\n"


def decode(line: bytes) -> Message:
    """Decode one line. Raises ValueError unless it is a JSON object."""
    message = from_json(line)
    if not isinstance(message, dict):
        raise ValueError("a message is a JSON object")
    return message


def decode_all(lines: Sequence[bytes]) -> list[Message]:
    """Decode many lines, skipping those that are no message, such as one that a killed trainer has torn."""
    try:
        values = from_json(b"[%b]" % b",".join(lines), cache_strings="keys")  # faster than one by one
    except ValueError:
        half = len(lines) // 2  # bisect down to the bad lines
        return decode_all(lines[:half]) + decode_all(lines[half:]) if half else []
    return [value for value in values if type(value) is dict]


def prefixes(*kinds: str) -> tuple[bytes, ...]:
    """How the lines of these kinds begin, so that a reader need not decode the others."""
    return tuple(f'{{"t":"{kind}"'.encode() for kind in kinds)


class ForkOrder(BaseModel):
    """The value of a `fork` command: where the fork begins, and the settings that it changes, as text."""

    model_config = ConfigDict(extra="forbid")

    at: str = "now"
    settings: dict[str, str] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"now|best|[0-9]{1,15}([a-z]|@[0-9]{1,9})?", self.at):
            raise ValueError(
                f"fork takes now, best or the step of a checkpoint, and then KEY=VALUE, not {self.at!r:.50}"
            )
        for key, text in self.settings.items():
            if not (re.fullmatch(r"\w[\w.]*", key) and text.isprintable()):
                raise ValueError(f"{f'{key}={text}'!r:.50} is not a setting and its value")
        return self

    def expand_lr(self, known: Collection[str]) -> None:
        """Take `lr` as short for fork_lr, unless it is among the `known` settings of the app."""
        if "lr" not in known:
            self.settings = {"fork_lr" if key == "lr" else key: text for key, text in self.settings.items()}

    @staticmethod
    def fields_in(words: Sequence[Any]) -> dict[str, Any]:
        """The fields, still unchecked, that words such as ("1200", "lr=0.01") give."""
        texts = [str(word) for word in words]
        at = texts.pop(0).replace(",", "") if texts and "=" not in texts[0] else "now"
        settings = {}
        for text in texts:
            key, equals, value = text.partition("=")
            if not equals:
                raise ConfigError(f"fork takes each setting as KEY=VALUE, not {text!r:.50}")
            settings[key] = value.strip()
        return {"at": at, "settings": settings}


class Command(BaseModel):
    """A well-formed steering command, which the trainer may still refuse.

    To add one:
    1. Name it in `Action`, and in `CHANGING_ACTIONS` if it affects the weights.
    2. If it takes a value, allow that in `_check_operands`.
    3. Carry it out in dtrain/run/commands.py, or if it affects the weights, in `Steering._apply` or `Rates`.
    4. Give it a line in `USAGE` of dtrain/cli/ctl.py.
    """

    model_config = ConfigDict(frozen=True)

    a: Action
    key: str | None = Field(default=None, max_length=100)  # the setting, for "set"
    val: JsonValue = None
    id: str | None = Field(default=None, max_length=64)  # the sender's label, repeated in the ack

    @model_validator(mode="after")
    def _check_operands(self) -> Self:
        if self.a == "set" and not self.key:
            raise ValueError("set needs a key and a value, as in: set momentum 0.8")
        if self.a != "set" and self.key is not None:
            raise ValueError(f"{self.a} takes no key")
        if self.a == "scale" or self.key == "lr":
            self._check_rate_or_factor()
        elif self.a == "rollback":
            if self.val is not None and not re.fullmatch(r"best|\d{1,15}[a-z]?", str(self.val)):
                raise ValueError(f"rollback takes the step of a checkpoint, not {self.val!r:.50}")
        elif self.a == "fork":
            if not isinstance(self.val, dict):
                raise ValueError(f"fork takes a mapping with at and settings, not {self.val!r:.50}")
            ForkOrder.model_validate(self.val)
        elif self.a in DIVIDING_ACTIONS:
            if type(self.val) is not int or self.val < 1:
                raise ValueError(f"{self.a} takes a number of passes, not {self.val!r:.50}")
        elif self.a != "set" and self.val is not None:
            raise ValueError(f"{self.a} takes no value")
        return self

    def _check_rate_or_factor(self) -> None:
        number = self.val if isinstance(self.val, int | float) and not isinstance(self.val, bool) else math.nan
        if not (0 <= number < _MAX_RATE_OR_FACTOR) or (self.a == "scale" and number == 0):
            bound = "above 0" if self.a == "scale" else "of 0 or more"
            raise ValueError(f"{self.key or self.a} needs a finite number {bound}, not {self.val!r:.50}")

    @classmethod
    def read(cls, message: Message) -> Self:
        """The command in a `cmd` or `ack` message. Raises ConfigError with the reason."""
        try:
            return cls.model_validate(message)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "value_error":
                raise ConfigError(str(first["ctx"]["error"])) from None
            field = first["loc"][0]
            raise ConfigError(f"{field} = {message.get(str(field))!r:.50}: {first['msg']}") from None

    @classmethod
    def from_words(cls, words: Sequence[Any]) -> Self:
        """Parse a command as `dtrain ctl` takes it: ("lr", 0.01), ("set", "momentum", "0.8"), ("pause",)."""
        action, *rest = ["set", *words] if words[0] == "lr" else words
        if action == "fork":
            return cls.read({"a": action, "val": ForkOrder.fields_in(rest)})
        key = rest.pop(0) if action == "set" and rest else None
        if len(rest) > 1 or (key is not None and not rest):
            raise ConfigError(f"{key or action} takes one value, not {len(rest)}")
        value = _as_json(rest[0]) if rest else None
        if isinstance(value, str) and (action != "set" or key == "lr"):
            value = _parse_number(value.replace(",", "") if action == "rollback" else value)
        return cls.read({"a": action, "key": key, "val": value})

    @property
    def is_change(self) -> bool:
        """Whether the command changes the rate, a setting or the batches, and so the final weights."""
        return self.a in CHANGING_ACTIONS

    def __str__(self) -> str:
        return display.command(vars(self))


def _as_json(value: Any) -> Any:
    """The value with Python's numbers and lists in place of tensors and arrays, as a hook may give them."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_json, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_number(text: str) -> int | float | str:
    """The number that the text spells, or else the text, for validation to refuse."""
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def is_change(ack: Message) -> bool:
    """Whether the command that an ack answers is a change."""
    return ack["a"] in CHANGING_ACTIONS


def step_losses(tb: Message) -> dict[int, float]:
    """The loss of each step that a `tb` message covers, less the steps that had none."""
    losses = tb.get("losses") or [tb.get("loss")]
    first_step = tb["s"] - len(losses) + 1
    return {step: float(loss) for step, loss in enumerate(losses, first_step) if loss is not None}
