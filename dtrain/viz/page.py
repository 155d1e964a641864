"""One open page: which runs it shows, and keeping its parts up to date. assets/page.html places the parts."""

# Bokeh's stubs lack most of `bokeh.models` and reject arguments that it documents.
# mypy: disable-error-code="attr-defined, name-defined, arg-type"

from collections.abc import Sequence
from typing import Any

from bokeh import models
from bokeh.document import Document

from dtrain.viz import markup, panels
from dtrain.viz.board import Board
from dtrain.viz.controls import CommandBar
from dtrain.viz.curves import PALETTE, Shown
from dtrain.viz.runs import LIVE, Runs, RunSource

BUCKETS = 512  # about one to a pixel
SNAPSHOT_BUCKETS = 4096  # a file cannot fetch detail on a zoom, so it carries more


class Page:
    """Fills `document`. Without `served` it has only what works in a file."""

    def __init__(self, document: Document, runs: Runs, served: bool = True) -> None:
        self._document, self._runs = document, runs
        self._listed: list[RunSource] = runs.all
        self._shown: dict[RunSource, Shown] = {}
        self._drawn: object = None
        self._sheet = models.InlineStyleSheet(css=markup.PARTS_CSS)

        foremost = runs.foremost()
        self._choose([run for run in self._listed if run in foremost] if served else self._listed)
        self._focus = next((run for run in foremost if run in self._shown), None)

        self.board = Board(BUCKETS if served else SNAPSHOT_BUCKETS, self._style, served)
        self.controls = CommandBar() if served else None
        self._panels = {name: markup.div("panel", name=name) for name in panels.render([], None)}
        self._picker = models.CheckboxGroup(name="picker", css_classes=["picker"], margin=0)
        self._picker_colors = models.InlineStyleSheet(css="")
        self._focus_menu = models.Select(name="focus", css_classes=["focus"], margin=0)
        roots = [*self._panels.values(), *self.board.roots]
        if self.controls:
            self._picker.on_change("active", self._on_pick)
            self._focus_menu.on_change("value", self._on_focus)
            roots += [self._picker, self._focus_menu, self.controls.root]
        for root in roots:
            self._style(root)
        self._picker.stylesheets = [self._sheet, self._picker_colors]
        self._writing = False
        self.refresh()
        with document.models.freeze():  # or Bokeh walks all models again for each root
            for root in roots:
                document.add_root(root)
        document.template = markup.PAGE
        document.template_variables["served"] = served

    def refresh(self) -> None:
        """Bring the page up to date. Costs next to nothing when nothing has changed."""
        listed = self._runs.all
        if listed != self._listed:
            self._choose([run for run in listed if run in self._shown or run not in self._listed])
            self._listed = listed
        # The focus stays put while its run is shown, or a click could land on a run that has just appeared.
        if self._focus not in self._shown:
            self._focus = min(self._shown, key=lambda run: run.state not in LIVE, default=None)
        shown, focus = list(self._shown.values()), self._shown[self._focus] if self._focus else None
        for run in self._shown:
            run.look()
        if self.controls:
            self.controls.show(focus)
        drawn = [(run, history.version) for run, history, _ in shown], [run.state for run in listed], self._focus
        if drawn != self._drawn:
            self._drawn = drawn
            self._document.title = f"{focus.run.name} · dtrain" if focus else "dtrain"
            self._show_choice()
            for name, html in panels.render(shown, focus).items():
                self._panels[name].update(text=html, visible=bool(html))
            self.board.show(shown, focus)

    def _choose(self, runs: Sequence[RunSource]) -> None:
        """A run keeps its colour while it is shown. Those for which no colour is left stay hidden."""
        self._shown = {run: shown for run, shown in self._shown.items() if run in runs}
        free = [color for color in PALETTE if color not in {shown.color for shown in self._shown.values()}]
        for run, color in zip([run for run in runs if run not in self._shown], free, strict=False):
            self._shown[run] = Shown(run, run.history(), color)

    def _show_choice(self) -> None:
        self._writing = True  # Bokeh calls back for our own changes too
        colors = {index: self._shown[run].color for index, run in enumerate(self._listed) if run in self._shown}
        labels = [f"{run.name} · {run.state}" if run.state != "finished" else run.name for run in self._listed]
        self._picker.update(labels=labels, active=list(colors), visible=len(labels) > 1 or len(colors) < len(labels))
        self._picker_colors.css = "".join(f"label:nth-child({i + 1}){{--run:{color}}}" for i, color in colors.items())
        names = [run.name for run in self._shown]
        self._focus_menu.update(options=names, value=self._focus.name if self._focus else "", visible=len(names) > 1)
        self._writing = False

    def _on_pick(self, attr: str, old: Any, new: list[int]) -> None:
        if not self._writing:
            self._choose([run for index, run in enumerate(self._listed) if index in new])
            self._drawn = None
            self.refresh()

    def _on_focus(self, attr: str, old: Any, new: str) -> None:
        if not self._writing:
            self._focus = next((run for run in self._shown if run.name == new), self._focus)
            self.refresh()

    def _style(self, root: models.UIElement) -> None:
        # Each of Bokeh's elements has a shadow tree, which the page's own style sheet does not reach.
        for element in root.select({"type": (models.Widget, models.FlexBox)}):
            element.update(stylesheets=[self._sheet], margin=0)
