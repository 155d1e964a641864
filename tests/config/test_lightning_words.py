"""What a Lightning user types first gets an error that names dtrain's way."""

import pytest
import torch
from support.commands import exit_status
from torch import nn

import dtrain as dt

pytestmark = pytest.mark.quick


class App(dt.ClassEstimator):
    def build_data(self):
        return dt.data.Data((torch.zeros(4, 2), torch.zeros(4).long()))

    def build_model(self):
        return nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("flag", "meant"),
    [("--devices", "--nproc"), ("--gpus", "--nproc"), ("--max-epochs", "--max_ep"), ("--accelerator", "--device")],
)
def test_a_flag(flag, meant, capsys):
    assert exit_status(App, flag, 2)
    assert f"{flag} is not a setting. Did you mean {meant}?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [("devices", "nproc"), ("accumulate_grad_batches", "multiply that too"), ("callbacks", "no Lightning callback")],
)
def test_a_keyword(keyword, advice):
    with pytest.raises(dt.ConfigError, match=advice):
        dt.Trainer(App, **{keyword: 2})


def test_the_context_may_hold_such_a_name_for_another_purpose():
    with dt.ctx(callbacks=[], strategy="greedy"):
        assert "callbacks" not in dt.Trainer(App).ctx


@pytest.mark.parametrize(
    "form",
    [
        lambda optimizer, scheduler: {"optimizer": optimizer},
        lambda optimizer, scheduler: {"optimizer": optimizer, "lr_scheduler": scheduler},
        lambda optimizer, scheduler: [{"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}}],
        lambda optimizer, scheduler: ([optimizer], [scheduler]),
    ],
)
def test_a_form_of_configure_optimizers(form):
    class Ported(App):
        def build_optimizer(self):
            optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
            return form(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))

    with pytest.raises(dt.ConfigError, match=r"Lightning's .*eturn (only )?the optimizer"):
        dt.train(Ported)
