"""Checks on samples that a transform has kept the model's fp32 function."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from quantscope.core import EXACT_DB, Array, InputError, Powers, Sample, along, left_out
from quantscope.model import Network, OrtSession, blaming
from quantscope.model.stepping import float_steps
from quantscope.quant.calibration import floored

# Rescaling changes float32 roundings, which leaves 100 dB or more; a wrong rewrite leaves far less.
SAME_FUNCTION_DB = 60


class TransformRefused(InputError):
    """The refusal of a PTQ transform that would change what the model computes."""


def least_agreement(
    before: Network,
    after: Network,
    samples: Sequence[Sample],
    factors: Mapping[str, Array] | None = None,
    floors: Mapping[str, float] | None = None,
) -> tuple[float, str]:
    """The lowest SQNR of `after` against `before`, and its tensor.

    It covers the model's outputs, and the tensors that `after` should hold multiplied by `factors`. Where an output
    is data-dependent, the tensors that it is selected from stand in for it.
    """
    factors, dependent = factors or {}, before.data_dependent
    selected = (name for node in before.graph.nodes if dependent.intersection(node.writes) for name in node.reads)
    candidates = (*before.graph.outputs, *(name for name in selected if name in before.layer_of), *factors)
    # A class index may flip at a tie, so the scores before it stand in too.
    candidates += tuple(name for name in before.layer_of if _leaves_the_layers(name, before))
    names = [name for name in dict.fromkeys(candidates) if name not in dependent and before.dtypes[name].kind == "f"]
    original, transformed = (OrtSession(network.graph.extract(names), optimize=False) for network in (before, after))
    powers: dict[str, Powers] = defaultdict(Powers)
    weights: dict[str, Powers] = defaultdict(Powers)
    for sample in float_steps(before, samples):
        with blaming(sample):
            expected = original.run(sample.inputs)
        for name, values in transformed.run(floored(sample.inputs, floors or {})).items():
            if name in factors:
                values = values / along(factors[name], before.channel_axes[name] or 0, values.ndim)
            powers[name].update(expected[name], values, left_out(expected[name], before.mask_levels.get(name)))
            if name in before.mask_levels and name in before.graph.outputs:
                # The application takes the softmax, and masked values must lose there as they did.
                weights[name].update(_softmax_terms(expected[name]), _softmax_terms(values))
    measured = (*powers.items(), *weights.items())
    return min(((agreement_db(sums), name) for name, sums in measured), default=(EXACT_DB, ""))


def _softmax_terms(scores: Array) -> Array:
    return np.asarray(np.exp(scores - scores.max(initial=np.finfo(np.float32).min), dtype=np.float64))


def _leaves_the_layers(tensor: str, network: Network) -> bool:
    readers = network.graph.consumers(tensor)
    return any(node.kind in ("ArgMax", "ArgMin", "Greater", "Less") for node in readers)


def agreement_db(powers: Powers) -> float:
    """An SQNR that can always be ranked: the worst where it is undefined, unless nothing differs."""
    if powers.sqnr_db is not None:
        return powers.sqnr_db
    return EXACT_DB if powers.noise == 0 else -np.inf
