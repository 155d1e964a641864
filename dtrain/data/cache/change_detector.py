"""ChangeDetector: notices when a dataset is edited during a run, after which its cache would be out of date."""

import re
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from dtrain import log
from dtrain.data import datasets
from dtrain.data.cache.stages import Stages, dataset_steps
from dtrain.data.fingerprint import dataset_parts
from dtrain.data.reading.packing import is_dense_cpu_tensor
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.state import digest
from dtrain.state.walker import WalkRules
from dtrain.utils import seeding

_DATASET_TRANSFORM = re.compile(r"^dataset(\.dataset)*\.transforms?(\W|$)")
_MEMO_PROBES = 4  # samples that are read to see what reading changes
_SMALL_VECTOR_BYTES = 4096


class ChangeDetector:
    """Compares all that a dataset holds with what it held at the first check, apart from what reading changes.

    Each check also computes one of the `probed` samples again. That may show a change to something which the dataset
    does not hold, such as a file.
    """

    def __init__(self, dataset: Any, probed: list[int], generators: GeneratorFinder) -> None:
        self._dataset = dataset
        self._probed = probed
        self._generators = generators
        self._baseline: dict[str, Any] | None = None  # the tokens at the first check
        self._sample_digests: list[str] = []  # of the probed samples, at the first check
        self._memo_names: set[str] = set()  # the parts that reading changes
        self._warned_names: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the baseline, which holds functions, and means nothing in a spawned worker."""
        return vars(self) | {"_baseline": {}}

    def is_unchanged(self, stages: Stages, epoch: int) -> bool:
        """Whether the dataset is as it was at the first call. The `epoch` chooses the sample that is compared."""
        if self._baseline is None:
            self._record_baseline(stages)
            return True
        if dataset_parts.exclude(self._memo_names, self._change_tokens(stages)) != self._baseline:
            return False
        choice = epoch % len(self._probed)
        return self._digest_samples(stages, [self._probed[choice]]) == [self._sample_digests[choice]]

    def _record_baseline(self, stages: Stages) -> None:
        before = self._change_tokens(stages)
        # A memo has the probed samples by now, so only others can show that it grows.
        others = [seeding.derive_seed("memo", number) % len(self._dataset) for number in range(_MEMO_PROBES)]
        self._sample_digests = self._digest_samples(stages, self._probed + others)
        after = self._change_tokens(stages)
        self._memo_names = dataset_parts.changed_names(before, after)
        self._baseline = dataset_parts.exclude(self._memo_names, after)

    def _change_tokens(self, stages: Stages) -> dict[str, Any]:
        """Return, by name, a value for each part of the dataset that stays equal as long as the part does."""
        contents = dataset_parts.collect(
            "dataset", self._dataset, len(self._dataset), _DATASET_TRANSFORM, enter_callables=True
        )
        cached_steps = dataset_steps(self._dataset) if stages.outer is None else []
        parts = contents.bulk | {"steps": [*cached_steps, *stages.early]}
        tokens = dict(contents.details)
        for name, part in parts.items():
            try:
                tokens[name] = _change_token(name, part)
            except digest.DigestError as why:
                tokens[name] = str(why)
                if name not in self._warned_names:
                    log.data.warning(
                        "%s, so the cache would miss an edit to it. If you edit it, set cache = false.", why
                    )
                    self._warned_names.add(name)
        return tokens

    def _digest_samples(self, stages: Stages, indices: list[int]) -> list[str]:
        on_copy = stages.bind_copy(self._dataset)
        with seeding.RngStream(0, self._generators.rngs):
            return [digest.of_object(on_copy.cached_stage(index)) for index in indices]


def _change_token(name: str, part: Any) -> Any:
    """Return a value that changes when the part does. Raises DigestError."""
    if datasets.is_hugging_face(part):  # it cannot be edited
        return id(part), repr(part.format)
    if _is_list_of_small_vectors(part):  # such as encoded files. Joined, they are read in a fifth of the time.
        part = [list(map(Tensor.numel, part)), torch.cat(part).detach()]
    return digest.of_object(part, WalkRules(stop=dataset_parts.is_dtrain_class), name)


def _is_list_of_small_vectors(part: Any) -> bool:
    if type(part) is not list or set(map(type, part)) != {Tensor} or not is_dense_cpu_tensor(part[0]):
        return False
    layouts = set(map(attrgetter("ndim", "dtype", "is_cpu"), part))
    return layouts == {(1, part[0].dtype, True)} and part[0].nbytes < _SMALL_VECTOR_BYTES
