"""Splitting a table's text into rows and cells, at the separator that it was saved with."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantscope.core import InputError, read_text
from quantscope.data.array_files import SUFFIXES
from quantscope.data.keys import find_key
from quantscope.data.labels import parse_number
from quantscope.data.pixels import IMAGE_SUFFIXES

PROBED_ROWS = 100
_NOT_DATA = re.compile(r"#(\s|$)|sep=")  # a comment, or the line that names the separator for Excel
_PADDED = re.compile(r'^[^"]*[,;|] ')


@dataclass(frozen=True)
class TableRow:
    """One row of a label table, split at `separator`."""

    line: int
    cells: tuple[str, ...]
    separator: str

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def column_named(self, headings: Sequence[str]) -> int | None:
        heading = find_key(self.cells, headings)
        return None if heading is None else self.cells.index(heading)

    @property
    def is_numeric(self) -> bool:
        return all(is_number(cell) for cell in self.cells if cell)


def is_number(cell: str) -> bool:
    return parse_number(cell.replace(",", ".")) is not None


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES + SUFFIXES)


def read_table_text(path: Path) -> str:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet. Save it as CSV.")
    return read_text(path)


def csv_rows(
    path: Path, text: str, separator: str, first_line: int = 1, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row's cells, with the line that it starts on."""
    reader, line = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check this row's quotes.") from error


def read_rows(path: Path, merit: Callable[[list[TableRow]], int]) -> list[TableRow]:
    """The rows that are not empty, split at the separator that gives the first ones most `merit`."""
    text = read_table_text(path)
    start = "\n".join(text.split("\n", PROBED_ROWS)[:PROBED_ROWS])
    # Spaces beside another separator are padding.
    separators = ",;\t|" if all(map(_PADDED.search, start.strip().split("\n")[-2:])) else ",;\t| "
    return _split(path, text, max(separators, key=lambda separator: merit(_split(path, start, separator))))


def _split(path: Path, text: str, separator: str) -> list[TableRow]:
    rows = []
    for line, written in csv_rows(path, text, separator):
        cells = [cell.strip().strip("\u200b\ufeff") for cell in written]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not _NOT_DATA.match(separator.join(cells)):
            rows.append(TableRow(line, tuple(cells), separator))
    return rows
