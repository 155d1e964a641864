"""What a CSV file and a DataFrame are to their readers: named columns of text, in blocks of rows."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain.data.sets import cells
from dtrain.errors import ConfigError, did_you_mean
from dtrain.extras import require

HEAD_ROWS = 200  # the header, and a number that shows the decimal mark, are looked for in these


def column_key(name: str) -> str:
    """Return the key by which column names match, whatever their letter case and spacing."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


class TableSource:
    """A table with this header. Its `str` is what messages call it."""

    path: Path | None = None
    delimiter = ","
    decimal: str | None = None  # the decimal mark, if it is known
    categorical: frozenset[int] = frozenset()  # the positions of the columns that it declares to hold categories
    _header_advice = ""  # for a column that is missing, and has no near miss

    def __init__(self, title: str, header: list[str], header_location: str) -> None:
        self._title = title
        self._header_location = header_location
        self.names = [" ".join(name.split()) for name in header]
        self._keys = [column_key(name) for name in header]

    def __str__(self) -> str:
        return self._title

    def has_column(self, name: str) -> bool:
        return column_key(name) in self._keys

    def index(self, name: str) -> int:
        """Return the position of the one column with this name, or raise ConfigError."""
        key = column_key(name)
        count = self._keys.count(key)
        if count == 1:
            return self._keys.index(key)
        location = self._header_location
        if count:
            raise ConfigError(f"{location}: {count} columns are named {name}. Rename all but one.")
        hint = did_you_mean(name, self.names) or f" {self._header_advice}"
        raise ConfigError(f"{location}: no column is named {name}, among {', '.join(self.names)!r:.300}.{hint}")

    def blocks(self) -> Iterator["Block"]:
        """Yield the rows, a block at a time."""
        raise NotImplementedError

    def read_all(self) -> "Block":
        """Return all rows as one block."""
        blocks = list(self.blocks())
        if not blocks:
            raise ConfigError(f"{self} has no rows under its header.")
        table = require("pyarrow", "Reading a table").concat_batches([block.table for block in blocks])
        return Block(self, table, np.concatenate([block.rows for block in blocks]))


@dataclass
class Block:
    """Some rows of a table."""

    source: TableSource
    table: Any  # Arrow's, of the cells as text
    rows: NDArray[Any]  # their numbers as a spreadsheet shows them, or their labels in a DataFrame's index

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, mask: NDArray[np.bool_]) -> "Block":
        """Return a block of the rows in the mask."""
        return self if mask.all() else Block(self.source, self.table.filter(mask), self.rows[mask])

    def take(self, positions: Sequence[int]) -> "Block":
        """Return a block of the rows at these positions."""
        return Block(self.source, self.table.take(list(positions)), self.rows[list(positions)])

    def column(self, which: str | int) -> cells.Cells:
        """Return the cells of a column, which is given by its name or its position."""
        source = self.source
        index = source.index(which) if isinstance(which, str) else which
        name = source.names[index] or str(index + 1)
        # Semicolons are what spreadsheets write where 1.234 may be over a thousand.
        point_may_group = source.delimiter == ";"
        return cells.Cells(self.table.column(index), self.rows, str(source), name, source.decimal, point_may_group)
