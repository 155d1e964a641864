"""The curve language: a rate or a momentum as a pure function of the step. See docs/curves.md."""

import bisect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from dtrain.errors import ConfigError, did_you_mean

MAX_SEGMENTS = 1000
_SLACK = 1e-9  # lets 3 * 0.1 epochs of 10 steps end at step 3

# The value after n periods, from value v with operand x.
_STAIRS: dict[str, Callable[[float, float, int], float]] = {
    "*": lambda v, x, n: v * x**n,
    "/": lambda v, x, n: v * (1 / x) ** n,
    "+": lambda v, x, n: v + x * n,
    "-": lambda v, x, n: v - x * n,
    "=": lambda v, x, n: x if n else v,
}
# The value at fraction f of the way from a to b.
_RAMPS: dict[str, Callable[[float, float, float, float], float]] = {
    "linear": lambda a, b, f, _: a + (b - a) * f,
    "cos": lambda a, b, f, _: a + (b - a) * (1 - math.cos(math.pi * f)) / 2,
    "exp": lambda a, b, f, _: max(a, 0) ** (1 - f) * b**f,
    "poly": lambda a, b, f, power: b + (a - b) * (1 - f) ** power,
}
_FORMS = {
    **dict.fromkeys(_STAIRS, "operand, length, count"),
    **dict.fromkeys(_RAMPS, "target, length"),
    "poly": "target, length, power",
    "warmup": "length",
    "hold": "length",
}


@dataclass(frozen=True)
class Length:
    """A stretch of training: epochs, steps, a percentage of the run, or the rest of it."""

    amount: float
    unit: str

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From `2` (epochs), "500 steps", "15%" or "rest". Raises ValueError."""
        match = re.fullmatch(r"(.*?)(step|epoch|%|)s?", str(value)[:100].strip().lower())
        if match and match[1] == "rest":
            return cls(1, "rest")
        with suppress(ValueError):
            if match and 0 <= (amount := float(match[1])) < 1e15 and (match[2] or not match[0].endswith("s")):
                return cls(amount, match[2] or "epoch")
        raise ValueError(f'{value!r} is not a length; give epochs, "500 steps", "15%" or "rest"')


@dataclass(frozen=True)
class Extent:
    """The steps in an epoch and in the run. With a stream of unknown length, either may be None.

    A fork may change the steps in an epoch. `rebatched` then has, for each such change, its step, the epochs done, and
    the steps in an epoch before it. Curves go on counting in steps of the first size, so they follow the data.
    """

    per_epoch: int | None
    total: int | None
    rebatched: Sequence[tuple[int, float, int]] = ()

    def steps(self, length: Length, setting: str) -> float:
        """A length in the curves' steps."""
        per_epoch = self.rebatched[0][2] if self.rebatched else self.per_epoch
        unit = {"epoch": per_epoch, "step": 1}.get(length.unit, self.total and self.on_curve(self.total))
        if unit is None:
            raise ConfigError(
                f'{setting}: the data has no known length, so give max_steps and lengths like "500 steps".'
            )
        return length.amount * unit / (100 if length.unit == "%" else 1)

    def step_at(self, length: Length, setting: str) -> int:
        """The first whole step at or after so much training."""
        step = place = self.steps(length, setting)
        for first, start, ratio in self._stretches() if length.unit != "step" else ():
            step = first + (place - start) / ratio if place >= start else step
        return math.ceil(step - _SLACK)

    def on_curve(self, step: int) -> float:
        """A step of the run in the curves' steps."""
        place: float = step
        for first, start, ratio in self._stretches():
            place = start + (step - first) * ratio if step >= first else place
        return place

    def _stretches(self) -> Iterator[tuple[int, float, float]]:
        """From each change on: its step, where that is on the curves, and how far a step moves along them."""
        for number, (step, epochs, _) in enumerate(self.rebatched, 1):
            after = self.rebatched[number][2] if number < len(self.rebatched) else self.per_epoch
            yield step, epochs * self.rebatched[0][2], self.rebatched[0][2] / (after or self.rebatched[0][2])


@dataclass(frozen=True)
class Segment:
    """One entry of a curve, such as ["cos", 0, "rest"], once it has been checked."""

    op: str
    length: Length
    operand: float = 0.0
    relative: bool = False  # the operand is a multiple of the value at the segment's start
    count: float = 1
    power: float = 1.0


def parse(curve: Any) -> list[Segment]:
    """Check a curve such as [["warmup", 1], ["cos", 0, "rest"]]. Raises ValueError, naming the segment at fault."""
    if not isinstance(curve, list | tuple) or not all(isinstance(item, list | tuple) and item for item in curve):
        raise ValueError('a curve is a list of segments, such as [["warmup", 1], ["cos", 0, "rest"]]')
    if len(curve) > MAX_SEGMENTS:
        raise ValueError(f"a curve has at most {MAX_SEGMENTS} segments")
    segments = []
    for number, item in enumerate(curve, 1):
        try:
            segments.append(_segment(str(item[0]).lower(), item[1:]))
        except ValueError as error:
            raise ValueError(f"in segment {number}, {error}") from None
    open_ended = [s for s in segments if s.length.unit == "rest" or s.count == math.inf]
    if len(open_ended) > 1 or any(s.count == math.inf for s in segments[:-1]):
        raise ValueError('only one segment may last for the "rest" or for ever, and a count of -1 must come last')
    return segments


def _segment(op: str, args: Sequence[Any]) -> Segment:
    if op not in _FORMS:
        raise ValueError(f"{op!r} is not one of {' '.join(_FORMS)}.{did_you_mean(op, _FORMS)}".rstrip("."))
    if len(args) != len(_FORMS[op].split()):
        raise ValueError(f'the form is ["{op}", {_FORMS[op]}]')
    length = Length.parse(args[min(1, len(args) - 1)])
    if not length.amount:
        raise ValueError("the length must be above 0")
    if len(args) == 1:
        return Segment(op, length)
    relative = op not in ("*", "/") and str(args[0]).lower().endswith("x")
    operand = _number(args[0][:-1] if relative else args[0], positive=op in ("/", "exp"))
    if op in _RAMPS:
        return Segment(op, length, operand, relative, power=_number(args[2], positive=True) if op == "poly" else 1)
    count = args[2]
    if type(count) is not int or not (0 < count < 1e15 or (count == -1 and length.unit != "rest")):
        raise ValueError(f"the count is a whole number above 0, or -1 for no end, not {count!r}")
    return Segment(op, length, operand, relative, math.inf if count == -1 else count)


def _number(value: Any, positive: bool) -> float:
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < math.inf and (number or not positive):
            return number
    raise ValueError(f"{value!r} is not a finite number {'above 0' if positive else 'of 0 or more'}")


class Curve(Protocol):
    """A value for each step, which a command can move."""

    def __call__(self, step: int) -> float:
        """The value for the step that follows `step` finished ones."""

    def through(self, step: int, value: float) -> "Curve":
        """The curve that has `value` at `step` and carries on from there."""


@dataclass(frozen=True)
class _Piece:
    """A segment laid out in steps. It has `value` at step `origin`, which is its start unless it was steered."""

    segment: Segment
    start: float
    period: float
    operand: float
    origin: float
    value: float

    @property
    def end(self) -> float:
        return self.start + self.period * self.segment.count

    def at(self, step: float) -> float:
        op = self.segment.op
        if op == "hold":
            return self.value
        if op in _STAIRS:
            try:
                return _STAIRS[op](self.value, self.operand, self._periods(step) - self._periods(self.origin))
            except OverflowError:
                return math.inf
        if step >= self.end - _SLACK:
            return self.operand
        done = max(0.0, (step - self.origin) / (self.end - self.origin))
        return _RAMPS.get(op, _RAMPS["linear"])(self.value, self.operand, done, self.segment.power)

    def _periods(self, step: float) -> int:
        return int(min(self.segment.count, (step - self.start + _SLACK) / self.period))


class Segments:
    """The Curve of some segments, starting from `initial`. `setting` names it in errors."""

    def __init__(self, segments: Sequence[Segment], initial: float, extent: Extent, setting: str = "lr_curve") -> None:
        self._arguments = (segments, initial, extent)
        self._place = extent.on_curve if extent.rebatched else int
        fixed = sum(extent.steps(s.length, setting) * s.count for s in segments if s.length.unit != "rest")
        self._pieces: list[_Piece] = []
        start = 0.0
        for segment in (*segments, Segment("hold", Length(math.inf, "step"))):
            period = extent.steps(segment.length, setting)
            if segment.length.unit == "rest":
                period = max(period - fixed, _SLACK) / segment.count
            self._pieces.append(_Piece(segment, start, period, initial, start, initial))
            if (start := self._pieces[-1].end) == math.inf:
                break
        self._starts = [piece.start - _SLACK for piece in self._pieces]
        self._chain(0, initial)

    def _chain(self, index: int, value: float) -> None:
        """Start each piece from `index` on where the one before it ends."""
        for i, piece in enumerate(self._pieces[index:], index):
            segment = piece.segment
            if segment.op == "warmup":
                piece = replace(piece, value=0.0)
            else:
                piece = replace(piece, value=value, operand=segment.operand * (value if segment.relative else 1))
            self._pieces[i] = piece
            if piece.end < math.inf:
                value = piece.at(piece.end)

    def __call__(self, step: int) -> float:
        place = self._place(step)
        return self._pieces[bisect.bisect_right(self._starts, place) - 1].at(place)

    def through(self, step: int, value: float) -> "Segments":
        index = bisect.bisect_right(self._starts, self._place(step)) - 1
        piece = replace(self._pieces[index], origin=self._place(step), value=value)
        if piece.segment.op == "warmup":
            piece = replace(piece, operand=value)
        curve = Segments(*self._arguments)
        curve._pieces[index] = piece
        if piece.end < math.inf:
            curve._chain(index + 1, piece.at(piece.end))
        return curve


@dataclass(frozen=True)
class Function:
    """The Curve of a user's function of the step. Steering multiplies it."""

    function: Callable[[int], float]
    factor: float = 1.0

    def __call__(self, step: int) -> float:
        value = float(self.function(step))
        if not 0 <= value < math.inf:
            raise ConfigError(f"The function from build_curve gave {value} at step {step}; a rate is 0 or more.")
        return value * self.factor

    def through(self, step: int, value: float) -> "Function":
        if not (here := float(self.function(step))):
            raise ConfigError(f"the function from build_curve is 0 at step {step}, so no multiple of it is {value}")
        return Function(self.function, value / here)
