"""Encoding a table's columns as a model's inputs. Each column's description is JSON, so that a run can store it.

A column of numbers is {"name", "mean", "std", "gaps"}: one input, in which a missing value is the mean, and with
`gaps` a second that is 1 where it was missing. Where float32 would blur its values, an "offset" is subtracted first.
A column of text is {"name", "categories"}: an input for each, of which one is 1, or none for a value that is missing
or new.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.data.sets.cells import Cells, Mask
from dtrain.data.sets.table_source import Block
from dtrain.errors import ConfigError

Column = Mapping[str, Any]

MAX_CATEGORIES = 1000
MAX_NUMBERS = 1 << 30  # rows times inputs
FEW_VALUES = 20  # so many distinct values can always be categories
MIN_COUNTER_ROWS = 21  # fewer ascending numbers may be chance
ROUNDING = 1e-14  # float64's, as a share of a value, after a few operations
# Limits on the ratio of a column's mean to its std. At these, float32's steps are a thousandth and a tenth of the std.
MAX_INPUT_RATIO = 1e4
MAX_TARGET_RATIO = 1e6


class Input(NamedTuple):
    """One of the model's inputs, and how it is normalized."""

    name: str
    mean: float = 0.0
    std: float = 1.0


def mean_and_std(cells: Cells, values: NDArray[np.float64]) -> dict[str, float]:
    """Return the mean and std of the values that are there. A constant is not scaled by its rounding error."""
    mean = float(np.nanmean(values))
    magnitude = np.nanmax(np.abs(values))
    if np.nanmax(values) - np.nanmin(values) <= ROUNDING * magnitude:
        if magnitude > 1 / ROUNDING and len(cells.categories()) > 1:
            cells.refuse(~cells.is_missing(), "differs from the others only after 14 digits. Subtract what they share")
        return {"mean": mean, "std": 1.0}
    std = float(np.nanstd(values))
    if std < np.finfo(np.float32).tiny:
        cells.refuse(~cells.is_missing(), "and the others differ by less than 1e-38. Use a smaller unit")
    return {"mean": mean, "std": std}


def target_mean_and_std(cells: Cells) -> dict[str, float]:
    """Return a regression target's mean and std. It keeps its own units, so float32 must tell its values apart."""
    values = cells.numbers()
    stats = mean_and_std(cells, values)
    if np.ptp(values) and abs(stats["mean"]) > MAX_TARGET_RATIO * stats["std"]:
        fix = f"Subtract {_round_number_near(**stats):.15g} from the column"
        cells.refuse(~cells.is_missing(), f"and the others differ by too little for float32 at that size. {fix}")
    return stats


def _round_number_near(mean: float, std: float) -> float:
    return round(mean, -math.ceil(math.log10(std)) - 1)


def is_too_varied(categories: Sequence[str], cells: Cells) -> bool:
    """Whether the values repeat too little to be categories, as names and measurements do."""
    return len(categories) > min(MAX_CATEGORIES, max(FEW_VALUES, (~cells.is_missing()).sum() // 2))


def describe(cells: Cells, categorical: bool) -> Column:
    """Describe a column from its training rows. `categorical` says that the user has declared it so."""
    if not categorical and cells.look_like_numbers():
        return _describe_numbers(cells)
    return _describe_categories(cells, categorical)


def _describe_numbers(cells: Cells) -> Column:
    values = cells.numbers(", or name the column in categorical or ignore")
    if _looks_like_row_counter(values):
        log.data.warning("%s: column %s seems to count the rows. If so, name it in ignore.", cells.source, cells.name)
    stats = mean_and_std(cells, values)
    if abs(stats["mean"]) > MAX_INPUT_RATIO * stats["std"] and np.nanmin(values) < np.nanmax(values):
        stats["offset"] = _round_number_near(**stats)
    return {"name": cells.name, **stats, "gaps": bool(np.isnan(values).any())}


def _looks_like_row_counter(values: NDArray[np.float64]) -> bool:
    increments = np.diff(values)
    return bool(len(values) >= MIN_COUNTER_ROWS and (increments >= 1).all() and np.median(increments) == 1)


def _describe_categories(cells: Cells, categorical: bool) -> Column:
    categories = cells.categories()
    if len(categories) > MAX_CATEGORIES or (not categorical and is_too_varied(categories, cells)):
        fix = "ignore" if len(categories) > MAX_CATEGORIES else "ignore, or in categorical if they are categories"
        raise ConfigError(
            f"{cells.describe_first(~cells.is_missing())} is one of {len(categories):,} different texts,"
            f" too many to learn from. Name the column in {fix}."
        )
    return {"name": cells.name, "categories": categories}


def list_inputs(columns: Sequence[Column]) -> list[Input]:
    """List the model's inputs for these columns. Those that are 0 or 1 are not scaled."""
    inputs: list[Input] = []
    for column in columns:
        name = column["name"]
        if "categories" in column:
            inputs += [Input(f"{name}={category}") for category in column["categories"]]
        else:
            offset = column.get("offset", 0)
            sign = "-" if offset > 0 else "+"
            shifted_name = f"{name} {sign} {abs(offset):.15g}" if offset else name
            inputs.append(Input(shifted_name, column["mean"] - offset, column["std"]))
            if column["gaps"]:
                inputs.append(Input(f"{name} is missing"))
    return inputs


def encode(block: Block, columns: Sequence[Column], warned: set[str]) -> NDArray[np.float32]:
    """Return a block's inputs, not yet scaled. New categories get one warning a column, as `warned` records."""
    width = len(list_inputs(columns))
    if len(block) * width > MAX_NUMBERS:
        raise ConfigError(
            f"{block.source}: {len(block):,} rows of {width:,} inputs are over the limit of {MAX_NUMBERS:,}"
            " numbers. Use fewer rows, or name the columns with the most categories in ignore."
        )
    encoded = np.zeros((len(block), width), np.float32)
    start = 0  # the first input of the next column
    for column in columns:
        cells = block.column(column["name"])
        if "categories" in column:
            codes = cells.codes(column["categories"])
            known = codes >= 0
            encoded[known, start + codes[known]] = 1
            _warn_of_new_categories(cells, known, warned)
            start += len(column["categories"])
        else:
            values = cells.numbers()
            encoded[:, start] = np.nan_to_num(values, nan=column["mean"]) - column.get("offset", 0)
            if column["gaps"]:
                encoded[:, start + 1] = np.isnan(values)
            start += 2 if column["gaps"] else 1
    return encoded


def _warn_of_new_categories(cells: Cells, known: Mask, warned: set[str]) -> None:
    if cells.name in warned:
        return
    new = ~known & ~cells.is_missing()
    if new.any():
        warned.add(cells.name)
        log.data.warning("%s is in no training row. Such values count as missing.", cells.describe_first(new))
