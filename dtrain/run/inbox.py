"""Commands and signals on their way to a sync point, and how the ranks agree on them."""

from collections import deque
from difflib import SequenceMatcher
from functools import reduce
from typing import NamedTuple

from dtrain.cluster.local import Cluster
from dtrain.errors import Error
from dtrain.link.messages import Command
from dtrain.storage.changes import USER

Request = tuple[Command, str]  # a command and its source, such as USER


class RankMessage(NamedTuple):
    """A rank's message at a sync point. Any rank can stop the run; in the other fields, the chief's holds."""

    stop: str  # a signal's name, or time_limit
    changes: int  # how many changes are in force, which must be equal on all ranks
    steps_per_sync: int  # until the next sync point
    save: bool  # whether the clock asks for a checkpoint
    compare: bool  # whether it asks for a comparison of the ranks' weights


class Inbox:
    """Queues the commands that have no answer yet, and gives every rank the same ones at a sync point."""

    def __init__(self, cluster: Cluster) -> None:
        self.agreed: deque[Request] = deque()  # the same on every rank
        self._sync_point_due = False
        self._cluster = cluster
        self._internal_requests: list[Request] = []  # from hooks and the schedule
        self._external_commands: deque[Command] = deque()  # from outside, appended by other threads

    @property
    def sync_point_due(self) -> bool:
        """Whether to hold a sync point after this step. All ranks agree, even if only one has a command."""
        return self._sync_point_due

    def wake(self) -> None:
        """Ask for a sync point after this step. Several ranks cannot, and wait for the planned one."""
        if self._cluster.size == 1:
            self._sync_point_due = True

    def force_sync_point(self) -> None:
        """Hold a sync point after this step. Every rank must call this at the same step."""
        self._sync_point_due = True

    def receive(self, command: Command) -> None:
        """Queue a command from outside the run. Any thread may call this."""
        self._external_commands.append(command)
        self.wake()

    def request(self, command: Command, by: str) -> None:
        """Queue a command from a hook or the schedule."""
        self._internal_requests.append((command, by))
        self.wake()

    def agree(self, local: RankMessage) -> RankMessage:
        """Exchange messages with all ranks, add their commands to `agreed`, and return the message that holds."""
        self._sync_point_due = False
        internal = self._internal_requests
        self._internal_requests = []
        gathered = self._cluster.all_gather((local, internal, self._take_external_requests()))
        messages, internal_by_rank, external_by_rank = zip(*gathered, strict=True)
        if len({message.changes for message in messages}) > 1:
            raise Error("A hook changed the rate or a setting on some ranks only. It must do the same on every rank.")
        self.agreed += reduce(merge_requests, internal_by_rank) + external_by_rank[0]
        stop = next((message.stop for message in messages if message.stop), "")
        return messages[0]._replace(stop=stop)

    def drop_internal_requests(self) -> None:
        """Drop the queued commands of hooks and the schedule, since a recovery takes their steps again."""
        self._internal_requests.clear()

    def take_unanswered(self) -> list[Request]:
        """Remove and return the commands that were agreed or have come from outside."""
        unanswered = [*self.agreed, *self._take_external_requests()]
        self.agreed.clear()
        return unanswered

    def _take_external_requests(self) -> list[Request]:
        # One at a time, since another thread may be appending.
        return [(self._external_commands.popleft(), USER) for _ in range(len(self._external_commands))]


def merge_requests(ours: list[Request], theirs: list[Request]) -> list[Request]:
    """Merge two ranks' requests, keeping each rank's order. A request that both have is kept once."""
    requests = []
    for tag, start, end, their_start, their_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        requests += ours[start:end]
        if tag != "equal":
            requests += theirs[their_start:their_end]
    return requests
