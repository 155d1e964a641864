"""A run's notices in headless Chromium: what dtrain could not tell or save, divided batches, and the remote copy."""

import pytest
from support.estimators import Plain
from support.hooks import At, hooked, stop_at
from support.memory import Cramped
from support.waiting import wait_for

import dtrain as dt
from dtrain.link.messages import Command
from dtrain.storage import offline
from dtrain.viz.runs.index import RunIndex
from dtrain.viz.snapshot import write_html


def shown(tab):
    return [" ".join(text.split()) for text in tab.page.locator(".notices li").filter(visible=True).all_inner_texts()]


class Unsavable(Plain):
    def build_model(self):
        self.tickets = (number for number in range(99))
        return super().build_model()


def test_what_cannot_be_saved_is_on_the_page_after_a_reload_after_a_resume_and_in_a_file(root, url, tab, tmp_path):
    own = At(2, lambda _: dt.log.data.warning("%s has <b>odd</b> rows.", root / "table.csv"))
    dt.train(hooked(Unsavable, own, stop_at(4)), model_dir=root / "a", debug={"level": "ERROR"})
    tab.open(url)
    tab.page.reload()
    tab.sees("self.tickets holds")
    tab.sees(f"{root}/table.csv has <b>odd</b> rows.")

    dt.train(Unsavable, model_dir=root / "a")
    tab.sees("from before the last start")
    write_html(RunIndex([root]), tmp_path / "page.html")
    for address, folder in ((url, root), ((tmp_path / "page.html").as_uri(), "…")):
        tab.open(address)
        (present,) = shown(tab)
        assert "self.tickets holds" in present and "cannot be saved" in present
        tab.page.get_by_text("from before the last start").click()
        tab.sees(f"{folder}/table.csv has <b>odd</b> rows.")


def test_a_division_for_memory_is_a_notice_for_as_long_as_it_holds(root, url, tab):
    dt.train(Cramped, model_dir=root / "a", keep=9)
    dt.train(Cramped, model_dir=root / "fork", fork_from=root / "a", fork_at="8 steps")
    for name in ("fork", "a"):
        tab.open(f"{url}#focus={name}")
        assert shown(tab) == ["Memory ran out, so each batch takes 4 passes. since step 6"]
        assert tab.page.locator(".alert").count() == 0
    offline.rollback(root / "a", Command(a="rollback", val=4))
    wait_for(lambda: shown(tab) == [])


@pytest.mark.cpu
def test_a_compile_that_fell_back_is_a_notice(root, url, tab):
    dt.train(Plain, model_dir=root / "a", compile=True, max_steps=1, accumulate=2, debug={"level": "WARNING"})
    tab.open(url)
    assert any("a step has several passes" in row for row in shown(tab))


@pytest.mark.parametrize("connected", [False, True], ids=["by its folder", "over the datalink"])
def test_the_page_says_how_far_the_remote_copy_is_behind_and_why(run, url, viz, tab, connected):
    copy = {"url": "s3://b/a", "checkpoint": None, "seconds_behind": 3.2, "unsent_bytes": 0, "error": None}
    run.set_status("running", remote=copy)
    tab.open(viz("--connect", run.server.address, DTRAIN_TOKEN=run.server.token).url if connected else url)
    wait_for(lambda: shown(tab) == ["The copy in object storage is 3s behind. It has no checkpoint yet."])
    copy |= {"checkpoint": "step-00001200", "seconds_behind": 125, "unsent_bytes": 2_500_000, "error": "Timed out"}
    run.set_status("running", remote=copy)
    tab.sees("is 2m 05s behind, with 2.5 MB to send. Its latest checkpoint is of step 1,200. Sending fails: Timed out.")
    run.end("finished", remote=copy)
    wait_for(lambda: shown(tab) == [])
