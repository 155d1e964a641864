"""Refusing a trace that uses an object whose changes would be lost."""

import random
from collections import deque
from collections.abc import Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

from torch.optim import Optimizer

from dtrain.utils import private


def refuse_blind_spots(guards: Sequence[Any]) -> list[bool]:
    """Dynamo's `guard_filter_fn`, which is shown all that a trace has read. It keeps every guard, or refuses the trace."""
    for guard in guards:
        if guard.has_value and (reason := _why_untraceable(guard.value)):
            raise private.trace_refusal(reason)
    return [True] * len(guards)


def _why_untraceable(value: object) -> str:
    if _is_python_rng(value):  # Dynamo repeats some draws at every step, and makes others before the graph can fail
        return "it draws from Python's random"
    if isinstance(value, deque) and value.maxlen is not None:  # Dynamo lets it grow past that
        return "it uses a deque with a maxlen"
    if isinstance(value, Optimizer) or _is_param_group(value):  # the update's options are read before the step
        return "it uses the optimizer"
    return ""


def _is_python_rng(value: object) -> bool:
    """Whether it is a generator, or a method of one, as the functions of the module `random` are."""
    owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
    return isinstance(owner, random.Random)


def _is_param_group(value: object) -> bool:
    return isinstance(value, dict) and "params" in value and "lr" in value
