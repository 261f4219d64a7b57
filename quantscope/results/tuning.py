"""What `sensitivity.json` and `tuning.json` hold. docs/tuning.md defines each figure; None means undefined."""

from typing import Any, Literal

from quantscope.config.root import TuneGoal
from quantscope.results.record import Record
from quantscope.results.report import MetricResult

SENSITIVITY_FILE = "sensitivity.json"
TUNING_FILE = "tuning.json"
TUNED_CONFIG_FILE = "tuned.yaml"
TUNED_SCHEME = "tuned"


class LayerSensitivity(Record):
    """The error at the model's outputs when this layer alone is quantized.

    A layer that changes no value is `exact`, and is not run. One that is `broken` makes an output non-finite or
    changes its shape; broken layers divide all of `noise_share` among them. The last three figures are given for the
    worst layers only. Weights include the bias and constant operands.
    """

    name: str
    nodes: list[str]
    op: str
    tensor: str
    precision: str
    status: Literal["ok", "exact", "broken"]
    sqnr_db: float | None
    noise_share: float
    samples: int
    weights_sqnr_db: float | None = None
    activations_sqnr_db: float | None = None
    blame: Literal["weights", "activations", "both"] | None = None
    module: str | None = None


class EngineCheck(Record):
    """The whole model on the scheme's own engine, on the simulation's samples. `overflows` are counted by layer.

    `differs` is set if any overflowed, or if the two SQNRs are further apart than chance makes them.
    """

    name: str
    sqnr_db: float | None
    differs: bool
    overflows: dict[str, int] = {}
    first_departure: str | None = None


class Sensitivity(Record):
    """The layers ranked by the error that they cause, worst first. `tensors` are where the error was measured.

    `sqnr_db` is measured with all layers quantized, and `summed_sqnr_db` adds up the layers' noise powers.
    Where the two are far apart the errors interact, and the shares are only a guide.
    Both are simulated in float, by onnxruntime. `engine` is there if the scheme runs on another.
    """

    format: Literal["quantscope-sensitivity"] = "quantscope-sensitivity"
    version: Literal[1] = 1
    scheme: str
    plan_hash: str
    exhaustive: bool
    samples: int
    tensors: list[str]
    sqnr_db: float | None
    summed_sqnr_db: float | None
    engine: EngineCheck | None = None
    warnings: list[str] = []
    layers: list[LayerSensitivity]


class Figures(Record):
    """One scheme on `samples` samples that did not set its ranges. dB figures are the worst output's."""

    cost: float
    int8_mac_share: float | None
    sqnr_db: float | None
    sqnr_db_interval: tuple[float, float] | None = None
    worst_channel_sqnr_db: float | None = None
    agreement: float | None = None
    metric: float | None = None
    weight_bytes: int | None = None
    dead_channels: int = 0
    samples: int


class TuningStep(Record):
    """A point on the curve of cost against error. `settings` holds the keys that it merged into the scheme.

    `gain_db` is how far it lowered the error that the goal is about, from the step before. A `fix` is a finding's,
    and `size` lowers weights. The settings of `rules` replace all rules that earlier steps added.
    """

    kind: Literal["start", "fix", "size", "repair", "precision", "rules"]
    description: str
    settings: dict[str, Any] = {}
    gain_db: float | None = None
    figures: Figures


class Rejected(Record):
    """A change that was measured and not kept."""

    description: str
    gain_db: float | None


class TunedMetric(MetricResult):
    """The goal's metric on the result's samples. It is `proven` if its whole interval meets the goal.

    `labels` says what it was scored against: the `data`'s labels, or the `baseline`'s predictions.
    """

    name: str
    labels: Literal["data", "baseline"]
    proven: bool


class Tuning(Record):
    """The outcome of a search. `curve` was measured in onnxruntime, and `result` in the scheme's own `engine`.

    The two hashes are those that `eval` reports for the starting scheme and for `tuned.yaml`.
    `unproven` is set, and `met` is not, if nothing is missed but a metric's interval reaches past its limit.
    `shortfalls` says in words which parts of the goal were missed, and `method` how the samples were used.
    """

    format: Literal["quantscope-tuning"] = "quantscope-tuning"
    version: Literal[1] = 1
    scheme: str
    start_plan_hash: str
    tuned_plan_hash: str
    goal: TuneGoal
    met: bool
    unproven: bool = False
    shortfalls: list[str] = []
    engine: Literal["tvm", "onnxruntime"] | str
    result: Figures
    metric: TunedMetric | None = None
    method: str
    curve: list[TuningStep]
    rejected: list[Rejected] = []
    tuned_scheme: dict[str, Any]
    warnings: list[str] = []
