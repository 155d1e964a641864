"""Predicting with all the runs of a point: their mean, and each fold's runs on the samples that it held out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.data import Data
from dtrain.data.folds import HeldOut
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.metrics.joining import join_outputs
from dtrain.storage.run_dir import read_stored
from dtrain.tools import samples
from dtrain.tools.inference import Predictions, Predictor
from dtrain.trainer import FilePath, Trainer, Which
from dtrain.utils import nests
from dtrain.utils.libraries import is_data_frame


class _Result(NamedTuple):
    """The predictions of some runs, and how their data was divided."""

    predictions: Any
    held_out: HeldOut | None
    valid_samples: int


class App(NamedTuple):
    """The estimator and the secrets with which a study's runs are opened again."""

    estimator: type[Estimator]
    secrets: Mapping[str, Any]  # the settings that a run does not store


@dataclass(frozen=True)
class Ensemble:
    """The runs of one app in `folders`."""

    app: App
    folders: Sequence[Path]

    def predict(self, input: Any, output: FilePath | None, checkpoint: Which, loss: bool) -> Any:
        """Do what `Trainer.predict` does, with the mean of the runs' outputs."""
        return self._predict(self.folders, input, output, checkpoint, loss).predictions

    def out_of_fold(self, checkpoint: Which, loss: bool) -> Any:
        """Predict each fold's validation samples with its own runs, and put the samples back in their order."""
        results = [self._predict(folders, "valid", None, checkpoint, loss) for folders in self._folders_by_fold()]
        parts = [result.predictions for result in results]
        joined = join_outputs(parts, [result.valid_samples for result in results])
        masks = [result.held_out.mask for result in results if result.held_out]
        if not masks:  # the app has made the folds, and alone knows where their samples came from
            return joined
        if not np.any(masks, 0).all():
            raise ConfigError("The study has run only some of the folds. Leave fold out, and it runs them all.")
        return _reordered(joined, np.concatenate([np.flatnonzero(mask) for mask in masks]).argsort().tolist())

    def _folders_by_fold(self) -> list[list[Path]]:
        by_fold: dict[str, list[Path]] = {}
        for folder in self.folders:
            stored = read_stored(folder)
            by_fold.setdefault(str(stored and stored.values.get("fold")), []).append(folder)
        if len(by_fold) < 2:
            raise ConfigError("The study has no folds. Give it folds = 5, or sweep the app's own fold.")
        return list(by_fold.values())

    def _predict(
        self, folders: Sequence[Path], input: Any, output: FilePath | None, checkpoint: Which, loss: bool
    ) -> _Result:
        """Go through the input with one run after the other. The last one gives the mean of all."""
        means = _RunningMeans()
        is_file = isinstance(input, str | PathLike) and samples.is_path(input)
        writes_file = input is None or output or is_file or is_data_frame(input)
        source = "test" if input is None else input
        names_a_split = isinstance(source, str) and not is_file
        with TemporaryDirectory() as scratch:
            for folder in folders:
                is_last = folder == folders[-1]
                trainer = _MemberTrainer(self.app.estimator, model_dir=folder, **self.app.secrets)
                trainer.means = means
                means.start_run()
                own_output = Path(scratch, "predictions.csv") if writes_file and not is_last else output
                predictions = trainer.predict(input, own_output, checkpoint, loss=loss)
                if folder == folders[0] and names_a_split:
                    _check_same_samples(folders, source, trainer.estimator.data)
        data = trainer.estimator.data
        return _Result(predictions, data.held_out, data.valid.num_total if data.valid else 0)


def _reordered(outputs: Any, positions: list[int]) -> Any:
    """Take the samples at these positions, from whatever `join_outputs` has made."""
    if isinstance(outputs, Tensor):
        return outputs[positions] if len(outputs) == len(positions) else outputs[:, positions]
    if type(outputs) in (list, tuple) and len(outputs) == len(positions):
        return type(outputs)(outputs[position] for position in positions)
    return nests.map_children(lambda child: _reordered(child, positions), outputs)


def _check_same_samples(folders: Sequence[Path], split_name: str, data: Data) -> None:
    """Raise ConfigError if the runs have divided the data in different ways, and the split is a part of that."""
    if split_name == "test" and not data.test_is_valid:
        return
    fingerprints = [stored and stored.fingerprints for stored in map(read_stored, folders)]
    if any(own != fingerprints[0] for own in fingerprints):
        raise ConfigError(
            f"The runs have different samples in their {split_name} split, so they have no mean. Give new samples or"
            " a test split of its own, or use out_of_fold."
        )


class _RunningMeans:
    """The mean output for each batch, over the runs so far. Every run is given the same batches in the same order."""

    def __init__(self) -> None:
        self.runs = 0
        self._sums: list[list[Tensor]] = []  # on the CPU: for each batch, of each tensor in its output
        self._batch = 0

    def start_run(self) -> None:
        self.runs += 1
        self._batch = 0

    def add(self, output: Any) -> Any:
        """Take in the next batch's output, and return the mean."""
        if not all(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in nests.leaves(output)):
            raise ConfigError("An ensemble takes the mean of its models' outputs, so they must be tensors of floats.")
        own = [tensor.to("cpu", torch.float64, copy=True) for tensor in nests.tensors(output)]
        if self.runs == 1:
            self._sums.append(own)
        else:
            self._sums[self._batch] = [a + b for a, b in zip(self._sums[self._batch], own, strict=True)]
        sums = iter(self._sums[self._batch])
        self._batch += 1
        return nests.map_tensors(lambda tensor: (next(sums) / self.runs).to(tensor), output)


class _MeanPredictor(Predictor):
    """Answers each batch with the mean of its own model's output and those of the runs before it."""

    means: _RunningMeans

    def __call__(self, batch: Any, samples: int, with_loss: bool = False) -> Predictions:
        output, target, losses = super().__call__(batch, samples, with_loss)
        mean = self.means.add(output)
        if losses is not None and self.means.runs > 1:
            if not self.has_default_steps:
                raise ConfigError(
                    "The app's own step computes its loss, so a mean of outputs has none. Leave loss out."
                )
            losses = self.criterion_losses(mean, target, samples)
        return Predictions(mean, target, losses)


class _MemberTrainer(Trainer):
    """Predicts for one run of an ensemble."""

    _quiet = True
    means: _RunningMeans

    def _make_predictor(self, autocast: Callable[[], Any], packed: bool) -> Predictor:
        predictor = _MeanPredictor(self.estimator, autocast, packed)
        predictor.means = self.means
        return predictor
