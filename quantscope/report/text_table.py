"""Tables for the terminal that never cut or wrap a cell, so that a name can be copied from them and found by grep."""

from collections.abc import Collection, Iterable, Sequence

from rich.console import Console
from rich.text import Text

from quantscope.core import printable

_GAP = 2


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def terminal() -> Console:
    """It leaves long lines to the terminal, which joins them again when they are copied."""
    return Console(highlight=False, soft_wrap=True)


def column_widths(rows: Sequence[Sequence[Text]]) -> list[int]:
    return [max(cell.cell_len for cell in column) for column in zip(*rows, strict=True)]


def table_width(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def print_table(
    console: Console,
    header: Sequence[str] | None,
    rows: Iterable[Sequence[str | Text]],
    *,
    right: Collection[int] = (),
    names: int | None = None,
) -> None:
    """A line for each row. The columns in `right` are aligned to the right.

    If the table is too wide, the column `names` goes last, where a long name pushes no figure out of sight.
    """
    lines = [[plain(heading, "bold") for heading in header]] if header else []
    lines += [[plain(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    widths = column_widths(lines)
    order, total = list(range(len(widths))), table_width(widths)
    if names is not None and total > console.width:
        order.append(order.pop(names))
    for number, cells in enumerate(lines):
        line = Text()
        for column in order:
            cell = cells[column]
            padding = " " * (widths[column] - cell.cell_len)
            line += Text.assemble(*((padding, cell) if column in right else (cell, padding)), " " * _GAP)
        line.rstrip()
        console.print(line, soft_wrap=True)
        if header and not number:
            console.print("─" * min(total, console.width), soft_wrap=True)
