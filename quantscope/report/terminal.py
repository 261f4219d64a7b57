"""A summary that fits one screen: the runs side by side, then the worst layers."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantscope.core.plain import printable
from quantscope.core.results import Report, Row, Run

_WORST_LAYERS = 6
_BROKEN = ("nonfinite", "shape_mismatch")


def print_summary(report: Report, output: Path | None, console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    console.print(_side_by_side(report))
    console.print(_worst_layers(report, console.width))
    for message in _remarks(report):
        console.print(_plain(message, "yellow"))
    counts = report.samples
    console.print(
        f"Samples: {counts.calibration} calibrated, {counts.compared} compared by layer, {counts.evaluated} evaluated."
    )
    if output:
        console.print(_plain(f"Results: {output}"), soft_wrap=True)


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _worst(rows: list[Row], figure: Callable[[Row], float | None]) -> Row:
    def rank(row: Row) -> tuple[bool, bool, float]:
        return row.status not in _BROKEN, figure(row) is None, figure(row) or 0

    return min(rows, key=rank)


def _decibels(row: Row, value: float | None) -> str:
    if row.status == "exact" or (value is None and row.status != "ok"):
        return row.status
    return _number(value, ".1f") + ("" if row.status == "ok" else f" {row.status}")


def _side_by_side(report: Report) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column()
    for name in ("fp32" if report.baseline.is_fp32 else "baseline", *report.runs):
        table.add_column(_plain(name), justify="right", overflow="fold")

    def add(label: str, cell: Callable[[Run], str], baseline: str = "") -> None:
        table.add_row(_plain(label), baseline, *(_plain(cell(run)) for run in report.runs.values()))

    for metric in dict.fromkeys(name for run in report.runs.values() for name in run.metrics):
        add(metric, partial(_metric, name=metric), _number(report.baseline.metrics.get(metric), ".4f"))
    which = "worst output" if any(len(run.outputs) > 1 for run in report.runs.values()) else "output"
    add(f"{which} SQNR, dB", _output_sqnr)
    add(
        "  worst channel",
        lambda run: _number(_worst(run.outputs, lambda row: row.worst_channel_sqnr_db).worst_channel_sqnr_db, ".1f"),
    )
    add("  in band/ceiling", _within_tolerance)
    add("cost", lambda run: _number(run.cost, ".2f"))
    add("engine", lambda run: run.engine or "device")
    return table


def _metric(run: Run, name: str) -> str:
    result = run.metrics.get(name)
    if result is None or result.value is None:
        return "-"
    return f"{result.value:.4f}" + ("" if result.delta is None else f" {result.delta:+.4f}")


def _output_sqnr(run: Run) -> str:
    row = _worst(run.outputs, lambda row: row.sqnr_db)
    return _decibels(row, row.sqnr_db) if row.equal_pct is None else f"{row.equal_pct:.1f}% equal"


def _within_tolerance(run: Run) -> str:
    row = _worst(run.outputs, lambda row: row.within_tolerance_pct)
    return f"{_number(row.within_tolerance_pct, '.1f')}/{_number(row.within_tolerance_ceiling_pct, '.1f')}%"


def _worst_layers(report: Report, width: int) -> Table:
    """Ranked by the error that a layer adds itself, where that was measured; a run's first broken layer leads."""
    rows = [
        (name, row)
        for name, run in report.runs.items()
        for row in run.layers
        if row.sqnr_db is not None and row.status not in _BROKEN
    ]
    rows.sort(key=lambda item: item[1].sqnr_db or 0 if item[1].local_sqnr_db is None else item[1].local_sqnr_db)
    broken = [
        (name, row)
        for name, run in report.runs.items()
        for row in [row for row in run.layers if row.status in _BROKEN][:1]
    ]
    table = Table("worst layers", "op", "run", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=True, title=" ")
    table.columns[0].overflow = "fold"
    for heading in ("local dB", "SQNR dB", "clipped %"):
        table.add_column(heading, justify="right")
    shown = [*broken, *rows][:_WORST_LAYERS]
    room = max(20, width - 40 - max((len(name) + len(row.op) for name, row in shown), default=0))
    for name, row in shown:
        short = row.name if len(row.name) <= room else f"...{row.name[3 - room :]}"
        figures = (_number(row.local_sqnr_db, ".1f"), _decibels(row, row.sqnr_db), _number(row.clipped_pct, ".2f"))
        table.add_row(_plain(short), _plain(row.op), _plain(name), *figures)
    return table


def _remarks(report: Report) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in report.warnings)
    runs = report.runs.values()
    if nodes := next((run.float_nodes for run in runs if run.float_nodes), None):
        operators = ", ".join(dict.fromkeys(node.op for node in nodes))
        yield f"Warning: {len(nodes)} node(s) stay in float under every scheme ({operators}), which hides their error."
    if layers := next((run.uncompared_layers for run in runs if run.uncompared_layers), None):
        yield f"Warning: {len(layers)} layer(s) have no tensor of the same name in the baseline, and were not compared."
    for name, run in report.runs.items():
        yield from (f"{name}: {note}" for note in run.notes)
