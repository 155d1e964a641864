import pytest
import torch
from support.programs import PROGRAMS, Contrastive, Detection, Pinn, Tbptt, WarmedVae
from support.run_folders import assert_same

import dtrain as dt
from dtrain.utils import seeding

each = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


@each
def test_it_equals_its_plain_loop_and_resumes_to_the_same_bits(program):
    with seeding.fork_rng():
        seeding.seed(0)
        expected = PROGRAMS[program]().state_dict()
    assert_same(dt.train(program), expected)
    for _ in range(3):
        resumed = dt.train(program, model_dir="run", schedule=[["2 steps", "stop"], ["7 steps", "stop"]])
    assert_same(resumed, expected)


@each
def test_it_passes_the_check(program):
    report = dt.Trainer(program).check()
    assert report, str(report)


def test_metrics_alone_pick_the_best():
    assert (
        dt.train(Detection, model_dir="run").best["box/map"]
        == dt.Trainer(Detection, model_dir="run").validate()["box/map"]
        > 0
    )
    history = (run := dt.train(Pinn)).history
    assert run.best == {"mae": min(row["valid"]["mae"] for row in history)}


class Ungathered(Contrastive):
    def step(self, batch):
        left, right = self.model(*batch)
        return torch.nn.functional.cross_entropy(left @ right.T + 1e-3 * torch.randn(1), torch.arange(len(left)))


ACCUMULATING = [{"accumulate": 2}, {"schedule": [[1, "set", "accumulate", 2]]}]


def test_accumulate_is_refused_where_it_would_change_the_loss_also_as_a_command():
    for settings in ACCUMULATING:
        with pytest.raises(dt.ConfigError, match="and of their parts"):
            dt.train(Ungathered, **settings)
    assert dt.train(Ungathered, accumulate=2, allow_coupling=True).state == "finished"


@pytest.mark.parametrize("settings", ACCUMULATING)
def test_a_gathered_loss_takes_accumulate_also_as_a_command(settings):
    assert_same(dt.train(Contrastive, **settings), dt.train(Contrastive), 1e-9)


def test_accumulate_is_refused_for_a_carried_state_and_not_for_a_random_step():
    with pytest.raises(dt.ConfigError, match=r"through self\.hidden"):
        dt.train(Tbptt, accumulate=2)
    for program in (WarmedVae, Pinn):
        assert dt.train(program, accumulate=2).state == "finished"
