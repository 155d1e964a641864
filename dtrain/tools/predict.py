"""A model's predictions, as a CSV file beside the columns of its input."""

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
from dtrain.tools.inference import Predictions, Predictor
from dtrain.tools.output import drafted
from dtrain.utils.libraries import is_data_frame
from dtrain.utils.spreadsheet import escape_csv_formula

MAX_CLASS_COLUMNS = 100  # with more classes than this, they get no column each
MAX_FLATTENED_COLUMNS = 1000  # for an output of several dimensions

# The first line of a file of predictions has the columns that this adds.
_SIGNATURE = rb"\A(index[,\r]|path[,\r]|[^\n]*(label.(model_)*score|prediction|output0))"

_TENSORS_ADVICE = (
    'In Python, dt.Trainer(App, model_dir=RUN).predict("test") returns tensors, for any split or for samples.'
)
CellsByColumn = dict[str, list[str]]


def predict(estimator: Estimator, predictor: Predictor, source: Any, output: Path) -> Path:
    """Write a row for each sample, in order and a batch at a time.

    `source` is a Path, a DataFrame, a split's name, or anything that a split can be given as.
    """
    input_path = source.expanduser() if isinstance(source, Path) else None
    output = output.expanduser()
    read = samples.from_file if input_path or is_data_frame(source) else samples.from_samples
    inputs = read(estimator, input_path or source)
    table = inputs.table
    setting_paths = [value for value in estimator.ctx.values() if isinstance(value, Path)]
    _refuse_overwriting_input(output, [input_path, table.path if table else None, *setting_paths])
    # The file is written as its input was, so that the same spreadsheet opens it.
    delimiter = table.delimiter if table else ","
    decimal_mark = table.decimal if table and table.decimal else "."
    written = 0
    with (
        drafted(output, _SIGNATURE) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        closing(inputs.batches),
    ):
        writer = csv.writer(file, delimiter=delimiter)
        for input_rows, batch in inputs.batches:
            count = len(input_rows)
            columns = _predict_columns(estimator, predictor, batch, count, decimal_mark)
            if not written:  # the first batch decides the columns
                names = list(columns)
                writer.writerow(
                    map(escape_csv_formula, [*inputs.column_names, *_unique_names(names, inputs.column_names)])
                )
            if unexpected := columns.keys() - {*names, "target", "loss"}:
                raise ConfigError(f"The model gives {min(unexpected)} for some samples only. {_TENSORS_ADVICE}")
            new_rows = zip(*(columns.get(name, [""] * count) for name in names), strict=True)
            writer.writerows(
                [*map(escape_csv_formula, row), *cells] for row, cells in zip(input_rows, new_rows, strict=True)
            )
            written += count
        if not written:
            name = source if isinstance(source, str | Path) else type(source).__name__
            raise ConfigError(f"input = {name}: it holds no rows or images to predict from.")
    log.std.info("%s predictions are in %s", f"{written:,}", output)
    return output


def _refuse_overwriting_input(output: Path, input_paths: Sequence[Path | None]) -> None:
    for path in input_paths:
        if path and path.is_file() and output.exists() and output.samefile(path):
            raise ConfigError(f"output = {output}: that would replace the input {path}. Choose another name.")


def _unique_names(names: list[str], taken: Sequence[str]) -> list[str]:
    """The names, all prefixed with model_ as often as it takes for none to be among those `taken`."""
    while {name.casefold() for name in names} & {name.casefold() for name in taken}:
        names = [f"model_{name}" for name in names]
    return names


def _predict_columns(
    estimator: Estimator, predictor: Predictor, batch: Any, count: int, decimal_mark: str
) -> CellsByColumn:
    """Run the model on a batch of `count` samples, and return the columns that are added to their rows."""
    predictions = predictor(batch, count)
    targets = _target_column(estimator, predictions.target, count)
    columns = targets | _output_columns(estimator, predictions.output, count, decimal_mark)
    if targets and predictor.has_default_steps:
        columns["loss"] = _loss_cells(predictor, predictions, decimal_mark)
    return columns


def _target_column(estimator: Estimator, target: Any, count: int) -> CellsByColumn:
    """The column "target", with classes by their names. There is none unless each sample's target is one number."""
    if not (isinstance(target, Tensor) and target.shape[:1] == (count,) and target.numel() == count):
        return {}
    classes = estimator.data.classes or []
    labels = [classes[int(value)] if value in range(len(classes)) else value for value in target.flatten().tolist()]
    return {"target": [escape_csv_formula(str(label)) for label in labels]}


def _loss_cells(predictor: Predictor, predictions: Predictions, decimal_mark: str) -> list[str]:
    count = len(predictions.target)
    try:
        losses = predictor.criterion_losses(predictions.output, predictions.target, count)
        return _format_numbers(losses.float(), decimal_mark)
    except (ValueError, RuntimeError, LookupError):  # a test split may have ids where the targets would be
        return [""] * count


def _output_columns(estimator: Estimator, output: Any, count: int, decimal_mark: str) -> CellsByColumn:
    """A classifier's label and scores, a text, or else a column for each number of a sample's output."""
    if isinstance(output, list) and len(output) == count and all(isinstance(item, str) for item in output):
        return {"prediction": list(map(escape_csv_formula, output))}
    if isinstance(output, Mapping | tuple | list):
        return _multi_output_columns(output, count, decimal_mark)
    values = _as_rows(output, count)
    if values.ndim > 2 or not classifies(estimator, values):
        return _number_columns("prediction", values, decimal_mark)
    scores = criteria.probabilities(estimator.loss_function, values)
    classes = class_names(estimator, scores.shape[1])
    labels = estimator.pred(output).long().reshape(count)
    columns = {
        "label": [escape_csv_formula(classes[label]) for label in labels.tolist()],
        "score": _format_numbers(scores.gather(1, labels[:, None])[:, 0], decimal_mark),
    }
    if len(classes) <= MAX_CLASS_COLUMNS:
        for name, class_scores in zip(classes, scores.T, strict=False):
            columns[f"score_{name}"] = _format_numbers(class_scores, decimal_mark)
    return columns


def _multi_output_columns(outputs: Mapping[Any, Any] | Sequence[Any], count: int, decimal_mark: str) -> CellsByColumn:
    """The columns of a model with several outputs, which are written as they are."""
    if not isinstance(outputs, Mapping):
        outputs = {f"output{index}": output for index, output in enumerate(outputs)}
    tensors = {str(name): _as_rows(output, count) for name, output in outputs.items() if output is not None}
    columns: CellsByColumn = {}
    for name, values in tensors.items():
        columns |= _number_columns(name, values, decimal_mark)
    return columns


def _as_rows(output: Any, count: int) -> Tensor:
    """An output with two dimensions or more, in at least float32. Raises ConfigError if it does not fit in rows."""
    has_row_per_sample = isinstance(output, Tensor) and output.shape[:1] == (count,)
    is_too_wide = has_row_per_sample and output.ndim > 2 and output.shape[1:].numel() > MAX_FLATTENED_COLUMNS
    if not has_row_per_sample or is_too_wide:
        found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        limit = f"up to {MAX_FLATTENED_COLUMNS:,} " if is_too_wide else ""
        raise ConfigError(
            f"predict writes a row of {limit}numbers for each sample, and the model gave {found} for {count} samples."
            f" {_TENSORS_ADVICE}"
        )
    rows = output[:, None] if output.ndim == 1 else output
    return rows.to(torch.promote_types(output.dtype, torch.float32))


def _number_columns(prefix: str, values: Tensor, decimal_mark: str) -> CellsByColumn:
    """A column for each number of a sample's output. If there are several, each is named by its index."""
    sample_shape = values.shape[1:]
    indices = product(*map(range, sample_shape)) if sample_shape.numel() > 1 else [()]
    names = ["_".join([prefix, *map(str, index)]) for index in indices]
    columns = values.flatten(1).T
    return {name: _format_numbers(column, decimal_mark) for name, column in zip(names, columns, strict=True)}


def _format_numbers(numbers: Tensor, decimal_mark: str) -> list[str]:
    """Each number as text, with the fewest digits that give it back."""
    return [str(number).replace(".", decimal_mark) for number in numbers.cpu().numpy()]
