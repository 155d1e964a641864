"""The walker finds whatever can be reached, and names what it cannot enter."""

import argparse
import dataclasses
import functools
import random
import threading
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import attrs
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from dtrain.state.walker import ObjectGraph, WalkRules

pytestmark = pytest.mark.quick

SHARED = np.random.default_rng(0)


def find_instances(roots, kinds, rules=None):
    graph = ObjectGraph(roots, rules)
    return {graph.name(value): value for value in graph.instances(kinds)}


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    held: object


@attrs.define
class Attrs:
    held: object


class Proxy:
    def __init__(self, held):
        self.held = held

    def __getattr__(self, name):
        raise AssertionError(name)

    def method(self):
        pass


def nested(value, depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), value)


HOLDERS = {
    "pairs": lambda x: [("name", x)],
    "a dict with other values": lambda x: {"a": 1, "b": [2], "c": x},
    "a key": lambda x: {x: 1},
    "a set": lambda x: {x},
    "containers": lambda x: OrderedDict(a=deque([defaultdict(list, b=[x])])),
    "a named tuple": lambda x: namedtuple("Pair", "a b")(1, x),
    "slots": Slotted,
    "attrs": Attrs,
    "namespaces": lambda x: argparse.Namespace(a=SimpleNamespace(b=x)),
    "a proxy": Proxy,
    "a bound method": lambda x: Proxy(x).method,
    "a partial": lambda x: functools.partial(print, end=x),
    "a closure": lambda x: lambda: x,
    "an iterator": lambda x: iter([x]),
    "an array of objects": lambda x: np.array([None, x], object),
    "a Series": lambda x: pd.Series([None, x]),
    "the end of a long list": lambda x: [{"row": n} for n in range(10_000)] + [{"row": x}],
    "deeper than Python recurses": lambda x: nested(x, 3000),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_module_is_found_and_its_path_leads_to_it(kind):
    module = nn.Identity()
    graph = ObjectGraph({"self": HOLDERS[kind](module)})
    assert list(graph.instances(nn.Module)) == [module]
    assert graph.follow(graph.path(module)) is module
    assert not graph.opaque


def test_names_read_as_the_user_would_write_them():
    model = nn.Sequential(nn.Identity())
    model[0].noise = {"train": [None, random.Random()]}
    assert list(find_instances({"self.model": model}, random.Random)) == ["self.model.0.noise['train'][1]"]


def test_cycles_and_shared_parts_are_walked_once():
    shared = [random.Random()]
    holder = Proxy([shared, shared])
    holder.held.append(holder)
    assert list(find_instances({"it": holder}, random.Random)) == ["it.held[0][0]"]


def test_what_cannot_be_entered_is_reported_but_a_resource_is_not():
    loader = torch.utils.data.DataLoader(range(4))
    with open(__file__) as file:  # noqa: PTH123
        held = {"numbers": (n for n in range(3)), "batches": iter(loader), "lock": threading.Lock(), "file": file}
        graph = ObjectGraph({"self": held})
    assert {graph.name(value): what for value, what in graph.opaque} == {
        "self['numbers']": "an iterator",
        "self['batches']": "an iterator",
    }


def test_code_leads_to_globals_and_class_attributes_only_when_asked():
    class Jitter:
        own = random.Random()

        def __call__(self, rows):
            return [SHARED.normal() for _ in rows]

    kinds = random.Random, np.random.Generator
    assert not find_instances({"it": Jitter()}, kinds)
    assert {*find_instances({"it": Jitter()}, kinds, WalkRules(code=True)).values()} == {Jitter.own, SHARED}


def test_rules_stop_at_classes_and_skip_attributes():
    outer = Proxy(Slotted(nn.Identity()))
    assert not find_instances({"it": outer}, nn.Module, WalkRules(stop=lambda cls: cls is Slotted))
    assert not find_instances({"it": outer}, nn.Module, WalkRules(skipped={id(outer): ["held"]}))
