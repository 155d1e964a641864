"""The `cache` setting: each sample's deterministic stage is computed once, and kept in a memory-mapped file.

The file lasts for one run, since nothing shows what else a Dataset's samples depend on. Only a folder of images under
known transforms has one that later runs share, in which each sample is stamped with the state of its file.
"""

import pickle
import shutil
import socket
import tempfile
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain import log
from dtrain.cluster.local import Cluster
from dtrain.data.cache.change_detector import ChangeDetector
from dtrain.data.cache.image_steps import Shrink
from dtrain.data.cache.pickling import pickle_sample
from dtrain.data.cache.recipe import ImageFiles, recipe_digest
from dtrain.data.cache.slots import SlotFile
from dtrain.data.cache.stages import Stages, dataset_steps, probe_indices
from dtrain.data.order import Indices, RankShare
from dtrain.data.reading.collate import stack_samples
from dtrain.data.reading.packing import is_dense_cpu_tensor
from dtrain.data.reading.pipeline import Pass, Pipeline
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.data.transforms import flatten_transform
from dtrain.errors import ConfigError
from dtrain.state import digest
from dtrain.utils import nests, seeding

# A pickled sample's slot is so many times the largest sample probed. The unused part of a slot takes no disk space,
# and a sample that does not fit is not cached.
_SLOT_HEADROOM = 8
_PAGE_BYTES = 4096  # what a slot may take on disk beyond its content
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`
_MAX_DISK_FRACTION = 0.9  # of the free space
_NEARLY_FULL = 0.99
_CONSTANT_STAMP = 1  # of samples that come from no known file


class SampleCache:
    """A map-style dataset of transformed samples, which stands in for the user's.

    Samples are stored pickled. Where they are all tensors of one shape and no step follows the cached stage, they are
    stored as raw tensors instead, and `read_passes` gives whole batches.
    """

    def __init__(self, dataset: Any, stages: Stages, pipeline: Pipeline, name: str, cluster: Cluster) -> None:
        """Open the cache's file, which the ranks of a host share. Every rank calls this."""
        self._dataset = dataset
        self._transform = pipeline.transform
        self._stages = stages.optimized()
        self._initial_steps = self._current_steps()
        probed = probe_indices(dataset)
        self._generators = GeneratorFinder({"dataset": dataset})
        self._global_rngs = seeding.global_rngs()
        self._changes = ChangeDetector(dataset, probed, self._generators)

        with self._detect_rng_use():
            samples = list(map(self._stages.bind_copy(dataset).cached_stage, probed))
        needs_single_samples = self._stages.late or pipeline.collate or pipeline.length
        self._template = None if needs_single_samples else _stack_as_tensors(samples)  # a batch, if raw ones are stored
        max_pixels = sum(step.pixels for step in self._stages.early if isinstance(step, Shrink))
        widths, sample_bytes = self._measure_slots(samples, max_pixels)

        recipe = recipe_digest(dataset, self._stages)
        self._files = ImageFiles(dataset, recipe) if recipe else None
        layout = len(self), widths, _describe_batch(self._template), None if self._files else digest.of_object(samples)
        if self._files:
            self._slots = self._open_persistent(self._files.cache_path(name, layout), widths, sample_bytes)
        else:
            self._slots = self._open_temporary(layout, widths, sample_bytes, cluster)
        if max_pixels:
            log.data.info("The cache stores images of over %s pixels smaller.", f"{max_pixels:,}")

    def _measure_slots(self, samples: list[Any], max_pixels: int) -> tuple[list[int], int]:
        """Return the width of each of a sample's slots, and the disk space of a typical sample, in bytes."""
        if self._template is not None:
            widths = [leaf[0].nbytes for leaf in nests.tensors(self._template)]
            return widths, sum(widths)
        sizes = [len(pickle_sample(sample)) for sample in samples]
        width = _SLOT_HEADROOM * max(*sizes, max_pixels)
        return [width], min(sum(sizes) // len(sizes) + _PAGE_BYTES, width)

    def _open_persistent(self, path: Path, widths: list[int], sample_bytes: int) -> SlotFile:
        """Open a file that later runs share, and delete this dataset's files of other layouts."""
        dataset_key = path.name.partition("-")[0]
        for outdated in set(path.parent.glob(f"{dataset_key}-*")) - {path}:
            outdated.unlink(missing_ok=True)
        return self._open(path, widths, sample_bytes, "XDG_CACHE_HOME", "for later runs too")

    def _open_temporary(self, layout: Any, widths: list[int], sample_bytes: int, cluster: Cluster) -> SlotFile:
        token = digest.of_object([cluster.broadcast(uuid.uuid4().hex), socket.gethostname(), layout])
        path = Path(tempfile.gettempdir(), f"dtrain-{token}")
        slots = self._open(path, widths, sample_bytes, "TMPDIR", "until the run ends")
        cluster.all_gather(None)  # all ranks have it open, and without a name it goes when they do
        path.unlink(missing_ok=True)
        return slots

    def _open(self, path: Path, widths: list[int], sample_bytes: int, env_variable: str, lifetime: str) -> SlotFile:
        """Open the file if its disk has room. The last two arguments are for messages."""
        folder = path.parent
        needed = sample_bytes * len(self)
        advice = f"Set {env_variable} to another folder, or cache = false."
        try:
            folder.mkdir(parents=True, exist_ok=True)
            allocated = path.stat().st_blocks * _STAT_BLOCK_BYTES if path.exists() else 0
            free = shutil.disk_usage(folder).free
            if needed - allocated > _MAX_DISK_FRACTION * free:
                where = f"{folder}, which has {_format_size(free)} free"
                raise ConfigError(f"The cache would take about {_format_size(needed)} in {where}. {advice}")
            slots = SlotFile.open(path, len(self), widths)
        except OSError as error:
            raise ConfigError(f"The cache cannot be kept in {folder}: {error.strerror}. {advice}") from None
        size = _format_size(needed)
        log.data.info("The cache of %d samples takes about %s in %s, %s.", len(self), size, folder, lifetime)
        return slots

    def is_current(self, epoch: int) -> bool:
        """Whether the dataset still has the same transform steps and contents. Call this before each read."""
        if list(map(id, self._current_steps())) != list(map(id, self._initial_steps)):
            return False
        self._stages = self._stages.bind(self._dataset)
        if self._files:  # the stamps show any change to the files
            recipe = self._files.recipe
            self._files = ImageFiles(self._dataset, recipe)
            return recipe == recipe_digest(self._dataset, self._stages)
        self._generators.search()
        return self._changes.is_unchanged(self._stages, epoch)

    def _current_steps(self) -> list[Any]:
        return dataset_steps(self._dataset) + flatten_transform(self._transform)

    def _detect_rng_use(self) -> seeding.RngUseDetector:
        return seeding.RngUseDetector(self._global_rngs + self._generators.rngs)

    # Single samples, stored pickled

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        if self._template is not None:  # `read_passes` could not serve this sample's batch
            return self._stages.cached_stage(index)
        stamp = self._files.stamp(index) if self._files else _CONSTANT_STAMP
        if self._slots.contains(index, stamp):
            return self._stages.finish(pickle.loads(self._slots.slot(0, index)))
        with self._detect_rng_use() as used:
            sample = self._stages.cached_stage(index)
        if used:  # unlike those probed, this sample is random, and its draws have just been undone
            return self._stages.finish(self._stages.cached_stage(index))
        content = pickle_sample(sample)
        self._slots.write(index, stamp, [content])
        return self._stages.finish(pickle.loads(content))

    # Whole batches, stored as raw tensors

    def has_batches(self, indices: Indices) -> bool:
        """Whether `read_passes` has next to nothing left to compute for these indices."""
        return self._template is not None and bool((self._slots.stamps[indices] != 0).mean() >= _NEARLY_FULL)

    def read_passes(self, indices: list[int], share: RankShare) -> list[Pass] | None:
        """Return one rank's collated passes of a step, or None if they have to be made from single samples."""
        if self._template is None:
            return None
        pieces = [indices[start:end] for start, end in share.pass_ranges(len(indices))]
        passes = [(self._read_batch(piece), piece) for piece in pieces]
        return None if any(batch is None for batch, _ in passes) else passes

    def _read_batch(self, indices: list[int]) -> Any:
        """Return a batch, after storing those of its samples that are missing, or None if one cannot be stored."""
        rows = np.array(indices)
        if self._files:
            stamps = np.array([self._files.stamp(index) for index in indices])
        else:
            stamps = np.full_like(rows, _CONSTANT_STAMP)
        missing = self._slots.missing(rows, stamps)
        if missing and not self._store_batch(rows[missing].tolist(), stamps[missing].tolist()):
            return None
        column_numbers = count()
        selection = torch.from_numpy(rows)
        return nests.map_tensors(
            lambda like: self._slots.column(next(column_numbers), like).index_select(0, selection), self._template
        )

    def _store_batch(self, indices: list[int], stamps: list[int]) -> bool:
        """Store samples, and return whether all could be. A sample that is random or of another shape cannot."""
        with self._detect_rng_use() as used:
            batch = _stack_as_tensors([self._stages.cached_stage(index) for index in indices])
        if used or _describe_batch(batch) != _describe_batch(self._template):
            if len(indices) > 1:  # save those that can be
                for index, stamp in zip(indices, stamps, strict=True):
                    self._store_batch([index], [stamp])
            return False
        columns = [
            leaf.detach().reshape(len(indices), -1).contiguous().view(torch.uint8).numpy()
            for leaf in nests.tensors(batch)
        ]
        return all(map(self._slots.write, indices, stamps, zip(*columns, strict=True)))


def _stack_as_tensors(samples: list[Any]) -> Any:
    """Return the samples as a batch if that consists of tensors alone, or else None."""
    with suppress(ConfigError):
        batch = stack_samples(samples)
        if all(is_dense_cpu_tensor(leaf) and leaf.numel() for leaf in nests.leaves(batch)):
            return batch
    return None


def _describe_batch(batch: Any) -> str:
    """Describe the structure of a batch, with the shape and dtype of a sample in each tensor."""
    return repr(nests.map_tensors(lambda tensor: (tensor.shape[1:], tensor.dtype), batch))


def _format_size(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{max(1, num_bytes / 1e6):.0f} MB"
