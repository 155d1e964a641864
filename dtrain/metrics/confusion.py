"""The confusion matrix: how often each class was predicted for each true class."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONFUSION = "confusion"  # as a metric's name

Pairs = Counter[tuple[int, int]]  # by true and by predicted class. Of thousands of classes, few pairs occur.


def count_pairs(labels: Tensor, predictions: Tensor, classes: int) -> Pairs:
    """Count how often each pair of a true and a predicted class occurs."""
    codes, counts = torch.unique(labels * classes + predictions, return_counts=True)
    return Counter({divmod(code, classes): n for code, n in zip(codes.tolist(), counts.tolist(), strict=True)})


class Confusion(NamedTuple):
    """A sparse confusion matrix."""

    pairs: Pairs
    classes: int

    @classmethod
    def merge(cls, parts: Iterable["Confusion"]) -> "Confusion":
        """Add up the matrices of several batches or ranks."""
        parts = list(parts)
        return cls(sum((part.pairs for part in parts), Counter()), max(part.classes for part in parts))

    def matrix(self, kept: list[int] | None = None) -> list[list[int]]:
        """The dense matrix, with a row for each true class. Those not `kept` share a last row and column."""
        kept = list(range(self.classes)) if kept is None else kept
        size = len(kept) + 1 if len(kept) < self.classes else len(kept)
        index_of = {label: index for index, label in enumerate(kept)}
        counts = [[0] * size for _ in range(size)]
        for (label, prediction), count in self.pairs.items():
            counts[index_of.get(label, -1)][index_of.get(prediction, -1)] += count
        return counts

    def mistakes_outside(self, kept: list[int]) -> int:
        """How often a class that is not `kept` was taken for another such. The matrix has those on its diagonal."""
        shown = set(kept)
        return sum(count for pair, count in self.pairs.items() if pair[0] != pair[1] and shown.isdisjoint(pair))

    def most_confused(self, max_rows: int) -> list[int]:
        """The classes to keep, in order, for a matrix of at most `max_rows`: those with the most mistakes."""
        if self.classes <= max_rows:
            return list(range(self.classes))
        mistakes: NDArray[np.int64] = np.zeros(self.classes, np.int64)
        for (label, prediction), count in self.pairs.items():
            if label != prediction:
                mistakes[label] += count
                mistakes[prediction] += count
        return sorted(np.argsort(-mistakes, kind="stable")[: max_rows - 1].tolist())
