"""A population that evolves in object storage."""

import signal
from pathlib import Path

import pytest
from support.estimators import Plain
from support.run_folders import assert_same

import dtrain as dt


class Preempted(Plain):
    def step(self, batch):
        if self.progress.step == 8 and not Path("preempted").exists():
            Path("preempted").touch()
            signal.raise_signal(signal.SIGTERM)
        return super().step(batch)


def test_it_goes_on_on_a_bare_machine_and_the_replaced_leave_no_checkpoints(machine):
    def evolve(folder):
        space = {"lr_initial": {"log": [0.001, 0.1]}}
        return dt.sweep(Preempted, space, evolve=True, trials=2, evolve_rounds=3, model_dir=folder, jobs=1)

    def table(study):
        return [(row["schedule"], row["state"], row["score"]) for row in study.table]

    url = f"file://{Path('store').absolute()}"
    with pytest.raises(KeyboardInterrupt):
        evolve(url)
    machine("second")
    study = evolve(url)
    assert table(study) == table(evolve("local"))
    assert_same(dt.train(Preempted, study.folder / "best.ini"), study.best["run_dir"])

    machine("third")
    for row in evolve(url).table:
        if row["state"] == "pruned":
            with pytest.raises(dt.ConfigError, match="has no checkpoint"):
                dt.Trainer(Preempted, model_dir=f"{url}/{row['run_dir'].name}").validate()
