"""What only an accelerator shows: the reads by the host, the memory, and the moving of batches."""

import pytest
import torch
import torch.nn.functional as F
from support import steady_steps
from support.estimators import Noisy, Plain, Tokens, Weighted
from support.hooks import by_hand
from support.memory import Sequences, divisions
from support.repository import app
from support.run_folders import status
from support.second_device import free_memory, peak_memory
from torch import nn
from torch.optim.swa_utils import AveragedModel

import dtrain as dt
from dtrain.data.placement import prefetch

pytestmark = pytest.mark.sim


@pytest.mark.parametrize("device", ["auto", "sim", "sim:0"])
def test_it_is_found_by_its_name_or_by_auto(device):
    assert next(dt.train(Plain, device=device, max_steps=1).model.parameters()).device == torch.device("sim:0")


@pytest.mark.parametrize("estimator", [Noisy, Tokens, Weighted])
@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "clip_norm": 1, "average": "ema", "optim": "AdamW"}])
def test_a_steady_step_reads_nothing_back(estimator, settings):
    with steady_steps.counting_reads() as reads:
        dt.train(estimator, **settings)
    assert reads and not steady_steps.readers(reads)


def test_a_step_that_reads_is_noticed():
    class Reading(Plain):
        def step(self, batch):
            return (loss := super().step(batch).loss) + 0 * loss.item()

    with steady_steps.counting_reads() as reads:
        dt.train(Reading)
    assert steady_steps.readers(reads) == {"Reading": 1}


def plain_loop(model, x, y, batch_size, dtype, ema):
    """Two epochs with their validations, on samples that stay on the host."""
    model.to("sim")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scored = AveragedModel(model) if ema else model
    for _ in range(2):
        for net, trains in ((model.train(), True), (scored, False)):
            for inputs, labels in zip(x.split(batch_size), y.split(batch_size), strict=True):
                if trains:
                    optimizer.zero_grad()
                with torch.set_grad_enabled(trains), torch.autocast("sim", dtype, enabled=dtype is not None):
                    loss = F.cross_entropy(net.train(trains)(inputs.to("sim")), labels.to("sim"))
                if trains:
                    loss.backward()
                    optimizer.step()


MODELS = {
    "wide": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    "resnet": lambda: app("cifar10").ResNet([8, 16], 1, 10),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "average"), [("fp32", "none"), ("bf16", "ema")])
def test_peak_memory_is_the_plain_loops(name, precision, average):
    x, y = torch.randn(96, 3, 16, 16), torch.arange(96) % 10
    dtype = torch.bfloat16 if precision == "bf16" else None
    plain = peak_memory(lambda: plain_loop(MODELS[name](), x, y, 32, dtype, average == "ema"))
    settings = {"batch_size": 32, "max_ep": 2, "optim": "AdamW", "precision": precision, "average": average}

    def fit():
        return dt.fit(MODELS[name](), (x, y), (x, y), **settings, lr_initial=0.001)

    # With memory to spare, it holds both sets, and a block of prepared batches in two layouts.
    assert peak_memory(fit) <= 1.02 * plain + 4 * x.nbytes
    with free_memory(1.02 * plain + 3 * x[:32].nbytes):  # a few batches' inputs stay, as for the worst samples' table
        run = fit()
    assert status(run)["state"] == "finished"
    assert all(passes == 1 for *_, passes in divisions(run))


def test_a_rollback_takes_no_more_memory_than_training():
    x, y = torch.randn(16, 3, 16, 16), torch.arange(16) % 10
    settings = {"batch_size": 4, "max_ep": 3, "optim": "AdamW", "average": "ema", "lr_initial": 0.001}

    def peak(*hooks):
        return peak_memory(lambda: dt.fit(MODELS["wide"](), (x, y), hooks=hooks, **settings))

    assert peak(by_hand(6, "rollback 4")) <= 1.02 * peak()


def test_no_samples_are_on_the_device_while_the_model_is_built():
    class Measuring(Sequences):
        def build_model(self):
            held.append(torch.accelerator.memory_allocated())
            return super().build_model()

    held = []
    peak_memory(lambda: (held.append(torch.accelerator.memory_allocated()), dt.train(Measuring, max_steps=1)))
    assert held[1] <= held[0]


def test_only_dense_tensors_take_the_side_stream():
    dense, sparse = next(prefetch(iter([(torch.eye(2), torch.eye(2).to_sparse())]), torch.device("sim:0")))
    assert (dense.device.type, sparse.device.type) == ("sim", "cpu")
