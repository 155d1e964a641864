"""Bringing the trials' warnings to the study's terminal, each once and not once for every trial."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from dtrain import log


class TrialWarning(NamedTuple):
    kind: str  # the text without its values, which differ from trial to trial
    text: str


class WarningCollector(logging.Handler):
    """Keeps the first warning of each kind that a task logs."""

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[str, str] = {}  # by kind

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and not record.exc_info:
            self._texts.setdefault(str(record.msg), log.masked(record.getMessage()))

    @property
    def warnings(self) -> list[TrialWarning]:
        return [TrialWarning(kind, text) for kind, text in self._texts.items()]


class WarningPrinter:
    """Logs the first warning of each kind that any trial has given."""

    def __init__(self) -> None:
        self._shown_kinds: set[str] = set()

    def show(self, trial: str, warnings: Sequence[TrialWarning]) -> None:
        for kind, text in warnings:
            if kind not in self._shown_kinds:
                self._shown_kinds.add(kind)
                log.std.warning("%-9s %s: %s", "warning", trial, text)
