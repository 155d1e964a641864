"""What a run stores of `build_data`, so that `predict` and `export` can do without the training data.

An outline has plain values and the form of a batch. It has no sample and no code. Where an estimator needs more than
that, `why_data_is_needed` says so, and `build_data` is called after all.
"""

import ast
import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dtrain import log
from dtrain.data import Data, Normalize
from dtrain.data.mixtures.zipped import ZipSplit
from dtrain.data.reading.pipeline import Pipeline
from dtrain.data.sets import images
from dtrain.data.splits.base import Split
from dtrain.data.splits.steps_only import NoData
from dtrain.errors import join_names
from dtrain.estimator import OUR_ATTRIBUTES, ClassEstimator, Estimator
from dtrain.state import digest, source
from dtrain.state.code import CodeDigests
from dtrain.utils import nests, seeding

MAX_VALUE_CHARACTERS = 100_000  # of one attribute's literal

_BUILD_METHODS = tuple(name for name in vars(Estimator) if name.startswith("build_") and name != "build_data")
_KNOWN_OF_DATA = ("about", "classes", "normalize", "train.num_total", "train.num_batch")
_set_by_build_data = WeakIdKeyDictionary()  # by estimator: `Outline.attributes`
_global_obstacles = WeakIdKeyDictionary()  # by estimator: what `build_data` does to globals, as an `Outline.obstacle`
# By the app's module: what any `build_data` has changed in this process. A second call may find that done already.
_changed_globals: defaultdict[str, set[str]] = defaultdict(set)


class Outline(BaseModel):
    """What `build_data` gave and left behind, as far as JSON can say it."""

    # By names such as "self.width" and "self.data.vocabulary": a Python literal, or None for a value that has none.
    attributes: dict[str, str | None] = {}
    functions: list[str] = []  # which of valid_transform and collate new samples have to go through
    loads_images: bool = False  # whether valid_transform is dtrain's `load_image`, which needs only `about`
    batch: Any = None  # as `_batch_form` gives it
    normalized: bool = False
    samples: int | None = None
    steps_per_epoch: int | None = None
    mix: dict[str, float] = {}
    obstacle: str = ""  # why it can never stand in for the data


# Making one.


@contextmanager
def noting_attributes(estimator: Estimator) -> Iterator[None]:
    """Note the attributes that are set or changed inside, on the estimator and on its data."""
    before = {name: (value, _digest(value)) for name, value in _own_attributes(estimator).items()}
    yield
    changed = {}
    for name, value in _own_attributes(estimator).items():
        old, old_digest = before.get(name, (None, None))
        if old is not value or old_digest is None or old_digest != _digest(value):
            changed[f"self.{name}"] = value
    for name in vars(estimator.data).keys() - vars(Data()).keys():
        changed[f"self.data.{name}"] = vars(estimator.data)[name]
    _set_by_build_data[estimator] = {name: _literal(value) for name, value in sorted(changed.items())}


@contextmanager
def noting_globals(estimator: Estimator) -> Iterator[None]:
    """Note whether a global, a class attribute or a closure variable of the app's code is changed inside."""
    app = type(estimator)
    if app.stands_without_data is True:
        yield
        return
    before, unreadable = _digest_globals(app)
    yield
    after, _ = _digest_globals(app)
    changed = _changed_globals[app.__module__]
    changed.update(name for name, now in after.items() if before.get(name) != now)
    if names := sorted(changed & after.keys()):
        _global_obstacles[estimator] = f"it changes {join_names(names, 3)}, outside the estimator"
    elif unreadable:
        _global_obstacles[estimator] = f"dtrain cannot tell whether it changes a global: {unreadable[0]}"


def _digest_globals(app: type[Estimator]) -> tuple[dict[str, str], list[str]]:
    """A digest of all that the app's code can name, and why any part that `build_data` can name has none."""
    code = CodeDigests(user_objects=[app], stop=(Estimator, Data))
    code.add("build_data", [function for _, function in _reachable_methods(app, ["build_data"])])
    unreadable = list(code.unknown.values())
    code.add("the app", app)
    return code.digests, unreadable


def _own_attributes(estimator: Estimator) -> dict[str, Any]:
    if type(estimator).stands_without_data is True:
        return {}
    return {name: value for name, value in vars(estimator).items() if name not in OUR_ATTRIBUTES}


def _digest(value: Any) -> str | None:
    try:
        return digest.of_object(value)
    except digest.DigestError:
        return None


def _literal(value: Any) -> str | None:
    """A value as Python source, if it is small, made of built-in types alone, and holds no secret."""
    pending = [value]
    for _ in range(MAX_VALUE_CHARACTERS):
        if not pending:
            text = repr(value)
            return text if len(text) <= MAX_VALUE_CHARACTERS and log.masked(text) == text else None
        part = pending.pop()
        if type(part) in (list, tuple, dict) and len(part) <= MAX_VALUE_CHARACTERS:
            pending += [*part, *part.values()] if type(part) is dict else part
        elif type(part) not in (str, int, float, bool, type(None)) or repr(part) in ("nan", "inf", "-inf"):
            return None
    return None


def describe(estimator: Estimator) -> dict[str, Any]:
    """The outline of an estimator's data, for StoredSettings."""
    data = estimator.data
    return Outline(
        attributes=_set_by_build_data[estimator],
        functions=sample_functions(data),
        loads_images=loads_images(data),
        batch=_batch_form(_first_batch(estimator)),
        normalized=data.normalize is not None,
        samples=data.train.num_total,
        steps_per_epoch=data.train.num_batch,
        mix=data.train.own_weights,
        obstacle=_obstacle(estimator),
    ).model_dump()


def sample_functions(data: Data) -> list[str]:
    """Which of valid_transform and collate the data has, or had before an outline stood in for it."""
    if isinstance(data, OutlinedData):
        return data.outline.functions
    pipeline = data.prediction_pipeline()
    return [name for name, used in {"valid_transform": pipeline.transform, "collate": pipeline.collate}.items() if used]


def loads_images(data: Data) -> bool:
    """Whether valid_transform is, or was, dtrain's own way from a path to an image."""
    if isinstance(data, OutlinedData):
        return data.outline.loads_images
    return getattr(data.prediction_pipeline().transform, "func", None) is images.load_image


def _obstacle(estimator: Estimator) -> str:
    data = estimator.data
    if isinstance(data, NoData):
        return "it reads no data set"
    if data.normalize is not None and type(data.normalize) is not Normalize:
        return "the data's normalize is of a class of its own"
    return _global_obstacles.get(estimator, "")


def model_split_name(data: Data) -> str | None:
    """The first split whose batches the model takes. A Zip's batch has one for each source, so it comes last."""
    names = ("valid", "test", "train") if isinstance(data.train, ZipSplit) else ("train", "valid", "test")
    return next((name for name in names if getattr(data, name) and not isinstance(data, NoData)), None)


def _first_batch(estimator: Estimator) -> Any:
    name = model_split_name(estimator.data)
    try:
        with seeding.fork_rng(estimator.device):
            return getattr(estimator.data, name).peek() if name else None
    except Exception as error:  # training raises it in its place, if it meets it too
        log.data.debug("Reading a first batch raised %r, so export will need the data or an example.", error)
        return None


def _batch_form(batch: Any) -> Any:
    """A batch's containers, with each tensor's type, shape and range. What is neither becomes None."""
    if type(batch) in (list, tuple):
        return {type(batch).__name__: list(map(_batch_form, batch))}
    if isinstance(batch, Mapping) and all(isinstance(key, str) for key in batch):
        return {"dict": {key: _batch_form(value) for key, value in batch.items()}}
    is_dense = type(batch) is Tensor and batch.layout is torch.strided and not (batch.is_nested or batch.is_complex())
    if not (is_dense and batch.numel()):
        return None
    low, high = (float(end) for end in batch.detach().cpu().float().nan_to_num(0, 0, 0).aminmax())
    return {"dtype": str(batch.dtype).removeprefix("torch."), "shape": list(batch.shape), "range": [low, high]}


# Judging whether it is enough.


def why_data_is_needed(outline: Outline, cls: type[Estimator], methods: Collection[str]) -> str:
    """Say why building an estimator and calling these methods takes more than the outline, or return ""."""
    if outline.obstacle:
        return outline.obstacle
    if cls.stands_without_data is True:
        return ""
    for method, function in _reachable_methods(cls, [*_BUILD_METHODS, *methods]):
        for name in sorted(_names_of_self(function)):
            if _is_missing(name, outline):
                return f"{method} passes self on" if name == "self" else f"{method} uses {name}"
    return ""


def has_whole_batch(outline: Outline) -> bool:
    """Whether a batch can be made up that has all parts of a real one."""
    return all(leaf is not None for leaf in nests.leaves(_random_batch(outline.batch, torch.device("meta"))))


def _is_missing(name: str, outline: Outline) -> bool:
    """Whether a name such as "self.data.train" stands for something that only `build_data` can give."""

    def lies_in(attribute: str) -> bool:
        return name == attribute or name.startswith(f"{attribute}.")

    for attribute, literal in outline.attributes.items():
        if lies_in(attribute):
            return literal is None
    return name == "self" or (lies_in("self.data") and not any(lies_in(f"self.data.{part}") for part in _KNOWN_OF_DATA))


def _reachable_methods(cls: type[Estimator], names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The app's own functions of these names, and those of the methods and properties that they use in turn."""
    pending = list(names)
    seen = set(pending)
    while pending:
        name = pending.pop(0)
        members = [
            vars(base)[name] for base in cls.__mro__ if name in vars(base) and base not in ClassEstimator.__mro__
        ]
        for member in members:
            function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
            if inspect.isfunction(function) and not isinstance(member, staticmethod | classmethod):
                yield name, function
                used = {dotted.split(".")[1] for dotted in _names_of_self(function) - {"self"}}
                pending += sorted(used - seen)
                seen |= used


def _names_of_self(function: Any) -> set[str]:
    """A method's uses of its first argument, as in "self.data.about". Without its source, any name may be one."""
    code = function.__code__
    dotted = [name.partition(".") for name in source.dotted_names(code)]
    if not dotted:
        return {f"self.{name}" for name in code.co_names}
    return {f"self{dot}{rest}" for first, dot, rest in dotted if first in code.co_varnames[:1]}


# Standing in for the data.


class OutlinedData(Data):
    """Stands in for a run's data. `about` is the checkpoint's."""

    def __init__(self, outline: Outline, about: Mapping[str, Any]) -> None:
        super().__init__(normalize=Normalize(about["mean"], about["std"]) if outline.normalized else None, about=about)
        self.outline = outline
        self.train = _OutlinedSplit(outline)

    def use_fold(self, fold: Any) -> None:
        """Do nothing, since the outline and `about` are those of the run's fold."""

    def restore_attributes(self, estimator: Estimator) -> None:
        """Set the attributes that `build_data` would have set."""
        for name, literal in self.outline.attributes.items():
            owner, _, attribute = name.rpartition(".")
            if literal is not None:
                vars(estimator if owner == "self" else self)[attribute] = ast.literal_eval(literal)


class _OutlinedSplit(Split):
    """A training split that tells its size, and has one made-up batch to peek at."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(training=True, pipeline=Pipeline())
        self._outline = outline
        self.source_names = list(outline.mix)
        self.own_weights = outline.mix

    @property
    def num_total(self) -> int | None:
        return self._outline.samples

    @property
    def num_batch(self) -> int | None:
        return self._outline.steps_per_epoch

    def limit(self, limit: Any) -> None:
        """Do nothing, since the sizes are those after the limit."""

    def check_weights(self, weights: Any) -> None:
        """Take any, since nothing is drawn."""

    def peek(self) -> Any:
        return _random_batch(self._outline.batch, self.placement.device)


def _random_batch(form: Any, device: torch.device) -> Any:
    """A batch of a form that `_batch_form` gave. It is the same each time."""
    if form is None:
        return None
    if "dict" in form:
        return {key: _random_batch(part, device) for key, part in form["dict"].items()}
    if "list" in form:
        return [_random_batch(part, device) for part in form["list"]]
    if "tuple" in form:
        return tuple(_random_batch(part, device) for part in form["tuple"])
    dtype = getattr(torch, form["dtype"])
    low, high = form["range"]
    values = low + (high - low) * torch.rand(form["shape"], generator=torch.Generator().manual_seed(0))
    return (values if dtype.is_floating_point else values.round()).to(device, dtype)
