import io
import random

import datasets
import numpy as np
import pytest
import torch
from reading import read, rows
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toys import Noisy, Plain, assert_same, hooked, points, stop_at

import dtrain as dt


class Shuffled(IterableDataset):
    def __init__(self, shuffle=random.shuffle):
        self.samples, self.shuffle = list(zip(*points(53), strict=True)), shuffle

    def __iter__(self):
        samples = list(self.samples)
        self.shuffle(samples)
        return ((x + 0.1 * torch.randn(6), y) for x, y in samples)


def streaming(make):
    class Streaming(Noisy):
        def build_data(self):
            return dt.data.Data(make(), Shuffled())

    return Streaming


SOURCES = {
    "iterable": Shuffled,
    "loader over an iterable": lambda: DataLoader(Shuffled(), 10, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("step", [3, 6, 8])
@pytest.mark.parametrize("source", SOURCES)
def test_a_stream_resumes_exactly(source, step, capsys):
    estimator = streaming(SOURCES[source])
    unbroken = dt.train(estimator)
    dt.train(hooked(estimator, stop_at(step)), model_dir="run")
    assert_same(dt.train(estimator, model_dir="run"), unbroken)
    assert unbroken.step == 18
    assert not capsys.readouterr().err


def test_start_up_says_when_a_stream_cannot_be_resumed_exactly(capsys):
    dt.train(streaming(lambda: Shuffled(random.Random(0).shuffle)), max_ep=1)
    assert "Resume is not exact: the training stream differs each time" in capsys.readouterr().err


def test_an_endless_stream_trains_by_steps_and_a_curve_in_epochs_is_refused():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.randn(6), 1

    result = dt.train(streaming(Endless), max_steps=20, validate_steps=8, lr_curve=[["cos", 0, "rest"]])
    assert [row["step"] for row in result.history] == [8, 16, 20]
    with pytest.raises(dt.ConfigError, match="no known length"):
        dt.train(streaming(Endless), max_steps=20, lr_curve=[["warmup", 1]])


def test_a_stream_gives_the_weights_of_the_same_samples_held_as_tensors():
    x, y = points(41, dtype=torch.float64)

    class InOrder(IterableDataset):
        def __iter__(self):
            return zip(x, y, strict=True)

    def run(source, **settings):
        return dt.train(type("Toy", (Plain,), {"build_data": lambda _: dt.data.Data(source)}), **settings)

    assert_same(run(InOrder(), accumulate=3), run(DataLoader(TensorDataset(x, y), 10)), 1e-12)


class Seeking(IterableDataset):
    """Keeps its place, and goes on to other numbers after each epoch."""

    def __init__(self, length=200):
        self.length, self.at, self.lap, self.given = length, 0, 0, 0

    def __iter__(self):
        while self.at < self.length:
            self.at, self.given = self.at + 1, self.given + 1
            yield 1000 * self.lap + self.at + random.random() + np.random.randn()
        self.at, self.lap = 0, self.lap + 1

    def state_dict(self):
        return {"at": self.at, "lap": self.lap}

    def load_state_dict(self, state):
        vars(self).update(state)


class ShuffledAtItsStart(Seeking):
    """A loaded state holds for all later readings."""

    start = 0

    def __iter__(self):
        for at, value in enumerate(torch.randperm(self.length).tolist()[self.start :], self.start + 1):
            self.at, self.given = at, self.given + 1
            yield value

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class OffByOne(Seeking):
    def __iter__(self):
        start, self.at = self.at, 0
        for at in range(start, self.length):
            self.at = at
            yield at
        self.at = 0


def examined(source):
    data = dt.data.Data(source, batch_size=10)
    assert data.train.examine() == []
    return data.train


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def two_epochs(split, epoch=0, position=0):
    for number in range(epoch, 2):
        for batch in split.read(number, position * (number == epoch)):
            yield rows(batch), stored(split.state_dict())


def hub(shuffled):
    stream = datasets.Dataset.from_dict({"x": range(200)}).to_iterable_dataset(4)
    return DataLoader(stream.shuffle(0, buffer_size=30) if shuffled else stream, 10, collate_fn=column)


def column(samples):
    return torch.tensor([sample["x"] for sample in samples])


STATEFUL = {
    "own place": Seeking,
    "in a loader": lambda: DataLoader(Seeking(), 10),
    "shuffled": ShuffledAtItsStart,
    "inexact state": OffByOne,
    "Hugging Face": lambda: hub(False),
    "Hugging Face, whose shuffle buffer is not saved": lambda: hub(True),
}


@pytest.mark.parametrize("source", STATEFUL)
def test_a_stream_goes_on_from_a_state_with_the_batches_that_followed_it(source):
    batches, states = zip(*two_epochs(used := examined(STATEFUL[source]())), strict=True)
    assert len(batches) == 40
    for done in (1, 17, 20, 33):
        for split in (examined(STATEFUL[source]()), used):
            split.load_state_dict(states[done - 1])
            assert [batch for batch, _ in two_epochs(split, done // 20, done % 20 * 10)] == list(batches[done:])


@pytest.mark.parametrize("kind", [Seeking, ShuffledAtItsStart])
def test_with_its_state_a_stream_seeks_and_with_another_it_reads_up_to_its_position(kind):
    batches, states = zip(*two_epochs(examined(kind())), strict=True)
    for state, given in ((states[16], 30), (states[3], 200), ({}, 200)):
        split = examined(source := kind())
        split.load_state_dict(state)
        source.given = 0
        assert list(map(rows, split.read(0, 170))) == list(batches[17:20])
        assert source.given == given


def test_a_resumed_run_seeks_its_stream():
    class Kept(Seeking):
        def __iter__(self):
            return ((torch.full((6,), value % 7), int(value) % 3) for value in super().__iter__())

    unbroken = dt.train(streaming(lambda: Kept(2000)), max_ep=1)
    dt.train(hooked(streaming(lambda: Kept(2000)), stop_at(190)), model_dir="run", max_ep=1)
    source = Kept(2000)
    assert_same(dt.train(streaming(lambda: source), model_dir="run"), unbroken)
    assert source.given < 400


def test_a_second_reading_meanwhile_does_not_move_the_first():
    expected, split, seen = [batch for batch, _ in two_epochs(examined(Seeking()))], examined(Seeking()), []
    for batch in split.read():
        seen.append(rows(batch))
        split.peek()
    assert seen == expected[:20]


def test_ready_batches_go_on_where_they_were_when_the_passes_change():
    data = dt.data.Data(dt.data.Batches(list(torch.arange(20).split(2))))
    data.set_accumulate(3)
    assert list(map(rows, data.train.read(0, 2))) == [list(range(a, a + 6)) for a in (2, 8, 14)]


def test_a_limit_keeps_the_same_beginning_of_a_stream_in_each_epoch():
    data = dt.data.Data(Seeking(), dt.data.Batches(list(torch.arange(40).split(4))))
    data.train.examine()
    data.limit(25, "50%")
    first, second = (list(map(rows, read(data, epoch=epoch))) for epoch in range(2))
    assert (list(map(len, first)), first) == ([10, 10, 5], second)
    assert (torch.cat(list(data.valid)).tolist(), data.valid.num_batch) == (list(range(20)), 5)
    data.limit(None, 7)
    assert torch.cat(list(data.valid)).tolist() == list(range(8))
    with pytest.raises(dt.ConfigError, match="limit_train = 10%: the stream's length is unknown"):
        data.limit("10%", None)
