import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
from support.commands import exit_status
from support.estimators import Plain
from support.run_folders import status

import dtrain as dt

pytestmark = pytest.mark.quick


class App(Plain):
    class Settings(Plain.Settings):
        hidden: int = dt.setting(500, "Width.", ge=1)
        keep: int = 5
        model: dt.Opt = dt.Opt(depth=8, width=1)


def explained(capsys, *words):
    assert exit_status(App, "--explain", *words) == 0
    return {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}


def test_each_source_beats_those_below_it(capsys):
    Path("a.ini").write_text("[args]\nkeep = 7")
    Path("b.ini").write_text("[args]\nkeep = 8")
    assert dt.Trainer(dt.Estimator).ctx.keep == 3
    assert dt.Trainer(App).ctx.keep == 5
    dt.train(App, model_dir="run", keep=6, max_ep=1)
    assert dt.Trainer(App, model_dir="run").ctx.keep == 6
    assert dt.Trainer(App, "a.ini", model_dir="run").ctx.keep == 7
    assert dt.Trainer(App, ["a.ini", "b.ini"]).ctx.keep == 8
    with dt.ctx(keep=10), dt.ctx(keep=11):
        assert dt.Trainer(App, "a.ini", keep=12).ctx.keep == 12
        line = explained(capsys, "-c", "a.ini", "-c", "b.ini", "--keep", 9, "--model_dir", "run")["keep"]
    assert line.split(None, 3) == [
        "keep",
        "11",
        "dt.ctx",
        "9 (command line), 8 (b.ini:2), 7 (a.ini:2), 6 (stored), 5 (app)",
    ]


def test_start_up_says_when_code_overrides_a_flag(capsys):
    with dt.ctx(max_ep=1):
        assert exit_status(App, "--max_ep", 2) == 0
    assert "--max_ep has no effect: the code sets max_ep = 1" in capsys.readouterr().err


def test_flags_take_either_spelling_and_reach_sections(capsys):
    lines = explained(capsys, "--batch-size=8", "--compile", "false", "--dashboard", "--set", "model.depth=20")
    found = [lines[key].split()[1] for key in ("batch_size", "compile", "dashboard", "model.depth", "model.width")]
    assert found == ["8", "false", "true", "20", "1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lr_inital 0.1", "--lr_inital is not a setting. Did you mean --lr_initial?"),
        ("--hiden 3", "Did you mean --hidden?"),
        ("--batch 3", "Did you mean --batch_size?"),
        ("--batch_size 0", "--batch_size = 0: it should be greater than or equal to 1"),
        ("--keep 0", "greater than or equal to 1"),
        ("--batch_size", "expected one argument"),
        ("--set model.dpeth=3", "Did you mean model.depth?"),
        ("-c absent.ini", "absent.ini: cannot read"),
        ("a.ini", "Did you mean -c a.ini?"),
        ("trian", "Did you mean train?"),
        ("predict", "Which run?"),
        ("--output x", "does not apply to the command train"),
        ("--optim adamww", "Did you mean Adam"),
        ("--device cuda:99", "no such device"),
        ("--best_metric score", "cannot tell which way it improves"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2_and_leaves_no_run(words, message, capsys):
    assert exit_status(App, *words.split()) == 2
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", capsys.readouterr().err)
    assert not Path("runs").exists()


def test_every_entry_point_refuses_an_undeclared_name_and_the_context_only_a_near_miss():
    with pytest.raises(dt.ConfigError, match="colour is not a setting"):
        dt.train(App, colour="red")
    with dt.ctx(lr_inital=0.1), pytest.raises(dt.ConfigError, match="Did you mean lr_initial"):
        dt.Trainer(App)
    with dt.ctx(colour="red"):
        assert "colour" not in dt.Trainer(App).ctx


def test_resolved_settings_are_frozen_strict_and_the_context_while_building():
    class Curious(App):
        def build_model(self):
            assert (dt.get_ctx().hidden, dt.get_ctx().colour, self.ctx.model.depth) == (7, "red", 8)
            return super().build_model()

    with dt.ctx(colour="red"):
        trainer = dt.Trainer(Curious, hidden=7, max_ep=1)
        trainer.train()
    with pytest.raises(dt.ConfigError, match="Did you mean hidden"):
        _ = trainer.ctx.hiden
    for target in (trainer.ctx, trainer.ctx.model, trainer.estimator.ctx):
        with pytest.raises(dt.ConfigError, match="frozen"):
            target.depth = 3


def test_an_apps_own_validators_and_required_settings_hold():
    class Even(Plain):
        class Settings(Plain.Settings):
            heads: int

            @pydantic.field_validator("heads")
            @classmethod
            def even(cls, value):
                if value % 2:
                    raise ValueError("it must be even")
                return value

    with pytest.raises(dt.ConfigError, match="heads has no default"):
        dt.Trainer(Even)
    with pytest.raises(dt.ConfigError, match="heads: it must be even"):
        dt.Trainer(Even, heads=3)
    dt.train(Even, heads=2, model_dir="run", max_ep=1)
    assert dt.Trainer(Even, model_dir="run").ctx.heads == 2


def test_help_comes_from_the_declarations(capsys):
    assert exit_status(App, "--help") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--hidden N Width. Default: 500." in text
    assert "checkpoints are kept. Default: 5." in text
    assert text.index("The app's settings:") < text.index("--keep N") < text.index("The run:")
    assert text.index("Checkpoints:") < text.index("--save_minutes X") < text.index("Fine-tuning and forks:")


def test_max_steps_is_not_cut_short_by_the_default_epochs():
    assert status(dt.train(App, max_steps=40))["step"] == 40
    assert status(dt.train(App, max_steps=40, max_ep=2))["step"] == 12


def test_channels_and_levels_choose_what_is_logged(capsys):
    run = dt.train(App, max_ep=1, debug={"level": "trace", "channel": "train"})
    for text in (capsys.readouterr().out, (run.run_dir / "log.txt").read_text()):
        assert "step 1: {'grad_norm'" in text
        assert "parameters" not in text


@pytest.mark.medium
def test_importing_configures_and_starts_nothing():
    check = """
import logging, signal, sys, threading
import dtrain as dt
dt.Opt, dt.ctx, dt.rank
assert "torch" not in sys.modules
[getattr(dt, name) for name in dt.__all__]
assert not logging.root.handlers and not logging.getLogger("dtrain").handlers and threading.active_count() == 1
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and "bokeh" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", check], check=True)
