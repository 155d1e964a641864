"""Channels-last, fused optimizers and compiling may make a run faster, never different or broken."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import At, Noisy, Plain, assert_same, events, hooked, stop_at, weights

import dtrain as dt
from dtrain.model.optimizers import load_optimizer_state, mend_fused


class Convolutional(Plain):
    flatten = staticmethod(lambda x: x.reshape(len(x), -1))

    def build_data(self):
        images = torch.randn(30, 1, 6, 6, generator=torch.Generator().manual_seed(0))
        return dt.data.Data((images, torch.arange(30) % 3), (images[:7], torch.arange(7) % 3))

    def build_model(self):
        self.calls, self.layouts = 0, set()
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Linear(64, 3))

    def forward(self, inputs):
        features = self.model[:3](inputs)
        self.calls += 1
        self.layouts.add("plain" if features.is_contiguous() else "channels-last")
        return self.model[3](self.flatten(features))


class Viewing(Convolutional):
    flatten = staticmethod(lambda x: x.view(-1, 64))


def test_channels_last_reaches_a_one_channel_model_and_the_probe_leaves_no_trace():
    probed = dt.Trainer(Convolutional)
    assert_same(probed.train(), dt.train(Convolutional, data_format="channels_last"))
    assert (probed.estimator.layouts, probed.estimator.calls) == ({"channels-last"}, 3 * (3 + 1))
    assert all(param.is_contiguous() for param in probed.model.parameters())


def test_a_model_that_calls_view_trains_in_the_plain_layout_and_is_told_of_reshape(capsys):
    assert_same(dt.train(Viewing), dt.train(Convolutional, data_format="channels_first"))
    assert "With .reshape it trains faster" in capsys.readouterr().out


class Hooking(Convolutional):
    """The hook is a closure over the estimator."""

    def build_model(self):
        model, self.features = super().build_model(), []
        model[0].register_forward_hook(lambda _, __, output: self.features.append(output.detach().mean()))
        return model

    def step(self, batch):
        return super().step(batch).loss * (1 + self.features.pop(0))


class Reaching(Convolutional):
    def build_model(self):
        model = super().build_model()
        self.forward = lambda x: model[3](model[:3](x).flatten(1))
        return model


@pytest.mark.parametrize("estimator", [Hooking, Reaching])
def test_the_probe_leaves_no_trace_where_a_closure_leads_to_the_model(estimator, capsys):
    probed, out = dt.train(estimator), capsys.readouterr().out
    assert ", channels-last" in out
    assert_same(probed, dt.train(estimator, data_format="channels_last"))


def test_a_probe_that_fails_says_why(capsys):
    class Picky(Convolutional):
        def forward(self, inputs):
            assert self.model[0](inputs).is_contiguous(), "my kernel needs rows"
            return super().forward(inputs)

    dt.train(Picky, max_ep=1)
    assert capsys.readouterr().out.count("raised AssertionError: my kernel needs rows") == 1


def test_the_probe_copies_no_data_and_copes_with_hooks_that_are_objects():
    places = set()

    class Holding(Convolutional):
        def build_data(self):
            self.images = torch.zeros(30, 1, 6, 6)
            return dt.data.Data((self.images, torch.arange(30) % 3))

        def build_model(self):
            nn.utils.spectral_norm((model := super().build_model())[0])
            return model

        def step(self, batch):
            places.add(self.images.data_ptr())
            return super().step(batch)

    (trainer := dt.Trainer(Holding)).train()
    assert (len(places), trainer.estimator.layouts) == (1, {"channels-last"})


def test_a_run_keeps_its_layout_and_its_thread_count():
    dt.train(hooked(Viewing, stop_at(4)), model_dir="run")
    assert_same(dt.train(Convolutional, model_dir="run"), dt.train(Viewing))
    seen = []
    torch.set_num_threads(2)
    try:
        dt.train(
            hooked(Convolutional, At(10, lambda _: seen.append(torch.get_num_threads()))), model_dir="run", max_ep=4
        )
    finally:
        torch.set_num_threads(1)
    assert seen == [1]


def stepped(kind, fused, prepare, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(2, 3, 2, 2)) for _ in range(2)]
    optimizer = kind(params, lr=0.1, fused=fused, **options)
    for step in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        prepare(step, params, optimizer)
        mend_fused(optimizer)
        optimizer.step()
    return dict(enumerate(params))


def strided_gradient(step, params, optimizer):
    params[0].grad = params[0].grad.to(memory_format=torch.channels_last)


def strided_state(step, params, optimizer):
    state = optimizer.state_dict()
    state["state"] = {
        index: {k: v.to(memory_format=torch.channels_last) if v.ndim == 4 else v for k, v in entries.items()}
        for index, entries in state["state"].items()
    }
    fused = optimizer.param_groups[0]["fused"]
    state["param_groups"][0] |= {"lr": 5.0, "fused": None}
    load_optimizer_state(optimizer, state)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["fused"]) == (0.1, fused)


def late_gradient(step, params, optimizer):
    params[1].grad = params[1].grad if step else None


@pytest.mark.parametrize("trouble", [strided_gradient, strided_state, late_gradient])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (torch.optim.Adam, {}),
    ],
)
def test_a_fused_optimizer_equals_the_plain_one(kind, options, trouble):
    assert_same(stepped(kind, True, trouble, **options), stepped(kind, False, trouble, **options), 1e-6)


def test_momentum_starts_at_zero_when_the_scaler_skips_the_first_step():
    class Overflowing(Noisy):
        def step(self, batch):
            return super().step(batch).loss * (1e9 if self.progress.step == 0 else 1)

    buffers = []
    look = At(1, lambda t: buffers.extend(state["momentum_buffer"].clone() for state in t.optimizer.state.values()))
    torch.use_deterministic_algorithms(True)  # which fills uninitialised memory with NaN
    try:
        dt.train(hooked(Overflowing, look), precision="fp16")
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(buffers) == 6
    assert not any(buffer.any() for buffer in buffers)


def test_the_default_optimizer_is_fused_and_copes_with_sparse_gradients():
    dense = dt.fit(nn.Embedding(5, 3), (torch.arange(5), torch.arange(5) % 3), max_ep=1)
    assert torch.load(dense.run_dir / "optimizer_latest.pt")["optimizer_params"]["fused"]
    assert dt.fit(nn.Embedding(5, 3, sparse=True), (torch.arange(5), torch.arange(5) % 3)).state == "finished"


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


def test_a_changing_rate_compiles_nothing_again_and_keys_stay_plain():
    from torch._dynamo.utils import counters

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 3)

        def forward(self, x):
            return self.layer(x)

    graphs = {}

    class Count(dt.Hook):
        def post_step(self, trainer):
            graphs[trainer.step] = counters["stats"]["unique_graphs"]

    before, settings = counters["stats"]["unique_graphs"], {"batch_size": 10, "lr_curve": [["cos", 0, "rest"]]}
    data, models = (torch.randn(40, 6), torch.arange(40) % 3), [Net(), Net()]
    models[1].load_state_dict(models[0].state_dict())
    compiled = dt.fit(models[0], data, hooks=[Count()], compile=True, **settings)
    assert set(graphs.values()) == {before + 1}
    assert len({message["lr"] for message in events(compiled, "tb")}) > 5
    assert_same(compiled, dt.fit(models[1], data, **settings), 1e-6)


def test_saved_keys_have_no_wrapper_at_any_depth():
    class Wrapped(Noisy):
        def build_model(self):
            inner = nn.DataParallel(nn.Sequential(torch.compile(nn.Linear(6, 3), backend="eager")), device_ids=[])
            return torch.compile(nn.Sequential(inner), backend="eager")

    dt.train(hooked(Wrapped, stop_at(4)), model_dir="run")
    assert list(weights("run")) == ["0.0.weight", "0.0.bias"]
    assert_same(dt.train(Wrapped, model_dir="run"), dt.train(Wrapped))
