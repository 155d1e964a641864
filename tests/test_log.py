"""The channels of the log, and the masking of secrets in it."""

from pathlib import Path

import pytest

from dtrain import log

pytestmark = pytest.mark.quick


def test_other_channels_than_the_chosen_give_only_warnings(caplog):
    with log.use_levels("DEBUG", ["data"]):
        log.data.debug("chosen")
        log.net.info("not chosen")
        log.net.warning("a warning")
    assert caplog.messages == ["chosen", "a warning"]


def test_warnings_and_marked_lines_are_notices_at_any_level_with_secrets_masked_and_floods_cut(caplog):
    with log.use_levels("ERROR", None), log.masking_secrets(["sesame"]):
        log.std.warning("open %s", "sesame")
        log.std.info("marked", extra=log.NOTICE)
        log.std.info("not marked")
        log.std.warning("shown elsewhere", extra=log.NO_NOTICE)
        assert log.take_notices() == [f"open {log.MASK}", "marked"]
        for row in range(1000):
            log.data.warning("row %d", row)
        assert len(log.take_notices()) == log.MAX_NOTICES_PER_LINE
    assert caplog.messages == []


def test_a_secret_is_masked_in_any_spelling_for_as_long_as_it_is_hidden():
    with log.masking_secrets(["open/sesame"]):
        assert log.masked("open/sesame or open%2Fsesame") == f"{log.MASK} or {log.MASK}"
    assert log.masked("open/sesame") == "open/sesame"


def test_lines_from_before_there_was_a_file_reach_it():
    with log.handled_by(log.BufferedFileHandler()) as handler:
        log.std.warning("early")
        handler.path = Path("log.txt")
        log.std.warning("late")
    assert [line.split()[-1] for line in Path("log.txt").read_text().splitlines()] == ["early", "late"]
