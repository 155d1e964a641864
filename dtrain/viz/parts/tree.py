"""A run as a tree: its line, the branches that it left, and its forks."""

from collections.abc import Iterable

from dtrain.viz import templates
from dtrain.viz.parts.forks import describe_fork, parent_folder
from dtrain.viz.parts.lanes import lay_out
from dtrain.viz.runs.sources import RunSource


def render(run: RunSource, step: int, runs: Iterable[RunSource], served: bool) -> str:
    """Render the tree of `run`, whose parent and forks are looked for in `runs`. Returns "" if there is no tree."""
    summary = run.summary
    runs_by_folder = {other.folder: other for other in runs}
    forks = [
        (other, fork_point.step, describe_fork(other, run).changes)
        for other in runs_by_folder.values()
        if (fork_point := other.summary.start.parent) and parent_folder(other) == run.folder
    ]
    lanes = lay_out(run, step, [fork for fork, _, _ in forks])
    parent = summary.start.parent
    if not (summary.checkpoints or forks or parent):
        return ""
    parent_run = runs_by_folder.get(parent_folder(run)) if parent else None
    return templates.render("tree.tree", run, lanes, forks, parent_run, served)
