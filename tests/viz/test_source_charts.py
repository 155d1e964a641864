"""The charts of a mixture's sources, in headless Chromium."""

from support.waiting import wait_for


def test_sources_share_a_chart_of_losses_and_one_of_shares(run, url, tab):
    run.train([1.0], **{"web/share": 0.75, "books/share": 0.25, "web/loss": 0.5, "books/loss": 2.5})
    run.end("finished")
    tab.open(url)

    assert wait_for(lambda: tab.line("loss by source", "books")) == {1: 2.5}
    assert (tab.line("share by source", "web"), tab.line("share by source", "books")) == ({1: 0.75}, {1: 0.25})
