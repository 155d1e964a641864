"""Channels-last may make a run faster, never different or broken."""

import pytest
import torch
from support.estimators import Plain
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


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


@pytest.mark.medium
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


@pytest.mark.medium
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
