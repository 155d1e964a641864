"""Sending a page's commands to the trainer, and tracking their outcomes."""

import math
import re
import threading
import time
from dataclasses import dataclass

from pydantic import BaseModel

from dtrain.errors import Error
from dtrain.link import display
from dtrain.link.messages import Command, Message
from dtrain.viz.runs.sources import RunSource

OUTCOME_SHOWN_SECONDS = 30
COMMANDS_WITH_RESULTS = ("validate", "profile")


class CommandRequest(BaseModel):
    """A command as the browser sends it, with the run whose controls the user was looking at."""

    run: str
    run_id: str
    words: list[str]
    then: list[list[str]] = []  # more commands, each of which is sent once the one before is accepted
    rewound_at: float = 0  # the time of the last start or rollback that the page showed
    place: str = ""  # the part of the page that the answer belongs in, if not the controls


@dataclass
class CommandStatus:
    """The state of one command, as the line beside the controls shows it."""

    run_id: str
    command: str
    place: str = ""
    outcome: str = "waiting for the trainer"
    css_class: str = "muted"
    ack: Message | None = None
    expires: float = math.inf  # by `time.monotonic`

    def finish(self, outcome: str, ack: Message | None = None) -> None:
        """Set the final outcome. Without an `ack`, the command has failed."""
        self.outcome = outcome
        self.css_class = "good" if ack and ack["ok"] else "bad"
        self.ack = ack
        self.expires = time.monotonic() + OUTCOME_SHOWN_SECONDS

    def applies_to(self, run: RunSource) -> bool:
        """Whether the command was sent to `run`, which has neither restarted nor rolled back since."""
        answered_at = (self.ack or {}).get("ts", math.inf)
        return self.run_id == run.summary.id and answered_at >= run.summary.rewound_at


class CommandSender:
    """Sends one page's commands in background threads, and keeps the outcomes that the page still shows."""

    def __init__(self) -> None:
        self._latest: CommandStatus | None = None
        self._latest_request: CommandRequest | None = None
        self._with_results: dict[str, CommandStatus] = {}  # the latest of each of COMMANDS_WITH_RESULTS

    def send(self, request: CommandRequest, run: RunSource | None) -> None:
        """Send a command without waiting for the trainer. `run` is the one that has the requested name now."""
        if self._repeats_rollback(request):
            return
        self._latest_request = request
        if run:
            run.read()
        status = CommandStatus(run.summary.id if run else "", " ".join(request.words), request.place)
        self._latest = status
        if not run or run.summary.id != request.run_id:
            status.finish("not sent, because the run that it was meant for is gone")
            return
        try:
            commands = [Command.from_words(words) for words in (request.words, *request.then)]
        except Error as error:
            status.finish(_explain_parse_error(request.words, error))
            return
        status.command = ", ".join(map(str, commands))
        if (action := commands[0].a) in COMMANDS_WITH_RESULTS:
            self._with_results[action] = status
        threading.Thread(target=_send_and_wait, args=[run, commands, status], daemon=True).start()

    def _repeats_rollback(self, request: CommandRequest) -> bool:
        """Whether the user has asked for the same rollback again, before the page could show the first."""
        has_failed = self._latest is None or self._latest.css_class == "bad"
        return request.words[:1] == ["rollback"] and request == self._latest_request and not has_failed

    def latest_status(self, run: RunSource) -> CommandStatus | None:
        """The status of the page's last command, if that is still to be shown for `run`."""
        status = self._latest
        if status and status.applies_to(run) and time.monotonic() < status.expires:
            return status
        return None

    def results(self, run: RunSource) -> list[Message]:
        """The acks of this page's last validation and profile, as the journal has them."""
        ids = [status.ack["id"] for status in self._with_results.values() if status.ack and status.applies_to(run)]
        if not ids:
            return []
        return [ack for ack in run.summary.acks if ack["ok"] and ack.get("id") in ids]


def _explain_parse_error(words: list[str], error: Error) -> str:
    if decimal_comma := re.fullmatch(r"\d*,\d+(e-?\d+)?", words[-1]):
        return f"write a point, as in {decimal_comma[0].replace(',', '.')}"
    return str(error)


def _send_and_wait(run: RunSource, commands: list[Command], status: CommandStatus) -> None:
    try:
        for command in commands:
            ack = run.send(command)
            if not ack["ok"]:
                status.command = str(command)
                break
    except Error as error:
        status.finish(str(error))
    else:
        status.finish(display.outcome(ack), ack)
