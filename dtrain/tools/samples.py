"""The inputs of `predict`: batches, in order, each with the cells that stand for it in the output."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.data.reading.collate import stack_samples
from dtrain.data.sets import features, images
from dtrain.data.sets.table import Csv, open_table
from dtrain.data.sets.table_source import Block, TableSource
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.tools.image_files import Loader, image_loader
from dtrain.tools.inference import read_passes

PATH_COLUMNS = ("path", "image", "file", "filename", "image_path", "file_name")
TEXT_COLUMNS = ("text", "prompt", "input", "sentence")

CellsByRow = Sequence[Sequence[str]]
BatchesWithCells = Generator[tuple[CellsByRow, Any], None, None]


class Samples(NamedTuple):
    """An input to predict from. Each batch comes with a row of cells for each sample, under `column_names`."""

    column_names: Sequence[str]
    batches: BatchesWithCells
    table: TableSource | None = None  # that the cells are from


def from_file(estimator: Estimator, source: Any) -> Samples:
    """The samples in a file, a folder or a DataFrame.

    A model of tables takes a table of features. One of images takes a folder, one image, or a table of paths. One of
    text takes a table of texts, or a text file with one on each line.
    """
    about = estimator.data.about
    ctx = estimator.ctx
    path = source if isinstance(source, Path) else None
    if path and not path.exists():
        raise ConfigError(f"input = {path}: there is no such file or folder.")
    if about.kind == "table":
        names = [column["name"] for column in about.columns]
        table = open_table(source, "input", names, ctx.get("encoding"), ctx.get("decimal"))
        return _from_features(estimator, table, table.blocks(), warned=set())
    if about.kind == "text":
        return _from_lines(estimator, path) if path and path.suffix == ".txt" else _from_texts(estimator, source)
    if about.kind != "image":
        raise ConfigError(
            f"input = {path or 'a DataFrame'}: dtrain cannot read files or DataFrames for this model, since it does not"
            " know how your data makes samples of them. Make the samples as for training, and give those to"
            " Trainer.predict, as in predict(frame.to_numpy()), or to Data as its test split. If they are images or"
            " texts, say so in the data's `about`."
        )
    load_image = image_loader(estimator.data)
    if path and (path.is_dir() or path.suffix.lower() in images.SUFFIXES):
        paths = images.walk(path) if path.is_dir() else [str(path)]
        return Samples(["path"], _image_batches(estimator, paths, load_image))
    return _from_table_of_paths(estimator, source, load_image)


def _from_lines(estimator: Estimator, path: Path) -> Samples:
    """The lines of a text file, less the empty ones."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"input = {path}: it cannot be read as UTF-8 text: {error}.") from None
    return from_samples(estimator, [line for line in lines if line.strip()])


def _from_texts(estimator: Estimator, source: Any) -> Samples:
    """The rows of a table that has one of the TEXT_COLUMNS."""
    table = open_table(source, "input", TEXT_COLUMNS, estimator.ctx.get("encoding"))
    name = next(filter(table.has_column, TEXT_COLUMNS), TEXT_COLUMNS[0])

    def batches() -> BatchesWithCells:
        for block in table.blocks():
            cells = block.column(name)
            cells.refuse(cells.is_in([""]), "is empty. Fill it in, or delete the row")
            texts = block.table.column(table.index(name)).to_pylist()
            yield from _batches_with_rows(estimator, texts, iter(_rows(block)))

    return Samples(table.names, batches(), table)


def _from_table_of_paths(estimator: Estimator, source: Any, load_image: Loader) -> Samples:
    """The images that a table names in one of the PATH_COLUMNS."""
    table = open_table(source, "input", PATH_COLUMNS, estimator.ctx.get("encoding"))
    path_column = next(filter(table.has_column, PATH_COLUMNS), PATH_COLUMNS[0])
    folder = table.path.parent if table.path else Path()

    def load(block: Block) -> Tensor:
        cells = block.column(path_column)
        paths = [folder / text for text in cells.texts.to_pylist()]
        missing = np.array([not path.is_file() for path in paths])
        cells.refuse(missing, "is not a file. Give its whole path, or the path from this table's folder")
        return stack_samples(list(map(load_image, paths)))

    return _from_blocks(estimator, table, table.blocks(), load)


def from_samples(estimator: Estimator, source: Any) -> Samples:
    """The samples of a split that is given or named, by their index. Texts and a table's test rows keep their cells."""
    data = estimator.data
    if isinstance(source, str) and source == "test" and data.test and isinstance(data, Csv):
        warned = {column["name"] for column in data.about.columns}  # when the data was built
        return _from_features(estimator, data.test_rows.source, [data.test_rows], warned)
    if isinstance(source, list) and all(isinstance(sample, str) for sample in source):
        return Samples(["text"], _batches_with_rows(estimator, source, ([text] for text in source)))
    return Samples(["index"], _batches_with_rows(estimator, source, ([str(index)] for index in count())))


def _batches_with_rows(estimator: Estimator, source: Any, rows: Iterator[Sequence[str]]) -> BatchesWithCells:
    with closing(estimator.data.prediction_split(source, pass_size(estimator))) as split:
        for batch, size in read_passes(split):
            yield list(islice(rows, size)), batch


def _rows(block: Block) -> CellsByRow:
    return list(zip(*block.table.to_pydict().values(), strict=True))


def _from_features(estimator: Estimator, table: TableSource, blocks: Iterable[Block], warned: set[str]) -> Samples:
    """The rows of a table of features, encoded as in training. `warned` names the columns that need no more warning."""
    columns = estimator.data.about.columns

    def load(block: Block) -> Tensor:
        return torch.from_numpy(features.encode(block, columns, warned))

    return _from_blocks(estimator, table, blocks, load)


def _from_blocks(
    estimator: Estimator, table: TableSource, blocks: Iterable[Block], load: Callable[[Block], Tensor]
) -> Samples:
    """The rows of a table, in batches whose tensors `load` makes."""

    def batches() -> BatchesWithCells:
        for block in blocks:
            for start in range(0, len(block), pass_size(estimator)):
                span = slice(start, start + pass_size(estimator))
                part = Block(table, block.table[span], block.rows[span])
                yield _rows(part), _prepare_inputs(estimator, load(part))

    return Samples(table.names, batches(), table)


def _image_batches(estimator: Estimator, paths: Iterable[str], load_image: Loader) -> BatchesWithCells:
    remaining = iter(paths)
    while batch_paths := list(islice(remaining, pass_size(estimator))):
        loaded = stack_samples(list(map(load_image, batch_paths)))
        yield [[path] for path in batch_paths], _prepare_inputs(estimator, loaded)


def pass_size(estimator: Estimator) -> int:
    """The number of samples in one forward pass of a prediction."""
    return estimator.ctx.valid_size or max(1, estimator.ctx.batch_size // estimator.data.placement.accumulate)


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
