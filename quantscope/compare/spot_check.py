"""The output SQNR of several forms of one model on a few samples: a check that they are what they claim to be."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import TypeAlias

from quantscope.compare.loaded_model import LoadedModel
from quantscope.core import Array, Feed, Powers, Sample, left_out
from quantscope.engines.base import Engine
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.model.stepping import spread
from quantscope.quant import Plan

CHECKED_SAMPLES = 32
_CHECKED_SEQUENCES = 4
# Two right implementations break ties differently, which moves the SQNR of a few samples this much.
TOLERATED_DB = 2.0
# Above this, the order of float32 sums decides the figure.
_FLOAT_NOISE_DB = 90.0

# From a prepared sample's inputs to the model's outputs, as real values.
Form: TypeAlias = Callable[[Feed], Mapping[str, Array]]
# SQNR by output. None where it is not finite or has another shape.
OutputDecibels: TypeAlias = dict[str, float | None]


@dataclass(frozen=True)
class FedBackStep(Sample):
    """A step with the state that a plan has fed back until then, and the baseline's outputs from its own state."""

    reference: Mapping[str, Array] = field(default_factory=dict)


def checked_samples(loaded: LoadedModel, plan: Plan, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples as they are, or steps from all over the first sequences, so that figures hold the built-up error."""
    if not (state := loaded.network.state):
        return samples
    steps, sequences = [], samples[:_CHECKED_SEQUENCES]
    with closing(loaded.baseline()) as baseline, closing(OnnxRuntimeEngine(plan)) as engine:
        for sample in sequences:
            own = state.frames(sample, lambda step: engine.run(step.inputs, all_layers=False))
            pairs = zip(own, baseline.steps(sample, all_layers=False), strict=True)
            kept = spread(sample, CHECKED_SAMPLES // len(sequences))
            for (step, _), (_, reference) in islice(pairs, kept.start, None, kept.step):
                steps.append(FedBackStep(**vars(step), reference=reference))
    return steps


def form_of(engine: Engine) -> Form:
    return lambda feed: {
        name: tensor.as_operand() for name, tensor in engine.run(feed, all_layers=False).tensors.items()
    }


def output_figures(
    loaded: LoadedModel, samples: Iterable[Sample], names: Sequence[str], forms: Sequence[Form]
) -> list[OutputDecibels]:
    """For each form. An output that is always zero in the baseline has no SQNR, and is left out."""
    sums = [{name: Powers() for name in names} for _ in forms]
    with closing(loaded.baseline()) as baseline:
        for sample in samples:
            reference = sample.reference if isinstance(sample, FedBackStep) else baseline.run(sample, all_layers=False)
            for form, powers in zip(forms, sums, strict=True):
                outputs = form(sample.inputs)
                for name in names:
                    excluded = left_out(reference[name], loaded.network.mask_levels.get(name))
                    powers[name].update(reference[name], outputs[name], excluded)
    judged = [name for name in names if any(powers[name].signal for powers in sums)]
    return [{name: powers[name].sqnr_db for name in judged} for powers in sums]


def real_outputs(loaded: LoadedModel) -> list[str]:
    """Those that have an SQNR."""
    network = loaded.network
    outputs = (name for name in network.graph.outputs if name not in network.data_dependent)
    return [name for name in outputs if network.dtypes[name].kind == "f"]


def leads_db(first: OutputDecibels, second: OutputDecibels) -> dict[str, float]:
    """How much better each output is in the first. Any figure is infinitely better than none."""
    leads = {}
    for name in first:
        ours, theirs = (-math.inf if one is None else min(one, _FLOAT_NOISE_DB) for one in (first[name], second[name]))
        leads[name] = 0.0 if ours == theirs else ours - theirs
    return leads
