"""Any record as tables: in a notebook's cell, and as pandas DataFrames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from quantscope.core import InputError, printable

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN_ROWS = 20
_LONGEST_CELL = 200


def dataframe(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> "DataFrame":
    """An undefined figure is NaN, also in a column that has no other."""
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise InputError("DataFrames need pandas. Install it: pip install pandas") from error
    frame = pandas.DataFrame(list(rows), columns=columns)
    return frame.astype({name: float for name in frame if frame[name].isna().all()})


def flattened(values: Mapping[str, Any], spread: Sequence[str] = ("figures",)) -> dict[str, Any]:
    """With the keys of each mapping in `spread` as columns of their own."""
    return {key: value for key, value in values.items() if key not in spread} | {
        key: value for name in spread for key, value in values.get(name, {}).items()
    }


def record_html(title: str, values: Mapping[str, Any]) -> str:
    """Plain tables, with no style or script. The classes keep Jupyter from reading a name's `$` as TeX."""
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{_text(title)}</b>{"".join(_parts(values))}</div>'


def _parts(values: Mapping[str, Any]) -> Iterator[str]:
    shown = {key: value for key, value in values.items() if key not in ("format", "version") and not _is_empty(value)}
    lists = {key: value for key, value in shown.items() if isinstance(value, list) and isinstance(value[0], dict)}
    yield _table([], [(key, value) for key, value in _dotted(shown, "") if key not in lists])
    for key, records in lists.items():
        rows = [flattened(one) for one in records[:_SHOWN_ROWS]]
        columns = [name for name in rows[0] if not all(_is_empty(row[name]) for row in rows)]
        count = f" (the first {len(rows)} of {len(records):,})" if len(rows) < len(records) else ""
        yield f"<b>{_text(key)}</b>{count}" + _table(columns, [[row[name] for name in columns] for row in rows])


def _dotted(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif not _is_empty(value):
            yield f"{prefix}{key}", value


def _is_empty(value: Any) -> bool:
    return value is None or value in ([], {})


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{_cell(value)}</td>' for value in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _cell(value: Any) -> str:
    """Sentences, such as warnings, are never cut."""
    if isinstance(value, list) and all(isinstance(one, str) for one in value):
        return "<br>".join(map(_text, value))
    if isinstance(value, list) and len(value) == 2:  # an interval
        return f"[{', '.join(map(_cell, value))}]"
    if value is None or isinstance(value, str):
        return _text(value or "")
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return _text(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")


def _text(text: str) -> str:
    return escape(printable(text))
