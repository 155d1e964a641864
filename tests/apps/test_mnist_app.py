import re

from support.commands import start
from support.hooks import hooked, stop_at
from support.repository import ROOT, app
from support.run_folders import assert_same, status

import dtrain as dt

CONFIG = ROOT / "configs/mnist.ini"


def test_the_sample_run_reaches_97_percent_and_prints_plain_lines_into_a_pipe():
    process = start(ROOT / "apps/mnist.py", "-c", CONFIG, "--model_dir", "run")
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert status("run")["best"]["top1"] >= 0.97
    lines = [line for line in output.splitlines() if not line.startswith("step ")]
    assert [line.split()[0] for line in lines] == [
        "model",
        "data",
        "device",
        "run",
        "epoch",
        "A",
        *["epoch"] * 4,
        "Finished",
        "To",
    ]
    assert "LeNet, 431,080 parameters" in output
    assert not re.search("[\x1b\r]", output)


def test_both_models_resume_exactly():
    estimator = app("mnist").MnistEstimator
    for name in ("lenet", "mlp"):
        with dt.ctx(model_name=name, max_steps=25, valid_size=500):
            dt.train(hooked(estimator, stop_at(13)), CONFIG, model_dir=name)
            assert_same(dt.train(estimator, model_dir=name), dt.train(estimator, CONFIG))
