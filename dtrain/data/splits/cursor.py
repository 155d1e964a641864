"""Reading a stream under random generators of its own, from its start or from a snapshot of its `state_dict`."""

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

from dtrain.data.datasets import set_epoch
from dtrain.data.packages import package_of
from dtrain.data.reading.workers import WorkerProcesses
from dtrain.data.rng.generator_finder import GeneratorFinder, stops_search
from dtrain.state import digest
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import nests, private, seeding
from dtrain.utils.seeding import RngStream

Item = tuple[int, Any]  # an index in the stream, and the sample or ready batch there

# A point from which a stream can go on. "index" counts the items read so far, "source" is the stream's own state, and
# "generators" are the states of its RNGs.
Bookmark = Mapping[str, Any]

_STORABLE_TYPES = type(None), int, float, str, bytes, Tensor, np.ndarray, np.generic


class Stream:
    """An iterable, and what is known of its ability to save and restore its position."""

    def __init__(self, source: Any, training: bool) -> None:
        self.source = source
        self.stateful = _find_stateful(source)  # the object with `state_dict` and `load_state_dict`, if any
        self.can_seek = False  # whether a loaded state has been seen to restore the position
        self.finished_epoch: int | None = None  # the epoch that was last read, if that was to its end
        self._training = training
        self._generators = GeneratorFinder({"stream": source})
        self._initial_state: Any = None
        self._state_is_sticky = False  # whether a loaded state also holds for later reads
        self._draws_while_reading = True  # and not only at its start, as for a shuffle

    def probe_seeking(self, seed: int, count: int) -> str:
        """Try the stream's state on `count` items, and set `can_seek`. Returns the reason if its state is of no use."""
        self.can_seek = False
        if self.stateful is None:
            return ""
        try:
            if self._initial_state is None:
                with RngStream(seed):
                    self._initial_state = _read_initial_state(self.stateful)
            reason = _find_lossy_stage(self.source) or self._try_seek(seed, count)
        except Exception as error:  # a fault that is not its state's is raised by the next read
            self._initial_state = None
            reason = f"raises {type(error).__name__} ({error})"
        self.can_seek = not reason
        return reason

    def _try_seek(self, seed: int, count: int) -> str:
        """Test whether a bookmark leads to the items that followed it. Returns the reason if it does not."""
        with closing(self.open(seed, 0)) as cursor:
            cursor.take(count)
            bookmark = cursor.add_bookmark()
            following = cursor.take(count)
        if bookmark is None:
            return "holds more than plain data"
        for draws_while_reading in (True, False):
            self._draws_while_reading = draws_while_reading
            if following and self._digest_from(bookmark, seed, count) == digest_items(following):
                self.finished_epoch = -1  # so that opening epoch 0 loads no state
                self._state_is_sticky = self._digest_from(None, seed, count) == digest_items(following)
                return ""
        return "does not restore its place exactly"

    def _digest_from(self, bookmark: Bookmark | None, seed: int, count: int) -> str:
        with closing(self.open(seed, 0, bookmark)) as cursor:
            return digest_items(cursor.take(count))

    def open(self, seed: int, epoch: int, bookmark: Bookmark | None = None) -> "Cursor":
        """Begin to read an epoch, at its start or at a bookmark."""
        state = self._state_to_load(epoch, bookmark)
        self.finished_epoch = None
        self._generators.search()
        source_rngs = self._generators.rngs
        epoch_seed = seeding.derive_seed(seed, "stream", epoch if self._training else "evaluation")
        rng_stream = RngStream(epoch_seed, source_rngs)
        owners = self.source, *(getattr(self.source, part, None) for part in ("dataset", "sampler", "batch_sampler"))
        with rng_stream:
            set_epoch(epoch, *owners)
            if self.stateful is not None and state is not None:
                self.stateful.load_state_dict(deepcopy(state))
                if not bookmark:  # the initial state may name the first epoch, and hold its generators
                    set_epoch(epoch, *owners)
                    seeding.seed_rngs(source_rngs, epoch_seed)
        cursor = Cursor(self, epoch, rng_stream, bookmark)
        if bookmark and self._draws_while_reading:
            saved = _upgrade_rng_states(bookmark["generators"])
            rng_stream.states = [*saved, *rng_stream.states[len(saved) :]]
        return cursor

    def _state_to_load(self, epoch: int, bookmark: Bookmark | None) -> Any:
        if bookmark:
            return bookmark["source"]
        if self.finished_epoch == epoch - 1 and not self._state_is_sticky:
            return None  # the epoch goes on from whatever state the end of the one before has left
        return self._initial_state


class Cursor:
    """One read through a stream. Closing it ends any processes that the read has started."""

    def __init__(self, stream: Stream, epoch: int, rng_stream: RngStream, bookmark: Bookmark | None) -> None:
        self.index = bookmark["index"] if bookmark else 0  # of the next item
        self._stream = stream
        self._epoch = epoch
        self._rng_stream = rng_stream
        self._processes = WorkerProcesses()
        self._bookmarks = deque([bookmark] if bookmark else [])
        self._next_bookmark_index = 0
        try:
            with rng_stream:
                if _only_batches_a_stream(stream.source):
                    items = _batch_directly(stream.source)
                else:
                    items = self._processes.iterate(stream.source)
                self._items = enumerate(items, self.index)
        except BaseException:
            self.close()
            raise

    def take(self, count: int) -> list[Item]:
        """Return the next `count` items, or fewer at the end of the stream."""
        with self._rng_stream:
            items = list(islice(self._items, count))
        self.index += len(items)
        if len(items) < count:
            self._stream.finished_epoch = self._epoch
        return items

    @property
    def is_bookmark_due(self) -> bool:
        return self._stream.can_seek and self.index >= self._next_bookmark_index

    def add_bookmark(self) -> Bookmark | None:
        """Bookmark the current position. Returns None if the stream's state is not plain data."""
        assert self._stream.stateful is not None
        state = self._stream.stateful.state_dict()
        leaves = nests.leaves(state)
        self._next_bookmark_index = self.index + len(leaves)  # a large state, such as a shuffle buffer, is taken seldom
        if not all(isinstance(leaf, _STORABLE_TYPES) for leaf in leaves):
            return None
        bookmark = {"index": self.index, "source": deepcopy(state), "generators": self._rng_stream.states}
        self._bookmarks.append(bookmark)
        return bookmark

    def bookmark_before(self, index: int) -> Bookmark | None:
        """Return the latest bookmark from which the item at `index` can be reached. Earlier ones are forgotten."""
        while len(self._bookmarks) > 1 and self._bookmarks[1]["index"] <= index:
            self._bookmarks.popleft()
        return self._bookmarks[0] if self._bookmarks and self._bookmarks[0]["index"] <= index else None

    def close(self) -> None:
        self._processes.close()


def digest_items(items: list[Item]) -> str:
    """Return a digest of the items, without their indices. Raises DigestError."""
    return digest.of_object([item for _, item in items], name="items")


def _find_stateful(source: Any) -> Any:
    """Return the source or its dataset, whichever can save and load a state, or else None."""
    candidates = [source]
    if isinstance(source, DataLoader) and not source.num_workers:  # workers would hold the dataset's state
        candidates.append(source.dataset)
    for candidate in candidates:
        if hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict"):
            return candidate
    return None


def _read_initial_state(stateful: Any) -> Any:
    # A Hugging Face stream tells where its last read ended, and starts anew unless a state has been loaded.
    return {} if package_of(type(stateful)) == "datasets" else deepcopy(stateful.state_dict())


def _find_lossy_stage(source: Any) -> str:
    """Return why the state of a Hugging Face stream, which the source may wrap, cannot be relied on, or else ""."""
    if "datasets" not in sys.modules:
        return ""
    for group in ObjectGraph({"stream": source}, WalkRules(stop=stops_search)).groups:
        name = group.cls.__name__
        is_stage = package_of(group.cls) == "datasets" and "Iterable" in name
        if is_stage and name not in private.STREAM_STAGES_SAVED_IN_FULL:
            return f"is not known to hold all of Hugging Face's {name}"
    return ""


def _upgrade_rng_states(states: list[Any]) -> list[Any]:
    """Convert states of format 2, which kept Python's and numpy's twisters as 624 words and a position, in bytes."""
    python, numpy, *others = states
    if isinstance(python[0], bytes):
        position, *words = np.frombuffer(python[0], np.uint32).tolist()
        python = 3, (*words, position), python[1]
    if not isinstance(numpy, Mapping):
        *words, position = np.frombuffer(numpy[0], np.uint32).tolist()
        numpy = "MT19937", words, position, numpy[1] is not None, numpy[1] or 0.0
    return [python, numpy, *others]


def _only_batches_a_stream(loader: Any) -> bool:
    """Whether a source is a DataLoader that does no more than batch an IterableDataset in this process."""
    if type(loader) is not DataLoader or loader.num_workers or loader.pin_memory or not loader.batch_size:
        return False
    return isinstance(loader.dataset, IterableDataset) and not isinstance(loader.dataset, IterDataPipe)


def _batch_directly(loader: Any) -> Iterator[Any]:
    """Iterate over the batches of such a DataLoader without its own iterator, which is slower."""
    samples = iter(loader.dataset)  # at once, as the loader would
    size = loader.batch_size

    def batches() -> Iterator[Any]:
        while len(batch := list(islice(samples, size))) == size:
            yield loader.collate_fn(batch)
        if batch and not loader.drop_last:
            yield loader.collate_fn(batch)

    return batches()
