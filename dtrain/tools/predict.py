"""A model's answers, as a CSV file beside the columns of its input."""

import csv
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtrain import criteria, log
from dtrain.errors import ConfigError
from dtrain.estimator import ClassEstimator, Estimator
from dtrain.spreadsheet import inert
from dtrain.tools import samples
from dtrain.tools.output import drafted

MAX_CLASS_COLUMNS = 100

# The first line of a file of predictions has the columns that this adds.
_SIGNATURE = rb"\A(index[,\r]|path[,\r]|[^\n]*(label.(model_)*score|prediction|output0))"

Columns = dict[str, list[str]]


def predict(estimator: Estimator, autocast: Callable[[], Any], source: Path | None, output: Path) -> Path:
    """Write a row for each sample of `source`, or else of the test split, in order and a batch at a time."""
    source, output = source and source.expanduser(), output.expanduser()
    read = samples.of_test_split(estimator) if source is None else samples.of_source(estimator, source)
    csv_file, done = read.csv_file, 0
    for taken in (source, csv_file and csv_file.path, *(v for v in estimator.ctx.values() if isinstance(v, Path))):
        if taken and taken.is_file() and output.exists() and output.samefile(taken):
            raise ConfigError(f"output = {output}: that would replace the input {taken}. Choose another name.")
    # The file is written as its input was, so that the same spreadsheet opens it.
    delimiter, mark = (csv_file.delimiter, csv_file.decimal or ".") if csv_file else (",", ".")
    with (
        drafted(output, _SIGNATURE) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        closing(read.batches),
    ):
        writer = csv.writer(file, delimiter=delimiter)
        for rows, inputs in read.batches:
            with autocast():
                added = _columns(estimator, estimator.forward(inputs), len(rows), mark)
            if not done:
                writer.writerow(map(inert, [*read.names, *_unused(list(added), read.names)]))
            answers = zip(*added.values(), strict=True)
            writer.writerows([*map(inert, row), *answer] for row, answer in zip(rows, answers, strict=True))
            done += len(rows)
        if not done:
            raise ConfigError(f"input = {source}: it holds no rows or images to predict from.")
    log.std.info("%s predictions are in %s", f"{done:,}", output)
    return output


def _unused(names: list[str], taken: Sequence[str]) -> list[str]:
    while {name.casefold() for name in names} & {name.casefold() for name in taken}:
        names = [f"model_{name}" for name in names]
    return names


def _columns(estimator: Estimator, output: Any, count: int, mark: str) -> Columns:
    if isinstance(output, Mapping | tuple | list):  # several outputs are written as they are
        named = output.items() if isinstance(output, Mapping) else ((f"output{i}", o) for i, o in enumerate(output))
        tensors = {str(name): _as_rows(value, count) for name, value in named if value is not None}
        return {key: texts for name, value in tensors.items() for key, texts in _values(name, value, mark).items()}
    values = _as_rows(output, count)
    if not _classifies(estimator, values):
        return _values("prediction", values, mark)
    if isinstance(estimator.loss_function, nn.BCELoss):  # probabilities already
        values = values.logit()
    scores = torch.cat([-values, values], 1).sigmoid() if values.shape[1] == 1 else values.softmax(1)
    classes = [str(name) for name in estimator.data.classes or ()]
    classes += map(str, range(len(classes), scores.shape[1]))  # a model may have outputs to spare
    labels = estimator.pred(output).long().reshape(count)
    columns = {
        "label": [inert(classes[label]) for label in labels.tolist()],
        "score": _texts(scores.gather(1, labels[:, None])[:, 0], mark),
    }
    if len(classes) <= MAX_CLASS_COLUMNS:
        columns |= {f"score_{name}": _texts(column, mark) for name, column in zip(classes, scores.T, strict=False)}
    return columns


def _classifies(estimator: Estimator, values: Tensor) -> bool:
    """Whether each sample has one label. Several outputs under binary cross-entropy are a label each."""
    loss = estimator.loss_function
    if isinstance(loss, criteria.BINARY):
        return values.shape[1] == 1
    by_loss = isinstance(loss, criteria.BY_CLASS)
    return by_loss or bool(estimator.data.classes) or isinstance(estimator, ClassEstimator)


def _as_rows(output: Any, count: int) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) != count:
        found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ConfigError(
            f"predict writes a row of numbers for each sample, and the model gave {found} for {count} samples."
            " Use export, or call the model yourself."
        )
    return output.reshape(count, -1).to(torch.promote_types(output.dtype, torch.float32))


def _values(name: str, values: Tensor, mark: str) -> Columns:
    names = [name] if values.shape[1] == 1 else [f"{name}_{index}" for index in range(values.shape[1])]
    return {name: _texts(column, mark) for name, column in zip(names, values.T, strict=True)}


def _texts(numbers: Tensor, mark: str) -> list[str]:
    """With the fewest digits that give each number back."""
    return [str(number).replace(".", mark) for number in numbers.cpu().numpy()]
