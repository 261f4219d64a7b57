"""What `report.json` holds for a trace or a live device, beside its rows: see docs/traces.md and docs/devices.md."""

from typing import Literal, TypeAlias

from quantscope.results.record import Record

MatchedBy: TypeAlias = Literal["map", "name", "renaming", "value", "successors", "order"]
Cause: TypeAlias = Literal["inputs", "model", "device", "encodings", "quantization", "unknown"]
# No 16-bit format comes this close to fp32.
FLOAT32_DB = 100.0
TWICE_THE_NOISE_DB = 3.0


class UnmatchedTensor(Record):
    """A trace's tensor that was matched to no layer."""

    name: str
    reason: str


class RoundingRule(Record):
    """The rule that best reproduces one operator's codes. `rule` is None where none comes close.

    `also_fits` are rules that these samples cannot tell from it.
    """

    rule: str | None
    also_fits: list[str]
    codes: int
    mismatched_codes: dict[str, int]


class TraceSummary(Record):
    """What a trace showed. `coverage_pct` is the share of the model's computing layers whose output it holds."""

    format: str
    samples: int
    compared: int
    cause: Cause
    answer: str
    coverage_pct: float
    unmatched_tensors: list[UnmatchedTensor] = []
    unmatched_layers: list[str] = []
    missing_outputs: list[str] = []
    unjudged_layers: list[str] = []
    rescaled_layers: list[str] = []
    reproducers: dict[str, str] = {}
    expect: str | None = None
    rounding: dict[str, RoundingRule] = {}
    reference: str | None = None
    first_difference: str | None = None


class TappedOutput(Record):
    """An output that changes on so many `samples` when the layers are exposed. The figures are against fp32."""

    name: str
    samples: int
    untapped_sqnr_db: float | None
    tapped_sqnr_db: float | None

    @property
    def is_worse_untapped(self) -> bool:
        if self.tapped_sqnr_db is None or self.untapped_sqnr_db is None:
            return False
        return self.untapped_sqnr_db < min(self.tapped_sqnr_db - TWICE_THE_NOISE_DB, FLOAT32_DB)


class DeviceSummary(Record):
    """How a live device ran. Of its `samples`, `reused` were run by an earlier command. `cpu_nodes` fell back."""

    runner: str
    runtime: str | None = None
    samples: int
    reused: int = 0
    cpu_nodes: list[str] = []
    changed_by_taps: list[TappedOutput] = []
