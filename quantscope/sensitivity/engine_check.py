"""Holds the float simulation that ranks the layers against the engine that runs the scheme."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from quantscope.core import Array, Sample, decibels, quoted
from quantscope.engines.base import Engine
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model import blaming
from quantscope.model.stepping import SampleSession
from quantscope.quant import Plan
from quantscope.results.tuning import EngineCheck
from quantscope.runtime.shards import map_samples
from quantscope.sensitivity.output_noise import OutputNoise, engine_frame, engine_noise, frame_noise

# A gap counts from the first, if the samples agree on it, and from the second even if one sample makes it.
_LEAST_GAP_DB = 1.0
_PLAIN_GAP_DB = 6.0
_STANDARD_ERRORS = 3.0
# Above 120 dB, the order of float32 sums decides.
_FLOOR = 1e-12
_TRACED_SAMPLES, _TRACED_STEPS = 4, 64


@dataclass(frozen=True)
class WholeModel:
    """A plan with every layer quantized: the signal over all samples, each one's noise, and overflows by layer."""

    signal: Array
    noise: list[Array]
    overflows: Mapping[str, int]

    @property
    def weights(self) -> Array:
        """Each output's noise counts relative to its own signal, so that a large output cannot hide a small one."""
        signal = self.signal
        return np.asarray(np.divide(1 / np.count_nonzero(signal), signal, out=np.zeros_like(signal), where=signal > 0))

    @property
    def errors(self) -> Array:
        weights = self.weights
        return np.array([row @ weights if np.isfinite(row).all() else np.inf for row in self.noise])


def run_whole_model(
    engine: Engine, plan: Plan, output_noise: OutputNoise, samples: Sequence[Sample], label: str | None
) -> WholeModel:
    baseline = SampleSession(output_noise.network.graph, output_noise.network.state, output_noise.tensors)

    def run_sample(position: int) -> tuple[Array, Array, Mapping[str, int]]:
        sample = samples[position]
        with blaming(sample):
            reference = baseline.whole(sample)
        noise, _, overflows = engine_noise(engine, plan, output_noise, sample, reference)
        return output_noise.signal(reference), noise, overflows

    signals, noises, counts = zip(*map_samples(run_sample, range(len(samples)), label, portable=True), strict=True)
    overflows: Counter[str] = sum(map(Counter, counts), Counter())
    in_order = {name: overflows[name] for name in plan.by_name if overflows[name]}
    return WholeModel(np.sum(signals, axis=0), list(noises), in_order)


def check_engine(
    name: str,
    engine: Engine,
    plan: Plan,
    output_noise: OutputNoise,
    samples: Sequence[Sample],
    simulated: WholeModel,
    progress: bool,
) -> EngineCheck:
    own = run_whole_model(engine, plan, output_noise, samples, f"running it in {name}" if progress else None)
    differs, departure = differ_beyond_chance(simulated.errors, own.errors), None
    if differs:
        gaps = np.abs(np.nan_to_num(own.errors, posinf=1e30) - np.nan_to_num(simulated.errors, posinf=1e30))
        worst = [samples[int(position)] for position in np.argsort(-gaps, kind="stable")[:_TRACED_SAMPLES]]
        departure = _first_departure(engine, plan, output_noise, worst)
    return EngineCheck(
        name=name,
        sqnr_db=decibels(1, float(own.errors.sum())),
        differs=differs or bool(own.overflows),
        overflows=dict(own.overflows),
        first_departure=departure,
    )


def differ_beyond_chance(simulated: Array, own: Array) -> bool:
    """Each holds the same samples' errors. Another rounding draws other noise, of about the same power."""
    if not np.isfinite(simulated.sum() + own.sum()):
        return bool(np.isfinite(simulated.sum()) != np.isfinite(own.sum()))
    gap, changes = _gap_db(simulated.sum(), own.sum()), own - simulated
    is_steady = len(changes) > 1 and abs(changes.mean()) > _STANDARD_ERRORS * changes.std(ddof=1) / len(changes) ** 0.5
    return bool(gap > (_LEAST_GAP_DB if is_steady else _PLAIN_GAP_DB))


def engine_warnings(check: EngineCheck | None, simulated_db: float | None) -> list[str]:
    if not (check and check.differs):
        return []
    own, simulated = ("broken outputs" if db is None else f"{db:.1f} dB" for db in (check.sqnr_db, simulated_db))
    cause = f"The two first part at {check.first_departure!r}. " if check.first_departure else ""
    if check.overflows:
        count, layers = sum(check.overflows.values()), quoted(list(check.overflows))
        cause = f"The accumulator overflows {count:,} time(s), in {layers}. "
    return [
        f"On its engine, {check.name}, the scheme has {own}; the float simulation that ranks the layers has "
        f"{simulated}. {cause}The ranking does not show that: run `eval` for the cause and its fix."
    ]


def _gap_db(one: float, other: float) -> float:
    return 0.0 if one == other else float(abs(10 * (np.log10(max(one, _FLOOR)) - np.log10(max(other, _FLOOR)))))


def _first_departure(engine: Engine, plan: Plan, output_noise: OutputNoise, samples: Sequence[Sample]) -> str | None:
    """The first layer whose error is plainly another than in the simulation; failing that, noticeably so."""
    network = output_noise.network
    each = [OutputNoise(network, (name,), {}) for name in network.layer_of if name in plan.encodings]
    baseline = SampleSession(network.graph, network.state, network.layer_of)
    signal, noise = np.zeros(len(each)), np.zeros((2, len(each)))
    with closing(OnnxRuntimeEngine(plan)) as simulation:
        for sample in samples:
            sample = replace(sample, steps=sample.steps and min(sample.steps, _TRACED_STEPS))
            reference = baseline.whole(sample)
            signal += [one.signal(reference)[0] for one in each]
            for sums, runner in zip(noise, (simulation, engine), strict=True):
                frame = engine_frame(runner, plan, sample, [one.tensors[0] for one in each])
                sums += [frame_noise(frame, one, reference)[0] for one in each]
    gaps = [_gap_db(*pair) for pair in (noise / np.where(signal > 0, signal, 1)).T]
    for least in (_PLAIN_GAP_DB, _LEAST_GAP_DB):
        if found := next((one for one, gap in zip(each, gaps, strict=True) if gap > least), None):
            return network.layer_of[found.tensors[0]].name
    return None
