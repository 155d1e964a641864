"""What `predict` reads: batches of inputs, in order, each with the cells that stand for it in the output."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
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

PATH_COLUMNS = ("path", "image", "file", "filename", "image_path", "file_name")

Rows = Sequence[Sequence[str]]
Batches = Generator[tuple[Rows, Any], None, None]


class Samples(NamedTuple):
    names: Sequence[str]
    batches: Batches
    csv_file: CsvFile | None = None  # the file that the cells are from


def of_source(estimator: Estimator, source: Path) -> Samples:
    """A table of features for a model of tables. For one of images: a folder, one image, or a table of paths."""
    about, ctx = estimator.data.about, estimator.ctx
    if not source.exists():
        raise ConfigError(f"input = {source}: there is no such file or folder.")
    if about.kind == "table":
        columns, warned = about.columns, set[str]()
        csv_file = CsvFile(source, [column["name"] for column in columns], ctx.get("encoding"), ctx.get("decimal"))
        return _of_blocks(
            estimator, csv_file, csv_file.blocks(), lambda b: torch.from_numpy(features.encode(b, columns, warned))
        )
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


def of_test_split(estimator: Estimator) -> Samples:
    data = estimator.data
    if not data.test:
        raise ConfigError("The data has no test split. Give it one, or name a file or folder as input.")
    if isinstance(data, Csv):
        block, columns = data.test_rows, data.about.columns
        warned = {column["name"] for column in columns}  # when the data was built
        return _of_blocks(
            estimator, block.csv_file, [block], lambda b: torch.from_numpy(features.encode(b, columns, warned))
        )
    first = unpacked(estimator, data.test.peek())[1]
    targeted = isinstance(first, Tensor) and first.shape[1:].numel() == 1
    return Samples(["index", "target"] if targeted else ["index"], _split_batches(estimator, targeted))


def _split_batches(estimator: Estimator, targeted: bool) -> Batches:
    done, classes = 0, estimator.data.classes or []
    with closing(estimator.data.test.read()) as batches:
        for batch, count in (one for step in batches for one in step.passes):
            inputs, target = unpacked(estimator, batch)
            columns = [list(map(str, range(done, done + count)))]
            if targeted:
                values = target.flatten().tolist()
                columns.append([str(classes[int(v)] if v in range(len(classes)) else v) for v in values])
            yield list(zip(*columns, strict=True)), inputs
            done += count


def unpacked(estimator: Estimator, batch: Any) -> tuple[Any, Any]:
    """The input and the target, which a test split often lacks."""
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, tuple | list) and len(batch) == 1:
        return batch[0], None
    try:
        return estimator.unpack(batch)
    except ConfigError:
        raise ConfigError(
            f"A batch is not an (input, target) pair. Give {type(estimator).__name__} an unpack method that"
            " returns what its forward takes, and the target."
        ) from None


def _of_blocks(
    estimator: Estimator, csv_file: CsvFile, blocks: Iterable[Block], load: Callable[[Block], Tensor]
) -> Samples:
    def batches() -> Batches:
        for block in blocks:
            for start in range(0, len(block), _size(estimator)):
                span = slice(start, start + _size(estimator))
                part = Block(csv_file, block.table[span], block.rows[span])
                yield list(zip(*part.table.to_pydict().values(), strict=True)), _placed(estimator, load(part))

    return Samples(csv_file.names, batches(), csv_file)


def _image_batches(estimator: Estimator, paths: Iterable[str]) -> Batches:
    left = iter(paths)
    while some := list(islice(left, _size(estimator))):
        loaded = torch.stack([images.load_image(path, estimator.data.about) for path in some])
        yield [[path] for path in some], _placed(estimator, loaded)


def _size(estimator: Estimator) -> int:
    return estimator.ctx.valid_size or max(1, estimator.ctx.batch_size // estimator.ctx.accumulate)


def _placed(estimator: Estimator, inputs: Tensor) -> Tensor:
    moved, normalize = estimator.data.placement.move(inputs), estimator.data.normalize
    return estimator.data.placement.lay_out(moved if normalize is None else normalize(moved))
