"""What a run tells besides its scores: exhibits, mistakes, the gradient norm and its provenance."""

import base64
import io
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from PIL import Image
from sklearn.metrics import confusion_matrix
from torch import nn
from toys import ROOT, At, Plain, events, hooked, launcher, points

import dtrain as dt
from dtrain.engine import misclassified
from dtrain.viz.runs.exhibits import Gallery


def test_show_sends_text_and_tables_that_the_dashboard_takes():
    def show(trainer):
        trainer.show("story", "once\nupon \ud800")
        trainer.show("dicts", [{"a": torch.tensor(1.5), "b": "x"}, {"b": None, "c": torch.ones(1, 200, 100)}])
        trainer.show("lists", ([n, str(n)] for n in range(1000)))

    run = dt.train(hooked(Plain, At(2, show)), max_ep=1)
    (text,), (dicts, lists, _) = events(run, "text"), events(run, "table")
    assert (text["s"], text["name"], text["text"]) == (2, "story", "once\nupon ?")
    assert (dicts["columns"], dicts["rows"][0]) == (["a", "b", "c"], [1.5, "x", ""])
    assert max(Image.open(io.BytesIO(base64.b64decode(dicts["rows"][1][2]["png"]))).size) == 64
    assert lists["rows"] == [[n, str(n)] for n in range(200)]
    gallery = Gallery()
    for message in events(run, ("text", "table", "confusion")):
        gallery.add(message)
    assert len(gallery.by_name) == 5


def test_what_cannot_be_shown_or_plotted_is_said_once_and_training_goes_on():
    class Clumsy(dt.Hook):
        def post_step(self, trainer):
            if trainer.phase == "valid":
                return
            trainer.show("number", 3)
            trainer.show("cube", torch.ones(2, 5, 4, 4))
            trainer.plot({"many": torch.ones(3), "one": 1})

    run = dt.train(hooked(Plain, Clumsy()), max_ep=1)
    said = (run.run_dir / "log.txt").read_text()
    assert [said.count(what) for what in ("show takes", "show('cube')", "plot('many')")] == [1, 1, 1]
    assert [message["values"] for message in events(run, "mon")] == [{"one": 1}] * run.step


def assert_mistakes_reported(run, model):
    x, y = points(21, 1, torch.float64)
    output = model(x).detach()
    assert events(run, "confusion")[-1]["counts"] == confusion_matrix(y, output.argmax(1)).tolist()
    chances, rows = output.softmax(1)[range(21), y].sort()
    found = events(run, "table")[-1]["rows"]
    assert [row[1:3] for row in found] == [[str(int(y[i])), str(int(output[i].argmax()))] for i in rows[:8]]
    assert [row[3] for row in found] == pytest.approx(chances[:8].tolist(), rel=0.01)
    assert [float(row[0].split(",")[0]) for row in found] == pytest.approx(x[rows[:8], 0].tolist(), abs=1e-3)


def test_each_validation_of_a_classifier_reports_its_mistakes(monkeypatch):
    monkeypatch.setattr(misclassified, "TABLE_SECONDS", 1e9)
    monkeypatch.setattr(misclassified, "MAX_WAITING", 20)
    run = dt.train(Plain, max_ep=14, valid_size=4)
    assert [message["s"] for message in events(run, "confusion")] == list(range(6, 85, 6))
    assert [message["s"] for message in events(run, "table")] == [*range(6, 61, 6), 84]
    assert_mistakes_reported(run, run.model)


def test_the_mistakes_are_those_of_all_ranks():
    Path("app.py").write_text(f"import sys\nsys.path.append('{ROOT}/tests')\nimport toys\ntoys.dt.main(toys.Plain)")
    subprocess.run([*launcher("torchrun", 2), "app.py", "--model_dir=run", "--max_ep=1"], check=True)
    assert_mistakes_reported("run", dt.train(Plain, model_dir="run").model)


def test_many_classes_are_cut_to_the_most_confused_and_images_are_pictures():
    x, y = torch.rand(300, 3, 8, 8), torch.arange(300) % 100
    run = dt.fit(nn.Sequential(nn.Flatten(), nn.Linear(192, 100)), (x, y), (x, y), max_ep=1)
    (confusion,), (table,) = events(run, "confusion"), events(run, "table")
    assert len(confusion["classes"]) == 20 and confusion["classes"][-1] == "(others)"
    assert [sum(row) for row in confusion["counts"]] == [3] * 19 + [243]
    assert Image.open(io.BytesIO(base64.b64decode(table["rows"][0][0]["png"]))).mode == "RGB"


def test_a_regression_reports_no_mistakes():
    data = torch.randn(20, 2), torch.randn(20, 2)
    assert not events(dt.fit(nn.Linear(2, 2), data, data, loss=nn.MSELoss(), max_ep=1), ("confusion", "table"))


@pytest.mark.parametrize("clip_norm", [None, 0.01])
def test_the_gradient_norm_is_that_before_clipping(clip_norm):
    (x, y), model = points(20), nn.Linear(6, 3)
    nn.functional.cross_entropy(model(x), y).backward()
    expected = torch.cat([param.grad.flatten() for param in model.parameters()]).norm().item()
    run = dt.fit(model, (x, y), max_ep=3, lr_initial=0, clip_norm=clip_norm)
    assert [message["grad_norm"] for message in events(run, "tb")] == pytest.approx([expected] * 3)
    assert "grad_norm" not in run.history[0]["train"]


def test_a_run_records_what_it_was_made_with_and_a_resume_says_what_has_changed(monkeypatch, capsys):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()

    def train(max_ep):
        run = dt.train(type("App", (Plain,), {"__module__": "project"}), model_dir="run", max_ep=max_ep)
        said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Changed")]
        return events(run, "start")[-1]["provenance"], "".join(said)

    module = type(sys)("project")
    module.__file__, module.__version__ = "project.py", "1.0"
    monkeypatch.setitem(sys.modules, "project", module)
    monkeypatch.setattr(sys, "argv", ["project.py", "--hf-token", "abc", "--api_key=def", "--size", "3"])
    for name in ("project.py", "helper.py"):
        Path(name).write_text("# one")
    git("init"), git("add", "."), git("commit", "-m", "One")
    first, said = train(1)
    assert first["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False, "diff": None} and not said
    assert first["packages"]["torch"] == torch.__version__ and first["machine"]["host"]
    assert first["command"] == ["project.py", "--hf-token", "*" * 10, f"--api_key={'*' * 10}", "--size", "3"]
    assert not train(2)[1]
    Path("helper.py").write_text("# two")
    module.__version__ = "1.1"
    third, said = train(3)
    assert third["git"]["dirty"] and said.endswith("start: the uncommitted changes; project, from 1.0 to 1.1.")
    Path("project.py").write_text("# two")
    git("commit", "-am", "Two")
    assert train(4)[1].endswith(f"from {first['git']['commit'][:9]} to {git('rev-parse', 'HEAD')[:9]}; project.py.")


def test_a_notebook_shows_progress_and_curves_in_the_cell_and_can_sweep():
    cells = [
        f"import sys; sys.path.append('{ROOT}/tests')\nfrom toys import *\nclass App(Plain): pass",
        "dt.train(App, model_dir='run')",
        "dt.sweep(App, {'lr_initial': [0.01, 0.1]}, jobs=2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client, drawn = nbclient.NotebookClient(notebook, kernel_name="python3"), []
    process = client.process_message

    def note(message, *rest):
        if message["msg_type"].endswith("display_data"):
            drawn.append(message["content"]["data"]["text/html"])
        return process(message, *rest)

    client.process_message = note
    client.execute()
    trained, swept = ({o.output_type: o.get("data") for o in cell.outputs} for cell in notebook.cells[1:])
    assert 'value="1" max="18"' in drawn[0] and 'value="18" max="18"' in drawn[-1]
    assert trained["display_data"]["text/html"] == drawn[-1] and drawn[-1].count("<polyline") == 4
    result = trained["execute_result"]["text/plain"]
    assert result.startswith("<Result: finished at step 18 (max_ep), best loss") and len(result) < 100
    assert "display_data" not in swept and swept["execute_result"]["text/plain"].count("finished") == 2
