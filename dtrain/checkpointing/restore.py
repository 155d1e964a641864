"""Loading a checkpoint into the live state, in place. Every rank does it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from dtrain import log
from dtrain.checkpointing.train_state import TrainState
from dtrain.errors import ConfigError
from dtrain.estimator import all_buffers, named_layers
from dtrain.model.finetune import matching_weights
from dtrain.model.optimizers import load_optimizer_state
from dtrain.state.blocks import Block
from dtrain.storage.checkpoints import Checkpoint, weights_in
from dtrain.storage.module_state import load_unwrapped_state_dict, unwrapped_state_dict
from dtrain.storage.serialization import decode_snapshot, snapshot
from dtrain.utils import nests, seeding

_DATA_DESCRIPTION = ("classes", "inputs", "target", "mean", "std")  # weights mean nothing without these of `data.about`
_ENTRIES_FOR_SCORING = ("scores", "matmul")


def restore_state(state: TrainState, checkpoint: Checkpoint) -> None:
    """Load a checkpoint. One that was read without its optimizers gives the model as it is scored, and no more.

    The user's state is put in place once the hooks have begun. If that gives the model other layers or tensors, or an
    optimizer more groups, then until then the model has only the weights that fit.
    """
    saved = checkpoint["state"]
    _require_same_data_description(checkpoint["model"]["model_params"]["data"], state.estimator.data.about)
    _restore_app(state, saved)
    has_new_tensors = saved["restructured"] or saved.get("has_replaced_weights") or saved.get("has_added_groups")
    if has_new_tensors and state.app.attributes is None:
        for name, module in state.modules().items():
            weights = weights_in(checkpoint).get(name, {})
            load_unwrapped_state_dict(module, matching_weights(weights, unwrapped_state_dict(module)), strict=False)
        state.app.deferred_restore = partial(_restore_tensors, state, checkpoint)
    else:
        _restore_tensors(state, checkpoint)
    state.progress.load_state_dict(decode_snapshot(saved["progress"]))
    for name, entry in state.entries.items():
        if "optimizer" in checkpoint or name in _ENTRIES_FOR_SCORING:
            entry.load_state_dict(decode_snapshot(saved.get(name)))


def _require_same_data_description(then: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    now = nests.map_instances(str, log.masked, snapshot(about))
    for key in _DATA_DESCRIPTION:
        if not _nearly_equal(then.get(key), now.get(key)):
            raise ConfigError(
                f"The data has other {key} than the run was trained with: {now.get(key)!r:.100}, not"
                f" {then.get(key)!r:.100}. Restore the data, or start a new run."
            )


def _nearly_equal(a: Any, b: Any) -> bool:
    """Whether two values are equal but for the last digits of statistics, which another machine may round otherwise."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _nearly_equal(sorted(a.items()), sorted(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_nearly_equal, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7)
    return a == b


def _restore_app(state: TrainState, saved: Mapping[str, Any]) -> None:
    """Load the state of the user's code. A rank that the run did not have takes another's."""
    ranks = saved["ranks"]
    app = decode_snapshot(ranks[state.cluster.rank % len(ranks)]["hooks"])
    blocks = {name: Block(name, len(content), content.numpy().data) for name, content in saved["blocks"].items()}
    state.app.load_state_dict(app | {"attributes": app["attributes"] | {"blocks": blocks}})


def _restore_tensors(state: TrainState, checkpoint: Checkpoint) -> None:
    """Load all that depends on the model's structure."""
    _restore_weights(state, weights_in(checkpoint))
    if "optimizer" not in checkpoint:
        return
    saved = checkpoint["state"]
    if optimizers := checkpoint["optimizer"]["optimizer_state_dict"]:  # a fork's may start anew
        _restore_optimizers(state, optimizers)
    state.average.load_state_dict(decode_snapshot(saved["average"]))
    _restore_freezing_and_modes(state, saved)
    _restore_rank(state, saved["ranks"], saved["progress"]["step"])


def _restore_weights(state: TrainState, weights: Mapping[str, Any]) -> None:
    try:
        for name, module in state.modules().items():
            load_unwrapped_state_dict(module, weights.get(name, {}))
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[1].split())[:300]
        raise ConfigError(
            f"The model does not fit the run's checkpoint: {cause} Undo the change, or start a new run."
        ) from None


def _restore_optimizers(state: TrainState, saved: dict[str, Any]) -> None:
    try:
        for name, optimizer in state.optimizers.items():
            load_optimizer_state(optimizer, decode_snapshot(saved[name] if name else saved))
    except (KeyError, ValueError):
        raise ConfigError(
            "The optimizers do not fit the run's checkpoint. Undo the change, or start a new run."
        ) from None


def _restore_freezing_and_modes(state: TrainState, saved: Mapping[str, Any]) -> None:
    """Freeze, thaw and switch the layers as hooks may have done."""
    params = state.estimator.named_parameters().values()
    if len(saved["requires_grad"]) == len(params):
        for param, requires_grad in zip(params, saved["requires_grad"], strict=True):
            param.requires_grad = requires_grad
    layers = named_layers(state.estimator)
    if "modes" in saved:
        state.modes.load_state_dict(saved["modes"])
    elif len(saved["training"]) == len(layers):  # as formats 1 and 2 have it
        in_eval = [name for name, training in zip(layers, saved["training"], strict=True) if not training]
        state.modes.load_state_dict({"in_eval": in_eval, "given": in_eval, "chosen_later": []})


def _restore_rank(state: TrainState, ranks: list[Any], step: int) -> None:
    """Load this rank's RNGs, its place in the data and its own buffers."""
    estimator = state.estimator
    rank = state.cluster.rank
    if rank >= len(ranks) or "random" not in ranks[rank]:  # the run has more ranks than it had, or a new seed
        seeding.seed(seeding.derive_seed(estimator.ctx.random_seed, rank, step), estimator.device)
        return
    saved = decode_snapshot(ranks[rank])
    buffers = all_buffers(estimator)
    seeding.set_state(saved["random"], estimator.device)
    estimator.data.train.load_state_dict(saved["data"])
    for index, value in saved["buffers"].items():
        if index < len(buffers) and buffers[index].shape == value.shape:  # a cache may have grown
            buffers[index].copy_(value)
