"""The dashboard as one HTML file that needs no server and no network."""

import gc
import json
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlencode

from bokeh.document import Document
from bokeh.embed import file_html
from bokeh.resources import INLINE

from dtrain.errors import ConfigError
from dtrain.summaries.table import RunTable
from dtrain.utils.files import check_safe_to_overwrite
from dtrain.viz import templates
from dtrain.viz.frame import MAX_PICKED, FrameBuilder, PartChanges, Parts, diff_parts
from dtrain.viz.page import Mailbox
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.view import EXHIBIT_STEP_PREFIX, View

SIGNATURE = rb"(?s)\A.{0,1000}dtrain</title>"  # of a file that this module wrote, and so may overwrite
FIXED_COLUMNS = ("run", "state", "step", "score", "steered")  # those of the table that are not settings

ViewFields = dict[str, str]


def write_html(index: RunIndex, path: Path) -> None:
    """Write the page for all the runs in `index` to a file. Raises ConfigError if that cannot be done."""
    if not 0 < len(index.by_name) <= MAX_PICKED:
        raise ConfigError(f"--html takes 1 to {MAX_PICKED} runs, and found {len(index.by_name)}. Name their folders.")
    check_safe_to_overwrite(path, SIGNATURE)
    gc.freeze()  # decoding a journal sets off many collections, which need not look through Bokeh's modules
    document = Document()
    mailbox = Mailbox()
    mailbox.update(frame=json.dumps(list(_precompute_views(index, mailbox))))
    mailbox.attach(document, served=False)
    html = file_html(document, INLINE, template=templates.PAGE, template_variables=document.template_variables)
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _precompute_views(index: RunIndex, mailbox: Mailbox) -> Iterator[tuple[ViewFields, PartChanges]]:
    """Yield the default frame, then what each choice that a reader can make changes in it.

    assets/page.js applies, in order, the changes whose fields all match the reader's view.
    """
    builder = FrameBuilder(index, sender=None)
    runs = list(index.by_name.values())
    timelines = [run.timeline() for run in runs]
    index.catch_up()

    def build_parts(fields: ViewFields) -> Parts:
        frame = builder.build(View.parse(urlencode(fields | {"run": list(index.by_name)}, doseq=True)))
        mailbox.ensure_plots(frame.chart_count)
        return frame.parts

    default_parts = build_parts({})
    yield {}, diff_parts({}, default_parts)
    for column in (*FIXED_COLUMNS, *RunTable(runs, mean_of_seeds=False).columns):
        for fields in ({"sort": column}, {"sort": f"-{column}"}):
            yield fields, diff_parts(default_parts, build_parts(fields))
    for run, timeline in zip(runs, timelines, strict=True):
        focus_fields = {"focus": run.name}
        focused_parts = build_parts(focus_fields)
        yield focus_fields, diff_parts(default_parts, focused_parts)
        for name, exhibits in timeline.gallery.by_name.items():
            for exhibit in exhibits[:-1]:  # the latest is the default
                fields = focus_fields | {EXHIBIT_STEP_PREFIX + name: str(exhibit.step)}
                yield fields, diff_parts(focused_parts, build_parts(fields))
