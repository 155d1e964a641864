"""Sending a page's commands, and what came of them."""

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

ANSWER_SHOWN_SECONDS = 30
WITH_RESULTS = ("validate", "profile")


class Click(BaseModel):
    """A command as the browser sends it, with the run whose controls the user was looking at."""

    run: str
    run_id: str
    words: list[str]


@dataclass
class Answer:
    run_id: str
    command: str
    outcome: str = "waiting for the trainer"
    mood: str = "muted"
    ack: Message | None = None
    expires: float = math.inf

    def settle(self, outcome: str, ack: Message | None = None) -> None:
        self.outcome, self.mood, self.ack = outcome, "good" if ack and ack["ok"] else "bad", ack
        self.expires = time.monotonic() + ANSWER_SHOWN_SECONDS


class CommandSender:
    """Owns the answers to one page's commands."""

    def __init__(self) -> None:
        self._latest: Answer | None = None
        self._results: dict[str, Answer] = {}  # by command

    def send(self, click: Click, run: RunSource | None) -> None:
        """`run` is the one that has the click's name now. Does not wait for the trainer."""
        if run:
            run.read()
        answer = self._latest = Answer(run.summary.id if run else "", " ".join(click.words))
        if not run or run.summary.id != click.run_id:
            answer.settle("not sent, because the run that it was meant for is gone")
            return
        try:
            command = Command.from_words(click.words)
        except Error as error:
            decimal_comma = re.fullmatch(r"\d*,\d+(e-?\d+)?", click.words[-1])
            answer.settle(f"write a point, as in {decimal_comma[0].replace(',', '.')}" if decimal_comma else str(error))
            return
        answer.command = str(command)
        if command.a in WITH_RESULTS:
            self._results[command.a] = answer
        threading.Thread(target=_await_answer, args=[run, command, answer], daemon=True).start()

    def latest(self, run: RunSource) -> Answer | None:
        answer = self._latest
        return answer if answer and _current(answer, run) and time.monotonic() < answer.expires else None

    def results(self, run: RunSource) -> list[Message]:
        """The acks of this page's last validation and profile, as the journal has them."""
        ids = [answer.ack["id"] for answer in self._results.values() if answer.ack and _current(answer, run)]
        return [ack for ack in run.summary.acks if ack["ok"] and ack.get("id") in ids] if ids else []


def _current(answer: Answer, run: RunSource) -> bool:
    """Whether it is this run's, which has neither restarted nor gone back since."""
    return answer.run_id == run.summary.id and (answer.ack or {}).get("ts", math.inf) >= run.summary.rewound_at


def _await_answer(run: RunSource, command: Command, answer: Answer) -> None:
    try:
        ack = run.send(command)
    except Error as error:
        answer.settle(str(error))
    else:
        answer.settle(display.outcome(ack), ack)
