"""The dashboard as one HTML file that needs no server and no network."""

from pathlib import Path

from bokeh.document import Document
from bokeh.embed import file_html
from bokeh.resources import INLINE

from dtrain.errors import ConfigError
from dtrain.viz import markup
from dtrain.viz.curves import PALETTE
from dtrain.viz.page import Page
from dtrain.viz.runs import Runs


def write_html(runs: Runs, path: Path) -> None:
    if not 0 < len(runs.all) <= len(PALETTE):
        raise ConfigError(f"--html takes 1 to {len(PALETTE)} runs, and found {len(runs.all)}. Name their folders.")
    document = Document()
    page = Page(document, runs, served=False)
    while runs.read():
        pass
    page.refresh()
    html = file_html(document, INLINE, template=markup.PAGE, template_variables=document.template_variables)
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
