"""How often each class was taken for each other."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CONFUSION = "confusion"  # as a metric's name

Pairs = Counter[tuple[int, int]]  # by true and by predicted class. Of thousands of classes, few pairs occur.


def count_pairs(labels: Tensor, guesses: Tensor, classes: int) -> Pairs:
    codes, counts = torch.unique(labels * classes + guesses, return_counts=True)
    return Counter({divmod(code, classes): n for code, n in zip(codes.tolist(), counts.tolist(), strict=True)})


class Confusion(NamedTuple):
    pairs: Pairs
    classes: int

    @classmethod
    def of(cls, parts: Iterable["Confusion"]) -> "Confusion":
        parts = list(parts)
        return cls(sum((part.pairs for part in parts), Counter()), max(part.classes for part in parts))

    def matrix(self, kept: list[int] | None = None) -> list[list[int]]:
        """Rows are the true classes. Those that are not `kept` share a last row and column."""
        kept = list(range(self.classes)) if kept is None else kept
        size, places = len(kept) + (len(kept) < self.classes), {label: place for place, label in enumerate(kept)}
        counts = [[0] * size for _ in range(size)]
        for (label, guess), count in self.pairs.items():
            counts[places.get(label, -1)][places.get(guess, -1)] += count
        return counts

    def most_confused(self, most: int) -> list[int]:
        """The classes to keep, in order, for a matrix of no more than so many rows."""
        if self.classes <= most:
            return list(range(self.classes))
        mistakes: NDArray[np.int64] = np.zeros(self.classes, np.int64)
        for (label, guess), count in self.pairs.items():
            if label != guess:
                mistakes[label] += count
                mistakes[guess] += count
        return sorted(np.argsort(-mistakes, kind="stable")[: most - 1].tolist())
