"""The manual's examples run, its links lead somewhere, and its generated pages are current."""

import re
import sys
import threading
from pathlib import Path

import pytest
from support.estimators import Noisy
from support.repository import ROOT
from support.run_folders import events
from support.waiting import wait_for

import dtrain as dt
from docs import generate
from dtrain.utils import seeding

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), names := {"__name__": "__main__"})
    return names


@pytest.mark.quick
@pytest.mark.parametrize("file", generate.PAGES)
def test_the_generated_pages_are_current(file):
    assert (ROOT / "docs" / file).read_text() == generate.PAGES[file](), "run: python docs/generate.py"


@pytest.mark.parametrize("thing", [dt.fit, dt.Result, dt.Trainer.plot, dt.Trainer.step, dt.ClassEstimator.step])
def test_a_public_name_needs_a_docstring_of_its_own(monkeypatch, thing):
    monkeypatch.setattr(thing, "__doc__", None)
    with pytest.raises(ValueError, match="has no docstring"):
        generate.reference_page()


def test_a_public_name_needs_a_place_in_the_reference(monkeypatch):
    monkeypatch.setattr(dt, "__all__", [*dt.__all__, "novel"])
    with pytest.raises(ValueError, match="novel"):
        generate.reference_page()


NEED_A_STAGE = ("README.md", "images.md", "datalink.md", "tutorial.md")
WITH_EXAMPLES = [
    pytest.param(page, id=page.name, marks=pytest.mark.slow if "recipes" in page.name else ())
    for page in PAGES
    if blocks(page, "python") and page.name not in NEED_A_STAGE
]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run_and_their_own_assertions_hold(page):
    with seeding.fork_rng():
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


def test_the_smallest_app(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["app.py", "--lr_initial", "0.05", "--max_ep", "1"])
    with pytest.raises(SystemExit, match="0"):
        run(ROOT / "README.md")
    assert "Finished at step 157" in capsys.readouterr().out


def test_the_lightning_module_of_the_readme():
    from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

    exec(blocks(ROOT / "README.md", "python")[1], {"dt": dt, "module": BoringModel(), "datamodule": BoringDataModule()})
    assert len(events("runs/b", "tm")) == 5


def test_the_examples_on_images():
    from support.digit_images import write_cifar

    write_cifar(Path("cifar"), 20)
    with dt.ctx(data_dir="cifar"):
        names = run(ROOT / "docs/images.md")
        images, _ = next(iter(dt.data.Cifar10(augment=names["brighten"]).train))
    assert next(iter(names["data"].train))[0].shape == images.shape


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


@pytest.mark.quick
def test_the_ini_examples_are_valid():
    examples = [example for page in PAGES if page.name != "tutorial.md" for example in blocks(page, "ini")]
    assert examples
    for example in examples:
        Path("a.ini").write_text(example)
        assert dt.Trainer(dt.Estimator, "a.ini").ctx != dt.Trainer(dt.Estimator).ctx


@pytest.mark.quick
@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
