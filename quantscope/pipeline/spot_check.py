"""The output SQNR of several forms of one model on a few samples: a check that they are what they claim to be."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TypeAlias

from quantscope.core.arrays import Array, Feed
from quantscope.core.sample import Sample
from quantscope.core.statistics import Powers, left_out
from quantscope.engines.base import Engine
from quantscope.pipeline.subject import Subject

CHECKED_SAMPLES = 32
# Two right implementations break ties differently, which moves the SQNR of a few samples this much.
TOLERATED_DB = 2.0
# Above this, the order of float32 sums decides the figure.
_FLOAT_NOISE_DB = 90.0

# From a prepared sample's inputs to the model's outputs, as real values.
Form: TypeAlias = Callable[[Feed], Mapping[str, Array]]


def form_of(engine: Engine) -> Form:
    return lambda feed: {name: tensor.as_operand() for name, tensor in engine.run(feed, traced=False).tensors.items()}


def worst_output_db(subject: Subject, samples: Iterable[Sample], forms: Sequence[Form]) -> list[float | None]:
    """For each form. None if an output of it is not finite or has another shape, or if no output has an SQNR."""
    network = subject.network
    names = real_outputs(subject)
    sums = [{name: Powers() for name in names} for _ in forms]
    with closing(subject.baseline()) as baseline:
        for sample in samples:
            reference = baseline.run(sample, traced=False)
            for form, powers in zip(forms, sums, strict=True):
                outputs = form(sample.inputs)
                for name in names:
                    excluded = left_out(reference[name], network.mask_levels.get(name))
                    powers[name].update(reference[name], outputs[name], excluded)
    return [_worst(powers.values()) for powers in sums]


def real_outputs(subject: Subject) -> list[str]:
    """Those that have an SQNR."""
    network = subject.network
    outputs = (name for name in network.graph.outputs if name not in network.data_dependent)
    return [name for name in outputs if network.dtypes[name].kind == "f"]


def lead_db(first: float | None, second: float | None) -> float:
    """How much better the first figure is. Any figure is infinitely better than none."""
    ours, theirs = (-math.inf if figure is None else min(figure, _FLOAT_NOISE_DB) for figure in (first, second))
    return 0.0 if ours == theirs else ours - theirs


def _worst(outputs: Iterable[Powers]) -> float | None:
    figures = [powers.sqnr_db for powers in outputs if powers.signal or math.isnan(powers.noise)]
    return None if None in figures else min((figure for figure in figures if figure is not None), default=None)
