"""Detects state in places where it is easily kept but never saved: globals, class attributes and methods' closures."""

from collections.abc import Iterator, Sequence
from typing import Any

from dtrain.checkpointing.state_roots import is_saved_by_dtrain
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.state import digest, facets
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import ObjectGraph, WalkRules


class OutsideState:
    """Records a digest of each variable that the code of the estimator, its objects and its hooks can name."""

    def __init__(self, estimator: Estimator, hooks: Sequence[Hook]) -> None:
        roots = {"self": estimator, "hooks": list(hooks), **estimator.data.roots}
        self._saved = ObjectGraph(roots, WalkRules(is_saved_by_dtrain))
        self._code = ObjectGraph(roots, WalkRules(is_saved_by_dtrain, code=True))
        self.unreadable: list[str] = []  # the variables that have no digest
        self._initial = self._digests()

    def changed(self) -> list[str]:
        """Return the names of the variables that have changed since this object was created."""
        names = (name for (owner, name), now in self._digests().items() if self._initial.get((owner, name)) != now)
        return list(dict.fromkeys(names))

    def _digests(self) -> dict[tuple[int, str], str]:
        """Return the digest of each variable that is not saved, by its owner's id and its name."""
        digests = {}
        self.unreadable = []
        by_id: dict[int, str] = {}  # many functions name one global
        for owner, name, value in self._variables():
            if value in self._saved or kind_of(type(value)) in (Kind.NAMED, Kind.FUNCTION):
                continue
            try:
                if id(value) not in by_id:
                    by_id[id(value)] = digest.of_object([value], WalkRules(_is_dtrain_or_estimator))
                digests[id(owner), name] = by_id[id(value)]
            except digest.DigestError:
                self.unreadable.append(name[0].lower() + name[1:])
        return digests

    def _variables(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield each variable as the function or class that has it, its name for messages, and its present value."""
        for table in (table for group in self._code.groups for table in group.tables):
            for owner in table.group.objects:
                if owner in self._saved:
                    continue
                if isinstance(table.facet, facets.Scope):
                    yield from _function_variables(owner)
                elif isinstance(table.facet, facets.Members):
                    yield from _class_variables(owner)


def _function_variables(function: Any) -> Iterator[tuple[Any, str, Any]]:
    for name, value in facets.pairs(list(facets.Scope().read(function))):
        yield function, f"The global {name}", value
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        for value in facets.Cell().read(cell):
            yield function, f"The closure variable {name}", value


def _class_variables(cls: type) -> Iterator[tuple[Any, str, Any]]:
    for name, value in facets.pairs(list(facets.Members().read(cls))):
        if not name.startswith("__"):
            yield cls, f"The class attribute {cls.__name__}.{name}", value


def _is_dtrain_or_estimator(cls: type) -> bool:
    return is_saved_by_dtrain(cls) or issubclass(cls, Estimator)
