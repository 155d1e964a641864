"""How a table's columns become a model's inputs. The description is JSON, so that a run can store it.

A column of numbers is {"name", "mean", "std", "gaps"}: one input, in which a missing value is the mean, and with
`gaps` a second that is 1 where it was missing. Where float32 would blur its values, an "offset" is subtracted first.
A column of text is {"name", "categories"}: an input for each, of which one is 1, or none for a value that is missing
or new.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.data.sets.cells import Cells
from dtrain.data.sets.csv_file import Block
from dtrain.errors import ConfigError

Column = Mapping[str, Any]

MAX_CATEGORIES = 1000
MAX_NUMBERS = 1 << 30  # rows times inputs
ROUNDING = 1e-14  # float64's, as a share of a value, after a few operations
# Of a column's mean to its spread. At these, float32's steps are a thousandth and a tenth of the spread.
MAX_INPUT_RATIO, MAX_TARGET_RATIO = 1e4, 1e6


def scale(cells: Cells, values: NDArray[np.float64]) -> dict[str, float]:
    """The mean and spread of the values that are there. A constant is not scaled by its rounding error."""
    mean, size = float(np.nanmean(values)), np.nanmax(np.abs(values))
    if np.nanmax(values) - np.nanmin(values) <= ROUNDING * size:
        if size > 1 / ROUNDING and len(cells.categories()) > 1:
            cells.refuse(~cells.missing(), "differs from the others only after 14 digits. Subtract what they share")
        return {"mean": mean, "std": 1.0}
    if (std := float(np.nanstd(values))) < np.finfo(np.float32).tiny:
        cells.refuse(~cells.missing(), "and the others differ by less than 1e-38. Use a smaller unit")
    return {"mean": mean, "std": std}


def target_scale(cells: Cells) -> dict[str, float]:
    """A target is learnt and predicted in its own units, so float32 must be able to tell its values apart."""
    found = scale(cells, values := cells.numbers())
    if np.ptp(values) and abs(found["mean"]) > MAX_TARGET_RATIO * found["std"]:
        fix = f"Subtract {_round_number_near(**found):.15g} from the column"
        cells.refuse(~cells.missing(), f"and the others differ by too little for float32 at that size. {fix}")
    return found


def _round_number_near(mean: float, std: float) -> float:
    return round(mean, -math.ceil(math.log10(std)) - 1)


def varied(categories: Sequence[str], cells: Cells) -> bool:
    """Whether the values repeat too little to be categories, as names and measurements do."""
    return len(categories) > min(MAX_CATEGORIES, max(20, (~cells.missing()).sum() // 2))


def describe(cells: Cells, categorical: bool) -> Column:
    """From the training rows."""
    if not categorical and cells.look_like_numbers():
        values = cells.numbers(", or name the column in categorical or ignore")
        steps = np.diff(values)
        if len(values) > 20 and (steps >= 1).all() and np.median(steps) == 1:
            log.data.warning("%s: column %s seems to count the rows. If so, name it in ignore.", cells.path, cells.name)
        found = scale(cells, values)
        if abs(found["mean"]) > MAX_INPUT_RATIO * found["std"] and np.nanmin(values) < np.nanmax(values):
            found["offset"] = _round_number_near(**found)
        return {"name": cells.name, **found, "gaps": bool(np.isnan(values).any())}
    categories = cells.categories()
    if len(categories) > MAX_CATEGORIES or (not categorical and varied(categories, cells)):
        fix = "ignore" if len(categories) > MAX_CATEGORIES else "ignore, or in categorical if they are categories"
        raise ConfigError(
            f"{cells.first(~cells.missing())} is one of {len(categories):,} different texts, too many to learn from."
            f" Name the column in {fix}."
        )
    return {"name": cells.name, "categories": categories}


def inputs(columns: Sequence[Column]) -> list[tuple[str, float, float]]:
    """The name, mean and spread of each input. Those that are 0 or 1 are not scaled."""
    found: list[tuple[str, float, float]] = []
    for column in columns:
        name = column["name"]
        if "categories" in column:
            found += [(f"{name}={category}", 0.0, 1.0) for category in column["categories"]]
        else:
            offset = column.get("offset", 0)
            shifted = f"{name} {'-' if offset > 0 else '+'} {abs(offset):.15g}" if offset else name
            found.append((shifted, column["mean"] - offset, column["std"]))
            if column["gaps"]:
                found.append((f"{name} is missing", 0.0, 1.0))
    return found


def encode(block: Block, columns: Sequence[Column], warned: set[str]) -> NDArray[np.float32]:
    """The inputs, not yet scaled. New categories get one warning a column, which `warned` keeps track of."""
    width = len(inputs(columns))
    if len(block) * width > MAX_NUMBERS:
        raise ConfigError(
            f"{block.csv_file.path}: {len(block):,} rows of {width:,} inputs are over the limit of {MAX_NUMBERS:,}"
            " numbers. Use fewer rows, or name the columns with the most categories in ignore."
        )
    encoded, at = np.zeros((len(block), width), np.float32), 0
    for column in columns:
        cells = block.column(column["name"])
        if "categories" in column:
            codes = cells.codes(column["categories"])
            known = codes >= 0
            encoded[known, at + codes[known]] = 1
            if cells.name not in warned and (new := ~known & ~cells.missing()).any():
                warned.add(cells.name)
                log.data.warning("%s is in no training row. Such values count as missing.", cells.first(new))
            at += len(column["categories"])
        else:
            values = cells.numbers()
            encoded[:, at] = np.nan_to_num(values, nan=column["mean"]) - column.get("offset", 0)
            if column["gaps"]:
                encoded[:, at + 1] = np.isnan(values)
            at += 1 + column["gaps"]
    return encoded
