"""Each logger's own reader finds the steps that led to where the run is, once each."""

import csv
import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support.commands import ctl
from support.estimators import Noisy, Plain
from support.hooks import At, by_hand, hooked, stop_at
from support.run_folders import assert_same
from support.waiting import wait_for

import dtrain as dt


@pytest.fixture(autouse=True)
def local_and_silent(monkeypatch, tmp_path):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "wandb-own" for kind in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }.items():
        monkeypatch.setenv(name, str(value))


def record(run, name):
    return json.loads((run / "loggers" / f"{name}.json").read_text())["record"]


def from_csv(run, series):
    with (run / "loggers/metrics.csv").open() as file:
        return [(int(row["step"]), float(row[series])) for row in csv.DictReader(file) if row[series]]


def from_tensorboard(run, series):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(series)]


def from_mlflow(run, series):
    from mlflow import MlflowClient

    return sorted((m.step, m.value) for m in MlflowClient().get_metric_history(record(run, "mlflow"), series))


def wandb_records(run, name):
    """An offline run is a log in LevelDB's format, of which these few records fill part of one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.glob(f"loggers/wandb/offline-run-*/run-{name}.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            at += left if (left := -at % 32768) < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""


def from_wandb(run, series):
    rows = [
        defaultdict(str, {i.key or ".".join(i.nested_key): i.value_json for i in r.history.item})
        for r in wandb_records(run, record(run, "wandb"))
    ]
    return [(int(row["_step"]), float(row[series])) for row in rows if row[series]]


READERS = {"csv": from_csv, "tensorboard": from_tensorboard, "wandb": from_wandb, "mlflow": from_mlflow}


def assert_logged(result, names):
    for name in names:
        expected = [(row["step"], pytest.approx(row["valid"]["loss"])) for row in result.history]
        assert READERS[name](result.run_dir, "valid/loss") == expected, name
        steps = [step for step, _ in READERS[name](result.run_dir, "train/loss")]
        assert steps == sorted(set(steps)) and steps[-1] == result.step, name


@pytest.mark.slow
def test_all_loggers_follow_a_resume_and_a_rollback_and_change_no_weight():
    from mlflow import MlflowClient

    settings = {"model_dir": "run", "loggers": list(READERS)}
    show = At(2, lambda trainer: trainer.show("dots", torch.zeros(3, 1, 4, 4)))
    first = dt.train(hooked(Noisy, show, stop_at(14)), **settings)
    assert_logged(first, READERS)
    old = {name: record(first.run_dir, name) for name in ("wandb", "mlflow")}
    result = dt.train(hooked(Noisy, by_hand(15, "rollback 6"), by_hand(7, "lr 0.5")), **settings)
    assert_logged(result, READERS)
    assert_same(result, dt.train(hooked(Noisy, by_hand(7, "lr 0.5"))))
    left, kept = (MlflowClient().get_run(name) for name in (old["mlflow"], record(result.run_dir, "mlflow")))
    assert left.data.tags["abandoned"] and "abandoned" not in kept.data.tags
    assert (kept.info.status, kept.data.params["batch_size"]) == ("FINISHED", "10")
    assert [file.path for file in MlflowClient().list_artifacts(kept.info.run_id, "dots")] == ["dots/step-2.png"]
    assert any("abandoned" in entry.run.tags for entry in wandb_records(result.run_dir, old["wandb"]))


def test_a_logger_follows_lost_steps_a_return_to_a_branch_and_a_fork():
    settings = {"model_dir": "run", "loggers": (names := ["csv", "tensorboard"]), "max_ep": 5}
    dt.train(hooked(Plain, stop_at(20)), **settings)
    for lost in ("18", "20"):  # as if the trainer had been killed before it saved them
        shutil.rmtree(f"run/checkpoints/step-000000{lost}")
    assert_logged(dt.train(hooked(Plain, stop_at(25)), **settings), names)
    assert ctl("run", "rollback", 12) == 0
    assert_logged(dt.train(hooked(Plain, by_hand(13, "lr 0.5"), stop_at(19)), **settings), names)
    assert ctl("run", "rollback", 25) == 0
    assert_logged(dt.train(Plain, **settings), names)
    assert_logged(dt.train(Plain, fork_from="run", fork_at=4, lr_initial=0.01), names)


def test_a_logger_that_is_added_later_gets_the_history_and_a_new_series_its_column():
    dt.train(Plain, model_dir="run", max_ep=1)
    dt.train(Plain, model_dir="run", max_ep=2, loggers="csv")
    result = dt.train(hooked(Plain, At(14, lambda trainer: trainer.plot({"=own": 2}))), model_dir="run", max_ep=3)
    assert_logged(result, ["csv"])
    assert from_csv(result.run_dir, "'=own") == [(14, 2)]


def test_a_failing_logger_is_a_warning_and_replaces_no_file(capsys):
    Path("run/loggers").mkdir(parents=True)
    Path("run/loggers/metrics.csv").write_text("mine")
    assert dt.train(Plain, model_dir="run", loggers="csv").state == "finished"
    assert "The logger csv has failed" in capsys.readouterr().err
    assert Path("run/loggers/metrics.csv").read_text() == "mine"


def test_a_failed_logger_is_started_again_and_catches_up(monkeypatch):
    def kill_logger_once_it_has_sent(trainer):
        cursor = Path("run/loggers/csv.json")
        wait_for(lambda: cursor.exists() and json.loads(cursor.read_text())["offset"])
        (logger,) = trainer._loop.reporter._loggers._processes.values()
        logger.kill()
        logger.wait()

    def wait_for_rows(trainer):
        wait_for(lambda: len(from_csv(Path("run"), "valid/loss")) == 2)

    monkeypatch.setattr("dtrain.reporting.loggers.processes.FIRST_RESTART_SECONDS", 0)
    monkeypatch.setattr("dtrain.reporting.reporter.STATUS_SECONDS", 0)
    estimator = hooked(Plain, At(7, kill_logger_once_it_has_sent), At(13, wait_for_rows))
    result = dt.train(estimator, model_dir="run", loggers="csv")
    assert from_csv(result.run_dir, "valid/loss") == [(row["step"], row["valid"]["loss"]) for row in result.history]


def test_a_finished_run_sends_what_its_logger_has_missed():
    Path("run/loggers").mkdir(parents=True)
    Path("run/loggers/metrics.csv").write_text("mine")
    dt.train(Plain, model_dir="run", loggers="csv")
    Path("run/loggers/metrics.csv").unlink()
    result = dt.train(Plain, model_dir="run")
    assert from_csv(result.run_dir, "valid/loss") == [(row["step"], row["valid"]["loss"]) for row in result.history]


def test_an_unknown_or_missing_logger_is_refused_before_training(monkeypatch):
    with pytest.raises(dt.ConfigError, match="'csv', 'tensorboard', 'wandb' or 'mlflow'"):
        dt.train(Plain, loggers="comet")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(dt.ConfigError, match="pip install wandb"):
        dt.train(Plain, loggers="wandb")
    assert not Path("runs").exists()
