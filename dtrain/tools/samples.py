"""What `predict` reads: batches, in order, each with the cells that stand for it in the output."""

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
from dtrain.tools.answers import passes

PATH_COLUMNS = ("path", "image", "file", "filename", "image_path", "file_name")

CellsByRow = Sequence[Sequence[str]]
BatchesWithCells = Generator[tuple[CellsByRow, Any], None, None]


class Samples(NamedTuple):
    names: Sequence[str]
    batches: BatchesWithCells
    csv_file: CsvFile | None = None  # the file that the cells are from


def of_source(estimator: Estimator, source: Path) -> Samples:
    """A table of features for a model of tables. For one of images: a folder, one image, or a table of paths."""
    about, ctx = estimator.data.about, estimator.ctx
    if not source.exists():
        raise ConfigError(f"input = {source}: there is no such file or folder.")
    if about.kind == "table":
        names = [column["name"] for column in about.columns]
        csv_file = CsvFile(source, names, ctx.get("encoding"), ctx.get("decimal"))
        return _of_features(estimator, csv_file, csv_file.blocks(), warned=set())
    if about.kind != "image":
        raise ConfigError(
            f'input = {source}: the data\'s `about` has no kind "table" or "image", so dtrain cannot read files for'
            " this model. Leave input out, and give the samples to Data as its test split."
        )
    if source.is_dir() or source.suffix.lower() in images.SUFFIXES:
        return Samples(["path"], _image_batches(estimator, images.walk(source) if source.is_dir() else [str(source)]))
    csv_file = CsvFile(source, PATH_COLUMNS, ctx.get("encoding"))
    name = next(filter(csv_file.has, PATH_COLUMNS), PATH_COLUMNS[0])

    def load(block: Block) -> Tensor:
        cells = block.column(name)
        paths = [source.parent / text for text in cells.texts.to_pylist()]
        absent = np.array([not path.is_file() for path in paths])
        cells.refuse(absent, "is not a file. Give its whole path, or the path from this table's folder")
        return torch.stack([images.load_image(path, about) for path in paths])

    return _of_blocks(estimator, csv_file, csv_file.blocks(), load)


def of_split(estimator: Estimator, name: str) -> Samples:
    """Its samples are named by their index, but a table's test rows have their own cells."""
    data = estimator.data
    if name == "test" and data.test and isinstance(data, Csv):
        warned = {column["name"] for column in data.about.columns}  # when the data was built
        return _of_features(estimator, data.test_rows.csv_file, [data.test_rows], warned)

    def batches() -> BatchesWithCells:
        done = 0
        with closing(data.in_order(name, pass_size(estimator))) as split:
            for batch, count in passes(split):
                yield [[str(index)] for index in range(done, done + count)], batch
                done += count

    return Samples(["index"], batches())


def _of_features(estimator: Estimator, csv_file: CsvFile, blocks: Iterable[Block], warned: set[str]) -> Samples:
    columns = estimator.data.about.columns
    return _of_blocks(estimator, csv_file, blocks, lambda b: torch.from_numpy(features.encode(b, columns, warned)))


def _of_blocks(
    estimator: Estimator, csv_file: CsvFile, blocks: Iterable[Block], load: Callable[[Block], Tensor]
) -> Samples:
    def batches() -> BatchesWithCells:
        for block in blocks:
            for start in range(0, len(block), pass_size(estimator)):
                span = slice(start, start + pass_size(estimator))
                part = Block(csv_file, block.table[span], block.rows[span])
                yield list(zip(*part.table.to_pydict().values(), strict=True)), _placed(estimator, load(part))

    return Samples(csv_file.names, batches(), csv_file)


def _image_batches(estimator: Estimator, paths: Iterable[str]) -> BatchesWithCells:
    left = iter(paths)
    while some := list(islice(left, pass_size(estimator))):
        loaded = torch.stack([images.load_image(path, estimator.data.about) for path in some])
        yield [[path] for path in some], _placed(estimator, loaded)


def pass_size(estimator: Estimator) -> int:
    return estimator.ctx.valid_size or max(1, estimator.ctx.batch_size // estimator.ctx.accumulate)


def _placed(estimator: Estimator, inputs: Tensor) -> Tensor:
    moved, normalize = estimator.data.placement.move(inputs), estimator.data.normalize
    return estimator.data.placement.lay_out(moved if normalize is None else normalize(moved))


def is_file(source: str | PathLike[str]) -> bool:
    """Whether it is meant as a file or folder. A bare word names a split, unless there is something to read by it."""
    if not (isinstance(source, str) and source.isidentifier()):
        return True
    return any(images.walk(source)) if Path(source).is_dir() else Path(source).exists()
