"""A CSV file as named columns of text, however a spreadsheet has laid it out."""

import csv
import io
import mmap
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain.config.paths import local_path
from dtrain.data.sets import cells
from dtrain.errors import ConfigError, did_you_mean
from dtrain.extras import require

DELIMITERS = ",;\t|"
HEAD_ROWS = 200  # the header, and a number that shows the decimal mark, are looked for in these
BLOCK_BYTES = 1 << 18  # read at a time, which makes it the limit for one row


def key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


class CsvFile:
    """The header is the first row with the most `wanted` names, which settles the delimiter and passes over a title."""

    def __init__(
        self, path: Path | str, wanted: Collection[str], encoding: str | None = None, decimal: str | None = None
    ) -> None:
        self.path, self.encoding = local_path(path, "The table").expanduser(), encoding or "utf-8"
        try:
            with self.path.open(encoding=self.encoding, errors="replace") as file:
                head = file.read(BLOCK_BYTES).removeprefix("\ufeff")
        except (OSError, LookupError, UnicodeError) as error:
            raise ConfigError(f"{self.path.absolute()} cannot be read: {getattr(error, 'strerror', error)}.") from None
        if "\0" in head:
            raise self._not_text(str(self.path))
        keys = set(map(key, wanted))

        def merit(place: tuple[str, int]) -> tuple[int, bool, int, int]:
            names = set(map(key, tops[place[0]][place[1]][0])) - {""}
            return len(names & keys), len(names) > 1, -place[1], len(names)

        tops = {delimiter: _first_rows(head, delimiter) or [([], 0)] for delimiter in DELIMITERS}
        self.delimiter, index = max(((d, i) for d, rows in tops.items() for i in range(len(rows))), key=merit)
        (header, self._header_lines), *body = tops[self.delimiter][index:]
        self.names, self._header_row = [" ".join(name.split()) for name in header], index + 1
        self._keys = [key(name) for name in header]
        if len(head) >= BLOCK_BYTES - 1:
            del body[-1:]  # it may be cut short, and 1,500 would then read as 1,5
        self.decimal = decimal or cells.decimal_mark(cell for row, _ in body for cell in row)

    def has(self, name: str) -> bool:
        return key(name) in self._keys

    def index(self, name: str) -> int:
        if (count := self._keys.count(key(name))) == 1:
            return self._keys.index(key(name))
        place = f"{self.path}, row {self._header_row}"
        if count:
            raise ConfigError(f"{place}: {count} columns are named {name}. Rename all but one.")
        hint = did_you_mean(name, self.names) or " The file needs a row of column names above its data."
        raise ConfigError(f"{place}: no column is named {name}, among {', '.join(self.names)!r:.300}.{hint}")

    def blocks(self) -> Iterator["Block"]:
        """The rows under the header, a part at a time, less empty ones and repeats of the header."""
        arrow, reader = require("pyarrow", "Reading a table"), require("pyarrow.csv", "Reading a table")
        columns, last = [str(index) for index in range(len(self.names))], self._header_row
        options = (
            # With threads it does not count rows.
            reader.ReadOptions(
                use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._header_lines, column_names=columns
            ),
            reader.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False),
            reader.ConvertOptions(column_types=dict.fromkeys(columns, "string")),
        )
        try:
            with self._for_arrow() as path, reader.open_csv(path, *options) as batches:
                for batch in batches:
                    block = self._tidied(Block(self, batch, np.arange(last + 1, last + 1 + len(batch))))
                    last += len(batch)
                    if len(block):
                        yield block
        except UnicodeError:
            raise self._not_text(str(self.path)) from None
        except arrow.ArrowInvalid as error:
            raise self._explained(str(error), last) from None

    @contextmanager
    def _for_arrow(self) -> Iterator[str]:
        """The file in UTF-8, with lines of spaces emptied.

        Arrow can see to both, but it calls Python from a thread to do so, which hangs a process that exits meanwhile.
        """
        with self.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
            as_it_is = self.encoding == "utf-8" and not re.search(rb"\n(?:[ \t]|\xc2\xa0)+(?:[\r\n]|\Z)", content)
        if as_it_is:
            yield str(self.path)
            return
        with self.path.open(encoding=self.encoding) as file, NamedTemporaryFile("w", encoding="utf-8") as copy:
            copy.writelines("\n" if line.isspace() else line for line in file)
            copy.flush()
            yield copy.name

    def _explained(self, fault: str, last: int) -> ConfigError:
        found = re.search(r"Row #(\d+)", fault)
        row = f"row {int(found[1]) + self._header_row - self._header_lines}" if found else f"after row {last}"
        if ragged := re.search(r"(?s)columns, got (\d+): (.*)", fault):
            return ConfigError(
                f"{self.path}, {row}: {ragged[2]!r:.80} has {ragged[1]} cells, and the header has {len(self.names)}."
                f" Complete or delete the row, or quote any cell with {self.delimiter!r} in it."
            )
        if "invalid UTF8" in fault:
            return self._not_text(f"{self.path}, {row}")
        if "straddl" in fault:
            return ConfigError(
                f"{self.path}, {row}: a row is over the limit of {BLOCK_BYTES:,} bytes. Look for an unclosed quote."
            )
        return ConfigError(f"{self.path} has no rows that can be read ({fault}).")

    def whole(self) -> "Block":
        if not (blocks := list(self.blocks())):
            raise ConfigError(f"{self.path} has no rows under its header.")
        table = require("pyarrow", "Reading a table").concat_batches([block.table for block in blocks])
        return Block(self, table, np.concatenate([block.rows for block in blocks]))

    def _tidied(self, block: "Block") -> "Block":
        empty, header = np.ones(len(block), bool), np.ones(len(block), bool)
        for index, name in enumerate(self.names):
            column = block.column(index)
            # Arrow takes all that follows a stray quote as one cell, without a word.
            if (broken := column.count("\n") + column.count("\r") > 0).any():
                swallowed = broken & (column.count(self.delimiter) >= len(self.names) - 1)
                column.refuse(swallowed, "runs on into the next row. Close its quote, or take out the line break")
            if empty.any() or header.any():
                empty &= column.among([""])
                header &= column.among([name])
        return block.only(~(empty | header))

    def _not_text(self, place: str) -> ConfigError:
        return ConfigError(f'{place}: this is not {self.encoding} text. Save it as "CSV UTF-8", or set encoding.')


@dataclass
class Block:
    """Some rows of a CSV file."""

    csv_file: CsvFile
    table: Any  # Arrow's, of the cells as they are in the file
    rows: NDArray[np.int64]  # their numbers, as a spreadsheet shows them

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, chosen: NDArray[np.bool_]) -> "Block":
        return self if chosen.all() else Block(self.csv_file, self.table.filter(chosen), self.rows[chosen])

    def column(self, which: str | int) -> cells.Cells:
        csv_file = self.csv_file
        index = csv_file.index(which) if isinstance(which, str) else which
        name = csv_file.names[index] or str(index + 1)
        # Semicolons are what spreadsheets write where 1.234 may be over a thousand.
        return cells.Cells(
            self.table.column(index), self.rows, csv_file.path, name, csv_file.decimal, csv_file.delimiter == ";"
        )


def _first_rows(text: str, delimiter: str) -> list[tuple[list[str], int]]:
    """Each with the line that it ends on. Arrow cannot read a title and a header, which differ in width."""
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter), []
    try:
        for row in islice(reader, HEAD_ROWS):
            rows.append((row, reader.line_num))
    except csv.Error:  # an overlong cell: either this is not the delimiter, or reading the rows will name the fault
        pass
    return rows
