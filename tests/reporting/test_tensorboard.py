"""TensorBoard reads what a run has logged."""

import pytest
import torch
from support.estimators import Plain
from support.hooks import At, Once, hooked

import dtrain as dt


def test_tensorboard_reads_the_logged_values_without_the_abandoned_ones():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    steering = Once(7, lambda t: t.command("lr", 0.5)), Once(14, lambda t: t.command("rollback", 6))
    run = dt.train(hooked(Plain, *steering, At(2, lambda t: t.show("dots", torch.rand(3, 1, 4, 4)))), tensorboard=True)
    reader = EventAccumulator(str(run.run_dir / "tensorboard")).Reload()
    logged = [(event.step, event.value) for event in reader.Scalars("valid/loss")]
    assert logged == [(row["step"], pytest.approx(row["valid"]["loss"])) for row in run.history]
    assert [event.value for event in reader.Scalars("train/lr")] == [pytest.approx(0.05)] * len(
        reader.Scalars("train/lr")
    )
    assert reader.Tags()["images"] == ["dots"]
