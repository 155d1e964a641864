"""How all ranks learn that one has run out of memory, at no cost to a step that fits.

That rank cannot simply raise, since the others would wait for it in a collective. So it *sits out*: it makes no more
passes, but takes part in the collectives until the ranks next exchange their metrics. There all raise together.
Sharded ranks exchange their places in every pass, so they learn of it there.
"""

import traceback
import zlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from dtrain.cluster.local import Cluster

Phase = Literal["train", "valid"]

CANNOT_FOLLOW = "It happened on this rank, at a place where the others cannot be told."


class Shortage(NamedTuple):
    """A failed allocation."""

    step: int  # the number of steps that were done
    phase: Phase
    cause: str  # torch's message

    @classmethod
    def of(cls, error: BaseException, step: int, phase: Phase) -> "Shortage":
        return cls(step, phase, str(error).strip() or type(error).__name__)

    def __str__(self) -> str:
        subject = f"Step {self.step + 1:,}" if self.phase == "train" else f"The validation at step {self.step:,}"
        return f"{subject} ran out of memory"


class OutOfMemorySignal(Exception):
    """A rank has run out of memory. Every rank raises this, with the same `shortage`."""

    def __init__(self, shortage: Shortage) -> None:
        super().__init__(shortage.cause)
        self.shortage = shortage


def all_failed_alike(error: BaseException, cluster: Cluster) -> bool:
    """Whether every rank has failed at this place, so that none waits in a collective. It takes seconds if not."""
    lines = [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    return bool(cluster.try_barrier(f"out of memory {cluster.collectives} {zlib.crc32(repr(lines).encode())}"))


def raise_first(by_rank: Iterable[object]) -> None:
    """Raise OutOfMemorySignal for the earliest shortage among the ranks' values, if there is any."""
    if shortages := [value for value in by_rank if isinstance(value, Shortage)]:
        raise OutOfMemorySignal(min(shortages))
