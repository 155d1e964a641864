"""dt.fit does not train a LightningModule in another way than the module says."""

import pytest
import torch
from torch import nn
from toys import points

import dtrain as dt


class LightningModule(nn.Linear):
    """Stands in for both of Lightning's packages, which are slow to import. Their base has these stubs."""

    def training_step(self, *args): ...

    def configure_optimizers(self): ...


@pytest.mark.parametrize("name", ["training_step", "configure_optimizers"])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile], ids=["plain", "compiled"])
def test_it_is_refused_by_the_method_that_would_be_ignored(name, wrap):
    parent = type("Parent", (LightningModule,), {name: lambda self: None})
    with pytest.raises(dt.ConfigError, match=rf"is a LightningModule, and dt\.fit would ignore its {name}\. Give"):
        dt.fit(wrap(type("Lit", (parent,), {})(6, 3)), points(20))


def test_one_that_says_nothing_of_training_is_a_plain_model():
    assert dt.fit(type("Lit", (LightningModule,), {})(6, 3), points(20), max_ep=1).state == "finished"
