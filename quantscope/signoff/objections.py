"""What holds a run below a pass, whatever its rules say."""

from collections.abc import Iterator, Sequence

from quantscope.compare.variety import FEWEST_SAMPLES
from quantscope.metrics.paired import Paired
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.model.operators import WEIGHTED
from quantscope.results import Objection, Report, Run
from quantscope.signoff.left_in_float import left_in_float
from quantscope.signoff.output_checks import AppliedRule, damaged_output, one_answer
from quantscope.signoff.tensor_rules import BROKEN

_MOST_UNDEFINED_PCT = 10
NOTHING_QUANTIZED = Objection(
    kind="left_in_float",
    verdict="inconclusive",
    message="Every deciding run is the fp32 model itself: sign off the scheme, or the trace, that will be deployed.",
)


def find_objections(
    report: Report, run: Run, rules: Sequence[AppliedRule], paired: Paired | None, scoreboard: Scoreboard
) -> list[Objection]:
    found = [*_faults(run), *left_in_float(run), *_doubts(report, run, paired, scoreboard), *_weak_samples(run)]
    is_explained = any(one.kind in ("near_chance", "undefined_baseline") for one in found)
    if not is_explained and (message := one_answer(run, rules, paired, scoreboard)):
        found.append(Objection(kind="constant_baseline", verdict="inconclusive", message=message))
    # Beside a fail, it would only repeat it.
    has_failed = "fail" in (*(one.verdict for one in found), *(rule.result.verdict for rule in rules))
    if not has_failed and (message := damaged_output(run, rules, has_hook=bool(report.config.get("postprocess")))):
        found.append(Objection(kind="damaged_output", verdict="inconclusive", message=message))
    return found


def is_plain_fp32(run: Run) -> bool:
    """Such a run is a control. Beside others it may pass, but alone it says nothing of a quantized model."""
    # A real runtime sums in another order, so its fp32 is seldom exact.
    if run.device and run.has_fp32_outputs and all(row.scale is None for row in run.layers):
        return True
    if run.trace:
        return (
            not run.trace.reference
            and bool(run.layers)
            and all(row.precision == "fp32" and row.status == "exact" for row in run.layers)
        )
    return bool(run.layers) and all(row.precision == "fp32" for row in run.layers)


def _faults(run: Run) -> Iterator[Objection]:
    """What fails a run, even where no rule looks."""
    for kind in ("nonfinite", "shape_mismatch"):
        if row := next((row for row in (*run.layers, *run.outputs) if row.status == kind), None):
            yield Objection(kind=kind, verdict="fail", message=f"{row.name} {BROKEN[kind]}.")
    if any(finding.kind == "model_mismatch" for finding in run.findings):
        yield Objection(
            kind="model_mismatch", verdict="fail", message="The device runs other weights than the model's."
        )
    if faults := [finding for finding in run.findings if finding.kind == "device_fault"]:
        more = f", and at {len(faults) - 1} more" if len(faults) > 1 else ""
        message = f"The device's error is beyond what quantization explains at {faults[0].layer}{more}."
        yield Objection(kind="device_fault", verdict="fail", message=message)


def _doubts(report: Report, run: Run, paired: Paired | None, scoreboard: Scoreboard) -> Iterator[Objection]:
    """What keeps good figures from proving anything."""
    if any(finding.kind == "input_mismatch" for finding in run.findings):
        message = "The device was given other inputs than the baseline, so the two cannot be compared."
        if run.device:
            message = "The runner converts the inputs wrongly, or the device miscomputes before its first tensor."
        yield Objection(kind="input_mismatch", verdict="inconclusive", message=message)
    # A trace is scored on its own samples. A handful of them cannot show that the baseline is at chance.
    has_own_samples = run.source == "trace" and paired is not None and len(paired.run) >= 20
    if report.baseline.near_chance or (paired and has_own_samples and scoreboard.near_chance(paired.baseline)):
        message = (
            "The baseline is near chance or undefined, so keeping up with it proves nothing: "
            "check the preprocessing and the labels."
        )
        yield Objection(kind="near_chance", verdict="inconclusive", message=message)
    simulated = [row for row in run.layers if row.arithmetic == "simulated"] if run.source == "scheme" else []
    if run.engine == "tvm":
        simulated = [row for row in simulated if row.op in WEIGHTED]
    if simulated and report.target and report.target.bit_exact:
        fix = "Sign off on a device trace" if run.engine == "tvm" else "Use engine: tvm"
        message = (
            f"Target {report.target.name} defines exact integer arithmetic, but {len(simulated)} layer(s) were "
            f"simulated in float, first {simulated[0].name}. {fix}."
        )
        yield Objection(kind="simulated", verdict="inconclusive", message=message)
    if run.is_unrolled and report.target and report.target.bit_exact:
        message = (
            f"Target {report.target.name} defines exact integer arithmetic, but a recurrent layer or a loop was "
            "unrolled here, and the runtime's own kernel may lose much more. Sign off on a device, or export plain "
            "nodes."
        )
        yield Objection(kind="simulated", verdict="inconclusive", message=message)


def _weak_samples(run: Run) -> Iterator[Objection]:
    if (basis := run.basis) is None:
        return
    if run.source != "trace" and basis.counted < FEWEST_SAMPLES:
        message = (
            f"Only {basis.counted} distinct sample(s) count, too few to judge by: evaluate {FEWEST_SAMPLES} or more."
        )
        yield Objection(kind="few_samples", verdict="inconclusive", message=message)
    # A float has no range to set.
    if basis.counts_seen and any(row.scale is not None for row in run.layers):
        message = (
            f"{basis.seen:,} of the {basis.counted:,} distinct evaluated samples also calibrated or tuned, so nothing "
            "shows how new ones fare: evaluate on samples that did not."
        )
        yield Objection(kind="seen_samples", verdict="inconclusive", message=message)
    if basis.undefined_pct > _MOST_UNDEFINED_PCT:
        message = (
            f"The baseline's outputs hold NaN or infinity on {basis.undefined_pct:.0f}% of the samples, which no "
            "figure covers: repair the preprocessing or the model."
        )
        yield Objection(kind="undefined_baseline", verdict="inconclusive", message=message)
