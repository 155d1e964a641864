"""`Hook.post_save` hears of each checkpoint once it is whole."""

import pytest
import torch
from support.estimators import Noisy
from support.hooks import At, hooked, stop_at
from support.run_folders import assert_same, weights

import dtrain as dt

pytestmark = pytest.mark.quick


class Reader(dt.Hook):
    transient = ("calls",)

    def __init__(self):
        self.calls = []

    def post_save(self, trainer, path):
        self.calls.append((path.name, dt.read_weights(path)))
        torch.rand(1)

    def end(self, trainer):
        self.calls.append(("end", None))


def test_it_is_called_for_each_checkpoint_before_that_is_pruned_and_leaves_the_run_as_it_is():
    reader = Reader()
    dt.train(hooked(Noisy, reader, stop_at(8)), model_dir="run", keep=1, max_ep=4)
    result = dt.train(hooked(Noisy, reader, stop_at(8)), model_dir="run")
    names = [name.removeprefix("step-").lstrip("0") for name, _ in reader.calls]
    assert names == ["6", "8", "end", "12", "18", "24", "end"]
    assert_same(reader.calls[-2][1], weights(result))
    assert_same(result, dt.train(Noisy, max_ep=4))


def test_a_hook_whose_command_leads_to_it_keeps_its_own_view():
    def steer(trainer):
        before = dict(trainer.metrics)
        trainer.command("lr", 0.01)
        assert trainer.metrics == before

    reader = Reader()
    dt.train(hooked(Noisy, reader, At(7, steer), At(8, steer)), max_ep=2)
    assert "step-00000006" in dict(reader.calls)


def test_a_hooks_own_method_or_attribute_of_that_name_is_left_alone():
    class OwnMethod(dt.Hook):
        def post_save(self, trainer):
            raise AssertionError

        def post_saved(self):
            raise AssertionError

    class OwnAttribute(dt.Hook):
        post_save = True

    assert dt.train(hooked(Noisy, OwnMethod(), OwnAttribute()), max_ep=1).state == "finished"
