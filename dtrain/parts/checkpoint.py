"""Capturing and restoring all that the next step depends on. Every rank calls these."""

import math
from dataclasses import fields
from typing import Any

import torch

from dtrain import optim, seeding
from dtrain.errors import ConfigError, Diverged, Error
from dtrain.parts.parts import Parts
from dtrain.progress import Progress
from dtrain.run import states
from dtrain.run.saver import Checkpoint

_MEANING = ("classes", "inputs", "target", "mean", "std")  # the keys of `data.about` that weights mean nothing without


def non_finite(parts: Parts) -> str:
    """The names of the parameters that are not finite, and of the buffers that are NaN; a mask may be infinite."""
    params = parts.estimator.named_parameters()
    with torch.no_grad():  # a sum is the quickest look at every number
        sums = [p.sum(dtype=torch.promote_types(p.dtype, torch.float32)).isfinite() for p in params.values()]
    names = [name for name, fine in zip(params, torch.stack(sums).tolist(), strict=True) if not fine]
    for module in parts.modules.values():
        names += [
            name for name, buffer in module.named_buffers() if buffer.is_floating_point() and buffer.isnan().any()
        ]
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def check_replicas(parts: Parts) -> None:
    """Raise unless the ranks' parameters agree, allowing for the last bits of different processors."""
    if parts.cluster.size == 1:
        return
    params = parts.estimator.named_parameters()
    with torch.no_grad():
        wide = (p.to(torch.promote_types(p.dtype, torch.float32)) for p in params.values())
        own = torch.stack([torch.stack([p.norm(), p.sum().abs()]).double() for p in wide]).cpu()
    chiefs, *others = parts.cluster.exchange(own)
    for rank, theirs in enumerate(others, 1):
        apart = ((theirs - chiefs).abs() > 1e-4 * chiefs.sum(1, keepdim=True)).any(1).tolist()
        if any(apart):
            raise Error(
                f"Ranks 0 and {rank} hold different values of {list(params)[apart.index(True)]} at step"
                f" {parts.progress.step}. Look for code that changes weights or commands on some ranks only."
            )


def capture(parts: Parts, changes: list[Any], model_params: dict[str, Any]) -> Checkpoint | None:
    """A snapshot, on the chief. Raises Diverged rather than capture weights that are not finite."""
    cluster, progress = parts.cluster, parts.progress
    # Each rank has its own random streams, and may have its own buffers. A state dict also lacks some.
    chiefs = [buffer.clone() for buffer in parts.buffers()] if cluster.size > 1 else parts.buffers()
    cluster.copy_from_chief(chiefs)
    pairs = enumerate(zip(parts.buffers(), chiefs, strict=True))
    stored = {id(value) for module in parts.modules.values() for value in module.state_dict(keep_vars=True).values()}
    buffers = {i: own for i, (own, chief) in pairs if id(own) not in stored or not (own is chief or own.equal(chief))}
    own = states.snapshot({"random": seeding.get_state(parts.device), "buffers": buffers})
    ranks, faults = zip(*cluster.exchange((own, non_finite(parts))), strict=True)
    if fault := next(filter(None, faults), None):
        raise Diverged(f"The weights are not finite at step {progress.step}: {fault}.", progress.step)
    check_replicas(parts)
    if not cluster.is_chief:
        return None
    with parts.averaged():
        model = states.snapshot({"model_state_dict": states.plain_state(parts.model), "model_params": model_params})
    optimizers = {name: optimizer.state_dict() for name, optimizer in parts.optimizers.items()}
    about = {name: {"class": type(o).__name__, **o.defaults} for name, o in parts.optimizers.items()}
    state = {
        "progress": {field.name: getattr(progress, field.name) for field in fields(progress)},
        "changes": changes,
        "modules": {name: states.plain_state(module) for name, module in parts.modules.items() if name != "model"},
        "training": [layer.training for layer in parts.layers()],
        "requires_grad": [param.requires_grad for param in parts.estimator.named_parameters().values()],
        "scalers": {name: scaler.state_dict() for name, scaler in parts.scalers.items()},
        "average": parts.average and parts.average.state_dict(),
    }
    optimizer = {"optimizer_state_dict": optimizers.get("", optimizers), "optimizer_params": about.get("", about)}
    return {
        "model": model,
        "optimizer": states.snapshot(optimizer, "the optimizer's state"),
        "state": states.snapshot(state) | {"hooks": hook_states(parts), "ranks": list(ranks)},
    }


def hook_states(parts: Parts) -> list[tuple[str, Any]]:
    return [(name := type(h).__name__, states.snapshot(h.state_dict(), f"{name}.state_dict()")) for h in parts.hooks]


def load_hook_states(parts: Parts, saved: list[tuple[str, Any]]) -> None:
    """Matched by class name and order, so that hooks can be added or removed between starts."""
    left = list(saved)
    for hook in parts.hooks:
        index = next((i for i, (name, _) in enumerate(left) if name == type(hook).__name__), None)
        if index is not None and (state := left.pop(index)[1]):
            hook.load_state_dict(states.revive(state))


def load_weights(parts: Parts, checkpoint: Checkpoint) -> None:
    """The model as it is validated, the other modules, and how far the run had come."""
    then, now = checkpoint["model"]["model_params"]["data"], states.snapshot(parts.data.about)
    for key in _MEANING:
        if not _alike(then.get(key), now.get(key)):
            raise ConfigError(
                f"The data has other {key} than the run was trained with: {now.get(key)!r:.100}, not"
                f" {then.get(key)!r:.100}. Restore the data, or start a new run."
            )
    saved = checkpoint["state"]["modules"] | {"model": checkpoint["model"]["model_state_dict"]}
    try:
        for name, module in parts.modules.items():
            states.load_plain_state(module, saved.get(name, {}))
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[1].split())[:300]
        raise ConfigError(
            f"The model does not fit the run's checkpoint: {cause} Undo the change, or start a new run."
        ) from None
    parts.estimator.progress = Progress(**states.revive(checkpoint["state"]["progress"]))
    parts.products.follow(parts.progress)


def _alike(a: Any, b: Any) -> bool:
    """Equal, but for the last digits of statistics, which another machine may round differently."""
    if isinstance(a, dict) and isinstance(b, dict):
        return _alike(sorted(a.items()), sorted(b.items()))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_alike, a, b))
    return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-7) if isinstance(a, float) and isinstance(b, float) else a == b


def restore(parts: Parts, checkpoint: Checkpoint) -> None:
    state, cluster = checkpoint["state"], parts.cluster
    load_weights(parts, checkpoint)
    saved = checkpoint["optimizer"]["optimizer_state_dict"]
    try:
        for name, optimizer in parts.optimizers.items():
            optim.load_state(optimizer, states.revive(saved[name] if name else saved))
    except (KeyError, ValueError):
        raise ConfigError(
            "The optimizers do not fit the run's checkpoint. Undo the change, or start a new run."
        ) from None
    for name in parts.scalers.keys() & state["scalers"].keys():
        parts.scalers[name].load_state_dict(state["scalers"][name])
    if parts.average is not None:
        parts.average.load_state_dict(state["average"])
    # Hooks may have frozen or thawed layers.
    if len(state["training"]) == len(layers := parts.layers()):
        for layer, training in zip(layers, state["training"], strict=True):
            layer.training = training
    for param, trained in zip(parts.estimator.named_parameters().values(), state["requires_grad"], strict=True):
        param.requires_grad = trained
    load_hook_states(parts, state["hooks"])
    if cluster.rank < len(state["ranks"]):
        own, buffers = states.revive(state["ranks"][cluster.rank]), parts.buffers()
        seeding.set_state(own["random"], parts.device)
        for index, value in own["buffers"].items():
            if index < len(buffers) and buffers[index].shape == value.shape:  # a cache may have grown
                buffers[index].copy_(value)
    else:
        seeding.seed(seeding.derive(parts.config.ctx.random_seed, cluster.rank, parts.progress.step), parts.device)
