import pytest
import torch
from support.estimators import Plain, jitter, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import dtrain as dt

pytestmark = pytest.mark.gpu

X, Y = points(53, dtype=torch.float64)
PAIRS = list(zip(X, Y, strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS)


def shake(x):
    return x + torch.randn_like(x) / 10


SOURCES = {
    "samples": (lambda: dt.data.Data(PAIRS, PAIRS, transform=shake), {}),
    "workers": (lambda: dt.data.Data(PAIRS, PAIRS, transform=shake, augment=jitter), {"num_workers": 2}),
    "cache": (lambda: dt.data.Data(PAIRS, PAIRS, transform=shake), {"cache": True}),
    "stream": (lambda: dt.data.Data(Stream(), Stream()), {}),
    "sampler": (lambda: dt.data.Data(DataLoader(PAIRS, 10, sampler=WeightedRandomSampler(Y + 1, 53))), {}),
    "pinned": (lambda: dt.data.Data(DataLoader(PAIRS, 10, True, num_workers=2, pin_memory=True)), {}),
    "subset": (lambda: dt.data.Data(torch.utils.data.Subset(TensorDataset(X, Y), range(3, 50))), {"limit_train": 40}),
    "already there": (lambda: dt.data.Data((X.cuda(), Y.cuda()), (X.cuda(), Y.cuda()), augment=jitter), {}),
    "loader of what is there": (lambda: dt.data.Data(DataLoader(TensorDataset(X.cuda(), Y.cuda()), 10, True)), {}),
    "samples that are there": (lambda: dt.data.Data([(x.cuda(), y.cuda()) for x, y in PAIRS]), {}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_source_gives_the_weights_of_the_cpu_and_resumes_to_the_same_bits(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source, settings = SOURCES[name]

    class Own(Plain):
        def build_data(self):
            return source()

    with dt.ctx(**settings):
        dt.train(hooked(Own, stop_at(7)), model_dir="run")
        assert_same(dt.train(Own, model_dir="run"), unbroken := dt.train(Own))
        if "there" not in name:
            assert_same(unbroken, dt.train(Own, device="cpu"), 1e-6)


def test_passes_of_like_length_give_the_weights_of_whole_batches():
    texts = [(torch.arange(1, 2 + row**2 % 61) % 19 + 1, row % 3) for row in range(70)]

    def padded(samples):
        words, labels = zip(*samples, strict=True)
        return pad_sequence(words, batch_first=True), torch.tensor(labels)

    def train(length):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(20, 8, padding_idx=0), nn.Linear(8, 3)).double()
        return dt.fit(model, dt.data.Data(texts, texts, collate=padded, length=length), batch_size=32, max_ep=2)

    assert_same(train(lambda sample: len(sample[0])), train(None), 1e-9)
