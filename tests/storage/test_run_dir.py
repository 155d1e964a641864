"""What a run folder holds, who may write to it, and on which file systems."""

import errno
import fcntl
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from support.estimators import Noisy
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import assert_same, checkpoints, status, weights

import dtrain as dt
from dtrain.link import status as statuses


@pytest.mark.quick
@pytest.mark.cpu  # which checkpoint is the best depends on dropout's draws
def test_the_run_folder_has_the_stated_files_and_its_config_repeats_the_run():
    run = dt.train(Noisy, max_ep=5, keep=2, tag="a/b $1", best_metric="top1", best_mode="min", own={"Key": [1, "${x}"]})
    assert run.run_dir.parent == Path("runs")
    assert checkpoints(run) == [6, 12, 24, 30]
    for which in ("latest", "best"):
        for name in ("model", "optimizer"):
            assert (path := run.run_dir / f"{name}_{which}.pt").is_symlink()
            assert set(torch.load(path, weights_only=True)) == {f"{name}_state_dict", f"{name}_params"}
    assert status(run).keys() >= {"state", "step", "epoch", "lr", "eta", "valid", "best"}
    again = dt.Trainer(Noisy, run.run_dir / "config.ini")
    assert_same(again.train(), run)
    assert (again.run_dir != run.run_dir, again.ctx.tag, again.ctx.own) == (True, "a/b $1", {"Key": [1, "${x}"]})


@pytest.mark.quick
def test_the_checkpoints_folder_alone_resumes_a_run():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run", lr_initial=0.02)
    shutil.copytree("run/checkpoints", "moved/checkpoints")
    assert_same(dt.train(Noisy, model_dir="moved"), dt.train(Noisy, lr_initial=0.02))


def test_a_second_trainer_is_kept_out_and_a_users_files_are_not_written_over():
    def intrude(trainer):
        with pytest.raises(dt.ConfigError, match="Another process is training in run"):
            dt.train(Noisy, model_dir="run")

    assert_same(dt.train(hooked(Noisy, At(8, intrude)), model_dir="run"), dt.train(Noisy))
    Path("config.ini").write_text("mine")
    with pytest.raises(dt.ConfigError, match=r"its config\.ini would be lost"):
        dt.train(Noisy, model_dir=".")


def refusing(number, real=None, only_if=lambda *_: True):
    def refuse(*args, **options):
        if only_if(*args):
            raise OSError(number, os.strerror(number))
        return real(*args, **options)

    return refuse


def test_a_file_system_without_links_locks_or_syncing_of_folders(monkeypatch):
    unbroken, seen = dt.train(Noisy), []
    monkeypatch.setattr(os, "symlink", refusing(errno.EPERM))
    monkeypatch.setattr(os, "link", refusing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL, os.fsync, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode)))
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOSYS))

    def look(_):
        seen.append(statuses.read_status(Path("run"))["state"])
        with pytest.raises(dt.ConfigError, match="Another process is training"):
            dt.train(Noisy, model_dir="run")

    dt.train(hooked(Noisy, At(7, look), stop_at(8)), model_dir="run")
    run = dt.train(Noisy, model_dir="run")
    assert (seen, statuses.is_live(Path("run"))) == (["running"], False)
    for which in ("latest", "best"):
        assert_same(weights(run, which), weights(unbroken, which))
    assert dt.Trainer(Noisy, model_dir="run").validate("run/model_best.pt") == run.best


def test_a_holder_on_another_host_is_live_until_it_falls_silent():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    (lock := Path("run/.lock")).write_text(json.dumps({"dtrain": ["elsewhere", 1, Path("run/.lock").stat().st_ino]}))
    shutil.copytree("run", "copy")
    assert (statuses.is_live(Path("run")), statuses.is_live(Path("copy"))) == (True, False)
    os.utime(lock, (0, 0))
    assert dt.train(Noisy, model_dir="run").state == "finished"


@pytest.mark.quick
@pytest.mark.parametrize("name", ["optimizer_best.pt", "status.json", "events.jsonl", "link.json", "log.txt", ".lock"])
def test_a_folder_with_a_users_file_of_one_of_our_names_is_refused(name):
    Path("mine").mkdir()
    Path("mine/.lock").touch()
    Path("mine", name).write_text("mine")
    with pytest.raises(dt.ConfigError, match="would be lost"):
        dt.train(Noisy, model_dir="mine")
    assert Path("mine", name).read_text() == "mine"


def test_a_hook_may_change_the_working_folder():
    Path("other").mkdir()
    seen, top = [], Path.cwd()
    hooks = At(2, lambda _: os.chdir("other")), At(3, lambda trainer: seen.append(trainer.ctx.data_dir))
    run = dt.train(hooked(Noisy, *hooks, by_hand(9, "rollback 6")), model_dir="run", data_dir="data")
    assert (run.run_dir, seen[0], len(run.history)) == (top / "run", top / "data", 3)
    assert not list(Path().iterdir())
