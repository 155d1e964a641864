"""Reading a pandas DataFrame as the CSV file that `to_csv(index=False)` would make of it, with its categories."""

from collections.abc import Iterator
from typing import Any

from dtrain.data.sets import cells
from dtrain.data.sets.table_source import HEAD_ROWS, Block, TableSource
from dtrain.extras import require


class DataFrameSource(TableSource):
    """A copy of a DataFrame's cells, as text. Messages call its rows by their labels in the index."""

    _header_advice = "If that is its index, call reset_index() on it first."

    def __init__(self, frame: Any, title: str, decimal: str | None = None) -> None:
        super().__init__(title, [str(name) for name in frame.columns], title)
        arrow = require("pyarrow", "Reading a table")
        columns = [arrow.array(_as_text(column, decimal), "string") for _, column in frame.items()]
        self._table = arrow.record_batch(columns, [str(index) for index in range(len(columns))])
        self._rows = frame.index.to_numpy()
        self.categorical = frozenset(index for index, dtype in enumerate(frame.dtypes) if dtype.name == "category")
        head = (text for column in columns for text in column[:HEAD_ROWS].to_pylist())
        self.decimal = decimal or cells.detect_decimal_mark(head)

    def blocks(self) -> Iterator[Block]:
        if len(self._table):
            yield Block(self, self._table, self._rows)


def _as_text(column: Any, decimal: str | None) -> list[str]:
    texts = column.astype(str).where(column.notna(), "").tolist()
    return [text.replace(".", decimal) for text in texts] if decimal and column.dtype.kind == "f" else texts
