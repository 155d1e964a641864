"""A CSV file or a DataFrame as a dataset, for classification or regression."""

from collections.abc import Collection, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.config.context import with_ctx
from dtrain.config.opt import Opt
from dtrain.data.data import Data
from dtrain.data.folds import Fold, HeldOut, as_codes, choose_held_out
from dtrain.data.normalize import Normalize
from dtrain.data.sets import features
from dtrain.data.sets.cells import Cells, Mask
from dtrain.data.sets.csv_file import CsvFile
from dtrain.data.sets.data_frame import DataFrameSource
from dtrain.data.sets.table_source import Block, TableSource
from dtrain.data.splits.base import SourceRows
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils.libraries import is_data_frame

MAX_BYTES = 1 << 30
_MANY_CLASSES = 20  # more numbers than this are probably amounts
_ROWS_PER_CLASS = 20  # from this mean on, a class of one row is probably a slip
_TOTALS_LABEL = r"(?i)^((grand |sub)?totals?|sum|average|mean):?$"


class Csv(Data):
    """A CSV file or a pandas DataFrame, as rows of scaled numbers from which to learn one of its columns.

    Scaling and categories come from the training rows alone, also with `folds`. Targets are class numbers, or for
    regression a column of shape (rows, 1) in its own units, whose mean and std are in `about.target`. A cell that
    cannot be read is refused with its row and column. Arguments that are left out come from the settings.

    Args:
        table: The file or DataFrame to train on.
        target: The name of the column to learn, from all other named columns.
        task: "classification" or "regression".
        valid_table: One to validate on.
        test_table: One for the test split, which otherwise is the validation rows.
        valid_fraction: Without `valid_table`, the share of the rows, and of each class, that is validated on.
        ignore: Columns to leave out, as a list or a text such as "id, full name".
        categorical: Columns whose numbers are codes and not amounts, in the same form.
        group_column: A column, such as a patient's id, whose rows are held out together. It is not learnt from.
        encoding: Such as "cp1252". By default UTF-8, with or without a byte-order mark.
        decimal: "." or ",", for a file whose first rows do not show which it uses.
        random_seed: Chooses the rows of `valid_fraction`.
        **options: The arguments of `Data`, such as `batch_size`.
    """

    @with_ctx
    def __init__(
        self,
        table: Any = None,
        target: str | None = None,
        *,
        task: str = "classification",
        valid_table: Any = None,
        test_table: Any = None,
        valid_fraction: float = 0.2,
        ignore: Sequence[str] | str = (),
        categorical: Sequence[str] | str = (),
        group_column: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        random_seed: int = 0,
        **options: Any,
    ) -> None:
        if not _is_given(table) or not target:
            raise ConfigError(
                "Set table to a CSV file or a DataFrame, and target to the name of the column that is to be learnt."
            )
        if task not in ("classification", "regression"):
            raise ConfigError(f"task = {task}: choose classification or regression.")
        if decimal not in (None, ".", ","):
            raise ConfigError(f'decimal = {decimal}: choose "." or ",".')
        if not 0 <= valid_fraction < 1:
            raise ConfigError(f"valid_fraction = {valid_fraction}: it should be at least 0 and less than 1.")

        source = open_table(table, "table", [target], encoding, decimal)
        ignored = _column_positions(source, ignore) | _column_positions(source, [group_column or ""])
        self._target = target
        self._names = _feature_names(source, target, ignored)
        self._rows = _read_usable_rows(source, target, self._names)
        self._classes = _find_classes(self._rows.column(target)) if task == "classification" else None
        self._labels = self._rows.column(target).codes(self._classes) if self._classes else None
        self._row_groups = _group_codes(self._rows.column(group_column)) if group_column else None
        self._categorical = _column_positions(source, categorical) | source.categorical
        self._rows_digest = _digest_rows(self._rows, target)
        self._options = options
        if options.keys() & {"groups", "stratify"}:
            raise ConfigError("A table is stratified by its target, and grouped by group_column. Give that instead.")

        names = [name for name in self._names if not self._rows.column(name).is_missing().all()]

        def read(other: Any, argument: str) -> Block | None:
            if not _is_given(other):
                return None
            return _read_usable_rows(open_table(other, argument, [target, *names], encoding, decimal), target, names)

        self._valid_table = read(valid_table, "valid_table")
        self._test_table = read(test_table, "test_table")
        self._own_held_out = self._hold_out_fraction(0 if self._valid_table else valid_fraction, random_seed)
        self._divide(None)

    def _hold_out_fraction(self, fraction: float, seed: int) -> Mask:
        if self._row_groups is None:
            classes = np.zeros(len(self._rows), np.int64) if self._labels is None else self._labels
            return hold_out(classes, fraction, seed)
        return hold_out(np.zeros(self._row_groups.max() + 1, np.int64), fraction, seed)[self._row_groups]

    def use_fold(self, fold: Fold | None) -> None:
        """Divide all of the table's rows anew, and fit the scaling and the categories to the new training rows."""
        if fold or self.held_out:
            own_about = self.about
            self._divide(choose_held_out(fold, len(self._rows), self._labels, self._row_groups) if fold else None)
            self.about = Opt({**own_about, **self.about})

    def _part(self, name: str) -> None:
        """Return None, since each split has only its own rows."""

    def _divide(self, held_out: HeldOut | None) -> None:
        """Make the splits, with a fold or else the table's own validation rows."""
        mask = held_out.mask if held_out else self._own_held_out
        train = self._rows.select(~mask)
        valid = self._valid_table if self._valid_table and not held_out else self._rows.select(mask)
        self.test_rows = self._test_table or valid  # they are kept so that predictions can be written beside them
        columns = _describe_columns(train, self._names, self._categorical)

        def encode(block: Block) -> tuple[Any, Any] | None:
            targets = _encode_targets(block.column(self._target), self._classes)
            return (features.encode(block, columns, set()), targets) if len(block) else None

        train_arrays = encode(train)
        valid_arrays = encode(valid)
        test_arrays = encode(self._test_table) if self._test_table else valid_arrays
        valid_sets: Any = valid_arrays
        if held_out and self._valid_table:
            valid_sets = {"": valid_arrays, "valid": encode(self._valid_table)}
        inputs, mean, std = zip(*features.list_inputs(columns), strict=True)
        target_stats = {} if self._classes else features.target_mean_and_std(train.column(self._target))
        path = train.source.path
        about = {
            "name": path.name if path else "DataFrame",
            "kind": "table",
            "shape": [len(inputs)],
            "inputs": list(inputs),
            "columns": columns,
            "classes": self._classes,
            "target": {"name": self._target} | target_stats,
        }
        normalize = Normalize(mean, std)
        Data.__init__(self, train_arrays, valid_sets, test_arrays, normalize=normalize, about=about, **self._options)
        self.held_out = held_out
        if self.train:
            self.train.source_digest = self._rows_digest
        if self.valid:  # only the columns that are learnt from, since names and ids are often among the others
            self.valid.source_rows = partial(_source_rows, valid, [column["name"] for column in columns])


def _source_rows(rows: Block, names: Sequence[str], positions: Sequence[int]) -> SourceRows:
    chosen = rows.take(positions)
    return SourceRows(list(chosen.rows), {name: chosen.column(name).texts.to_pylist() for name in names})


def _digest_rows(rows: Block, target: str) -> str:
    """Digest the target and the first other column, which tell a table from another whatever columns are learnt."""
    first_other = 1 if rows.source.index(target) == 0 else 0
    texts = [*rows.column(target).texts.to_pylist(), *rows.column(first_other).texts.to_pylist()]
    return digest.of_bytes("\n".join(texts).encode())


def _group_codes(cells: Cells) -> NDArray[np.int64]:
    cells.refuse(cells.is_missing(), "names no group. Fill it in, or delete the row")
    return as_codes("group_column", cells.texts.to_pylist(), len(cells.texts))


def open_table(
    table: Any, argument: str, wanted: Collection[str], encoding: str | None = None, decimal: str | None = None
) -> TableSource:
    """Open a CSV file whose header has the `wanted` names, or a DataFrame that was given as `argument`."""
    if is_data_frame(table):
        return DataFrameSource(table, f"The DataFrame given as {argument}", decimal)
    if not isinstance(table, str | PathLike):
        raise ConfigError(f"{argument} is a {type(table).__name__}. Give a CSV file's path, or a pandas DataFrame.")
    return CsvFile(table, wanted, encoding, decimal)


def _is_given(table: Any) -> bool:
    return bool(table) if isinstance(table, str) else table is not None


def hold_out(groups: NDArray[np.int64], fraction: float, seed: int) -> Mask:
    """Choose that fraction of each group's rows, to within one. Every group keeps a row for training."""
    order = np.random.default_rng(seed).permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]  # by group, and shuffled within each
    held_out = np.zeros(len(groups), bool)
    held_out[order] = np.diff(np.floor(np.arange(len(groups) + 1) * fraction + 0.5)) > 0
    sizes = np.bincount(groups)
    is_fully_held_out = np.bincount(groups, held_out) == sizes
    last_of_each_group = sizes.cumsum() - 1
    held_out[order[last_of_each_group[is_fully_held_out]]] = False
    return held_out


def _column_positions(source: TableSource, names: Sequence[str] | str) -> set[int]:
    """Return the positions of the columns that are named in a list, or in a text such as "id, full name"."""
    if isinstance(names, str):
        names = names.split(",")
    return {source.index(name) for name in names if name.strip()}


def _feature_names(source: TableSource, target: str, ignored: set[int]) -> list[str]:
    left_out = {source.index(target), *ignored}
    names = [name for index, name in enumerate(source.names) if name and index not in left_out]
    if not names:
        raise ConfigError(f"{source} has no column to learn {target} from. Add one, or take one out of ignore.")
    return names


def _read_usable_rows(source: TableSource, target: str, names: Sequence[str]) -> Block:
    """Read the rows that have a target, and a value in at least one of the columns with these names."""
    size = source.path.stat().st_size if source.path else 0
    if size > MAX_BYTES:
        raise ConfigError(f"{source} has {size:,} bytes, over the limit of {MAX_BYTES:,}. Use fewer rows.")
    block = source.read_all()
    _refuse_totals_row(block)
    lacks_target = block.column(target).is_missing()
    lacks_features = np.all([block.column(name).is_missing() for name in names], 0)
    unusable = lacks_target | lacks_features
    if unusable.all():
        raise ConfigError(f"{source} has no row with both a value for {target} and something to learn it from.")
    if unusable.any():
        message = "%s: rows with no %s, or with nothing else, are left out: %d, from row %s."
        log.data.warning(message, source, target, unusable.sum(), block.rows[unusable][0])
    return block.select(~unusable)


def _refuse_totals_row(block: Block) -> None:
    """Raise if the last row, and no other, has a word such as "total" in one of the first two columns."""
    for index in range(min(2, len(block.source.names))):
        cells = block.column(index)
        is_total = cells.matches(_TOTALS_LABEL)
        if is_total[-1] and is_total.sum() == 1:
            cells.refuse(is_total, "seems to begin a row of totals. Delete the row, or move it up if it is a sample")


def _describe_columns(train: Block, names: Sequence[str], categorical: set[int]) -> list[features.Column]:
    """Describe the columns with these names, and warn of any that is left out for lack of values or of a name."""
    source = train.source
    columns = []
    for index, name in enumerate(source.names):
        cells = train.column(index)
        empty = cells.is_missing().all()
        if name in names and not empty:
            columns.append(features.describe(cells, index in categorical))
        elif name in names or not (name or empty):
            lack = "values" if name else "name"
            log.data.warning("%s: column %s has no %s, so it is left out.", source, cells.name, lack)
    return columns


def _find_classes(cells: Cells) -> list[str]:
    """Return the classes in a target column. Raises ConfigError if there are too few or too many."""
    classes = cells.categories()
    location = f"{cells.source}, column {cells.name}"
    if len(classes) < 2:
        raise ConfigError(f"{location}: every row has {classes[0]!r:.60}. Choose a target with two classes or more.")
    if features.is_too_varied(classes, cells):
        raise ConfigError(
            f"{location}: {len(classes):,} different values are too many for classes."
            " Set task = regression, or choose another target."
        )
    if len(classes) > _MANY_CLASSES and cells.look_like_numbers():
        log.data.warning(
            "%s: %d numbers are taken as classes. For amounts, set task = regression.", location, len(classes)
        )
    codes = cells.codes(classes)
    is_alone_in_class = np.bincount(codes)[codes] == 1
    if is_alone_in_class.any() and len(codes) >= _ROWS_PER_CLASS * len(classes):
        log.data.warning(
            "%s is a class of this row alone. Correct it if it is a slip.", cells.describe_first(is_alone_in_class)
        )
    return classes


def _encode_targets(cells: Cells, classes: Sequence[str] | None) -> NDArray[Any]:
    """Return class numbers, or without `classes` a column of amounts."""
    if classes is None:
        return cells.numbers(", or set task = classification")[:, None]
    codes = cells.codes(classes)
    cells.refuse(codes < 0, f"is not among the training classes, {', '.join(classes):.200}. Correct or delete the row")
    return codes
