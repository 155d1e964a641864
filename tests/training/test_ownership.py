"""Each piece of state has one owner: none is missed, and none outlives its run."""

import io
import threading

import pytest
import torch
from torch import nn
from toys import At, Noisy, Plain, Rates, assert_same, hooked, points, stop_at

import dtrain as dt


class Tempered(Noisy):
    class Settings(Noisy.Settings):
        temperature: float = dt.setting(1.0, live=True)

    def forward(self, inputs):
        return self.model(inputs) / self.ctx.temperature


def test_a_checkpoint_is_scored_and_exported_with_the_live_settings_of_its_step():
    trainer = dt.Trainer(Tempered, temperature=2, schedule=[[1.5, "set", "temperature", 0.1]], model_dir="run")
    result = trainer.train()
    assert [trainer.validate(row["step"]) for row in result.history] == [row["valid"] for row in result.history]
    x = points(5)[0]
    exported = torch.export.load(trainer.export("model.pt2", "latest")).module()
    torch.testing.assert_close(exported(x), result.model(x) / 0.1)
    assert dt.Trainer(Tempered, model_dir="run", temperature=3).validate("latest") != result.valid


def test_modules_whose_names_would_collide_or_that_lie_deeper_are_all_trained_and_saved():
    class Heads(Noisy):
        def build_model(self):
            self.head, self.head1 = [nn.Linear(3, 3), nn.Linear(3, 3)], nn.Linear(3, 3)
            self.towers = {"left": [nn.Linear(3, 3)]}
            self.first = [layer.weight.detach().clone() for layer in self.chain()]
            return super().build_model()

        def chain(self):
            return nn.Sequential(*self.head, self.head1, *self.towers["left"])

        def forward(self, inputs):
            return self.chain()(self.model(inputs))

    (trainer := dt.Trainer(Heads)).train()
    app = trainer.estimator
    assert not any(layer.weight.equal(first) for layer, first in zip(app.chain(), app.first, strict=True))
    dt.train(hooked(Heads, stop_at(8)), model_dir="run")
    assert_same(dt.train(Heads, model_dir="run"), trainer.run_dir)


def test_lazy_layers_get_their_shapes_with_named_optimizers():
    class Two(Noisy):
        def build_model(self):
            return {"a": nn.LazyLinear(3), "b": nn.LazyLinear(3)}

        def build_optimizer(self):
            return {name: dt.optim.build(part, self.ctx) for name, part in self.model.items()}

        def step(self, batch, name):
            return nn.functional.cross_entropy(self.model[name](batch[0]), batch[1])

    first, *_, last = dt.train(Two).history
    assert all(last["train"][name] < first["train"][name] for name in ("loss", "b_loss"))


def test_lbfgs_refuses_clipping():
    with pytest.raises(dt.ConfigError, match=r"clip_norm = 1.*cannot be clipped"):
        dt.train(Plain, optim="LBFGS", clip_norm=1)
    with pytest.raises(dt.ConfigError, match="cannot be clipped"):
        dt.train(Plain, optim="LBFGS", schedule=[[1, "set", "clip_norm", 1]])


def test_a_hook_that_is_used_again_starts_anew():
    plateau, first, second = dt.Plateau(patience=2, threshold=100), Rates(), Rates()
    for rates in (first, second):
        dt.train(hooked(Plain, plateau, rates), max_ep=4)
    assert first.seen == second.seen


def test_compiling_does_not_stay_on_the_model():
    model = nn.Linear(6, 3)
    before = set(vars(model))
    with torch.compiler.set_stance("force_eager"):
        dt.fit(model, points(20), compile=True, max_ep=1)
    assert set(vars(model)) == before
    torch.save(model, io.BytesIO())


def test_a_second_trainer_in_another_thread_is_refused_and_the_first_is_unaffected():
    refusals = []

    def second():
        with pytest.raises(dt.ConfigError, match="Another thread") as caught:
            dt.train(Noisy)
        refusals.append(caught.value)

    def intrude(_):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    assert_same(dt.train(hooked(Noisy, At(3, intrude))), dt.train(Noisy))
    assert len(refusals) == 1
