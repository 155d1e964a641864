import io
import random
from ast import literal_eval
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
import webdataset
from support.estimators import Noisy, Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from support.split_reading import read, rows
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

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
    "own generator": lambda: Shuffled(random.Random().shuffle),
    "webdataset": lambda: webdataset.DataPipeline(Shuffled(), webdataset.shuffle(20, 10, rng=random.Random())),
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
    dt.train(streaming(lambda: Shuffled(random.SystemRandom().shuffle)), max_ep=1)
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
    assert data.train.check_repeatability() == []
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


class Drawing(Seeking):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def __iter__(self):
        return (value + self.generator.normal() for value in super().__iter__())


class SavingItsGenerator(Drawing):
    def state_dict(self):
        return super().state_dict() | {"bits": repr(self.generator.bit_generator.state)}

    def load_state_dict(self, state):
        self.at, self.lap, self.generator.bit_generator.state = state["at"], state["lap"], literal_eval(state["bits"])


class LosingItsBuffer(Seeking):
    """It begins to hold samples back only after those that start-up tries."""

    def __iter__(self):
        held = []
        while self.at < self.length:
            self.at += 1
            held.append(self.at)
            if self.at < 50 or len(held) > 20:
                yield held.pop(0)
        yield from held
        self.at = 0


STATEFUL = {
    "own generator": Drawing,
    "own generator in its state": SavingItsGenerator,
    "a buffer that its state lacks": LosingItsBuffer,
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


@pytest.mark.parametrize(
    "wrap", [lambda stream: stream, lambda stream: DataLoader(stream, 100)], ids=["bare", "loader"]
)
def test_a_stream_with_hugging_faces_shuffle_buffer_gives_each_sample_once_across_a_resume(wrap):
    def split():
        stream = datasets.Dataset.from_dict({"x": range(4000)}).to_iterable_dataset(2).shuffle(0)
        data = dt.data.Data(wrap(stream), batch_size=100)
        data.train.check_repeatability()
        return data.train

    first, second = split(), split()
    steps = list(islice(first.read(), 14))
    second.load_state_dict(stored(first.state_dict()))
    steps += second.read(0, 1400)
    assert torch.cat([step.passes[0][0]["x"] for step in steps]).sort().values.tolist() == list(range(4000))


def test_hugging_face_seeks_without_a_buffer_and_keeps_the_users_seed_with_one(caplog):
    caplog.set_level("INFO", "dtrain")
    examined(hub(False))
    assert not caplog.text
    assert list(map(rows, examined(hub(True)).read())) == [batch.tolist() for batch in hub(True)]
    assert "so a resume reads up to its place" in caplog.text


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_that_has_been_read_before_starts_anew(shuffled):
    loader = hub(shuffled)
    expected = [batch.tolist() for batch in loader]
    for _ in range(2):
        assert list(map(rows, examined(loader).read())) == expected


def test_streams_that_draw_their_samples_give_others_for_validation():
    data = dt.data.Data(Drawing(), Drawing())
    assert not set(next(iter(data.train)).tolist()) & set(next(iter(data.valid)).tolist())


def test_a_place_that_format_2_saved_is_sought():
    batches, states = zip(*two_epochs(examined(Seeking())), strict=True)
    state = {key: value for key, value in states[4].items() if key != "following"}
    (_, (*words, position), normal), numpy, torchs = state["mark"]["generators"]
    python = np.array([position, *words], np.uint32).tobytes(), normal
    twister = np.array([*numpy["state"]["key"], numpy["state"]["pos"]], np.uint32).tobytes()
    state["mark"]["generators"] = [python, (twister, numpy["gauss"] if numpy["has_gauss"] else None), torchs]
    (split := examined(Seeking())).load_state_dict(state)
    assert list(map(rows, split.read(0, 50))) == list(batches[5:20])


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
    data.train.check_repeatability()
    data.limit(25, "50%")
    first, second = (list(map(rows, read(data, epoch=epoch))) for epoch in range(2))
    assert (list(map(len, first)), first) == ([10, 10, 5], second)
    assert (torch.cat(list(data.valid)).tolist(), data.valid.num_batch) == (list(range(20)), 5)
    data.limit(None, 7)
    assert torch.cat(list(data.valid)).tolist() == list(range(8))
    with pytest.raises(dt.ConfigError, match="limit_train = 10%: the stream's length is unknown"):
        data.limit("10%", None)
