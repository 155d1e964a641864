"""One open page: the views that its browser sends, and the frames that it gets."""

import json
import time

from bokeh.core.properties import Instance, List, String
from bokeh.document import Document
from bokeh.model import DataModel
from bokeh.models.callbacks import CustomJS
from bokeh.models.plots import Plot
from pydantic import BaseModel

from dtrain.viz import markup
from dtrain.viz.commands import Click, CommandSender
from dtrain.viz.frame import FrameBuilder, Parts, difference
from dtrain.viz.parts.plot import blank_plot
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.view import View

REFRESH_MS = 500
HEARTBEAT_SECONDS = 2  # a browser that hears nothing for much longer says so


class Mailbox(DataModel):
    """The root of a page's document. Each property has one writer, so neither side can undo the other's work."""

    receipt = String()  # by the browser
    click = String()  # by the browser
    frame = String()  # by the server
    plots = List(Instance(Plot))  # by the server: at least as many as the frame has charts

    def attach(self, document: Document, served: bool) -> None:
        document.add_root(self)
        document.template, document.title = markup.PAGE, "dtrain"
        document.template_variables["served"] = served
        start = "follow(mailbox)" if served else "replay(mailbox)"
        document.js_on_event("document_ready", CustomJS(args={"mailbox": self}, code=start))

    def provide_plots(self, count: int) -> None:
        if (missing := count - len(self.plots)) > 0:  # type: ignore[arg-type]
            self.plots = [*self.plots, *(blank_plot() for _ in range(missing))]  # type: ignore[misc, assignment]


class Receipt(BaseModel):
    """The browser's view, and the number of the last frame that it has drawn."""

    view: str
    drawn: int


class Page:
    """Owns what one browser has been sent. One frame at most is on its way, so a slow browser skips, and never lags."""

    def __init__(self, document: Document, index: RunIndex) -> None:
        index.scan()  # the first run in focus stays there, so it must not come from an old list
        self._document, self._index = document, index
        self._sender = CommandSender()
        self._builder = FrameBuilder(index, self._sender)
        self._receipt: Receipt | None = None
        self._sent_parts: Parts = {}
        self._sent_view = ""
        self._sent_count = 0
        self._sent_time = self._built_time = -float("inf")

        self._mailbox = Mailbox()
        self._mailbox.attach(document, served=True)
        self._mailbox.on_change("receipt", self._on_receipt)
        self._mailbox.on_change("click", self._on_click)
        document.add_periodic_callback(self._refresh, REFRESH_MS)
        # Bokeh's own reconnection needs the old session, which a restarted dashboard does not have.
        document.config.update(reconnect_session=False, notify_connection_status=False)
        document.js_on_event("connection_lost", CustomJS(code="awaitServer()"))

    def is_behind(self, moment: float) -> bool:
        """Whether a browser is there, and has yet to draw how things stood at `moment`."""
        context = self._document.session_context
        connected = context and context.session and context.session.connection_count  # type: ignore[attr-defined]
        return bool(connected and self._receipt and (self._built_time < moment or self._is_waiting()))

    def _is_waiting(self) -> bool:
        return self._receipt is None or self._receipt.drawn < self._sent_count

    def _on_receipt(self, attr: str, old: str, new: str) -> None:
        self._receipt = Receipt.model_validate_json(new)
        overdue = time.monotonic() - self._built_time > REFRESH_MS / 1000  # a refresh was skipped while it drew
        if overdue or self._receipt.view != self._sent_view:
            self._refresh()

    def _on_click(self, attr: str, old: str, new: str) -> None:
        click = Click.model_validate_json(new)
        self._sender.send(click, self._index.by_name.get(click.run))
        self._refresh()

    def _refresh(self) -> None:
        if not self._receipt or self._is_waiting():
            return
        view, now = self._receipt.view, time.monotonic()
        self._index.read()  # or the frame would be as old as the last poll
        frame = self._builder.build(View.parse(view))
        changes = difference(self._sent_parts, frame.parts)
        self._built_time = now
        if changes or view != self._sent_view or now - self._sent_time > HEARTBEAT_SECONDS:
            self._sent_parts, self._sent_view, self._sent_time = frame.parts, view, now
            self._sent_count += 1
            self._mailbox.provide_plots(frame.chart_count)
            self._mailbox.update(frame=json.dumps({"number": self._sent_count, "view": view, "changes": changes}))
