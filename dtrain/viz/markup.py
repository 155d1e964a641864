"""The page's HTML, CSS and script. Text from a run reaches the page only through templates that escape it."""

from pathlib import Path
from typing import Any

from bokeh.models.widgets.markups import Div
from jinja2 import Environment, FileSystemLoader

from dtrain.link import display

ASSETS = Path(__file__).with_name("assets")

_environment = Environment(loader=FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, auto_reload=False)
_environment.filters.update(
    number=display.number, duration=display.duration, command=display.command, outcome=display.outcome
)

PAGE = _environment.get_template("page.html")
PARTS_CSS = (ASSETS / "parts.css").read_text(encoding="utf-8")


def render(macro: str, *arguments: Any) -> str:
    """A macro of panels.html."""
    return str(getattr(_environment.get_template("panels.html").module, macro)(*arguments))


def div(*classes: str, name: str | None = None) -> Div:
    # Bokeh would otherwise typeset whatever a run's text has between dollar signs.
    return Div(name=name, css_classes=list(classes), disable_math=True, margin=0)
