"""Text, tables and plots that a hook shows."""

import base64
import io

import pytest
import torch
from PIL import Image
from support.estimators import Plain
from support.hooks import At, hooked
from support.run_folders import events

import dtrain as dt
from dtrain.viz.runs.exhibits import Gallery

pytestmark = pytest.mark.quick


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
