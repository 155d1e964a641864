"""The places where state is easily kept and never saved: globals, class attributes and the closures of methods."""

from collections.abc import Iterator, Sequence
from typing import Any

from dtrain.checkpointing.state_roots import is_dtrains
from dtrain.estimator import Estimator
from dtrain.hooks import Hook
from dtrain.state import digest, facets
from dtrain.state.kinds import Kind, kind_of
from dtrain.state.walker import Graph, Rules


class OutsideState:
    """Owns a digest of each variable that the code of the estimator, its objects and its hooks can name."""

    def __init__(self, estimator: Estimator, hooks: Sequence[Hook]) -> None:
        roots = {"self": estimator, "hooks": list(hooks), **estimator.data.roots}
        self._saved = Graph(roots, Rules(is_dtrains))
        self._code = Graph(roots, Rules(is_dtrains, code=True))
        self.unreadable: list[str] = []  # the variables that have no digest
        self._first = self._digests()

    def changed(self) -> list[str]:
        """The names of the variables that have changed since."""
        return list(dict.fromkeys(place[1] for place, now in self._digests().items() if self._first.get(place) != now))

    def _digests(self) -> dict[tuple[int, str], str]:
        digests, self.unreadable = {}, []
        by_id: dict[int, str] = {}  # many functions name one global
        for owner, name, value in self._variables():
            if value in self._saved or kind_of(type(value)) in (Kind.NAMED, Kind.FUNCTION):
                continue
            try:
                if id(value) not in by_id:
                    by_id[id(value)] = digest.of([value], Rules(_is_saved_by_dtrain))
                digests[id(owner), name] = by_id[id(value)]
            except digest.CannotTell:
                self.unreadable.append(name[0].lower() + name[1:])
        return digests

    def _variables(self) -> Iterator[tuple[Any, str, Any]]:
        """Each with the function or the class that has it, and its present value."""
        for table in (table for group in self._code.groups for table in group.tables):
            for owner in (owner for owner in table.group.objects if owner not in self._saved):
                if isinstance(table.facet, facets.Scope):
                    for name, value in facets.pairs(list(table.facet.read(owner))):
                        yield owner, f"The global {name}", value
                    for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
                        for value in list(facets.Cell().read(cell))[-1:]:
                            yield owner, f"The closure variable {name}", value
                elif isinstance(table.facet, facets.Members):
                    for name, value in facets.pairs(list(table.facet.read(owner))):
                        if not name.startswith("__"):
                            yield owner, f"The class attribute {owner.__name__}.{name}", value


def _is_saved_by_dtrain(cls: type) -> bool:
    return is_dtrains(cls) or issubclass(cls, Estimator)
