"""The terms that choose among runs, in the dashboard's filter and in `dtrain runs --where`."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dtrain.link import display
from dtrain.summaries.summary import finite_or_none

COMPARISONS = {
    "<=": operator.le, ">=": operator.ge, "!=": operator.ne, "<": operator.lt, ">": operator.gt, "=": operator.eq,
}  # fmt: skip
_SIGN = "|".join(COMPARISONS)
_CONDITION = re.compile(f"([^<>!=]+)({_SIGN})=?(.+)")
_TERM = re.compile(r"""(?:\[[^][]*\]|\{[^{}]*\}|"[^"]*"|'[^']*'|,\s+|\S)+""")  # a list or a quotation may have spaces
_PART_OF_NAME = re.compile(r",[\w.]+=|-[0-9a-f]{10}$")  # of a trial's, as in lr_initial=0.1,optim=SGD-0123456789


class Filter:
    """Terms that must all hold. Each is a word, or a condition such as `lr_initial<0.1` or `hidden=[64, 64]`."""

    def __init__(self, text: str) -> None:
        self._terms = _TERM.findall(re.sub(rf"\s*({_SIGN})\s*", r"\1", text))

    def passes(self, names: Sequence[str], words: Sequence[str], cells: Mapping[str, Any]) -> bool:
        """Whether a row passes. A term may be a part of its `names` or `words`, or the whole of one of its `cells`."""
        return all(_holds(term, names, words, cells) for term in self._terms)


def _holds(term: str, names: Sequence[str], words: Sequence[str], cells: Mapping[str, Any]) -> bool:
    condition = _CONDITION.fullmatch(term)
    if condition and condition[1] in cells:
        column, sign, operand = condition.groups()
        if _compare(cells[column], sign, operand):
            return True
        if not (_PART_OF_NAME.search(term) or term in names):
            return False
    text = _plain(term)
    if any(text in _plain(word) for word in (*names, *words)):
        return True
    is_path_of_run = any(term.rstrip("/").endswith(f"/{name}") or term == f"{name}/" for name in names)
    return is_path_of_run or any(isinstance(value, str) and text == _plain(value) for value in cells.values())


def _compare(value: Any, sign: str, operand: str) -> bool:
    """Compare a cell with an operand. A number equals what the table shows for it, too."""
    actual = natural_key(_plain(str(value)))
    wanted = natural_key(_plain(operand))
    if actual.is_text != wanted.is_text:
        return sign == "!="
    if sign in ("=", "!=") and not actual.is_text:
        shown = (display.number(actual.value).replace(",", ""), display.setting(actual.value))
        is_rounded_to_it = not actual.value.is_integer() and wanted.value in map(float, shown)
        return (actual == wanted or is_rounded_to_it) == (sign == "=")
    return bool(COMPARISONS[sign](actual, wanted))


def _plain(text: str) -> str:
    """Text without what may be typed in several ways: capitals, spaces and quotation marks."""
    return text.lower().replace(" ", "").replace('"', "").replace("'", "")


class NaturalKey(NamedTuple):
    is_text: bool
    value: Any


def natural_key(value: Any) -> NaturalKey:
    """A sort key that puts numbers first, by size, and then text, in which trial9 comes before trial10."""
    number = finite_or_none(value)
    if number is not None:
        return NaturalKey(False, number)
    return NaturalKey(True, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value).lower()))
