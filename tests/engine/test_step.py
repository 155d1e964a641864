"""A training step equals that of a plain torch loop."""

import pytest
import torch
import torch.nn.functional as F
from support.devices import DEVICE
from support.estimators import Noisy, Plain, Tokens, Weighted, points
from support.hooks import hooked
from support.run_folders import assert_same, events
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dtrain as dt

pytestmark = pytest.mark.quick


def test_a_step_reads_nothing_back():
    class Watch(TorchDispatchMode, dt.Hook):
        reads = steps = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.reads += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

        def pre_step(self, trainer):
            self.__enter__()

        def post_step(self, trainer):
            self.steps += 1
            self.__exit__(None, None, None)

    class Reading(Plain):
        def step(self, batch):
            return (loss := super().step(batch).loss) + 0 * loss.item()

    quiet, loud = Watch(), Watch()
    dt.train(hooked(Plain, quiet), clip_norm=1, accumulate=2, metrics=["f1"])
    dt.train(hooked(Reading, loud))
    assert (quiet.reads, quiet.steps > 18, loud.reads >= 18) == (0, True, True)


def plain_loop(estimator, optimizer, epochs=3, clip=None, autocast=None, **settings):
    """The weights from a loop written by hand, on the batches that dtrain makes."""
    with dt.ctx(**dt.Trainer(estimator, **settings).ctx):
        app = estimator()
        data = app.build_data()
    torch.manual_seed(0)
    model = app.build_model().to(DEVICE)
    optimizer = optimizer(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE, enabled=autocast == torch.float16)
    for epoch in range(epochs):
        for batch in data.train.read(epoch):
            x, y = (tensor.to(DEVICE) for tensor in batch.passes[0][0])
            optimizer.zero_grad()
            with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict()


def sgd(params, fused=None):
    return torch.optim.SGD(params, 0.05, 0.9, fused=fused)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({}, lambda p: sgd(p, fused=True)),
        ({"optim": "adamw", "beta2": 0.9}, lambda p: torch.optim.AdamW(p, 0.05, (0.9, 0.9), fused=True)),
        (
            {"optim": "RMSPROP", "alpha": 0.8, "opt_eps": 0.01},
            lambda p: torch.optim.RMSprop(p, 0.05, 0.8, 0.01, momentum=0.9),
        ),
    ],
)
def test_the_trainer_gives_the_bits_of_a_plain_loop(settings, optimizer):
    assert_same(dt.train(Noisy, **settings), plain_loop(Noisy, optimizer))


@pytest.mark.parametrize("accumulate", [1, 2, 3, 10, 16])
def test_accumulation_and_clipping_give_the_gradient_of_the_joined_batch(accumulate):
    assert_same(dt.train(Plain, accumulate=accumulate, clip_norm=0.3), plain_loop(Plain, sgd, clip=0.3), 1e-12)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_equals_a_plain_loop_with_autocast(precision, dtype):
    expected = plain_loop(Noisy, sgd, clip=0.5, autocast=dtype)
    assert_same(dt.train(Noisy, precision=precision, clip_norm=0.5), expected, 1e-5)
    assert not torch.allclose(expected["0.weight"], plain_loop(Noisy, sgd, clip=0.5)["0.weight"], rtol=0, atol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize("name", sorted(set(dt.optim._CLASSES) - {"sparseadam"}))
def test_every_optimizer_of_torch_lowers_the_loss(name):
    history = dt.train(Plain, optim=name, lr_initial=0.01).history
    assert history[-1]["train"]["loss"] < history[0]["train"]["loss"]


@pytest.mark.medium
@pytest.mark.parametrize("estimator", [Tokens, Weighted])
def test_passes_with_unequal_counts_are_divided_by_the_total(estimator):
    whole, split = dt.train(estimator, lr_initial=0.01), dt.train(estimator, lr_initial=0.01, accumulate=10)
    assert_same(split, whole, 1e-12)
    assert split.history[-1]["train"] == pytest.approx(whole.history[-1]["train"])
    assert split.valid == pytest.approx(whole.valid)


@pytest.mark.parametrize(("samples", "accumulate"), [(21, 1), (23, 2), (22, 5)])
def test_batchnorm_never_gets_a_single_sample(samples, accumulate):
    assert dt.train(Noisy, samples=samples, accumulate=accumulate).state == "finished"


def test_the_default_ignored_label_counts_neither_in_gradients_nor_in_means():
    x, y = points(60, dtype=torch.float64)
    y[torch.arange(60) % 7 < 3] = -100

    def fit(accumulate):
        torch.manual_seed(0)
        return dt.fit(nn.Linear(6, 3).double(), (x, y), (x, y), accumulate=accumulate, batch_size=20, lr_initial=0.1)

    whole, divided = fit(1), fit(10)
    assert_same(whole, divided, 1e-12)
    assert whole.valid["loss"] == pytest.approx(nn.functional.cross_entropy(whole.model.cpu()(x), y).item())
    assert whole.history[-1]["train"] == pytest.approx(divided.history[-1]["train"])


def test_lbfgs_refuses_clipping():
    with pytest.raises(dt.ConfigError, match=r"clip_norm = 1.*cannot be clipped"):
        dt.train(Plain, optim="LBFGS", clip_norm=1)
    with pytest.raises(dt.ConfigError, match="cannot be clipped"):
        dt.train(Plain, optim="LBFGS", schedule=[[1, "set", "clip_norm", 1]])


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_the_gradient_norm_is_that_before_clipping(clip_norm):
    (x, y), model = points(20), nn.Linear(6, 3)
    nn.functional.cross_entropy(model(x), y).backward()
    expected = torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()
    run = dt.fit(model, (x, y), max_ep=3, lr_initial=0, clip_norm=clip_norm)
    assert [message["grad_norm"] for message in events(run, "tb")] == pytest.approx([expected] * 3)
    assert "grad_norm" not in run.history[0]["train"]
