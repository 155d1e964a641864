"""Fitting a parent's checkpoint to a fork that has other settings, another model or other data."""

from collections.abc import Mapping
from typing import Any

from dtrain import log
from dtrain.checkpointing.model_file import shapes_of
from dtrain.checkpointing.train_state import TrainState
from dtrain.cluster.local import Cluster
from dtrain.config.spec import StoredSettings
from dtrain.errors import ConfigError, some_of
from dtrain.progress import Scores
from dtrain.run import identity
from dtrain.storage.checkpoints import Checkpoint, weights_in


def adapted(
    old: Checkpoint, parent: StoredSettings, state: TrainState, settings: Mapping[str, Any], cluster: Cluster
) -> Checkpoint:
    """The parent's checkpoint, with whatever no longer fits taken from the newly built `state`."""
    new = cluster.broadcast(state.capture({}, list))
    assert new
    then, theirs, own = old["state"]["settings"], old["state"], new["state"]
    different = identity.differences(parent, state.estimator)

    def changed(*keys: str) -> bool:
        return any(then.get(key) != settings.get(key) for key in keys)

    old["model"]["model_params"]["data"] = new["model"]["model_params"]["data"]
    modules, saved = weights_in(new), weights_in(old)
    reshaped = own["built"] != theirs.get("built", shapes_of(saved))
    if reshaped:
        theirs |= {"modules": _fit(modules, saved), "average": own["average"], "restructured": False}
    elif changed("average", "average_start"):
        theirs["average"] |= {"count": 0, "mean": {}}
    if reshaped or changed("freeze"):
        theirs |= {key: own[key] for key in ("modes", "requires_grad")}
    same_members = not theirs["restructured"]  # or else a hook may have changed them
    if (
        reshaped
        or changed("optim", "lr_groups", "decay_norms")
        or _kinds(old, same_members) != _kinds(new, same_members)
    ):
        log.std.info("The optimizer starts anew, since it or the model is not the parent's.")
        old["optimizer"] = {"optimizer_state_dict": None}
    if reshaped or changed("random_seed"):
        theirs["ranks"] = [{"hooks": (own if reshaped else theirs)["ranks"][0]["hooks"]}]
    if reshaped or different.keys() & {"model", "valid"}:
        theirs["scores"] = Scores().state_dict()
    _realign(theirs["progress"], parent, state)
    return old


def _fit(modules: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    fitting = {place for place, _ in shapes_of(modules).items() & shapes_of(saved).items()}
    if not fitting:
        raise ConfigError("None of the parent's weights fits this model, so there is nothing to fork. Start a new run.")
    if fresh := [key for name, key in shapes_of(modules) if (name, key) not in fitting]:
        log.model.warning("These start anew, as the parent lacks them or has another shape: %s.", some_of(fresh))
    return {
        name: {key: saved[name][key] if (name, key) in fitting else value for key, value in module.items()}
        for name, module in modules.items()
    }


def _kinds(checkpoint: Checkpoint, with_sizes: bool) -> Any:
    """The class of each optimizer, and its groups."""
    about, states = checkpoint["optimizer"]["optimizer_params"], checkpoint["optimizer"]["optimizer_state_dict"]
    pairs = (
        {"": (about, states)} if "param_groups" in states else {name: (about[name], states[name]) for name in states}
    )
    return {
        name: (about["class"], [with_sizes and len(group["params"]) for group in state["param_groups"]])
        for name, (about, state) in pairs.items()
    }


def _realign(progress: dict[str, Any], parent: StoredSettings, state: TrainState) -> None:
    """Go on from the same share of the epoch, and tell the curves that a step now covers another share."""
    train, done = state.estimator.data.train, [knot[0] for knot in progress["rebatched"][-1:]] == [progress["step"]]
    before, now = parent.steps_per_epoch, train.num_batch
    if done or not (before and now and parent.samples) or (before, parent.samples) == (now, train.num_total):
        return
    steps = min(now - 1, round(now * progress["position"] / parent.samples))
    progress["position"] = steps * train.batch_size
    progress["rebatched"].append((progress["step"], progress["epoch"] + steps / now, before))
