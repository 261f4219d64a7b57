"""Fills the page's template."""

import base64
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from quantscope.core import printable
from quantscope.report import along_time, scope, wording
from quantscope.report.fix_text import fix_text, fixed_schemes
from quantscope.report.page.graph_data import graph_data
from quantscope.report.page.layer_data import layer_data
from quantscope.report.page.tuning_data import changed_layers, tuning_curve
from quantscope.report.result import SavedResult
from quantscope.report.side_by_side import number, side_by_side
from quantscope.results import Digest, RuleResult
from quantscope.signoff.disclosure import disclosures

_FOLDER = Path(__file__).parent
_SCRIPTS = ("dom", "chart", "network", "plots", "detail", "filters", "columns", "table", "sensitivity", "tuning")
_SCRIPTS_OF_THE_GRAPH = ("boxes", "colours", "arrange", "graph_boxes", "graph", "graph_panel")
_SCRIPTS_OF_THE_WHOLE = ("address", "page", "overview", "print", "main")
_STYLES = ("page", "graph", "phone", "print")


@dataclass(frozen=True)
class Gauge:
    """A rule's result as positions from 0 to 100, on a bar whose right side is the good one."""

    limit: float
    point: float
    low: float
    high: float


def render_page(result: SavedResult) -> str:
    report = result.report
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_visible,
    )
    environment.filters |= {"number": number, "counted": wording.counted, "file_name": lambda path: Path(path).name}
    environment.filters["css_text"] = _css_text
    script = '"use strict";\n' + _joined((*_SCRIPTS, *_SCRIPTS_OF_THE_GRAPH, *_SCRIPTS_OF_THE_WHOLE), "js")
    rules = list(zip(*(run.rules for run in report.runs.values()), strict=True))
    data = _script_data(result)
    return environment.get_template("page.html").render(
        result=result,
        report=report,
        wording=wording,
        disclosures=disclosures(report),
        lines=side_by_side(report),
        rules=[list(zip(results, _gauges(results), strict=True)) for results in rules],
        findings=wording.ranked_findings(report),
        fix_text=partial(fix_text, report),
        fixed_schemes=fixed_schemes(report),
        changed_layers=changed_layers(result, result.tuning) if result.tuning else [],
        why_no_graph=data["graph"]["whyNone"],
        time_charts=along_time.charts(report),
        time_sentences=list(along_time.sentences(report)),
        checked=scope.checked(report),
        not_checked=scope.not_checked(report),
        digests=_digests(result),
        thumbnails=_thumbnails(result),
        config_text=wording.as_yaml(_without_nulls(report.config)),
        style=Markup(_joined(_STYLES, "css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=Markup(_embedded_json(data)),
    )


def _visible(value: Any) -> Any:
    """A control character in a name could reverse or hide the text around it."""
    return printable(value) if type(value) is str else value


def _embedded_json(data: Any) -> str:
    """Without `<`, no name can end the script element or open a comment in it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _css_text(text: str) -> Markup:
    """A CSS string of escapes alone, which no name can end."""
    return Markup('"' + "".join(f"\\{ord(char):06x}" for char in printable(text)) + '"')


def _joined(names: Iterable[str], suffix: str) -> str:
    return "\n".join((_FOLDER / f"{name}.{suffix}").read_text(encoding="utf-8") for name in names)


def _script_data(result: SavedResult) -> dict[str, Any]:
    report, sensitivity, layers = result.report, result.sensitivity, layer_data(result)
    compare, shown = report.config["compare"], {"name", "op", "module", "status", "sqnr_db", "noise_share", "blame"}
    return {
        **layers,
        "graph": graph_data(result, layers["tensors"]),
        "baseline": wording.baseline_name(report),
        "tolerance": {"rtol": compare["rtol"], "atol": compare["atol"]},
        "firstRun": _most_urgent_run(result),
        "sensitivity": sensitivity
        and {"run": result.sensitivity_run, "layers": [one.model_dump(include=shown) for one in sensitivity.layers]},
        "tuning": result.tuning and tuning_curve(result.tuning),
    }


def _most_urgent_run(result: SavedResult) -> int:
    """The position of the run that the layer table opens on."""
    report = result.report
    urgency = [
        (run.gating and run.verdict == report.verdict, any(one.severity == "error" for one in run.findings))
        for run in report.runs.values()
    ]
    return urgency.index(max(urgency))


def _gauges(results: tuple[RuleResult, ...]) -> list[Gauge | None]:
    """One rule's results, on one scale."""

    def margins(rule: RuleResult) -> list[float]:
        values = () if rule.figure is None else (rule.figure, *(rule.interval or ()))
        return [wording.margin_of(rule, value) for value in values]

    spread = [0.0, *(margin for rule in results for margin in margins(rule))]
    reach = max(spread) - min(spread) or 1.0
    start, end = min(*spread, -0.2 * reach) - 0.04 * reach, max(*spread, 0.2 * reach) + 0.04 * reach
    gauges: list[Gauge | None] = []
    for rule in results:
        limit, *marks = (round(100 * (margin - start) / (end - start), 1) for margin in (0.0, *margins(rule)))
        gauges.append(Gauge(limit, marks[0], min(marks), max(marks)) if marks else None)
    return gauges


def _digests(result: SavedResult) -> dict[tuple[str, str], list[Digest]]:
    """A file that serves in several roles is listed once."""
    by_file: dict[tuple[str, str], list[Digest]] = {}
    for digest in result.report.evidence.inputs if result.report.evidence else ():
        by_file.setdefault((digest.path, digest.sha256), []).append(digest)
    return by_file


def _thumbnails(result: SavedResult) -> dict[tuple[str, int], str]:
    return {
        (name, flip.sample): base64.b64encode(result.details[key].tobytes()).decode()
        for name, run in result.report.runs.items()
        for flip in (run.shifts.flips if run.shifts else ())
        if (key := f"{name}/thumbnails/{flip.sample}") in result.details
    }


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):  # in a trace's `map`, null has a meaning
        return {
            key: inner if key == "map" else _without_nulls(inner) for key, inner in value.items() if inner is not None
        }
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
