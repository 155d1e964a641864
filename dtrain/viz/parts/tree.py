"""A run as a tree: its line, the branches that it left, its forks, and the commands that go on from each."""

from collections.abc import Iterable

from dtrain.config.paths import run_path
from dtrain.link.messages import ForkOrder
from dtrain.summaries.restart import how_to_fork, how_to_resume
from dtrain.summaries.summary import KeptCheckpoint
from dtrain.viz import templates
from dtrain.viz.parts.lanes import lay_out
from dtrain.viz.runs.sources import RunSource


def render(run: RunSource, step: int, runs: Iterable[RunSource], served: bool) -> str:
    """Render the tree of `run`, whose parent and forks are looked for in `runs`. Returns "" if there is no tree."""
    summary = run.summary
    runs_by_folder = {other.folder: other for other in runs}
    forks = [
        (other, fork_point.step)
        for other in runs_by_folder.values()
        if (fork_point := other.summary.start.parent) and run_path(fork_point.run).resolve() == run.folder
    ]
    lanes = lay_out(run, step, [fork for fork, _ in forks])
    parent = summary.start.parent
    if not (summary.checkpoints or forks or parent):
        return ""
    parent_run = runs_by_folder.get(run_path(parent.run).resolve()) if parent else None
    fork_commands = {}
    if served:
        fork_commands = {checkpoint.label: fork_command(run, checkpoint) for checkpoint in summary.checkpoints}
    return templates.render("tree.tree", run, lanes, forks, parent_run, fork_commands)


def fork_command(run: RunSource, checkpoint: KeptCheckpoint) -> str:
    return how_to_fork(run.summary.start, run.folder, ForkOrder(at=checkpoint.place)).text


def resume_command(run: RunSource) -> str:
    return how_to_resume(run.summary.start, run.folder).text
