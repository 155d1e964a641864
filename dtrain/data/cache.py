"""The `cache` setting: each sample's fixed stage is computed once, and kept in a memory-mapped file.

The file lasts for one run, since nothing shows what else a Dataset's samples depend on. Only a folder of images under
known transforms has one that later runs share, in which each sample is stamped with the state of its file.
"""

import pickle
import shutil
import tempfile
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain import log, nests
from dtrain.cluster.local import Cluster
from dtrain.data import fingerprint, generators, stages
from dtrain.data.cache_files import ImageFiles, recipe_of
from dtrain.data.collate import stacked
from dtrain.data.image_steps import Shrink
from dtrain.data.order import Rows, Share
from dtrain.data.packing import is_plain
from dtrain.data.pickling import pickled
from dtrain.data.pipeline import Pass, Pipeline
from dtrain.data.slots import SlotFile
from dtrain.data.transforms import steps_of
from dtrain.errors import ConfigError

_ROOM = 8  # times the largest sample tried; the unused part of a slot takes no space, and a larger one is not kept


class Cache:
    """A Dataset of finished samples. Where they are all tensors of one shape, `passes` gives whole batches."""

    def __init__(self, dataset: Any, divided: stages.Stages, pipeline: Pipeline, name: str, cluster: Cluster) -> None:
        """Every rank calls this."""
        self._dataset, self._transform, self._stages = dataset, pipeline.transform, divided.for_cache()
        self._steps = self._present_steps()
        self._tried = stages.rows_to_try(dataset, pipeline.transform)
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
        self._digests = [] if self._files else list(map(fingerprint.digest, samples))
        layout = len(self), widths, _form(self._template), self._digests
        if self._files:
            path = self._files.cache_path(name, layout)
            for older in set(path.parent.glob(f"{path.name.partition('-')[0]}-*")) - {path}:
                older.unlink(missing_ok=True)
            self._slots = self._open(path, widths, each, "XDG_CACHE_HOME", "for later runs too")
        else:
            token = fingerprint.of_parts(cluster.broadcast(uuid.uuid4().hex), layout)
            path = Path(tempfile.gettempdir(), f"dtrain-{token}")
            self._slots = self._open(path, widths, each, "TMPDIR", "until the run ends")
            cluster.exchange(None)  # all have it open, and without a name it goes when they do
            path.unlink(missing_ok=True)
        if pixels:
            log.data.info("The cache stores images of over %s pixels smaller.", f"{pixels:,}")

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
        """Whether the set has the same transform still, and gives the same for a sample that is read anew."""
        if list(map(id, self._present_steps())) != list(map(id, self._steps)):
            return False
        if self._files:  # the stamps tell of the rest
            return self._files.recipe == recipe_of(self._dataset, self._stages)
        turn = epoch % len(self._tried)
        with generators.Watch():
            sample = self._stages.on_copy(self._dataset).fixed(self._tried[turn])
        return fingerprint.digest(sample) == self._digests[turn]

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
        missing = self._slots.stamps[index] != stamps
        if missing.any() and not self._store(index[missing].tolist(), stamps[missing].tolist()):
            return None
        columns, chosen = count(), torch.from_numpy(index)
        return nests.map_tensors(
            lambda like: self._slots.column(next(columns), like).index_select(0, chosen), self._template
        )

    def _store(self, rows: list[int], stamps: list[int]) -> bool:
        """Whether all could be stored, which a sample cannot if it is random or of another form."""
        with generators.Watch() as drawn:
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
        if self._slots.stamps[row] == stamp:
            return self._stages.finish(pickle.loads(self._slots.slot(0, row)))
        with generators.Watch() as drawn:
            sample = self._stages.fixed(row)
        if drawn:  # unlike those tried, this sample is random, and its draws have just been undone
            return self._stages.finish(self._stages.fixed(row))
        self._slots.write(row, stamp, [content := pickled(sample)])
        return self._stages.finish(pickle.loads(content))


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
