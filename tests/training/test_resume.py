import errno
import json
import os
import random
import shutil
import signal
from collections import deque
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from toys import (
    At,
    Interrupt,
    Noisy,
    Plain,
    Rates,
    assert_same,
    checkpoints,
    events,
    exit_status,
    hooked,
    points,
    start,
    status,
    stop_at,
    weights,
)  # fmt: skip
from waiting import wait_for

import dtrain as dt


def shake(x):
    return x + 0.1 * torch.randn(6) * np.random.rand() * random.random()


class Loaded(Noisy):
    """A Dataset with a per-sample transform, and a step that draws from every global stream."""

    def build_data(self):
        return dt.data.Data(list(zip(*points(self.ctx.samples), strict=True)), points(21, 1), transform=shake)

    def forward(self, inputs):
        return self.model(shake(inputs))

    def build_hooks(self):
        return [dt.Plateau(patience=1, factor=0.5, threshold=0.3)]


SETTINGS = {"optim": "AdamW", "lr_curve": [["warmup", 0.5], ["cos", 0, "rest"]], "validate_steps": 4}


@pytest.mark.parametrize(
    ("estimator", "settings"),
    [(Noisy, {}), (Loaded, SETTINGS), (Noisy, {"precision": "fp16", "accumulate": 2, "average": "ema"})],
    ids=["tensors", "dataset", "fp16 and ema"],
)
def test_a_run_stopped_at_every_step_ends_as_the_unbroken_one(estimator, settings):
    unbroken = dt.train(estimator, **settings)
    for step in range(1, 18):
        assert dt.train(hooked(estimator, stop_at(step)), model_dir="run", **settings).step == step
    resumed = dt.train(estimator, model_dir="run")
    assert_same(resumed, unbroken)
    assert [(m["s"], m["loss"]) for m in events(resumed, "tm")] == [(m["s"], m["loss"]) for m in events(unbroken, "tm")]
    assert [row["train"] for row in resumed.history] == [pytest.approx(row["train"]) for row in unbroken.history]
    assert resumed.best == unbroken.best


def test_loader_workers_leave_the_programs_own_handler_of_sigchld():
    before = signal.signal(signal.SIGCHLD, own := lambda *_: None)
    try:
        dt.train(Loaded, num_workers=1)
    finally:
        assert signal.signal(signal.SIGCHLD, before) is own


def test_loader_workers_change_nothing():
    dt.train(hooked(Loaded, stop_at(8)), model_dir="run", num_workers=2)
    assert_same(dt.train(Loaded, model_dir="run", num_workers=1), dt.train(Loaded))


def test_a_run_cut_at_max_steps_and_extended_ends_as_the_unbroken_one():
    dt.train(Loaded, model_dir="run", max_steps=8)
    assert_same(dt.train(Loaded, model_dir="run", max_steps=18), dt.train(Loaded))


def test_a_signal_in_mid_validation_neither_loses_nor_repeats_it():
    with pytest.raises(KeyboardInterrupt):
        dt.train(hooked(Loaded, Interrupt(12)), model_dir="run", valid_size=2)
    assert [m["s"] for m in events("run", "tm")] == [6]
    assert_same(dt.train(Loaded, model_dir="run"), dt.train(Loaded, valid_size=2))
    assert [m["s"] for m in events("run", "tm")] == [6, 12, 18]
    assert checkpoints("run") == [6, 12, 18]


def test_ctrl_c_saves_and_then_ends_a_sweep():
    reached = []
    with pytest.raises(KeyboardInterrupt):
        for rate in (0.1, 0.2):
            reached.append(rate)
            dt.train(hooked(Noisy, At(8, lambda _: signal.raise_signal(signal.SIGINT))), model_dir="run")
    assert (reached, checkpoints("run")[-1], status("run")["state"]) == ([0.1], 8, "stopped")


def test_a_second_ctrl_c_ends_at_once():
    twice = At(8, lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert exit_status(hooked(Noisy, twice), "--model_dir", "run") == 75
    assert checkpoints("run") == [6]


APP = """
import dtrain as dt, toys
class App(toys.Noisy):
    def build_data(self):
        return dt.data.Data(list(zip(*toys.points(53))), toys.points(21, 1))
dt.main(App)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_a_signal_to_the_whole_process_group_leaves_a_run_that_resumes(number):
    Path("app.py").write_text(APP)
    app = start("app.py", "--model_dir=run", "--max_ep=100000", "--num_workers=2", start_new_session=True)
    wait_for(lambda: len(checkpoints("run")) > 1)
    workers = wait_for(lambda: len(children := psutil.Process(app.pid).children()) == 2 and children)
    os.killpg(app.pid, number)
    output = app.communicate()[0]
    if number != signal.SIGKILL:
        assert (app.returncode, checkpoints("run")[-1]) == (75, status("run")["step"]), output
        assert "To resume: python app.py" in output
        assert "Traceback" not in output
        assert not any(worker.is_running() for worker in workers)

    class App(Noisy):
        def build_data(self):
            return dt.data.Data(list(zip(*points(53), strict=True)), points(21, 1))

    steps = checkpoints("run")[-1] + 7
    assert_same(dt.train(App, model_dir="run", max_steps=steps, num_workers=0), dt.train(App, max_steps=steps))


@pytest.mark.parametrize(
    ("change", "rates"),
    [({"lr_initial": 0.02}, [0.02] * 4), ({"lr_curve": [["*", 0.5, "10 steps", 1]]}, [0.05, 0.05, 0.025, 0.025])],
)
def test_a_new_rate_holds_on_resume_and_the_optimizers_state_is_kept(change, rates):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    seen = Rates()
    resumed = dt.train(hooked(Noisy, seen), model_dir="run", max_ep=2, **change)
    assert list(seen.seen.values()) == rates
    scheduled = [[f"{step} steps", "lr", rate] for step, rate in seen.seen.items()]
    assert_same(resumed, dt.train(Noisy, max_ep=2, schedule=scheduled))


@pytest.mark.parametrize("change", [{"batch_size": 5}, {"optim": "Adam"}, {"random_seed": 1}, {"samples": 60}])
def test_a_change_that_a_run_cannot_take_is_refused_with_the_reason(change):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    with pytest.raises(dt.ConfigError, match=r"the run in run ha.* start a new run"):
        dt.train(Noisy, model_dir="run", **change)
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


def test_data_whose_labels_have_changed_their_meaning_is_refused():
    def labelled(*classes):
        return type("Named", (Noisy,), {"build_data": lambda _: dt.data.Data(points(9), about={"classes": classes})})

    dt.train(labelled("a", "b", "c"), model_dir="run")
    with pytest.raises(dt.ConfigError, match="The data has other classes than the run was trained with"):
        dt.train(labelled("a", "c", "d"), model_dir="run", max_ep=4)


def test_another_model_is_refused():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    with pytest.raises(dt.ConfigError, match="does not fit the run's checkpoint"):
        dt.train(Plain, model_dir="run")


def test_a_finished_run_says_so_and_changes_nothing_unless_it_is_extended(capsys):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file() and path.name != ".lock"}

    first, before = dt.train(Noisy, model_dir="run"), contents()
    again = dt.train(Noisy, model_dir="run")
    assert "This run is finished" in capsys.readouterr().out
    assert (again.state, again.best, again.history) == ("finished", first.best, first.history)
    assert_same(again.model.state_dict(), first.model.state_dict())
    with pytest.raises(dt.ConfigError, match="the run is finished"):
        dt.train(Noisy, model_dir="run", lr_initial=0.5)
    assert contents() == before
    assert_same(dt.train(Noisy, model_dir="run", max_ep=5), dt.train(Noisy, max_ep=5))


def test_the_run_folder_has_the_stated_files_and_its_config_repeats_the_run():
    run = dt.train(Noisy, max_ep=5, keep=2, tag="a/b $1", best_metric="top1", best_mode="min", own={"Key": [1, "${x}"]})
    assert run.run_dir.parent == Path("runs")
    assert checkpoints(run) == [6, 12, 24, 30]
    for which in ("latest", "best"):
        for name in ("model", "optimizer"):
            assert (path := run.run_dir / f"{name}_{which}.pt").is_symlink()
            assert set(torch.load(path, weights_only=True)) == {f"{name}_state_dict", f"{name}_params"}
    assert status(run).keys() >= {"state", "step", "epoch", "lr", "eta", "valid", "best"}
    again = dt.Trainer(Noisy, run.run_dir / "config.ini")
    assert_same(again.train(), run)
    assert (again.run_dir != run.run_dir, again.ctx.tag, again.ctx.own) == (True, "a/b $1", {"Key": [1, "${x}"]})


def test_the_checkpoints_folder_alone_resumes_a_run():
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run", lr_initial=0.02)
    shutil.copytree("run/checkpoints", "moved/checkpoints")
    assert_same(dt.train(Noisy, model_dir="moved"), dt.train(Noisy, lr_initial=0.02))


def test_a_hooks_state_comes_back_as_it_was_and_one_that_cannot_be_saved_is_named_at_once():
    class Keeper(dt.Hook):
        def __init__(self, kept=None):
            self.kept = kept

        def state_dict(self):
            return {"kept": self.kept}

    kept = [np.random.RandomState(1).get_state(), np.float32(2), Path("a"), torch.__version__, deque([1], 3)]
    dt.train(hooked(Noisy, Keeper(kept), stop_at(2)), model_dir="run")
    dt.train(hooked(Noisy, keeper := Keeper()), model_dir="run")
    np.testing.assert_equal(keeper.kept[0], kept[0])
    assert (keeper.kept[1:], keeper.kept[4].maxlen) == ([2.0, "a", torch.__version__, deque([1])], 3)
    with pytest.raises(dt.ConfigError, match=r"Keeper.state_dict\(\)\['kept'\] is a Linear"):
        dt.train(hooked(Noisy, Keeper(nn.Linear(1, 1))), model_dir="other")
    assert not Path("other").exists()


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(weights("run")["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(truncate, "cut short"), (flip_a_weight, "checksum"), (Path.unlink, "No such file"),
     (lambda path: torch.save({"model_state_dict": Payload()}, path), "holds code")],
)  # fmt: skip
def test_a_damaged_checkpoint_is_named_and_skipped(damage, cause, capsys):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    damage(Path("run/checkpoints/step-00000008/model.pt"))
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))
    warning = capsys.readouterr().err
    assert "damaged checkpoint run/checkpoints/step-00000008" in warning
    assert cause in warning
    assert not Path("ran").exists()


def test_a_run_with_no_whole_checkpoint_is_not_quietly_started_again():
    dt.train(hooked(Noisy, stop_at(2)), model_dir="run")
    truncate(Path("run/checkpoints/step-00000002/state.pt"))
    with pytest.raises(dt.Error, match="No checkpoint is whole"):
        dt.train(Noisy, model_dir="run")


@pytest.mark.parametrize("file", ["settings.json", "step-00000008/info.json"])
def test_a_newer_format_is_refused_by_name(file):
    dt.train(hooked(Noisy, stop_at(8)), model_dir="run")
    path = Path("run/checkpoints", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 4}))
    with pytest.raises(dt.ConfigError, match="has format version 4, and this dtrain reads up to 3"):
        dt.train(Noisy, model_dir="run")


def test_a_save_that_fails_halfway_costs_no_checkpoint(monkeypatch):
    real = torch.save

    def filling(content, file):
        if content.get("progress", {}).get("step") == 12:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(content, file)

    with monkeypatch.context() as patch, pytest.raises(dt.Error, match="Cannot write to run: No space left"):
        patch.setattr(torch, "save", filling)
        dt.train(Noisy, model_dir="run", keep=1)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == [
        "settings.json",
        "step-00000006",
        "tree.json",
    ]
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


def test_a_checkpoint_is_of_one_step_although_training_goes_on_while_it_is_written():
    run = dt.train(Noisy, save_minutes=1e-9, keep=100)
    assert len(checkpoints(run)) > 4
    for step in checkpoints(run)[1:]:
        saved = torch.load(run.run_dir / f"checkpoints/step-{step:08d}/model.pt")["model_state_dict"]
        assert_same(saved, dt.train(Noisy, max_steps=step))


def test_a_second_trainer_is_kept_out_and_a_users_files_are_not_written_over():
    def intrude(trainer):
        with pytest.raises(dt.ConfigError, match="Another process is training in run"):
            dt.train(Noisy, model_dir="run")

    assert_same(dt.train(hooked(Noisy, At(8, intrude)), model_dir="run"), dt.train(Noisy))
    Path("config.ini").write_text("mine")
    with pytest.raises(dt.ConfigError, match=r"its config\.ini would be lost"):
        dt.train(Noisy, model_dir=".")


def test_hooks_that_sample_from_the_model_change_nothing():
    class Sampler(dt.Hook):
        def begin(self, trainer):
            self.noise = torch.randn(8, 6)

        def post_epoch(self, trainer):
            if trainer.phase == "valid":
                trainer.model(self.noise + torch.randn(6))

    first, second = Sampler(), Sampler()
    dt.train(hooked(Noisy, first), model_dir="run", max_steps=10, schedule=[["3 steps", "validate"]])
    assert_same(dt.train(hooked(Noisy, second), model_dir="run", max_steps=18), dt.train(Noisy))
    assert first.noise.equal(second.noise)


def test_a_late_parameter_a_module_in_a_tuple_and_a_buffer_outside_the_state_dict_resume():
    class Odd(Noisy):
        def build_model(self):
            self.pair = (nn.Linear(3, 3), nn.Tanh())
            model = super().build_model()
            model.register_buffer("drift", torch.zeros(3), persistent=False)
            return model

        def build_optimizer(self):
            self.gain = nn.Parameter(torch.ones(()))
            return super().build_optimizer()

        def forward(self, inputs):
            self.model.drift += 0.01 * inputs[0, :3]
            return self.pair[0](self.model(inputs)) * self.gain + self.model.drift

    dt.train(hooked(Odd, stop_at(8)), model_dir="run")
    assert_same(dt.train(Odd, model_dir="run"), dt.train(Odd))


def test_an_edit_to_a_users_optimizer_holds_on_resume():
    def with_rate(lr, *hooks):
        own = {"Settings": dt.Settings, "build_optimizer": lambda self: torch.optim.Adam(self.model.parameters(), lr)}
        return hooked(type("Own", (Noisy,), own | {"build_data": lambda _: dt.data.Data(points(53))}), *hooks)

    dt.train(with_rate(3e-3, stop_at(2)), model_dir="run")
    dt.train(with_rate(1e-4, rates := Rates()), model_dir="run")
    assert set(rates.seen.values()) == {1e-4}
    assert events("run", "start")[-1]["changed"] == {"lr_initial": [3e-3, 1e-4]}


def test_a_fault_in_validation_costs_no_training():
    with pytest.raises(ZeroDivisionError):
        dt.train(type("Faulty", (Noisy,), {"valid_step": lambda *_: 1 / 0}), model_dir="run")
    assert checkpoints("run") == [6]
    assert_same(dt.train(Noisy, model_dir="run"), dt.train(Noisy))


def test_the_settings_of_a_start_that_failed_before_any_checkpoint_hold_and_can_all_be_changed():
    with pytest.raises(dt.Diverged):
        dt.train(Noisy, model_dir="run", lr_initial=1e30, momentum=0.5, batch_size=7)
    assert_same(dt.train(Noisy, model_dir="run", lr_initial=0.05, batch_size=10), dt.train(Noisy, momentum=0.5))


def test_each_restart_is_checked_by_its_own_settings():
    def extend(epochs, momentum):
        return dt.train(Plain, model_dir="run", max_ep=epochs, momentum_curve=[["linear", momentum, "rest"]])

    extend(1, 0.5), extend(2, 0.6)
    with pytest.raises(dt.ConfigError, match="momentum_curve would reach"):
        extend(3, 1.5)
    assert extend(4, 0.7).step == 24
