"""The parts of `report.json` that back a verdict. docs/signoff.md explains them."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from quantscope.config.shortfall import Shortfall
from quantscope.config.signoff import RuleKind
from quantscope.results.record import Record

Verdict: TypeAlias = Literal["pass", "fail", "inconclusive"]

WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    """Nothing to judge is no pass."""
    return min(verdicts, key=WORST_FIRST.index, default="inconclusive")


class Coverage(Record):
    """The counts of a rule's selected tensors: those it checked, those the run lacks, and those without its figure."""

    selected: int
    checked: int
    failed: int
    absent: int
    skipped: int


class RuleResult(Record):
    """One limit of one rule, on one run.

    `figure`, `interval` and `margin` are in the limit's own terms: a drop, a ratio, a value, or the worst tensor's.
    `margin` is how far the end of the interval that decides, or else the figure, lies on the good side of the limit.
    `samples_needed` estimates the total that would decide an inconclusive rule, if further samples behaved like these.
    With `each`, the figures are those of the worst class or group. `warning` says that the rule can hardly fail.
    """

    kind: RuleKind
    subject: str
    key: str
    limit: float
    verdict: Verdict
    reason: str
    figure: float | None = None
    interval: tuple[float, float] | None = None
    margin: float | None = None
    samples: int | None = None
    samples_needed: int | None = None
    worst_layer: str | None = None
    coverage: Coverage | None = None
    each: Literal["class", "group"] | None = None
    groups: int | None = None
    warning: str | None = None


class Objection(Record):
    """A reason why a run can do no better than `verdict`, whatever its rules say."""

    kind: Literal[
        "nonfinite",
        "shape_mismatch",
        "device_fault",
        "input_mismatch",
        "model_mismatch",
        "near_chance",
        "simulated",
        "left_in_float",
        "seen_samples",
        "undefined_baseline",
        "constant_baseline",
        "few_samples",
        "damaged_output",
    ]
    verdict: Literal["fail", "inconclusive"]
    message: str


class Basis(Record):
    """The samples behind a run's figures. Of all `samples`, rules rest on the `counted` ones, in so many `groups`.

    `copies` repeat another sample, and `seen` ones also calibrated or tuned; with `counts_seen`, too few others were
    left. On `undefined_pct` of the samples the baseline's outputs hold NaN or infinity. `dead_outputs` hardly vary in
    the run, although they do in the baseline. By output, `constant_sqnr_db` is about what one fixed answer would reach
    on nearly all samples, and `sqnr_db_of_all` the run's figure with those that do not count, if there are any.
    """

    samples: int
    counted: int
    copies: int = 0
    seen: int = 0
    counts_seen: bool = False
    groups: int | None = None
    undefined_pct: float = 0.0
    constant_sqnr_db: dict[str, float] = {}
    dead_outputs: list[str] = []
    sqnr_db_of_all: dict[str, float | None] = {}


class ClassLoss(Record):
    """One class's figure in the baseline and in a run. `samples` counts those that hold the class."""

    id: int
    name: str | None = None
    samples: int
    baseline: float
    value: float


class Flip(Record):
    """A sample whose top class changed. `predicted` is None where the run's output was not finite."""

    sample: int
    name: str | None = None
    label: int | None
    baseline: int | None
    predicted: int | None


class Shifts(Record):
    """Where a run's task results differ from the baseline's. `classes` and `flips` hold the worst few.

    `lost` and `gained` count the flips from right to wrong and back. They are None without labels.
    """

    figure: str
    classes: list[ClassLoss]
    flipped: int | None = None
    lost: int | None = None
    gained: int | None = None
    flips: list[Flip] = []
    class_names: dict[int, str] = {}


class Digest(Record):
    """The SHA-256 of a file. With `files`, `path` is a folder, and this is the SHA-256 of their sha256sum listing."""

    role: str
    path: str
    sha256: str
    files: int | None = None


class ObjectDigest(Record):
    """An input that was a Python object, at the config's key `role`. `sha256` is of its content.

    It is None for code, and for a sequence that runs code. Nothing that depends on such an input was cached.
    """

    role: str
    name: str
    sha256: str | None


class Digests(Record):
    """The hashes behind a report. `config_sha256` is that of its own `config`, as compact JSON with sorted keys."""

    inputs: list[Digest]
    config_sha256: str
    encodings_sha256: str | None = None
    in_memory: list[ObjectDigest] = []


class TargetFacts(Record):
    """What a verdict and its reader need to know about the target's profile."""

    name: str
    bit_exact: bool = False
    verified_against: list[str] = []
    approximates: list[str] = []
    shortfalls: list[Shortfall] = []
