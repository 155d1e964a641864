"""The rules for keeping a run's checkpoints."""

import math

from dtrain.storage.tree import Info, Tree

MAX_OLDER = 4  # checkpoints that are kept from before the recent ones


def reasons_to_keep(tree: Tree, keep: int) -> dict[str, list[str]]:
    """The reasons for which each checkpoint is kept, by its name. The others may be deleted."""
    reasons: dict[str, list[str]] = {}

    def hold(info: Info | None, reason: str) -> None:
        if info:
            reasons.setdefault(info.name, []).append(reason)

    def hold_unless_held(info: Info | None, reason: str) -> None:
        if info:
            reasons.setdefault(info.name, [reason])

    def held() -> list[Info]:
        return [info for info in tree.infos if info.name in reasons]

    hold(tree.latest(), "latest")
    hold(tree.best(), "best")
    hold(tree.rollback_target, "being rolled back to")
    for info in tree.being_forked:
        hold(info, "being forked")
    for pin in (*tree.pins_along(), *tree.pins_along(spikes=True)):
        hold(tree.pinned(pin), f"before {', '.join(pin.causes)}")
    along = tree.along()
    for info in along[-keep:]:
        hold_unless_held(info, "recent")
    for info in _thinned_out(along, min(keep - 1, MAX_OLDER), keep):
        hold_unless_held(info, "older")
    for line, step in tree.tips:
        if end := tree.at(line, step):
            hold(end, f"branch left at {step:,}")
            hold_unless_held(tree.ancestor(end, end.best_step), f"best of the branch left at {step:,}")
        for pin in tree.pins_along(tree.route(line, step)):
            if not pin.recovered:
                hold_unless_held(tree.pinned(pin), f"before {', '.join(pin.causes)} on a branch")
    hold_unless_held(_best_of_all_branches(tree, reasons), "best of all branches")
    # A run that goes back to a checkpoint needs these two again.
    for info in held():
        hold_unless_held(tree.ancestor(info, info.fallback_step), f"on_nan's fallback from {info.step:,}")
    for info in held():
        hold_unless_held(tree.ancestor(info, info.best_step), f"best up to {info.step:,}")
    return reasons


def _best_of_all_branches(tree: Tree, held: dict[str, list[str]]) -> Info | None:
    """The checkpoint with the best score. A tie goes to one that is `held` anyway, and then to the earliest."""
    scored = [
        info
        for info in tree.infos
        if info.step > tree.scored_after and math.isfinite(info.valid.get(tree.metric, math.nan))
    ]
    return max(
        scored, key=lambda info: (tree.sign * info.valid[tree.metric], info.name in held, -info.step), default=None
    )


def _thinned_out(along: list[Info], count: int, keep: int) -> list[Info]:
    """Choose `count` of all but the last `keep` checkpoints, at distances that widen towards the past."""
    older = along[:-keep]
    while len(older) > count:
        steps = [0, *(info.step for info in older), along[-keep].step]
        now = along[-1].step
        # Drop the one whose loss leaves the shortest gap, for how long ago it lies.
        gaps = [(steps[i + 2] - steps[i]) / math.sqrt(now - steps[i + 1]) for i in range(len(older))]
        del older[gaps.index(min(gaps))]
    return older


def describe_kept(tree: Tree, keep: int) -> list[dict[str, object]]:
    """A row for each kept checkpoint, for `dtrain ctl` and the dashboard. Those that led to the present come first."""
    reasons = reasons_to_keep(tree, keep)
    along = tree.along()
    on_branches = sorted((info for info in tree.infos if info not in along), key=lambda info: (info.line, info.step))

    def branch_of(info: Info) -> int | None:
        if info in along:
            return None
        return next((step for line, step in tree.tips if info in tree.along(tree.route(line, step))), info.step)

    return [
        {
            "label": tree.label(info),
            "step": info.step,
            "line": info.line,
            "branch": branch_of(info),
            "score": info.valid.get(tree.metric),
            "size": info.size,
            "why": reasons[info.name],
        }
        for info in along + on_branches
        if info.name in reasons
    ]
