"""loggers/metrics.csv: a row for each step at which something was measured."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dtrain.link.messages import Message
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS
from dtrain.utils.files import atomic, refuse_foreign
from dtrain.utils.spreadsheet import inert

Row = dict[str, Any]


class CsvLogger(Logger):
    """The file's last row is written again with each flush, since more of its step may have come."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._path = folder / LOGGERS / "metrics.csv"
        self._columns: list[str] = []
        self._rows: list[Row] = []  # the last that was written, and the later ones
        self._end = 0  # of the rows before those, in the file

    def open(self, record: str | None, start: Message) -> str:
        refuse_foreign(self._path, rb"\Astep,epoch[,\r]")
        self._columns, self._rows, self._end = [], self._written() if record and self._path.exists() else [], 0
        return self._path.name

    def _written(self) -> list[Row]:
        with self._path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        if not self._rows or int(self._rows[-1]["step"]) != step:
            self._rows.append({"step": step})
        self._rows[-1] |= {inert(name): value for name, value in values.items()}

    def image(self, step: int, name: str, png: bytes) -> None:
        """A table has no place for it."""

    def flush(self) -> None:
        columns = list(dict.fromkeys(["step", "epoch", *self._columns, *(name for row in self._rows for name in row)]))
        if columns == self._columns:
            self._write(self._path, self._rows)
            return
        earlier = self._written()[:-1] if self._end else []
        self._columns, self._end = columns, 0
        with atomic(self._path) as draft:
            draft.touch()
            self._write(draft, [dict(zip(columns, columns, strict=True)), *earlier, *self._rows])

    def _write(self, path: Path, rows: Iterable[Row]) -> None:
        with path.open("r+", encoding="utf-8", newline="") as file:
            file.seek(self._end)
            writer = csv.DictWriter(file, self._columns)
            for row in rows:
                self._end = file.tell()
                writer.writerow(row)
        self._end = self._end if self._rows else path.stat().st_size
        del self._rows[:-1]

    def close(self, state: str) -> None:
        """The file is closed after each flush."""


LOGGER = CsvLogger
