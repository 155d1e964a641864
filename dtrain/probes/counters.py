"""Numbers that each call of `step` moves on, and that may matter only much later."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from dtrain.checkpointing.user_state import UserState
from dtrain.state.facets import Facet

FAR = 3_600_000  # calls. The usual periods divide it, such as that of a penalty in every 16th call.


class Number(NamedTuple):
    value: float
    write: Callable[[Any], Any]


def changed_numbers(state: UserState) -> dict[Any, Number]:
    """The single numbers in all that has changed, by their place."""
    changes, found = state.changes(), dict[Any, Number]()
    for owner, facet, contents in changes.edits:
        for index, value in enumerate(contents):
            if facet.keyed and index % 2 == 0:
                continue
            place = id(owner), facet.name, repr(contents[index - 1]) if facet.keyed else index
            if type(value) in (int, float) and (facet.keyed or len(contents) == 1):
                found[place] = Number(value, partial(_write, owner, facet, index))
            elif _is_single(value):
                found[place] = Number(value.item(), value.detach().fill_)
    for tensor in filter(_is_single, (copy.array for copy in changes.copies)):
        found[id(tensor)] = Number(tensor.item(), tensor.detach().fill_)
    return found


def wind_forward(before: dict[Any, Number], after: dict[Any, Number]) -> bool:
    """Set the numbers that one call has moved to where they stand just before call FAR. Returns whether any has."""
    moved = {place: after[place].value - before[place].value for place in after.keys() & before.keys()}
    for place, stride in moved.items():
        if stride:
            after[place].write(stride * (FAR - 1))
    return any(moved.values())


def _is_single(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1 and value.element_size() >= 4 and not value.is_complex()


def _write(owner: Any, facet: Facet, index: int, value: float) -> None:
    contents = list(facet.read(owner))
    contents[index] = value
    facet.write(owner, contents)
