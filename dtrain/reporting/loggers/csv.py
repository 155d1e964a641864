"""loggers/metrics.csv: a row for each step at which something was measured."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dtrain.link.messages import Message
from dtrain.reporting.loggers.base import Logger
from dtrain.reporting.loggers.processes import LOGGERS
from dtrain.utils.files import atomic_write, check_safe_to_overwrite
from dtrain.utils.spreadsheet import escape_csv_formula

Row = dict[str, Any]


class CsvLogger(Logger):
    """Appends to a CSV file. Each flush rewrites the last row, since more values of its step may have come."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._path = folder / LOGGERS / "metrics.csv"
        self._columns: list[str] = []
        self._pending_rows: list[Row] = []  # the last that was written, and the later ones
        self._pending_offset = 0  # where the first of those begins in the file

    def open(self, record: str | None, start: Message) -> str:
        check_safe_to_overwrite(self._path, rb"\Astep,epoch[,\r]")
        self._columns = []
        self._pending_rows = self._read_rows() if record and self._path.exists() else []
        self._pending_offset = 0
        return self._path.name

    def _read_rows(self) -> list[Row]:
        with self._path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        if not self._pending_rows or int(self._pending_rows[-1]["step"]) != step:
            self._pending_rows.append({"step": step})
        self._pending_rows[-1] |= {escape_csv_formula(name): value for name, value in values.items()}

    def image(self, step: int, name: str, png: bytes) -> None:
        """Ignore an image, for which a CSV file has no place."""

    def flush(self) -> None:
        pending_names = [name for row in self._pending_rows for name in row]
        columns = list(dict.fromkeys(["step", "epoch", *self._columns, *pending_names]))
        if columns == self._columns:
            self._write_rows(self._path, self._pending_rows)
        else:
            self._rewrite_file(columns)

    def _rewrite_file(self, columns: list[str]) -> None:
        """Replace the file with one that has new columns."""
        earlier_rows = self._read_rows()[:-1] if self._pending_offset else []
        header = {column: column for column in columns}
        self._columns = columns
        self._pending_offset = 0
        with atomic_write(self._path) as draft:
            draft.touch()
            self._write_rows(draft, [header, *earlier_rows, *self._pending_rows])

    def _write_rows(self, path: Path, rows: Iterable[Row]) -> None:
        """Write rows from the pending offset on. The last one stays pending."""
        with path.open("r+", encoding="utf-8", newline="") as file:
            file.seek(self._pending_offset)
            writer = csv.DictWriter(file, self._columns)
            for row in rows:
                self._pending_offset = file.tell()
                writer.writerow(row)
        if not self._pending_rows:
            self._pending_offset = path.stat().st_size
        del self._pending_rows[:-1]

    def close(self, state: str) -> None:
        """Do nothing, since the file is closed after each flush."""


LOGGER = CsvLogger
