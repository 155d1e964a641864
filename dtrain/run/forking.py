"""Fitting a parent's checkpoint to a fork that has other settings, another model or other data."""

from collections.abc import Mapping
from typing import Any

from dtrain import log
from dtrain.checkpointing.capture import capture_in_memory
from dtrain.checkpointing.model_file import shapes_of
from dtrain.checkpointing.train_state import TrainState
from dtrain.config.spec import StoredSettings
from dtrain.errors import ConfigError, join_names
from dtrain.progress import Scores
from dtrain.run import fold_leaks, identity
from dtrain.storage.checkpoints import Checkpoint, weights_in


def adapt_checkpoint(
    checkpoint: Checkpoint, parent: StoredSettings, state: TrainState, settings: Mapping[str, Any]
) -> Checkpoint:
    """Return the parent's checkpoint, with whatever no longer fits taken from the fork's newly built `state`."""
    fresh = state.cluster.broadcast(capture_in_memory(state))
    assert fresh
    saved = checkpoint["state"]
    built = fresh["state"]
    differences = identity.find_differences(parent, state.estimator)

    def changed(*keys: str) -> bool:
        return any(saved["settings"].get(key) != settings.get(key) for key in keys)

    fold_leaks.check_fork(parent, saved["settings"], settings, state.estimator.data)
    checkpoint["model"]["model_params"]["data"] = fresh["model"]["model_params"]["data"]
    saved_weights = weights_in(checkpoint)
    reshaped = built["built"] != saved.get("built", shapes_of(saved_weights))
    if reshaped:
        saved["modules"] = _merge_weights(weights_in(fresh), saved_weights)
        saved["average"] = built["average"]
        saved["restructured"] = False
    elif changed("average", "average_start"):
        saved["average"] |= {"count": 0, "mean": {}}
    if reshaped or changed("freeze"):
        saved["modes"] = built["modes"]
        saved["requires_grad"] = built["requires_grad"]
    if reshaped or changed("optim", "lr_groups", "decay_norms") or not _same_optimizers(checkpoint, fresh):
        log.std.info("The optimizer starts anew, since it or the model is not the parent's.")
        checkpoint["optimizer"] = {"optimizer_state_dict": None}
    if reshaped or changed("random_seed"):  # a rank without the state of its RNGs is seeded anew
        source = built if reshaped else saved
        saved["ranks"] = [{"hooks": source["ranks"][0]["hooks"]}]
    if reshaped or differences.keys() & {"model", "valid"}:
        saved["scores"] = Scores().state_dict()
    _realign_progress(saved["progress"], parent, state)
    return checkpoint


def _merge_weights(fresh: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The fresh state dicts, with the saved tensor wherever one has the same name and shape."""
    fitting = {place for place, _ in shapes_of(fresh).items() & shapes_of(saved).items()}
    if not fitting:
        raise ConfigError("None of the parent's weights fits this model, so there is nothing to fork. Start a new run.")
    if unfit := [key for name, key in shapes_of(fresh) if (name, key) not in fitting]:
        log.model.warning("These start anew, as the parent lacks them or has another shape: %s.", join_names(unfit))
    return {
        name: {key: saved[name][key] if (name, key) in fitting else value for key, value in weights.items()}
        for name, weights in fresh.items()
    }


def _same_optimizers(saved: Checkpoint, fresh: Checkpoint) -> bool:
    """Whether the classes and the groups agree. After a hook has changed the layers, the groups' sizes do not count."""
    with_sizes = not saved["state"]["restructured"]
    return _optimizer_layout(saved, with_sizes) == _optimizer_layout(fresh, with_sizes)


def _optimizer_layout(checkpoint: Checkpoint, with_sizes: bool) -> dict[str, tuple[str, list[int]]]:
    """The class of each optimizer, and the size of each group that it was built with."""
    params = checkpoint["optimizer"]["optimizer_params"]
    states = checkpoint["optimizer"]["optimizer_state_dict"]
    if "param_groups" in states:  # a single optimizer's is not nested under a name
        params = {"": params}
        states = {"": states}
    built = {name: [group for group in own["param_groups"] if not group.get("added")] for name, own in states.items()}
    return {
        name: (params[name]["class"], [len(group["params"]) if with_sizes else 0 for group in groups])
        for name, groups in built.items()
    }


def _realign_progress(progress: dict[str, Any], parent: StoredSettings, state: TrainState) -> None:
    """Go on from the same share of the epoch, and tell the curves that a step now covers another share."""
    train = state.estimator.data.train
    old_steps = parent.steps_per_epoch
    new_steps = train.num_batch
    if progress["rebatched"] and progress["rebatched"][-1][0] == progress["step"]:  # an earlier start has done it
        return
    if not (old_steps and new_steps and parent.samples) or (old_steps, parent.samples) == (new_steps, train.num_total):
        return
    steps_done = min(new_steps - 1, round(new_steps * progress["position"] / parent.samples))
    progress["position"] = steps_done * train.batch_size
    progress["rebatched"].append((progress["step"], progress["epoch"] + steps_done / new_steps, old_steps))
