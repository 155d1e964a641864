"""Which steps may be divided, as the rehearsals tell."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.devices import DEVICE
from support.estimators import Noisy, Plain, points
from support.hooks import hooked, stop_at
from support.run_folders import assert_same, checkpoints
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dtrain as dt
from dtrain.cluster.local import Cluster
from dtrain.probes.division import DivisionGuard


class NoisyPairs(Plain):
    def step(self, batch):
        left, right = (F.normalize(self.model(batch[0] + torch.randn_like(batch[0]))) for _ in range(2))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))


class NamedPairs(NoisyPairs):
    def build_data(self):
        return dt.data.Data([(row, f"id{number}") for number, row in enumerate(points(40, 0, torch.float64)[0])])


class Uncounted(Plain):
    """At first all its samples have the same loss, as a new language model's tokens have."""

    def step(self, batch):
        scores = F.dropout(self.model(batch[0]), 0.1, self.model.training)
        return F.cross_entropy(scores - scores.detach(), batch[1], ignore_index=0)


class Queue(Plain):
    def build_model(self):
        model = super().build_model()
        self.key = copy.deepcopy(model).requires_grad_(False)
        model.register_buffer("queue", torch.randn(20, 3, dtype=torch.float64))
        return model

    def step(self, batch):
        loss = (self.model(batch[0]) @ self.model.queue.T).logsumexp(1).mean()
        if self.model.training:
            for param, key in zip(self.model.parameters(), self.key.parameters(), strict=True):
                key.data.mul_(0.9).add_(param.data, alpha=0.2)
            self.model.queue = torch.cat([self.key(batch[0]), self.model.queue])[:20]
        return loss


class Forcing(Plain):
    ratio = 1.0

    def step(self, batch):
        self.ratio *= 0.9 if self.model.training else 1
        return super().step(batch).loss * (self.ratio + random.random())


class Drawing(Plain):
    """Random in every way, with each sample on its own."""

    def build_model(self):
        return nn.Sequential(nn.Dropout(), nn.BatchNorm1d(6), nn.AlphaDropout(), *super().build_model()).double()

    def step(self, batch):
        inputs = torch.distributions.Normal(batch[0], 1).sample() * torch.randint(
            1, 9, (len(batch[0]), 1), device=DEVICE
        )
        return F.cross_entropy(F.gumbel_softmax(self.model(inputs * torch.rand_like(inputs))), batch[1])


class DrawingInNumpy(Drawing):
    def step(self, batch):
        return super().step((batch[0] + torch.from_numpy(np.random.randn(*batch[0].shape)).to(DEVICE), batch[1]))


class Diffusing(Plain):
    """Its generators are its own, and one lies in an object."""

    def build_model(self):
        self.levels, self.noise = np.random.default_rng(0), SimpleNamespace(generator=torch.Generator())
        return super().build_model()

    def step(self, batch):
        level = torch.from_numpy(self.levels.uniform(0, 9, (len(batch[0]), 1))).to(DEVICE)
        noise = torch.randn(batch[0].shape, generator=self.noise.generator).to(DEVICE)
        return (self.model(batch[0] + level * noise) - level).square().mean()


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (NoisyPairs, "and of their parts"),
        (NamedPairs, "and of their parts"),
        (Uncounted, "with a gradient that is"),
        (Queue, "through self.model.queue"),
        (Forcing, "through self.ratio"),
    ],
)
def test_accumulate_is_refused(app, cause, seed):
    with pytest.raises(dt.ConfigError, match=cause):
        dt.train(app, accumulate=2, batch_size=16, random_seed=seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("app", [Drawing, DrawingInNumpy, Diffusing])
def test_a_random_step_is_not_refused(app, seed):
    assert dt.train(app, accumulate=2, max_ep=1, random_seed=seed).state == "finished"


def test_own_generators_pass_the_check_and_draw_the_same_in_each_validation():
    assert dt.Trainer(Diffusing).check()
    trainer = dt.Trainer(Diffusing, lr_initial=0)
    history = trainer.train().history
    assert {row["valid"]["loss"] for row in history} == {trainer.validate()["loss"]}
    assert len({row["train"]["loss"] for row in history}) == 3
    assert_same(dt.train(Diffusing), dt.train(Diffusing, validate_ep=0))


@pytest.mark.parametrize(("app", "refused"), [(Queue, True), (Forcing, False)])
def test_ranks_are_refused_a_state_that_is_made_from_their_samples_and_a_rehearsal_leaves_no_trace(app, refused):
    class Rehearsing(dt.Hook):
        def pre_step(self, trainer):
            if trainer.phase == "train" and trainer.step == 3:
                refusals.append(DivisionGuard(trainer.estimator, Cluster()).examine(1, 1).refusal(ranks=2, passes=1))

    refusals = []
    assert_same(dt.train(hooked(app, Rehearsing())), dt.train(app))
    assert ["each rank would keep another" in refusal for refusal in refusals] == [refused]


def test_the_rounding_of_frozen_16_bit_weights_is_not_taken_for_coupling():
    class Rounding(torch.autograd.Function):
        """As a GPU's kernels for 16 bits, which differ with the size of the batch."""

        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * (1 + len(grad) / 500))

    class Adapted(Plain):
        def build_model(self):
            self.base = torch.nn.Linear(2, 2).bfloat16().requires_grad_(False)
            return super().build_model()

        def forward(self, inputs):
            return Rounding.apply(self.model(inputs))

    assert dt.train(Adapted, accumulate=2, max_ep=1).state == "finished"


# The parts are made from the samples.

X, Y = points(48, 0, torch.float64)


def contrast(scores):
    return F.cross_entropy(scores @ scores.T, torch.arange(len(scores), device=scores.device))


class Flowing(IterableDataset):
    def __iter__(self):
        return iter(X)


FORMS = {  # the data's arguments, and how a batch gives its rows
    "square": ({"train": X, "batch_size": 12}, lambda batch: batch),
    "with a number": ({"train": list(X), "collate": lambda rows: (torch.stack(rows), len(rows))}, lambda b: b[0]),
    "time first": ({"train": list(X), "collate": lambda rows: torch.stack(rows, 1)}, lambda batch: batch.T),
    "a list": ({"train": list(X), "collate": list}, torch.stack),
    "an object": ({"train": list(X), "collate": lambda rows: SimpleNamespace(x=torch.stack(rows))}, lambda b: b.x),
    "a stream": ({"train": Flowing()}, lambda batch: batch),
    "a sampler": ({"train": DataLoader(list(X), batch_sampler=torch.arange(48).view(6, 8).tolist())}, lambda b: b),
    "two in a pass": ({"train": X, "batch_size": 4}, lambda batch: batch),
    "one in a pass": ({"train": X, "batch_size": 2}, lambda batch: batch),
}


def on_data(arguments, loss):
    class App(Plain):
        def build_data(self):
            return dt.data.Data(**arguments)

        def step(self, batch):
            return loss(self, batch)

    return App


@pytest.mark.parametrize(("arguments", "rows"), FORMS.values(), ids=FORMS)
def test_a_batch_of_any_form_is_tested(arguments, rows, capsys):
    with pytest.raises(dt.ConfigError, match="and of their parts"):
        dt.train(on_data(arguments, lambda app, batch: contrast(app.model(rows(batch).to(DEVICE)))), accumulate=2)
    plain = on_data(arguments, lambda app, batch: app.model(rows(batch).to(DEVICE)).square().mean())
    assert_same(dt.train(plain, accumulate=2, max_steps=5), dt.train(plain, max_steps=5), 1e-12)
    assert "not tested" not in capsys.readouterr().err


@pytest.mark.quick
def test_padding_that_reaches_the_loss_is_refused():
    data = {"train": [X[n : n + 1 + n % 7] for n in range(40)], "collate": lambda rows: pad_sequence(rows, True)}
    with pytest.raises(dt.ConfigError, match="If padding reaches it"):
        dt.train(on_data(data, lambda app, batch: app.model(batch.mean(1)).square().mean()), accumulate=2)


class Masking:
    def __init__(self, draw):
        self.draw, self.generator = draw, np.random.default_rng(0)

    def __call__(self, rows):
        return torch.stack(rows) * torch.as_tensor(self.draw(self, (len(rows), 6)) < 0.7)


@pytest.mark.parametrize(
    "draw",
    [lambda _, size: torch.rand(size), lambda _, size: np.random.rand(*size), lambda own, n: own.generator.random(n)],
)
def test_a_random_collate_or_transform_is_not_taken_for_coupling(draw):
    def run(**settings):
        data = {"train": list(X), "collate": Masking(draw), "transform": lambda row: row + random.random()}
        return dt.train(on_data(data, lambda app, batch: app.model(batch).square().mean()), accumulate=2, **settings)

    assert_same(run(), run(allow_coupling=True))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_rehearsal_is_three_calls_of_no_more_than_a_real_pass_in_the_runs_precision(precision):
    calls = []

    class Watched(Noisy):
        def step(self, batch):
            calls.append((self.progress.step, len(batch[0]), torch.is_autocast_enabled(DEVICE)))
            return super().step(batch)

    dt.train(Watched, samples=64, valid_samples=4, batch_size=32, accumulate=4, precision=precision)
    assert [size for step, size, _ in calls if step == 0] == [8, 3, 5] + [8] * 4
    assert max(size for _, size, _ in calls) == 8
    assert {autocast for *_, autocast in calls} == {precision == "bf16"}


@pytest.mark.parametrize("fails_in_full_precision", [False, True])
def test_coupling_is_found_under_autocast(fails_in_full_precision):
    class Pairs(Noisy):
        def step(self, batch):
            if fails_in_full_precision and not torch.is_autocast_enabled(DEVICE):
                raise torch.OutOfMemoryError
            return contrast(self.model(batch[0]))

    with pytest.raises(dt.ConfigError, match="and of their parts"):
        dt.train(Pairs, accumulate=2, precision="bf16")


def test_batchnorm_that_the_step_puts_in_training_mode_is_not_refused_and_the_header_names_it(capsys):
    class Switching(Noisy):
        def step(self, batch):
            self.model.train(torch.is_grad_enabled())
            return super().step(batch)

    dt.train(Switching, max_ep=1)
    assert "BatchNorm" not in capsys.readouterr().out
    dt.train(Switching, max_ep=1, accumulate=2)
    assert "BatchNorm by pass" in capsys.readouterr().out


# What cannot be tested is said.


class FixedSize(Plain):
    def step(self, batch):
        return self.model(batch[0].view(5, 6)).square().mean()

    def valid_step(self, batch):
        return super().step(batch)


class Consuming(Plain):
    def build_model(self):
        self.gains = (1 + 1 / n for n in range(1, 999))
        return super().build_model()

    def step(self, batch):
        return super().step(batch).loss * next(self.gains)


class Batched(Plain):
    def build_data(self):
        return dt.data.Data(dt.data.Batches(list(zip(X.split(6), Y.split(6), strict=True))))


@pytest.mark.parametrize(
    ("app", "cause"),
    [
        (FixedSize, "raised RuntimeError: shape '[5, 6]' is invalid"),
        (Consuming, "self.gains is an iterator"),
        (Batched, "the data makes its own batches"),
    ],
)
def test_what_is_not_tested_is_said_once_and_leaves_no_trace(app, cause, capsys):
    with dt.ctx(accumulate=2, samples=50):
        run, out = dt.train(app), capsys.readouterr().err
        assert (out.count("not tested"), cause in out) == (1, True)
        assert_same(run, dt.train(app, allow_coupling=True))


def test_a_step_that_needs_what_a_hook_sets_is_tested_once_it_has(capsys):
    class Sets(dt.Hook):
        def pre_step(self, trainer):
            trainer.estimator.gain = 1

    class Needy(Plain):
        def step(self, batch):
            return contrast(self.model(batch[0])) * self.gain

    with pytest.raises(dt.ConfigError, match=r"after step 1 .* of their parts"):
        dt.train(hooked(Needy, Sets()), accumulate=2)
    assert "not tested" not in capsys.readouterr().err


# Tests in mid-run.


class Warming(Plain):
    def step(self, batch):
        return super().step(batch).loss + (self.progress.step > 6) * contrast(self.model(batch[0]))


def test_a_term_that_sets_in_later_is_found_at_one_step_however_the_run_is_resumed():
    dt.train(hooked(Warming, stop_at(3)), accumulate=2, model_dir="run")
    for folder in ("run", "unbroken"):
        with pytest.raises(dt.ConfigError, match=r"after step 8 .* of their parts"):
            dt.train(Warming, accumulate=2, model_dir=folder)
        assert checkpoints(folder)[-1] == 8
    assert dt.train(Warming, accumulate=1, model_dir="run").state == "finished"
    (division,) = (finding for finding in dt.Trainer(Warming).check().findings if finding.name == "division")
    assert (division.passed, division.detail[:13]) == (False, "As at step 17")


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_class_weights_are_found_although_their_class_is_rare(seed):
    def loss(app, batch):
        return F.cross_entropy(app.model(batch[0]), batch[1], batch[0].new_tensor([1, 1, 20]))

    labels = torch.where(torch.arange(48) == 7, 2, Y % 2)
    with pytest.raises(dt.ConfigError, match="with class weights"):
        dt.train(on_data({"train": (X, labels)}, loss), accumulate=2, batch_size=12, random_seed=seed)


COUNTERS = {  # how one is made, and moved on
    "number": (lambda app: vars(app).update(n=0), lambda app: vars(app).update(n=app.n + 1) or app.n),
    "in a dict": (lambda app: vars(app).update(n={"a": 0.0}), lambda app: app.n.update(a=app.n["a"] + 1) or app.n["a"]),
    "in place": (lambda app: vars(app).update(n=torch.zeros(())), lambda app: int(app.n.add_(1))),
    "replaced": (lambda app: vars(app).update(n=torch.tensor(0)), lambda app: vars(app).update(n=app.n + 1) or app.n),
}


def counting(make, count, gain):
    class Counting(Plain):
        def build_model(self):
            make(self)
            return super().build_model()

        def step(self, batch):
            return super().step(batch).loss * gain(count(self))

    return Counting


@pytest.mark.parametrize("counter", COUNTERS.values(), ids=COUNTERS)
def test_a_counter_is_refused_at_the_start_if_it_ever_matters(counter):
    for gain in (lambda n: 1 + (n > 500), lambda n: 1 + (n % 16 == 0)):
        with pytest.raises(dt.ConfigError, match=r"^Each call .* through self\.n"):
            dt.train(counting(*counter, gain), accumulate=2)
    assert_same(dt.train(counting(*counter, lambda _: 1), accumulate=2), dt.train(Plain), 1e-12)


def test_what_one_optimizers_call_leaves_for_the_next_is_refused():
    class Handing(Plain):
        def build_optimizer(self):
            return {name: dt.optim.build(self.model[i], self.ctx) for name, i in (("first", 0), ("second", 2))}

        def step(self, batch, name):
            if name == "first":
                self.size = self.model(batch[0]).detach().square().mean()
            return super().step(batch).loss * self.size

    with pytest.raises(dt.ConfigError, match=r"through self\.size"):
        dt.train(Handing, accumulate=2)


class Logged(Dataset):
    """A set that notes how often a step has seen each sample, and gives other samples for it."""

    def __init__(self):
        self.seen = torch.zeros(48)

    def __len__(self):
        return 48

    def __getitem__(self, row):
        return X[row] + self.seen[row] / 10, Y[row], row


class Meddling(Noisy):
    """It changes all that a step can, and its loss depends on none of that at once."""

    def build_data(self):
        return dt.data.Data(Logged(), transform=lambda x: x.float() + torch.randn(6))

    def build_model(self):
        model = super().build_model()
        self.teacher, self.log, self.generator = copy.deepcopy(model).requires_grad_(False), [], random.Random(0)
        self.shift = torch.zeros(6, requires_grad=True, device=DEVICE)
        return model

    def step(self, batch):
        self.data.train.dataset.seen[batch[2].cpu()] += 1
        self.optimizer.param_groups[0]["weight_decay"] += 1e-3
        self.teacher[0].weight.data.mul_(0.9)
        self.teacher[4].weight.data = self.teacher[4].weight + 1
        self.log.append((self.generator.random(), random.random(), np.random.rand()))
        return super().step((batch[0].add_(1) + self.shift, batch[1]))


def test_the_tests_in_mid_run_leave_no_trace(capsys):
    def run(**settings):
        (trainer := dt.Trainer(Meddling, accumulate=2, **settings)).train()
        app = trainer.estimator
        return app.model.state_dict(), app.teacher.state_dict(), app.log, app.shift.grad, app.data.train.dataset.seen

    torch.testing.assert_close(run(), run(allow_coupling=True), rtol=0, atol=0)
    assert "not tested" not in capsys.readouterr().err


def test_nor_do_they_change_a_set_that_the_step_reaches_by_a_closure():
    samples = Logged()

    def step(self, batch):
        samples.seen[batch[2].cpu()] += 1
        return Plain.step(self, batch[:2])

    dt.train(type("App", (on_data({"train": samples}, None),), {"step": step}), accumulate=2)
    assert samples.seen.tolist() == [3] * 48


@pytest.mark.quick
def test_the_hooks_of_a_run_see_no_rehearsal():
    class Watching(dt.Hook):
        def begin(self, trainer):
            self.passes, self.gradients, self.accumulated = 0, [], []
            trainer.model.register_forward_hook(self.count)
            trainer.model[0].weight.register_hook(self.gradients.append)
            trainer.model[0].weight.register_post_accumulate_grad_hook(lambda _: self.accumulated.append(1))

        def count(self, model, *_):
            self.passes += model.training

    dt.train(hooked(Plain, hook := Watching()), accumulate=2, samples=60)
    assert hook.passes == len(hook.gradients) == len(hook.accumulated) == 2 * 18


def test_opacus_is_not_divided():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    class Private(Plain):
        def build_optimizer(self):
            GradSampleModule(self.model)
            sgd = torch.optim.SGD(self.model.parameters(), 0.1)
            return DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=1, expected_batch_size=10)

    with pytest.raises(dt.ConfigError, match="Opacus"):
        dt.train(Private, accumulate=2)
