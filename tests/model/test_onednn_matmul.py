"""Matrix products through oneDNN: a quicker way to the same numbers."""

import copy
import io
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.estimators import Wide
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same
from torch import nn

import dtrain as dt
from dtrain.model import onednn_matmul

ONEDNN = "mkldnn::_linear_pointwise"

pytestmark = pytest.mark.cpu


def calls(function, name):
    """The shapes of the first input of each call to an operator."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    return Counter(tuple(event.input_shapes[0]) for event in profile.events() if event.name == name)


LAYOUTS = {
    "rows": lambda m, n: torch.randn(m, n),
    "columns": lambda m, n: torch.randn(n, m).T,
    "offset": lambda m, n: torch.randn(m + 1, n)[1:],
    "gaps": lambda m, n: torch.randn(m, 2 * n)[:, ::2],
    "repeated": lambda m, n: torch.randn(1, n).expand(m, n),
}


@given(st.tuples(*[st.integers(8, 40)] * 3), *[st.sampled_from(list(LAYOUTS))] * 3, st.sampled_from([1, 0.5]))
def test_a_product_is_torchs_in_any_layout(shape, first, second, third, beta):
    m, k, n = shape
    torch.manual_seed(0)
    left, right, bias = LAYOUTS[first](m, k), LAYOUTS[second](k, n), LAYOUTS[third](m, n)

    def results():
        return [left @ right, *(torch.addmm(b, left, right, beta=beta) for b in (bias, bias[0], bias[0, :1]))]

    with onednn_matmul.through_onednn({shape}):
        found = results()
    torch.testing.assert_close(found, results(), check_stride=True)


def test_second_derivatives_transforms_and_errors_are_as_before():
    layer, x = nn.Linear(9, 10), torch.randn(8, 9, requires_grad=True)

    def results():
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied \(8x9 and 8x10\)"):
            x @ torch.ones(8, 10)
        with pytest.raises(RuntimeError, match="same dtype"):
            layer(x.double())
        return (
            torch.autograd.grad(slope.square().sum(), layer.weight),
            torch.vmap(layer)(x),
            torch.func.jacfwd(layer)(x),
        )

    with onednn_matmul.through_onednn({(8, 9, 10), (8, 10, 9), (10, 8, 9)}):
        assert calls(results, ONEDNN)
        found = results()
    torch.testing.assert_close(found, results())


def test_only_large_products_like_the_first_steps_are_routed_and_only_during_the_run():
    later_full_steps, validations = 2 * 3 - 1, 3
    assert calls(lambda: dt.train(Wide, model_dir="run", valid_samples=100), ONEDNN) == {
        (67, 600): later_full_steps + validations,
        (67, 500): later_full_steps,
        (500, 67): later_full_steps,
    }
    assert calls(dt.Trainer(Wide, model_dir="run").validate, ONEDNN) == {(67, 600): 1}
    assert not calls(lambda: torch.ones(67, 600) @ torch.ones(600, 500), ONEDNN)
    assert not calls(lambda: dt.train(Wide, model_dir="plain", matmul="torch"), ONEDNN)
    assert_same("run", "plain", 1e-5)


class Sifting(Wide):
    """The shapes of its products follow the weights and the batch."""

    def forward(self, x):
        hidden = self.model[:2](x)
        kept = hidden.mean(1) > 0
        return hidden[:, :3].index_put((kept,), self.model[2:](hidden[kept]))


@pytest.mark.parametrize("estimator", [Wide, Sifting])
@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_resumed_run_takes_the_kernels_of_an_unbroken_one(estimator, step):
    def in_two_starts():
        dt.train(hooked(estimator, stop_at(step)), model_dir="run")
        dt.train(estimator, model_dir="run")

    assert calls(in_two_starts, ONEDNN) == calls(lambda: dt.train(estimator, model_dir="unbroken"), ONEDNN)
    assert_same("run", "unbroken")


def test_a_batch_that_is_cut_anew_is_looked_at_anew():
    dt.train(hooked(Wide, stop_at(3)), model_dir="run")
    assert (33, 600) in calls(lambda: dt.train(Wide, model_dir="run", accumulate=2), ONEDNN)


def stack():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Sequential(*second), nn.AdaptiveAvgPool2d(1), nn.Flatten())


IMAGES = torch.randn(20, 1, 14, 14, generator=torch.Generator().manual_seed(0))
DATA = IMAGES, torch.arange(20) % 3


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        copy.deepcopy,
        pickled,
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda model: torch.jit.trace(model, IMAGES),
        lambda model: torch.compile(model, backend="eager", fullgraph=True),
        lambda model: torch.export.export(model, (IMAGES,)).module(),
    ],
)
def test_a_hook_can_copy_save_and_trace_the_model(convert):
    outputs = []
    dt.fit(
        stack(), DATA, max_ep=1, hooks=[At(1, lambda t: outputs.extend([convert(t.model)(IMAGES), t.model(IMAGES)]))]
    )
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("owner", "name"), [(torch.library, "_scoped_library"), (torch.cpu, "get_capabilities")])
def test_training_goes_on_with_torchs_own_kernels_if_its_private_names_are_gone(owner, name, monkeypatch):
    expected = dt.train(Wide, matmul="torch")
    monkeypatch.delattr(owner, name)
    assert_same(dt.train(Wide), expected)
