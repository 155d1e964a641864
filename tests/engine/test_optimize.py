"""Methods that are more than a loss equal their plain torch loops, and resume and divide exactly."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import methods
from support.devices import DEVICE
from support.estimators import Noisy, Plain, Tokens
from support.hooks import At, hooked, stop_at
from support.methods import CachedContrast, Dqn, FixMatch, MeanTeacher, PackagedSam, PcGrad, Sam
from support.run_folders import assert_same, events
from torch import nn

import dtrain as dt
from dtrain.utils import nests

pytestmark = pytest.mark.quick


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, fused=True)


def set_up(estimator):
    """The model as dtrain builds it, and the batches of three epochs."""
    with dt.ctx(**dt.Trainer(estimator).ctx):
        app = estimator()
        data = app.build_data()
    batches = [batch.passes[0][0] for epoch in range(3) for batch in data.train.read(epoch)] if data else []
    torch.manual_seed(0)
    random.seed(0)
    return app, app.build_model().to(DEVICE), nests.to_device(batches, torch.device(DEVICE))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [param.grad for param in model.parameters()]


def plain_sam():
    _, model, batches = set_up(Sam)
    optimizer = sgd(model.parameters())
    for batch in batches:
        gradients(model, methods.classify(model, batch))
        before = methods.perturb(list(model.parameters()))
        gradients(model, methods.classify(model, batch))
        methods.put_back(model.parameters(), before)
        optimizer.step()
    return model


def plain_packaged_sam():
    _, model, batches = set_up(PackagedSam)
    optimizer = methods.packaged_sam(model.parameters())
    for batch in batches:
        gradients(model, methods.classify(model, batch))
        optimizer.step(lambda batch=batch: gradients(model, methods.classify(model, batch)))
    return model


def plain_pcgrad():
    _, model, batches = set_up(PcGrad)
    optimizer = sgd(model.parameters())
    for batch in batches:
        by_task = [gradients(model, task(model, batch)) for task in (methods.classify, methods.regress)]
        for param, grad in zip(model.parameters(), methods.project_conflicts(*by_task), strict=True):
            param.grad = grad
        optimizer.step()
    return model


def plain_contrast():
    _, model, batches = set_up(CachedContrast)
    optimizer = sgd(model.parameters())
    for batch in batches:
        gradients(model, methods.contrast(model, batch, gather=lambda rows: rows))
        optimizer.step()
    return model


def plain_fixmatch():
    _, model, batches = set_up(FixMatch)
    optimizer = sgd(model.parameters())
    for batch in batches:
        gradients(model, methods.fixmatch(model, batch))
        optimizer.step()
    return model


def plain_dqn():
    app, model, _ = set_up(Dqn)
    optimizer = sgd(model.parameters())
    for step in range(150):
        app.agent.play(model)
        if transitions := app.agent.sample():
            gradients(model, methods.temporal_difference(model, app.target.to(DEVICE), transitions))
            optimizer.step()
        if step % 20 == 0:
            app.target.load_state_dict(model.state_dict())
    return model


def plain_mean_teacher():
    _, model, batches = set_up(MeanTeacher)
    teacher = copy.deepcopy(model).requires_grad_(False)
    optimizer = sgd(model.parameters())
    for step, (x, y) in enumerate(batches):
        output = model(x)
        gradients(model, F.cross_entropy(output, y) + F.mse_loss(output, teacher(x.flip(1))))
        optimizer.step()
        for mean, param in zip(teacher.parameters(), model.parameters(), strict=True):
            mean.lerp_(param.detach(), 1 - min(0.7, step / (step + 10)))
    return teacher


PLAIN_LOOPS = {
    FixMatch: plain_fixmatch,
    Sam: plain_sam,
    PackagedSam: plain_packaged_sam,
    PcGrad: plain_pcgrad,
    CachedContrast: plain_contrast,
    MeanTeacher: plain_mean_teacher,
    Dqn: plain_dqn,
}
WITH_DATA = [method for method in PLAIN_LOOPS if method is not Dqn]


@pytest.mark.parametrize("method", PLAIN_LOOPS)
def test_a_method_has_the_bits_of_its_plain_loop(method):
    assert_same(dt.train(method), PLAIN_LOOPS[method]().state_dict())


@pytest.mark.parametrize("method", WITH_DATA)
def test_a_method_gives_the_same_weights_with_accumulate(method):
    assert_same(dt.train(method, accumulate=3), PLAIN_LOOPS[method]().state_dict(), 1e-12)


@pytest.mark.parametrize(
    ("method", "settings", "step"),
    [
        *((method, {"accumulate": 2}, 7) for method in WITH_DATA),
        (CachedContrast, {"accumulate": 2, "dropout": 0.3}, 5),
        (Dqn, {}, 77),
        (Dqn, {"limit_train": 30}, 60),
    ],
)
def test_a_method_resumes_to_the_same_bits(method, settings, step):
    assert dt.train(hooked(method, stop_at(step)), model_dir="run", **settings).step == step
    assert_same(dt.train(hooked(method, stop_at(step)), model_dir="run"), dt.train(method, **settings))


@pytest.mark.parametrize("method", PLAIN_LOOPS)
@pytest.mark.medium
def test_check_passes(method):
    findings = dt.Trainer(method).check().findings
    assert [found for found in findings if found.passed is False and found.name != "data"] == []  # which is timed


# What the two calls promise.


class Watching(Tokens):
    def optimize(self, batch):
        loss = self.compute_gradients(batch)
        self.seen.append([loss.item(), self.model[0].weight.grad.norm().item()])
        self.apply_gradients()

    def build_model(self):
        self.seen = []
        return super().build_model()


def seen(estimator, **settings):
    trainer = dt.Trainer(estimator, lr_initial=0.01, **settings)
    result = trainer.train()
    return torch.tensor(trainer.estimator.seen), result


def test_compute_gradients_gives_the_whole_batchs_loss_and_unclipped_gradient():
    whole, result = seen(Watching, clip_norm=0.01)
    torch.testing.assert_close(seen(Watching, clip_norm=0.01, accumulate=3)[0], whole)
    journal = [loss for message in events(result, "tb") for loss in message.get("losses", [message["loss"]])]
    assert whole[:, 0].tolist() == pytest.approx(journal, rel=1e-4)
    assert whole[:, 1].min() > 0.1
    assert_same(result, dt.train(Tokens, lr_initial=0.01, clip_norm=0.01))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", [Sam, PackagedSam])
def test_mixed_precision_comes_close_also_where_a_scaled_gradient_overflows(method, precision):
    class Steep(method):
        def build_data(self):
            return Noisy.build_data(self)

        def build_model(self):
            return super().build_model().float()

        def step(self, batch):
            return 20 * super().step(batch).loss  # which overflows at fp16's first scale

    settings = {"lr_initial": 0.002, "max_ep": 1, "accumulate": 2}
    mixed, full = dt.train(Steep, precision=precision, **settings), dt.train(Steep, **settings)
    if method is Sam or precision == "bf16":  # the default update skips a step whose first gradient overflows
        assert_same(mixed, full, 0.01)
    assert mixed.valid["loss"] < dt.train(Steep, lr_initial=1e-9, max_ep=1).valid["loss"]


def test_the_reported_loss_is_the_mean_of_the_functions_and_a_repeat_does_not_count():
    class Counted(Plain):
        def optimize(self, batch):
            for value in (1, 4):
                self.compute_gradients(batch, lambda inputs, value=value: self.step(inputs).loss * 0 + value)
            self.apply_gradients()

    assert dt.train(Counted).history[0]["train"]["loss"] == pytest.approx(2.5)
    first_losses = [events(dt.train(method), "tb")[0]["loss"] for method in (Sam, Plain)]
    assert first_losses[0] == first_losses[1]


def test_named_optimizers_can_take_turns_of_their_own():
    class Critic(Plain):
        def build_optimizer(self):
            return {name: dt.optim.build(self.model[index], self.ctx) for name, index in (("a", 0), ("b", 2))}

        def step(self, batch, name):
            return super().step(batch).loss

    class InTurn(Critic):
        def optimize(self, batch):
            for name in "ab":
                self.compute_gradients(batch, optimizer=name)
                self.apply_gradients()

    class Together(Critic):
        def optimize(self, batch):
            for name in "ab":
                self.compute_gradients(batch, optimizer=name)
            self.apply_gradients()

    assert_same(dt.train(InTurn), dt.train(Critic))
    assert_same(dt.train(Together), dt.train(Plain))


@pytest.mark.parametrize("name", ["Lookahead", "AliG"])
def test_optimizers_with_other_states_and_options_equal_their_plain_loop_and_resume(name):
    import pytorch_optimizer

    def make(params):
        if name == "AliG":
            return pytorch_optimizer.AliG(params, max_lr=0.1, momentum=0.5)
        return pytorch_optimizer.Lookahead(torch.optim.SGD(params, 0.05, 0.9), k=4)

    class App(Plain):
        def build_optimizer(self):
            return make(self.model.parameters())

    _, model, batches = set_up(App)
    optimizer = make(model.parameters())
    for batch in batches:
        loss = methods.classify(model, batch)
        gradients(model, loss)
        optimizer.step(lambda loss=loss: loss.detach())
    for _ in range(2):
        result = dt.train(hooked(App, stop_at(7)), model_dir="run")
    assert_same(result, model.state_dict())


def test_a_group_can_be_added_to_an_optimizer_that_wraps_another():
    class Thawing(Plain):
        def build_optimizer(self):
            return methods.packaged_sam(self.model[2].parameters())

    add = At(3, lambda trainer: trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()}))
    assert not dt.train(hooked(Thawing, add)).model[0].weight.equal(dt.train(Thawing).model[0].weight)


def test_optimize_may_be_written_without_gradients_as_an_optimizers_step_is():
    assert_same(dt.train(type("App", (Plain,), {"optimize": torch.no_grad(Sam.optimize)})), dt.train(Sam))


def test_an_optimizer_that_only_reads_its_closure_costs_no_second_pass():
    class Polyak(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.05})

        @torch.no_grad()
        def step(self, closure=None):
            loss = closure()
            for param in self.param_groups[0]["params"]:
                param -= 0.05 * loss * param.grad

    class App(Noisy):
        def build_optimizer(self):
            return Polyak(self.model.parameters())

    _, model, batches = set_up(App)
    optimizer = Polyak(model.parameters())
    for batch in batches:
        loss = methods.classify(model, batch)
        gradients(model, loss)
        optimizer.step(lambda loss=loss: loss)
    assert_same(dt.train(App), model.state_dict())


# Dividing a batch.


def test_a_function_that_compares_samples_is_refused_before_its_first_update():
    class Coupled(Plain):
        def optimize(self, batch):
            self.compute_gradients(batch)
            if self.progress.step >= 5:
                self.compute_gradients(batch, lambda inputs: torch.pdist(self.model(inputs[0])).sum())
            self.apply_gradients()

    trainer = dt.Trainer(Coupled, accumulate=2)
    with pytest.raises(dt.ConfigError, match="dividing the batch"):
        trainer.train()
    assert trainer.step == 5


def test_a_function_that_reads_what_another_left_of_its_samples_is_refused():
    class Reweighting(Plain):
        def optimize(self, batch):
            self.compute_gradients(batch, self.first)
            self.compute_gradients(batch, self.second)
            self.apply_gradients()

        def first(self, batch):
            losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
            self.losses = losses.detach()
            return losses.mean()

        def second(self, batch):
            return (F.cross_entropy(self.model(batch[0]), batch[1], reduction="none") * self.losses).mean()

    assert dt.train(Reweighting).step == 18
    with pytest.raises(dt.ConfigError, match=r"through self\.losses"):
        dt.train(Reweighting, accumulate=2)


@pytest.mark.parametrize(("settings", "tolerance"), [({"accumulate": 3}, 1e-5), ({"precision": "fp16"}, 1e-2)])
def test_a_tensor_outside_the_optimizer_gets_the_gradient_of_the_batchs_loss(settings, tolerance):
    class Perturbed(Noisy):
        def build_model(self):
            self.delta = torch.zeros(6, requires_grad=True, device=DEVICE)
            return nn.Linear(6, 3)

        def step(self, batch):
            loss = 20 * F.cross_entropy(self.model(batch[0] + self.delta), batch[1])  # which overflows at first
            return dt.Step(loss, count=4 * len(batch[0]))

        def optimize(self, batch):
            for _ in range(2):  # and the gradients add up, as in a plain loop
                self.compute_gradients(batch)

    def gradient(**more):
        (trainer := dt.Trainer(Perturbed, max_steps=1, **more)).train()
        return trainer.estimator.delta.grad

    _, model, batches = set_up(Perturbed)
    x = batches[0][0].requires_grad_()
    (40 * F.cross_entropy(model(x), batches[0][1])).backward()
    torch.testing.assert_close(gradient(**settings), x.grad.sum(0), rtol=tolerance, atol=tolerance)


def test_the_test_of_a_division_leaves_nothing_in_a_functions_closure():
    class Collecting(Plain):
        def optimize(self, batch):
            sizes = []
            self.compute_gradients(batch, lambda inputs: sizes.append(len(inputs[0])) or self.step(inputs))
            assert sum(sizes) in (10, 3), sizes
            self.apply_gradients()

    assert_same(dt.train(Collecting, accumulate=2), dt.train(Plain), 1e-12)


def test_gradient_caching_gives_dropouts_true_gradient_and_counts_each_pass_once():
    class Normed(CachedContrast):
        def build_model(self):
            model = super().build_model()
            model.encode.insert(1, nn.BatchNorm1d(12).double())
            self.sizes = []
            return model

        def step(self, batch):
            self.sizes.append(len(batch[0]))
            return super().step(batch)

    _, model, batches = set_up(Normed)
    model.encode[3].p = 0.3
    passes = [(x, x.roll(1, 1)) for x in batches[0][0].chunk(2)]
    own, other = map(torch.cat, zip(*[tuple(map(model.encode, views)) for views in passes], strict=True))
    labels = batches[0][1]
    logits = model.temperature * F.normalize(own) @ F.normalize(other).T - 0.3 * (labels[:, None] == labels)
    gradients(model, F.cross_entropy(logits, torch.arange(16, device=DEVICE)) + 0.1 * own.square().mean())
    sgd(model.parameters()).step()

    sizes = []
    note = At(1, lambda trainer: sizes.extend(trainer.estimator.sizes))
    assert_same(dt.train(hooked(Normed, note), accumulate=2, dropout=0.3, max_steps=1), model.state_dict(), 1e-12)
    assert sizes == [8, 8]


def test_gradient_caching_keeps_one_passs_activations():
    class Measured(CachedContrast):
        def step(self, batch):
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                return super().step(batch)

    class Saved:
        rows = peak = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            is_hidden_activation = tensor.shape[1:] == (12,) and len(tensor) >= 20
            self.rows = len(tensor) if is_hidden_activation else 0
            Saved.rows += self.rows
            Saved.peak = max(Saved.peak, Saved.rows)

        def __del__(self):
            Saved.rows -= self.rows

    peaks = []
    for accumulate in (1, 8):
        reset = At(2, lambda _: setattr(Saved, "peak", 0))
        dt.train(
            hooked(Measured, reset),
            accumulate=accumulate,
            samples=640,
            batch_size=160,
            max_steps=4,
            validate_ep=0,
            valid_samples=1,
        )
        peaks.append(Saved.peak)
    assert peaks[1] == peaks[0] / 8


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda z, _: F.cross_entropy(z @ dt.gather(z).T, torch.arange(len(z)).to(z.device)),
            "does not know where its own rows",
        ),
        (lambda z, _: dt.gather(z - dt.gather(z).mean(0) * 9).square().mean(), "accumulate would change it"),
        (lambda z, step: (dt.gather(z) if step == 3 else z).square().mean(), "from its first step on"),
    ],
)
def test_what_gradient_caching_cannot_make_exact_is_refused(loss, message):
    class App(Plain):
        def step(self, batch):
            return loss(self.model(batch[0]), self.progress.step)

    with pytest.raises(dt.ConfigError, match=message):
        dt.train(App, accumulate=2)


# The average as a teacher.


def test_the_averaged_model_gives_layers_and_methods_and_leaves_the_student_alone():
    def look(trainer):
        teacher, student = trainer.estimator.averaged_model, trainer.model
        x = torch.ones(2, 6, device=DEVICE)
        before = copy.deepcopy(student.state_dict())
        assert not teacher[0].weight.equal(student[0].weight)
        assert teacher[0](x).equal(F.linear(x, teacher[0].weight, teacher[0].bias))
        assert teacher.eval().forward(x).equal(teacher(x))
        for layer in (next(teacher.children()), dict(teacher.named_modules())["0"], teacher.get_submodule("0")):
            assert layer(x).equal(teacher[0](x))
        assert teacher.requires_grad_(False) and student[0].weight.requires_grad
        with pytest.raises(dt.ConfigError, match="would change the model too"):
            teacher.half()
        assert not teacher(x).requires_grad and student.training
        assert_same(before, student.state_dict())
        looked.append(True)

    looked = []
    assert_same(dt.train(hooked(Noisy, At(9, look)), average="ema"), dt.train(Noisy, average="ema"))
    assert looked


def test_under_autocast_the_teacher_does_not_get_the_students_weights():
    class App(Noisy):
        def step(self, batch):
            step = super().step(batch)
            assert self.averaged_model[0](batch[0]).equal(F.linear(batch[0], *self.averaged_model[0].parameters()))
            return step

    assert dt.train(App, average="ema", precision="bf16").step == 18


# No data set.


def test_without_a_data_set_the_step_gets_none_and_the_run_has_epochs_of_steps():
    class Generated(Plain):
        def build_data(self):
            return None

        def step(self, batch):
            assert batch is None
            x = torch.randn(self.ctx.batch_size, 6, device=self.device).double()
            return F.mse_loss(self.model(x), x[:, :3])

    result = dt.train(Generated, max_steps=50, limit_train=20)
    assert [row["step"] for row in result.history] == [20, 40, 50]
    assert result.history[-1]["train"]["loss"] < result.history[0]["train"]["loss"]
    assert dt.Trainer(Generated, max_steps=1).summary().layers[0].parameters == 123
    with pytest.raises(dt.ConfigError, match="export has no input"):
        dt.Trainer(Generated, model_dir=result.run_dir).export("model.pt2")
    with pytest.raises(dt.ConfigError, match="needs max_steps"):
        dt.train(Generated)
    with pytest.raises(dt.ConfigError, match="accumulate divides"):
        dt.train(Generated, max_steps=5, accumulate=2)


def test_build_curve_knows_the_runs_length():
    class App(Plain):
        def build_curve(self):
            return torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, self.total_steps)

    assert dt.train(App, max_ep=2).history[0]["lr"] == pytest.approx(
        0.025 * (1 + torch.tensor(5 / 12 * torch.pi).cos())
    )
