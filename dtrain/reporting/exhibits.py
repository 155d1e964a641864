"""Pictures, text and tables as messages, bounded in size."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.link.messages import MAX_ROWS, MAX_TEXT, Message
from dtrain.reporting.pictures import image_grid

MAX_CELL = 1000  # characters
MAX_COLUMNS = 50
CELL_SIDE = 64  # pixels


def exhibit(name: str, content: Any) -> Message:
    """What `Trainer.show` sends."""
    name = _text(name, MAX_CELL)
    if isinstance(content, Tensor):
        return {"t": "image", "name": name, "png": image_grid(content)}
    if isinstance(content, str):
        return {"t": "text", "name": name, "text": _text(content, MAX_TEXT)}
    if hasattr(content, "to_dict"):  # a DataFrame
        content = content.head(MAX_ROWS).to_dict("records")
    if isinstance(content, Iterable) and not isinstance(content, Mapping):
        rows = list(islice(content, MAX_ROWS))
        if all(isinstance(row, Mapping) for row in rows):
            columns = list(dict.fromkeys(key for row in rows for key in row))
            return table(name, columns, [[row.get(key, "") for key in columns] for row in rows])
        if all(isinstance(row, list | tuple | Tensor | np.ndarray) for row in rows):
            return table(name, range(1, max(map(len, rows)) + 1), rows)
    raise ConfigError(f"show takes images as a tensor, text, or a list of rows as dicts or lists; not {content!r:.60}.")


def table(name: str, columns: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Message:
    cells = [list(map(_cell, row[:MAX_COLUMNS])) for row in rows]
    return {"t": "table", "name": name, "columns": [_text(c, MAX_CELL) for c in columns[:MAX_COLUMNS]], "rows": cells}


def _cell(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 3:
        return {"png": image_grid(value, CELL_SIDE)}
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    return value if isinstance(value, int | float) else _text(value, MAX_CELL)


def _text(value: Any, most: int) -> str:
    """Without secrets, and without the halves of characters that a model's decoded bytes may have."""
    return log.masked(str(value))[:most].encode(errors="replace").decode()
