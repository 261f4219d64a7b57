"""Which row of labels belongs to which sample of an array file, by the ids that either has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantscope.core import InputError, first_repeated, numeric_order
from quantscope.data.keys import ID_KEYS, POSITION_KEYS, fold_key
from quantscope.data.labels import parse_number
from quantscope.runtime.in_memory import Stored


@dataclass(frozen=True)
class SampleIds:
    """The number of samples in the array file `origin`, and its arrays of ids as text, by key."""

    origin: str
    count: int
    stored: Mapping[str, list[str]] = field(default_factory=dict)

    def rows_by_id(self, cells: Sequence[str]) -> tuple[str, list[int]] | None:
        """The key of the stored ids that these cells are, and each sample's row."""
        rows = {_plain(cell): row for row, cell in enumerate(cells)}
        for key, ids in self.stored.items():
            if len(rows) == len(cells) and rows.keys() == set(map(_plain, ids)):
                return key, [rows[_plain(own)] for own in ids]
        return None


@dataclass(frozen=True)
class IdColumn:
    """A column that says which sample each row is for. `heading` is None unless it says so too."""

    title: str  # how messages name the column
    heading: str | None
    cells: list[str]


def rows_by_position(cells: Sequence[str]) -> list[int] | None:
    """Each sample's row, if the cells number the samples from 0 or from 1, in any order."""
    rows = {parse_number(cell): row for row, cell in enumerate(cells)}
    numbers = range(len(cells)) if 0 in rows else range(1, len(cells) + 1)
    return [rows[number] for number in numbers] if all(number in rows for number in numbers) else None


def pair_rows(path: Stored, columns: Sequence[IdColumn], samples: SampleIds) -> tuple[list[int], tuple[str, ...]]:
    """Each sample's row, and warnings. Ids that cannot be followed must at least be in order."""
    as_written = list(range(samples.count))
    named = [column for column in columns if column.heading]
    orders = {column.title: rows for column in columns if (rows := _by_stored_ids(path, column, samples))}
    orders = orders or {column.title: rows for column in named if (rows := rows_by_position(column.cells))}
    if len(set(map(tuple, orders.values()))) > 1:
        raise InputError(f"{path}: {' and '.join(orders)} pair the labels with different samples. Keep one of them.")
    if orders:
        return next(iter(orders.values())), ()
    unchecked = [column for column in named or columns if rows_by_position(column.cells) != as_written]
    for column in unchecked:
        _require_order(path, column, samples)
    return as_written, tuple(
        f"{path.name}: {column.title} neither numbers the samples nor matches ids in {Path(samples.origin).name}, "
        "so the labels are taken in the order written. Save the same ids there as the array 'id', or remove them here."
        for column in unchecked[:1]
    )


def _by_stored_ids(path: Stored, column: IdColumn, samples: SampleIds) -> list[int] | None:
    heading = fold_key(column.heading or "").removesuffix("s")
    namesake = next((key for key in samples.stored if fold_key(key).removesuffix("s") == heading), None)
    if (found := samples.rows_by_id(column.cells)) is None:
        if namesake is None or samples.stored[namesake] == column.cells:
            return None
        known = set(map(_plain, column.cells))
        absent = next((own for own in samples.stored[namesake] if _plain(own) not in known), None)
        fault = f"lacks the id {absent!r}" if absent is not None else "cannot tell apart the repeated ids"
        raise InputError(f"{path}: {column.title} {fault} of {samples.origin}. Give each sample one id, in both.")
    # Row numbers may happen to be the same numbers as the stored ids.
    positions = rows_by_position(column.cells)
    counts_rows = heading in POSITION_KEYS or (not heading and positions == list(range(samples.count)))
    return None if positions and counts_rows and not namesake else found[1]


def _require_order(path: Stored, column: IdColumn, samples: SampleIds) -> None:
    cells = list(map(_plain, column.cells))
    fix = (
        f"Number the samples from 0 to {samples.count - 1} under the heading 'index', or save the same ids in "
        f"{samples.origin} as the array 'id'. If the rows are in the samples' order already, remove the column."
    )
    if fold_key(column.heading or "") in ID_KEYS and (repeated := first_repeated(cells)) is not None:
        raise InputError(f"{path}: {column.title} has {repeated!r} twice. {fix}")
    if cells not in (sorted(cells), sorted(cells, key=numeric_order)):
        start = ", ".join(column.cells[:4])
        raise InputError(
            f"{path}: {column.title} is out of order ({start}, ...), so it is unclear which sample a row is for. {fix}"
        )


def _plain(cell: str) -> str:
    """7, 007 and 7.0 are one id."""
    number = int(cell) if cell.isdecimal() else parse_number(cell)  # a float would round a long id
    return cell if number is None else str(number)
