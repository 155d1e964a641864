"""Predicting with all the runs of a point: their mean, and each fold's runs on the samples that it held out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dtrain.config.opt import Opt
from dtrain.config.paths import FilePath
from dtrain.data import Data
from dtrain.data.folds import HeldOut
from dtrain.errors import ConfigError
from dtrain.estimator import Estimator
from dtrain.metrics.joining import join_outputs
from dtrain.state import digest
from dtrain.storage.run_dir import read_stored
from dtrain.tools import samples
from dtrain.tools.inference import Predictions, Predictor
from dtrain.trainer import Trainer, Which
from dtrain.utils import nests
from dtrain.utils.libraries import is_data_frame

_OTHER_SAMPLES = "The input's samples or targets differ from run to run, so they have no mean. Give it as tensors."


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
        is_encoded = not (names_a_split or is_file or is_data_frame(input))
        first_about = None
        with TemporaryDirectory() as scratch:
            for folder in folders:
                is_last = folder == folders[-1]
                trainer = _MemberTrainer(self.app.estimator, model_dir=folder, **self.app.secrets)
                trainer.means = means
                own_output = Path(scratch, "predictions.csv") if writes_file and not is_last else output
                with means.next_run():
                    predictions = trainer.predict(input, own_output, checkpoint, loss=loss)
                data = trainer.estimator.data
                if folder == folders[0] and names_a_split:
                    _check_same_samples(folders, source, data)
                first_about = first_about or data.about
                _check_same_meaning(first_about, data.about, is_encoded)
        if data.held_out:  # all of which are predicted, whatever `limit_valid` is
            return _Result(predictions, data.held_out, int(data.held_out.mask.sum()))
        return _Result(predictions, None, data.valid.num_total if data.valid else 0)


def _reordered(outputs: Any, positions: list[int]) -> Any:
    """Take the samples at these positions, from whatever `join_outputs` has made."""
    if isinstance(outputs, Tensor | np.ndarray):
        if len(positions) not in outputs.shape[:2]:
            raise ConfigError(
                f"The outputs have the shape {list(outputs.shape)}, which has no row for each of the {len(positions):,}"
                " samples. Give the app a predict_step whose outputs have the samples in their first dimension."
            )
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


def _check_same_meaning(first: Opt, other: Opt, is_encoded: bool) -> None:
    """Raise ConfigError if the `about` of two runs gives the columns of their outputs or inputs other meanings."""
    if first.classes != other.classes:
        raise ConfigError("The runs' data have different classes, so their outputs have no mean.")
    if is_encoded and first.kind == "table" and first.inputs != other.inputs:
        raise ConfigError("The runs encode the table's columns in different ways. Give a DataFrame or a file.")


class _BatchSum(NamedTuple):
    """What the runs so far have made of one batch."""

    sums: list[Tensor]  # on the CPU, of each float tensor in the output
    rest: str  # the digest of the output's other parts, such as ids
    target: str  # likewise


class _RunningMeans:
    """The mean output for each batch, over the runs so far. Every run must be given the same batches in one order."""

    def __init__(self) -> None:
        self.runs = 0
        self._batches: list[_BatchSum] = []
        self._position = 0

    @contextmanager
    def next_run(self) -> Iterator[None]:
        self.runs += 1
        self._position = 0
        yield
        if self._position != len(self._batches):
            raise ConfigError(_OTHER_SAMPLES)

    def add(self, output: Any, target: Any) -> Any:
        """Take in the next batch's output, and return the mean."""
        leaves = nests.leaves(output)
        own = _BatchSum(
            sums=[leaf.to("cpu", torch.float64, copy=True) for leaf in leaves if _has_mean(leaf)],
            rest=digest.of_object([leaf for leaf in leaves if not _has_mean(leaf)], name="the output"),
            target=digest.of_object(target, name="the target"),
        )
        if self.runs == 1:
            self._batches.append(own)
        else:
            self._add_to_earlier_runs(own)
        means = (total / self.runs for total in self._batches[self._position].sums)
        self._position += 1
        return nests.map_tensors(lambda tensor: next(means).to(tensor) if _has_mean(tensor) else tensor, output)

    def _add_to_earlier_runs(self, own: _BatchSum) -> None:
        if self._position == len(self._batches) or own.target != self._batches[self._position].target:
            raise ConfigError(_OTHER_SAMPLES)
        earlier = self._batches[self._position]
        if own.rest != earlier.rest:
            raise ConfigError(
                "The runs' outputs differ in a part that is no tensor of floats, and so has no mean. Have predict_step"
                " return scores in place of labels."
            )
        if [total.shape for total in earlier.sums] != [tensor.shape for tensor in own.sums]:
            raise ConfigError("The runs' outputs have different shapes, so they have no mean.")
        for total, tensor in zip(earlier.sums, own.sums, strict=True):
            total.add_(tensor)


def _has_mean(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


class _MeanPredictor(Predictor):
    """Answers each batch with the mean of its own model's output and those of the runs before it."""

    means: _RunningMeans

    def __call__(self, batch: Any, samples: int, with_loss: bool = False) -> Predictions:
        output, target, losses = super().__call__(batch, samples, with_loss)
        mean = self.means.add(output, target)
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
