"""A CSV file as a data set, for classification or regression."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.config.context import with_ctx
from dtrain.data.data import Data
from dtrain.data.normalize import Normalize
from dtrain.data.sets import features
from dtrain.data.sets.cells import Cells, Mask
from dtrain.data.sets.csv_file import Block, CsvFile
from dtrain.errors import ConfigError

MAX_BYTES = 1 << 30


class Csv(Data):
    """A CSV file, as rows of scaled numbers from which to learn one of its columns.

    Scaling and categories come from the training rows alone. Targets are class numbers, or for regression a column of
    shape (rows, 1) in its own units, whose mean and std are in `about.target`. A cell that cannot be read is refused
    with its row and column. Arguments that are left out come from the settings.

    Args:
        table: The file to train on.
        target: The name of the column to learn, from all other named columns.
        task: "classification" or "regression".
        valid_table: A file to validate on.
        test_table: A file for the test split, which otherwise is the validation rows.
        valid_fraction: Without `valid_table`, the share of the rows, and of each class, that is validated on.
        ignore: Columns to leave out, as a list or a text such as "id, full name".
        categorical: Likewise, columns whose numbers are codes and not amounts.
        encoding: Such as "cp1252". By default UTF-8, with or without a byte-order mark.
        decimal: "." or ",", for a file whose first rows do not show which it uses.
        random_seed: Chooses the rows of `valid_fraction`.
        **options: Those of `Data`, such as `batch_size`.
    """

    @with_ctx
    def __init__(
        self,
        table: Path | str | None = None,
        target: str | None = None,
        *,
        task: str = "classification",
        valid_table: Path | str | None = None,
        test_table: Path | str | None = None,
        valid_fraction: float = 0.2,
        ignore: Sequence[str] | str = (),
        categorical: Sequence[str] | str = (),
        encoding: str | None = None,
        decimal: str | None = None,
        random_seed: int = 0,
        **options: Any,
    ) -> None:
        if not table or not target:
            raise ConfigError("Set table to a CSV file, and target to the name of the column that is to be learnt.")
        if task not in ("classification", "regression"):
            raise ConfigError(f"task = {task}: choose classification or regression.")
        if decimal not in (None, ".", ","):
            raise ConfigError(f'decimal = {decimal}: choose "." or ",".')
        if not 0 <= valid_fraction < 1:
            raise ConfigError(f"valid_fraction = {valid_fraction}: it should be at least 0 and less than 1.")

        csv_file = CsvFile(table, [target], encoding, decimal)
        names = _feature_names(csv_file, target, _named(csv_file, ignore))
        train = _usable_rows(csv_file, target, names)
        classes = _classes(train.column(target)) if task == "classification" else None
        held = np.zeros(len(train), bool)
        if not valid_table:
            groups = train.column(target).codes(classes) if classes else np.zeros(len(train), np.int64)
            held = hold_out(groups, valid_fraction, random_seed)
        train, valid = train.only(~held), train.only(held)
        columns = _describe(train, names, _named(csv_file, categorical))
        names = [column["name"] for column in columns]

        def read(path: Path | str) -> Block:
            return _usable_rows(CsvFile(path, [target, *names], encoding, decimal), target, names)

        def encoded(block: Block) -> tuple[Any, Any] | None:
            targets = _targets(block.column(target), classes)
            return (features.encode(block, columns, set()), targets) if len(block) else None

        valid = read(valid_table) if valid_table else valid
        self.test_rows = read(test_table) if test_table else valid  # so that predictions can be written beside them
        splits = [encoded(train), encoded(valid)]
        splits.append(encoded(self.test_rows) if test_table else splits[1])
        inputs, mean, std = zip(*features.inputs(columns), strict=True)
        about = {
            "name": csv_file.path.name,
            "kind": "table",
            "shape": [len(inputs)],
            "inputs": list(inputs),
            "columns": columns,
            "classes": classes,
            "target": {"name": target} | ({} if classes else features.target_scale(train.column(target))),
        }
        super().__init__(*splits, normalize=Normalize(mean, std), about=about, **options)


def hold_out(groups: NDArray[np.int64], fraction: float, seed: int) -> Mask:
    """That fraction of each group's rows, to within one. Every group keeps a row for training."""
    order = np.random.default_rng(seed).permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    held = np.zeros(len(groups), bool)
    held[order] = np.diff(np.floor(np.arange(len(groups) + 1) * fraction + 0.5)) > 0
    sizes, taken = np.bincount(groups), np.bincount(groups, held)
    held[order[(sizes.cumsum() - 1)[taken == sizes]]] = False
    return held


def _named(csv_file: CsvFile, names: Sequence[str] | str) -> set[int]:
    """The columns in a list, or in a text such as "id, full name"."""
    return {csv_file.index(name) for name in (names.split(",") if isinstance(names, str) else names) if name.strip()}


def _feature_names(csv_file: CsvFile, target: str, ignored: set[int]) -> list[str]:
    left_out = {csv_file.index(target), *ignored}
    names = [name for index, name in enumerate(csv_file.names) if name and index not in left_out]
    if not names:
        raise ConfigError(f"{csv_file.path} has no column to learn {target} from. Add one, or take one out of ignore.")
    return names


def _usable_rows(csv_file: CsvFile, target: str, names: Sequence[str]) -> Block:
    if (size := csv_file.path.stat().st_size) > MAX_BYTES:
        raise ConfigError(f"{csv_file.path} has {size:,} bytes, over the limit of {MAX_BYTES:,}. Use fewer rows.")
    block = csv_file.whole()
    for index in range(min(2, len(csv_file.names))):
        cells = block.column(index)
        sums = cells.matching(r"(?i)^((grand |sub)?totals?|sum|average|mean):?$")
        if sums[-1] and sums.sum() == 1:
            cells.refuse(sums, "seems to begin a row of totals. Delete the row, or move it up if it is a sample")
    unusable = block.column(target).missing() | np.all([block.column(name).missing() for name in names], 0)
    if unusable.all():
        raise ConfigError(f"{csv_file.path} has no row with both a value for {target} and something to learn it from.")
    if unusable.any():
        message = "%s: rows with no %s, or with nothing else, are left out: %d, from row %d."
        log.data.warning(message, csv_file.path, target, unusable.sum(), block.rows[unusable][0])
    return block.only(~unusable)


def _describe(train: Block, names: Sequence[str], categorical: set[int]) -> list[features.Column]:
    csv_file, columns = train.csv_file, []
    for index, name in enumerate(csv_file.names):
        cells = train.column(index)
        empty = cells.missing().all()
        if name in names and not empty:
            columns.append(features.describe(cells, index in categorical))
        elif name in names or not (name or empty):
            lack = "values" if name else "name"
            log.data.warning("%s: column %s has no %s, so it is left out.", csv_file.path, cells.name, lack)
    return columns


def _classes(cells: Cells) -> list[str]:
    classes = cells.categories()
    place = f"{cells.path}, column {cells.name}"
    if len(classes) < 2:
        raise ConfigError(f"{place}: every row has {classes[0]!r:.60}. Choose a target with two classes or more.")
    if features.varied(classes, cells):
        raise ConfigError(
            f"{place}: {len(classes):,} different values are too many for classes."
            " Set task = regression, or choose another target."
        )
    if len(classes) > 20 and cells.look_like_numbers():
        log.data.warning(
            "%s: %d numbers are taken as classes. For amounts, set task = regression.", place, len(classes)
        )
    codes = cells.codes(classes)
    if (lone := np.bincount(codes)[codes] == 1).any() and len(codes) >= 20 * len(classes):
        log.data.warning("%s is a class of this row alone. Correct it if it is a slip.", cells.first(lone))
    return classes


def _targets(cells: Cells, classes: Sequence[str] | None) -> NDArray[Any]:
    if classes is None:
        return cells.numbers(", or set task = classification")[:, None]
    codes = cells.codes(classes)
    cells.refuse(codes < 0, f"is not among the training classes, {', '.join(classes):.200}. Correct or delete the row")
    return codes
