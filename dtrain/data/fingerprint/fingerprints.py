"""Fingerprints, which tell whether a split has the data that a run began with: yes, no, or could not tell.

One covers every byte of the arrays, tables and large containers that the data holds, apart from those that reading
changes. A few samples are added for what lies elsewhere. They can prove a difference, and never its absence.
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

from dtrain.data.fingerprint import holdings
from dtrain.data.fingerprint.summary import Summary
from dtrain.data.order import Rows
from dtrain.state import digest
from dtrain.utils import nests

_FORM = "3:"  # earlier formats stored 16 hexadecimal digits
_TRANSFORMS = re.compile(r"\.\w*transforms?(\W|$)")
_OF_SAMPLES = " of the samples"
_SAMPLE_ROUNDING = 0.05  # features that were computed from a file can differ in more than their last bits

# What reading has been seen to change, by the id of a source. Once a memo is full, nothing shows that it is one.
_changed_by_reading: dict[int, set[str]] = {}


class Part(NamedTuple):
    exact: str
    discrete: str
    sketch: list[float]
    rounding: float

    def differs_from(self, other: "Part") -> bool:
        """By more than another processor's rounding."""
        if self.discrete != other.discrete:
            return True
        return math.dist(self.sketch, other.sketch) > self.rounding * max(self.sketch[0], other.sketch[0])


@dataclass
class Fingerprint:
    parts: dict[str, Part] = field(default_factory=dict)  # by name
    unseen: list[str] = field(default_factory=list)  # a clause on each thing that no part covers

    def add(self, name: str, value: Any) -> None:
        try:
            self.add_summary(name, Summary(value, name))
        except digest.CannotTell as why:
            self.unseen.append(str(why))

    def add_summary(self, name: str, summary: Summary, rounding: float = 0) -> None:
        self.parts[name] = Part(summary.exact(), summary.discrete, summary.sketch(), rounding or summary.rounding())

    def drop_samples(self) -> None:
        self.parts = {name: part for name, part in self.parts.items() if not name.endswith(_OF_SAMPLES)}

    def to_text(self) -> str:
        return _FORM + json.dumps(vars(self))

    @classmethod
    def from_text(cls, text: str) -> "Fingerprint":
        if not text.startswith(_FORM):
            return cls(unseen=["the run was begun by an earlier version of dtrain"])
        fields = json.loads(text.removeprefix(_FORM))
        return cls({name: Part(*part) for name, part in fields["parts"].items()}, fields["unseen"])


class Verdict(NamedTuple):
    same: bool | None  # None if that could not be told
    reason: str = ""  # a clause that names what differs, or what could not be seen


def compare(stored: str, present: str) -> Verdict:
    """Of two results of `Split.fingerprint`. The first may be from any earlier format."""
    then, now = Fingerprint.from_text(stored), Fingerprint.from_text(present)
    shared = [name for name in now.parts if name in then.parts]
    unequal = [name for name in shared if now.parts[name].exact != then.parts[name].exact]
    for name in unequal:
        if now.parts[name].differs_from(then.parts[name]):
            return Verdict(False, f"{name} differs")
    doubts = [f"{name} differs, though by no more than rounding might make it" for name in unequal]
    doubts += then.unseen + now.unseen
    # What only one of them has may be a memo that was full for the one, and still filling for the other.
    if then.parts.keys() - now.parts.keys() and now.parts.keys() - then.parts.keys():
        doubts.append("it is held in another way")
    return Verdict(None, doubts[0]) if doubts else Verdict(True)


def of_arrays(arrays: Any, rows: Rows | None) -> Fingerprint:
    found = Fingerprint()
    for number, array in enumerate(nests.leaves(arrays)):
        found.add(f"array {number}", array if rows is None else array[rows])
    return found


def of_files(listing: Any) -> Fingerprint:
    """Of (path, label) pairs. The contents are left out, so that a broken file can be replaced."""
    pairs, found = [listing[row] for row in range(len(listing))], Fingerprint()
    found.add("the list of files", [str(path).rpartition(os.sep)[2] for path, _ in pairs])
    found.add("the list of labels", [label for _, label in pairs])
    return found


def of_source(
    name: str, source: Any, samples: int | None, read: Callable[[int], list[Any]] | None, original: Any = None
) -> Fingerprint:
    """Of a Dataset or a stream with so many `samples`, which may be a copy of the `original`.

    `read(turn)` gives a few samples, under other seeds in turn 0 and turn 1. The second has the first's, and more.
    """
    found, readings, marks = Fingerprint(), list[list[Any]](), list[dict[str, Any]]()
    for turn in range(2 if read else 1):
        try:
            readings += [read(turn)] if read else []
        except Exception as error:  # training raises it, if it meets it too
            found.unseen.append(f"reading a sample of {name} raised {type(error).__name__}")
        held = holdings.holdings_of(name, source, samples, _TRANSFORMS)
        summaries, failures = _summaries(held.bulk)
        marks.append(held.details | {place: summary.exact() for place, summary in summaries.items()})
    memos = _remembered(source if original is None else original)
    memos |= holdings.changed(marks[0], marks[-1])
    lasting = holdings.without(memos, summaries)
    for place, summary in lasting.items():
        found.add_summary(place, summary)
    found.unseen += [*holdings.without(memos, failures).values(), *held.hidden]
    found.unseen += [f"the files that {place} names are not read" for place in lasting if lasting[place].names_files]
    if not any(_size(held.bulk[place]) >= min(samples or 1, 17) for place in lasting):
        found.unseen.append(f"{name} keeps its samples in no array, list or table that reading leaves as it is")
    if len(readings) == 2:
        _add_samples(found, *readings)
    return found


def _size(bulk: Any) -> int:
    return math.prod(bulk.shape) if hasattr(bulk, "shape") else len(bulk)


def _summaries(parts: Mapping[str, Any]) -> tuple[dict[str, Summary], dict[str, str]]:
    """And why the others have none."""
    summaries, failures = {}, {}
    for name, value in parts.items():
        try:
            summaries[name] = Summary(value, name)
        except digest.CannotTell as why:
            failures[name] = str(why)
    return summaries, failures


def _remembered(source: Any) -> set[str]:
    if id(source) not in _changed_by_reading:
        with suppress(TypeError):  # a list or a tuple, which reading does not change
            weakref.finalize(source, _changed_by_reading.pop, id(source))
            _changed_by_reading[id(source)] = set()
    return _changed_by_reading.get(id(source), set())


def _add_samples(found: Fingerprint, first: Sequence[Any], second: Sequence[Any]) -> None:
    """Each of their items that does not depend on the seeds. Pictures are left out, as decoders differ."""
    items = [_items_of(samples) for samples in (first, second[: len(first)])]
    (once, _), (again, _) = map(_summaries, items)
    for name, summary in once.items():
        if name in again and summary.exact() == again[name].exact():
            found.add_summary(name, summary, _SAMPLE_ROUNDING)


def _items_of(samples: Sequence[Any]) -> dict[str, list[Any]]:
    items: dict[str, list[Any]] = {}
    for sample in samples:
        named = sample.items() if isinstance(sample, Mapping) else enumerate(nests.children_of(sample) or [sample])
        for key, item in named:
            items.setdefault(f"item {key!r}{_OF_SAMPLES}", []).append(item)
    return {name: column for name, column in items.items() if not any(map(_is_picture, nests.leaves(column)))}


def _is_picture(leaf: Any) -> bool:
    return isinstance(leaf, Image.Image) or getattr(leaf, "ndim", 0) >= 3
