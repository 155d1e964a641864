"""What the user has chosen on a page."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import parse_qs

from dtrain.summaries.summary import finite_or_none

DEFAULT_SMOOTHING = 0.6
EXHIBIT_STEP_PREFIX = "at."  # `at.NAME=STEP` chooses the step of an exhibit
FORK_SETTING_PREFIX = "try."  # `try.NAME=VALUE` is a setting in the form that starts a fork


class ChartOptions(NamedTuple):
    """The part of a view that decides how the charts' lines are computed."""

    by_time: bool = False  # whether the x axis is in seconds, and not in steps
    smoothing: float = DEFAULT_SMOOTHING
    zoom: tuple[float, float] | None = None  # in the unit of the axis


@dataclass(frozen=True)
class View:
    """The parsed fragment (after #) of a page's URL. Only the browser changes it, and only when the user does."""

    picked: list[str] | None  # the runs on the charts; None until the user picks
    colors: list[int]  # the place in the palette of each run that was drawn, unless those are 0, 1, 2 and so on
    focus: str  # the run that the controls steer
    sort: str  # a column, after a minus if the order is descending
    filter: str
    mean_of_seeds: bool
    chart_options: ChartOptions
    exhibit_steps: dict[str, int]  # by name; the others show their latest
    fork_at: str  # where the fork that the user is planning begins, or "" while its form is closed
    fork_settings: dict[str, str]

    @classmethod
    def parse(cls, query: str) -> Self:
        """Parse a URL's fragment. Anybody can edit that, so an invalid value gives way to the default."""
        all_values = parse_qs(query, keep_blank_values=True)
        fields = {name: values[-1] for name, values in all_values.items()}
        exhibit_steps = {
            name.removeprefix(EXHIBIT_STEP_PREFIX): int(step)
            for name, step in fields.items()
            if name.startswith(EXHIBIT_STEP_PREFIX) and step.isdecimal()
        }
        return cls(
            picked=all_values.get("run"),
            colors=[int(index) for index in re.findall(r"[0-9]{1,3}", fields.get("colors", ""))],
            focus=fields.get("focus", ""),
            sort=fields.get("sort", ""),
            filter=fields.get("filter", ""),
            mean_of_seeds=fields.get("seeds") == "mean",
            chart_options=_parse_chart_options(fields),
            exhibit_steps=exhibit_steps,
            fork_at=fields.get("try", ""),
            fork_settings={
                name.removeprefix(FORK_SETTING_PREFIX): text
                for name, text in fields.items()
                if name.startswith(FORK_SETTING_PREFIX)
            },
        )


def _parse_chart_options(fields: dict[str, str]) -> ChartOptions:
    smoothing = finite_or_none(fields.get("smoothing"))
    if smoothing is None or not 0 <= smoothing < 1:
        smoothing = DEFAULT_SMOOTHING
    start = finite_or_none(fields.get("from"))
    end = finite_or_none(fields.get("to"))
    zoom = (start, end) if start is not None and end is not None and start < end else None
    return ChartOptions(by_time=fields.get("axis") == "time", smoothing=smoothing, zoom=zoom)
