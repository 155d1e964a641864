"""Keeps the randomness of private training secret. Its guarantee is void if the noise or the batches can be guessed."""

import secrets
from contextlib import ExitStack
from typing import Any

import torch

from dtrain import optim
from dtrain.cluster.local import Cluster
from dtrain.config.config import Config
from dtrain.config.sources import DEFAULT
from dtrain.config.spec import RunSpec
from dtrain.estimator import Estimator
from dtrain.utils import seeding
from dtrain.utils.libraries import is_opacus


def use_secret_seed(spec: RunSpec, estimator: Estimator, cluster: Cluster, undo: ExitStack) -> int | None:
    """Let Opacus's noise and the order of the samples follow a secret seed, and return that for the run to store.

    There is none without Opacus, or if the user has given `random_seed`.
    """
    optimizers: list[Any] = list(filter(is_opacus, optim.flatten(estimator.optimizer).values()))
    seed = _choose_seed(spec, cluster) if optimizers else None
    if seed is None:
        return None
    estimator.data.set_seed(seed)
    for number, optimizer in enumerate(optimizers):
        if optimizer.generator is None:
            noise_seed = seeding.derive_seed(seed, "noise", number)
            optimizer.generator = torch.Generator(estimator.device).manual_seed(noise_seed)
            undo.callback(setattr, optimizer, "generator", None)
    return seed


def _choose_seed(spec: RunSpec, cluster: Cluster) -> int | None:
    inherited = spec.stored.secret_seed if spec.stored else None
    if spec.stored and not spec.forking:
        return inherited
    if inherited is not None and "random_seed" not in spec.changed():
        return inherited
    return None if _is_seed_given(spec.config) else cluster.broadcast(secrets.randbits(63))


def _is_seed_given(config: Config) -> bool:
    """Whether the user has chosen `random_seed`. A run's config.ini also lists one that was left at 0."""
    origin = config.origin("random_seed")
    return origin != DEFAULT and not ("config.ini:" in origin and config.ctx.random_seed == 0)
