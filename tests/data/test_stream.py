import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler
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
    "own sampler": lambda: DataLoader(TensorDataset(*points(53)), 10, sampler=WeightedRandomSampler([1] * 53, 53)),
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
