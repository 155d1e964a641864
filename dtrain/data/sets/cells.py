"""What the cells of one column mean: numbers, categories or nothing. A cell in doubt is refused by row and column."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.extras import require

Mask = NDArray[np.bool_]

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "?", "-"]  # in any letter case
LARGEST = float(np.finfo(np.float32).max)
_SHORT, _RARE = 2, 4  # codes of so few letters may differ by case alone, unless one is so many times as common
_SPACES = " '\u2019\u00a0\u202f"  # between thousands, whatever the decimal mark


def _number(mark: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+"
    return f"^[-+\u2212]?(({grouped}|[0-9]+)([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?$"


_NUMBER = {".": _number(".", f",{_SPACES}"), ",": _number(",", f".{_SPACES}"), None: _number(".", _SPACES)}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these cells prove to be in use, if just one is. 1,5 proves a comma, and 1,500 proves nothing."""
    point, comma = re.compile(_NUMBER["."]), re.compile(_NUMBER[","])
    fits = {(bool(point.match(cell)), bool(comma.match(cell))) for cell in map(str.strip, cells)}
    proved = [mark for mark, fit in ((".", (True, False)), (",", (False, True))) if fit in fits]
    return proved[0] if len(proved) == 1 else None


class Cells:
    """`wary` says that a point, unless it is known to be the `decimal` mark, may stand between thousands."""

    def __init__(
        self, texts: Any, rows: NDArray[np.int64], path: Path, name: str, decimal: str | None, wary: bool
    ) -> None:
        self._arrow, self._compute = require("pyarrow", "A table"), require("pyarrow.compute", "A table")
        self._untrimmed, self.texts = texts, self._compute.utf8_trim_whitespace(texts)
        self.rows, self.path, self.name, self._decimal, self._wary = rows, path, name, decimal, wary

    def matching(self, pattern: str) -> Mask:
        return _array(self._compute.match_substring_regex(self.texts, pattern))

    def count(self, text: str) -> NDArray[np.int32]:
        """How often it is in each cell, the spaces around the cell included."""
        return _array(self._compute.count_substring(self._untrimmed, text))

    def among(self, texts: Sequence[str]) -> Mask:
        return _array(self._compute.is_in(self.texts, self._arrow.array(texts, "string")))

    def missing(self) -> Mask:
        return _array(self._compute.is_in(self._compute.ascii_lower(self.texts), self._arrow.array(MISSING)))

    def first(self, chosen: Mask) -> str:
        """The place and the text of the first of these cells."""
        at = int(chosen.argmax())
        return f"{self.path}, row {self.rows[at]}, column {self.name}: {self.texts[at].as_py()!r:.60}"

    def refuse(self, wrong: Mask, why: str) -> None:
        if wrong.any():
            raise ConfigError(f"{self.first(wrong)} {why}.")

    def look_like_numbers(self) -> bool:
        """Dates and prices do too, so that they are refused as numbers and not taken for categories."""
        distinct = self.texts.filter(~self.missing()).unique()
        return 2 * _array(self._compute.match_substring_regex(distinct, r"^[^\pL0-9]*[0-9]")).sum() >= len(distinct)

    def numbers(self, otherwise: str = "") -> NDArray[np.float64]:
        """NaN where a cell is missing. `otherwise` is one more way out, for the message."""
        compute, present, mark = self._compute, ~self.missing(), self._decimal
        unread = present & ~self.matching(_NUMBER[mark])
        if mark is None:
            doubtful = self.matching(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$") if self._wary else np.zeros_like(present)
            if unread.any():
                doubtful |= unread & self.matching(f"{_NUMBER['.']}|{_NUMBER[',']}")
            self.refuse(doubtful, 'needs a decimal mark that the file does not settle. Set decimal to "." or ","')
        self.refuse(unread, f"is not a number such as -1234{mark or '.'}5. Correct or empty the cell{otherwise}")
        texts = compute.replace_substring_regex(
            self.texts.filter(present), f"[{_SPACES}{'.' if mark == ',' else ','}]", ""
        )
        texts = compute.replace_substring(compute.replace_substring(texts, ",", "."), "\u2212", "-")
        values = np.full(len(present), np.nan)
        values[present] = _array(texts.cast("float64"))
        self.refuse(np.abs(values) > LARGEST, f"is beyond the limit of {LARGEST:.1e}. Use a larger unit")
        return values

    def categories(self) -> list[str]:
        """The distinct values, with whole numbers first and in their order.

        Male, male and MALE are one value, under its commonest spelling. A and a stay two if both are common.
        """
        counts = Counter[str]()
        for entry in self.texts.filter(~self.missing()).value_counts().to_pylist():
            counts[_category(entry["values"])] += entry["counts"]
        usual, found, merged = dict[str, str](), list[str](), list[str]()
        for text, count in counts.most_common():
            other = usual.setdefault(_spelling(text), text)
            if other != text and (len(text) > _SHORT or _RARE * count < counts[other]):
                merged.append(f"{text!r} as {other!r}")
                continue
            found.append(text)
            if other != text:
                where = self.first(self.codes([other, text]) == 1)
                log.data.warning("%s counts as another value than %r. Spell them alike if they are one.", where, other)
        if merged:
            log.data.warning("%s, column %s: read %.300s.", self.path, self.name, ", ".join(merged))
        return sorted(found, key=lambda text: (float(text) if re.fullmatch("-?[0-9]+", text) else np.inf, text))

    def codes(self, categories: Sequence[str]) -> NDArray[np.int64]:
        """Each cell's place among the categories, however it is spelled, or -1."""
        places, coded = {text: place for place, text in enumerate(categories)}, self.texts.dictionary_encode()
        alike = {_spelling(text): place for text, place in reversed(places.items())}
        texts = map(_category, coded.dictionary.to_pylist())
        distinct = [places.get(text, alike.get(_spelling(text), -1)) for text in texts]
        return np.array(distinct, np.int64)[_array(coded.indices)]


def _spelling(text: str) -> str:
    """What the ways to type one word have in common."""
    visible = (letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")
    return "".join(visible).casefold().rstrip(".")


def _category(text: str) -> str:
    """A trip through a spreadsheet turns 1.0 into 1 and true into TRUE, which must not make them other values."""
    if whole := re.fullmatch(r"(-?[0-9]+)[.,]00?", text):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else unicodedata.normalize("NFC", " ".join(text.split()))


def _array(values: Any) -> NDArray[Any]:
    return values.to_numpy(zero_copy_only=False)
