"""Dividing a checkpoint's weights between the model's file, which people pass on, and the rest."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from dtrain.cluster import shards
from dtrain.storage import references
from dtrain.storage.serialization import snapshot

SCORED = "as scored"  # the name of the weights that validation scores in place of the model's own


class Weights(NamedTuple):
    """A copy of a checkpoint's weights."""

    for_model_file: dict[str, Any]  # "model_state_dict", and any "modules" that were trained with it
    unchanged_modules: dict[str, Any]  # the state dicts of those that have stayed as they were built
    frozen: list[tuple[Tensor, str]]  # the tensors that either refers to, with their digests
    whole: bool  # whether the model's file refers to none, and to no shards


def snapshot_weights(
    modules: Mapping[str, nn.Module], states: dict[str, Any], frozen: list[tuple[Tensor, str]]
) -> Weights:
    """Copy the modules' `states`, which may also have SCORED. A `frozen` tensor is named by its digest, not copied.

    The exception is the file of a model that is mostly trained, which stays whole.
    """
    constant = {id(tensor) for tensor, _ in frozen}
    kept_apart = [name for name, module in modules.items() if name != "model" and _is_as_built(module, constant)]
    in_file = {id(t): t for name in modules.keys() - kept_apart for t in _tensors(modules[name])}
    frozen_bytes = sum(tensor.nbytes for tensor, _ in frozen if id(tensor) in in_file)
    whole = 2 * frozen_bytes <= sum(tensor.nbytes for tensor in in_file.values())
    inside = [] if whole else [pair for pair in frozen if id(pair[0]) in in_file]
    outside = [pair for pair in frozen if id(pair[0]) not in in_file]
    others = snapshot({name: states.pop(name) for name in kept_apart}, copies=references.reference_memo(outside))
    rest = snapshot(states, copies=references.reference_memo(inside))
    content = {"model_state_dict": rest.pop(SCORED if SCORED in rest else "model")}
    if rest:
        content["modules"] = rest
    has_shards = any(map(shards.is_sharded, in_file.values()))
    return Weights(content, others, inside + outside, whole and not has_shards)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_as_built(module: nn.Module, constant: Collection[int]) -> bool:
    """Whether a module has no parameters, or is frozen with all its large tensors unchanged."""
    params = list(module.parameters())
    large = [tensor for tensor in _tensors(module) if tensor.nbytes >= references.MIN_SHARED_BYTES]
    is_frozen = not any(param.requires_grad for param in params)
    return not params or (is_frozen and bool(large) and all(id(t) in constant or shards.is_sharded(t) for t in large))


def shapes_of(states: Mapping[str, Mapping[str, Any]]) -> dict[tuple[str, str], Any]:
    """The shape of each tensor, by the names of the module and the tensor."""
    return {(name, key): _shape(value) for name, state in states.items() for key, value in state.items()}


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if not nn.parameter.is_lazy(value) and hasattr(value, "shape") else None
