"""A finished run is known by its loss and by its layers' code and options."""

import copy
import dataclasses
import importlib
import json
import sys
from functools import lru_cache, partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.estimators import Plain, points
from support.hooks import At, hooked
from torch import nn
from torch.nn.utils import prune

import dtrain as dt
from dtrain.state import code
from dtrain.state.code import CodeDigests


def fit(loss=None, model=None, **settings):
    x, y = points(20)
    target = y if loss is None or isinstance(loss, nn.CrossEntropyLoss) else F.one_hot(y, 3).float()
    model = nn.Linear(6, 3) if model is None else model
    return dt.fit(model, (x, target), loss=loss, model_dir="run", **{"max_ep": 1} | settings)


def scaled(scale):
    return lambda output, target: (scale * (output - target)).square().mean()


def with_default(scale):
    def loss(output, target, scale=scale):
        return scale * F.mse_loss(output, target)

    return loss


@dataclasses.dataclass(slots=True)
class Power:
    exponent: float

    def __call__(self, output, target):
        return (output - target).abs().pow(self.exponent).mean()


class Counting(nn.Module):
    def __init__(self, scale=1.0, calls=0):
        super().__init__()
        self.scale, self.calls = scale, calls

    def forward(self, output, target):
        self.calls += 1
        return self.scale * F.mse_loss(output, target)


class Distilling(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.teacher, self.head = nn.Linear(3, 3, bias=False).requires_grad_(False), nn.Linear(3, 3)
        self.teacher.weight.fill_(weight)

    def forward(self, output, target):
        return F.mse_loss(self.head(output), self.teacher(target))


LOSSES = {
    "loss.delta": lambda n: nn.HuberLoss(delta=n),
    "loss.weight": lambda n: nn.CrossEntropyLoss(torch.tensor([1.0, 1, n])),
    r"loss\)": lambda n: partial(F.huber_loss, delta=n),
    "scale in <lambda>": lambda n: scaled(torch.full([3], n)),
    "the defaults of loss": with_default,
    "loss.exponent": Power,
    "loss.scale": Counting,
    "loss.calls": lambda n: Counting(calls=100 * n),
    "loss.teacher": Distilling,
    r"<lambda>\)": lambda n: [lambda a, b: (a - b).abs().mean(), lambda a, b: (a - b).abs().max()][n == 2],
}


@pytest.mark.parametrize("part", LOSSES)
def test_a_finished_run_is_refused_for_another_loss_and_returned_for_an_equal_one(part, capsys):
    first = fit(LOSSES[part](1.0))
    with pytest.raises(dt.ConfigError, match=f"another loss.*changed: {part}"):
        fit(LOSSES[part](2.0))
    assert fit(LOSSES[part](1.0)).history == first.history
    assert "cannot be told" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_loss_is_said_to_be_unknown(capsys):
    for _ in range(2):
        fit(torch.jit.trace(lambda a, b: (a - b).abs().mean(), (torch.ones(1), torch.ones(1))))
    assert capsys.readouterr().err.count("cannot be told: loss is TorchScript") == 1


def test_a_loss_that_counts_may_be_given_again_used_meanwhile_or_made_anew(capsys):
    fit(loss := Counting())
    fit(loss)
    fit(loss, max_ep=2)
    fit(Counting(), max_ep=2)
    assert "Changed" not in "".join(capsys.readouterr())
    loss(torch.ones(1), torch.ones(1))
    fit(loss, max_ep=2)
    assert capsys.readouterr().err.count("loss.calls changes with use") == 1
    loss.scale = 2.0
    with pytest.raises(dt.ConfigError, match=r"changed: loss\.scale\)"):
        fit(loss, max_ep=2)


def test_a_loss_may_hold_the_model_whose_first_weights_differ():
    for _ in range(2):
        model = nn.Linear(6, 3)
        weight = model.weight
        fit(lambda a, b: F.mse_loss(a, b) + model.bias.sum() + weight.sum(), model)  # noqa: B023


def test_a_longer_run_may_have_another_loss_and_says_so(capsys):
    fit(nn.HuberLoss(delta=1))
    fit(nn.HuberLoss(delta=2), max_ep=2)
    assert "Changed since the last start: the loss or the layers (loss.delta)." in capsys.readouterr().out


def test_a_loss_without_source_is_said_to_be_unknown_and_what_it_holds_still_counts(capsys):
    make = eval("lambda scale: lambda a, b: scale * (a - b).abs().mean()", {"__name__": "__main__"})
    fit(make(1))
    assert not capsys.readouterr().err
    fit(make(1))
    assert capsys.readouterr().err.count("the source of <lambda> cannot be found") == 1
    with pytest.raises(dt.ConfigError, match="scale in <lambda>"):
        fit(make(2))


def test_a_run_that_has_no_record_of_its_code_is_not_refused(capsys):
    fit()
    stored = json.loads((path := Path("run/checkpoints/settings.json")).read_text())
    del stored["code"]
    path.write_text(json.dumps(stored | {"details": "0123456789abcdef"}))
    assert fit().state == "finished" and "an earlier dtrain made the run" in capsys.readouterr().err


class Scaling(nn.Linear):
    def __init__(self, scale):
        super().__init__(6, 3)
        self.scale = scale

    def forward(self, x):
        return self.scale * super().forward(x)


def test_an_option_that_a_layer_does_not_print_counts():
    fit(model=Scaling(1))
    fit(model=Scaling(1))
    with pytest.raises(dt.ConfigError, match=r"changed: Scaling\.scale"):
        fit(model=Scaling(2))


def swap(trainer):
    trainer.model[1] = nn.ReLU()


def test_the_layers_are_stored_as_built_and_the_changed_model_may_be_given_again():
    def net():
        return nn.Sequential(nn.Linear(6, 3), nn.Tanh())

    fit(model=(model := net()), hooks=[At(1, swap)])
    assert json.loads(Path("run/checkpoints/settings.json").read_text())["layers"] == ["Linear", "Tanh"]
    for again in (model, net(), copy.deepcopy(model)):
        assert fit(model=again, hooks=[At(1, swap)]).state == "finished"


def thin_out(trainer):
    prune.l1_unstructured(trainer.model[0], "weight", 0.5)


def make_teacher(trainer):
    trainer.estimator.teacher = copy.deepcopy(trainer.model).requires_grad_(False)


def swap_again(trainer):
    trainer.model[1] = nn.GELU()


@pytest.mark.parametrize("change", [swap, thin_out, make_teacher])
def test_a_run_whose_hooks_change_its_modules_is_resumed_and_scored(change):
    def app():
        return hooked(Plain, At(3, change), At(9, swap_again))

    dt.train(app(), model_dir="run", max_ep=1)
    for _ in range(2):
        assert dt.train(app(), model_dir="run", max_ep=2).step == 12
    for step in (6, 12):
        assert "loss" in dt.Trainer(app(), model_dir="run").validate(step)


PROGRAM = """
import functools, torch, helpers
from helpers import Config
SCALE, unused, model = 2, 0, 0

@functools.cache
def cached():
    return 3

class Base:
    margin = 4
    @property
    def shift(self):
        return 5

class Loss(Base):
    @torch.no_grad()
    def __call__(self, x):
        from lazy import late
        model = self.model
        return model(x) * SCALE + cached() + helpers.near(x) + late() + Config().size + (x in {"a", "b", "c"})
"""
FILES = {
    "program": PROGRAM,
    "helpers": "import dataclasses\nnear = lambda x: 6\nfar = lambda x: 7\n"
    "@dataclasses.dataclass\nclass Config:\n    size: int = 8",
    "lazy": "def late():\n    import deeper\n    return 9",
    "deeper": "value = 10",
}


@pytest.fixture
def digests(monkeypatch):
    """Of the program above with an edit, as a new process would import it."""

    def read(old="", new=""):
        folder = Path(f"version{len(list(Path().iterdir()))}")
        folder.mkdir()
        assert old in "".join(FILES.values())
        for name, text in FILES.items():
            (folder / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(folder.absolute())
        found = CodeDigests(user_objects=[])
        found.add_by_attribute("loss", importlib.import_module("program").Loss())
        assert "lazy" not in sys.modules and not found.unknown
        del sys.modules["program"], sys.modules["helpers"]
        return found.digests

    return read


@pytest.mark.parametrize(
    ("old", "new", "parts"),
    [
        ("model = 2,", "model = 1,", ["SCALE"]),
        ("return 3", "return 3.0", ["cached"]),
        ("margin = 4", "margin = 0", ["Base.margin"]),
        ("margin = 4", "margin = 4\n    def more(self): pass", ["Base"]),
        ("return 5", "return 0", ["Base.shift"]),
        ("* SCALE", "/ SCALE", ["Loss.__call__"]),
        ("x: 6", "x: 0", ["<lambda>"]),
        ("int = 8", "int = 0", ["Config.size"]),
        ("return 9", "return 0", ["the module lazy"]),
        ("value = 10", "value = 0", ["the module deeper"]),
        ("2, 0, 0", "2, 1, 1", []),
        ("x: 7", "x: 0", []),
        ("self, x):", 'self, x: int) -> float:  # why\n\n        """What."""', []),
        ("import functools,", "\n\nimport functools,", []),
    ],
)
def test_an_edit_counts_if_the_code_leads_to_it(old, new, parts, digests):
    before, after = digests(), digests(old, new)
    assert code.changed(before, after) == parts and (before == after) == (not parts)


def test_the_digest_of_source_is_the_same_in_every_python_and_process():
    @lru_cache
    def loss(a, b, *rest):
        return [f"{c!r} {b:>4}" for c in a if c in {"x", "y", None}], 1.5

    (found := CodeDigests(user_objects=[])).add("root", loss)
    assert found.digests["loss"] == "889f6294f30135d111c2f6814f0646f3"
