"""Counters that each call of `step` advances, and that may change its result only much later."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from dtrain.checkpointing.user_state import UserState
from dtrain.state.facets import Facet

DISTANT_CALL = 3_600_000  # The usual periods divide it, such as that of a penalty in every 16th call.


class Number(NamedTuple):
    """A scalar in the user's state, and a function that overwrites it."""

    value: float
    write: Callable[[Any], Any]


def changed_numbers(state: UserState) -> dict[Any, Number]:
    """Return the scalars in the state that has changed, by a key for their place."""
    changes = state.changes()
    found: dict[Any, Number] = {}
    for owner, facet, contents in changes.edits:
        for index, value in enumerate(contents):
            if facet.keyed and index % 2 == 0:
                continue
            key = repr(contents[index - 1]) if facet.keyed else index
            place = id(owner), facet.name, key
            if type(value) in (int, float) and (facet.keyed or len(contents) == 1):
                found[place] = Number(value, partial(_write, owner, facet, index))
            elif _is_scalar_tensor(value):
                found[place] = Number(value.item(), value.detach().fill_)
    for tensor in filter(_is_scalar_tensor, (copy.array for copy in changes.copies)):
        found[id(tensor)] = Number(tensor.item(), tensor.detach().fill_)
    return found


def fast_forward(before: dict[Any, Number], after: dict[Any, Number]) -> bool:
    """Set each number that a call advanced to its value just before `DISTANT_CALL`. Return whether there was any."""
    increments = {place: after[place].value - before[place].value for place in after.keys() & before.keys()}
    for place, increment in increments.items():
        if increment:
            after[place].write(increment * (DISTANT_CALL - 1))
    return any(increments.values())


def _is_scalar_tensor(value: Any) -> bool:
    """Whether it is a tensor of one real number, in a dtype that is wide enough for a high count."""
    return isinstance(value, Tensor) and value.numel() == 1 and value.element_size() >= 4 and not value.is_complex()


def _write(owner: Any, facet: Facet, index: int, value: float) -> None:
    contents = list(facet.read(owner))
    contents[index] = value
    facet.write(owner, contents)
