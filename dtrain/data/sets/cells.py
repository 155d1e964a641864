"""Parsing the cells of one column as numbers, categories or missing values. A cell in doubt is refused by position."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtrain import log
from dtrain.errors import ConfigError
from dtrain.extras import require

Mask = NDArray[np.bool_]

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "?", "-"]  # in any letter case
FLOAT32_MAX = float(np.finfo(np.float32).max)
# Codes of so few letters may differ by case alone, unless one spelling is so many times as common as the other.
_SHORT_CODE_LETTERS = 2
_RARE_SPELLING_RATIO = 4
_THOUSANDS_SEPARATORS = " '\u2019\u00a0\u202f"  # whatever the decimal mark


def _number_pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+"
    return f"^[-+\u2212]?(({grouped}|[0-9]+)([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"


_NUMBER_PATTERNS = {  # by the decimal mark, which may be unknown
    ".": _number_pattern(".", f",{_THOUSANDS_SEPARATORS}"),
    ",": _number_pattern(",", f".{_THOUSANDS_SEPARATORS}"),
    None: _number_pattern(".", _THOUSANDS_SEPARATORS),
}


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that these cells prove to be in use, if just one is. 1,5 proves a comma, and 1,500 nothing."""
    with_point = re.compile(_NUMBER_PATTERNS["."])
    with_comma = re.compile(_NUMBER_PATTERNS[","])
    proved = set()
    for cell in map(str.strip, cells):
        fits_point = bool(with_point.match(cell))
        fits_comma = bool(with_comma.match(cell))
        if fits_point != fits_comma:
            proved.add("." if fits_point else ",")
    return proved.pop() if len(proved) == 1 else None


class Cells:
    """The texts of one column of a table.

    Args:
        texts: An Arrow array of the cells as they are in the file.
        rows: The row of each cell, for messages.
        source: The table, for messages.
        name: The column, for messages.
        decimal: The file's decimal mark, or None if it is not known.
        point_may_group: Whether a point may stand between thousands, if the decimal mark is not known.
    """

    def __init__(
        self, texts: Any, rows: NDArray[Any], source: str, name: str, decimal: str | None, point_may_group: bool
    ) -> None:
        self._arrow = require("pyarrow", "A table")
        self._compute = require("pyarrow.compute", "A table")
        self._untrimmed = texts
        self.texts = self._compute.utf8_trim_whitespace(texts)
        self.rows = rows
        self.source = source
        self.name = name
        self._decimal = decimal
        self._point_may_group = point_may_group

    def matches(self, pattern: str) -> Mask:
        return _to_numpy(self._compute.match_substring_regex(self.texts, pattern))

    def count(self, text: str) -> NDArray[np.int32]:
        """Count how often a text is in each cell, the spaces around the cell included."""
        return _to_numpy(self._compute.count_substring(self._untrimmed, text))

    def is_in(self, texts: Sequence[str]) -> Mask:
        return _to_numpy(self._compute.is_in(self.texts, self._arrow.array(texts, "string")))

    def is_missing(self) -> Mask:
        return _to_numpy(self._compute.is_in(self._compute.ascii_lower(self.texts), self._arrow.array(MISSING)))

    def describe_first(self, mask: Mask) -> str:
        """Return the file, row, column and text of the first cell in the mask, for a message."""
        index = int(mask.argmax())
        return f"{self.source}, row {self.rows[index]}, column {self.name}: {self.texts[index].as_py()!r:.60}"

    def refuse(self, wrong: Mask, why: str) -> None:
        """Raise ConfigError for the first cell that is `wrong`, if any is."""
        if wrong.any():
            raise ConfigError(f"{self.describe_first(wrong)} {why}.")

    def look_like_numbers(self) -> bool:
        """Whether half of the distinct values or more have a digit before any letter.

        Dates and prices do too, so that they are refused as numbers and not taken for categories.
        """
        distinct = self.texts.filter(~self.is_missing()).unique()
        numeric = _to_numpy(self._compute.match_substring_regex(distinct, r"^[^\pL0-9]*[0-9]"))
        return 2 * numeric.sum() >= len(distinct)

    def numbers(self, extra_advice: str = "") -> NDArray[np.float64]:
        """Parse the cells as numbers, with NaN where one is missing. `extra_advice` ends the message for a bad cell."""
        present = ~self.is_missing()
        malformed = present & ~self.matches(_NUMBER_PATTERNS[self._decimal])
        if self._decimal is None:
            self._refuse_ambiguous_numbers(malformed)
        example = f"-1234{self._decimal or '.'}5"
        self.refuse(malformed, f"is not a number such as {example}. Correct or empty the cell{extra_advice}")

        separators = _THOUSANDS_SEPARATORS + ("." if self._decimal == "," else ",")
        texts = self._compute.replace_substring_regex(self.texts.filter(present), f"[{separators}]", "")
        texts = self._compute.replace_substring(texts, ",", ".")
        texts = self._compute.replace_substring(texts, "\u2212", "-")
        values = np.full(len(present), np.nan)
        values[present] = _to_numpy(texts.cast("float64"))
        self.refuse(np.abs(values) > FLOAT32_MAX, f"is beyond the limit of {FLOAT32_MAX:.1e}. Use a larger unit")
        return values

    def _refuse_ambiguous_numbers(self, malformed: Mask) -> None:
        """Refuse a cell whose value depends on the decimal mark, in a file where that is not known."""
        if self._point_may_group:
            ambiguous = self.matches(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$")
        else:
            ambiguous = np.zeros_like(malformed)
        if malformed.any():
            ambiguous |= malformed & self.matches(f"{_NUMBER_PATTERNS['.']}|{_NUMBER_PATTERNS[',']}")
        self.refuse(ambiguous, 'needs a decimal mark that the file does not settle. Set decimal to "." or ","')

    def categories(self) -> list[str]:
        """Return the distinct values, with whole numbers first and in their order.

        Male, male and MALE are one value, under its commonest spelling. A and a stay two if both are common.
        """
        counts = Counter[str]()
        for entry in self.texts.filter(~self.is_missing()).value_counts().to_pylist():
            counts[_normalize_category(entry["values"])] += entry["counts"]
        commonest_spellings: dict[str, str] = {}
        categories = []
        merges = []
        for text, count in counts.most_common():
            commonest = commonest_spellings.setdefault(_spelling_key(text), text)
            if commonest == text:
                categories.append(text)
            elif len(text) > _SHORT_CODE_LETTERS or _RARE_SPELLING_RATIO * count < counts[commonest]:
                merges.append(f"{text!r} as {commonest!r}")
            else:
                categories.append(text)
                cell = self.describe_first(self.codes([commonest, text]) == 1)
                message = "%s counts as another value than %r. Spell them alike if they are one."
                log.data.warning(message, cell, commonest)
        if merges:
            log.data.warning("%s, column %s: read %.300s.", self.source, self.name, ", ".join(merges))
        return sorted(categories, key=lambda text: (float(text) if re.fullmatch("-?[0-9]+", text) else np.inf, text))

    def codes(self, categories: Sequence[str]) -> NDArray[np.int64]:
        """Return each cell's index among the categories, however it is spelled, or -1."""
        by_text = {text: code for code, text in enumerate(categories)}
        by_spelling_key = {_spelling_key(text): code for text, code in reversed(by_text.items())}
        encoded = self.texts.dictionary_encode()
        distinct_texts = map(_normalize_category, encoded.dictionary.to_pylist())
        distinct_codes = [by_text.get(text, by_spelling_key.get(_spelling_key(text), -1)) for text in distinct_texts]
        return np.array(distinct_codes, np.int64)[_to_numpy(encoded.indices)]


def _spelling_key(text: str) -> str:
    """Return a key that all ways to type one word have in common."""
    visible = (letter for letter in unicodedata.normalize("NFKC", text) if unicodedata.category(letter) != "Cf")
    return "".join(visible).casefold().rstrip(".")


def _normalize_category(text: str) -> str:
    """Return a value in a form that survives a spreadsheet, which turns 1.0 into 1 and true into TRUE."""
    if integer := re.fullmatch(r"(-?[0-9]+)[.,]00?", text):
        return integer[1]
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _to_numpy(values: Any) -> NDArray[Any]:
    return values.to_numpy(zero_copy_only=False)
