"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def text_table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]], left: int = 1, styled: bool = False) -> str:
    """Render a table as text. The first `left` columns are aligned left, and the rest, for numbers, right.

    If `styled`, it is coloured and folded to the terminal's width.
    """
    columns = [
        Column(Text(title), justify="left" if index < left else "right", overflow="fold")
        for index, title in enumerate(titles)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    console = Console(force_terminal=None if styled else False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 10_000  # one line a row, for grep
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
