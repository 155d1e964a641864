"""The `cache` setting: each sample's fixed stage is computed once, and kept in a memory-mapped file.

The file lasts for one run, since nothing shows what else a Dataset's samples depend on. Only a folder of images under
known transforms has one that later runs share, in which each sample is stamped with the state of its file.
"""

import pickle
import re
import shutil
import socket
import tempfile
import uuid
from contextlib import suppress
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.data import datasets
from dtrain.data.cache import stages
from dtrain.data.cache.image_steps import Shrink
from dtrain.data.cache.pickling import pickled
from dtrain.data.cache.recipe import ImageFiles, recipe_of
from dtrain.data.cache.slots import SlotFile
from dtrain.data.fingerprint import holdings
from dtrain.data.order import Rows, Share
from dtrain.data.reading.collate import stacked
from dtrain.data.reading.packing import is_plain
from dtrain.data.reading.pipeline import Pass, Pipeline
from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.transforms import steps_of
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.state.walker import Rules
from dtrain.utils import nests, seeding

_ROOM = 8  # times the largest sample tried; the unused part of a slot takes no space, and a larger one is not kept
_OWN_TRANSFORM = re.compile(r"^dataset(\.dataset)*\.transforms?(\W|$)")


class Cache:
    """A Dataset of finished samples. Where they are all tensors of one shape, `passes` gives whole batches."""

    def __init__(self, dataset: Any, divided: stages.Stages, pipeline: Pipeline, name: str, cluster: Cluster) -> None:
        """Every rank calls this."""
        self._dataset, self._transform, self._stages = dataset, pipeline.transform, divided.for_cache()
        self._steps = self._present_steps()
        self._tried = stages.rows_to_try(dataset)
        self._generators, self._global_rngs = OwnGenerators({"dataset": dataset}), seeding.global_rngs()
        self._began_with: dict[str, Any] | None = None  # the marks of what the set held when the cache was first used
        self._memos: set[str] = set()  # the names of what reading changes
        self._unreadable: set[str] = set()
        self._digests: list[str] = []  # of the samples tried
        with self._detector():
            samples = list(map(self._stages.on_copy(dataset).fixed, self._tried))
        self._template = None if self._stages.late or pipeline.collate or pipeline.length else _as_tensors(samples)
        pixels = sum(step.pixels for step in self._stages.early if isinstance(step, Shrink))
        if self._template is not None:
            widths = [leaf[0].nbytes for leaf in nests.tensors(self._template)]
            each = sum(widths)
        else:
            sizes = [len(pickled(sample)) for sample in samples]
            widths = [_ROOM * max(*sizes, pixels)]
            each = min(sum(sizes) // len(sizes) + 4096, *widths)
        recipe = recipe_of(dataset, self._stages)
        self._files = ImageFiles(dataset, recipe) if recipe else None
        layout = len(self), widths, _form(self._template), None if self._files else digest.of(samples)
        if self._files:
            path = self._files.cache_path(name, layout)
            for older in set(path.parent.glob(f"{path.name.partition('-')[0]}-*")) - {path}:
                older.unlink(missing_ok=True)
            self._slots = self._open(path, widths, each, "XDG_CACHE_HOME", "for later runs too")
        else:
            token = digest.of([cluster.broadcast(uuid.uuid4().hex), socket.gethostname(), layout])
            path = Path(tempfile.gettempdir(), f"dtrain-{token}")
            self._slots = self._open(path, widths, each, "TMPDIR", "until the run ends")
            cluster.exchange(None)  # all have it open, and without a name it goes when they do
            path.unlink(missing_ok=True)
        if pixels:
            log.data.info("The cache stores images of over %s pixels smaller.", f"{pixels:,}")

    def __getstate__(self) -> dict[str, Any]:
        """The marks hold functions, and mean nothing in a spawned worker."""
        return vars(self) | {"_began_with": {}}

    def _open(self, path: Path, widths: list[int], each: int, variable: str, lasting: str) -> SlotFile:
        """`each` is the bytes of a usual sample, and `variable` the environment's name for the folder."""
        folder, needed, advice = path.parent, each * len(self), f"Set {variable} to another folder, or cache = false."
        try:
            folder.mkdir(parents=True, exist_ok=True)
            taken, free = path.stat().st_blocks * 512 if path.exists() else 0, shutil.disk_usage(folder).free
            if needed - taken > 0.9 * free:
                room = f"{folder}, which has {_size(free)} free"
                raise ConfigError(f"The cache would take about {_size(needed)} in {room}. {advice}")
            slots = SlotFile.open(path, len(self), widths)
        except OSError as error:
            raise ConfigError(f"The cache cannot be kept in {folder}: {error.strerror}. {advice}") from None
        log.data.info("The cache of %d samples takes about %s in %s, %s.", len(self), _size(needed), folder, lasting)
        return slots

    def is_current(self, epoch: int) -> bool:
        """Whether the set has the same steps still, and holds the same. Call this before each reading.

        A sample that is read anew may also show a change to what the set does not hold, such as a file.
        """
        if list(map(id, self._present_steps())) != list(map(id, self._steps)):
            return False
        self._stages = self._stages.on(self._dataset)
        if self._files:  # the stamps tell of the rest
            recipe, self._files = self._files.recipe, ImageFiles(self._dataset, self._files.recipe)
            return recipe == recipe_of(self._dataset, self._stages)
        self._generators.search()
        if self._began_with is None:
            self._begin()
            return True
        turn = epoch % len(self._tried)
        marks = holdings.without(self._memos, self._marks())
        return marks == self._began_with and self._read_anew([self._tried[turn]]) == [self._digests[turn]]

    def _begin(self) -> None:
        before = self._marks()
        others = [seeding.derive("memo", number) % len(self) for number in range(4)]  # a memo has the tried ones by now
        self._digests = self._read_anew(self._tried + others)
        self._memos = holdings.changed(before, after := self._marks())
        self._began_with = holdings.without(self._memos, after)

    def _marks(self) -> dict[str, Any]:
        """Equal to those taken before, by name, if the part has not changed."""
        held = holdings.holdings_of("dataset", self._dataset, len(self), _OWN_TRANSFORM, tools=True)
        fixed_steps = stages.own_steps(self._dataset) if self._stages.outer is None else []
        parts = held.bulk | {"steps": [*fixed_steps, *self._stages.early]}
        marks = dict(held.details)
        for name, part in parts.items():
            try:
                marks[name] = _mark(name, part)
            except digest.CannotTell as why:
                marks[name] = str(why)
                if name not in self._unreadable:
                    log.data.warning(
                        "%s, so the cache would miss an edit to it. If you edit it, set cache = false.", why
                    )
                    self._unreadable.add(name)
        return marks

    def _read_anew(self, rows: list[int]) -> list[str]:
        copy = self._stages.on_copy(self._dataset)
        with seeding.RngStream(0, self._generators.rngs):
            return [digest.of(copy.fixed(row)) for row in rows]

    def _detector(self) -> seeding.RngUseDetector:
        return seeding.RngUseDetector(self._global_rngs + self._generators.rngs)

    def _present_steps(self) -> list[Any]:
        return stages.own_steps(self._dataset) + steps_of(self._transform)

    def has_batches(self, rows: Rows) -> bool:
        """Whether `passes` has next to nothing left to read for these rows."""
        return self._template is not None and bool((self._slots.stamps[rows] != 0).mean() >= 0.99)

    def passes(self, rows: list[int], share: Share) -> list[Pass] | None:
        """One rank's passes over the rows of a step, or None if they have to be made from samples."""
        if self._template is None:
            return None
        passes = [(self._collated(rows[start:end]), rows[start:end]) for start, end in share.cuts(len(rows))]
        return None if any(batch is None for batch, _ in passes) else passes

    def _collated(self, rows: list[int]) -> Any:
        index = np.array(rows)
        stamps = np.array([self._files.stamp(row) for row in rows]) if self._files else np.ones_like(index)
        missing = self._slots.missing(index, stamps)
        if missing and not self._store(index[missing].tolist(), stamps[missing].tolist()):
            return None
        columns, chosen = count(), torch.from_numpy(index)
        return nests.map_tensors(
            lambda like: self._slots.column(next(columns), like).index_select(0, chosen), self._template
        )

    def _store(self, rows: list[int], stamps: list[int]) -> bool:
        """Whether all could be stored, which a sample cannot if it is random or of another form."""
        with self._detector() as drawn:
            batch = _as_tensors([self._stages.fixed(row) for row in rows])
        if drawn or _form(batch) != _form(self._template):
            for row, stamp in zip(rows, stamps, strict=True) if len(rows) > 1 else ():
                self._store([row], [stamp])
            return False
        columns = [
            leaf.detach().reshape(len(rows), -1).contiguous().view(torch.uint8).numpy() for leaf in nests.tensors(batch)
        ]
        return all(map(self._slots.write, rows, stamps, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Any:
        if self._template is not None:
            return self._stages.fixed(row)
        stamp = self._files.stamp(row) if self._files else 1
        if self._slots.holds(row, stamp):
            return self._stages.finish(pickle.loads(self._slots.slot(0, row)))
        with self._detector() as drawn:
            sample = self._stages.fixed(row)
        if drawn:  # unlike those tried, this sample is random, and its draws have just been undone
            return self._stages.finish(self._stages.fixed(row))
        self._slots.write(row, stamp, [content := pickled(sample)])
        return self._stages.finish(pickle.loads(content))


def _mark(name: str, part: Any) -> Any:
    """A Hugging Face set cannot be edited. Raises CannotTell."""
    if datasets.is_hugging_face(part):
        return id(part), repr(part.format)
    if _are_alike_vectors(part):  # such as encoded files. Joined, they are read in a fifth of the time.
        part = [list(map(Tensor.numel, part)), torch.cat(part).detach()]
    return digest.of(part, Rules(stop=holdings.is_ours), name)


def _are_alike_vectors(part: Any) -> bool:
    if type(part) is not list or set(map(type, part)) != {Tensor} or not is_plain(part[0]):
        return False
    return set(map(attrgetter("ndim", "dtype", "is_cpu"), part)) == {(1, part[0].dtype, True)} and part[0].nbytes < 4096


def _as_tensors(samples: list[Any]) -> Any:
    """The samples as a batch, if that consists of tensors alone."""
    with suppress(ConfigError):
        batch = stacked(samples)
        if all(is_plain(leaf) and leaf.numel() for leaf in nests.leaves(batch)):
            return batch
    return None


def _form(batch: Any) -> str:
    return repr(nests.map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), batch))


def _size(amount: int) -> str:
    return f"{amount / 1e9:,.1f} GB" if amount >= 1e9 else f"{max(1, amount / 1e6):.0f} MB"
