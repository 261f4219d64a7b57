"""Rows and plots, packed small enough that a model of thousands of layers still makes a light page."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantscope.core import Array
from quantscope.report.result import SavedResult
from quantscope.report.wording import ranked_findings
from quantscope.results import Row, Run
from quantscope.signoff.outline import Outline

PLOT_BYTES = 7_000_000
_FEWEST_POINTS = 40
_BYTES_A_POINT = 16 / 3
_BYTES_BESIDE_POINTS = 700
_NO_FIGURE = -32768
# These are the same in most runs, so they are stored once a tensor.
_SHARED = ("name", "nodes", "op", "tensor", "module")
_COLUMNS = [name for name in Row.model_fields if name not in (*_SHARED, "scale", "zero_point")]


def layer_data(result: SavedResult) -> dict[str, Any]:
    """Each row is a list: its tensor's position, then `columns`. `own` is where a row differs from its tensor's."""
    runs = result.report.runs
    rows = {name: _all_rows(run) for name, run in runs.items()}
    tensors = _in_execution_order(result, rows)
    positions = {tensor: position for position, tensor in enumerate(tensors)}
    shared = [row.model_dump(include=set(_SHARED)) for row in tensors.values()]
    plots = _plots(result, rows)
    ranks = {(name, id(one)): rank for rank, (name, one) in enumerate(ranked_findings(result.report))}

    def packed(run: str, row: Row) -> list[Any]:
        position = positions[row.tensor]
        own = {key: getattr(row, key) for key in _SHARED if getattr(row, key) != shared[position][key]}
        figures = [_shortened(getattr(row, key)) for key in _COLUMNS]
        return [position, own, _span(row.scale), _span(row.zero_point), plots.get((run, row.tensor)), *figures]

    return {
        "tensors": shared,
        "columns": ["position", "own", "scale", "zero_point", "plot", *_COLUMNS],
        "runs": [
            {
                "name": name,
                "source": run.source,
                "reference": run.trace.reference if run.trace else None,
                "rows": [packed(name, row) for row in rows[name]],
                "outputs": [packed(name, row) for row in run.outputs],
                "findings": [
                    {"id": ranks[name, id(one)], **one.model_dump(exclude={"fix", "gains"})}
                    for one in run.findings
                    if one.layer
                ],
            }
            for name, run in runs.items()
        ],
    }


def _all_rows(run: Run) -> list[Row]:
    """The layers, then any outputs that are no layer's."""
    known = {row.tensor for row in run.layers}
    return [*run.layers, *(row for row in run.outputs if row.tensor not in known)]


def _in_execution_order(result: SavedResult, rows: Mapping[str, list[Row]]) -> dict[str, Row]:
    first: dict[str, Row] = {}
    for row in (row for run in rows.values() for row in run):
        first.setdefault(row.tensor, row)
    layers = Outline.from_arrays(result.details).layers if result.details else []
    order = [name for layer in layers for name in (*layer.inner, *layer.tensors) if name in first]
    return {name: first[name] for name in (*order, *first)}


def _shortened(value: Any) -> Any:
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _span(values: Any) -> str | None:
    if values is None:
        return None
    low, high = np.min(values), np.max(values)
    return f"{low:.6g}" if low == high else f"{low:.4g} to {high:.4g}, by channel"


def _plots(result: SavedResult, rows: Mapping[str, list[Row]]) -> dict[tuple[str, str], list[Any]]:
    """To fit the budget, scatter plots are thinned. If that is not enough, the healthiest layers get no plots."""
    stored = {
        (run, tensor): index
        for run in rows
        for index, tensor in enumerate(np.asarray(result.details.get(f"{run}/plots/tensors", [])).tolist())
    }
    blamed = {(name, one.layer) for name, run in result.report.runs.items() for one in run.findings}
    ranked = sorted(
        ((run, row) for run in rows for row in rows[run] if (run, row.tensor) in stored),
        key=lambda item: ((item[0], item[1].name) not in blamed, item[1].local_sqnr_db or item[1].sqnr_db or 0),
    )
    points = max(_FEWEST_POINTS, int((PLOT_BYTES / max(1, len(ranked)) - _BYTES_BESIDE_POINTS) / _BYTES_A_POINT))
    room = int(PLOT_BYTES / (_BYTES_BESIDE_POINTS + points * _BYTES_A_POINT))
    keys = [(run, row.tensor) for run, row in ranked[:room]]
    return {key: _plot(result.details, key[0], stored[key], points) for key in keys}


def _plot(details: Mapping[str, Array], run: str, index: int, most_points: int) -> list[Any]:
    """Counts go as bytes on a log scale, points as 16-bit fractions of the span, and channels as tenths of a dB."""
    start, width, bins = details[f"{run}/plots/spans"][index].tolist()
    counts = details[f"{run}/plots/counts"][index, :, : int(bins)]
    levels = np.rint(255 * np.log1p(counts) / np.log1p(counts.max())).astype(np.uint8)
    points = details[f"{run}/plots/points"][index, :, :most_points].astype(np.float64)
    points = points[:, ~np.isnan(points[0])]
    fractions = np.rint(65535 * np.clip((points.T - start) / (width * bins), 0, 1)).astype("<u2")
    channels = int(details[f"{run}/plots/channels"][index])
    figures = details[f"{run}/plots/channel_sqnr_db"][index]
    group = max(1, -(-channels // len(figures)))
    tenths = np.nan_to_num(np.floor(10 * figures[: -(-channels // group)]), nan=_NO_FIGURE).astype("<i2")
    extremes = [_shortened(value) for value in points[0, :2].tolist()]
    covered = [_shortened(value) for value in details[f"{run}/plots/covered"][index].tolist() if np.isfinite(value)]
    encoded = (base64.b64encode(values.tobytes()).decode() for values in (levels, fractions, tenths))
    return [start, width, int(counts.max()), int(counts[0].sum()), extremes, covered, channels, group, *encoded]
