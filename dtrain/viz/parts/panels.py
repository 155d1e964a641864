"""The parts of a page that describe the run in focus. assets/run.html words them."""

from dtrain.config.settings import INCIDENTAL
from dtrain.link.display import spell
from dtrain.summaries.summary import RunSummary
from dtrain.viz import markup
from dtrain.viz.parts import tree
from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline

MAX_COMMANDS = 200


def overview(run: RunSource, timeline: Timeline, served: bool) -> str:
    """A page that is not `served` is a file to pass on, and has no command line."""
    command = tree.resume_command(run) if served else ""
    return markup.render("run.summary", run, timeline, _seconds_left(run, timeline), command)


def commands(summary: RunSummary, title: str) -> str:
    return markup.render("run.commands", title, list(summary.acks)[: -MAX_COMMANDS - 1 : -1], summary.abandoned)


def settings(summary: RunSummary, step: int, title: str, served: bool) -> str:
    """Each with the value in force at `step` and its origin, and those that somebody chose first.

    A file to pass on leaves out those that have no bearing on the result, such as folders and hosts.
    """
    rows = {name: (value, str(summary.start.origins.get(name, ""))) for name, value in summary.settings.items()}
    if not served:
        rows = {name: row for name, row in rows.items() if name not in (*INCIDENTAL, "model_dir")}
    for ack in summary.changes:
        if ack.get("key") in rows and ack["s"] <= step:  # a replay's changes are written ahead of their steps
            rows[ack["key"]] = spell(ack.get("val")), f"command at step {ack['s']:,}"
    return markup.render("run.settings", title, sorted(rows.items(), key=lambda row: "default" in row[1][1]))


def _seconds_left(run: RunSource, timeline: Timeline) -> float | None:
    """The trainer's last estimate on this line, less the time since. Without one, at the recent pace."""
    now = timeline.seconds_at(timeline.step)
    if estimates := timeline.series.get(("sys", "eta")):
        step, seconds = estimates.points[:, -1]
        return max(float(seconds + timeline.seconds_at(step) - now), 0)
    total = run.summary.start.total
    return float(timeline.seconds_at(total) - now) if total and timeline.step else None
