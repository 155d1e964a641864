"""What Dynamo would miss: settings that make it look, and the refusal of a trace whose changes would be lost."""

import random
import re
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from dtrain.utils import private

# The end of a guard's name for one of the dicts that torch keeps in a module, some of which are OrderedDicts.
_MODULE_DICT = re.compile(r"(_hooks\w*|\b_modules|\b_parameters|\b_buffers)\W*$")


@contextmanager
def careful_tracing(**settings: Any) -> Iterator[None]:
    """Apply these settings of `torch.compiler.config`, and those that keep a trace true to eager mode."""
    settings["skip_tensor_guards_with_matching_dict_tags"] = False  # or a parameter that is frozen later would train on
    with torch.compiler.config.patch(settings), private.keeping_numpy_rng():  # type: ignore[attr-defined]
        yield


def refuse_blind_spots(guards: Sequence[Any]) -> list[bool]:
    """Keep every guard, or refuse the trace. As Dynamo's `guard_filter_fn`, this sees all that a trace has read."""
    read = {guard.name: guard.value for guard in guards if guard.has_value}
    for name, value in read.items():
        if reason := _why_untraceable(name, value, read):
            raise private.trace_refusal(reason)
    return [True] * len(guards)


def _why_untraceable(name: str, value: object, names: Iterable[str]) -> str:
    if _is_python_rng(value):  # Dynamo repeats some draws at every step, and makes others before the graph can fail
        return "it draws from Python's random"
    if isinstance(value, deque) and value.maxlen is not None:  # Dynamo lets it grow past that
        return "it uses a deque with a maxlen"
    if _is_kept_ordered_dict(name, value):  # Dynamo drops its `move_to_end`
        return "it keeps an OrderedDict, whose order could be lost. Use a dict"
    is_entered_optimizer = isinstance(value, Optimizer) and any(f"{name}." in other for other in names)
    if is_entered_optimizer or _is_param_group(value):  # the update's options and state are collected before the step
        return "it uses the optimizer"
    return ""


def _is_python_rng(value: object) -> bool:
    """Whether it is a generator, or a method of one, as the functions of the module `random` are."""
    owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
    return isinstance(owner, random.Random)


def _is_kept_ordered_dict(name: str, value: object) -> bool:
    """Whether it is an OrderedDict in a user's attribute or global. One that is an argument does not last."""
    is_attribute_or_global = "." in name or name.startswith("G[")
    return type(value) is OrderedDict and is_attribute_or_global and not _MODULE_DICT.search(name)


def _is_param_group(value: object) -> bool:
    return isinstance(value, dict) and "params" in value and "lr" in value
