"""What the user has chosen on a page."""

from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import parse_qs

from dtrain.summaries.summary import finite

SMOOTHING = 0.6


class Lens(NamedTuple):
    """How curves are looked at."""

    by_time: bool = False
    smoothing: float = SMOOTHING
    zoom: tuple[float, float] | None = None  # in the unit of the axis


@dataclass(frozen=True)
class View:
    """A copy of what follows # in a page's address. Only the browser changes it, and only when the user does."""

    picked: list[str] | None  # the runs on the charts; None until the user picks
    focus: str  # the run that the controls steer
    sort: str  # a column, after a minus if the order is descending
    filter: str
    mean_of_seeds: bool
    lens: Lens
    exhibit_steps: dict[str, int]  # by name; the others show their latest

    @classmethod
    def parse(cls, query: str) -> Self:
        """Anybody can edit an address, so what makes no sense gives way to the default."""
        lists = parse_qs(query, keep_blank_values=True)
        fields = {name: values[-1] for name, values in lists.items()}
        start, end, smoothing = (finite(fields.get(name)) for name in ("from", "to", "smoothing"))
        lens = Lens(
            by_time=fields.get("axis") == "time",
            smoothing=smoothing if smoothing is not None and 0 <= smoothing < 1 else SMOOTHING,
            zoom=(start, end) if start is not None and end is not None and start < end else None,
        )
        steps = {name[3:]: int(step) for name, step in fields.items() if name.startswith("at.") and step.isdecimal()}
        return cls(
            picked=lists.get("run"),
            focus=fields.get("focus", ""),
            sort=fields.get("sort", ""),
            filter=fields.get("filter", ""),
            mean_of_seeds=fields.get("seeds") == "mean",
            lens=lens,
            exhibit_steps=steps,
        )
