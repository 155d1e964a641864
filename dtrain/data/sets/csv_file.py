"""Reading a CSV file as named columns of text, however a spreadsheet has laid it out."""

import csv
import io
import mmap
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtrain.config.paths import local_path
from dtrain.data.sets import cells
from dtrain.errors import ConfigError, did_you_mean
from dtrain.extras import require

DELIMITERS = ",;\t|"
HEAD_ROWS = 200  # the header, and a number that shows the decimal mark, are looked for in these
BLOCK_BYTES = 1 << 18  # read at a time, which makes it the limit for one row
_LINE_OF_SPACES = re.compile(rb"\n(?:[ \t]|\xc2\xa0)+(?:[\r\n]|\Z)")


def _column_key(name: str) -> str:
    """Return the key by which column names match, whatever their letter case and spacing."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


class CsvFile:
    """A CSV file, with its delimiter, header and decimal mark detected.

    The header is the first row with the most `wanted` names, which settles the delimiter and skips any title.
    """

    def __init__(
        self, path: Path | str, wanted: Collection[str], encoding: str | None = None, decimal: str | None = None
    ) -> None:
        self.path = local_path(path, "The table").expanduser()
        self.encoding = encoding or "utf-8"
        head = self._read_head()
        rows_by_delimiter = {delimiter: _first_rows(head, delimiter) or [_Row([], 0)] for delimiter in DELIMITERS}
        self.delimiter, header_index = _find_header(rows_by_delimiter, wanted)
        header, *body = rows_by_delimiter[self.delimiter][header_index:]
        self._header_row = header_index + 1  # as a spreadsheet counts
        self._header_lines = header.last_line  # more than that, if a cell has a line break
        self.names = [" ".join(name.split()) for name in header.texts]
        self._keys = [_column_key(name) for name in header.texts]
        if len(head) >= BLOCK_BYTES - 1:
            del body[-1:]  # it may be cut short, and 1,500 would then read as 1,5
        self.decimal = decimal or cells.detect_decimal_mark(text for row in body for text in row.texts)

    def _read_head(self) -> str:
        try:
            with self.path.open(encoding=self.encoding, errors="replace") as file:
                head = file.read(BLOCK_BYTES).removeprefix("\ufeff")
        except (OSError, LookupError, UnicodeError) as error:
            raise ConfigError(f"{self.path.absolute()} cannot be read: {getattr(error, 'strerror', error)}.") from None
        if "\0" in head:
            raise self._not_text_error(str(self.path))
        return head

    def has_column(self, name: str) -> bool:
        return _column_key(name) in self._keys

    def index(self, name: str) -> int:
        """Return the position of the one column with this name, or raise ConfigError."""
        key = _column_key(name)
        count = self._keys.count(key)
        if count == 1:
            return self._keys.index(key)
        location = f"{self.path}, row {self._header_row}"
        if count:
            raise ConfigError(f"{location}: {count} columns are named {name}. Rename all but one.")
        hint = did_you_mean(name, self.names) or " The file needs a row of column names above its data."
        raise ConfigError(f"{location}: no column is named {name}, among {', '.join(self.names)!r:.300}.{hint}")

    def blocks(self) -> Iterator["Block"]:
        """Yield the rows under the header, a block at a time, less empty ones and repeats of the header."""
        arrow = require("pyarrow", "Reading a table")
        arrow_csv = require("pyarrow.csv", "Reading a table")
        columns = [str(index) for index in range(len(self.names))]
        last_row = self._header_row
        options = (
            # With threads it does not count rows.
            arrow_csv.ReadOptions(
                use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._header_lines, column_names=columns
            ),
            arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(columns, "string")),
        )
        try:
            with self._path_for_arrow() as path, arrow_csv.open_csv(path, *options) as batches:
                for batch in batches:
                    row_numbers = np.arange(last_row + 1, last_row + 1 + len(batch))
                    block = self._clean(Block(self, batch, row_numbers))
                    last_row += len(batch)
                    if len(block):
                        yield block
        except UnicodeError:
            raise self._not_text_error(str(self.path)) from None
        except arrow.ArrowInvalid as error:
            raise self._explain_arrow_error(str(error), last_row) from None

    @contextmanager
    def _path_for_arrow(self) -> Iterator[str]:
        """Give the path of the file, or of a copy of it, in UTF-8 and with lines of spaces emptied.

        Arrow can see to both, but it calls Python from a thread to do so, which hangs a process that exits meanwhile.
        """
        with self.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as content:
            is_usable_as_it_is = self.encoding == "utf-8" and not _LINE_OF_SPACES.search(content)
        if is_usable_as_it_is:
            yield str(self.path)
            return
        with self.path.open(encoding=self.encoding) as file, NamedTemporaryFile("w", encoding="utf-8") as copy:
            copy.writelines("\n" if line.isspace() else line for line in file)
            copy.flush()
            yield copy.name

    def _explain_arrow_error(self, arrow_message: str, last_row: int) -> ConfigError:
        """Put an error message of Arrow's into words for the user. `last_row` is the last that was read."""
        if arrow_row := re.search(r"Row #(\d+)", arrow_message):
            row = f"row {int(arrow_row[1]) + self._header_row - self._header_lines}"
        else:
            row = f"after row {last_row}"
        if ragged := re.search(r"(?s)columns, got (\d+): (.*)", arrow_message):
            return ConfigError(
                f"{self.path}, {row}: {ragged[2]!r:.80} has {ragged[1]} cells, and the header has {len(self.names)}."
                f" Complete or delete the row, or quote any cell with {self.delimiter!r} in it."
            )
        if "invalid UTF8" in arrow_message:
            return self._not_text_error(f"{self.path}, {row}")
        if "straddl" in arrow_message:
            return ConfigError(
                f"{self.path}, {row}: a row is over the limit of {BLOCK_BYTES:,} bytes. Look for an unclosed quote."
            )
        return ConfigError(f"{self.path} has no rows that can be read ({arrow_message}).")

    def read_all(self) -> "Block":
        """Return all rows as one block."""
        blocks = list(self.blocks())
        if not blocks:
            raise ConfigError(f"{self.path} has no rows under its header.")
        table = require("pyarrow", "Reading a table").concat_batches([block.table for block in blocks])
        return Block(self, table, np.concatenate([block.rows for block in blocks]))

    def _clean(self, block: "Block") -> "Block":
        """Drop empty rows and repeats of the header, and refuse a cell that has swallowed the rows after it."""
        empty = np.ones(len(block), bool)
        header = np.ones(len(block), bool)
        for index, name in enumerate(self.names):
            column = block.column(index)
            # Arrow takes all that follows a stray quote as one cell, without a word.
            multiline = column.count("\n") + column.count("\r") > 0
            if multiline.any():
                swallowed = multiline & (column.count(self.delimiter) >= len(self.names) - 1)
                column.refuse(swallowed, "runs on into the next row. Close its quote, or take out the line break")
            if empty.any() or header.any():
                empty &= column.is_in([""])
                header &= column.is_in([name])
        return block.select(~(empty | header))

    def _not_text_error(self, location: str) -> ConfigError:
        return ConfigError(f'{location}: this is not {self.encoding} text. Save it as "CSV UTF-8", or set encoding.')


@dataclass
class Block:
    """Some rows of a CSV file."""

    csv_file: CsvFile
    table: Any  # Arrow's, of the cells as they are in the file
    rows: NDArray[np.int64]  # their numbers, as a spreadsheet shows them

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, mask: NDArray[np.bool_]) -> "Block":
        """Return a block of the rows in the mask."""
        return self if mask.all() else Block(self.csv_file, self.table.filter(mask), self.rows[mask])

    def column(self, which: str | int) -> cells.Cells:
        """Return the cells of a column, which is given by its name or its position."""
        csv_file = self.csv_file
        index = csv_file.index(which) if isinstance(which, str) else which
        name = csv_file.names[index] or str(index + 1)
        # Semicolons are what spreadsheets write where 1.234 may be over a thousand.
        point_may_group = csv_file.delimiter == ";"
        return cells.Cells(self.table.column(index), self.rows, csv_file.path, name, csv_file.decimal, point_may_group)


class _Row(NamedTuple):
    texts: list[str]
    last_line: int


def _find_header(rows_by_delimiter: Mapping[str, list[_Row]], wanted: Collection[str]) -> tuple[str, int]:
    """Return the delimiter, and the index of the row, that make the best header."""
    wanted_keys = set(map(_column_key, wanted))

    def score(candidate: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, index = candidate
        keys = set(map(_column_key, rows_by_delimiter[delimiter][index].texts)) - {""}
        return len(keys & wanted_keys), len(keys) > 1, -index, len(keys)

    candidates = [(delimiter, index) for delimiter, rows in rows_by_delimiter.items() for index in range(len(rows))]
    return max(candidates, key=score)


def _first_rows(text: str, delimiter: str) -> list[_Row]:
    """Parse the first rows with Python's csv module. Arrow cannot read a title and a header, which differ in width."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    rows = []
    try:
        for row in islice(reader, HEAD_ROWS):
            rows.append(_Row(row, reader.line_num))
    except csv.Error:  # an overlong cell: either this is not the delimiter, or reading the rows will name the fault
        pass
    return rows
