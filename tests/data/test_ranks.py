"""Two ranks under torchrun, for which this file is also the program."""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from support.commands import launcher
from support.estimators import Plain, jitter, points
from support.run_folders import assert_same
from torch.utils import data as tud

import dtrain as dt

X, Y = points(53, 0, torch.float64)
RANK = int(os.environ.get("RANK", 0))
READS = Counter()


class Counted(tud.Dataset):
    def __init__(self, count=53):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        READS[row] += 1
        return X[row % 53], Y[row % 53]


def loader(**options):
    return dt.data.Data(tud.DataLoader(tud.TensorDataset(X, Y), **options))


def by_length():
    return dt.data.Data(Counted(), Counted(), collate=tud.default_collate, length=lambda sample: 1 + 20 * sample[1])


class Shard:
    """Each rank has its own, of another length."""

    at = 0

    def __iter__(self):
        while self.at < 70 + 25 * RANK:
            self.at += 1
            READS["shard"] += 1
            yield X[(self.at + 7 * RANK) % 53] + torch.rand(()), Y[self.at % 53]
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


AS_ONE = {
    "weighted": (lambda: loader(batch_size=10, sampler=tud.WeightedRandomSampler(range(53), 64)), {}),
    "batch sampler": (lambda: loader(batch_sampler=[range(3), range(3, 30), [30], range(31, 53)]), {"accumulate": 2}),
    "length": (by_length, {"batch_size": 20}),
    "limits": (lambda: dt.data.Data((X, Y), Counted()), {"limit_train": "50%", "limit_valid": 9}),
    "cache": (lambda: dt.data.Data(Counted(400), augment=jitter), {"cache": True}),
}


def train(make, **settings):
    return dt.train(type("Toy", (Plain,), {"build_data": lambda _: make()}), **settings)


def main():
    found = {}
    for name, (make, settings) in AS_ONE.items():
        READS.clear()
        found[name] = {"valid": train(make, model_dir=name, **settings).valid, "reads": dict(READS)}
    train(lambda: loader(batch_size=5, sampler=range(RANK, 46, 2)), model_dir="sharded sampler")

    data = dt.data.Data(Shard())
    train(lambda: data, max_steps=1)  # which connects it to the ranks
    steps = [(step, data.train.state_dict()) for step in data.train.read()]
    for label, state in (("sought", steps[15][1]), ("one state lost", steps[15][1] if RANK else {})):
        data.train.load_state_dict(state)
        READS.clear()
        rest = list(data.train.read(0, sum(step.samples for step, _ in steps[:16])))
        torch.testing.assert_close(rest, [step for step, _ in steps[16:]], rtol=0, atol=0)
        found[label] = READS["shard"]
    Path(f"{RANK}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    done = subprocess.run([*launcher("torchrun", 2), __file__], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-5000:]
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", AS_ONE)
def test_two_ranks_give_the_weights_and_scores_of_one(job, name):
    alone = train(AS_ONE[name][0], **AS_ONE[name][1])
    assert_same(job[0] / name, alone, 1e-12)
    assert job[1][0][name]["valid"] == pytest.approx(alone.valid)


def test_the_ranks_fill_one_cache(job):
    reads = sum((Counter(rank["cache"]["reads"]) for rank in job[1]), Counter())
    assert (len(reads), Counter(reads.values()).most_common(1)[0][0]) == (400, 1)


def test_samplers_that_differ_by_rank_make_each_step_together(job):
    assert_same(job[0] / "sharded sampler", train(lambda: loader(batch_size=10, sampler=range(46))), 1e-12)


def test_streams_that_differ_by_rank_seek_if_all_have_their_states(job):
    assert [(rank["sought"], rank["one state lost"]) for rank in job[1]] == [(0, 70), (15, 95)]


if __name__ == "__main__":
    main()
