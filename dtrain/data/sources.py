"""Choosing the kind of split for each kind of data source. A new kind of source is added in `make_split`."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from dtrain.data.datasets import has_length
from dtrain.data.mixtures.declared import Mixture
from dtrain.data.reading import workers
from dtrain.data.reading.collate import stack_samples
from dtrain.data.reading.packing import PackingCollate
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sampler import SamplerOrder
from dtrain.data.splits.base import Split
from dtrain.data.splits.columns import extract_arrays
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.splits.map_style import MapStyleSplit
from dtrain.data.splits.memory import TensorSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.errors import ConfigError
from dtrain.utils import nests
from dtrain.utils.libraries import is_data_frame

_WORKER_OPTIONS = "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout", "persistent_workers"


@dataclass(frozen=True)
class Batches:
    """Marks an iterable that gives ready batches, not samples. Each is one pass, and is read as part of a stream.

    Args:
        source: Starts anew each time that it is iterated over, so it cannot be a generator.
    """

    source: Iterable[Any]


def make_split(name: str, source: Any, pipeline: Pipeline) -> Split | None:
    """Make the split that reads `source`. Only the split with the name "train" is a training split.

    To support a new kind of source, add a branch here. It can wrap the source for one of the three kinds of split, or
    return a new subclass of `IndexedSplit` (if samples have indices) or of `Split` (if they do not).
    """
    training = name == "train"
    if source is None:
        return None
    if isinstance(source, Mixture):
        raise ConfigError(f"A {type(source).__name__} is for training only. To score several sets, give valid a dict.")
    if isinstance(source, Batches):
        return _from_batches(name, source.source, pipeline)
    if isinstance(source, DataLoader):
        return _from_loader(name, source, pipeline)

    if is_data_frame(source):
        raise ConfigError(
            f"The {name} split is a DataFrame. To learn one of its columns, use dt.data.Csv(frame, target)."
        )

    if pipeline.length and not pipeline.collate:
        raise ConfigError("length needs a collate function that pads each pass to its own longest sample.")
    if isinstance(source, Iterator):
        raise ConfigError(
            f"The {name} split is an iterator, which can be read only once. Give an object with __iter__."
        )
    arrays, _ = extract_arrays(source)
    if arrays is not None:
        return _from_arrays(name, source, arrays, pipeline)
    if _is_map_style(source):
        return MapStyleSplit(source, training, pipeline)
    if _is_stream(source):
        return StreamSplit(source, training, pipeline, batched=False)
    raise ConfigError(f"The {name} split is a {type(source).__name__}; give tensors, a Dataset or an iterable.")


def _is_map_style(source: Any) -> bool:
    has_indices = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return has_indices and not isinstance(source, str | Mapping | IterableDataset)


def _is_stream(source: Any) -> bool:
    return isinstance(source, Iterable) and not isinstance(source, str | Mapping)


def _from_arrays(name: str, source: Any, arrays: Any, pipeline: Pipeline) -> Split:
    lengths = [len(leaf) if leaf.ndim else 0 for leaf in nests.leaves(arrays)]
    if len(set(lengths)) > 1:
        raise ConfigError(f"The tensors of the {name} split differ in length: {lengths}.")
    if pipeline.transform is None and pipeline.collate is None:
        return TensorSplit(source, name == "train", pipeline)
    return MapStyleSplit(source, name == "train", pipeline, from_arrays=True)


def _from_batches(name: str, source: Iterable[Any], pipeline: Pipeline) -> Split:
    if pipeline.transform or pipeline.collate or pipeline.length:
        raise ConfigError(
            f"The {name} split makes its own batches, so transform, collate and length cannot apply to it."
        )
    return StreamSplit(source, name == "train", pipeline, batched=True)


def _from_loader(name: str, loader: Any, pipeline: Pipeline) -> Split:
    """Read a DataLoader's dataset with the loader's options, or if that cannot be done, the loader as a stream."""
    if not _only_fetches_indices(loader):
        return _from_batches(name, copy_for_streaming(loader), pipeline)

    loader_collate = None if loader.collate_fn is default_collate else loader.collate_fn
    pipeline = replace(pipeline, collate=pipeline.collate or loader_collate)
    needs_workers = bool(loader.worker_init_fn and loader.num_workers)
    split: Split | None
    # To a loader even a pair of tensors is two samples, and not two columns.
    if needs_workers or isinstance(loader.dataset, list | tuple | Mapping):
        split = MapStyleSplit(loader.dataset, name == "train", pipeline)
    else:
        split = make_split(name, loader.dataset, pipeline)
    assert isinstance(split, IndexedSplit)

    if isinstance(split, MapStyleSplit):
        split.worker_options = {option: getattr(loader, option) for option in _WORKER_OPTIONS}
        split.required_workers = loader.num_workers if needs_workers else 0
    if not _has_standard_order(loader):
        split.sampler = SamplerOrder(loader)
    elif split.training:
        split.shuffle = getattr(loader.sampler, "shuffle", isinstance(loader.sampler, RandomSampler))
    split.drop_last = loader.drop_last and split.training
    return split


def _only_fetches_indices(loader: Any) -> bool:
    """Whether a loader does no more than fetch the samples that its samplers name, and collate them."""
    overrides_iter = type(loader).__iter__ is not DataLoader.__iter__
    if overrides_iter or isinstance(loader.dataset, IterableDataset) or not has_length(loader.dataset):
        return False
    return _has_standard_order(loader) or SamplerOrder(loader).can_be_listed()


def _has_standard_order(loader: Any) -> bool:
    """Whether a loader only batches a dataset in order or shuffled, which dtrain's own order can stand in for."""
    sampler = loader.sampler
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(loader.dataset)
    gives_each_sample_once = is_shuffle or type(sampler) in (SequentialSampler, DistributedSampler)
    return gives_each_sample_once and loader.worker_init_fn is None and loader.batch_size is not None


def copy_for_streaming(loader: Any, collate: Any = None) -> Any:
    """Return a copy of a DataLoader that gives the same batches, repeatably and sooner, or those of `collate`."""
    loader = copy(loader)
    vars(loader)["persistent_workers"] = False  # their random streams would carry over from epoch to epoch
    if collate or loader.collate_fn is default_collate:
        loader.collate_fn = collate or stack_samples
    if loader.num_workers:
        loader.collate_fn = PackingCollate(loader.collate_fn)
        loader.multiprocessing_context = workers.start_method(loader.multiprocessing_context)
    return loader


def loader_settings(train: Any, valid: Any, train_split: Split | None) -> dict[str, int]:
    """Return the settings that the user's DataLoaders were made with. `train_split` was made from `train`."""
    settings = {}
    if isinstance(train, DataLoader) and train.batch_size:
        settings["batch_size"] = train.batch_size * getattr(train.sampler, "num_replicas", 1)
    if isinstance(train, DataLoader) and train.num_workers and isinstance(train_split, IndexedSplit):
        settings["num_workers"] = train.num_workers
    if isinstance(valid, DataLoader) and valid.batch_size:
        settings["valid_size"] = valid.batch_size
    return settings
