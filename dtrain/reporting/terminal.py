"""A run's terminal output: a header, a line per epoch, a progress bar on a terminal, and a closing line."""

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
def _ignoring_broken_output(stream: Any = None) -> Iterator[None]:
    """Keep the run alive if a pipe closes or the terminal is lost. All later output to that stream is dropped."""
    try:
        yield
    except (OSError, ValueError, SystemExit):  # rich exits on a broken pipe
        with suppress(OSError, ValueError), Path(os.devnull).open("w") as devnull:
            os.dup2(devnull.fileno(), (stream or sys.stdout).fileno())


def _highlight(line: str, warning: bool) -> Text:
    """Style a log line: dim labels and durations, a bold epoch or end, and a green star for a new best."""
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
        self._last_output_time = monotonic()
        self._status: Message = {}  # the latest value of each field that the progress line shows
        self._notebook = NotebookView() if in_notebook() else None

    @classmethod
    @contextmanager
    def attached(cls, ctx: Opt, rank: int, quiet: bool = False) -> Iterator["Terminal"]:
        """Print dtrain's log for the duration of the block. Ranks other than the chief print only errors."""
        terminal = cls(rank)
        if rank and ctx.debug.level not in ("TRACE", "DEBUG"):
            terminal.setLevel(logging.ERROR)  # the chief says the same
        if quiet:
            terminal.setLevel(logging.CRITICAL)
        with log.use_levels(ctx.debug.level, ctx.debug.channel), log.handled_by(terminal):
            yield terminal

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:  # a traceback is for log.txt: the exception itself is on its way to the user
            return
        line = log.masked(self._prefix + record.getMessage())
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning and not self._console.is_terminal else sys.stdout
        with _ignoring_broken_output(stream):
            encoding = getattr(stream, "encoding", None) or "utf-8"
            line = line.encode(encoding, "backslashreplace").decode(encoding)
            if self._console.is_terminal:
                self._console.print(_highlight(line, warning))
            else:
                self._last_output_time = monotonic()
                print(line, file=stream, flush=True)

    @property
    def _shows_progress(self) -> bool:
        return self.level <= logging.INFO and log.shows(log.train, logging.INFO)

    def on_message(self, kind: str, message: Message) -> None:
        """Log a command's answer, or update the progress display, from one of the run's messages."""
        if kind == "ack":
            _log_ack(message)
        if not self._shows_progress:
            return
        if kind in ("start", "plan", "tb", "sys", "state"):
            self._status |= {
                key: message[key] for key in ("s", "total", "loss", "speed", "eta", "state") if key in message
            }
        if self._notebook:
            self._update_notebook(self._notebook, kind, message)
        elif kind == "state" and message["state"] not in LIVE:
            self._remove_bar()
        elif self._is_redraw_due(kind):
            self._draw_progress(Opt(self._status))

    def _update_notebook(self, notebook: NotebookView, kind: str, message: Message) -> None:
        notebook.add(message)
        if kind in ("tb", "tm", "state") and "loss" in self._status:
            status = Opt(self._status)
            notebook.draw(status["s"], status.total, _format_progress(status), force=kind == "state")

    def _is_redraw_due(self, kind: str) -> bool:
        """Whether to show progress after a message. A new state shows at once, but only on a terminal."""
        if kind == "tb":
            interval = REDRAW_SECONDS if self._console.is_terminal else PIPED_SECONDS
            return monotonic() - self._last_output_time > interval
        return kind == "state" and self._console.is_terminal

    @_ignoring_broken_output()
    def _draw_progress(self, status: Opt) -> None:
        self._last_output_time = monotonic()
        if not self._console.is_terminal:
            log.train.info(_format_progress(status))
            return
        if self._bar is None:
            columns = BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
            self._bar.add_task("")
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            description=_format_progress(status),
            total=status.total,
            completed=status.s,
            refresh=True,
        )

    @_ignoring_broken_output()
    def _remove_bar(self) -> None:
        if self._bar is not None:
            bar = self._bar
            self._bar = None
            bar.stop()

    def close(self) -> None:
        self._remove_bar()
        super().close()


def _format_progress(status: Opt) -> str:
    parts = [f"step {status.s:,}/{status.total:,}" if status.total else f"step {status.s:,}"]
    if status.loss is not None:
        parts.append(f"loss {_format_number(status.loss)}")
    if status.state not in (None, "running"):
        parts.append(status["state"])
    elif status.speed:
        parts.append(f"{status.speed:,.0f} samples/s")
        if status.eta:
            parts.append(f"{_format_duration(status.eta)} left")
    return "  ".join(parts)


def _log_ack(ack: Message) -> None:
    command = Command.read(ack)
    if ack["by"] in ("replay", "restart"):
        log.net.debug("step %d: %s (%s)", ack["s"], command, ack["by"])
    elif ack["ok"]:
        text = f"rollback to step {ack['s']}" if "left" in ack else str(command)
        if ack.get("undo"):
            text += f", which `rollback {ack['undo']}` undoes"
        log.net.info("step %d: %s (%s)", ack.get("left", ack["s"]), text, ack["by"])
    else:
        # A refused command may hold anything, so its control characters are escaped.
        why = ascii(ack["why"])[1:-1]
        log.net.warning("step %d: %s was refused: %s", ack["s"], ascii(str(command)), why, extra=log.NO_NOTICE)


def _format_duration(seconds: float) -> str:
    if seconds >= 100:
        return str(timedelta(seconds=round(seconds)))
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def _format_number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.3e}"


def format_scores(scores: Mapping[str, float]) -> str:
    """Format metrics on one line, as in "loss 0.1234 top1 0.9800"."""
    return " ".join(f"{name} {_format_number(value)}" for name, value in scores.items())


def format_confusion_matrix(classes: Sequence[str], counts: Sequence[Sequence[int]]) -> str:
    """Format a confusion matrix as a table, with a row for each true class."""
    rows = ([name, *map(str, row)] for name, row in zip(classes, counts, strict=False))
    return text_table(["true \\ predicted", *classes[: len(counts)]], rows)


def format_history_row(row: Mapping[str, Any], max_ep: int | None, best: bool, seconds: float) -> str:
    """Format a row of the history, with a star if it is the `best`. top5 is left out, so that the line fits."""
    epoch = f"{round(row['epoch'], 2):>{len(str(max_ep or 0))}g}"
    position = f"epoch {epoch}/{max_ep}" if max_ep else f"epoch {epoch} step {row['step']}"
    parts = [position, f"lr {row['lr']:<8.3g}"]
    for phase in ("train", "valid"):
        if scores := {name: value for name, value in row[phase].items() if not name.endswith("top5")}:
            parts.append(f"{phase} {format_scores(scores)}")
    return "  ".join(parts) + (" *  " if best else "    ") + _format_duration(seconds)
