"""A run as a tree: its line, the branches that it left, its forks, and the commands that go on from each."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from dtrain.link import display
from dtrain.link.words import as_keywords, with_flags
from dtrain.storage.tree import Tree
from dtrain.summaries.summary import KeptCheckpoint, Parent, RunSummary, finite
from dtrain.viz import markup
from dtrain.viz.runs.sources import RunSource

FORK_FLAGS = ("fork_from", "fork_at")


class Lane(NamedTuple):
    kind: str  # line, branch or fork
    label: str
    first: float
    last: float
    checkpoints: Sequence[KeptCheckpoint] = ()
    origin: int = 0  # the index of the lane that it leaves


def render(run: RunSource, step: int, runs: Iterable[RunSource], served: bool) -> str:
    summary, by_folder = run.summary, {other.folder: other for other in runs}
    branches: dict[int | None, list[KeptCheckpoint]] = {None: []}
    for checkpoint in summary.checkpoints:
        branches.setdefault(checkpoint.branch, []).append(checkpoint)
    lanes = [Lane("line", run.name, 0, step, branches.pop(None))]
    for left, kept in branches.items():
        assert left is not None
        first = min(summary.branch_points.get(left, left), kept[-1].step)
        lanes.append(Lane("branch", f"left at {display.number(left)}", first, left, kept))
    forks = []
    for other in by_folder.values():
        if (at := other.summary.start.parent) and Path(at.run).resolve() == run.folder:
            last = max(finite(other.status.get("step")) or 0, at.step)
            lanes.append(Lane("fork", other.name, at.step, last, origin=_lane_with(at, summary, list(branches))))
            forks.append((other, at.step))
    parent = summary.start.parent
    if not (summary.checkpoints or forks or parent):
        return ""
    parent_run = by_folder.get(Path(parent.run).resolve()) if parent else None
    commands = {checkpoint.label: fork_command(run, checkpoint) for checkpoint in summary.checkpoints if served}
    return markup.render("tree.tree", run, lanes, forks, parent_run, commands)


def _lane_with(at: Parent, summary: RunSummary, branches: Collection[int | None]) -> int:
    """The first lane that has the step of a fork: the run's line, or a branch, named by the step where it was left."""
    acks = [summary.rollbacks.get(line, {}) for line in range(1, max(summary.rollbacks, default=0) + 1)]
    tree = Tree(lines=[(ack.get("parent", 0), ack.get("s", 0)) for ack in acks])
    left_line = {ack.get("left"): line for line, ack in enumerate(acks)}
    routes = [tree.route(), *(tree.route(left_line.get(left), left or 0) for left in branches)]
    return next((lane for lane, route in enumerate(routes) if at.step <= route.get(at.line, -1)), 0)


def fork_command(run: RunSource, checkpoint: KeptCheckpoint) -> str:
    """A command line, or the keyword arguments for a run that was started from Python."""
    folder = run.folder or Path("RUN")
    names = (f"{folder.name}-at-{checkpoint.step}" + (f"-{n}" if n > 1 else "") for n in count(1))
    new = next(name for name in names if not folder.with_name(name).exists())
    at = checkpoint.label
    if at.isdecimal():  # a length is measured on the run's own line, so only a letter reaches a branch
        at += " steps" if checkpoint.branch is None else "a"
    # A live parent has its port.
    return _command(run, ["port"], model_dir=str(folder.with_name(new)), fork_from=str(folder), fork_at=at)


def resume_command(run: RunSource) -> str:
    return _command(run, FORK_FLAGS, model_dir=str(run.folder or "RUN"))


def _command(run: RunSource, without: Sequence[str], **settings: str) -> str:
    if not (words := run.summary.start.command):
        return as_keywords(settings)
    python = ["python"] if words[0].endswith(".py") else []
    cd = f"cd {shlex.quote(cwd)} && " if (cwd := run.summary.start.cwd) else ""  # its words may be relative paths
    return cd + shlex.join([*python, *with_flags(words, settings, without)])
