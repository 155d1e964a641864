"""The manual's examples run. As a program, this rewrites the table of settings."""

import re
import sys
import threading
from pathlib import Path

import pytest
from toys import ROOT, Noisy, app, assert_same, events
from waiting import wait_for

import dtrain as dt
from dtrain import seeding
from dtrain.cli.flags import shown
from dtrain.config.schema import Schema

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), names := {"__name__": "__main__"})
    return names


def settings_page():
    lines = [
        "# Settings\n",
        "Each is a keyword argument, a flag and an ini key. A *live* one can be [set](steering.md) in mid-run, and a",
        "*fixed* one cannot change even on resume. `debug.level` is `level` in the section `[debug]`.\n",
        "| Setting | Default | Meaning |\n|---|---|---|",
    ]
    for name, declared in Schema(dt.Settings).items():
        default = "" if declared.default in (None, "", []) else f"`{shown(declared.default)}`"
        choices = f" One of {', '.join(f'`{choice}`' for choice in declared.choices)}." * bool(declared.choices)
        marks = " *Live.*" * declared.live + " *Fixed.*" * bool(declared.fixed)
        lines.append(f"| `{name}` | {default} | {declared.help}{choices}{marks} |")
    return "\n".join(lines) + "\n"


def test_the_table_of_settings_is_current():
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "run: python tests/test_docs.py"


NEED_A_STAGE = ("README.md", "images.md", "predict.md", "datalink.md")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.name not in NEED_A_STAGE], ids=lambda p: p.name
)
def test_the_examples_run_and_their_own_assertions_hold(page):
    with seeding.undisturbed():
        seeding.seed(0)
        names = run(page)
    assert names.keys() > {"dt"}
    if page.name == "recipes.md":
        for name in ("Sentiment", "Student", "Pairs", "Recurrent", "Private"):
            report = dt.Trainer(names[name]).check()
            assert report, f"{name}: {report}"
        stopped = {"model_dir": "private", "max_ep": 3, "schedule": [[1.5, "stop"]]}
        for _ in range(2):
            (resumed := dt.Trainer(names["Private"], **stopped)).train()
        assert resumed.estimator.accountant.history == names["private"].estimator.accountant.history
        assert_same(resumed.run_dir, names["private"].run_dir)


def test_the_smallest_app(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["app.py", "--lr_initial", "0.05", "--max_ep", "1"])
    with pytest.raises(SystemExit, match="0"):
        run(ROOT / "README.md")
    assert "Finished at step 157" in capsys.readouterr().out


def test_the_examples_on_images():
    from pictures import write_cifar

    write_cifar(Path("cifar"), 20)
    with dt.ctx(data_dir="cifar"):
        names = run(ROOT / "docs/images.md")
        images, _ = next(iter(dt.data.Cifar10(augment=names["brighten"]).train))
    assert next(iter(names["data"].train))[0].shape == images.shape


def test_the_examples_on_exported_models():
    trainer = dt.Trainer(app("mnist").MnistEstimator, model_name="mlp", max_steps=1)
    trainer.train()
    for file in ("model.onnx", "model.pt2"):
        trainer.export(file)
    names = run(ROOT / "docs/predict.md")
    assert names["label"] == str(names["model"](names["torch"].from_numpy(names["pixels"])).argmax().item())


def test_the_example_of_a_client():
    settings = {"model_dir": "runs/a", "max_ep": 10**6, "lr_initial": 0}
    trainer = dt.Trainer(Noisy, **settings)
    training = threading.Thread(target=trainer.train)
    training.start()
    wait_for(Path("runs/a/status.json").exists)
    client = threading.Thread(target=run, args=[ROOT / "docs/datalink.md"])
    client.start()
    try:
        assert wait_for(lambda: [ack for ack in events("runs/a", "ack") if ack["a"] == "scale"], 30)[0]["ok"]
    finally:
        trainer.command("stop")
        training.join()
        client.join()


def test_the_ini_examples_are_valid():
    examples = [example for page in PAGES for example in blocks(page, "ini")]
    assert examples
    for example in examples:
        Path("a.ini").write_text(example)
        assert dt.Trainer(dt.Estimator, "a.ini").ctx != dt.Trainer(dt.Estimator).ctx


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


if __name__ == "__main__":
    (ROOT / "docs/settings.md").write_text(settings_page())
