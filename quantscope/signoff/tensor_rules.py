"""Rules on layers and outputs, which are judged by point values."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from quantscope.config.signoff import ROW_LIMITS, SignoffRule
from quantscope.results import Row
from quantscope.results.signoff import Coverage, RuleResult
from quantscope.signoff.outline import Selection

BROKEN = {"nonfinite": "holds NaN or infinite values", "shape_mismatch": "has the wrong shape"}


def without_signal(row: Row) -> str:
    """What the baseline is, where a row's status is `zero_reference`."""
    if row.masked_pct is None:
        return "empty"
    return "a mask or not finite" if row.masked_pct else "all zeros"


def by_tensor(rows: Iterable[Row]) -> dict[str, tuple[int, Row]]:
    """Each with its position, so that a rule finds its rows in order without reading the others."""
    unique = {row.tensor: row for row in rows}
    return {name: (position, row) for position, (name, row) in enumerate(unique.items())}


def judge_tensors(
    rows: Mapping[str, tuple[int, Row]],
    selection: Selection,
    rule: SignoffRule,
    key: str,
    missing_outputs: Collection[str] = (),
    outputs: Mapping[str, tuple[int, Row]] | None = None,
) -> RuleResult:
    """`rows` are a run's layers or its outputs, by tensor. `missing_outputs` are those that a trace does not hold.

    A layer that is one of the `outputs` was measured on all samples too, and the worse of its two figures decides.
    """
    limit = rule.limits[key]
    absent = [name for name in selection.tensors if name not in rows]
    wanted = {*selection.tensors, *selection.optional}
    present = [row for _, row in sorted(rows[name] for name in wanted if name in rows)]
    fewest = min((row.samples for row in present), default=0)
    present = [
        _worse(row, outputs[row.tensor][1], key) if outputs and row.tensor in outputs else row for row in present
    ]
    broken = [row for row in present if row.status in BROKEN]
    figures = [(row, figure_of(row, key)) for row in present if row.status not in BROKEN]
    judged = [(row, figure) for row, figure in figures if figure is not None]
    coverage = Coverage(
        selected=len(present) + len(absent),
        checked=len(judged) + len(broken),
        failed=len(broken) + sum(figure < limit for _, figure in judged),
        absent=len(absent),
        skipped=len(figures) - len(judged),
    )
    result = partial(RuleResult, kind=rule.kind, subject=rule.subject, key=key, limit=limit, coverage=coverage)
    if broken:
        return result(
            verdict="fail", reason=f"{broken[0].name} {BROKEN[broken[0].status]}.", worst_layer=broken[0].name
        )
    if absent and (selection.is_named or rule.kind == "outputs" or not present):
        return result(verdict="fail", reason=f"This run has no tensor {absent[0]}.")
    if not judged:
        return result(verdict="inconclusive", reason=_why_undefined(present[0], key))

    worst, figure = min(judged, key=lambda pair: pair[1])
    result = partial(
        result,
        figure=figure,
        margin=figure - limit,
        worst_layer=worst.name,
        samples=worst.samples if coverage.failed else fewest,
    )
    if coverage.failed:
        sample = f" Its worst sample is {worst.worst_sample}." if key == "min_sample_sqnr_db" else ""
        return result(verdict="fail", reason=_describe(coverage, worst) + sample)
    if doubtful := [row for row in present if row.doubtful]:
        reason = f"The device's tensor for {doubtful[0].name} is a doubtful match. Confirm it with map."
        return result(verdict="inconclusive", reason=reason)
    # The error of a layer that a trace skips shows in later ones, but not where the trace stops short.
    if unreached := [name for name in absent if name in missing_outputs]:
        reason = f"The trace stops before the output {unreached[0]}. Dump it too, or select only the device's layers."
        return result(verdict="inconclusive", reason=reason)
    return result(verdict="pass", reason=_describe(coverage, worst))


def _worse(layer: Row, output: Row, key: str) -> Row:
    ours, theirs = figure_of(layer, key), figure_of(output, key)
    return output if ours is not None and theirs is not None and theirs < ours else layer


def figure_of(row: Row, key: str) -> float | None:
    """None where the figure does not apply."""
    figure: float | None = getattr(row, ROW_LIMITS[key])
    if row.status == "data_dependent" and key != "min_equal_pct":
        return None
    if key == "min_cosine" and figure is None and row.sqnr_db is not None:
        return 0.0  # the run is all zeros where the baseline is not: a dead tensor must not be skipped
    return figure


def _describe(coverage: Coverage, worst: Row) -> str:
    outcome = f"{coverage.failed} of {coverage.checked} miss" if coverage.failed else f"All {coverage.checked} meet"
    sentences = [f"{outcome} the limit; the worst is {worst.name}."]
    if coverage.checked == 1:
        sentences = [f"Measured at {worst.name}."]
    if coverage.absent:
        sentences.append(f"Not in this run: {coverage.absent} of {coverage.selected}.")
    if coverage.skipped:
        sentences.append(f"Without this figure: {coverage.skipped} of {coverage.selected}.")
    return " ".join(sentences)


def _why_undefined(row: Row, key: str) -> str:
    if key == "min_equal_pct":
        cause = "it holds real values. Use min_sqnr_db"
    elif row.equal_pct is not None:
        cause = "it holds integers. Use min_equal_pct"
    elif row.status == "data_dependent":
        cause = "its elements are chosen by the data, as after NMS. Use a metric rule"
    elif row.status == "zero_reference":
        cause = f"the baseline is {without_signal(row)} there"
    elif key == "min_channel_sqnr_db":
        cause = "no channel has enough values. Use more samples"
    elif key == "min_local_sqnr_db":
        cause = "its inputs are zeros in this run, or `compare.local` is off. Use min_sqnr_db"
    else:
        cause = "it was not measured"
    return f"No selected tensor has this figure. For {row.name}, {cause}."
