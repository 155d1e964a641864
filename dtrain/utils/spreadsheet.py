"""Users' text in a file that a spreadsheet will open."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_HARMLESS = re.compile(r"\s*(-|[-+][.,]?\d[\d.,'\u2019\u00a0\u202f ]*+([eE][-+]?\d+)?%?)\s*")


def inert(cell: str) -> str:
    """The cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell
