"""The panels that describe the run in focus. Their text is in assets/run.html."""

from typing import NamedTuple

from dtrain.config.settings import OPERATIONAL_SETTINGS
from dtrain.config.sources import DEFAULT
from dtrain.link.display import setting_in_full
from dtrain.storage.changes import RESTART
from dtrain.summaries.restart import how_to_resume
from dtrain.summaries.summary import RunSummary
from dtrain.viz import templates
from dtrain.viz.runs.sources import RunSource
from dtrain.viz.runs.timeline import Timeline

MAX_COMMANDS = 200


class SettingRow(NamedTuple):
    """A row of the table of settings."""

    name: str
    value: str
    origin: str


def render_overview(run: RunSource, timeline: Timeline, served: bool) -> str:
    """Render a run's state and progress. A page that is not `served` is a file to share, and has no command line."""
    resume = how_to_resume(run.summary.start, run.folder) if served else None
    return templates.render("run.summary", run, timeline, _seconds_left(timeline), resume)


def render_commands(summary: RunSummary, title: str) -> str:
    """Render the log of a run's commands, the latest first."""
    acks = list(summary.acks)[-MAX_COMMANDS:]
    return templates.render("run.commands", title, acks[::-1], summary.abandoned)


def render_settings(summary: RunSummary, step: int, title: str, served: bool) -> str:
    """Render each setting with its value at `step` and its origin. Those at their defaults come last.

    A file to share leaves out the settings that have no bearing on the result, such as folders and hosts.
    """
    rows = {
        name: SettingRow(name, value, str(summary.start.origins.get(name, "")))
        for name, value in summary.settings.items()
        if served or name not in (*OPERATIONAL_SETTINGS, "model_dir")
    }
    for ack in summary.changes:
        if ack.get("key") in rows and ack["s"] <= step:  # a replay's changes are written ahead of their steps
            source = "restart" if ack.get("by") == RESTART else "command"
            rows[ack["key"]] = SettingRow(ack["key"], setting_in_full(ack.get("val")), f"{source} at step {ack['s']:,}")
    return templates.render("run.settings", title, sorted(rows.values(), key=lambda row: row.origin == DEFAULT))


def _seconds_left(timeline: Timeline) -> float | None:
    """The trainer's last estimate on this line, less the time since. Without one, the time at the recent pace."""
    elapsed = timeline.seconds_at(timeline.step)
    if estimates := timeline.series.get(("sys", "eta")):
        step, seconds = estimates.points[:, -1]
        return max(float(seconds + timeline.seconds_at(step) - elapsed), 0)
    total_steps = timeline.total
    return float(timeline.seconds_at(total_steps) - elapsed) if total_steps and timeline.step else None
