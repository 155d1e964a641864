"""A trial pass, which shows what the estimator can take and what it does, and leaves no trace."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dtrain import seeding
from dtrain.data.split import Split
from dtrain.estimator import Estimator

Autocast = Callable[[], AbstractContextManager[Any]]


def first_pass(split: Split | None, channels_last: bool) -> Any:
    """None if this rank has no samples."""
    if not split:
        return None
    with seeding.undisturbed(split.feed.device):
        return replace(split.feed, channels_last=channels_last).lay_out(split.peek())


def run(estimator: Estimator, autocast: Autocast, batch: Any, valid_batch: Any) -> None:
    """Have a copy of the estimator take the gradient of one batch, and score another."""
    shared = [estimator.data, *(v for v in vars(estimator).values() if isinstance(v, torch.utils.data.Dataset))]
    with seeding.undisturbed(estimator.device):
        copy = deepcopy(estimator, {id(value): value for value in shared})
        for name in [(name,) for name in copy.optimizer] if isinstance(copy.optimizer, Mapping) else [()]:
            with autocast():
                result = copy.step(batch, *name)
            if result is not None:
                (result if isinstance(result, Tensor) else result.loss).backward()
        if valid_batch is not None:
            for module in copy.modules().values():
                module.eval()
            with torch.no_grad(), autocast():
                copy.valid_step(valid_batch)
