"""A summary for the terminal: the runs side by side, the worst layers, the top findings, and last the verdict."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.text import Text

from quantscope.report import along_time, scope, wording
from quantscope.report.fix_text import fix_text
from quantscope.report.side_by_side import Cell, decibels, number, side_by_side
from quantscope.report.text_table import column_widths, plain, print_table, table_width, terminal
from quantscope.results import Report, Row, RuleResult
from quantscope.results.files import PAGE_FILE
from quantscope.signoff.disclosure import disclosures
from quantscope.signoff.tensor_rules import BROKEN

_WORST_LAYERS = 5
_ALIKE_DB = 3
_LISTED_FINDINGS = 3
_COLOURS = {"pass": "green", "fail": "red", "inconclusive": "yellow", "error": "red", "warning": "yellow"}


def print_summary(report: Report, output: Path | None, console: Console | None = None) -> None:
    console = console or terminal()
    say = partial(console.print, soft_wrap=True)
    _print_side_by_side(report, console)
    _print_worst_layers(report, console)
    say()
    for line in (*_findings(report), *_remarks(report)):
        say(line)
    if report.verdict:
        say()
        print_table(console, None, _rules(report))
    for text in disclosures(report):
        say(plain(text, "yellow"))
    if report.verdict:
        verdict = plain(report.verdict.upper(), f"bold {_COLOURS[report.verdict]}")
        say(Text.assemble("Sign-off: ", verdict, ". ", plain(wording.headline(report))))
    if output:
        say(plain(f"Report: {output / PAGE_FILE}"))


def _figure(cell: Cell) -> Text:
    return plain(f"{cell.value} {cell.change}".strip(), "red" if cell.is_broken else "")


def _print_side_by_side(report: Report, console: Console) -> None:
    """Runs that do not fit beside each other go into further tables."""
    lines = side_by_side(report)
    baseline = wording.baseline_name(report) if report.baseline.metrics else ""
    rows: list[list[Text]] = [[*map(plain, ("", baseline, *report.runs))]]
    for line in lines:
        rows.append([plain(line.label), plain(line.baseline), *map(_figure, line.cells)])
        if any(cell.note for cell in line.cells):
            rows.append([Text(), Text(), *(plain(cell.note, "dim") for cell in line.cells)])
    rows.append([*map(plain, ("engine", "", *(run.engine or "device" for run in report.runs.values())))])
    widths, parts = column_widths(rows), [[0, 1, 2]]
    for column in range(3, len(widths)):
        if table_width([widths[one] for one in (*parts[-1], column)]) > console.width:
            parts.append([0, 1])
        parts[-1].append(column)
    for part in parts:
        header, *body = ([row[column] for column in part] for row in rows)
        print_table(console, [cell.plain for cell in header], filter(any, body), right=range(1, len(part)))
        console.print()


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


def _print_worst_layers(report: Report, console: Console) -> None:
    rows = (
        (
            wording.with_module(row.name, row.module) + (f" +{alike} alike" if alike else ""),
            row.op,
            name,
            number(row.local_sqnr_db, ".1f"),
            decibels(row),
            number(row.clipped_pct, ".2f"),
        )
        for name, row, alike in _worst_rows(report)
    )
    header = ("worst layers", "op", "run", "local dB", "SQNR dB", "clipped %")
    print_table(console, header, rows, right=(3, 4, 5), names=0)


def _findings(report: Report) -> Iterator[Text]:
    findings = wording.ranked_findings(report)
    shown = [(name, finding.fix) for name, finding in findings[:_LISTED_FINDINGS]]
    for position, (name, finding) in enumerate(findings[:_LISTED_FINDINGS]):
        place = f" at {finding.layer}" if finding.layer else ""
        label = plain(f"{name}: {finding.kind} ({finding.severity}){place}.", _COLOURS[finding.severity])
        yield Text.assemble(label, " ", plain(finding.message))
        if finding.fix and (name, finding.fix) not in shown[position + 1 : position + 2]:  # one fix for several
            fix = fix_text(report, name, finding.fix)
            yield plain(f"  Fix: paste {fix.where}:" if fix.is_short else "  The fix is in the report.")
            yield from (plain(f"    {line}") for line in fix.lines if fix.is_short)
    if len(findings) > _LISTED_FINDINGS:
        yield plain(f"The report has {wording.counted(len(findings) - _LISTED_FINDINGS, 'more finding')}.")


def _remarks(report: Report) -> Iterator[Text]:
    warnings = [*report.warnings, *(statement.sentence for statement in scope.not_checked(report) if statement.warns)]
    yield from (plain(f"Warning: {warning}", "yellow") for warning in warnings)
    yield from (plain(f"{name}: {sentence}") for name, sentence in along_time.sentences(report))
    yield from (plain(f"{', '.join(names)}: {note}") for note, names in _runs_by_note(report).items())
    if any(run.source != "trace" for run in report.runs.values()):
        counts = report.samples
        calibration = f"{counts.calibration} for calibration, " if counts.calibration else ""
        yield plain(f"Samples: {calibration}{counts.compared} compared by layer, {counts.evaluated} evaluated.")
    if any(run.metrics for run in report.runs.values()):
        yield plain(f"Brackets hold {wording.confidence_text(report)} intervals; under a metric, that of its change.")
    yield from (plain(f"{name}: {answer}", "bold") for name, answer in wording.device_answers(report))


def _runs_by_note(report: Report) -> dict[str, list[str]]:
    runs: dict[str, list[str]] = {}
    for name, run in report.runs.items():
        for note in run.notes:
            runs.setdefault(note, []).append(name)
    return runs


def _rules(report: Report) -> Iterator[tuple[str, Text, str]]:
    """Deciding runs in full, and a line for each of the others."""
    for name, run in sorted(report.runs.items(), key=lambda item: item[1].gating):
        lines = [(rule.verdict, f"{wording.rule_text(rule)}: {_outcome(rule)}") for rule in run.rules]
        lines += [(objection.verdict, objection.message) for objection in run.objections]
        if run.verdict and not run.gating:
            lines = [(run.verdict, "for information only")]
        for position, (verdict, text) in enumerate(lines):
            yield "" if position else name, plain(verdict, _COLOURS[verdict]), text


def _outcome(rule: RuleResult) -> str:
    is_plain_pass = rule.verdict == "pass" and not (rule.coverage and rule.coverage.checked < rule.coverage.selected)
    if is_plain_pass and rule.figure is not None:
        return f"{wording.rule_figure(rule)} {wording.rule_interval(rule)}".strip()
    return wording.rule_summary(rule)
