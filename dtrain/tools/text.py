"""Plain text for the tools' reports and tables."""

import re
from collections.abc import Sequence

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_HARMLESS = re.compile(r"\s*(-|[-+][.,]?\d[\d.,'\u2019\u00a0\u202f ]*+([eE][-+]?\d+)?%?)\s*")


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """Lines of a table whose first `left` columns are text and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        (
            cell.ljust(width) if i < left else cell.rjust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
    return ["  ".join(cells).rstrip() for cells in aligned]


def inert(cell: str) -> str:
    """The cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
