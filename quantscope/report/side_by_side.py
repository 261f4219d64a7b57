"""The runs' main figures as one table of text, which every renderer lays out in its own way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from quantscope.results import Report, Row, Run
from quantscope.signoff.tensor_rules import BROKEN, without_signal


@dataclass(frozen=True)
class Cell:
    """One run's figure as text."""

    value: str = "-"
    change: str = ""
    note: str = ""
    is_broken: bool = False


@dataclass(frozen=True)
class Line:
    """One figure of the baseline and of every run."""

    label: str
    baseline: str
    cells: list[Cell]


def side_by_side(report: Report) -> list[Line]:
    """Lines for which no run has a figure are left out."""
    runs = list(report.runs.values())

    def line(label: str, cell: Callable[[Run], Cell], baseline: str = "") -> Line:
        return Line(label, baseline, [cell(run) for run in runs])

    metrics = dict.fromkeys(name for run in runs for name in run.metrics)
    output = "worst output" if any(len(run.outputs) > 1 for run in runs) else "output SQNR"
    lines = [
        *(line(name, partial(_metric, name=name), _baseline(report, name)) for name in metrics),
        line(output, _output_sqnr),
        line("integer outputs", _hidden_integers),
        line("worst channel", _worst_channel),
        line("in tolerance", _within_tolerance),
        line("cost", lambda run: Cell(number(run.cost, ".2f"))),
        line("weights", lambda run: Cell(_size(run.weight_bytes))),
    ]
    return [one for one in lines if any(cell != Cell() for cell in one.cells)]


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def decibels(row: Row, unit: str = "") -> str:
    """A row's SQNR, or the status that takes its place."""
    if row.status == "zero_reference":
        return f"baseline is {without_signal(row)}"
    if row.status == "exact" or (row.sqnr_db is None and row.status != "ok"):
        return row.status
    return number(row.sqnr_db, ".1f") + unit + ("" if row.status == "ok" else f" {row.status}")


def _percent(share: float) -> str:
    """A share is never rounded to none or to all unless it is."""
    return "<0.1%" if 0 < share < 0.1 else ">99.9%" if 99.9 < share < 100 else f"{share:.1f}%"


def _baseline(report: Report, name: str) -> str:
    return number(report.baseline.metrics[name], ".4f") if name in report.baseline.metrics else ""


def _metric(run: Run, name: str) -> Cell:
    result = run.metrics.get(name)
    if result is None:
        return Cell()
    if result.value is None:
        return Cell("undefined", is_broken=True)
    note = f"[{result.delta_ci[0]:+.4f}, {result.delta_ci[1]:+.4f}]" if result.delta_ci else ""
    if note and not result.enough_samples:
        note = "too few samples"
    if run.source == "trace":
        note += f" on its own {result.samples:,}"
    if result.nonfinite:
        note += f" {result.nonfinite:,} not finite"
    change = "" if result.delta is None else f"{result.delta:+.4f}"
    return Cell(f"{result.value:.4f}", change, note.strip(), is_broken=bool(result.nonfinite))


def _worst(rows: list[Row], figure: Callable[[Row], float | None]) -> Row | None:
    return min(rows, key=lambda row: (row.status not in BROKEN, figure(row) is None, figure(row) or 0), default=None)


def _worst_output(run: Run) -> Row | None:
    """By SQNR, and of those that have none, by the share of equal integers."""
    by_equality = sorted(run.outputs, key=lambda row: (row.equal_pct is None, row.equal_pct))
    return _worst(by_equality, lambda row: row.sqnr_db)


def _hidden_integers(run: Run) -> Cell:
    """The worst output of integers, where the line of the worst output shows one of real values."""
    shares = [row.equal_pct for row in run.outputs if row.equal_pct is not None]
    shown = _worst_output(run)
    return Cell(f"{_percent(min(shares))} equal") if shares and shown and shown.equal_pct is None else Cell()


def _output_sqnr(run: Run) -> Cell:
    row = _worst_output(run)
    if row is None:
        return Cell("not in the trace")
    note = f"against {run.trace.reference}" if run.trace and run.trace.reference else ""
    if run.trace and run.trace.missing_outputs:
        note += f" {len(run.trace.missing_outputs)} not in the trace"
    is_broken = row.status in BROKEN
    value = decibels(row, " dB") if row.equal_pct is None or is_broken else f"{_percent(row.equal_pct)} equal"
    return Cell(value, note=note.strip(), is_broken=is_broken)


def _worst_channel(run: Run) -> Cell:
    row = _worst(run.outputs, lambda row: row.worst_channel_sqnr_db)
    if row is None or row.worst_channel_sqnr_db is None or row.status in BROKEN:
        return Cell()
    return Cell("exact" if row.status == "exact" else f"{row.worst_channel_sqnr_db:.1f} dB")


def _within_tolerance(run: Run) -> Cell:
    row = _worst(run.outputs, lambda row: row.within_tolerance_pct)
    if row is None or row.within_tolerance_pct is None:
        return Cell()
    ceiling = row.within_tolerance_ceiling_pct
    best = "-" if ceiling is None else _percent(ceiling).replace("100.0", "100")
    return Cell(_percent(row.within_tolerance_pct), f"(best {best})")


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB" if count >= 1e3 else f"{count} B"
