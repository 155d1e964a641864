import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.hooks import hooked, stop_at
from support.run_folders import assert_same
from support.split_reading import read
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import dtrain as dt
from dtrain.data.order import RankShare
from dtrain.data.reading.lengths import passes_by_length


@given(st.lists(st.integers(0, 300), min_size=1, max_size=70), st.integers(1, 4), st.integers(1, 3), st.integers(0, 30))
def test_the_ranks_get_each_sample_once_in_like_passes(lengths, ranks, passes, short_by):
    usual = len(lengths) + short_by
    shares = [passes_by_length(lengths, RankShare(usual, rank, ranks, passes)) for rank in range(ranks)]
    assert sorted(place for share in shares for one in share for place in one) == list(range(len(lengths)))
    assert all(one for share in shares for one in share)
    if len(lengths) >= 2 * ranks * passes:
        assert len(set(map(len, shares))) == 1
        assert all(2 <= len(one) <= -(-len(lengths) // passes // ranks) + 1 for share in shares for one in share)
        work = [sum(lengths[place] for one in share for place in one) for share in shares]
        assert max(work) - min(work) <= max(lengths)


def texts(count):
    generator = torch.Generator().manual_seed(count)
    sizes = (torch.rand(count, generator=generator) ** 3 * 60 + 1).long().tolist()
    return [(torch.randint(1, 20, (size,), generator=generator), row % 3, row) for row, size in enumerate(sizes)]


def padded(samples):
    words, labels, rows = zip(*samples, strict=True)
    return pad_sequence(words, batch_first=True), torch.tensor(labels), torch.tensor(rows)


def length(sample):
    return len(sample[0])


class Stream:
    def __iter__(self):
        return iter(texts(96))


@pytest.mark.parametrize("source", [texts(96), Stream()], ids=["Dataset", "stream"])
def test_the_steps_keep_their_samples_and_lose_most_of_their_padding(source):
    plain, cut = (read(dt.data.Data(source, collate=padded, length=by), batch=32) for by in (None, length))
    for before, after in zip(plain, cut, strict=True):
        assert torch.cat([one[2] for one, _ in after.passes]).sort()[0].equal(before.passes[0][0][2].sort()[0])
        assert sum(one[0].numel() for one, _ in after.passes) < 0.5 * before.passes[0][0][0].numel()


def test_validation_is_sorted_and_the_test_split_is_not():
    data = dt.data.Data(None, texts(50), texts(50), collate=padded, length=length, valid_size=8)
    sizes = torch.cat([(words > 0).sum(1) for words, _, _ in data.valid]).tolist()
    assert sizes == sorted(map(length, texts(50)), reverse=True)
    assert torch.cat([rows for _, _, rows in data.test]).tolist() == list(range(50))


def bag(by):
    class Bag(dt.ClassEstimator):
        def build_data(self):
            return dt.data.Data(texts(70), texts(20), collate=lambda samples: padded(samples)[:2], length=by)

        def build_model(self):
            return nn.EmbeddingBag(20, 3, padding_idx=0).double()

    return Bag


def test_the_weights_and_scores_are_those_of_whole_batches_and_a_resume_is_exact():
    settings = {"batch_size": 16, "max_ep": 2, "lr_initial": 0.1}
    whole, cut = dt.train(bag(None), **settings), dt.train(bag(length), **settings)
    assert_same(cut, whole, 1e-12)
    assert cut.valid == pytest.approx(whole.valid)
    dt.train(hooked(bag(length), stop_at(7)), model_dir="run", num_workers=1, **settings)
    assert_same(dt.train(bag(length), model_dir="run"), cut)


def test_mistakes_are_named():
    with pytest.raises(dt.ConfigError, match="length needs a collate function"):
        dt.data.Data(texts(9), length=length)
    with pytest.raises(dt.ConfigError, match="length must give a number"):
        list(dt.data.Data(texts(9), collate=padded, length=lambda sample: sample[0].shape).train)
