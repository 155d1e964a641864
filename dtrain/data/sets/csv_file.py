"""Reading a CSV file as named columns of text, however a spreadsheet has laid it out."""

import csv
import io
import mmap
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from dtrain.config.paths import local_path
from dtrain.data.sets import cells
from dtrain.data.sets.table_source import HEAD_ROWS, Block, TableSource, column_key
from dtrain.errors import ConfigError
from dtrain.extras import require

DELIMITERS = ",;\t|"
BLOCK_BYTES = 1 << 18  # read at a time, which makes it the limit for one row
_LINE_OF_SPACES = re.compile(rb"\n(?:[ \t]|\xc2\xa0)+(?:[\r\n]|\Z)")


class CsvFile(TableSource):
    """A CSV file, with its delimiter, header and decimal mark detected.

    The header is the first row with the most `wanted` names, which settles the delimiter and skips any title.
    """

    path: Path
    _header_advice = "The file needs a row of column names above its data."

    def __init__(
        self,
        path: PathLike[str] | str,
        wanted: Collection[str],
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> None:
        self.path = local_path(path, "The table").expanduser()
        self.encoding = encoding or "utf-8"
        head = self._read_head()
        rows_by_delimiter = {delimiter: _first_rows(head, delimiter) or [_Row([], 0)] for delimiter in DELIMITERS}
        self.delimiter, header_index = _find_header(rows_by_delimiter, wanted)
        header, *body = rows_by_delimiter[self.delimiter][header_index:]
        self._header_row = header_index + 1  # as a spreadsheet counts
        self._header_lines = header.last_line  # more than that, if a cell has a line break
        super().__init__(str(self.path), header.texts, f"{self.path}, row {self._header_row}")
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

    def blocks(self) -> Iterator[Block]:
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

    def _clean(self, block: Block) -> Block:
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


class _Row(NamedTuple):
    texts: list[str]
    last_line: int


def _find_header(rows_by_delimiter: Mapping[str, list[_Row]], wanted: Collection[str]) -> tuple[str, int]:
    """Return the delimiter, and the index of the row, that make the best header."""
    wanted_keys = set(map(column_key, wanted))

    def score(candidate: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, index = candidate
        keys = set(map(column_key, rows_by_delimiter[delimiter][index].texts)) - {""}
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
