"""What a run prints: a header, a line per epoch, a progress bar on a terminal, and a closing line."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

from dtrain import log
from dtrain.config.opt import Opt
from dtrain.link.messages import Command, Message
from dtrain.link.status import LIVE
from dtrain.reporting.notebook import NotebookView, in_notebook
from dtrain.utils.text_table import text_table

REDRAW_SECONDS = 0.4
PIPED_SECONDS = 30.0  # between two progress lines, when no other line has been printed


@contextmanager
def _harmless(stream: Any = None) -> Iterator[None]:
    """A closed pipe or a lost terminal is no reason to lose the run. All that is printed to it is dropped."""
    try:
        yield
    except (OSError, ValueError, SystemExit):  # rich exits on a broken pipe
        with suppress(OSError, ValueError), Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), (stream or sys.stdout).fileno())


def _styled(line: str, warning: bool) -> Text:
    text = Text(line, style="yellow" if warning else "")
    text.highlight_regex(
        r"^(model|data|device|run|page) (?= )|\b(train|valid)(?= \S+ [-\dn])|[\d.:]+s?$(?<=\ds)", "dim"
    )
    text.highlight_regex(r"^(Finished|Stopped|epoch +[\d./]+)", "bold")
    text.highlight_regex(r" \*(?= |$)", "bold green")
    return text


class Terminal(logging.Handler):
    """Prints the log, and follows the run's messages to show its progress."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._prefix = f"[rank {rank}] " if rank else ""
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._shown = monotonic()
        self._latest: Message = {}
        self._notebook = NotebookView() if in_notebook() else None

    @classmethod
    @contextmanager
    def attached(cls, ctx: Opt, rank: int, quiet: bool = False) -> Iterator["Terminal"]:
        terminal = cls(rank)
        if rank and ctx.debug.level not in ("TRACE", "DEBUG"):
            terminal.setLevel(logging.ERROR)  # the chief says the same
        if quiet:
            terminal.setLevel(logging.CRITICAL)
        with log.levels(ctx.debug.level, ctx.debug.channel), log.handled_by(terminal):
            yield terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:  # it is for log.txt: the exception itself is on its way to the user
            return
        line, warning = log.masked(self._prefix + record.getMessage()), record.levelno >= logging.WARNING
        stream = sys.stderr if warning and not self._console.is_terminal else sys.stdout
        with _harmless(stream):
            encoding = getattr(stream, "encoding", None) or "utf-8"
            line = line.encode(encoding, "backslashreplace").decode(encoding)
            if self._console.is_terminal:
                self._console.print(_styled(line, warning))
            else:
                self._shown = monotonic()
                print(line, file=stream, flush=True)

    @property
    def _shows_progress(self) -> bool:
        return self.level <= logging.INFO and log.train.isEnabledFor(logging.INFO)

    def listen(self, kind: str, message: Message) -> None:
        if kind == "ack":
            _log_ack(message)
        if not self._shows_progress:
            return
        if kind in ("start", "plan", "tb", "sys", "state"):
            self._latest |= {
                key: message[key] for key in ("s", "total", "loss", "speed", "eta", "state") if key in message
            }
        if self._notebook:
            self._notebook.add(kind, message)
            if kind in ("tb", "tm", "state") and "loss" in self._latest:
                now = Opt(self._latest)
                self._notebook.draw(now["s"], now.total, _progress(now), last=kind == "state")
        elif kind == "state" and message["state"] not in LIVE:
            self._hide()
        elif kind in ("tb", "state"):
            wait = REDRAW_SECONDS if self._console.is_terminal else PIPED_SECONDS
            if monotonic() - self._shown > wait if kind == "tb" else self._console.is_terminal:
                self._show(Opt(self._latest))

    @_harmless()
    def _show(self, now: Opt) -> None:
        self._shown = monotonic()
        if not self._console.is_terminal:
            log.train.info(_progress(now))
            return
        if self._bar is None:
            columns = BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], description=_progress(now), total=now.total, completed=now.s, refresh=True
        )

    @_harmless()
    def _hide(self) -> None:
        if self._bar is not None:
            bar, self._bar = self._bar, None
            bar.stop()

    def close(self) -> None:
        self._hide()
        super().close()


def _progress(now: Opt) -> str:
    words = [f"step {now.s:,}" + (f"/{now.total:,}" if now.total else "")]
    words += [f"loss {_number(now.loss)}"] if now.loss is not None else []
    if now.state not in (None, "running"):
        words.append(now["state"])
    elif now.speed:
        words += [f"{now.speed:,.0f} samples/s", *([f"{_seconds(now.eta)} left"] if now.eta else [])]
    return "  ".join(words)


def _log_ack(ack: Message) -> None:
    command = Command.read(ack)
    if ack["by"] in ("replay", "restart"):
        log.net.debug("step %d: %s (%s)", ack["s"], command, ack["by"])
    elif ack["ok"]:
        words = f"rollback to step {ack['s']}" if "left" in ack else str(command)
        words += f", which `rollback {ack['undo']}` undoes" if ack.get("undo") else ""
        log.net.info("step %d: %s (%s)", ack.get("left", ack["s"]), words, ack["by"])
    else:
        log.net.warning("step %d: %s was refused: %s", ack["s"], ascii(str(command)), ascii(ack["why"])[1:-1])


def _seconds(seconds: float) -> str:
    if seconds >= 100:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.3e}"


def scores_text(scores: Mapping[str, float]) -> str:
    return " ".join(f"{name} {_number(value)}" for name, value in scores.items())


def matrix_text(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> str:
    rows = ([name, *map(str, row)] for name, row in zip(classes, counts, strict=False))
    return text_table(["true \\ predicted", *classes[: len(counts)]], rows)


def history_line(row: Mapping[str, Any], max_ep: int | None, best: bool, seconds: float) -> str:
    """A line of the history. top5 is left to the dashboard, so that the line fits."""
    words = [
        f"epoch {round(row['epoch'], 2):>{len(str(max_ep or 0))}g}"
        + (f"/{max_ep}" if max_ep else f" step {row['step']}"),
        f"lr {row['lr']:<8.3g}",
    ]
    for phase in ("train", "valid"):
        if scores := {name: value for name, value in row[phase].items() if not name.endswith("top5")}:
            words.append(f"{phase} {scores_text(scores)}")
    return "  ".join(words) + (" *  " if best else "    ") + _seconds(seconds)
