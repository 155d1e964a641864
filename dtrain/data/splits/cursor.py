"""Reading a stream under random generators of its own, from its start or from a mark that its `state_dict` gave."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from dtrain.data.reading.workers import Workers
from dtrain.data.rng.own_generators import OwnGenerators, package_of, stops_search
from dtrain.data.sampler import set_epoch
from dtrain.state import digest
from dtrain.state.walker import Graph, Rules
from dtrain.utils import nests, private, seeding
from dtrain.utils.seeding import RngStream

Item = tuple[int, Any]  # with its place in the stream
Mark = Mapping[str, Any]  # "index": the items read so far; "source": the stream's own state; "generators": theirs

_PLAIN = type(None), int, float, str, bytes, Tensor, np.ndarray, np.generic


class Stream:
    """An iterable, and what is known of its way to save and restore its place."""

    def __init__(self, source: Any, training: bool) -> None:
        self.source, self._training = source, training
        self.generators = OwnGenerators({"stream": source})
        through = isinstance(source, DataLoader) and not source.num_workers  # workers would hold the state
        owners = (source, source.dataset) if through else (source,)
        self.owner = next((o for o in owners if hasattr(o, "state_dict") and hasattr(o, "load_state_dict")), None)
        self.seeks = False
        self.ended: int | None = None  # the epoch that was last read, if that was to its end
        self._initial: Any = None
        self._sticky = False  # a loaded state also holds for later readings
        self._draws_as_it_goes = True  # and not only at its start, as for a shuffle

    def try_state(self, seed: int, count: int) -> str:
        """Decide whether to seek by the stream's state. Returns why not, if it has one that is of no use."""
        self.seeks = False
        if self.owner is None:
            return ""
        try:
            if self._initial is None:
                with RngStream(seed):
                    self._initial = _initial_state(self.owner)
            why_not = _lossy_stage(self.source) or self._rehearse_seek(seed, count)
        except Exception as error:  # a fault that is not its state's is raised by the next reading
            self._initial, why_not = None, f"raises {type(error).__name__} ({error})"
        self.seeks = not why_not
        return why_not

    def _rehearse_seek(self, seed: int, count: int) -> str:
        with closing(self.open(seed, 0)) as cursor:
            cursor.take(count)
            mark, following = cursor.mark(), cursor.take(count)
        if mark is None:
            return "holds more than plain data"
        for draws in (True, False):
            self._draws_as_it_goes = draws
            if following and self._digest(seed, count, mark) == digest_of(following):
                self.ended = -1  # so that nothing is loaded
                self._sticky = self._digest(seed, count, None) == digest_of(following)
                return ""
        return "does not restore its place exactly"

    def _digest(self, seed: int, count: int, mark: Mark | None) -> str:
        with closing(self.open(seed, 0, mark)) as cursor:
            return digest_of(cursor.take(count))

    def open(self, seed: int, epoch: int, mark: Mark | None = None) -> "Cursor":
        """An epoch that follows the end of the one before goes on from whatever state that left."""
        follows, self.ended = self.ended == epoch - 1 and not self._sticky, None
        state = mark["source"] if mark else None if follows else self._initial
        self.generators.search()
        own, value = self.generators.rngs, seeding.derive(seed, "stream", epoch if self._training else "evaluation")
        private = RngStream(value, own)
        owners = self.source, *(getattr(self.source, part, None) for part in ("dataset", "sampler", "batch_sampler"))
        with private:
            set_epoch(epoch, *owners)
            if self.owner is not None and state is not None:
                self.owner.load_state_dict(deepcopy(state))
                if not mark:  # the initial state may name the first epoch
                    set_epoch(epoch, *owners)
                    seeding.seed_rngs(own, value)  # and hold its generators
        cursor = Cursor(self, epoch, private, mark)
        if mark and self._draws_as_it_goes:
            saved = _upgraded(mark["generators"])
            private.states = [*saved, *private.states[len(saved) :]]
        return cursor


def digest_of(items: list[Item]) -> str:
    """Raises CannotTell."""
    return digest.of([item for _, item in items], name="items")


def _initial_state(owner: Any) -> Any:
    """A Hugging Face stream tells where its last reading ended, and starts anew unless a state has been loaded."""
    return {} if package_of(type(owner)) == "datasets" else deepcopy(owner.state_dict())


def _lossy_stage(source: Any) -> str:
    """Why the state of a Hugging Face stream, which the source may wrap, cannot be relied on."""
    if "datasets" not in sys.modules:
        return ""
    for group in Graph({"stream": source}, Rules(stop=stops_search)).groups:
        name = group.cls.__name__
        is_stage = package_of(group.cls) == "datasets" and "Iterable" in name
        if is_stage and name not in private.STREAM_STAGES_SAVED_IN_FULL:
            return f"is not known to hold all of Hugging Face's {name}"
    return ""


def _upgraded(states: list[Any]) -> list[Any]:
    """Format 2 kept the twisters of Python and numpy as their 624 words and their position, in bytes."""
    python, numpy, *others = states
    if isinstance(python[0], bytes):
        position, *words = np.frombuffer(python[0], np.uint32).tolist()
        python = 3, (*words, position), python[1]
    if not isinstance(numpy, Mapping):
        *words, position = np.frombuffer(numpy[0], np.uint32).tolist()
        numpy = "MT19937", words, position, numpy[1] is not None, numpy[1] or 0.0
    return [python, numpy, *others]


class Cursor:
    """One reading of a stream. It owns any processes that the reading starts."""

    def __init__(self, stream: Stream, epoch: int, private: RngStream, mark: Mark | None) -> None:
        self._stream, self._epoch, self._private, self._workers = stream, epoch, private, Workers()
        self.index = mark["index"] if mark else 0
        self._marks = deque([mark] if mark else [])
        self._next_mark = 0
        try:
            with private:
                items = _batches_of(stream.source) or self._workers.iterate(stream.source)
                self._items = enumerate(items, self.index)
        except BaseException:
            self.close()
            raise

    def take(self, count: int) -> list[Item]:
        """The next items. They are fewer only at the end."""
        with self._private:
            items = list(islice(self._items, count))
        self.index += len(items)
        if len(items) < count:
            self._stream.ended = self._epoch
        return items

    @property
    def wants_mark(self) -> bool:
        return self._stream.seeks and self.index >= self._next_mark

    def mark(self) -> Mark | None:
        """Note the present place, if it is plain data. A large state, such as a shuffle buffer, is noted seldom."""
        assert self._stream.owner is not None
        state = self._stream.owner.state_dict()
        parts = nests.leaves(state)
        self._next_mark = self.index + len(parts)
        if not all(isinstance(part, _PLAIN) for part in parts):
            return None
        self._marks.append({"index": self.index, "source": deepcopy(state), "generators": self._private.states})
        return self._marks[-1]

    def mark_before(self, index: int) -> Mark | None:
        """The latest mark from which the item at `index` can be reached. Earlier ones are forgotten."""
        while len(self._marks) > 1 and self._marks[1]["index"] <= index:
            self._marks.popleft()
        return self._marks[0] if self._marks and self._marks[0]["index"] <= index else None

    def close(self) -> None:
        self._workers.close()


def _batches_of(loader: Any) -> Iterator[Any] | None:
    """What a DataLoader gives, if all that it does is to batch a stream here. Its own iterator is slower."""
    if type(loader) is not DataLoader or loader.num_workers or loader.pin_memory or not loader.batch_size:
        return None
    if not isinstance(loader.dataset, IterableDataset) or isinstance(loader.dataset, IterDataPipe):
        return None
    samples, size = iter(loader.dataset), loader.batch_size

    def batches() -> Iterator[Any]:
        while len(batch := list(islice(samples, size))) == size:
            yield loader.collate_fn(batch)
        if batch and not loader.drop_last:
            yield loader.collate_fn(batch)

    return batches()
