"""What travels over the datalink: one JSON object a line. docs/datalink.md lists the messages."""

import math
import re
import time
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator
from pydantic_core import from_json, to_json

from dtrain.errors import ConfigError
from dtrain.link import display

FORMAT = 1
Message = dict[str, Any]

# The fields of `tb` and `tm` messages that are not metrics.
RESERVED = frozenset({"t", "v", "ts", "ep", "s", "lr", "losses", "by_hand", "best"})
MAX_TEXT, MAX_ROWS, MAX_CLASSES = 100_000, 200, 20  # in a `text`, a `table` and a `confusion` message


def encode(kind: str, /, **fields: Any) -> bytes:
    """One line of strict JSON. Non-finite numbers become "NaN", "Infinity" and "-Infinity", which `float` reads."""
    message = {"t": kind, "v": FORMAT, "ts": round(time.time(), 3), **fields}
    return to_json(message, inf_nan_mode="strings") + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError unless the line is a JSON object."""
    message = from_json(line)
    if not isinstance(message, dict):
        raise ValueError("a message is a JSON object")
    return message


def decode_all(lines: Sequence[bytes]) -> list[Message]:
    """Passes over lines that are no message, such as one that a killed trainer has torn."""
    try:
        values = from_json(b"[%b]" % b",".join(lines), cache_strings="keys")  # faster than one by one
    except ValueError:
        half = len(lines) // 2
        return decode_all(lines[:half]) + decode_all(lines[half:]) if half else []
    return [value for value in values if type(value) is dict]


def prefixes(*kinds: str) -> tuple[bytes, ...]:
    """How the lines of these kinds begin, so that a reader need not decode the others."""
    return tuple(f'{{"t":"{kind}"'.encode() for kind in kinds)


class Command(BaseModel):
    """A well-formed request to the trainer, which may still refuse it."""

    model_config = ConfigDict(frozen=True)

    a: Literal[
        "set", "scale", "reset", "pause", "resume", "save", "validate", "stop", "status", "rollback", "profile", "skip"
    ]
    key: str | None = Field(default=None, max_length=100)
    val: JsonValue = None
    id: str | None = Field(default=None, max_length=64)  # the sender's label, repeated in the ack

    @model_validator(mode="after")
    def _check_operands(self) -> Self:
        if self.a == "set" and not self.key:
            raise ValueError("set needs a key and a value, as in: set momentum 0.8")
        if self.a != "set" and self.key is not None:
            raise ValueError(f"{self.a} takes no key")
        if self.a == "scale" or self.key == "lr":
            number = self.val if isinstance(self.val, int | float) and not isinstance(self.val, bool) else math.nan
            if not (0 <= number < 1e30) or (self.a == "scale" and number == 0):
                least = "above 0" if self.a == "scale" else "of 0 or more"
                raise ValueError(f"{self.key or self.a} needs a finite number {least}, not {self.val!r:.50}")
        elif self.a == "rollback":
            if self.val is not None and not re.fullmatch(r"best|\d{1,15}[a-z]?", str(self.val)):
                raise ValueError(f"rollback takes the step of a checkpoint, not {self.val!r:.50}")
        elif self.a != "set" and self.val is not None:
            raise ValueError(f"{self.a} takes no value")
        return self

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
        """A command as `dtrain ctl` spells it: ("lr", 0.01), ("set", "momentum", "0.8"), ("pause",)."""
        action, *rest = ["set", *words] if words[0] == "lr" else words
        key = rest.pop(0) if action == "set" and rest else None
        if len(rest) > 1 or (key is not None and not rest):
            raise ConfigError(f"{key or action} takes one value, not {len(rest)}")
        value = rest[0] if rest else None
        if isinstance(value, str) and (action != "set" or key == "lr"):
            value = _number(value.replace(",", "") if action == "rollback" else value)
        return cls.read({"a": action, "key": key, "val": value})

    @property
    def is_change(self) -> bool:
        """Whether it changes the rate, a setting or the batches, and so the weights that the run ends with."""
        return self.a in ("set", "scale", "reset", "skip")

    def __str__(self) -> str:
        return display.command(vars(self))


def _number(text: str) -> int | float | str:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return text


def is_change(ack: Message) -> bool:
    """Whether the command that an ack answers is a change."""
    return Command.model_construct(a=ack["a"]).is_change


def step_losses(tb: Message) -> dict[int, float]:
    """The loss of each step that a `tb` message covers, less the steps that had none."""
    losses = tb.get("losses") or [tb.get("loss")]
    return {step: float(loss) for step, loss in enumerate(losses, tb["s"] - len(losses) + 1) if loss is not None}
