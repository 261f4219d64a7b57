"""`summary.md`: a result in the size of a pull request's comment."""

from collections.abc import Iterable, Iterator

from quantscope.report import scope, wording
from quantscope.report.fix_text import fix_text
from quantscope.report.plain_text import markdown_block, markdown_code, markdown_table, markdown_text
from quantscope.report.side_by_side import side_by_side
from quantscope.results import Report
from quantscope.signoff.disclosure import disclosures

_LISTED_FINDINGS = 5


def summary_markdown(report: Report) -> str:
    title = f"## quantscope: {report.verdict or 'no verdict'} for {markdown_text(wording.model_name(report))}"
    answers = [f"{name}: {answer}" for name, answer in wording.device_answers(report)]
    # These may say that the trace is a simulator's, or has stale files.
    notes = [f"{name}: {note}" for name, run in report.runs.items() if run.trace for note in run.notes]
    objections = [f"{name}: {one.message}" for name, run in report.runs.items() for one in run.objections]
    warnings = [f"Warning: {warning}" for warning in report.warnings]
    parts = [
        title,
        f"**{markdown_text(wording.headline(report))}**",
        *map(markdown_text, disclosures(report)),
        _bullets([*answers, *notes, *wording.partial_passes(report), *objections, *warnings]),
        _rules(report),
        _figures(report),
        *_findings(report),
        "### Checked",
        _bullets(statement.sentence for statement in scope.checked(report)),
    ]
    if gaps := scope.not_checked(report):
        parts += ["### Not checked", _bullets(statement.sentence for statement in gaps)]
    if rest := [f"{name}: {note}" for name, run in report.runs.items() if not run.trace for note in run.notes]:
        parts += ["### Notes", _bullets(rest)]
    if report.evidence:
        held = [one.sha256 for one in report.evidence.in_memory if one.role == "model.path" and one.sha256]
        model, config = held[0] if held else report.evidence.inputs[0].sha256, report.evidence.config_sha256
        parts.append(f"SHA-256: model {markdown_code(model[:16])}, config {markdown_code(config[:16])}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _bullets(texts: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(text)}" for text in texts)


def _rules(report: Report) -> str:
    rows = [
        (
            name if run.gating else f"{name} (for information)",
            wording.rule_text(rule),
            rule.verdict,
            f"{wording.rule_figure(rule)} {wording.rule_interval(rule)}".strip(),
            wording.rule_margin(rule),
            rule.reason,
        )
        for name, run in sorted(report.runs.items(), key=lambda item: not item[1].gating)
        for rule in run.rules
    ]
    return markdown_table(("Run", "Rule", "Verdict", "Figure", "Margin", "Why"), rows) if rows else ""


def _figures(report: Report) -> str:
    rows = [
        (line.label, line.baseline, *(" ".join(filter(None, (one.value, one.change, one.note))) for one in line.cells))
        for line in side_by_side(report)
    ]
    rows.append(("run by", "", *map(wording.origin, report.runs.values())))
    table = markdown_table(("", wording.baseline_name(report), *report.runs), rows)
    if not any(run.metrics for run in report.runs.values()):
        return table
    return f"{table}\n\nAfter each metric: its change, and the change's {wording.confidence_text(report)} interval."


def _findings(report: Report) -> Iterator[str]:
    if not (findings := wording.ranked_findings(report)):
        return
    items = []
    for name, finding in findings[:_LISTED_FINDINGS]:
        place = f" at {markdown_code(finding.layer)}" if finding.layer else ""
        item = f"- **{finding.severity}** {markdown_code(finding.kind)} in {markdown_text(name)}{place}: "
        item += markdown_text(finding.message)
        if finding.fix and (fix := fix_text(report, name, finding.fix)).is_short:
            block = markdown_block([f"    {line}" for line in fix.lines], "yaml")
            item += f" Fix: paste {markdown_text(fix.where)}:\n\n{block}\n"
        elif finding.fix:
            item += " The fix is in report.html."
        items.append(item)
    if len(findings) > _LISTED_FINDINGS:
        items.append(f"- {len(findings) - _LISTED_FINDINGS} more are in report.html.")
    yield from ("### Findings", "\n".join(items))
