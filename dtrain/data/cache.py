"""The `cache` setting: each sample's fixed stage is computed once, and kept in a memory-mapped file.

The file lasts for one run, since nothing shows what else a Dataset's samples depend on. Only a folder of images under
known transforms has one that later runs share, in which each sample is stamped with the state of its file.
"""

import io
import os
import pickle
import shutil
import sys
import tempfile
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dtrain import log, nests, seeding
from dtrain.cluster.local import Cluster
from dtrain.data import datasets, fingerprint, generators, stages
from dtrain.data.collate import stacked
from dtrain.data.order import Rows, Share
from dtrain.data.packing import is_plain
from dtrain.data.pipeline import Pass, Pipeline
from dtrain.data.slots import SlotFile
from dtrain.data.transforms import is_torchvision, package_of, steps_of
from dtrain.errors import ConfigError

_VERSION = 1  # of what a shared file holds
_ROOM = 8  # times the largest sample tried; the unused part of a slot takes no space, and a larger one is not kept


class Cache:
    """A Dataset of finished samples. Where they are all tensors of one shape, `passes` gives whole batches."""

    def __init__(self, dataset: Any, divided: stages.Stages, pipeline: Pipeline, name: str, cluster: Cluster) -> None:
        """Every rank calls this."""
        self._dataset, self._transform, self._stages = dataset, pipeline.transform, divided.shrunk()
        self._steps = self._present_steps()
        self._tried = fingerprint.spread(len(dataset), stages.TRIED)
        samples = list(map(self._stages.on_copy(dataset).fixed, self._tried))
        self._template = None if self._stages.late or pipeline.collate or pipeline.length else _as_tensors(samples)
        if self._template is not None:
            widths = [leaf[0].nbytes for leaf in nests.tensors(self._template)]
            each = sum(widths)
        else:
            sizes = [len(_pickled(sample)) for sample in samples]
            widths = [_ROOM * max(sizes)]
            each = min(sum(sizes) // len(sizes) + 4096, *widths)
        self._files = _files(dataset, self._stages)
        self._digests = [] if self._files else list(map(fingerprint.digest, samples))
        self._slots = self._open(name, widths, each * len(dataset), cluster)
        for step in self._stages.early:
            if isinstance(step, stages.Shrink):
                log.data.info("The cache stores images of over %s pixels smaller.", f"{step.pixels:,}")

    def _open(self, name: str, widths: list[int], needed: int, cluster: Cluster) -> SlotFile:
        layout = [_VERSION, len(self), widths, _form(self._template)]
        if self._files:
            folder, variable = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dtrain/samples"), "XDG_CACHE_HOME"
            place = self._files.place, name, self._files.recipe
            path = (
                folder.expanduser() / f"{fingerprint.of_parts(place)}-{fingerprint.of_parts(layout, self._files.names)}"
            )
        else:
            name = fingerprint.of_parts(cluster.broadcast(uuid.uuid4().hex), layout, self._digests)
            path, variable = Path(tempfile.gettempdir(), f"dtrain-{name}"), "TMPDIR"
        advice = f"Set {variable} to another folder, or cache = false."
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            for older in path.parent.glob(path.name.partition("-")[0] + "-*") if self._files else ():
                if older != path:  # of the same folder, when it had other files
                    older.unlink(missing_ok=True)
            taken, free = path.stat().st_blocks * 512 if path.exists() else 0, shutil.disk_usage(path.parent).free
            if needed - taken > 0.9 * free:
                room = f"{path.parent}, which has {_size(free)} free"
                raise ConfigError(f"The cache would take about {_size(needed)} in {room}. {advice}")
            slots = SlotFile.open(path, len(self), widths)
        except OSError as error:
            raise ConfigError(f"The cache cannot be kept in {path.parent}: {error.strerror}. {advice}") from None
        if not self._files:
            cluster.exchange(None)  # all have it open, and without a name it goes when they do
            path.unlink(missing_ok=True)
        lasting = "for later runs too" if self._files else "until the run ends"
        log.data.info(
            "The cache of %s samples takes about %s in %s, %s.", f"{len(self):,}", _size(needed), path.parent, lasting
        )
        return slots

    def is_current(self, epoch: int) -> bool:
        """Whether the set has the same transform still, and gives the same for a sample that is read anew."""
        if list(map(id, self._present_steps())) != list(map(id, self._steps)):
            return False
        if self._files:  # the stamps tell of the rest
            return self._files.recipe == _recipe(self._dataset, self._stages)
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
        self._slots.write(row, stamp, [pickled := _pickled(sample)])
        return self._stages.finish(pickle.loads(pickled))


class _Files:
    """The image file of each row, and the `recipe` by which a file becomes a sample."""

    def __init__(self, listing: Any, rows: Rows | None, recipe: str) -> None:
        self._listing, self._rows, self.recipe = listing, rows, recipe
        ends = (os.path.abspath(listing[row][0]) for row in (0, len(listing) - 1))  # noqa: PTH100
        self.place = os.path.commonpath(ends), fingerprint.digest(rows)
        self.names = fingerprint.of_files(listing)

    def stamp(self, row: int) -> int:
        """Changes with the file and its label."""
        path, label = self._listing[row if self._rows is None else self._rows[row]]
        with suppress(OSError):  # reading it will name the fault
            status = os.stat(path)  # noqa: PTH116
            return (
                seeding.derive(
                    Path(path).name, label, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                )
                or 1
            )
        return -1


def _files(dataset: Any, divided: stages.Stages) -> _Files | None:
    """If the fixed stage depends on nothing but a sample's file and a known recipe."""
    inner, rows = datasets.unwrapped(dataset)
    listed = type(inner) is datasets.Listing or datasets.is_image_folder(inner)
    recipe = _recipe(dataset, divided) if listed else ""
    return _Files(getattr(inner, "samples", inner), rows, recipe) if recipe else None


def _recipe(dataset: Any, divided: stages.Stages) -> str:
    """A digest of the fixed steps for a folder of images. It is empty if one is the user's code."""
    inner = datasets.unwrapped(dataset)[0]
    steps = [*steps_of(getattr(inner, "loader", None)), *steps_of(getattr(inner, "target_transform", None))]
    steps += (stages.own_steps(dataset) if divided.outer is None else []) + divided.early
    if any(package_of(step) not in ("dtrain", "torchvision") or is_torchvision(step, "Lambda") for step in steps):
        return ""
    versions = [getattr(sys.modules.get(name), "__version__", "") for name in ("dtrain", "torch", "torchvision", "PIL")]
    return fingerprint.of_parts(_pickled(steps), str(torch.get_default_dtype()), *map(str, versions))


def _as_tensors(samples: list[Any]) -> Any:
    """The samples as a batch, if that consists of tensors alone."""
    with suppress(ConfigError):
        batch = stacked(samples)
        if all(is_plain(leaf) and leaf.numel() for leaf in nests.leaves(batch)):
            return batch
    return None


def _form(batch: Any) -> str:
    return repr(nests.map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), batch))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own way is slow, and stores all of the tensor that a row is a view of."""
        if not is_plain(value):
            return NotImplemented
        order = value.dim_order()  # an image keeps its channels last, which resizes several times as fast
        content = bytearray(value.detach().permute(order).flatten().contiguous().view(torch.uint8).numpy())
        return _tensor, (content, value.dtype, [value.shape[dim] for dim in order], np.argsort(order).tolist())


def _tensor(content: bytearray, dtype: torch.dtype, shape: list[int], order: list[int]) -> Tensor:
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.view(shape).permute(order)


def _pickled(sample: Any) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), 5).dump(sample)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(f"A sample cannot be cached ({error}). Set cache = false.") from None
    return file.getvalue()


def _size(amount: int) -> str:
    return f"{amount / 1e9:,.1f} GB" if amount >= 1e9 else f"{max(1, amount / 1e6):.0f} MB"
