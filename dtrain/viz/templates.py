"""Rendering the Jinja templates in assets/. Text from a run reaches the page only through these, which escape it."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, is_undefined

from dtrain.link import display
from dtrain.viz.view import DEFAULT_SMOOTHING

ASSETS = Path(__file__).with_name("assets")

_environment = Environment(
    loader=FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)
_environment.globals.update(DEFAULT_SMOOTHING=DEFAULT_SMOOTHING)
_environment.filters.update(
    number=lambda value: display.number(None if is_undefined(value) else value),  # a status may lack any field
    duration=display.duration,
    command=display.command,
    outcome=display.outcome,
    ending=display.ending,
)

PAGE = _environment.get_template("page.html")


def render(macro: str, *arguments: Any) -> str:
    """Call a template's macro. The name "run.summary" means the macro `summary` in assets/run.html."""
    file, name = macro.split(".")
    return str(getattr(_environment.get_template(f"{file}.html").module, name)(*arguments))
