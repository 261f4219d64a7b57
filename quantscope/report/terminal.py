"""A summary for the terminal: the runs side by side, the worst layers, the top findings, and last the verdict."""

import re
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantscope.core import printable
from quantscope.report import along_time, scope, wording
from quantscope.report.side_by_side import Cell, decibels, number, side_by_side
from quantscope.results import Report, Row, RuleResult
from quantscope.results.files import PAGE_FILE
from quantscope.signoff.disclosure import disclosures
from quantscope.signoff.tensor_rules import BROKEN

_WORST_LAYERS = 5
_ALIKE_DB = 3
_BASELINE_WIDTH = 7
_RUN_WIDTH = 19
_LISTED_FINDINGS = 3
_LONGEST_FIX = 300
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "error": "red", "warning": "yellow"}


def print_summary(report: Report, output: Path | None, console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    for table in _side_by_side(report, console.width):
        console.print(table)
    console.print(_worst_layers(report, console.width))
    console.print()
    for line in (*_findings(report), *_remarks(report)):
        console.print(line, soft_wrap=True)
    if report.verdict:
        console.print()
        console.print(_rules(report))
    for text in disclosures(report):
        console.print(_plain(text, "yellow"), soft_wrap=True)
    if report.verdict:
        verdict = _plain(report.verdict.upper(), f"bold {_COLOURS[report.verdict]}")
        console.print(Text.assemble("Sign-off: ", verdict, ". ", _plain(wording.headline(report))), soft_wrap=True)
    if output:
        console.print(_plain(f"Report: {output / PAGE_FILE}"), soft_wrap=True)


def _plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell(cell: Cell) -> Text:
    figure = _plain(f"{cell.value} {cell.change}".strip(), "red" if cell.is_broken else "")
    return Text.assemble(figure, "\n", _plain(cell.note, "dim")) if cell.note else figure


def _side_by_side(report: Report, width: int) -> Iterator[Table]:
    """Runs that do not fit beside each other go into further tables."""
    lines, names = side_by_side(report), list(report.runs)
    step = max(1, (width - max(len(line.label) for line in lines) - _BASELINE_WIDTH) // (_RUN_WIDTH + 1))
    for start in range(0, len(names), step):
        part = slice(start, start + step)
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False, padding=0, title=" " if start else None)
        table.add_column(wording.baseline_name(report) if report.baseline.metrics else "", justify="right")
        for name in names[part]:
            table.add_column(_plain(name), justify="right", overflow="fold", width=_RUN_WIDTH)
        for line in lines:
            table.add_row(_plain(line.label), line.baseline, *map(_cell, line.cells[part]))
        table.add_row("engine", "", *(report.runs[name].engine or "device" for name in names[part]))
        yield table


def _worst_rows(report: Report) -> list[tuple[str, Row, int]]:
    """Each with its run, and the number of layers like it: those of a repeated block that are about as bad.

    A run's first broken layer leads. The rest are ranked by the error that they add themselves, where that is known.
    """
    rows = [(name, row) for name, run in report.runs.items() for row in run.layers]
    broken = {name: (name, row, 0) for name, row in reversed(rows) if row.status in BROKEN}
    ranked = [
        (row.sqnr_db if row.local_sqnr_db is None else row.local_sqnr_db, name, row)
        for name, row in rows
        if row.sqnr_db is not None and row.status not in BROKEN
    ]
    groups: list[list[tuple[float, str, Row]]] = []
    latest: dict[tuple[str, str, str], list[tuple[float, str, Row]]] = {}
    for figure, name, row in sorted(ranked, key=lambda item: item[0]):
        key = (name, row.op, re.sub(r"\d+(?=[./])", "", row.module or row.name))
        if key not in latest or figure > latest[key][0][0] + _ALIKE_DB:
            latest[key] = []
            groups.append(latest[key])
        latest[key].append((figure, name, row))
    return [*reversed(broken.values()), *((*group[0][1:], len(group) - 1) for group in groups)][:_WORST_LAYERS]


def _worst_layers(report: Report, width: int) -> Table:
    header = ("op", "run", "local dB", "SQNR dB", "clipped %")
    worst = _worst_rows(report)
    cells = [
        (printable(row.op), name, number(row.local_sqnr_db, ".1f"), decibels(row), number(row.clipped_pct, ".2f"))
        for name, row, _ in worst
    ]
    room = max(24, width - sum(2 + max(map(len, column)) for column in zip(header, *cells, strict=True)))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False, title=" ")
    for position, heading in enumerate(("worst layers", *header)):
        table.add_column(heading, justify="right" if position > 2 else "left", overflow="fold")
    for (_, row, alike), figures in zip(worst, cells, strict=True):
        name = printable(wording.with_module(row.name, row.module)) + (f" +{alike} alike" if alike else "")
        table.add_row(Text(name if len(name) <= room else f"...{name[3 - room :]}"), *map(Text, figures))
    return table


def _findings(report: Report) -> Iterator[Text]:
    findings = wording.ranked_findings(report)
    for name, finding in findings[:_LISTED_FINDINGS]:
        place = f" at {finding.layer}" if finding.layer else ""
        label = _plain(f"{name}: {finding.kind} ({finding.severity}){place}.", _COLOURS[finding.severity])
        yield Text.assemble(label, " ", _plain(finding.message))
        if finding.fix:
            fix = wording.as_yaml(finding.fix, one_line=True)
            yield _plain(f"  Fix, in schemes.{name}: {fix if len(fix) <= _LONGEST_FIX else 'see the report'}")
    if len(findings) > _LISTED_FINDINGS:
        yield _plain(f"The report has {wording.counted(len(findings) - _LISTED_FINDINGS, 'more finding')}.")


def _remarks(report: Report) -> Iterator[Text]:
    warnings = [*report.warnings, *(statement.sentence for statement in scope.not_checked(report) if statement.warns)]
    yield from (_plain(f"Warning: {warning}", "yellow") for warning in warnings)
    yield from (_plain(f"{name}: {sentence}") for name, sentence in along_time.sentences(report))
    for name, run in report.runs.items():
        yield from (_plain(f"{name}: {note}") for note in run.notes)
    if any(run.source == "scheme" for run in report.runs.values()):
        counts = report.samples
        yield _plain(
            f"Samples: {counts.calibration} calibrated, {counts.compared} compared by layer, "
            f"{counts.evaluated} evaluated."
        )
    if any(run.metrics for run in report.runs.values()):
        yield _plain(f"Brackets hold {wording.confidence_text(report)} intervals; under a metric, that of its change.")
    yield from (_plain(f"{name}: {answer}", "bold") for name, answer in wording.device_answers(report))


def _rules(report: Report) -> Table:
    """Deciding runs in full, and a line for each of the others."""
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for name, run in sorted(report.runs.items(), key=lambda item: item[1].gating):
        lines = [(rule.verdict, f"{wording.rule_text(rule)}: {_outcome(rule)}") for rule in run.rules]
        lines += [(objection.verdict, objection.message) for objection in run.objections]
        if run.verdict and not run.gating:
            lines = [(run.verdict, "for information only")]
        for position, (verdict, text) in enumerate(lines):
            table.add_row(_plain("" if position else name), _plain(verdict, _COLOURS[verdict]), _plain(text))
    return table


def _outcome(rule: RuleResult) -> str:
    is_plain_pass = rule.verdict == "pass" and not (rule.coverage and rule.coverage.checked < rule.coverage.selected)
    if is_plain_pass and rule.figure is not None:
        return f"{wording.rule_figure(rule)} {wording.rule_interval(rule)}".strip()
    return wording.rule_summary(rule)
