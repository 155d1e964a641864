"""Exhibits: the images, text and tables that a run shows, as journal messages of bounded size."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.link.messages import MAX_ROWS, MAX_TEXT, Message
from dtrain.reporting.pictures import image_grid

MAX_CELL_CHARACTERS = 1000
MAX_COLUMNS = 50
CELL_PIXELS = 64  # the longer side of an image in a table


def exhibit_message(name: str, content: Any) -> Message:
    """The image, text or table message for what `Trainer.show` was given. Raises ConfigError for anything else."""
    name = _sanitize(name, MAX_CELL_CHARACTERS)
    if isinstance(content, Tensor):
        return {"t": "image", "name": name, "png": image_grid(content)}
    if isinstance(content, str):
        return {"t": "text", "name": name, "text": _sanitize(content, MAX_TEXT)}
    if hasattr(content, "to_dict"):  # a DataFrame
        content = content.head(MAX_ROWS).to_dict("records")
    if isinstance(content, Iterable) and not isinstance(content, Mapping):
        rows = list(islice(content, MAX_ROWS))
        if all(isinstance(row, Mapping) for row in rows):
            columns = list(dict.fromkeys(key for row in rows for key in row))
            return table_message(name, columns, [[row.get(key, "") for key in columns] for row in rows])
        if all(isinstance(row, list | tuple | Tensor | np.ndarray) for row in rows):
            return table_message(name, range(1, max(map(len, rows)) + 1), rows)
    raise ConfigError(f"show takes images as a tensor, text, or a list of rows as dicts or lists; not {content!r:.60}.")


def table_message(name: str, columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Message:
    """A table message, without the columns beyond MAX_COLUMNS."""
    cells = [list(map(_encode_cell, row[:MAX_COLUMNS])) for row in rows]
    headers = [_sanitize(column, MAX_CELL_CHARACTERS) for column in columns[:MAX_COLUMNS]]
    return {"t": "table", "name": name, "columns": headers, "rows": cells}


def _encode_cell(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 3:
        return {"png": image_grid(value, CELL_PIXELS)}
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    return value if isinstance(value, int | float) else _sanitize(value, MAX_CELL_CHARACTERS)


def _sanitize(value: Any, max_length: int) -> str:
    """A value as truncated text, without secrets or the lone surrogates that a model's decoded bytes may have."""
    return log.masked(str(value))[:max_length].encode(errors="replace").decode()
