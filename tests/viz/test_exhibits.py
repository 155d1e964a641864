"""Images, text, tables and confusion matrices, and the page as a file."""

import base64
import csv
import io

import pytest
import torch
from PIL import Image
from support.repository import ROOT, app
from support.scripted_run import ScriptedRun
from support.waiting import wait_for

import dtrain as dt
from dtrain.cli.program import main
from dtrain.viz.runs import exhibits
from dtrain.viz.runs.exhibits import Gallery
from dtrain.viz.runs.timeline import Timeline


def png(width):
    Image.new("L", (width, 2)).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def image_width(tab, name="samples"):
    return tab.page.get_by_alt_text(name).evaluate("(image) => image.naturalWidth")


@pytest.mark.main_flow
def test_a_slider_goes_over_the_steps_and_follows_the_run_at_its_end(run, url, tab):
    for step in (10, 20, 30):
        run.write("image", s=step, name="samples", png=png(step))
    run.write("image", s=1, name="broken", png="not base64")
    tab.open(url)
    wait_for(lambda: image_width(tab) == 30)
    slider = tab.page.get_by_label("Step of samples")
    slider.press("ArrowLeft")
    wait_for(lambda: image_width(tab) == 20)
    run.write("image", s=40, name="samples", png=png(40))
    wait_for(lambda: slider.get_attribute("max") == "3")
    assert image_width(tab) == 20 and tab.page.locator("img").count() == 1
    slider.press("End")
    run.write("image", s=50, name="samples", png=png(50))
    wait_for(lambda: image_width(tab) == 50)
    assert slider.input_value() == "4"
    run.write("rewind", s=15)
    wait_for(lambda: image_width(tab) == 10)


def test_text_tables_and_the_confusion_matrix_are_shown(run, url, tab):
    run.write("text", s=1, name="sample", text="To be,\n  or not")
    run.write("table", s=1, name="worst", columns=["input", "label", "loss"], rows=[[{"png": png(7)}, "007", 1.23456]])
    run.write("confusion", s=1, classes=["cat", "dog"], counts=[[5, 2], [0, 9]])
    tab.open(url)
    assert tab.page.locator("pre.prose").inner_text() == "To be,\n  or not"
    worst = tab.page.locator("figure", has_text="worst")
    assert worst.locator("td").all_inner_texts() == ["", "007", "1.235"]
    wait_for(lambda: worst.locator("img").evaluate("(image) => image.naturalWidth") == 7)
    assert [tab.page.get_by_title(cell).inner_text() for cell in ("cat as dog", "dog as cat")] == ["2", ""]


@pytest.mark.parametrize(("classes", "shown"), [(0, False), (20, True), (21, False)])
def test_a_matrix_that_no_trainer_would_write_is_passed_over(classes, shown):
    timeline = Timeline()
    timeline.add([{"t": "confusion", "s": 1, "classes": ["a"] * classes, "counts": [[1] * classes] * classes}])
    assert bool(timeline.gallery.by_name) == shown


def test_exhibits_are_thinned_evenly_to_their_room(monkeypatch):
    monkeypatch.setattr(exhibits, "MAX_BYTES", 100_000)
    gallery = Gallery()
    for step in range(1, 1001):
        gallery.add({"t": "image", "s": step, "name": "large", "png": "A" * 4000})
        gallery.add({"t": "text", "s": step, "name": "small", "text": ""})
    steps = [exhibit.step for exhibit in gallery.by_name["large"]]
    assert 15 < len(steps) <= 25 and (steps[0], steps[-1]) == (1, 1000)
    assert max(map(int.__sub__, steps[1:], steps)) < 150
    assert len(gallery.by_name["small"]) == exhibits.MAX_STEPS


def test_what_a_run_says_is_text_everywhere(root, url, tab, tmp_path):
    name = "<b>x</b>'\"$$y$$</script><u>"
    for index in range(4):
        start = {"name": name, "best_metric": name, "settings": {name: f"<u>{index}"}, "command": [name]}
        with ScriptedRun(root / f"<u>'\"{index}", parent={"run": name, "step": 1}, **start) as run:
            run.train([1, 2, 3], **{name: 1})
            run.write("tm", s=3, best=True, **{name: index})
            run.write("ack", a="set", key=name, val=name, ok=True, s=2, by=name)
            run.write("ack", a="save", ok=False, why=name, report=name)
            run.write("save", kept=[{"label": name, "step": 1, "why": [name]}])
            run.write("alert", s=3, kind=name, text=f"alert `{name}`", back=name)
            run.write("image", s=3, name=name, png="")
            run.write("text", s=3, name="text", text=f"text {name}")
            run.write("table", s=3, name="table", columns=[name], rows=[[f"cell {name}"], [{"png": name}]])
            run.write("confusion", s=3, classes=[name], counts=[[1]])
    assert main(["viz", str(root), "--html", "page.html"]) == 0
    for address in (url, (tmp_path / "page.html").as_uri()):
        tab.open(address)
        for before in ("train", "Best", "refused:", "alert", "text", "cell", "forked from"):
            tab.sees(f"{before} {name}")
        wait_for(lambda: f"set {name} {name}" in (tip := tab.tooltip("train loss", 2)) and "<u>'\"0" in tip)
        assert tab.page.locator("u").count() == 0 and "x" not in tab.page.locator("b").all_inner_texts()


@pytest.mark.main_flow
def test_a_file_has_all_of_each_run_and_its_y_axis_follows_the_zoom(root, tab, tmp_path):
    for index, name in enumerate("abc", 1):
        with ScriptedRun(root / name, settings={"size": 4 - index, "motto": f"motto of {name}"}) as run:
            run.train([float(step) for step in range(1, 101)])
            run.write("ack", a="scale", val=index, ok=True, s=5)
            for step in (1, 2):
                run.write("image", s=step, name="samples", png=png(10 * index + step))
            run.end("failed", reason=f"end of {name}")
    assert main(["viz", str(root), "--html", "page.html"]) == 0
    tab.open((tmp_path / "page.html").as_uri())
    assert tab.drawn() == set("abc") and tab.button("Stop").count() == 0
    for index, name in enumerate("abc", 1):
        tab.focus_menu.select_option(name)
        tab.sees(f"end of {name}")
        assert all(text in tab.page.locator(".pair").inner_text() for text in (f"scale {index}", f"motto of {name}"))
        wait_for(lambda: image_width(tab) == 10 * index + 2)  # noqa: B023
    tab.page.get_by_label("Step of samples").press("Home")
    wait_for(lambda: image_width(tab) == 31)
    tab.button("size").click()
    assert tab.listed() == list("cba")

    whole = tab.range("train loss")
    tab.zoom("train loss", 20, 60)
    assert tab.range("learning rate") == pytest.approx([20, 60], abs=1)
    assert tab.range("train loss", "y") == pytest.approx([20, 60], abs=6)
    tab.button("Reset zoom").click()
    assert tab.range("train loss") == whole and tab.hosts <= {None}


def test_a_file_replaces_only_an_earlier_one(run, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("print('dtrain')")
    assert main(["viz", str(run.folder), "--html", "mine.py"]) == 2
    assert (tmp_path / "mine.py").read_text() == "print('dtrain')" and "not one of dtrain's" in capsys.readouterr().err
    assert [main(["viz", str(run.folder), "--html", "page.html"]) for _ in range(2)] == [0, 0]


def test_a_sliders_step_stays_with_its_run(run, root, url, tab):
    with ScriptedRun(root / "other") as other:
        for step in (10, 20, 30):
            run.write("image", s=step, name="samples", png=png(step))
            other.write("image", s=step, name="samples", png=png(step + 1))
    tab.open(f"{url}#focus=toy&at.samples=10")
    wait_for(lambda: image_width(tab) == 10)
    tab.button("other").click()
    wait_for(lambda: image_width(tab) == 31)
    assert tab.page.get_by_label("Step of samples").input_value() == "2"


def test_mistakes_among_the_other_classes_are_painted_as_mistakes_and_the_names_stay_in_view(root, url, tab):
    labels = torch.arange(300) % 30
    guesses = torch.where(torch.arange(300) < 30, labels ^ 1, labels)  # each class is wrong once
    model = torch.nn.Linear(30, 30, bias=False)
    torch.nn.init.eye_(model.weight)
    data = torch.eye(30)[guesses], labels
    dt.fit(model, data, data, max_steps=1, lr_initial=0, model_dir=root / "many")
    tab.page.set_viewport_size({"width": 400, "height": 500})
    tab.open(url)
    matrix = tab.page.locator(".confusion")
    wait_for(matrix.count)
    right, wrong = (
        sum(int(text or 0) for text in matrix.locator(cells).all_inner_texts())
        for cells in ("td.right", "td:not(.right)")
    )
    assert (right, wrong) == (270, 30)

    frame = matrix.locator("..")
    frame.evaluate("(frame) => frame.scrollTo(1e4, 1e4)")
    assert frame.evaluate("(frame) => frame.scrollLeft > 0 && frame.scrollTop > 0")
    assert matrix.locator("thead th").last.bounding_box()["y"] >= frame.bounding_box()["y"] - 1
    assert matrix.locator("tbody th").last.bounding_box()["x"] >= frame.bounding_box()["x"] - 1


def test_a_tables_worst_samples_are_its_own_rows(root, url, tab):
    table = ROOT / "configs/penguins.csv"
    dt.train(app("tabular").TabularEstimator, table=table, target="species", max_steps=1, model_dir=root / "penguins")
    lines = list(csv.DictReader(table.read_text().splitlines()))
    tab.open(url)
    worst = tab.page.locator("figure", has_text="worst validation samples").locator("tr")
    wait_for(lambda: worst.count() == 9)
    header, *rows = (row.locator("th, td").all_inner_texts() for row in worst.all())
    assert header[:4] == ["row", "true", "predicted", "p(true)"] and {"island", "sex"} < {*header}
    for row in rows:
        line = lines[int(row[0]) - 2]  # the header is row 1
        assert [row[1], *row[4:]] == [line[name] for name in ("species", *header[4:])]


def test_the_language_model_shows_what_it_writes(root, url, tab):
    small = {"width": 32, "depth": 1, "context": 16, "max_steps": 1, "valid_size": 4096}
    dt.train(app("language_model").LanguageModelEstimator, model_dir=root / "words", **small)
    tab.open(url)
    assert len(tab.page.locator("figure", has_text="samples").locator("pre").text_content()) > 16
