"""The page's HTML, CSS and script. Text from a run reaches the page only through templates that escape it."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from dtrain.link import display
from dtrain.viz.view import SMOOTHING

ASSETS = Path(__file__).with_name("assets")
SIGNATURE = b"dtrain</title>"  # near the start of every page

_environment = Environment(
    loader=FileSystemLoader(ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
)
_environment.globals.update(SMOOTHING=SMOOTHING)
_environment.filters.update(
    number=display.number, duration=display.duration, command=display.command, outcome=display.outcome
)

PAGE = _environment.get_template("page.html")


def render(macro: str, *arguments: Any) -> str:
    """`run.summary` is the macro `summary` in assets/run.html."""
    file, name = macro.split(".")
    return str(getattr(_environment.get_template(f"{file}.html").module, name)(*arguments))


def is_our_page(path: Path) -> bool:
    """Whether `dtrain viz --html` wrote the file, or it is empty."""
    try:
        with path.open("rb") as file:
            head = file.read(1000)
    except OSError:
        return False
    return not head or SIGNATURE in head
