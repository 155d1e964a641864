"""Cutting a step into passes of like length, so that little of the work is padding."""

from collections.abc import Sequence

import numpy as np

from dtrain.data.order import RankShare

# The fraction of a step's padded size that one more pass has to save. Starting a pass costs a GPU more than a CPU.
MIN_SAVING_ON_CPU = 0.04
MIN_SAVING_ON_GPU = 0.2
# The passes that those savings make of evenly spread lengths.
USUAL_PASSES_ON_CPU = 4
USUAL_PASSES_ON_GPU = 2


def passes_by_length(lengths: Sequence[float], share: RankShare) -> list[list[int]]:
    """Return one rank's passes, each as a list of positions among a step's samples.

    The sorted samples are cut into as many groups as passes are asked for, and then further wherever that saves
    enough. Each group is dealt out over the ranks, which so get like work, in the same number of passes.
    """
    sizes = np.asarray(lengths, np.float64)
    longest_first = np.argsort(-sizes, kind="stable")
    min_pass_size = 2 if share.full_size >= 2 * share.ranks * share.passes else 1
    min_group_size = share.ranks * min_pass_size
    groups = np.array_split(longest_first, max(1, min(share.passes, len(sizes) // min_group_size)))
    min_saving = MIN_SAVING_ON_CPU if share.on_cpu else MIN_SAVING_ON_GPU
    while True:
        savings, cuts = zip(*(_best_cut(sizes[group], min_group_size) for group in groups), strict=True)
        best = int(np.argmax(savings))
        padded_size = sum(len(group) * sizes[group[0]] for group in groups)
        if savings[best] <= min_saving * padded_size:
            break
        groups[best : best + 1] = np.split(groups[best], [cuts[best]])

    active_ranks = max(1, min(share.ranks, len(sizes) // min_pass_size))  # a short batch goes to fewer ranks
    if share.rank >= active_ranks:
        return []
    rank_positions = set(longest_first[share.rank :: active_ranks].tolist())
    return [[position for position in group.tolist() if position in rank_positions] for group in groups]


def own_passes_by_length(lengths: Sequence[float], step_samples: int, share: RankShare) -> list[list[int]]:
    """Return the passes of a rank that knows only its own samples' lengths, each as a list of positions among these.

    The number of passes does not depend on the lengths, so that all ranks make as many.
    """
    least = len(share.pass_ranges(step_samples))
    if not least:
        return []
    sizes = np.asarray(lengths, np.float64)
    usual = USUAL_PASSES_ON_CPU if share.on_cpu else USUAL_PASSES_ON_GPU
    affordable = step_samples // (share.ranks * share.passes) * share.passes // 2  # with two samples in each
    groups = np.array_split(np.argsort(-sizes, kind="stable"), max(least, min(usual, affordable)))
    return [group.tolist() for group in groups]


def _best_cut(sizes: np.ndarray, min_group_size: int) -> tuple[float, int]:
    """Return the most padding that one cut of these descending sizes saves, and the position of that cut."""
    cuts = np.arange(min_group_size, len(sizes) - min_group_size + 1)
    if not len(cuts):
        return 0, 0
    savings = (len(sizes) - cuts) * (sizes[0] - sizes[cuts])
    return float(savings.max()), int(cuts[savings.argmax()])
