"""The values of an evolving population: where they start, and how they change from a parent to its child."""

import math
import random
from collections.abc import Collection, Mapping
from typing import Any

from dtrain.studies.space import Axis, Point, Range

MIN_MOVE = 0.05  # as a share of a range, on its own scale
MAX_MOVE = 0.15
SIGNIFICANT_DIGITS = 4  # so that a schedule can be read


def first_points(axes: Mapping[str, Axis], count: int, rng: random.Random) -> list[Point]:
    """Spread points evenly along every axis, and pair the axes at random: a Latin hypercube."""
    points: list[Point] = [{} for _ in range(count)]
    for key, axis in axes.items():
        for point, stratum in zip(points, rng.sample(range(count), count), strict=True):
            position = (stratum + 0.5) / count
            point[key] = _value_at(axis, position) if isinstance(axis, Range) else axis[int(position * len(axis))]
    return points


def mutated(point: Point, axes: Mapping[str, Axis], keys: Collection[str], rng: random.Random) -> Point:
    """Move a point a little along the axes that `keys` name.

    It always moves in a range. It goes to a neighbouring choice half of the time, and at least along one axis.
    """
    surely_moved = rng.choice(list(keys))
    moved = dict(point)
    for key in keys:
        axis = axes[key]
        if isinstance(axis, Range):
            moved[key] = _nearby_value(axis, point[key], rng)
        elif key == surely_moved or rng.random() < 0.5:
            moved[key] = _neighbouring_choice(axis, point[key], rng)
    return moved


def _nearby_value(axis: Range, value: float, rng: random.Random) -> float:
    position = _position_of(axis, value)
    move = rng.choice((-1, 1)) * rng.uniform(MIN_MOVE, MAX_MOVE)
    if not 0 <= position + move <= 1:
        move = -move
    nearby = _value_at(axis, position + move)
    if nearby == value and axis.integer:
        return value + 1 if move > 0 else value - 1
    return nearby


def _neighbouring_choice(choices: list[Any], value: Any, rng: random.Random) -> Any:
    index = choices.index(value)
    return choices[rng.choice([other for other in (index - 1, index + 1) if 0 <= other < len(choices)])]


def _position_of(axis: Range, value: float) -> float:
    """Where a value lies in a range, from 0 to 1."""
    if axis.log:
        return math.log(value / axis.low) / math.log(axis.high / axis.low)
    return (value - axis.low) / (axis.high - axis.low)


def _value_at(axis: Range, position: float) -> float:
    low = axis.low
    high = axis.high
    value = low * (high / low) ** position if axis.log else low + (high - low) * position
    if axis.integer:
        return round(value)
    # In a linear range the digits count from its width, which may be far less than its values.
    decimals = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(value if axis.log else high - low))
    return min(max(round(value, decimals), low), high)
