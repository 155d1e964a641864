"""Commands and signals on their way to a sync point, and how the ranks agree on them."""

from collections import deque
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
        self.urgent = False  # whether to hold a sync point after this step
        self._cluster = cluster
        self._asked: list[Request] = []
        self._received: deque[Command] = deque()

    def wake(self) -> None:
        """A single process need not wait for the step that was planned. Several ranks have to."""
        self.urgent = self._cluster.size == 1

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
        self.urgent = False
        asked, self._asked = self._asked, []
        received = [(self._received.popleft(), USER) for _ in range(len(self._received))]
        messages, asked_by_rank, received_by_rank = zip(*self._cluster.exchange((own, asked, received)), strict=True)
        if len({message.changes for message in messages}) > 1:
            raise Error("A hook changed the rate or a setting on some ranks only. It must do the same on every rank.")
        asked = list(asked_by_rank[0])
        for theirs in asked_by_rank[1:]:  # what several ranks ask for is done once
            asked += [request for request in theirs if request not in asked]
        self.agreed += asked + received_by_rank[0]
        return messages[0]._replace(stop=next(filter(None, (message.stop for message in messages)), ""))

    def drop_asked(self) -> None:
        """After a recovery, the steps at which hooks asked are taken again."""
        self._asked.clear()

    def take_unanswered(self) -> list[Request]:
        waiting = [*self.agreed, *((self._received.popleft(), USER) for _ in range(len(self._received)))]
        self.agreed.clear()
        return waiting
