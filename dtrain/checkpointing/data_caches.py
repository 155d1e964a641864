"""Finding the caches in the user's data: attributes that only reading a sample changes, and that are no state."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from types import FunctionType
from typing import Any

from torch.optim import Optimizer

from dtrain import log
from dtrain.checkpointing.state_roots import (
    Skipped,
    data_roots,
    is_saved_by_dtrain,
    is_saved_by_state_dict,
    outside_objects,
)
from dtrain.data.fingerprint import dataset_parts
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.state import facets
from dtrain.state.blocks import BlockStore
from dtrain.state.code import CodeDigests
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.snapshot import Snapshot
from dtrain.state.walker import ObjectGraph, WalkRules
from dtrain.utils import seeding


def attributes_changed_by_reading(estimator: Estimator, hooks: Sequence[Hook]) -> tuple[Skipped, list[str]]:
    """Return the attributes that reading a first batch of each split changes, such as a cache, and their names.

    One that a hook or a step may change too is left out, and so is saved. Loader workers read copies of the data, so
    with workers there are none.
    """
    data = estimator.data
    if data.placement.workers:
        return {}, []
    roots = {name: root for name, root in data_roots(estimator).items() if root is not data}
    rules = WalkRules(
        lambda cls: is_saved_by_dtrain(cls) or issubclass(cls, Estimator | Optimizer),
        uses_state_dict=is_saved_by_state_dict,
    )
    snapshot = Snapshot(roots, rules, outside_objects(estimator, None), store=BlockStore(disk_limit=0))
    _read_first_batches(estimator)
    attributes = _changed_attributes(snapshot)
    if attributes:
        used = _names_used_in_training(estimator, hooks, snapshot.graph)
        attributes = [(owner, key) for owner, key in attributes if key not in used]
    found: dict[int, tuple[Any, set[str]]] = {}
    for owner, key in attributes:
        _, keys = found.setdefault(id(owner), (owner, set()))
        keys.add(key)
    return found, list(dict.fromkeys(snapshot.place_name(owner, key) for owner, key in attributes))


def _read_first_batches(estimator: Estimator) -> None:
    data = estimator.data
    try:
        with seeding.fork_rng(estimator.device):
            for split in filter(None, (data.train, *data.valid_sets.values())):
                split.peek()
    except Exception as error:  # training raises it in its place, if it meets it too
        log.data.warning("Reading a first batch raised %r, so any memo that the data fills is saved as state.", error)


def _changed_attributes(snapshot: Snapshot) -> list[tuple[Any, str]]:
    """Return the owner and name of each attribute that was assigned, or whose container or array has changed."""
    undo = snapshot.undo_version()
    found: list[tuple[Any, str]] = []
    for owner, facet, initial in undo.edits:
        if isinstance(facet, facets.Attributes):
            changed = snapshot.changed_attributes(list(facet.read(owner)), initial)
            found += [(owner, key) for key, value in changed.items() if not _is_loaded_data(value)]
    # Deeper changes count as state, since a list of rows that has a cache in each may have a hook's labels too.
    containers = [edit.owner for edit in undo.edits if edit.facet.name in ("item", "entry", "member")]
    for value in (*containers, *(copy.array for copy in undo.copies)):
        holder, (facet_name, key) = next(snapshot.graph.holders(value), (None, ("", "")))
        if facet_name == "attribute":
            found.append((holder, key))
    return found


def _is_loaded_data(value: Any) -> bool:
    """Whether a value looks like lazily loaded data. That stays loaded, and is saved only if something changes it."""
    return kind_of(type(value)) in (Kind.ARRAY, Kind.CONTAINER) or dataset_parts.is_table(type(value))


def _names_used_in_training(estimator: Estimator, hooks: Sequence[Hook], data: ObjectGraph) -> set[str]:
    """Return every name in the user's code that hooks and steps may run, such as a Dataset's method that they call.

    Calls are followed by name alone, so there may be too many. The data's `__getitem__` is not among that code.
    """
    is_user_code = CodeDigests(user_objects=[estimator, *hooks]).is_user_code
    in_data = {id(value) for group in data.groups if group.root.startswith("data.") for value in group.objects}
    in_data -= {id(estimator), *map(id, hooks)}
    trained = ObjectGraph({"self": estimator, "hooks": list(hooks)}, WalkRules(is_saved_by_dtrain), known=in_data)
    pending = list(trained.instances(FunctionType))
    pending += [method for name, method in _methods(trained) if not name.startswith(("build_", "__init__"))]
    data_methods = defaultdict(list)
    for name, method in _methods(data):
        if not name.startswith("__"):
            data_methods[name].append(method)
        elif name in ("__setitem__", "__delitem__"):  # which are called without being named
            pending.append(method)
    names: set[str] = set()
    seen = set()
    while pending:
        function = pending.pop()
        if function in seen:
            continue
        seen.add(function)
        if isinstance(wrapped := getattr(function, "__wrapped__", None), FunctionType):
            pending.append(wrapped)
        if is_user_code(function):
            used = set(facets.names_used(function.__code__))
            names |= used
            pending += [method for name in used for method in data_methods[name]]
            pending += _functions_in_scope(function)
    return names


def _methods(graph: ObjectGraph) -> Iterator[tuple[str, FunctionType]]:
    """Yield the name and function of each method and property of the graph's objects."""
    for cls in {base for group in graph.groups for base in group.cls.__mro__}:
        for name, member in facets.pairs(list(facets.Members().read(cls))):
            if isinstance(member, FunctionType):
                yield name, member


def _functions_in_scope(function: FunctionType) -> Collection[FunctionType]:
    """Return the functions among the globals and the closure variables that a function uses."""
    in_cells = (value for cell in function.__closure__ or () for value in facets.Cell().read(cell))
    return [value for value in (*facets.Scope().read(function), *in_cells) if isinstance(value, FunctionType)]
