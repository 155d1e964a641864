"""The buttons that steer the run in focus, and the trainer's answer."""

# Bokeh's stubs lack most of `bokeh.models` and reject arguments that it documents.
# mypy: disable-error-code="attr-defined, name-defined, arg-type"

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from bokeh import events, models

from dtrain.errors import Error
from dtrain.link import display
from dtrain.link.messages import Command
from dtrain.viz import markup
from dtrain.viz.curves import Shown
from dtrain.viz.runs import LIVE, RunSource


class CommandBar:
    def __init__(self) -> None:
        self._focus: Shown | None = None
        self._asked = ""  # the action that awaits confirmation
        self._answers: dict[str, tuple[str, str]] = {}  # mood and words by run; the sending threads write here

        self._rate = models.TextInput(placeholder="Learning rate", width=130, margin=0)
        self._rate.on_event(events.ValueSubmit, self._set_rate)
        self._pause = _button("Pause", lambda: self._send(self._pause.label.lower()))
        self._rollback = _button("Roll back", partial(self._ask, "rollback"))
        self._widgets: list[models.Widget] = [
            self._rate,
            _button("Set", self._set_rate, "primary"),
            _button("Halve", partial(self._send, "scale", 0.5)),
            _button("Double", partial(self._send, "scale", 2)),
            _button("Reset", partial(self._send, "reset"), "last"),
            self._pause,
            _button("Save", partial(self._send, "save")),
            _button("Validate", partial(self._send, "validate")),
            _button("Profile", partial(self._send, "profile"), "last"),
            self._rollback,
            _button("Stop", partial(self._ask, "stop"), "wary"),
        ]
        self._answer = markup.div("answer")
        self._question = markup.div("question")
        self._checkpoint = models.Select(margin=0)
        self._confirm = _button("", self._confirmed, "danger")
        cancel = _button("Cancel", partial(self._ask, ""))
        self._dialog = models.Row(
            children=[self._question, self._checkpoint, self._confirm, cancel],
            css_classes=["bar", "dialog"],
            visible=False,
        )
        buttons = models.Row(children=[*self._widgets, self._answer], css_classes=["bar"])
        self.root = models.Column(children=[buttons, self._dialog], name="controls", css_classes=["controls"])

    def show(self, focus: Shown | None) -> None:
        live = focus is not None and focus.run.state in LIVE
        if not live or focus != self._focus:
            self._ask("")  # a confirmation must never reach another run than the one it names
        self._focus = focus
        self.root.visible = focus is not None
        for widget in self._widgets:
            widget.disabled = not live or (widget is self._rollback and not self._checkpoints())
        if focus:
            if self._asked == "rollback":  # checkpoints come and go while the question is open
                self._offer_checkpoints(focus, self._checkpoint.value)
            self._pause.label = "Resume" if focus.run.state == "paused" else "Pause"
            idle = ("", "" if live else "Controls work while the run is live.")
            self._answer.text = markup.render("answer", *self._answers.get(focus.run.name, idle))

    def _checkpoints(self) -> list[int]:
        return sorted(self._focus.history.latest["save"].get("checkpoints", []), reverse=True) if self._focus else []

    def _set_rate(self) -> None:
        self._send("lr", self._rate.value.strip())

    def _ask(self, action: str) -> None:
        self._asked = action
        self._dialog.visible = bool(action)
        if not (action and self._focus):
            return
        self._question.text = markup.render("question", action, self._focus.run.name)
        self._confirm.label = "Yes, stop" if action == "stop" else "Yes, roll back"
        self._checkpoint.visible = action == "rollback"
        self._offer_checkpoints(self._focus, kept="")

    def _offer_checkpoints(self, focus: Shown, kept: str) -> None:
        """Selects `kept`, or else the one before the last change, or else the newest."""
        pinned = focus.history.latest["save"].get("pinned")
        labels = {str(s): f"step {s:,}" + ", before the last change" * (s == pinned) for s in self._checkpoints()}
        chosen = next((step for step in (kept, str(pinned), *labels) if step in labels), "")
        self._checkpoint.update(options=list(labels.items()), value=chosen)

    def _confirmed(self) -> None:
        action = self._asked
        self._ask("")
        if action:
            self._send(*(["stop"] if action == "stop" else ["rollback", self._checkpoint.value]))

    def _send(self, *words: Any) -> None:
        if not self._focus:
            return
        run = self._focus.run
        try:
            command = Command.from_words(words)
        except Error as error:
            self._answers[run.name] = "bad", f"refused: {error}"
        else:
            self._answers[run.name] = "", f"{command}: waiting for the trainer"
            threading.Thread(target=self._await_answer, args=[run, command], daemon=True).start()
        self.show(self._focus)

    def _await_answer(self, run: RunSource, command: Command) -> None:
        try:
            ack = run.send(command)
            self._answers[run.name] = "good" if ack["ok"] else "bad", f"{command}: {display.outcome(ack)}"
        except Error as error:
            self._answers[run.name] = "bad", f"{command}: {error}"


def _button(label: str, action: Callable[[], None], *classes: str) -> models.Button:
    button = models.Button(label=label, css_classes=list(classes), margin=0)
    button.on_event(events.ButtonClick, lambda: action())
    return button
