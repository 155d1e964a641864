"""Objects of every kind that a user's state may hold, and a way to compare them."""

import argparse
import copy
import dataclasses
import datetime
import enum
import functools
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import attrs
import gymnasium
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from dtrain.state import digest

Pair = namedtuple("Transition", "a b")


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object = None
    b: object = None


@attrs.define
class Attrs:
    a: object = None


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        return self


class Declaring:
    def __init__(self):
        self.history, self.cache = [], iter(n for n in range(3))

    def state_dict(self):
        return {"history": list(self.history)}

    def load_state_dict(self, state):
        self.history = state["history"]


def environment():
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=0)
    return env


def put(key, value):
    return lambda it: it.__setitem__(key, value)


def layer():
    torch.manual_seed(0)
    return nn.Sequential(nn.LSTM(2, 2), nn.BatchNorm1d(2), nn.TransformerEncoderLayer(2, 1, 2))


# How to make each, how to change it, and what shows its state if a digest cannot.
THINGS = {
    "list": (lambda: [1, 2], lambda it: it.append(0.5)),
    "shorter list": (lambda: [[1], [2], [3]], lambda it: it.pop(0)),
    "long list": (lambda: [{"n": n} for n in range(9000)], lambda it: it[8500].update(n=-0.0)),
    "dict": (lambda: {"a": 1, (1, 2): 2}, put((1, 2), Phase.MAIN)),
    "order": (lambda: OrderedDict(a=1, b=2), lambda it: it.move_to_end("a")),
    "set": (lambda: {1, "a"}, lambda it: it.add((2, frozenset({3})))),
    "deque": (lambda: deque([Pair(1, 2)] * 3, 3), lambda it: it.append(Pair(np.float32(1), Path("a")))),
    "defaultdict": (lambda: defaultdict(list), lambda it: it[datetime.date(2020, 1, 1)].append(1j)),
    "Counter": (Counter, lambda it: it.update("abca")),
    "slots": (Slotted, lambda it: setattr(it, "a", torch.ones(2, 3).T)),
    "deleted slot": (Slotted, lambda it: delattr(it, "b")),
    "attrs": (Attrs, lambda it: setattr(it, "a", Attrs(SimpleNamespace(b=Box().method)))),
    "Namespace": (lambda: argparse.Namespace(heat=1.0), lambda it: setattr(it, "heat", torch.Size([2]))),
    "array": (lambda: np.zeros((3, 4)).T[::-1], put((1, 1), 1)),
    "large array": (lambda: np.zeros((900, 900)).T, put((700, 3), 1)),
    "array with gaps": (lambda: np.zeros((900, 900), np.float32)[::2], put((3, 3), 1)),
    "texts": (lambda: np.array(["a", "bc"]), put(0, "x")),
    "objects": (lambda: np.array([None, [1]], object), put(0, {"a": 1})),
    "masked": (lambda: np.ma.masked_array([1.0, 2.0], [0, 0]), put(0, np.ma.masked)),
    "many arrays": (lambda: [np.zeros(n % 3) for n in range(5000)], lambda it: it[4001].fill(1)),
    "tensor": (lambda: torch.zeros((), dtype=torch.bfloat16), lambda it: it.add_(1)),
    "through data": (lambda: torch.zeros(1100, 1000), lambda it: it.data.__setitem__([1099], 1)),
    "through numpy": (lambda: torch.zeros(5), lambda it: it.numpy().fill(2)),
    "resized": (lambda: torch.zeros(0), lambda it: it.resize_(3).fill_(1)),
    "expanded": (lambda: torch.zeros(3).expand(2, 3), lambda it: it[0].add_(1)),
    "gradient": (lambda: torch.ones(2, requires_grad=True), lambda it: it.square().sum().backward()),
    "sparse": (lambda: torch.eye(3).to_sparse(), lambda it: it.mul_(2)),
    "Random": (lambda: random.Random(1), lambda it: it.gauss(0, 1)),
    "Generator": (lambda: np.random.default_rng(1), lambda it: (it.random(), it.spawn(1))),
    "RandomState": (lambda: np.random.RandomState(1), lambda it: it.randn()),
    "torch's Generator": (lambda: torch.Generator().manual_seed(1), lambda it: torch.rand(1, generator=it)),
    "iterator": (lambda: iter([1, 2, 3]), next),
    "spent iterator": (lambda: iter([1]), list),
    "bytearray": (lambda: bytearray(3), put(1, 7)),
    "partial": (lambda: functools.partial(torch.tanh, out=None), lambda it: it.keywords.update(out=1)),
    "Series": (lambda: pd.Series([1.0, 2.0], ["a", "b"]), put("a", 5.0)),
    "longer Series": (lambda: pd.Series([1.0], ["a"]), put("z", 5.0)),
    "DataFrame": (lambda: pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), put("c", [0.5, 1.5])),
    "dates": (lambda: pd.DataFrame({"a": [1], "t": pd.to_datetime(["2020-01-01"], utc=True)}), put("a", [2])),
    "image": (lambda: Image.new("L", (2, 2)), lambda it: it.putpixel((0, 0), 9)),
    "environment": (environment, lambda it: it.step(1)),
    "modules": (layer, lambda it: it.append(copy.deepcopy(it)) and it[1](torch.eye(2))),
}


def content(value):
    """By another way than the code under test takes."""
    if callable(value) and hasattr(value, "__closure__"):
        return value.__closure__[0].cell_contents
    if isinstance(value, Iterator):
        return list(copy.copy(value))
    if isinstance(value, Declaring):
        return list(value.history)
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.to_json(date_format="iso")
    if isinstance(value, gymnasium.Env):
        return value.unwrapped.state.tobytes(), value._elapsed_steps, value.np_random.bit_generator.state
    if isinstance(value, nn.Module):
        return repr(value), {key: tensor.tolist() for key, tensor in value.state_dict().items()}
    if isinstance(value, torch.Tensor):
        return value.dtype, value.to_dense().tolist(), value.grad is not None and value.grad.tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random | Image.Image):
        return pickle.dumps(copy.deepcopy(value))
    return digest.of_object(value)
