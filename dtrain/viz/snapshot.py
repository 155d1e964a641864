"""The dashboard as one HTML file that needs no server and no network."""

import gc
import json
from pathlib import Path
from urllib.parse import urlencode

from bokeh.document import Document
from bokeh.embed import file_html
from bokeh.resources import INLINE

from dtrain.errors import ConfigError
from dtrain.utils.files import check_safe_to_overwrite
from dtrain.viz import templates
from dtrain.viz.frame import MAX_PICKED, FrameBuilder, PartChanges, Parts, diff_parts
from dtrain.viz.page import Mailbox
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.view import EXHIBIT_STEP_PREFIX, View

SIGNATURE = rb"(?s)\A.{0,1000}dtrain</title>"  # of a file that this module wrote, and so may overwrite
FIXED_COLUMNS = ("run", "state", "step", "score", "steered")  # those of the table that are not settings

ViewFields = dict[str, str]
Layer = tuple[ViewFields, PartChanges]  # what the parts gain in every view that has these fields


def write_html(index: RunIndex, path: Path) -> None:
    """Write the page for all the runs in `index` to a file. Raises ConfigError if that cannot be done."""
    if not 0 < len(index.by_name) <= MAX_PICKED:
        raise ConfigError(f"--html takes 1 to {MAX_PICKED} runs, and found {len(index.by_name)}. Name their folders.")
    check_safe_to_overwrite(path, SIGNATURE)
    gc.freeze()  # decoding a journal sets off many collections, which need not look through Bokeh's modules
    document = Document()
    mailbox = Mailbox()
    mailbox.update(frame=json.dumps(_precompute_views(index, mailbox)))
    mailbox.attach(document, served=False)
    html = file_html(document, INLINE, template=templates.PAGE, template_variables=document.template_variables)
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _precompute_views(index: RunIndex, mailbox: Mailbox) -> list[Layer]:
    """The default frame, then what each choice that a reader can make changes in it.

    assets/page.js applies, in order, the changes whose fields all match the reader's view.
    """
    builder = FrameBuilder(index, sender=None)
    timelines = {name: run.timeline() for name, run in index.by_name.items()}
    index.catch_up()
    ranking = index.ranking()
    layers: list[Layer] = []

    def add_layer(fields: ViewFields) -> None:
        frame = builder.build(View.parse(urlencode(fields | {"run": list(index.by_name)}, doseq=True)))
        mailbox.ensure_plots(frame.chart_count)
        layers.append((fields, diff_parts(_parts_in_view(layers, fields), frame.parts)))

    for grouping in ({}, {"seeds": "mean"}) if ranking.averaged_settings else ({},):
        add_layer(grouping)
        for column in (*FIXED_COLUMNS, *ranking.differing_settings):
            add_layer(grouping | {"sort": column})
            add_layer(grouping | {"sort": f"-{column}"})
        for run_name in timelines:
            add_layer(grouping | {"focus": run_name})
    for run_name, timeline in timelines.items():
        for name, exhibits in timeline.gallery.by_name.items():
            for exhibit in exhibits[:-1]:  # the latest is the default
                add_layer({"focus": run_name, EXHIBIT_STEP_PREFIX + name: str(exhibit.step)})
    return layers


def _parts_in_view(layers: list[Layer], fields: ViewFields) -> Parts:
    """The parts that a browser has in a view with these fields."""
    merged: PartChanges = {}
    for required, changes in layers:
        if required.items() <= fields.items():
            merged |= changes
    return {name: part for name, part in merged.items() if part is not None}
