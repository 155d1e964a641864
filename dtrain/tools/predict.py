"""A model's answers, as a CSV file beside the columns of its input."""

import csv
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, class_names, classifies
from dtrain.metrics import criteria
from dtrain.tools import samples
from dtrain.tools.answers import Answerer, Predictions
from dtrain.tools.output import drafted
from dtrain.utils.spreadsheet import inert

MAX_CLASS_COLUMNS = 100
MAX_FLATTENED = 1000  # columns for an output of several dimensions

# The first line of a file of predictions has the columns that this adds.
_SIGNATURE = rb"\A(index[,\r]|path[,\r]|[^\n]*(label.(model_)*score|prediction|output0))"

_AS_TENSORS = 'In Python, dt.Trainer(App, model_dir=RUN).predict("test") returns tensors, for any split or for samples.'
CellsByColumn = dict[str, list[str]]


def predict(estimator: Estimator, answer: Answerer, source: Path | str, output: Path) -> Path:
    """Write a row for each sample of a file, a folder or a split given by name, in order and a batch at a time."""
    path, output = None if isinstance(source, str) else source.expanduser(), output.expanduser()
    read = samples.of_source(estimator, path) if path else samples.of_split(estimator, str(source))
    csv_file, done = read.csv_file, 0
    for taken in (path, csv_file and csv_file.path, *(v for v in estimator.ctx.values() if isinstance(v, Path))):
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
        for rows, batch in read.batches:
            found = answer(batch, len(rows))
            targets = _targets(estimator, found.target, len(rows))
            added = targets | _columns(estimator, found.output, len(rows), mark)
            if targets and answer.plain:
                added["loss"] = _losses(answer, found, mark)
            if not done:
                names = list(added)
                writer.writerow(map(inert, [*read.names, *_unused(names, read.names)]))
            if strays := added.keys() - {*names, "target", "loss"}:
                raise ConfigError(f"The model gives {min(strays)} for some samples only. {_AS_TENSORS}")
            answers = zip(*(added.get(name, [""] * len(rows)) for name in names), strict=True)
            writer.writerows([*map(inert, row), *cells] for row, cells in zip(rows, answers, strict=True))
            done += len(rows)
        if not done:
            raise ConfigError(f"input = {source}: it holds no rows or images to predict from.")
    log.std.info("%s predictions are in %s", f"{done:,}", output)
    return output


def _unused(names: list[str], taken: Sequence[str]) -> list[str]:
    while {name.casefold() for name in names} & {name.casefold() for name in taken}:
        names = [f"model_{name}" for name in names]
    return names


def _targets(estimator: Estimator, target: Any, count: int) -> CellsByColumn:
    if not (isinstance(target, Tensor) and target.shape[:1] == (target.numel(),) == (count,)):
        return {}
    classes, values = estimator.data.classes or [], target.flatten().tolist()
    return {"target": [inert(str(classes[int(v)] if v in range(len(classes)) else v)) for v in values]}


def _losses(answer: Answerer, found: Predictions, mark: str) -> list[str]:
    try:
        return _texts(answer.by_criterion(found.output, found.target, len(found.target)).float(), mark)
    except (ValueError, RuntimeError, LookupError):  # a test split may have ids where the targets would be
        return [""] * len(found.target)


def _columns(estimator: Estimator, output: Any, count: int, mark: str) -> CellsByColumn:
    if isinstance(output, Mapping | tuple | list):  # several outputs are written as they are
        named = output.items() if isinstance(output, Mapping) else ((f"output{i}", o) for i, o in enumerate(output))
        tensors = {str(name): _as_rows(value, count) for name, value in named if value is not None}
        return {key: texts for name, value in tensors.items() for key, texts in _values(name, value, mark).items()}
    values = _as_rows(output, count)
    if values.ndim > 2 or not classifies(estimator, values):
        return _values("prediction", values, mark)
    scores = criteria.probabilities(estimator.loss_function, values)
    classes = class_names(estimator, scores.shape[1])
    labels = estimator.pred(output).long().reshape(count)
    columns = {
        "label": [inert(classes[label]) for label in labels.tolist()],
        "score": _texts(scores.gather(1, labels[:, None])[:, 0], mark),
    }
    if len(classes) <= MAX_CLASS_COLUMNS:
        columns |= {f"score_{name}": _texts(column, mark) for name, column in zip(classes, scores.T, strict=False)}
    return columns


def _as_rows(output: Any, count: int) -> Tensor:
    """With two dimensions or more."""
    is_rows = isinstance(output, Tensor) and output.shape[:1] == (count,)
    if not is_rows or (output.ndim > 2 and output.shape[1:].numel() > MAX_FLATTENED):
        found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        limit = f"up to {MAX_FLATTENED:,} " * is_rows
        raise ConfigError(
            f"predict writes a row of {limit}numbers for each sample, and the model gave {found} for {count} samples."
            f" {_AS_TENSORS}"
        )
    return (output[:, None] if output.ndim == 1 else output).to(torch.promote_types(output.dtype, torch.float32))


def _values(name: str, values: Tensor, mark: str) -> CellsByColumn:
    """Each column is named by its place in a sample's output."""
    places = product(*map(range, values.shape[1:])) if values.shape[1:].numel() > 1 else [()]
    names = ["_".join([name, *map(str, place)]) for place in places]
    return {name: _texts(column, mark) for name, column in zip(names, values.flatten(1).T, strict=True)}


def _texts(numbers: Tensor, mark: str) -> list[str]:
    """With the fewest digits that give each number back."""
    return [str(number).replace(".", mark) for number in numbers.cpu().numpy()]
