"""A run as a tree: its line, the branches that it left, its forks, and the commands that go on from each."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from dtrain.config.paths import run_path
from dtrain.link import display
from dtrain.link.messages import ForkOrder
from dtrain.storage.tree import Tree
from dtrain.summaries.restart import how_to_fork, how_to_resume
from dtrain.summaries.summary import KeptCheckpoint, Parent, RunSummary, finite_or_none
from dtrain.viz import templates
from dtrain.viz.runs.sources import RunSource


class Lane(NamedTuple):
    """One horizontal line in the drawing of the tree."""

    kind: str  # line, branch or fork
    label: str
    first_step: float
    last_step: float
    checkpoints: Sequence[KeptCheckpoint] = ()
    parent_lane: int = 0  # the index of the lane that it leaves


def render(run: RunSource, step: int, runs: Iterable[RunSource], served: bool) -> str:
    """Render the tree of `run`, whose parent and forks are looked for in `runs`. Returns "" if there is no tree."""
    summary = run.summary
    runs_by_folder = {other.folder: other for other in runs}
    on_line = []
    by_branch: dict[int, list[KeptCheckpoint]] = {}  # a branch is named by the step where the run left it
    for checkpoint in summary.checkpoints:
        if checkpoint.branch is None:
            on_line.append(checkpoint)
        else:
            by_branch.setdefault(checkpoint.branch, []).append(checkpoint)

    lanes = [Lane("line", run.name, 0, step, on_line)]
    for left_at, checkpoints in by_branch.items():
        first_step = min(summary.branch_points.get(left_at, left_at), checkpoints[-1].step)
        lanes.append(Lane("branch", f"left at {display.number(left_at)}", first_step, left_at, checkpoints))
    forks = []
    for other in runs_by_folder.values():
        fork_point = other.summary.start.parent
        if fork_point and run_path(fork_point.run).resolve() == run.folder:
            last_step = max(finite_or_none(other.status.get("step")) or 0, fork_point.step)
            parent_lane = _find_lane(fork_point, summary, list(by_branch))
            lanes.append(Lane("fork", other.name, fork_point.step, last_step, parent_lane=parent_lane))
            forks.append((other, fork_point.step))

    parent = summary.start.parent
    if not (summary.checkpoints or forks or parent):
        return ""
    parent_run = runs_by_folder.get(run_path(parent.run).resolve()) if parent else None
    fork_commands = {}
    if served:
        fork_commands = {checkpoint.label: fork_command(run, checkpoint) for checkpoint in summary.checkpoints}
    return templates.render("tree.tree", run, lanes, forks, parent_run, fork_commands)


def _find_lane(fork_point: Parent, summary: RunSummary, branches: Collection[int]) -> int:
    """The index of the first lane that has the step of a fork: the run's line, or one of its `branches`."""
    acks = [summary.rollbacks.get(line, {}) for line in range(1, max(summary.rollbacks, default=0) + 1)]
    tree = Tree(lines=[(ack.get("parent", 0), ack.get("s", 0)) for ack in acks])
    line_by_branch = {ack.get("left"): line for line, ack in enumerate(acks)}
    routes = [tree.route(), *(tree.route(line_by_branch.get(left_at), left_at) for left_at in branches)]
    for lane, route in enumerate(routes):
        if fork_point.step <= route.get(fork_point.line, -1):
            return lane
    return 0


def fork_command(run: RunSource, checkpoint: KeptCheckpoint) -> str:
    return how_to_fork(run.summary.start, run.folder, ForkOrder(at=checkpoint.place)).text


def resume_command(run: RunSource) -> str:
    return how_to_resume(run.summary.start, run.folder).text
