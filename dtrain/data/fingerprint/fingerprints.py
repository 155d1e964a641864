"""Fingerprints, which tell whether a split has the data that a run began with: yes, no, or could not tell.

A fingerprint covers every byte of the arrays, tables and large containers that the data holds, apart from those that
reading changes. A few samples are added for what lies elsewhere. They can prove a difference, and never its absence.
"""

import json
import math
import os
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image

from dtrain.data.fingerprint import dataset_parts
from dtrain.data.fingerprint.summary import Summary
from dtrain.data.order import Indices
from dtrain.state import digest
from dtrain.utils import nests

_FORMAT_PREFIX = "3:"  # earlier formats stored 16 hexadecimal digits
_TRANSFORM_NAMES = re.compile(r"\.\w*transforms?(\W|$)")
_SAMPLES_SUFFIX = " of the samples"
_SAMPLE_TOLERANCE = 0.05  # features that were computed from a file can differ in more than their last bits

# The names of the parts that reading has been seen to change, by the id of a dataset. They are remembered, since
# once a memo is full, nothing shows that it is one.
_memo_names_by_dataset: dict[int, set[str]] = {}


class Part(NamedTuple):
    """The stored form of a `Summary`."""

    exact: str  # a digest of everything
    discrete: str  # a digest of all but the floats
    sketch: list[float]  # the floats' norm, and random projections of them
    tolerance: float  # the fraction of the norm by which the sketch may move

    def differs_beyond_rounding(self, other: "Part") -> bool:
        """Whether the two differ by more than another processor's rounding explains."""
        if self.discrete != other.discrete:
            return True
        return math.dist(self.sketch, other.sketch) > self.tolerance * max(self.sketch[0], other.sketch[0])


@dataclass
class Fingerprint:
    """Summaries of the named parts of some data, and a note of what they do not cover."""

    parts: dict[str, Part] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)  # a clause on each thing that no part covers

    def add(self, name: str, value: Any) -> None:
        """Add any object as a part, or else the reason why it cannot be summarized."""
        try:
            self.add_summary(name, Summary(value, name))
        except digest.DigestError as why:
            self.unseen.append(str(why))

    def add_summary(self, name: str, summary: Summary, tolerance: float = 0) -> None:
        self.parts[name] = Part(
            summary.exact_digest(), summary.discrete_digest(), summary.sketch(), tolerance or summary.tolerance()
        )

    def drop_samples(self) -> None:
        """Remove the parts that were made by reading samples."""
        self.parts = {name: part for name, part in self.parts.items() if not name.endswith(_SAMPLES_SUFFIX)}

    def to_text(self) -> str:
        return _FORMAT_PREFIX + json.dumps(vars(self))

    @classmethod
    def from_text(cls, text: str) -> "Fingerprint":
        if not text.startswith(_FORMAT_PREFIX):
            return cls(unseen=["the run was begun by an earlier version of dtrain"])
        fields = json.loads(text.removeprefix(_FORMAT_PREFIX))
        return cls({name: Part(*part) for name, part in fields["parts"].items()}, fields["unseen"])


class Verdict(NamedTuple):
    """The result of comparing two fingerprints."""

    same: bool | None  # None if that could not be told
    reason: str = ""  # a clause that names what differs, or what could not be seen


def compare(stored: str, present: str) -> Verdict:
    """Compare two results of `Split.fingerprint`. The first may be from any earlier format."""
    old = Fingerprint.from_text(stored)
    new = Fingerprint.from_text(present)
    shared = [name for name in new.parts if name in old.parts]
    unequal = [name for name in shared if new.parts[name].exact != old.parts[name].exact]
    for name in unequal:
        if new.parts[name].differs_beyond_rounding(old.parts[name]):
            return Verdict(False, f"{name} differs")
    doubts = [f"{name} differs, though by no more than rounding might make it" for name in unequal]
    doubts += old.unseen + new.unseen
    # What only one of them has may be a memo that was full for the one, and still filling for the other.
    if old.parts.keys() - new.parts.keys() and new.parts.keys() - old.parts.keys():
        doubts.append("it is held in another way")
    return Verdict(None, doubts[0]) if doubts else Verdict(True)


def from_arrays(arrays: Any, indices: Indices | None) -> Fingerprint:
    """Fingerprint a nest of arrays, or the rows of them that `indices` choose."""
    fingerprint = Fingerprint()
    for number, array in enumerate(nests.leaves(arrays)):
        fingerprint.add(f"array {number}", array if indices is None else array[indices])
    return fingerprint


def from_files(listing: Any) -> Fingerprint:
    """Fingerprint (path, label) pairs. The files' contents are left out, so that a broken file can be replaced."""
    pairs = [listing[index] for index in range(len(listing))]
    fingerprint = Fingerprint()
    fingerprint.add("the list of files", [str(path).rpartition(os.sep)[2] for path, _ in pairs])
    fingerprint.add("the list of labels", [label for _, label in pairs])
    return fingerprint


def from_dataset(
    name: str, dataset: Any, length: int | None, read_samples: Callable[[int], list[Any]] | None, original: Any = None
) -> Fingerprint:
    """Fingerprint a map-style or iterable dataset, which may be a copy of the `original`.

    `read_samples(trial)` gives a few samples, under different seeds in trial 0 and trial 1. The second trial has the
    first's samples, and more. Whatever it changes in the dataset is taken for a memo, and left out.
    """
    fingerprint = Fingerprint()
    trials: list[list[Any]] = []  # the samples of each trial that raised nothing
    tokens: list[dict[str, Any]] = []  # after each trial, a value for each part that changes when the part does
    for trial in range(2 if read_samples else 1):
        if read_samples:
            try:
                trials.append(read_samples(trial))
            except Exception as error:  # training raises it, if it meets it too
                fingerprint.unseen.append(f"reading a sample of {name} raised {type(error).__name__}")
        contents = dataset_parts.collect(name, dataset, length, _TRANSFORM_NAMES)
        summaries, failures = _summarize(contents.bulk)
        tokens.append(contents.details | {path: summary.exact_digest() for path, summary in summaries.items()})

    memo_names = _known_memo_names(dataset if original is None else original)
    memo_names.update(dataset_parts.changed_names(tokens[0], tokens[-1]))
    stable = dataset_parts.exclude(memo_names, summaries)
    for path, summary in stable.items():
        fingerprint.add_summary(path, summary)
    fingerprint.unseen += [*dataset_parts.exclude(memo_names, failures).values(), *contents.opaque_parts]
    fingerprint.unseen += [f"the files that {path} names are not read" for path in stable if stable[path].names_files]
    if not any(_could_hold_samples(contents.bulk[path], length) for path in stable):
        fingerprint.unseen.append(f"{name} keeps its samples in no array, list or table that reading leaves as it is")
    if len(trials) == 2:
        _add_samples(fingerprint, *trials)
    return fingerprint


def _could_hold_samples(part: Any, length: int | None) -> bool:
    """Whether a part has an element for each sample, or at least more than a list of options would."""
    elements = math.prod(part.shape) if hasattr(part, "shape") else len(part)
    return elements >= min(length or 1, dataset_parts.MAX_SMALL_SEQUENCE + 1)


def _summarize(parts: Mapping[str, Any]) -> tuple[dict[str, Summary], dict[str, str]]:
    """Return, by name, the summaries of the parts that have one, and the reasons why the others have none."""
    summaries = {}
    failures = {}
    for name, value in parts.items():
        try:
            summaries[name] = Summary(value, name)
        except digest.DigestError as why:
            failures[name] = str(why)
    return summaries, failures


def _known_memo_names(dataset: Any) -> set[str]:
    """Return the set in which the names of this dataset's memos are kept for as long as it lives."""
    if id(dataset) not in _memo_names_by_dataset:
        with suppress(TypeError):  # a list or a tuple, which reading does not change
            weakref.finalize(dataset, _memo_names_by_dataset.pop, id(dataset))
            _memo_names_by_dataset[id(dataset)] = set()
    return _memo_names_by_dataset.get(id(dataset), set())


def _add_samples(fingerprint: Fingerprint, first_trial: Sequence[Any], second_trial: Sequence[Any]) -> None:
    """Add each field of the samples that is the same in both trials, and so does not depend on the seeds."""
    first, _ = _summarize(_sample_fields(first_trial))
    second, _ = _summarize(_sample_fields(second_trial[: len(first_trial)]))
    for name, summary in first.items():
        if name in second and summary.exact_digest() == second[name].exact_digest():
            fingerprint.add_summary(name, summary, _SAMPLE_TOLERANCE)


def _sample_fields(samples: Sequence[Any]) -> dict[str, list[Any]]:
    """Return the values of each field over the samples. Images are left out, as decoders differ."""
    fields: dict[str, list[Any]] = {}
    for sample in samples:
        named = sample.items() if isinstance(sample, Mapping) else enumerate(nests.children_of(sample) or [sample])
        for key, value in named:
            fields.setdefault(f"item {key!r}{_SAMPLES_SUFFIX}", []).append(value)
    return {name: values for name, values in fields.items() if not any(map(_is_image, nests.leaves(values)))}


def _is_image(leaf: Any) -> bool:
    return isinstance(leaf, Image.Image) or getattr(leaf, "ndim", 0) >= 3
