"""What `report.json` holds. docs/figures.md defines each figure; None means undefined, and is never a pass."""

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, PrivateAttr

from quantscope.core import InputError, nearest, printable
from quantscope.results.along_time import AlongTime
from quantscope.results.compilation import BuildSummary
from quantscope.results.history import EarlierSignoff, Override
from quantscope.results.inspection import PlacedLayer
from quantscope.results.mac_split import MacSplit
from quantscope.results.origin import LayerTensors, Origin, OriginLink
from quantscope.results.record import Record
from quantscope.results.signoff import Basis, Digests, Objection, RuleResult, Shifts, TargetFacts, Verdict
from quantscope.results.tables import dataframe, record_html
from quantscope.results.trace import FLOAT32_DB, DeviceSummary, MatchedBy, TraceSummary

if TYPE_CHECKING:
    from pandas import DataFrame

Status: TypeAlias = Literal["ok", "exact", "nonfinite", "zero_reference", "shape_mismatch", "data_dependent"]
LayerArithmetic: TypeAlias = Literal["integer", "simulated", "float"]
FindingKind: TypeAlias = Literal[
    "shared_scale",
    "mask_constant",
    "channel_imbalance",
    "outliers",
    "clipping",
    "fp16_overflow",
    "bias_overflow",
    "accumulator_overflow",
    "nonfinite",
    "device_fault",
    "encoding_mismatch",
    "input_mismatch",
    "model_mismatch",
    "compiler_mismatch",
    "uneven_loss",
    "coarse_state",
    "coarse_coordinates",
    "calibration_mismatch",
    "sensitive_layer",
]
GainFigure: TypeAlias = Literal["sqnr_db", "worst_channel_sqnr_db", "within_tolerance_pct", "metric"]


class Row(Record):
    """One tensor of one run, compared with the baseline."""

    name: str
    nodes: list[str]
    op: str
    tensor: str
    precision: str | None
    arithmetic: LayerArithmetic
    dtype: str
    scale: float | list[float] | None
    zero_point: int | list[int] | None
    status: Status
    samples: int
    sqnr_db: float | None
    cosine: float | None
    within_tolerance_pct: float | None
    within_tolerance_ceiling_pct: float | None
    max_abs_error: float | None
    worst_channel: int | None
    worst_channel_axis: int | None = None
    worst_channel_sqnr_db: float | None
    clipped_pct: float | None
    masked_pct: float | None
    equal_pct: float | None
    nonfinite_values: int
    local_sqnr_db: float | None = None
    weight_sqnr_db: float | None = None
    accumulator_overflows: int | None = None
    # For device traces.
    trace_name: str | None = None
    matched_by: MatchedBy | None = None
    doubtful: bool | None = None
    trace_layout: str | None = None
    explained_sqnr_db: float | None = None
    expected_sqnr_db: float | None = None
    mismatched_codes: int | None = None
    # For any run.
    worst_sample: int | None = None
    worst_sample_sqnr_db: float | None = None
    # The torch module's path, where the model's file has it.
    module: str | None = None


class MetricResult(BaseModel):
    """One metric of one run. `delta` is its value minus the baseline's, and `delta_ci` the paired, two-sided interval.

    None means undefined, and is never a pass. `nonfinite` counts the samples whose outputs held NaN or an overflow.
    `enough_samples` is false where a bootstrap had too few samples for its intervals to decide a rule.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    value: float | None
    delta: float | None
    delta_ci: tuple[float, float] | None
    samples: int
    value_ci: tuple[float, float] | None = None
    confidence: float = 0.95
    interval: Literal["score", "bootstrap"] = "score"
    enough_samples: bool = True
    higher_is_better: bool = True
    unit: str = ""
    nonfinite: int = 0


class StatedGain(Record):
    """A figure of the tensor or the metric `of`: in this run, and in an `eval` with a finding's fix.

    With `with_others`, the fixes of the run's other errors are applied too.
    """

    of: str
    figure: GainFigure
    before: float | None
    after: float | None
    with_others: bool = False


class Finding(Record):
    """A diagnosed fault: an `error` did measured damage, a `warning` is a hazard. `fix` is merged into the scheme."""

    kind: FindingKind
    severity: Literal["error", "warning"]
    layer: str | None
    message: str
    fix: dict[str, Any] | None = None
    gains: list[StatedGain] = []


class FloatNode(Record):
    """A node that computes in float under every scheme."""

    name: str
    op: str


class Run(Record):
    """A scheme as an engine executed it, a device's trace, or a live device, whose layers are a `trace` too."""

    source: Literal["scheme", "trace", "device"]
    engine: Literal["tvm", "onnxruntime"] | str | None = None
    engine_reason: str | None = None
    plan_hash: str | None = None
    cost: float | None = None
    int8_mac_share: float | None = None
    macs: MacSplit | None = None
    weight_bytes: int | None = None
    layers: list[Row]
    outputs: list[Row]
    along_time: list[AlongTime] = []
    metrics: dict[str, MetricResult] = {}
    float_nodes: list[FloatNode] = []
    # Whether a recurrent layer or a loop is quantized as plain layers for each step.
    is_unrolled: bool = False
    cpu_layers: list[PlacedLayer] = []
    uncompared_layers: list[str] = []
    trace: TraceSummary | None = None
    device: DeviceSummary | None = None
    compile: BuildSummary | None = None
    notes: list[str] = []
    findings: list[Finding] = []
    basis: Basis | None = None
    shifts: Shifts | None = None
    rules: list[RuleResult] = []
    objections: list[Objection] = []
    gating: bool = False
    verdict: Verdict | None = None

    @property
    def has_fp32_outputs(self) -> bool:
        """Whether only the order of float32 sums sets them apart from the baseline's."""
        reals = [row for row in self.outputs if row.equal_pct is None]
        return bool(reals) and all(row.status == "exact" or (row.sqnr_db or 0) > FLOAT32_DB for row in reals)


class BaselineSummary(Record):
    """The baseline's figures. `is_fp32` is false for a QDQ model with its quantization taken out, or fp16 weights."""

    metrics: dict[str, float | None] = {}
    is_fp32: bool = True
    near_chance: bool = False
    # A quantized file with no fp32 parent: the baseline has its weights.
    is_quantized: bool = False


class SampleCounts(Record):
    """How many samples each stage used."""

    calibration: int = 0
    compared: int = 0
    evaluated: int = 0


class Report(Record):
    """The contents of `report.json`: every run's figures, and the verdict."""

    format: Literal["quantscope-report"] = "quantscope-report"
    version: Literal[1] = 1
    verdict: Verdict | None = None
    # None in a report from before these were recorded.
    overrides: list[Override] | None = None
    earlier_signoffs: list[EarlierSignoff] = []
    warnings: list[str] = []
    samples: SampleCounts
    baseline: BaselineSummary
    runs: dict[str, Run]
    target: TargetFacts | None = None
    evidence: Digests | None = None
    config: dict[str, Any]
    _link: OriginLink = PrivateAttr(OriginLink())

    def layers_dataframe(self, run: str | None = None) -> "DataFrame":
        """A row for each layer of each run, or of one: `run`, then the fields of `Row`."""
        return self.to_dataframe("layers", run)

    def metrics_dataframe(self, run: str | None = None) -> "DataFrame":
        """A row for each metric of each run, or of one: `run`, `metric`, `baseline`, then those of `MetricResult`."""
        return self.to_dataframe("metrics", run)

    def to_dataframe(self, table: str | None = None, run: str | None = None) -> "DataFrame":
        """The runs' `layers`, which is the default, `outputs`, `metrics`, `findings` or `rules`."""
        runs = self.runs if run is None else {run: self.runs[self._run_name(run)]}
        if table == "metrics":
            rows = (
                {"run": name, "metric": metric, "baseline": self._baseline_of(own, metric), **result.model_dump()}
                for name, own in runs.items()
                for metric, result in own.metrics.items()
            )
            return dataframe(rows, ["run", "metric", "baseline", *MetricResult.model_fields])
        kinds: dict[str, type[Record]] = {"layers": Row, "outputs": Row, "findings": Finding, "rules": RuleResult}
        if (table := table or "layers") not in kinds:
            raise InputError(f"A report has no table {table!r}. It has: metrics, {', '.join(kinds)}.")
        rows = ({"run": name, **one.model_dump()} for name, own in runs.items() for one in getattr(own, table))
        return dataframe(rows, ["run", *kinds[table].model_fields])

    def tensors(self, layer: str, sample: int | None = None, run: str | None = None) -> LayerTensors:
        """A layer's baseline and quantized output on one sample, dequantized. They are computed again.

        `layer` is the name of a layer, a node or a tensor. `sample` is a position in the data as it was given, as
        `worst_sample` is; by default the first of `compared_samples`. `run` may be left out if there is only one.
        Raises `InputError` if the model or the data is no longer what was evaluated.
        """
        if isinstance(sample, str):
            raise InputError(f"`sample` is a number, not {sample!r}. Write tensors(layer, sample=0, run='int8').")
        name = self._run_name(run)
        rows = [*self.runs[name].layers, *self.runs[name].outputs]
        known = {node: row for row in rows for node in row.nodes} | {row.tensor: row for row in rows}
        known |= {row.name: row for row in reversed(rows)}
        if layer not in known:
            raise InputError(f"Run {name} has no layer {layer!r}. Did you mean {nearest(str(layer), known)!r}?")
        compared = self.compared_samples(name)
        try:
            index = compared[0] if sample is None else _whole(sample)
        except TypeError as error:
            raise InputError(
                f"`sample` is a whole number, not a {type(sample).__name__}. Give its position."
            ) from error
        return self.origin().tensors(name, known[layer].tensor, index)

    def compared_samples(self, run: str | None = None) -> list[int]:
        """The samples behind the layers' figures, by their positions in the data. All schemes have the same."""
        shared = next((name for name, own in self.runs.items() if own.source != "trace"), None)
        return self.origin().compared_samples(self._run_name(run or shared))

    def origin(self) -> Origin:
        if self._link.origin is None:
            raise InputError("This report is only its figures. Get it from quantscope.evaluate, or from load_report.")
        return self._link.origin

    def with_origin(self, origin: Origin) -> Self:
        report = self.model_copy()
        report._link = OriginLink(origin)
        return report

    def __repr__(self) -> str:
        return "\n".join(map(printable, self._summary()))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        if self._link.origin:
            return self._link.origin.html(self)
        return record_html("Report", {"summary": [line.strip() for line in self._summary()]})

    def _summary(self) -> Iterator[str]:
        yield f"Report on {self.samples.evaluated:,} samples, verdict: {self.verdict or 'none'}"
        for name, run in self.runs.items():
            figures = [
                f"{row.tensor} {row.status if row.sqnr_db is None or row.status != 'ok' else f'{row.sqnr_db:.1f} dB'}"
                for row in sorted(run.outputs, key=_worst_first)[:1]
            ]
            for metric, result in run.metrics.items():
                change = "" if result.delta is None else f" ({result.delta:+.4f})"
                figures.append(f"{metric} {'undefined' if result.value is None else f'{result.value:.4f}'}{change}")
            yield f"  {name}: {', '.join(figures)}, {len(run.findings)} finding(s)"
        yield from (f"  Warning: {warning}" for warning in self.warnings)

    def _run_name(self, run: str | None) -> str:
        if run is None and len(self.runs) == 1:
            return next(iter(self.runs))
        if run not in self.runs:
            problem = "Choose a run" if run is None else f"There is no run {run!r}"
            raise InputError(f"{problem}. Pass `run` with one of: {', '.join(self.runs)}.")
        return run

    def _baseline_of(self, run: Run, metric: str) -> float | None:
        """A trace has samples of its own, and so a baseline of its own."""
        if run.source != "trace" and metric in self.baseline.metrics:
            return self.baseline.metrics[metric]
        result = run.metrics[metric]
        return None if result.value is None or result.delta is None else result.value - result.delta


def _whole(number: Any) -> int:
    """pandas makes a column of whole numbers float once it has a gap."""
    return int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)


def _worst_first(row: Row) -> tuple[bool, bool, float]:
    return row.status not in ("nonfinite", "shape_mismatch"), row.sqnr_db is None, row.sqnr_db or 0
