"""What a classifier gets wrong in a validation: its confusion matrix, and the samples that it does worst on."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate, groupby
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator, class_names, classifies, ignored_label
from dtrain.link.messages import MAX_CLASSES, Message, encode
from dtrain.metrics import criteria
from dtrain.metrics.confusion import Confusion, count_pairs
from dtrain.metrics.meter import MAX_WAITING
from dtrain.metrics.named import whole_labels
from dtrain.reporting import exhibits
from dtrain.utils import nests

WORST = 8  # samples in the table
MAX_NUMBERS = 12  # of a sample that is shown as a row
FREE_TABLES = 10  # of each start. Later ones are spaced out by the next two.
TABLE_SECONDS = 10.0
TABLE_BYTES_A_SECOND = 1000
_MATRIX, _WORST_SAMPLES = "The confusion matrix", "The table of the worst samples"


class BadSample(NamedTuple):
    probability: float  # that the model gave to the true class
    label: int
    guess: int
    inputs: Tensor | None


class Findings(NamedTuple):
    confusion: Confusion
    worst: list[BadSample]

    @classmethod
    def of(cls, parts: Sequence["Findings"]) -> "Findings":
        return cls(Confusion.of(part.confusion for part in parts), _worst([s for part in parts for s in part.worst]))


def _worst(samples: list[BadSample]) -> list[BadSample]:
    return sorted(samples, key=lambda sample: sample[:3])[:WORST]


class Misclassified:
    """Collects one rank's, over one set. Many small batches are looked at together, as the Meter does.

    Unless the matrix is `asked` for as a metric, an output that is not one label for each sample is passed over.
    """

    def __init__(self, estimator: Estimator, asked: bool, with_samples: bool) -> None:
        self._estimator, self._asked, self._with_samples = estimator, asked, with_samples
        self._waiting: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._waiting_size = 0
        self._found = Findings(Confusion(Counter(), 0), [])

    def add(self, batch: Any, samples: int, output: Any, target: Any) -> None:
        if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.ndim):
            return
        by_sample = output.ndim <= 2 and len(output) == samples and target.numel() in (samples, output.numel())
        if self._asked or (by_sample and classifies(self._estimator, output)):
            inputs = _inputs(batch, samples) if by_sample and self._with_samples else None
            self._waiting.append((output.clone(), target, inputs))  # under CUDA graphs, the next pass overwrites it
            self._waiting_size += output.numel() + (0 if inputs is None else inputs.numel() // 16)
            if self._waiting_size > MAX_WAITING:
                self._look_at_waiting()

    def _look_at_waiting(self) -> None:
        for _, alike in groupby(self._waiting, lambda entry: (entry[0].shape[1:], entry[1].shape[1:])):
            outputs, targets, inputs = zip(*alike, strict=True)
            with nullcontext() if self._asked else log.display_only(_MATRIX):
                self._look_at(torch.cat(outputs), torch.cat(targets), inputs, list(map(len, outputs)))
        self._waiting, self._waiting_size = [], 0

    def _look_at(self, output: Tensor, target: Tensor, inputs: Sequence[Tensor | None], sizes: list[int]) -> None:
        estimator, classes = self._estimator, max(2, output.shape[1] if output.ndim > 1 else 0)
        guesses = torch.as_tensor(estimator.pred(output)).long().flatten()
        try:
            if len(guesses) == output.numel() and output.ndim > 1 and output.shape[1] > 1:
                raise ConfigError("metrics = confusion: it needs one label at a time, and the model gives several.")
            labels = whole_labels(output, target, len(guesses)).flatten()
        except ConfigError:  # a step of the user's may give targets of any meaning
            if self._asked:
                raise
            return
        counted = (labels != ignored_label(estimator)) & (labels >= 0) & (labels < classes)
        counted &= (guesses >= 0) & (guesses < classes)
        worst = []
        if self._with_samples and len(labels) == len(output):
            with log.display_only(_WORST_SAMPLES):
                chances = criteria.probabilities(estimator.loss_function, output.reshape(len(output), -1).float())
                chances = chances.gather(1, (labels * counted)[:, None])[:, 0].nan_to_num().masked_fill(~counted, 2)
                ends = list(accumulate(sizes))
                for row in chances.topk(min(WORST, int(counted.sum())), largest=False).indices.tolist():
                    batch, end = next((batch, end) for batch, end in zip(inputs, ends, strict=True) if row < end)
                    sample = None if batch is None else batch[row - end].to("cpu", torch.float32, copy=True)
                    worst.append(BadSample(float(chances[row]), int(labels[row]), int(guesses[row]), sample))
        confusion = Confusion(count_pairs(labels[counted], guesses[counted], classes), classes)
        self._found = Findings.of([self._found, Findings(confusion, worst)])

    def findings(self) -> Findings:
        self._look_at_waiting()
        return self._found


def _inputs(batch: Any, samples: int) -> Tensor | None:
    """The batch's largest tensor with a row for each sample."""
    rows = (t for t in nests.tensors(batch) if t.ndim > 1 and len(t) == samples and t.layout is torch.strided)
    return max(rows, key=Tensor.numel, default=None)


class MisclassifiedMessages:
    """Words findings for the journal. Owns the spacing of the tables, which cost far more than the matrices."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator, self._tables, self._next_table = estimator, 0, 0.0

    @property
    def table_due(self) -> bool:
        return self._tables < FREE_TABLES or monotonic() >= self._next_table

    def of(self, findings: Findings) -> list[Message]:
        confusion, worst = findings
        if not confusion.pairs:
            return []
        messages: list[Message] = []
        with log.display_only(_MATRIX):
            names, kept = class_names(self._estimator, confusion.classes), confusion.most_confused(MAX_CLASSES)
            classes = [names[label][:100] for label in kept]
            if len(kept) < confusion.classes:
                classes.append("(others)")
            messages.append({"t": "confusion", "classes": classes, "counts": confusion.matrix(kept)})
        if worst:
            with log.display_only(_WORST_SAMPLES):
                messages.append(self._table(worst, class_names(self._estimator, confusion.classes)))
        return messages

    def _table(self, worst: list[BadSample], names: Sequence[str]) -> Message:
        rows = ([self._shown(s.inputs), names[s.label], names[s.guess], float(f"{s.probability:.3g}")] for s in worst)
        table = exhibits.table("worst validation samples", ["sample", "true", "predicted", "p(true)"], rows)
        self._tables += 1
        self._next_table = monotonic() + max(TABLE_SECONDS, len(encode("", **table)) / TABLE_BYTES_A_SECOND)
        return table

    def _shown(self, sample: Tensor | None) -> Any:
        """A picture, or the first of its numbers, as they were before the data's `normalize`."""
        if sample is None:
            return ""
        about, normalize = self._estimator.data.about, self._estimator.data.normalize
        if normalize is not None and normalize.mean.numel() in (1, len(sample)):
            sample = normalize.undo(sample[None])[0]
        if sample.ndim == 3 and len(sample) in (1, 3):
            return (sample - sample.min()) / (sample.max() - sample.min())
        numbers = [f"{round(n, 4) + 0.0:g}" for n in sample.flatten()[:MAX_NUMBERS].tolist()]
        if about.inputs and len(about.inputs) == sample.numel():
            numbers = [f"{name} {number}" for name, number in zip(about.inputs, numbers, strict=False)]
        return ", ".join(numbers + ["..."] * (sample.numel() > MAX_NUMBERS))
