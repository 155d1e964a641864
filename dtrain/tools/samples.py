"""The inputs of `predict`: batches, in order, each with the cells that stand for it in the output."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.data.sets import features, images
from dtrain.data.sets.csv_file import Block, CsvFile
from dtrain.data.sets.table import Csv
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.tools.inference import read_passes

PATH_COLUMNS = ("path", "image", "file", "filename", "image_path", "file_name")

CellsByRow = Sequence[Sequence[str]]
BatchesWithCells = Generator[tuple[CellsByRow, Any], None, None]


class Samples(NamedTuple):
    """An input to predict from. Each batch comes with a row of cells for each sample, under `column_names`."""

    column_names: Sequence[str]
    batches: BatchesWithCells
    csv_file: CsvFile | None = None  # the file that the cells are from


def from_path(estimator: Estimator, source: Path) -> Samples:
    """The samples in a file or folder.

    A model of tables takes a table of features. One of images takes a folder, one image, or a table of paths.
    """
    about = estimator.data.about
    ctx = estimator.ctx
    if not source.exists():
        raise ConfigError(f"input = {source}: there is no such file or folder.")
    if about.kind == "table":
        names = [column["name"] for column in about.columns]
        csv_file = CsvFile(source, names, ctx.get("encoding"), ctx.get("decimal"))
        return _from_features(estimator, csv_file, csv_file.blocks(), warned=set())
    if about.kind != "image":
        raise ConfigError(
            f'input = {source}: the data\'s `about` has no kind "table" or "image", so dtrain cannot read files for'
            " this model. Leave input out, and give the samples to Data as its test split."
        )
    if source.is_dir() or source.suffix.lower() in images.SUFFIXES:
        paths = images.walk(source) if source.is_dir() else [str(source)]
        return Samples(["path"], _image_batches(estimator, paths))
    return _from_table_of_paths(estimator, source)


def _from_table_of_paths(estimator: Estimator, source: Path) -> Samples:
    """The images that a CSV file names in one of the PATH_COLUMNS."""
    about = estimator.data.about
    csv_file = CsvFile(source, PATH_COLUMNS, estimator.ctx.get("encoding"))
    path_column = next(filter(csv_file.has_column, PATH_COLUMNS), PATH_COLUMNS[0])

    def load(block: Block) -> Tensor:
        cells = block.column(path_column)
        paths = [source.parent / text for text in cells.texts.to_pylist()]
        missing = np.array([not path.is_file() for path in paths])
        cells.refuse(missing, "is not a file. Give its whole path, or the path from this table's folder")
        return torch.stack([images.load_image(path, about) for path in paths])

    return _from_blocks(estimator, csv_file, csv_file.blocks(), load)


def from_split(estimator: Estimator, name: str) -> Samples:
    """The samples of a split. Each is identified by its index, but a table's test rows keep their cells."""
    data = estimator.data
    if name == "test" and data.test and isinstance(data, Csv):
        warned = {column["name"] for column in data.about.columns}  # when the data was built
        return _from_features(estimator, data.test_rows.csv_file, [data.test_rows], warned)

    def batches() -> BatchesWithCells:
        start = 0
        with closing(data.prediction_split(name, pass_size(estimator))) as split:
            for batch, count in read_passes(split):
                yield [[str(index)] for index in range(start, start + count)], batch
                start += count

    return Samples(["index"], batches())


def _from_features(estimator: Estimator, csv_file: CsvFile, blocks: Iterable[Block], warned: set[str]) -> Samples:
    """The rows of a table of features, encoded as in training. `warned` names the columns that need no more warning."""
    columns = estimator.data.about.columns

    def load(block: Block) -> Tensor:
        return torch.from_numpy(features.encode(block, columns, warned))

    return _from_blocks(estimator, csv_file, blocks, load)


def _from_blocks(
    estimator: Estimator, csv_file: CsvFile, blocks: Iterable[Block], load: Callable[[Block], Tensor]
) -> Samples:
    """The rows of a CSV file, in batches whose tensors `load` makes."""

    def batches() -> BatchesWithCells:
        for block in blocks:
            for start in range(0, len(block), pass_size(estimator)):
                span = slice(start, start + pass_size(estimator))
                part = Block(csv_file, block.table[span], block.rows[span])
                rows = list(zip(*part.table.to_pydict().values(), strict=True))
                yield rows, _prepare_inputs(estimator, load(part))

    return Samples(csv_file.names, batches(), csv_file)


def _image_batches(estimator: Estimator, paths: Iterable[str]) -> BatchesWithCells:
    remaining = iter(paths)
    while batch_paths := list(islice(remaining, pass_size(estimator))):
        loaded = torch.stack([images.load_image(path, estimator.data.about) for path in batch_paths])
        yield [[path] for path in batch_paths], _prepare_inputs(estimator, loaded)


def pass_size(estimator: Estimator) -> int:
    """The number of samples in one forward pass of a prediction."""
    return estimator.ctx.valid_size or max(1, estimator.ctx.batch_size // estimator.ctx.accumulate)


def _prepare_inputs(estimator: Estimator, inputs: Tensor) -> Tensor:
    """The inputs as the model takes them: on its device, normalized, and in its memory layout."""
    moved = estimator.data.placement.to_device(inputs)
    normalize = estimator.data.normalize
    return estimator.data.placement.to_memory_format(moved if normalize is None else normalize(moved))


def is_path(source: str | PathLike[str]) -> bool:
    """Whether `source` means a file or folder. A bare word names a split, unless there is something to read by it."""
    if not (isinstance(source, str) and source.isidentifier()):
        return True
    return any(images.walk(source)) if Path(source).is_dir() else Path(source).exists()
