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
from dtrain.utils.files import refuse_foreign
from dtrain.viz import markup
from dtrain.viz.frame import MAX_PICKED, FrameBuilder, Parts, difference
from dtrain.viz.page import Mailbox
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.view import View

SIGNATURE = rb"(?s)\A.{0,1000}dtrain</title>"

Choices = dict[str, str]  # fields of a view


def write_html(index: RunIndex, path: Path) -> None:
    if not 0 < len(index.by_name) <= MAX_PICKED:
        raise ConfigError(f"--html takes 1 to {MAX_PICKED} runs, and found {len(index.by_name)}. Name their folders.")
    refuse_foreign(path, SIGNATURE)
    gc.freeze()  # decoding a journal sets off many collections, which need not look through Bokeh's modules
    document, mailbox = Document(), Mailbox()
    mailbox.update(frame=json.dumps(list(_alternatives(index, mailbox))))
    mailbox.attach(document, served=False)
    html = file_html(document, INLINE, template=markup.PAGE, template_variables=document.template_variables)
    try:
        path.write_text(html, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _alternatives(index: RunIndex, mailbox: Mailbox) -> Iterator[tuple[Choices, dict[str, str | None]]]:
    """The first frame, then what each choice that a reader can make changes in it."""
    builder, runs = FrameBuilder(index, sender=None), list(index.by_name.values())
    timelines = [run.timeline() for run in runs]
    index.catch_up()

    def parts(choices: Choices) -> Parts:
        frame = builder.build(View.parse(urlencode(choices | {"run": list(index.by_name)}, doseq=True)))
        mailbox.provide_plots(frame.chart_count)
        return frame.parts

    first = parts({})
    yield {}, difference({}, first)
    for column in ("run", "state", "step", "score", "steered", *RunTable(runs, mean_of_seeds=False).columns):
        for choices in ({"sort": column}, {"sort": f"-{column}"}):
            yield choices, difference(first, parts(choices))
    for run, timeline in zip(runs, timelines, strict=True):
        focus = {"focus": run.name}
        focused = parts(focus)
        yield focus, difference(first, focused)
        for name, exhibits in timeline.gallery.by_name.items():
            for exhibit in exhibits[:-1]:
                choices = focus | {f"at.{name}": str(exhibit.step)}
                yield choices, difference(focused, parts(choices))
