"""The generators that a set holds are found, and seeded for each sample."""

import pickle
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
from support.random_datasets import Calling, drawn
from support.split_reading import read
from torch.utils.data import Subset
from torchvision import transforms as T

import dtrain as dt
from dtrain.data.rng.generator_finder import GeneratorFinder
from dtrain.utils import nests


class Jitter:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x=0):
        if isinstance(self.generator, torch.Generator):
            return x + torch.randn((), generator=self.generator).item()
        return x + (self.generator.gauss() if isinstance(self.generator, random.Random) else self.generator.normal())


OWN = [
    random.Random,
    np.random.default_rng,
    np.random.RandomState,
    torch.Generator,
    lambda: np.random.Generator(np.random.Philox()),
    lambda: np.random.RandomState(np.random.PCG64()),
]


@pytest.mark.parametrize("make", OWN)
def test_the_generators_that_a_set_and_its_transform_hold_are_seeded_for_each_sample(make):
    def data():
        return dt.data.Data(Subset(Calling(Jitter(make())), range(30)), transform=T.Compose([Jitter(make())]))

    numbers = drawn(data())
    assert len(torch.cat([numbers, drawn(data(), epoch=1)]).unique()) == 60
    assert torch.equal(drawn(data(), ranks=2, accumulate=2, position=10), numbers[10:][[*IN_TURN, *(10 + IN_TURN)]])
    assert torch.equal(drawn(data(), workers=2), numbers)


IN_TURN = np.array([0, 1, 5, 6, 2, 3, 4, 7, 8, 9])  # a step's samples by rank, of two that make two passes each


class Lazy(Calling):
    def __getitem__(self, row):
        self.draw = self.draw or Jitter(np.random.default_rng())
        return self.draw()


class ByEpoch(Calling):
    def set_epoch(self, epoch):
        self.draw = Jitter(np.random.default_rng(epoch))


@pytest.mark.parametrize("kind", [Lazy, ByEpoch])
def test_so_is_a_generator_that_is_made_later(kind):
    assert torch.equal(numbers := drawn(dt.data.Data(kind(None))), drawn(dt.data.Data(kind(None)), ranks=2))
    assert len(numbers.unique()) == 30


def test_a_set_that_has_drawn_here_can_go_to_spawned_workers():
    data = dt.data.Data(Calling(Jitter(np.random.default_rng())), transform=Jitter(torch.Generator()))
    expected = next(iter(data.train))
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(data.train)))), expected)


RNG = np.random.default_rng(0)


def from_a_global():
    return sum(RNG.random() for _ in range(2))


def from_a_closure():
    rng = random.Random(0)
    return lambda: rng.random()


def by_global_name(name="rng"):
    return globals()[name.upper()].random()


def by_function_name(kind="global"):
    return globals()[f"from_a_{kind}"]()


def by_module_name(name="rng"):
    return getattr(sys.modules[__name__], name.upper()).random()


class InModule(Calling):
    def __getitem__(self, row):
        return getattr(self.draw, "rng".upper()).random()


class Helped(Calling):
    shared = np.random.RandomState(0)

    def __getitem__(self, row):
        return self.helper()

    def helper(self):
        return self.shared.rand() + from_a_global()


class Spawning(Calling):
    def __getitem__(self, row):
        return np.random.default_rng(self.draw.spawn(1)[0]).random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: dt.data.Data(Calling(from_a_global)),
        lambda: dt.data.Data(Calling(from_a_closure())),
        lambda: dt.data.Data(Calling(RNG.random)),
        lambda: dt.data.Data(Calling(partial(lambda rng: rng.random(), RNG))),
        lambda: dt.data.Data(Helped(None)),
        lambda: dt.data.Data(Calling(lambda: (0.0, 0)), transform=lambda x: x + from_a_global()),
        lambda: dt.data.Data(Spawning(np.random.default_rng(0))),
        lambda: dt.data.Data(Spawning(np.random.SeedSequence(0))),
        lambda: dt.data.Data(Calling(by_global_name)),
        lambda: dt.data.Data(Calling(by_function_name)),
        lambda: dt.data.Data(InModule(sys.modules[__name__])),
    ],
    ids=[
        "global",
        "closure",
        "method",
        "partial",
        "class",
        "transform",
        "spawn",
        "sequence",
        "name",
        "callee",
        "module",
    ],
)
def test_generators_that_code_names_or_spawns_do_not_depend_on_workers_or_on_what_was_read_before(make):
    def numbers(epoch, **options):
        return torch.cat([nests.tensors(step.passes[0][0])[0] for step in read(data, epoch=epoch, **options)])

    data, before = make(), RNG.bit_generator.state
    first, second = numbers(0), numbers(1)
    assert len(torch.cat([first, second]).unique()) == 60
    assert numbers(0).equal(first) and RNG.bit_generator.state == before
    data = make()
    assert numbers(1, workers=2).equal(second)


def test_a_generator_is_found_in_a_module_that_is_itself_looked_up():
    finder = GeneratorFinder({"set": Calling(by_module_name)})
    assert finder.search() and RNG in finder.found.values()


def test_a_generator_that_only_made_the_data_is_not_the_sets_own():
    class Made(Calling):
        def __init__(self):
            self.numbers = RNG.random(30)

        def __getitem__(self, row):
            return self.numbers[row]

    assert not GeneratorFinder({"set": Made()}).search() and GeneratorFinder({"set": Helped(None)}).search()


def test_generators_are_found_at_any_depth_and_in_containers_of_any_size():
    held = {"deep": [np.random.default_rng() for _ in range(300)]}
    for _ in range(20):
        held = {"deep": held}

    def draw():
        inner = held
        while isinstance(inner, dict):
            inner = inner["deep"]
        return inner[-1].random()

    data = dt.data.Data(Calling(draw))
    assert drawn(data, ranks=2).equal(numbers := drawn(data)) and len(numbers.unique()) == 30


def test_a_generator_that_is_put_in_between_epochs_is_seeded_and_the_rows_are_gone_through_once():
    class Rows(Calling):
        def __init__(self):
            super().__init__(lambda: 0.0)
            self.rows = [Watched() for _ in range(300)]

    class Watched(int):
        def __reduce_ex__(self, protocol):
            looks.append(self)
            return int, (0,)

    looks, data = [], dt.data.Data(dataset := Rows())
    list(data.train.read(0))
    dataset.draw = np.random.default_rng().random
    first, second = (torch.cat([step.passes[0][0] for step in data.train.read(1)]) for _ in range(2))
    assert first.equal(second) and len(first.unique()) == 30
    assert len(looks) == 300
