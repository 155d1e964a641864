"""Cutting a step into passes of like length, so that little of the work is padding."""

from collections.abc import Sequence

import numpy as np

from dtrain.data.order import Share

# The part of a step's padded size that one more pass has to save. Starting a pass costs a GPU more than a CPU.
GAIN_ON_CPU, GAIN_ON_GPU = 0.04, 0.2


def passes_by_length(lengths: Sequence[float], share: Share) -> list[list[int]]:
    """One rank's passes, as places among a step's samples.

    The sorted samples are cut into as many groups as passes are asked for, and then further wherever that saves
    enough. Each group is dealt out over the ranks, which so get like work, in the same number of passes.
    """
    sizes = np.asarray(lengths, np.float64)
    longest_first = np.argsort(-sizes, kind="stable")
    fewest = share.ranks * (2 if share.usual >= 2 * share.ranks * share.passes else 1)  # in a group
    groups = np.array_split(longest_first, max(1, min(share.passes, len(sizes) // fewest)))
    gain = GAIN_ON_CPU if share.on_cpu else GAIN_ON_GPU
    while True:
        savings, places = zip(*(_best_cut(sizes[group], fewest) for group in groups), strict=True)
        best = int(np.argmax(savings))
        if savings[best] <= gain * sum(len(group) * sizes[group[0]] for group in groups):
            break
        groups[best : best + 1] = np.split(groups[best], [places[best]])
    takers = max(1, min(share.ranks, len(sizes) * share.ranks // fewest))
    if share.rank >= takers:  # a short batch goes to fewer ranks
        return []
    own = set(longest_first[share.rank :: takers].tolist())
    return [[place for place in group.tolist() if place in own] for group in groups]


def _best_cut(sizes: np.ndarray, fewest: int) -> tuple[float, int]:
    """The most padding that a cut of these falling sizes saves, and where it is."""
    places = np.arange(fewest, len(sizes) - fewest + 1)
    if not len(places):
        return 0, 0
    savings = (len(sizes) - places) * (sizes[0] - sizes[places])
    return float(savings.max()), int(places[savings.argmax()])
