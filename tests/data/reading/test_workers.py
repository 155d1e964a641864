import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.split_reading import read, rows
from torch.utils.data import DataLoader, TensorDataset, get_worker_info
from torch.utils.data._utils import signal_handling

import dtrain as dt
from dtrain.data.placement import Placement
from dtrain.data.reading import workers


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_outlast_stop_signals_fill_the_cache_and_leave_sigchld_as_it_was(method, monkeypatch):
    monkeypatch.setattr(signal_handling, "_SIGCHLD_handler_set", False)  # as before torch's first workers
    loader = DataLoader(range(200), 10, num_workers=1, multiprocessing_context=method)
    data, expected = dt.data.Data(loader), list(map(rows, read(dt.data.Data(loader))))
    data.connect(Placement(3, workers=1), 10, 10)
    data.use_cache(True)
    before = signal.signal(signal.SIGCHLD, own := lambda *_: None)
    try:
        batches = data.train.read()
        found = [next(batches)]
        (worker,) = multiprocessing.active_children()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            os.kill(worker.pid, number)
        assert list(map(rows, [*found, *batches])) == expected
        assert signal.getsignal(signal.SIGCHLD) is own
        worker.kill()
        assert list(map(rows, data.train.read())) == expected
    finally:
        data.close()
        assert signal.signal(signal.SIGCHLD, before) is own


@pytest.mark.parametrize(
    ("platform", "default", "chosen", "expected"),
    [("linux", "forkserver", None, "fork"), ("linux", "forkserver", "forkserver", "fork"),
     ("linux", "fork", "spawn", "spawn"), ("darwin", "spawn", None, "spawn"), ("darwin", "spawn", "fork", "fork")],
)  # fmt: skip
def test_linux_forks_unless_the_program_has_chosen_otherwise(monkeypatch, platform, default, chosen, expected):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: [default])
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: chosen)
    assert workers.start_method() == expected


def test_what_spawned_workers_cannot_take_is_explained(monkeypatch):
    loader = DataLoader(range(9), 3, num_workers=1, multiprocessing_context="spawn", collate_fn=lambda s: torch.ones(1))
    with pytest.raises(dt.ConfigError, match=r"not lambdas or local ones, or set num_workers = 0"):
        read(dt.data.Data(loader), workers=1)
    Path("app.py").write_text("import dtrain as dt\n")
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__="app.py"))
    with pytest.raises(dt.ConfigError, match=r"would run app.py again. Train under `if __name__"):
        read(dt.data.Data(dt.data.Batches(loader)))


class Opened:
    def __len__(self):
        return 6

    def __getitem__(self, row):
        return row + getattr(self, "offset", 0) + int(os.environ.get("OFFSET", 0))


def through_the_set(_):
    get_worker_info().dataset.offset = 10


def through_the_process(_):
    os.environ["OFFSET"] = "10"


def through_a_helper(number):
    through_the_set(number)


class ThroughAnObject:
    def __call__(self, number):
        through_the_set(number)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("prepare", [through_the_set, through_the_process, through_a_helper, ThroughAnObject()])
def test_samples_are_read_in_workers_that_a_loaders_own_function_has_prepared(prepare, cache):
    data = dt.data.Data(DataLoader(Opened(), 3, num_workers=1, worker_init_fn=prepare))
    data.use_cache(cache)
    try:
        assert [batch.tolist() for batch in (data.train.peek(), *data.train)] == [[10, 11, 12]] * 2 + [[13, 14, 15]]
    finally:
        data.close()


def test_tensors_and_validation_sets_are_prepared_too():
    def double(_):
        dataset = get_worker_info().dataset
        dataset.tensors = (2 * dataset.tensors[0],)

    data = dt.data.Data(valid=DataLoader(TensorDataset(torch.arange(3)), 3, num_workers=1, worker_init_fn=double))
    try:
        assert [batch[0].tolist() for batch in data.valid] == [[0, 2, 4]]
    finally:
        data.close()


def test_a_sample_sees_its_own_set_as_the_workers():
    class Asking(Opened):
        def __getitem__(self, row):
            return get_worker_info().dataset is self

    assert [rows(step) for step in read(dt.data.Data(Asking()), workers=1)] == [[True] * 6]


def test_a_forked_worker_leaves_the_trainers_garbage_alone():
    class Garbage:
        def __del__(self):
            freed_by.append(os.getpid())

    def collecting(sample):
        if os.getpid() != trainer:
            gc.collect()
            assert not freed_by
        return sample

    freed_by, trainer = [], os.getpid()
    data = dt.data.Data([(torch.ones(2), 0)] * 4, transform=collecting, num_workers=1)
    gc.disable()
    try:
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        assert dt.fit(torch.nn.Linear(2, 2), data, max_ep=1).state == "finished"
    finally:
        gc.enable()
