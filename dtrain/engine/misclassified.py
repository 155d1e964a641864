"""A classifier's mistakes in a validation: its confusion matrix, and the samples that it does worst on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain import log
from dtrain.data.splits.base import Split
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, class_names, classifies, ignored_label
from dtrain.link.messages import MAX_CLASSES, Message, encode
from dtrain.metrics import criteria
from dtrain.metrics.confusion import Confusion, count_pairs
from dtrain.metrics.meter import MAX_PENDING_ELEMENTS
from dtrain.metrics.named import hard_labels
from dtrain.reporting import exhibits
from dtrain.utils import nests

MAX_WORST_SAMPLES = 8  # in the table
MAX_SHOWN_NUMBERS = 12  # of a sample that is no image
MAX_CLASS_NAME = 100  # characters
INPUT_DISCOUNT = 16  # so many numbers of a buffered input count as one of an output

# The first tables of each start are sent at every validation. Later ones are limited by the time and by their size.
UNTHROTTLED_TABLES = 10
TABLE_SECONDS = 10.0
TABLE_BYTES_PER_SECOND = 1000

# How warnings name the two displays.
_MATRIX = "The confusion matrix"
_WORST_SAMPLES = "The table of the worst samples"

Column = tuple[str, Sequence[Any]]  # of a table: its heading and its cells


class BadSample(NamedTuple):
    """A validation sample that the model does badly on."""

    probability: float  # that the model gave to the true class
    label: int
    prediction: int
    inputs: Tensor | None
    index_in_set: int | None  # while one rank collects, its position among that rank's samples


class _Pass(NamedTuple):
    """A pass that waits in the buffer."""

    output: Tensor
    target: Tensor
    inputs: Tensor | None
    start: int | None  # the position of its first sample among this rank's, if the output has a row for each


class Misclassifications(NamedTuple):
    """A confusion matrix and the worst samples, over some part of a validation set."""

    confusion: Confusion
    worst: list[BadSample]

    @classmethod
    def merge(cls, parts: Sequence["Misclassifications"]) -> "Misclassifications":
        """Merge the results of several batches or ranks."""
        confusion = Confusion.merge(part.confusion for part in parts)
        samples = [sample for part in parts for sample in part.worst]
        samples.sort(key=lambda sample: (sample.probability, sample.label, sample.prediction))
        return cls(confusion, samples[:MAX_WORST_SAMPLES])


class MisclassificationCollector:
    """Collects one rank's confusion matrix and worst samples, over one validation set.

    Small batches are buffered and processed together, as the Meter does. Unless the matrix is `required` as a metric,
    an output that is not one label for each sample is skipped.
    """

    def __init__(self, estimator: Estimator, split: Split, required: bool, with_samples: bool) -> None:
        self._estimator = estimator
        self._split = split
        self._required = required
        self._with_samples = with_samples
        self._buffer: list[_Pass] = []
        self._samples_seen = 0
        self._buffered_numbers = 0
        self._result = Misclassifications(Confusion(Counter(), 0), [])

    def skip(self, samples: int) -> None:
        """Pass over a batch of so many samples."""
        self._samples_seen += samples

    def add(self, batch: Any, samples: int, output: Any, target: Any) -> None:
        """Count a batch of so many `samples`, if its output is a classifier's."""
        start = self._samples_seen
        self._samples_seen += samples
        if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim):
            return
        row_per_sample = output.ndim <= 2 and len(output) == samples and target.numel() in (samples, output.numel())
        if self._required or (row_per_sample and classifies(self._estimator, output)):
            inputs = _find_inputs(batch, samples) if row_per_sample and self._with_samples else None
            output = output.clone()  # under CUDA graphs, the next pass overwrites it
            self._buffer.append(_Pass(output, target, inputs, start if row_per_sample else None))
            self._buffered_numbers += output.numel()
            if inputs is not None:
                self._buffered_numbers += inputs.numel() // INPUT_DISCOUNT
            if self._buffered_numbers > MAX_PENDING_ELEMENTS:
                self._flush()

    def _flush(self) -> None:
        for _, same_shape in groupby(self._buffer, lambda entry: (entry.output.shape[1:], entry.target.shape[1:])):
            with nullcontext() if self._required else log.display_only(_MATRIX):
                self._count(list(same_shape))
        self._buffer = []
        self._buffered_numbers = 0

    def _count(self, passes: Sequence[_Pass]) -> None:
        """Add passes of like shape to the result."""
        output = torch.cat([entry.output for entry in passes])
        target = torch.cat([entry.target for entry in passes])
        estimator = self._estimator
        columns = output.shape[1] if output.ndim > 1 else 0
        classes = max(2, columns)
        predictions = torch.as_tensor(estimator.pred(output)).long().flatten()
        try:
            if columns > 1 and len(predictions) == output.numel():
                raise ConfigError("metrics = confusion: it needs one label at a time, and the model gives several.")
            labels = hard_labels(output, target, len(predictions)).flatten()
        except ConfigError:  # a step of the user's may give targets of any meaning
            if self._required:
                raise
            return
        counted = (labels != ignored_label(estimator)) & (labels >= 0) & (labels < classes)
        counted &= (predictions >= 0) & (predictions < classes)
        worst = []
        if self._with_samples and len(labels) == len(output):
            with log.display_only(_WORST_SAMPLES):
                probabilities = self._true_class_probabilities(output, labels, counted)
                count = min(MAX_WORST_SAMPLES, int(counted.sum()))
                for row in probabilities.topk(count, largest=False).indices.tolist():
                    outcome = float(probabilities[row]), int(labels[row]), int(predictions[row])
                    worst.append(BadSample(*outcome, *_input_and_position(passes, row)))
        confusion = Confusion(count_pairs(labels[counted], predictions[counted], classes), classes)
        self._result = Misclassifications.merge([self._result, Misclassifications(confusion, worst)])

    def _true_class_probabilities(self, output: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
        """The probability of each sample's label. A sample that is not `counted` gets 2, so that it is never worst."""
        estimator = self._estimator
        by_class = criteria.probabilities(estimator.loss_function, output.reshape(len(output), -1).float())
        safe_labels = labels.masked_fill(~counted, 0)
        return by_class.gather(1, safe_labels[:, None])[:, 0].nan_to_num().masked_fill(~counted, 2)

    def result(self) -> Misclassifications:
        """The confusion matrix and the worst samples of all batches so far."""
        self._flush()
        confusion, worst = self._result
        indices = self._split.indices_in_order() if worst else None

        def index_at(position: int | None) -> int | None:
            if position is None or indices is None or len(indices) != self._samples_seen:
                return None
            return int(indices[position])

        indexed = [sample._replace(index_in_set=index_at(sample.index_in_set)) for sample in worst]
        return Misclassifications(confusion, indexed)


def _input_and_position(passes: Sequence[_Pass], row: int) -> tuple[Tensor | None, int | None]:
    """A CPU copy of the input at `row` of the concatenated passes, if it was kept, and the sample's position."""
    for entry in passes:
        if row < len(entry.output):
            break
        row -= len(entry.output)
    inputs = None if entry.inputs is None else entry.inputs[row].to("cpu", torch.float32, copy=True)
    return inputs, None if entry.start is None else entry.start + row


def _find_inputs(batch: Any, samples: int) -> Tensor | None:
    """The batch's largest tensor with a row for each sample."""
    candidates = (
        tensor
        for tensor in nests.tensors(batch)
        if tensor.ndim > 1 and len(tensor) == samples and tensor.layout is torch.strided
    )
    return max(candidates, key=Tensor.numel, default=None)


class MisclassificationReporter:
    """Makes journal messages of a validation's mistakes. It throttles the tables, which are large."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator
        self._tables_sent = 0
        self._next_table_time = 0.0

    @property
    def table_due(self) -> bool:
        """Whether the next validation should collect its worst samples."""
        return self._tables_sent < UNTHROTTLED_TABLES or monotonic() >= self._next_table_time

    def to_messages(self, misclassifications: Misclassifications) -> list[Message]:
        """The messages with the confusion matrix and, if samples were collected, the table of the worst."""
        confusion, worst = misclassifications
        if not confusion.pairs:
            return []
        messages: list[Message] = []
        with log.display_only(_MATRIX):
            names = class_names(self._estimator, confusion.classes)
            kept = confusion.most_confused(MAX_CLASSES)
            classes = [names[label][:MAX_CLASS_NAME] for label in kept]
            matrix: Message = {"t": "confusion", "classes": classes, "counts": confusion.matrix(kept)}
            if len(kept) < confusion.classes:
                matrix |= {"classes": [*classes, "(others)"], "wrong_among_others": confusion.mistakes_outside(kept)}
            messages.append(matrix)
        if worst:
            with log.display_only(_WORST_SAMPLES):
                messages.append(self._worst_samples_table(worst, class_names(self._estimator, confusion.classes)))
        return messages

    def _worst_samples_table(self, worst: list[BadSample], names: Sequence[str]) -> Message:
        outcome: list[Column] = [
            ("true", [names[sample.label] for sample in worst]),
            ("predicted", [names[sample.prediction] for sample in worst]),
            ("p(true)", [float(f"{sample.probability:.3g}") for sample in worst]),
        ]
        indices = [sample.index_in_set for sample in worst if sample.index_in_set is not None]
        has_indices = len(indices) == len(worst)
        source_rows = self._estimator.data.valid.source_rows
        columns: list[Column]
        if has_indices and source_rows:
            source = source_rows(indices)
            columns = [("row", source.labels), *outcome, *source.columns.items()]
        else:
            columns = [("sample", [self._sample_cell(sample.inputs) for sample in worst]), *outcome]
            if has_indices:
                columns.append(("index", indices))
        headings, cells = zip(*columns, strict=True)
        table = exhibits.table_message("worst validation samples", headings, zip(*cells, strict=True))
        self._tables_sent += 1
        self._next_table_time = monotonic() + max(TABLE_SECONDS, len(encode("", **table)) / TABLE_BYTES_PER_SECOND)
        return table

    def _sample_cell(self, sample: Tensor | None) -> Any:
        """A sample as an image, or else as its first numbers, as it was before the data's `normalize`."""
        if sample is None:
            return ""
        normalize = self._estimator.data.normalize
        if normalize is not None and normalize.mean.numel() in (1, len(sample)):
            sample = normalize.undo(sample[None])[0]
        if sample.ndim == 3 and len(sample) in (1, 3):
            return (sample - sample.min()) / (sample.max() - sample.min())
        # Adding 0.0 turns -0.0 into 0.0.
        cells = [f"{round(number, 4) + 0.0:g}" for number in sample.flatten()[:MAX_SHOWN_NUMBERS].tolist()]
        input_names = self._estimator.data.about.inputs
        if input_names and len(input_names) == sample.numel():
            cells = [f"{name} {cell}" for name, cell in zip(input_names, cells, strict=False)]
        if sample.numel() > MAX_SHOWN_NUMBERS:
            cells.append("...")
        return ", ".join(cells)
