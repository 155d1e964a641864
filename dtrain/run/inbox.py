"""Commands and signals on their way to a sync point, and how the ranks agree on them."""

from collections import deque
from difflib import SequenceMatcher
from functools import reduce
from typing import NamedTuple

from dtrain.cluster.local import Cluster
from dtrain.errors import Error
from dtrain.link.messages import Command
from dtrain.storage.changes import USER

Request = tuple[Command, str]  # with its source


class RankMessage(NamedTuple):
    """What each rank brings to a sync point. Any rank can stop the run; in the rest, the chief's message holds."""

    stop: str  # a signal's name, or time_limit
    changes: int  # how many are in force
    stride: int  # steps until the next sync point
    save: bool  # whether the clock asks for a checkpoint
    compare: bool  # and for a comparison of the ranks' weights


class Inbox:
    """Owns the commands that have not been answered yet."""

    def __init__(self, cluster: Cluster) -> None:
        self.agreed: deque[Request] = deque()  # alike on every rank
        self._urgent = False
        self._cluster = cluster
        self._asked: list[Request] = []
        self._received: deque[Command] = deque()

    @property
    def urgent(self) -> bool:
        """Whether to hold a sync point after this step. It is alike on every rank, whatever only one has been told."""
        return self._urgent

    def wake(self) -> None:
        """A single process need not wait for the step that was planned. Several ranks have to."""
        if self._cluster.size == 1:
            self._urgent = True

    def force_sync_point(self) -> None:
        """Hold one after this step. Every rank must call this at the same step."""
        self._urgent = True

    def receive(self, command: Command) -> None:
        """From outside, on any thread."""
        self._received.append(command)
        self.wake()

    def ask(self, command: Command, by: str) -> None:
        """From a hook or the schedule."""
        self._asked.append((command, by))
        self.wake()

    def agree(self, own: RankMessage) -> RankMessage:
        """Put every rank's commands in `agreed`, and return what holds for all."""
        self._urgent = False
        asked, self._asked = self._asked, []
        received = [(self._received.popleft(), USER) for _ in range(len(self._received))]
        messages, asked_by_rank, received_by_rank = zip(*self._cluster.exchange((own, asked, received)), strict=True)
        if len({message.changes for message in messages}) > 1:
            raise Error("A hook changed the rate or a setting on some ranks only. It must do the same on every rank.")
        self.agreed += reduce(merged, asked_by_rank) + received_by_rank[0]
        return messages[0]._replace(stop=next(filter(None, (message.stop for message in messages)), ""))

    def drop_asked(self) -> None:
        """After a recovery, the steps at which hooks asked are taken again."""
        self._asked.clear()

    def take_unanswered(self) -> list[Request]:
        waiting = [*self.agreed, *((self._received.popleft(), USER) for _ in range(len(self._received)))]
        self.agreed.clear()
        return waiting


def merged(ours: list[Request], theirs: list[Request]) -> list[Request]:
    """Two ranks' requests, with each rank's in its own order. What both ask for is done once."""
    requests = []
    for tag, start, end, their_start, their_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        requests += ours[start:end]
        if tag != "equal":
            requests += theirs[their_start:their_end]
    return requests
