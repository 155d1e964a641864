"""Making the split of a Zip or a Mix, with a feed for each source."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import chain
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from dtrain.data import sources
from dtrain.data.mixtures.declared import Mix, Mixture
from dtrain.data.mixtures.feeds import Feed, IndexedFeed, StreamFeed
from dtrain.data.mixtures.mixed import MixSplit
from dtrain.data.mixtures.zipped import ZipSplit
from dtrain.data.reading.collate import Uncollated
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.splits.base import Split
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.splits.stream import StreamSplit
from dtrain.errors import ConfigError


class Source(NamedTuple):
    """Training samples as the user has given them, with what they have said of how to read them."""

    samples: Any
    pipeline: Pipeline
    settings: Mapping[str, int]  # any of batch_size and num_workers


def make_mixture(mixture: Mixture, given: Mapping[str, Source], shared: Pipeline) -> Split:
    """Make the training split. The functions of the `shared` pipeline serve each source that has none of its own."""
    if shared.length or any(source.pipeline.length for source in given.values()):
        raise ConfigError(f"length cannot cut the steps of a {type(mixture).__name__}. Leave it out.")
    if isinstance(mixture, Mix):
        return _make_mix(mixture, given, shared)
    feeds = [_make_feed(name, source, _fill_gaps(source.pipeline, shared)) for name, source in given.items()]
    return ZipSplit(feeds, shared, mixture.is_named)


def _make_mix(mix: Mix, given: Mapping[str, Source], shared: Pipeline) -> Split:
    own_collates = {name: source.pipeline.collate or _loader_collate(source.samples) for name, source in given.items()}
    first = next(iter(own_collates.values()))
    collate = shared.collate or (first if all(each == first for each in own_collates.values()) else None)
    feeds = []
    for name, source in given.items():
        pipeline = _fill_gaps(source.pipeline, shared)
        if collate:
            if own_collates[name] not in (None, collate):
                raise ConfigError(
                    f"One collate function makes the batches of Mix, so that of its source {name} would be ignored."
                    " Move what it does to a sample into the source's transform, and take it away."
                )
            if source.pipeline.normalize or source.pipeline.augment:
                raise ConfigError(
                    f"A collate function makes the batches of Mix, so its source {name} has none to normalize or"
                    " augment. Give the source a transform, or give those to the Data around the Mix."
                )
            pipeline = Pipeline(pipeline.transform, Uncollated)
        feed = _make_feed(name, source, pipeline)
        if feed.makes_batches:
            raise ConfigError(
                f"The source {name} makes its own batches, and Mix draws single samples. Give it the samples, or"
                " use Zip."
            )
        if isinstance(feed.split, IndexedSplit):
            feed.split.drop_last = False
        feeds.append(feed)
    keeps_order = collate is None and not any(own_collates.values())
    return MixSplit(feeds, replace(shared, transform=None, collate=collate), mix.shares, keeps_order)


def mixture_settings(mixture: Mixture, given: Mapping[str, Source]) -> dict[str, int]:
    """Return the settings that the sources decide: the batch size of a Mix, if its sources that have one agree."""
    sizes = {size for source in given.values() if (size := _own_settings(source).get("batch_size"))}
    return {"batch_size": sizes.pop()} if isinstance(mixture, Mix) and len(sizes) == 1 else {}


def _own_settings(source: Source) -> dict[str, int]:
    return sources.loader_settings(source.samples, None, None) | dict(source.settings)


def _fill_gaps(own: Pipeline, shared: Pipeline) -> Pipeline:
    return Pipeline(*(getattr(own, field.name) or getattr(shared, field.name) for field in fields(Pipeline)))


def _loader_collate(samples: Any) -> Any:
    is_own = isinstance(samples, DataLoader) and samples.collate_fn is not default_collate
    return samples.collate_fn if is_own else None


def _make_feed(name: str, source: Source, pipeline: Pipeline) -> Feed:
    samples = source.samples
    if type(samples) is DataLoader and isinstance(samples.dataset, IterableDataset) and samples.batch_size:
        pipeline = replace(pipeline, collate=pipeline.collate or _loader_collate(samples))
        samples = _WorkerSamples(samples) if samples.num_workers else samples.dataset
    elif isinstance(samples, DataLoader) and samples.batch_size is None:  # its batch sampler decides the batches
        samples = sources.Batches(sources.copy_for_streaming(samples))
    try:
        split = sources.make_split("train", samples, pipeline)
    except ConfigError as error:
        raise ConfigError(f"The source {name}: {error}") from None
    if split is None or not split or (isinstance(split, StreamSplit) and split.num_items == 0):
        raise ConfigError(f"The source {name} is empty. Give it samples, or leave it out.")
    settings = _own_settings(source)
    if isinstance(split, StreamSplit):
        return StreamFeed(name, split, settings.get("batch_size"), 0)
    workers = settings.get("num_workers", samples.num_workers if isinstance(samples, DataLoader) else 0)
    return IndexedFeed(name, split, settings.get("batch_size"), workers)


class _WorkerSamples:
    """The single samples of a DataLoader whose workers read a stream, in the order of its batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = sources.copy_for_streaming(loader, collate=list)
        self.dataset = loader.dataset
        self.num_workers = loader.num_workers
        self.multiprocessing_context = self._loader.multiprocessing_context

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(iter(self._loader))
