"""Interleaving the batches of several sources into one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dtrain.data.order import Indices
from dtrain.utils import nests


class Mismatch(Exception):
    """One of the batches does not go with the first."""

    def __init__(self, part: int, why: str) -> None:
        super().__init__(why)
        self.part = part


def interleave(batches: Sequence[Any], rows: Indices) -> Any:
    """Join batches of the same form. `rows` has the row that each of their samples gets. Raises Mismatch."""
    return batches[0] if len(batches) == 1 else _join(batches, torch.from_numpy(rows.argsort()))


def _join(parts: Sequence[Any], order: Tensor) -> Any:
    first = parts[0]
    form = _form(first)
    for number, part in enumerate(parts[1:], 1):
        if _form(part) != form:
            raise Mismatch(number, f"one has {_describe(first)}, and the other {_describe(part)}")
    if form[0] == "tensor":
        joined = torch.cat(list(parts))
        if joined.shape[0] != order.shape[0]:
            raise Mismatch(1, "their batches have a tensor without a row for each sample")
        return joined.index_select(0, order if joined.is_cpu else order.to(joined.device, non_blocking=True))
    if form[0] == "texts":
        texts = [text for part in parts for text in part]
        return type(first)(texts[row] for row in order.tolist())
    if form[0] == "mapping":
        return nests.with_children(first, [_join([part[key] for part in parts], order) for key in first])
    if form[0] == "sequence":
        return nests.with_children(first, [_join(column, order) for column in zip(*parts, strict=True)])
    raise Mismatch(1, f"their batches have {_describe(first)}, which dtrain cannot join")


def _form(part: Any) -> tuple[Any, ...]:
    """What has to be equal for parts to be joined."""
    if isinstance(part, Tensor) and part.ndim:
        return "tensor", part.shape[1:], part.dtype
    if isinstance(part, Mapping):
        return "mapping", set(part)
    if isinstance(part, list | tuple):
        return ("texts",) if part and isinstance(part[0], str | bytes) else ("sequence", len(part))
    return ("other",)


def _describe(part: Any) -> str:
    kind = _form(part)[0]
    if kind == "tensor":
        return f"{str(part.dtype).removeprefix('torch.')} of the shape {list(part.shape[1:])}"
    if kind == "mapping":
        return f"the keys {list(part)}"
    if kind == "sequence":
        return f"{len(part)} fields"
    return "a text" if kind == "texts" else f"a {type(part).__name__}"
