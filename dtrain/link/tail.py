"""Following a journal that is still being written."""

import os
from typing import BinaryIO


def whole_lines(journal: BinaryIO, size: int = 1 << 16) -> list[bytes]:
    """The next lines, about `size` bytes of them. A line without its end is left for a later call."""
    lines = journal.readlines(size)
    if lines and not lines[-1].endswith(b"\n"):
        journal.seek(-len(lines.pop()), os.SEEK_CUR)
    return lines
