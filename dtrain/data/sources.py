"""Choosing the kind of split for whatever the user has."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data as tud

from dtrain.data.reading import workers
from dtrain.data.reading.collate import stacked
from dtrain.data.reading.packing import Packing
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sampler import SamplerOrder, has_length
from dtrain.data.splits.base import Split
from dtrain.data.splits.columns import arrays_of
from dtrain.data.splits.indexed import Indexed
from dtrain.data.splits.loader import DatasetSplit
from dtrain.data.splits.memory import TensorSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.errors import ConfigError
from dtrain.utils import nests

_WORKER_OPTIONS = "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout", "persistent_workers"


@dataclass(frozen=True)
class Batches:
    """Says that an iterable gives ready batches, not samples. Each is one pass, and is read as part of a stream.

    Args:
        source: Starts anew each time that it is iterated over, so it cannot be a generator.
    """

    source: Iterable[Any]


def make_split(name: str, source: Any, pipeline: Pipeline) -> Split | None:
    training = name == "train"
    if source is None:
        return None
    if isinstance(source, Batches):
        return _of_batches(name, source.source, pipeline)
    if isinstance(source, tud.DataLoader):
        return _from_loader(name, source, pipeline)
    if pipeline.length and not pipeline.collate:
        raise ConfigError("length needs a collate function that pads each pass to its own longest sample.")
    if isinstance(source, Iterator):
        raise ConfigError(
            f"The {name} split is an iterator, which can be read only once. Give an object with __iter__."
        )
    if (arrays := arrays_of(source)[0]) is not None:
        lengths = [len(leaf) if leaf.ndim else 0 for leaf in nests.leaves(arrays)]
        if len(set(lengths)) > 1:
            raise ConfigError(f"The tensors of the {name} split differ in length: {lengths}.")
        if pipeline.transform is None and pipeline.collate is None:
            return TensorSplit(source, training, pipeline)
        return DatasetSplit(source, training, pipeline, of_arrays=True)
    indexed = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, str | Mapping) or not (indexed or isinstance(source, Iterable)):
        raise ConfigError(f"The {name} split is a {type(source).__name__}; give tensors, a Dataset or an iterable.")
    if indexed and not isinstance(source, tud.IterableDataset):
        return DatasetSplit(source, training, pipeline)
    return StreamSplit(source, training, pipeline, batched=False)


def _has_usual_order(loader: Any) -> bool:
    """Whether a loader only batches a data set in order or shuffled, which dtrain's own order can stand in for."""
    sampler = loader.sampler
    shuffled = type(sampler) is tud.RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    whole = shuffled or type(sampler) in (tud.SequentialSampler, tud.DistributedSampler)
    return whole and loader.worker_init_fn is None and loader.batch_size is not None


def _is_indexed(loader: Any) -> bool:
    """Whether a loader does no more than fetch the rows that its samplers name, and collate them."""
    own_ways = type(loader).__iter__ is not tud.DataLoader.__iter__ or isinstance(loader.dataset, tud.IterableDataset)
    if own_ways or not has_length(loader.dataset):
        return False
    return _has_usual_order(loader) or SamplerOrder(loader).can_be_listed()


def _of_batches(name: str, source: Iterable[Any], pipeline: Pipeline) -> Split:
    if pipeline.transform or pipeline.collate or pipeline.length:
        raise ConfigError(
            f"The {name} split makes its own batches, so transform, collate and length cannot apply to it."
        )
    return StreamSplit(source, name == "train", pipeline, batched=True)


def _from_loader(name: str, loader: Any, pipeline: Pipeline) -> Split | None:
    if not _is_indexed(loader):
        loader = copy(loader)
        vars(loader)["persistent_workers"] = False  # their random streams would carry over from epoch to epoch
        loader.collate_fn = stacked if loader.collate_fn is tud.default_collate else loader.collate_fn
        if loader.num_workers:
            loader.collate_fn = Packing(loader.collate_fn)
            loader.multiprocessing_context = workers.start_method(loader.multiprocessing_context)
        return _of_batches(name, loader, pipeline)
    collate = None if loader.collate_fn is tud.default_collate else loader.collate_fn
    pipeline, dataset = replace(pipeline, collate=pipeline.collate or collate), loader.dataset
    # To a loader even a pair of tensors is two samples.
    prepared = bool(loader.worker_init_fn and loader.num_workers)
    own = prepared or isinstance(dataset, list | tuple | Mapping)
    split = DatasetSplit(dataset, name == "train", pipeline) if own else make_split(name, dataset, pipeline)
    assert isinstance(split, Indexed)
    if isinstance(split, DatasetSplit):
        split.worker_options = {option: getattr(loader, option) for option in _WORKER_OPTIONS}
        split.own_workers = loader.num_workers if prepared else 0
    if not _has_usual_order(loader):
        split.sampler = SamplerOrder(loader)
    elif split.training:
        split.shuffle = getattr(loader.sampler, "shuffle", isinstance(loader.sampler, tud.RandomSampler))
    split.drop_last = loader.drop_last and split.training
    return split


def loader_settings(train: Any, valid: Any, split: Split | None) -> dict[str, int]:
    """The settings that the user's loaders were made with. `split` is what became of `train`."""
    settings = {}
    if isinstance(train, tud.DataLoader) and train.batch_size:
        settings["batch_size"] = train.batch_size * getattr(train.sampler, "num_replicas", 1)
    if isinstance(train, tud.DataLoader) and train.num_workers and isinstance(split, Indexed):
        settings["num_workers"] = train.num_workers
    if isinstance(valid, tud.DataLoader) and valid.batch_size:
        settings["valid_size"] = valid.batch_size
    return settings
