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
_TOLERANCE = 1e-9  # lets 3 * 0.1 epochs of 10 steps end at step 3

_MAX_AMOUNT = 1e15  # lengths and counts stay below it

# Operations that change the value once a period. Each gives the value after so many periods.
_STAIRS: dict[str, Callable[[float, float, int], float]] = {
    "*": lambda value, operand, periods: value * operand**periods,
    "/": lambda value, operand, periods: value * (1 / operand) ** periods,
    "+": lambda value, operand, periods: value + operand * periods,
    "-": lambda value, operand, periods: value - operand * periods,
    "=": lambda value, operand, periods: operand if periods else value,
}
# Operations that move the value smoothly. Each gives the value at a fraction of the way from start to target.
_RAMPS: dict[str, Callable[[float, float, float, float], float]] = {
    "linear": lambda start, target, fraction, _: start + (target - start) * fraction,
    "cos": lambda start, target, fraction, _: start + (target - start) * (1 - math.cos(math.pi * fraction)) / 2,
    "exp": lambda start, target, fraction, _: max(start, 0) ** (1 - fraction) * target**fraction,
    "poly": lambda start, target, fraction, power: target + (start - target) * (1 - fraction) ** power,
}
# Every operation, with what follows its name in a segment.
_ARGUMENT_NAMES = {
    **dict.fromkeys(_STAIRS, "operand, length, count"),
    **dict.fromkeys(_RAMPS, "target, length"),
    "poly": "target, length, power",
    "warmup": "length",
    "hold": "length",
}


@dataclass(frozen=True)
class Length:
    """An amount of training: epochs, steps, a percentage of the run, or the rest of it."""

    amount: float
    unit: str

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Parse `2` (epochs), "500 steps", "15%" or "rest". Raises ValueError."""
        if match := re.fullmatch(r"(.*?)(step|epoch|%|)s?", str(value)[:100].strip().lower()):
            number, unit = match.groups()
            if number == "rest":
                return cls(1, "rest")
            looks_like_seconds = not unit and match[0].endswith("s")
            with suppress(ValueError):
                amount = float(number)
                if 0 <= amount < _MAX_AMOUNT and not looks_like_seconds:
                    return cls(amount, unit or "epoch")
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
        """Convert a length to the curves' steps. `setting` names it in errors."""
        steps_per_unit: float | None
        if length.unit == "epoch":
            steps_per_unit = self.rebatched[0][2] if self.rebatched else self.per_epoch
        elif length.unit == "step":
            steps_per_unit = 1
        else:
            steps_per_unit = self.on_curve(self.total) if self.total else self.total
        if steps_per_unit is None:
            raise ConfigError(
                f'{setting}: the data has no known length, so give max_steps and lengths like "500 steps".'
            )
        return length.amount * steps_per_unit / (100 if length.unit == "%" else 1)

    def step_at(self, length: Length, setting: str) -> int:
        """The run's first whole step at or after so much training."""
        curve_step = self.steps(length, setting)
        step = curve_step
        if length.unit != "step":
            for run_start, curve_start, ratio in self._rescalings():
                if curve_step >= curve_start:
                    step = run_start + (curve_step - curve_start) / ratio
        return math.ceil(step - _TOLERANCE)

    def on_curve(self, step: int) -> float:
        """Convert a step of the run to the curves' steps."""
        curve_step: float = step
        for run_start, curve_start, ratio in self._rescalings():
            if step >= run_start:
                curve_step = curve_start + (step - run_start) * ratio
        return curve_step

    def _rescalings(self) -> Iterator[tuple[int, float, float]]:
        """For each change of the epoch's size: its step, that step on the curves, and the curves' steps per step."""
        for following, (step, epochs, _) in enumerate(self.rebatched, 1):
            first_size = self.rebatched[0][2]
            new_size = self.rebatched[following][2] if following < len(self.rebatched) else self.per_epoch
            yield step, epochs * first_size, first_size / (new_size or first_size)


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
    """Parse a curve such as [["warmup", 1], ["cos", 0, "rest"]]. Raises ValueError, naming the segment at fault."""
    if not isinstance(curve, list | tuple) or not all(isinstance(item, list | tuple) and item for item in curve):
        raise ValueError('a curve is a list of segments, such as [["warmup", 1], ["cos", 0, "rest"]]')
    if len(curve) > MAX_SEGMENTS:
        raise ValueError(f"a curve has at most {MAX_SEGMENTS} segments")
    segments = []
    for number, item in enumerate(curve, 1):
        try:
            segments.append(_parse_segment(str(item[0]).lower(), item[1:]))
        except ValueError as error:
            raise ValueError(f"in segment {number}, {error}") from None
    open_ended = [segment for segment in segments if segment.length.unit == "rest" or segment.count == math.inf]
    if len(open_ended) > 1 or any(segment.count == math.inf for segment in segments[:-1]):
        raise ValueError('only one segment may last for the "rest" or for ever, and a count of -1 must come last')
    return segments


def _parse_segment(op: str, args: Sequence[Any]) -> Segment:
    if op not in _ARGUMENT_NAMES:
        hint = did_you_mean(op, _ARGUMENT_NAMES)
        raise ValueError(f"{op!r} is not one of {' '.join(_ARGUMENT_NAMES)}.{hint}".rstrip("."))
    if len(args) != len(_ARGUMENT_NAMES[op].split()):
        raise ValueError(f'the form is ["{op}", {_ARGUMENT_NAMES[op]}]')
    length = Length.parse(args[0] if len(args) == 1 else args[1])
    if not length.amount:
        raise ValueError("the length must be above 0")
    if len(args) == 1:
        return Segment(op, length)
    relative = op not in ("*", "/") and str(args[0]).lower().endswith("x")
    operand = _parse_number(args[0][:-1] if relative else args[0], positive=op in ("/", "exp"))
    if op in _RAMPS:
        power = _parse_number(args[2], positive=True) if op == "poly" else 1
        return Segment(op, length, operand, relative, power=power)
    count = args[2]
    if type(count) is not int or not (0 < count < _MAX_AMOUNT or (count == -1 and length.unit != "rest")):
        raise ValueError(f"the count is a whole number above 0, or -1 for no end, not {count!r}")
    return Segment(op, length, operand, relative, math.inf if count == -1 else count)


def _parse_number(value: Any, positive: bool) -> float:
    with suppress(ValueError):
        number = float(str(value))
        if 0 <= number < math.inf and (number > 0 or not positive):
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
        if step >= self.end - _TOLERANCE:
            return self.operand
        fraction = max(0.0, (step - self.origin) / (self.end - self.origin))
        return _RAMPS.get(op, _RAMPS["linear"])(self.value, self.operand, fraction, self.segment.power)

    @property
    def is_decay(self) -> bool:
        return self.segment.op in _RAMPS and self.operand < self.value

    def kept_decaying(self, planned: "_Piece") -> "_Piece":
        """This steered piece, with a target that it need not climb to, if it was `planned` as a decay.

        A relative target may stem from a high value that has been set right since. So it is at most the planned one.
        """
        if not planned.is_decay:
            return self
        target = planned.operand
        if self.segment.relative and self.operand:
            target = self.operand if self.origin == self.start and self.is_decay else min(self.operand, target)
        if self.value < target:  # so it falls by the factor that was left of the plan
            target = self.value * planned.operand / (planned.at(self.origin) or 1)
        return replace(self, operand=target)

    def _periods(self, step: float) -> int:
        """The number of whole periods that have passed at `step`."""
        return int(min(self.segment.count, (step - self.start + _TOLERANCE) / self.period))


def _lay_out(segments: Sequence[Segment], initial: float, extent: Extent, setting: str) -> list[_Piece]:
    """Place the segments end to end, followed by an endless hold. Their values are left for `Segments._chain`."""
    fixed_steps = sum(
        extent.steps(segment.length, setting) * segment.count for segment in segments if segment.length.unit != "rest"
    )
    pieces = []
    start = 0.0
    for segment in (*segments, Segment("hold", Length(math.inf, "step"))):
        period = extent.steps(segment.length, setting)
        if segment.length.unit == "rest":
            period = max(period - fixed_steps, _TOLERANCE) / segment.count
        piece = _Piece(segment, start, period, operand=initial, origin=start, value=initial)
        pieces.append(piece)
        start = piece.end
        if start == math.inf:
            break
    return pieces


class Segments:
    """The Curve of some segments, starting from `initial`. `setting` names it in errors."""

    def __init__(self, segments: Sequence[Segment], initial: float, extent: Extent, setting: str = "lr_curve") -> None:
        self._arguments = (segments, initial, extent, setting)
        self._is_rate = setting == "lr_curve"
        self._to_curve_step = extent.on_curve if extent.rebatched else int
        self._pieces = _lay_out(segments, initial, extent, setting)
        self._starts = [piece.start - _TOLERANCE for piece in self._pieces]
        self._chain(0, initial)

    def _chain(self, index: int, value: float, keep_decays: bool = False) -> None:
        """Start each piece from `index` on where the one before it ends."""
        for i, piece in enumerate(self._pieces[index:], index):
            segment = piece.segment
            if segment.op == "warmup":
                piece = replace(piece, value=0.0)
            else:
                piece = replace(piece, value=value, operand=segment.operand * (value if segment.relative else 1))
            if keep_decays:
                piece = piece.kept_decaying(self._pieces[i])
            self._pieces[i] = piece
            if piece.end < math.inf:
                value = piece.at(piece.end)

    def __call__(self, step: int) -> float:
        curve_step = self._to_curve_step(step)
        return self._pieces[bisect.bisect_right(self._starts, curve_step) - 1].at(curve_step)

    def through(self, step: int, value: float) -> "Segments":
        index = bisect.bisect_right(self._starts, self._to_curve_step(step)) - 1
        piece = replace(self._pieces[index], origin=self._to_curve_step(step), value=value)
        if piece.segment.op == "warmup":
            piece = replace(piece, operand=value)
        curve = Segments(*self._arguments)
        if self._is_rate:
            piece = piece.kept_decaying(curve._pieces[index])
        curve._pieces[index] = piece
        if piece.end < math.inf:
            curve._chain(index + 1, piece.at(piece.end), keep_decays=self._is_rate)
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
        unscaled = float(self.function(step))
        if not unscaled:
            raise ConfigError(f"the function from build_curve is 0 at step {step}, so no multiple of it is {value}")
        return Function(self.function, value / unscaled)
