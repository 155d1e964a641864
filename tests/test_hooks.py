"""When hooks run and what they see, and the hooks that come with dtrain."""

import pytest
import torch
from support.estimators import Noisy, Plain
from support.hooks import Rates, hooked
from support.run_folders import assert_same, events

import dtrain as dt

pytestmark = pytest.mark.quick


def test_hooks_run_in_the_stated_order():
    class Log(dt.Hook):
        pass

    calls = []
    for event in ("begin", "pre_epoch", "pre_step", "post_step", "post_epoch", "end"):
        setattr(Log, event, lambda self, t, event=event: calls.append(f"{event}:{t.phase[0]}{t.step}"))
    dt.train(hooked(Plain, Log()), samples=20, valid_samples=5, max_ep=1)
    assert " ".join(calls) == (
        "begin:t0 pre_epoch:t0 pre_step:t0 post_step:t1 pre_step:t1 post_step:t2 post_epoch:t2"
        " pre_epoch:v2 pre_step:v2 post_step:v2 post_epoch:v2 end:t2"
    )


@pytest.mark.medium
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_hook_sees_the_steps_own_metrics_batch_and_output(accumulate):
    seen = []

    class Looking(dt.Hook):
        def post_step(self, trainer):
            if accumulate == 1:
                hits = (trainer.output.argmax(1) == trainer.batch[1]).double().mean().item()
                assert (trainer.metrics["top1"], trainer.output.requires_grad) == (pytest.approx(hits), False)
            seen.extend([trainer.metrics["loss"]] * (trainer.phase == "train"))

    run = dt.train(hooked(Plain, Looking()), accumulate=accumulate)
    assert seen == pytest.approx([loss for m in events(run, "tb") for loss in m.get("losses", [m["loss"]])], rel=1e-5)


def test_a_hook_that_is_used_again_starts_anew():
    plateau, first, second = dt.Plateau(patience=2, threshold=100), Rates(), Rates()
    for rates in (first, second):
        dt.train(hooked(Plain, plateau, rates), max_ep=4)
    assert first.seen == second.seen


def test_hooks_that_sample_from_the_model_change_nothing():
    class Sampler(dt.Hook):
        def begin(self, trainer):
            self.noise = torch.randn(8, 6)

        def post_epoch(self, trainer):
            if trainer.phase == "valid":
                trainer.model((self.noise + torch.randn(6)).to(trainer.estimator.device))

    first, second = Sampler(), Sampler()
    dt.train(hooked(Noisy, first), model_dir="run", max_steps=10, schedule=[["3 steps", "validate"]])
    assert_same(dt.train(hooked(Noisy, second), model_dir="run", max_steps=18), dt.train(Noisy))
    assert first.noise.equal(second.noise)


def test_the_monitor_plots_norms_of_the_matching_layers():
    trainer = dt.Trainer(Plain, monitor="*.weight", monitor_steps=6)
    messages = events(trainer.train(), "mon")
    assert [message["s"] for message in messages] == [6, 12, 18]
    weight = trainer.model[2].weight
    assert len(messages[-1]["values"]) == 4
    assert messages[-1]["values"]["weight norm/2.weight"] == pytest.approx(weight.norm().item())
    assert messages[-1]["values"]["gradient norm/2.weight"] == pytest.approx(weight.grad.norm().item())
    with pytest.raises(dt.ConfigError, match="matches 0 parameters"):
        dt.train(Plain, monitor="conv*")
