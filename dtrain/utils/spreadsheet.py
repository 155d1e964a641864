"""Escapes the user's text for CSV files that a spreadsheet will open."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_NUMBER_OR_DASH = re.compile(r"\s*(-|[-+][.,]?\d[\d.,'\u2019\u00a0\u202f ]*+([eE][-+]?\d+)?%?)\s*")


def escape_csv_formula(cell: str) -> str:
    """Return the cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER_OR_DASH.fullmatch(cell) else cell
