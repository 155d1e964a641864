"""Reading a Dataset: the draws of each sample, and the quick ways to the same batches."""

import pickle
import random
from collections import Counter
from functools import partial

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reading import read
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate, random_split
from torchvision import transforms as T
from torchvision.datasets import CIFAR10, MNIST, SVHN
from torchvision.transforms import v2

import dtrain as dt
from dtrain.data.rng.own_generators import OwnGenerators
from dtrain.data.rng.seeds import Seeds
from dtrain.utils import nests, seeding


def in_secret():
    with torch.random.fork_rng([]):
        return torch.rand(()).item()


def much_in_secret():
    state, number = random.getstate(), sum(random.random() for _ in range(20))
    random.setstate(state)
    return number


DRAWS = {
    "python": random.random,
    "python's normal": random.gauss,
    "much of python's": lambda: sum(random.random() for _ in range(20)),
    "numpy": np.random.rand,
    "numpy's normal": np.random.randn,
    "much of numpy's": lambda: np.random.rand(20).sum(),
    "torch": lambda: torch.rand(()).item(),
}
SECRET = {"secret": in_secret, "much in secret": much_in_secret}


class Drawing(Dataset):
    """Each kind of draw begins at a row of its own."""

    def __init__(self, starts):
        self.starts = starts

    def __len__(self):
        return 30

    def __getitem__(self, row):
        return row + sum(((DRAWS | SECRET)[name]() for name, start in self.starts.items() if row >= start), 0.0)


class DrawingAtOnce(Drawing):
    __getitem__ = Drawing.__getitem__

    def __getitems__(self, rows):
        return [self[row] for row in rows]


@given(
    st.sampled_from([Drawing, DrawingAtOnce]),
    st.dictionaries(st.sampled_from(list(DRAWS)), st.integers(0, 29), max_size=3)
    | st.sampled_from([{"secret": 0}, {"python": 0, "much in secret": 0}]),
    st.integers(1, 12),
    st.booleans(),
)
def test_each_sample_draws_as_if_all_generators_were_seeded_for_it_and_training_is_not_disturbed(
    kind, starts, batch, spare_normal
):
    dataset, seeds, expected = kind(starts), Seeds(seeding.derive(3, "evaluation", 0), 0, 30), []
    for row in range(30):
        random.seed(seeds.each("python")[row])
        np.random.seed(seeds.each("numpy")[row] % 2**32)
        torch.default_generator.manual_seed(seeds.each("torch")[row])
        expected.append(dataset[row])

    def next_draws(between):
        seeding.seed(0)
        np.random.randn(1 + spare_normal)
        return between(), [draw() for draw in DRAWS.values()]

    steps, after = next_draws(lambda: read(dt.data.Data(valid=dataset), batch=batch, split="valid"))
    assert torch.cat([step.passes[0][0] for step in steps]).tolist() == expected
    assert after == next_draws(list)[1]


class Calling(Dataset):
    def __init__(self, draw, count=30):
        self.draw, self.count = draw, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.draw()


def drawn(data, ranks=1, **options):
    steps = zip(*(read(data, rank, ranks, **options) for rank in range(ranks)), strict=True)
    return torch.cat([inputs for shares in steps for share in shares for inputs, _ in share.passes])


@pytest.mark.parametrize("count", [15, 400])  # a few, and beyond a twister's whole state
def test_the_draws_of_all_samples_and_generators_are_uniform_and_unrelated(count):
    def draw():
        python = [random.random() for _ in range(count)]
        return np.concatenate([python, np.random.rand(count), torch.rand(count, dtype=torch.float64).numpy()])

    numbers = drawn(dt.data.Data(Calling(draw, 2100)), batch=300).numpy()
    assert len(np.unique(numbers)) == numbers.size
    assert abs(numbers.mean(0) - 0.5).max() < 5 * (12 * 2100) ** -0.5
    with_the_next_samples = np.corrcoef(np.hstack([numbers[1:, ::3], numbers[:-1, ::3]]).T)
    assert abs(np.triu(with_the_next_samples, 1)).max() < 6 * 2100**-0.5


def test_a_sample_that_a_sampler_repeats_has_other_draws_each_time():
    assert len(drawn(dt.data.Data(DataLoader(Calling(random.random), 10, sampler=[7] * 20))).unique()) == 20


def test_numpy_may_have_another_bit_generator():
    data, twister = dt.data.Data(Calling(np.random.randn)), np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        assert torch.equal(numbers := drawn(data), drawn(data, ranks=3))
        assert len(numbers.unique()) == 30
    finally:
        np.random.set_bit_generator(twister)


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


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [8, 10])
def test_a_loader_over_a_stream_gives_its_own_batches(count, drop_last):
    class Counting(IterableDataset):
        def __iter__(self):
            return ((row, row / 2) for row in range(count))

    loader = DataLoader(Counting(), 4, drop_last=drop_last)
    torch.testing.assert_close(list(iter(dt.data.Data(loader).train)), list(iter(loader)))


def test_a_set_is_asked_for_whole_batches_unless_a_subclass_has_its_own_samples():
    asked = []

    class AtOnce(Drawing):
        def __getitems__(self, rows):
            asked.append(len(rows))
            return [float(row) for row in rows]

    class Doubled(AtOnce):
        def __getitem__(self, row):
            return 2.0 * row

    assert torch.cat(list(dt.data.Data(valid=AtOnce({}), valid_size=20).valid)).tolist() == list(range(30))
    assert next(iter(dt.data.Data(valid=Subset(Doubled({}), [4, 5])).valid)).tolist() == [8, 10]
    assert [count for count in asked if count > 1] == [20, 10]


def pictures(kind, transform, count=50):
    """torchvision's class, on made-up images."""
    dataset, generator = kind.__new__(kind), np.random.default_rng(0)
    shape = {MNIST: (12, 12), CIFAR10: (12, 12, 3), SVHN: (3, 12, 12)}[kind]
    data, labels = generator.integers(256, size=(count, *shape), dtype=np.uint8), generator.integers(10, size=count)
    dataset.data = torch.from_numpy(data) if kind is MNIST else data
    dataset.targets = dataset.labels = torch.from_numpy(labels) if kind is MNIST else labels.tolist()
    dataset.transform, dataset.target_transform = transform, None
    return dataset


def assert_as_the_loader_gives(dataset, whole, **options):
    data = dt.data.Data(valid=dataset, valid_size=16, **options)
    for ours, theirs in zip(data.valid, DataLoader(dataset, 16, collate_fn=options.get("collate")), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert type(ours) is type(theirs)
    assert (dt.data.Data(dataset, **options).speed_choices() == []) == whole


FIXED = {
    "normalised": T.Compose([T.ToTensor(), T.Normalize([0.13], [0.31])]),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.13], [0.31])]),
    "resized": T.Compose([T.Resize(16), T.Grayscale(3), T.PILToTensor()]),
}


@pytest.mark.parametrize("transform", FIXED)
@pytest.mark.parametrize("kind", [MNIST, CIFAR10, SVHN])
def test_torchvisions_sets_are_batched_whole_with_their_own_values(kind, transform):
    dataset = pictures(kind, FIXED[transform])
    assert_as_the_loader_gives(dataset, whole=True)
    assert_as_the_loader_gives(Subset(random_split(dataset, [40, 10])[0], range(5, 38)), whole=True)


def test_a_torchvision_set_stays_random_and_follows_changes():
    data = dt.data.Data(dataset := pictures(MNIST, T.ToTensor()))
    read(data)
    dataset.targets[:] = 7
    assert read(data)[0].passes[0][0][1].unique().tolist() == [7]
    dataset.transform = T.Compose([T.ToTensor(), T.Lambda(lambda x: x * 0 + random.random())])
    assert len(read(data)[0].passes[0][0][0].unique()) == 10
    dataset.transform, dataset.target_transform = T.ToTensor(), float
    assert_as_the_loader_gives(dataset, whole=False)


def rarely(generator):
    return T.Lambda(lambda x: x + (generator.random() < 0.03))


class Inverting(T.Normalize):
    def forward(self, image):
        return image.max() - image


def hooked_step():
    (step := T.Normalize([0], [1])).register_forward_hook(lambda _, __, image: image / image.sum())
    return step


@pytest.mark.parametrize("step", [T.Lambda(lambda x: x.view(-1)), Inverting([0], [1]), hooked_step()], ids=repr)
def test_a_step_that_is_not_known_exactly_is_called_on_each_sample(step):
    assert_as_the_loader_gives(pictures(MNIST, T.Compose([T.ToTensor(), T.Normalize([0.1], [2]), step])), whole=False)


def test_a_step_that_draws_rarely_has_the_draws_that_it_has_on_any_set():
    class Plain(MNIST):
        def __getitem__(self, row):
            return super().__getitem__(row)

    def images(kind, epoch):
        dataset = pictures(MNIST, T.Compose([T.ToTensor(), rarely(np.random.default_rng())]), 200)
        dataset.__class__ = kind
        return torch.cat([step.passes[0][0][0] for step in read(dt.data.Data(dataset), epoch=epoch)])

    for epoch in range(3):
        assert images(MNIST, epoch).equal(expected := images(Plain, epoch))
        assert expected.max() > 1


def test_a_subclass_is_read_by_its_own_methods():
    class Digits(MNIST):
        def __getitems__(self, rows):
            return [(self[row][0], -1) for row in rows]

    class Table(datasets.Dataset):
        def __getitems__(self, rows):
            return [{"y": -sample["y"]} for sample in super().__getitems__(rows)]

    digits, table = pictures(MNIST, T.ToTensor()), datasets.Dataset.from_dict({"y": range(50)}).with_format("torch")
    digits.__class__, table.__class__ = Digits, Table
    assert_as_the_loader_gives(digits, whole=False)
    assert_as_the_loader_gives(Subset(table, range(40)), whole=False)


def test_getitems_that_draws_is_still_what_gives_the_samples(caplog):
    class Negative(Calling):
        def __getitems__(self, rows):
            return [-random.random() for _ in rows]

    class Ready(Calling):
        def __getitems__(self, rows):
            return -torch.rand(len(rows))

    data = dt.data.Data(Negative(lambda: 1.0))
    assert drawn(data).equal(numbers := drawn(data, ranks=2)) and numbers.max() < 0
    assert not caplog.text
    data = dt.data.Data(Ready(lambda: 1.0), collate=lambda batch: batch)
    assert drawn(data).equal(numbers := drawn(data)) and numbers.max() < 0 and len(numbers.unique()) == 30
    assert "draws random numbers for a whole batch" in caplog.text


def test_few_samples_are_read_again():
    class Counted(Calling):
        def __getitem__(self, row):
            reads[row] += 1
            return self.draw()

    reads = Counter()
    split = dt.data.Data(Counted(lambda: sum(draw() for draw in DRAWS.values()), 128)).train
    split.fingerprint()
    assert reads.total() == 8
    list(iter(split))
    assert reads.total() == 8 + 12 + 128
    list(split.read(1))
    assert reads.total() == 8 + 12 + 2 * 128


def test_a_hugging_face_set_of_numbers_is_batched_whole_with_its_own_values():
    rows = {"x": np.random.default_rng(0).random((50, 2, 3)), "y": range(50), "ragged": [[1] * n for n in range(50)]}
    table = datasets.Dataset.from_dict(rows).shuffle(0)
    numbers = table.with_format("torch", ["x", "y"])
    assert_as_the_loader_gives(numbers, whole=True)
    assert_as_the_loader_gives(Subset(numbers, range(40, 3, -1)), whole=True)
    assert_as_the_loader_gives(numbers, whole=False, collate=lambda rows: list(default_collate(rows).values()))
    assert_as_the_loader_gives(table.select_columns(["x", "y"]), whole=False)
    assert_as_the_loader_gives(
        table.with_format("torch"), whole=False, collate=lambda rows: torch.cat([row["ragged"] for row in rows])
    )


RNG = np.random.default_rng(0)


def from_a_global():
    return sum(RNG.random() for _ in range(2))


def from_a_closure():
    rng = random.Random(0)
    return lambda: rng.random()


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
    ],
    ids=["global", "closure", "method", "partial", "class", "transform", "spawn", "sequence"],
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


def test_a_generator_that_only_made_the_data_is_not_the_sets_own():
    class Made(Calling):
        def __init__(self):
            self.numbers = RNG.random(30)

        def __getitem__(self, row):
            return self.numbers[row]

    assert not OwnGenerators({"set": Made()}).search() and OwnGenerators({"set": Helped(None)}).search()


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
