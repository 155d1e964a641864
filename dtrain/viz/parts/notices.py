"""A run's notices: its warnings, its batches that were divided for memory, and how late its remote copy is."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from rich.filesize import decimal

from dtrain.link import display
from dtrain.link.messages import DIVIDING_ACTIONS
from dtrain.summaries.summary import RunSummary
from dtrain.viz import templates
from dtrain.viz.runs.sources import RunSource

LATE_SECONDS = 60  # from which a remote copy's age is a warning
_FOLDERS = re.compile(r"(?<![\w.>\]])(?:\w+:/|~)?/(?:[^\s/]+/)+")  # the part of a path or a URL before its last name


class Notice(NamedTuple):
    """A row of the list. `tone` is "warn", or "" for one that only informs."""

    text: str
    when: str = ""
    tone: str = "warn"


class RemoteCopy(BaseModel):
    """The field `remote` of a run's status."""

    checkpoint: str | None
    seconds_behind: float
    unsent_bytes: int
    error: str | None


def render(run: RunSource, step: int, served: bool) -> str:
    """Render what holds now, and apart from that what only an earlier start has said.

    A page that is not `served` is a file to share, and names no folders.
    """
    summary = run.summary
    present = [*_remote_copy(run), *_divisions(summary, step)]
    earlier: list[Notice] = []
    for text, (start, said_at) in summary.notices.items():
        rows = present if start == summary.start_count else earlier
        rows.append(Notice(text if served else _FOLDERS.sub("…/", text), f"step {said_at:,}"))
    return templates.render("notices.notices", summary.id, present, earlier)


def _divisions(summary: RunSummary, step: int) -> Iterator[Notice]:
    """Describe the divisions for lack of memory that are in force."""
    in_force = {}
    for ack in summary.changes:
        if ack["s"] > step:  # a replay's changes are written ahead of their steps
            continue
        if ack["a"] in DIVIDING_ACTIONS:
            in_force[DIVIDING_ACTIONS[ack["a"]]] = ack
        elif ack.get("key") == "accumulate":
            in_force.clear()
    for phase, ack in in_force.items():
        batch = "batch" if phase == "train" else "validation batch"
        outcome = f"each {batch} takes {ack.get('val')} passes"
        if ack.get("val") == 1:
            outcome = "samples are no longer kept on the device"
        yield Notice(f"Memory ran out, so {outcome}.", f"since step {ack['s']:,}")


def _remote_copy(run: RunSource) -> Iterator[Notice]:
    """Say how far the copy in object storage is behind, while the trainer keeps that figure up to date."""
    if not run.takes_commands:
        return
    try:
        copy = RemoteCopy.model_validate(run.status.get("remote"))
    except ValidationError:
        return
    step = re.search(r"\d+", copy.checkpoint or "")
    text = f"The copy in object storage is {display.duration(copy.seconds_behind)} behind"
    if copy.unsent_bytes:
        text += f", with {decimal(copy.unsent_bytes)} to send"
    text += f". Its latest checkpoint is of step {int(step[0]):,}." if step else ". It has no checkpoint yet."
    if copy.error:
        text += f" Sending fails: {_FOLDERS.sub('…/', copy.error).rstrip('.')}."
    yield Notice(text, tone="warn" if copy.error or copy.seconds_behind > LATE_SECONDS else "")
