"""One open page: the views that its browser sends, and the frames that it gets."""

import json
import math
import time

from bokeh.core.properties import Instance, List, String
from bokeh.document import Document
from bokeh.model import DataModel
from bokeh.models.callbacks import CustomJS
from bokeh.models.plots import Plot
from pydantic import BaseModel

from dtrain.viz import templates
from dtrain.viz.commands import CommandRequest, CommandSender
from dtrain.viz.frame import FrameBuilder, Parts, diff_parts
from dtrain.viz.parts.plot import blank_plot
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.view import View

REFRESH_MS = 500
HEARTBEAT_SECONDS = 2  # a browser that gets no frame for much longer shows a warning


class Mailbox(DataModel):
    """The root of a page's Bokeh document, through which the server and the browser exchange JSON.

    Each property has one writer, so neither side can undo the other's work.
    """

    receipt = String()  # by the browser: a Receipt
    command = String()  # by the browser: a CommandRequest
    frame = String()  # by the server: the parts that have changed
    plots = List(Instance(Plot))  # by the server: at least as many as the frame has charts

    def attach(self, document: Document, served: bool) -> None:
        """Make `document` a dashboard page. One that is not `served` is a static HTML file."""
        document.add_root(self)
        document.template = templates.PAGE
        document.title = "dtrain"
        document.template_variables["served"] = served
        entry_point = "startLivePage(mailbox)" if served else "startStaticPage(mailbox)"  # in assets/page.js
        document.js_on_event("document_ready", CustomJS(args={"mailbox": self}, code=entry_point))

    def ensure_plots(self, count: int) -> None:
        """Add blank plots until there are at least `count`."""
        missing = count - len(self.plots)  # type: ignore[arg-type]
        if missing > 0:
            self.plots = [*self.plots, *(blank_plot() for _ in range(missing))]  # type: ignore[misc, assignment]


class Receipt(BaseModel):
    """What the browser reports after drawing a frame, and whenever its view changes."""

    view: str
    drawn: int  # the number of the last frame that it has drawn


class Page:
    """Keeps one browser up to date. At most one frame is in flight, so a slow browser skips frames and never lags."""

    def __init__(self, document: Document, index: RunIndex) -> None:
        index.scan()  # the first run in focus stays there, so it must not come from an old list
        self._document = document
        self._index = index
        self._sender = CommandSender()
        self._builder = FrameBuilder(index, self._sender)
        self._receipt: Receipt | None = None
        self._sent_parts: Parts = {}
        self._sent_view = ""
        self._sent_count = 0
        self._sent_time = -math.inf
        self._built_time = -math.inf

        self._mailbox = Mailbox()
        self._mailbox.attach(document, served=True)
        self._mailbox.on_change("receipt", self._on_receipt)
        self._mailbox.on_change("command", self._on_command)
        document.add_periodic_callback(self._refresh, REFRESH_MS)
        # Bokeh's own reconnection needs the old session, which a restarted dashboard does not have.
        document.config.update(reconnect_session=False, notify_connection_status=False)
        document.js_on_event("connection_lost", CustomJS(code="waitForServer()"))

    def is_behind(self, moment: float) -> bool:
        """Whether a browser is connected, and has yet to draw the runs as they were at `moment`."""
        context = self._document.session_context
        connected = context and context.session and context.session.connection_count  # type: ignore[attr-defined]
        if not connected or not self._receipt:
            return False
        return self._built_time < moment or self._is_awaiting_receipt()

    def _is_awaiting_receipt(self) -> bool:
        return self._receipt is None or self._receipt.drawn < self._sent_count

    def _on_receipt(self, attr: str, old: str, new: str) -> None:
        self._receipt = Receipt.model_validate_json(new)
        overdue = time.monotonic() - self._built_time > REFRESH_MS / 1000  # a refresh was skipped while it drew
        if overdue or self._receipt.view != self._sent_view:
            self._refresh()

    def _on_command(self, attr: str, old: str, new: str) -> None:
        request = CommandRequest.model_validate_json(new)
        self._sender.send(request, self._index.by_name.get(request.run))
        self._refresh()

    def _refresh(self) -> None:
        """Build a frame, and send it if it differs from the last or a heartbeat is due."""
        if not self._receipt or self._is_awaiting_receipt():
            return
        view = self._receipt.view
        now = time.monotonic()
        self._index.read()  # or the frame would be as old as the last poll
        frame = self._builder.build(View.parse(view))
        changes = diff_parts(self._sent_parts, frame.parts)
        self._built_time = now
        heartbeat_due = now - self._sent_time > HEARTBEAT_SECONDS
        if changes or view != self._sent_view or heartbeat_due:
            self._sent_parts = frame.parts
            self._sent_view = view
            self._sent_time = now
            self._sent_count += 1
            self._mailbox.ensure_plots(frame.chart_count)
            self._mailbox.update(frame=json.dumps({"number": self._sent_count, "view": view, "changes": changes}))
