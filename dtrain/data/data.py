"""Data: the train, valid and test splits, made from whatever the user has."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Subset

from dtrain.config.context import get_ctx
from dtrain.config.opt import Opt
from dtrain.data.folds import Fold, HeldOut, choose_held_out, find_labels, warn_if_augmented
from dtrain.data.mixtures.building import Source, make_mixture, mixture_settings
from dtrain.data.mixtures.declared import as_mixture
from dtrain.data.normalize import Normalize
from dtrain.data.order import Indices, Limit
from dtrain.data.placement import Placement
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.rng.draws import Augment
from dtrain.data.sources import Batches, loader_settings, make_split
from dtrain.data.splits.base import DEFAULT_BATCH_SIZE, Speedup, Split
from dtrain.data.splits.columns import is_array
from dtrain.data.splits.indexed import IndexedSplit
from dtrain.data.transforms import Transform
from dtrain.errors import ConfigError


class Data:
    """The train, valid and test splits of a run. Its batches are a function of the seed, the epoch and the position.

    A split is given as a tensor or array, a tuple or Mapping of them, a Dataset, a list or other iterable of samples, a
    DataLoader, or `Batches`. It is kept as the attribute of the same name, which is None if it was left out, and
    otherwise has `num_total` samples in `num_batch` batches. Iterating over it gives the batches of the first epoch.

    Args:
        train: What is trained on. It is shuffled each epoch, unless it is a stream or a DataLoader says otherwise.
            It may also be a `Zip` or a `Mix` of several sources. A dict or list of DataLoaders is a `Zip`.
        valid: What is scored during training, each sample once. A Mapping of names to sets has each scored under its
            name, and is kept as `valid_sets`.
        test: What `Trainer.test` scores and `predict` reads by default, in its own order. Training never reads it.
        transform: Called on the input of each training sample: its first element, or all of it if it is not a tuple or
            list. The global generators, and any that it or the Dataset holds, are seeded for that sample.
        valid_transform: Likewise, for `valid`, `test` and inputs to `predict`. Its draws are the same each time.
        collate: Joins a list of samples into what `step` is given. By default a DataLoader's `collate_fn`, or torch's.
        normalize: Applied to the inputs of every batch, on the device. An exported model carries it.
        augment: One function of `(batch, draws)` or several, called on whole training batches after `normalize`.
        length: Gives a sample's length, by which each step is cut into passes of like length. It needs `collate`.
        groups: For the setting `folds`: a value for each training sample, such as its patient. No group is divided.
        stratify: Likewise, a label of which each fold gets a like share, or False for none. By default it is the
            target, if that is one whole number.
        about: What a trained model needs to know of its data, such as `classes`. It is stored with the run.
        batch_size: The samples in a training step, over all ranks.
        valid_size: The samples in one rank's batch of `valid` or `test`.
        num_workers: The loader processes of each rank. This and the two sizes replace the settings of the same names,
            and by default are a DataLoader's own, or else the settings'.
    """

    def __init__(
        self,
        train: Any = None,
        valid: Any = None,
        test: Any = None,
        *,
        transform: Transform | None = None,
        valid_transform: Transform | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        normalize: Normalize | None = None,
        augment: Augment | Sequence[Augment] = (),
        length: Callable[[Any], float] | None = None,
        groups: Any = None,
        stratify: Any = True,
        about: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        valid_size: int | None = None,
        num_workers: int | None = None,
    ) -> None:
        self.normalize = normalize
        self.about = Opt(about or {})
        if normalize is not None:
            self.about.update(mean=normalize.mean.tolist(), std=normalize.std.tolist())

        augmentations = [augment] if callable(augment) else list(augment)
        train_pipeline = Pipeline(transform, collate, normalize, augmentations, length)
        valid_pipeline = Pipeline(valid_transform, collate, normalize, length=length)
        self._test_pipeline = replace(valid_pipeline, length=None)  # predictions keep their order
        valid_sources = valid if _is_named_sets(valid) else {"": valid}
        mixture = as_mixture(train)
        given = mixture.sources if mixture else {}
        sources = {name: _as_source(name, source) for name, source in given.items()}
        self.train: Any = (
            make_mixture(mixture, sources, train_pipeline) if mixture else make_split("train", train, train_pipeline)
        )
        self.test: Any = make_split("test", test, self._test_pipeline)
        valid_splits = {name: make_split("valid", source, valid_pipeline) for name, source in valid_sources.items()}
        self._own_valid_sets = {name: split for name, split in valid_splits.items() if split}
        self._valid_pipeline = valid_pipeline
        self._groups = groups
        self._stratify = stratify
        self.held_out: HeldOut | None = None  # with the setting `folds`: the training samples that are validated on
        self.valid_sets = self._own_valid_sets
        self.valid: Any = next(iter(self.valid_sets.values()), None)
        first_valid_source = next(iter(valid_sources.values()), None)
        self._sources = {**valid_sources, "train": train, "valid": first_valid_source, "test": test}

        # The user's own objects, as they were given, by the names that messages and checkpoints call them.
        roots = {
            "train": None if mixture else train,
            **{key: root for name, source in given.items() for key, root in _source_roots(name, source).items()},
            "valid": valid,
            "transform": transform,
            "valid_transform": valid_transform,
            "collate": collate,
            "augment": augment if augmentations else None,
            "length": length,
        }
        self.roots = {f"data.{name}": root for name, root in roots.items() if root is not None}

        # The trainer takes these over as the run's settings.
        self.settings = loader_settings(train, first_valid_source, self.train)
        self.settings |= mixture_settings(mixture, sources) if mixture else {}
        overrides = {"batch_size": batch_size, "valid_size": valid_size, "num_workers": num_workers}
        self.settings |= {key: value for key, value in overrides.items() if value is not None}
        self.as_source = Source(train, train_pipeline, self.settings)  # for a Zip or a Mix
        ctx = get_ctx() * self.settings
        size = ctx.batch_size or DEFAULT_BATCH_SIZE
        self.connect(Placement(ctx.random_seed or 0, workers=ctx.num_workers or 0), size, ctx.valid_size or size)

    @property
    def classes(self) -> list[str] | None:
        """The names of the labels, where they are known."""
        return self.about.classes

    @property
    def test_is_valid(self) -> bool:
        """Whether the test split is the validation samples again."""
        return self._sources["test"] is self._sources["valid"] and self.valid is self._own_valid

    @property
    def _own_valid(self) -> Split | None:
        return next(iter(self._own_valid_sets.values()), None)

    def use_fold(self, fold: Fold | None) -> None:
        """Validate on one fold of the training samples and train on the others, or with None on all of them again.

        The data's own validation sets are scored after the fold, and one without a name as "valid".
        """
        if not (fold or self.held_out):
            return
        self.held_out = self._choose_held_out(fold) if fold else None
        self.train.restrict(self._part("train"))
        self.valid_sets = self._own_valid_sets
        if fold:
            held_out = make_split("valid", self._sources["train"], self._valid_pipeline)
            assert isinstance(held_out, IndexedSplit)
            held_out.restrict(self._part("valid"))
            self.valid_sets = {"": held_out} | {name or "valid": own for name, own in self._own_valid_sets.items()}
        self.valid = next(iter(self.valid_sets.values()), None)

    def _choose_held_out(self, fold: Fold) -> HeldOut:
        if not isinstance(self.train, IndexedSplit) or self.train.sampler is not None:
            raise ConfigError(
                f"folds = {fold.total}: that needs one training set that can be indexed, and not a stream, a mixture"
                " or a DataLoader with its own sampler or worker_init_fn. Declare fold in the app's Settings, and"
                " divide the data in build_data."
            )
        source = self._sources["train"]
        dataset = source.dataset if isinstance(source, DataLoader) else source
        labels = None if self._stratify is False else self._stratify
        if labels is True:
            labels = find_labels(dataset)
        held_out = choose_held_out(fold, self.train.size, labels, self._groups)
        warn_if_augmented(dataset)
        return held_out

    def _part(self, name: str) -> Indices | None:
        """The indices of the training samples that make up the split "train" or "valid", if a fold is held out."""
        if self.held_out is None or name not in ("train", "valid"):
            return None
        return np.flatnonzero(self.held_out.mask == (name == "valid"))

    def splits(self) -> Iterator[Split]:
        """Iterate over the training split, each validation set and the test split, as far as they exist."""
        return (split for split in (self.train, *self.valid_sets.values(), self.test) if split is not None)

    def prediction_pipeline(self) -> Pipeline:
        """The functions that new samples go through. `collate` may be that of the test or valid split's loader."""
        evaluated = self.test or self.valid
        return replace(self._test_pipeline, collate=evaluated.pipeline.collate) if evaluated else self._test_pipeline

    def prediction_split(self, source: Any, batch_size: int) -> Split:
        """Make a split that gives every sample of `source` once, in its own order, prepared as for evaluation.

        `source` is anything that a split can be given as, the name of one, or another Data, which stands for its test
        split. `batch_size` is that of one rank.
        """
        pipeline = self._test_pipeline
        part = self._part(source) if isinstance(source, str) else None
        if part is not None:
            source = "train"
        if isinstance(source, Data):
            if source.test is None:
                raise ConfigError("The Data to predict from has no test split. Give it the samples as test=.")
            pipeline = replace(source.prediction_pipeline(), normalize=self.normalize)
            source = source._sources["test"]  # noqa: SLF001
        elif isinstance(source, str):
            if self._sources.get(source) is None:
                raise ConfigError(
                    f"The data has no {source} split, and there is no such file or folder to read as input."
                )
            source = self._sources[source]
        elif not isinstance(source, DataLoader | Batches):
            if isinstance(source, list):  # of samples, also if there are two, which a split would take for its columns
                source = Subset(source, range(len(source)))  # type: ignore[arg-type]
            pipeline = self.prediction_pipeline()
        split = make_split("input", source, pipeline)
        assert split is not None
        if isinstance(split, IndexedSplit):
            split.sampler = None
            split.restrict(part)
        split.batch_size = batch_size
        split.connect(self.placement)
        return split

    def connect(self, placement: Placement, batch_size: int, valid_size: int | None) -> None:
        """Set where the batches go, and how large they are. The trainer calls this, on every rank.

        `valid_size` is each rank's. Without it, the ranks together validate on a pass's share of a batch.
        """
        self.placement = placement
        ranks = placement.cluster.size
        global_pass_size = math.ceil(batch_size / placement.accumulate)
        if self.normalize is not None:
            self.normalize.to(placement.device)
        for split in self.splits():
            split.fixed_step_size = None
            if split.training:
                split.batch_size = batch_size
            elif valid_size:
                split.batch_size = valid_size
            else:
                split.batch_size = math.ceil(global_pass_size / ranks)
                split.fixed_step_size = max(global_pass_size, ranks)
            split.connect(placement)

    def limit(self, train: Limit, valid: Limit) -> None:
        """Use a fixed part of the training split, and of each validation set. Every rank calls this.

        Each limit is a count, a share such as "10%", or None for all samples.
        """
        for split in self.splits():
            if split.training:
                split.limit(train)
            elif split is self.test:
                split.limit(None)
            else:
                split.limit(valid)

    def use_cache(self, enabled: bool) -> None:
        """Cache the training and validation samples until `close`, or do not. Every rank calls this."""
        splits = {"train": self.train} | {f"{name} valid".strip(): split for name, split in self.valid_sets.items()}
        for name, split in splits.items():
            if split is not None:
                split.use_cache(name if enabled else None)

    def speed_advice(self) -> str:
        """Return one sentence on what would help a run that mostly waits for its data, or "" if nothing is known to."""
        sentence = ", or ".join(speedup.advice for speedup in self._speedups() if speedup.advice)
        if not sentence:
            return ""
        return f"{sentence[0].upper()}{sentence[1:]}."

    def tuning_candidates(self) -> list[dict[str, Any]]:
        """Return the changes of settings that are worth timing. `cache` pays only when samples are read again."""
        return [speedup.settings for speedup in self._speedups() if speedup.settings]

    def _speedups(self) -> list[Speedup]:
        return self.train.speedups() if self.train else []

    def set_seed(self, seed: int) -> None:
        """Choose the seed of the samples' order and draws, in place of `random_seed`. Call this before any read."""
        self._set_placement(replace(self.placement, seed=seed))

    def set_channels_last(self, channels_last: bool) -> None:
        """Choose the memory format of image batches."""
        self._set_placement(replace(self.placement, channels_last=channels_last))

    def set_accumulate(self, passes: int) -> None:
        """Choose into how many passes later reads cut a rank's share of each step."""
        self._set_placement(replace(self.placement, accumulate=passes))

    def set_cut(self, passes: int, valid_passes: int, has_spare_memory: bool) -> None:
        """Choose the passes of later reads, and whether an accelerator may hold more than a step's samples."""
        had_spare_memory = self.placement.has_spare_memory
        self._set_placement(
            replace(self.placement, accumulate=passes, valid_passes=valid_passes, has_spare_memory=has_spare_memory)
        )
        if had_spare_memory and not has_spare_memory:
            for split in self.splits():
                if isinstance(split, IndexedSplit):
                    split.refresh()  # which moves its arrays to the host

    def _set_placement(self, placement: Placement) -> None:
        self.placement = placement
        for split in self.splits():
            split.placement = placement

    def close(self) -> None:
        """End the loader workers and release the cache. The splits can still be read afterwards."""
        for split in self.splits():
            split.close()


def _as_source(name: str, source: Any) -> Source:
    """Describe a source of a mixture. Of a Data, that is its training split."""
    if not isinstance(source, Data):
        return Source(source, Pipeline(), {})
    if as_mixture(source.as_source.samples):
        raise ConfigError(f"The source {name} has several sources itself, and Zip and Mix do not nest.")
    return source.as_source


def _source_roots(name: str, source: Any) -> dict[str, Any]:
    """The user's objects in a source of a mixture, by their names within the Data around it."""
    if not isinstance(source, Data):
        return {f"train.{name}": source}
    own = {key.removeprefix("data."): root for key, root in source.roots.items() if not key.startswith("data.valid")}
    return {f"train.{name}" if key == "train" else f"train.{name}.{key}": root for key, root in own.items()}


def _is_named_sets(valid: Any) -> bool:
    """Whether `valid` maps names to several datasets, and is not one dataset whose columns have names."""
    return isinstance(valid, Mapping) and not any(map(is_array, valid.values()))
