"""Writes fixes that the target supports."""

from collections.abc import Iterable, Sequence
from typing import Any

from quantscope.core.formats import INT4
from quantscope.findings.scheme_evidence import Fix, MeasuredScheme
from quantscope.model import Layer

_FLOATS = ("amp", "fp16", "fp32")


def rules(measured: MeasuredScheme, layers: Iterable[Layer], **keys: Any) -> list[Fix]:
    """A list with one fix that sets `keys` on the layers; an empty list if there are none."""
    wanted = {layer.name for layer in layers}
    made = [{"match": layer.name, **keys} for layer in measured.network.layers if layer.name in wanted]
    return [{"layers": made}] if made else []


def transform(measured: MeasuredScheme, **keys: Any) -> list[Fix]:
    """A PTQ transform for the whole scheme, unless it has it already, or takes its encodings from a file."""
    is_set = all(getattr(measured.scheme, key) == value for key, value in keys.items())
    return [] if is_set or measured.scheme.encodings else [keys]


def in_16_bits(measured: MeasuredScheme, layers: Iterable[Layer], weights: bool = False) -> list[Fix]:
    """Gives 16-bit activations, and with `weights` 16-bit weights, to those of the layers that have 8."""
    supported = measured.plan.target.precisions
    precision = "w8a16" if "w8a16" in supported and not weights else "int16"
    narrow = []
    for planned in (measured.plan.by_name[layer.name] for layer in layers):
        if planned.precision.activations.is_narrow or (weights and planned.precision.weights.is_narrow):
            narrow.append(planned.layer)
    # A layer that shares its input's encoding follows without a rule.
    own = [layer for layer in narrow if not _follows(measured, layer)]
    return rules(measured, own, precision=precision) if precision in supported else []


def in_float(measured: MeasuredScheme, layers: Iterable[Layer], precisions: Sequence[str] = _FLOATS) -> list[Fix]:
    """Sets the first of `precisions` that the target has."""
    precision = next((name for name in precisions if name in measured.plan.target.precisions), None)
    changed = [layer for layer in layers if measured.plan.by_name[layer.name].precision.name not in (precision, "fp32")]
    own = [layer for layer in changed if not _follows(measured, layer)]
    return rules(measured, own, precision=precision) if precision else []


def wider(measured: MeasuredScheme, layers: Sequence[Layer], weights: bool = False) -> list[Fix]:
    """8-bit weights in place of 4-bit ones, then 16 bits, then float."""
    integers = [layer for layer in layers if measured.plan.by_name[layer.name].precision.is_integer]
    lowest = [layer for layer in integers if weights and measured.plan.by_name[layer.name].precision.weights == INT4]
    return [
        *rules(measured, lowest, weights="int8"),
        *in_16_bits(measured, integers, weights),
        *in_float(measured, integers, ("fp32", *_FLOATS)),
    ]


def _follows(measured: MeasuredScheme, layer: Layer) -> bool:
    planned = measured.plan.by_name[layer.name]
    has_own_rule = planned.is_recorded or layer.op in measured.plan.target.shares_encoding
    return planned.shares_encoding and bool(layer.inputs) and not has_own_rule
