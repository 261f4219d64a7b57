"""Whether a run's tensors are what a layer should give from that run's own inputs to it.

Two healthy runs drift apart: one sum in another order flips a rounding, and later layers spread it until it is as
large as the quantization noise. Checking each layer on its own inputs leaves no drift, so the limits can be tight.

An integer layer must give the executor's codes. Any other must give the rounding of some value within
`tolerance * (|expected| + typical size)` of the executor's float result.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Encoding, Tensor, left_out
from quantscope.core.formats import BF16, FP16
from quantscope.model import operators
from quantscope.quant.executor import LayerExecutor
from quantscope.quant.plan import LayerPlan

_SUMS = operators.WEIGHTED | operators.REDUCTIONS | operators.NORMS | operators.SOFTMAXES
_SUMS |= {"AveragePool", "GlobalAveragePool", "LpPool", "GlobalLpPool", "Resize", "Sum", "Mean", "GridSample"}
# Runtimes approximate these to within an absolute error, however small the result is.
_APPROXIMATED = (operators.ELEMENTWISE - operators.ARITHMETIC - {"Relu", "LeakyRelu", "PRelu"}) | {"Log", "LogSoftmax"}
_HALF_STEPS = {FP16: 2.0**-10, BF16: 2.0**-7}
_FP32_NUDGE = 2.0**-19
_NUDGES = 4


@dataclass(frozen=True)
class CheckedTensor:
    """One tensor on one sample. `moved` marks the elements that are wrong, and is None if the shape is."""

    expected: Array
    actual: Tensor
    moved: Array | None

    @property
    def has_moved(self) -> bool:
        return self.moved is None or bool(self.moved.any())


def check_layer(
    executor: LayerExecutor,
    operands: Mapping[str, Tensor],
    actual: Mapping[str, Tensor],
    tolerance: float,
    exact_integers: bool = True,
) -> dict[str, CheckedTensor]:
    """For those of the layer's outputs that `actual` has."""
    planned, levels = executor.planned, executor.plan.network.mask_levels
    names, checked = [name for name in planned.outputs if name in actual], {}
    if not executor.is_integer:
        results = executor.in_float(executor.real(operands))
    elif exact_integers:
        tensors = executor.run(operands)
        for name in names:
            ours, theirs = tensors[name].codes, actual[name].codes
            moved = ours != theirs if ours.shape == theirs.shape else None
            checked[name] = CheckedTensor(tensors[name].as_operand(), actual[name], moved)
        return checked
    else:
        results = {name: tensor.dequantize() for name, tensor in executor.run(operands).items()}
    for name in names:
        expected, level = results[name], levels.get(name)
        slack = allowed_error(expected, level, tolerance, planned)
        checked[name] = within(expected, slack, actual[name], planned.outputs[name])
        if checked[name].has_moved and _is_compound(planned) and not executor.is_integer:
            slack += 2 * max(_spread(expected, other[name], level) for other in _nudged(executor, operands))
            checked[name] = within(expected, slack, actual[name], planned.outputs[name])
    return checked


def allowed_error(expected: Array, mask_level: float | None, tolerance: float, planned: LayerPlan | None) -> Array:
    if expected.dtype.kind != "f":
        return np.zeros(())
    if planned and planned.rounds_inner_tensors:
        tolerance = max(tolerance, _HALF_STEPS[planned.precision.activations])
    sizes = np.abs(_unmasked(expected, expected, mask_level), dtype=np.float64)
    typical = float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0
    if planned and not _is_compound(planned):
        typical = min(typical, 1)  # nothing cancels, so large elements explain no error in the others
    if planned and any(node.kind in _APPROXIMATED for node in planned.layer.nodes):
        typical = max(typical, 0.1)
    own = np.where(np.isfinite(expected), np.abs(expected, dtype=np.float64), 0)
    return np.asarray(tolerance * (own + typical) + float(np.finfo(np.float32).tiny))


def within(expected: Array, slack: Array, actual: Tensor, encoding: Encoding | None) -> CheckedTensor:
    if expected.shape != actual.codes.shape:
        return CheckedTensor(expected, actual, None)
    if expected.dtype.kind != "f":
        return CheckedTensor(expected, actual, np.asarray(expected != actual.codes))
    undefined = np.isnan(expected)
    centre = np.where(undefined, 0, expected).astype(np.float64)
    low, high = (encoding.quantize(np.asarray(end)) if encoding else end for end in (centre - slack, centre + slack))
    return CheckedTensor(expected, actual, np.asarray(~(undefined | ((low <= actual.codes) & (actual.codes <= high)))))


def _nudged(executor: LayerExecutor, operands: Mapping[str, Tensor]) -> list[dict[str, Array]]:
    """Results for inputs that are off by a few roundings. They show how much of a layer's result has cancelled."""
    generator, results, values = np.random.default_rng(0), [], executor.real(operands)
    planned = executor.planned
    size = _HALF_STEPS[planned.precision.activations] / 2 if planned.rounds_inner_tensors else _FP32_NUDGE
    for _ in range(_NUDGES):
        with np.errstate(over="ignore"):
            changed = {
                name: np.asarray(array * (1 + size * generator.uniform(-1, 1, array.shape)), np.float32)
                for name, array in values.items()
                if name in executor.plan.encodings
            }
        results.append(executor.in_float(values | changed))
    return results


def _spread(expected: Array, other: Array, mask_level: float | None) -> float:
    if expected.shape != other.shape:
        return 0
    with np.errstate(invalid="ignore"):
        gaps = np.abs(_unmasked(expected, other.astype(np.float64) - expected, mask_level))
    return float(gaps[np.isfinite(gaps)].max(initial=0))


def _unmasked(expected: Array, values: Array, mask_level: float | None) -> Array:
    excluded = left_out(expected, mask_level)
    return np.ravel(values) if excluded is None else np.asarray(values)[~excluded]


def _is_compound(planned: LayerPlan) -> bool:
    """Whether it has inner results, whose rounding depends on the order of operations."""
    layer = planned.layer
    return len(layer.nodes) > 1 or layer.is_opaque or any(node.kind in _SUMS for node in layer.nodes)
