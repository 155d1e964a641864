"""The drawing of a run's tree: a lane for its line, one for each branch, and one for each fork."""

from collections.abc import Sequence
from typing import NamedTuple

from dtrain.link import display
from dtrain.storage.tree import Route
from dtrain.summaries.summary import KeptCheckpoint, finite_or_none
from dtrain.viz.runs.branching import last_shared_step
from dtrain.viz.runs.sources import RunSource


class Lane(NamedTuple):
    """One horizontal line in the drawing of the tree."""

    kind: str  # line, branch or fork
    label: str
    first_step: float
    last_step: float
    checkpoints: list[KeptCheckpoint]
    parent_lane: int = 0  # the index of the lane that it leaves


def lay_out(run: RunSource, step: int, forks: Sequence[RunSource]) -> list[Lane]:
    """Make the lanes. Each begins at the last step that it has in common with a lane above it."""
    lines = run.timeline().lines
    checkpoints = run.summary.checkpoints
    on_line = [checkpoint for checkpoint in checkpoints if checkpoint.branch is None]
    step = max([step, *(checkpoint.step for checkpoint in on_line)])
    lanes = [Lane("line", run.name, 0, step, on_line)]
    routes = [lines.route(lines.head, step)]

    for checkpoint in checkpoints:  # the latest first, so a branch's end comes before its other checkpoints
        if checkpoint.branch is None:
            continue
        line = lines.left_at(checkpoint.branch) if checkpoint.line is None else checkpoint.line
        route = lines.route(line, checkpoint.step)
        parent_lane, shared_step = _junction(route, routes)
        if parent_lane and shared_step == checkpoint.step:
            lanes[parent_lane].checkpoints.append(checkpoint)
        else:
            lanes.append(Lane("branch", _label(checkpoint), shared_step, checkpoint.step, [checkpoint], parent_lane))
            routes.append(route)

    for fork in forks:
        point = fork.summary.start.parent
        assert point
        parent_lane, shared_step = _junction(lines.route(point.line, point.step), routes)
        last_step = max(finite_or_none(fork.status.get("step")) or 0, point.step)
        lanes.append(Lane("fork", fork.name, shared_step, last_step, [], parent_lane))
    return lanes


def _junction(route: Route, routes: Sequence[Route]) -> tuple[int, float]:
    """The index of the first of `routes` that goes furthest along `route`, and the step at which they part."""
    steps = [last_shared_step(route, other) for other in routes]
    return steps.index(max(steps)), max(steps)


def _label(end: KeptCheckpoint) -> str:
    """Of an old branch only the best checkpoint may be left, which is not where the run left it."""
    is_tip = any(why.startswith("branch left") for why in end.why)
    return f"left at {display.number(end.step)}" if is_tip else "an earlier branch"
