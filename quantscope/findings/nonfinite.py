"""`fp16_overflow` and `nonfinite`: layers that turn finite inputs into NaN or infinity."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from itertools import islice

from quantscope.core import Feed, Frame, Sample, finite_peak
from quantscope.core.formats import FP16
from quantscope.engines.onnxruntime import OnnxRuntimeEngine
from quantscope.engines.watching import count_nonfinite
from quantscope.findings import fixes
from quantscope.findings.scheme_evidence import Candidate, MeasuredScheme
from quantscope.model import Layer, value_inputs
from quantscope.model.patterns import is_square

_LIMIT = FP16.code_range[1]
# The fix also covers layers within this factor of the limit, since other samples may pass it.
_HEADROOM = 2
_FAILING_SAMPLES = 4
_FURTHEST = 12


def failing_layers(measured: MeasuredScheme) -> dict[Layer, list[str]]:
    """Each layer's tensors that held NaN or infinity where the baseline did not, in execution order."""
    statistics, failing = measured.statistics, {}
    for layer in measured.network.layers:
        names = []
        for name in (*measured.network.inner_tensors(layer), *layer.outputs):
            handed_over = (rows[name].nonfinite for rows in (statistics.layers, statistics.outputs) if name in rows)
            if statistics.nonfinite[name] or any(handed_over):
                names.append(name)
        if names:
            failing[layer] = names
    return failing


def failing_samples(measured: MeasuredScheme) -> tuple[int, ...]:
    """The positions of the first few samples, of those that were not compared, on which NaN or infinity arises."""
    if not failing_layers(measured):
        return ()

    def fails(position: int) -> bool:
        steps = measured.network.state.frames(measured.samples[position], run)
        return any(holds_nonfinite(frame, step.inputs) for step, frame in steps)

    def run(step: Sample) -> Frame:
        return measured.plan.in_baseline_units(engine.run(step.inputs, all_layers=False))

    def holds_nonfinite(frame: Frame, inputs: Feed) -> bool:
        counts = {name: count_nonfinite(tensor.codes) for name, tensor in frame.tensors.items()}
        counts = {name: count for name, count in counts.items() if count and name in measured.network.layer_of}
        return bool(measured.baseline.unexpected_nonfinite({**counts, **frame.nonfinite}, inputs))

    with closing(OnnxRuntimeEngine(measured.plan)) as engine:
        return tuple(islice(filter(fails, range(measured.compared, len(measured.samples))), _FAILING_SAMPLES))


def nonfinite_candidates(measured: MeasuredScheme, explained: Collection[Layer]) -> Iterator[Candidate]:
    failing = failing_layers(measured)
    consequences = measured.descendants(name for layer in explained if layer in failing for name in layer.outputs)
    failed = {name for names in failing.values() for name in names}
    origins = [
        layer for layer in failing if failed.isdisjoint(layer.inputs) and layer not in (*explained, *consequences)
    ]
    if not origins:
        return
    halves = [
        layer for layer in measured.network.layers if measured.plan.by_name[layer.name].precision.activations == FP16
    ]
    peaks = _peaks(measured, halves)
    overflows = {layer: name for layer in origins if (name := _beyond(measured, layer, peaks, _LIMIT))}
    if overflows:
        risky = [layer for layer in halves if _beyond(measured, layer, peaks, _LIMIT / _HEADROOM)]
        too_large = [layer for layer in risky if any(peaks[name] > _LIMIT / _HEADROOM for name in layer.outputs)]
        candidates = fixes.in_float(measured, [*risky, *measured.reading(too_large)], ("fp32",))
        if measured.scheme.precision == "fp16" and "amp" in measured.plan.target.precisions:
            candidates.append({"precision": "amp"})
        evidence = {layer.name: _overflow_evidence(measured, name, peaks[name]) for layer, name in overflows.items()}
        candidates = candidates or fixes.rules(measured, [*risky, *measured.reading(risky)], precision="int16")
        yield Candidate("fp16_overflow", evidence, candidates, True, [failing[layer][0] for layer in overflows])

    downstream = measured.descendants(name for layer in overflows for name in layer.outputs)
    others = measured.first_of([layer for layer in origins if layer not in overflows and layer not in downstream])
    if others:
        evidence = {layer.name: _evidence(measured, layer, failing[layer][0]) for layer in others}
        reaches = (_leading_to(measured, others, depth) for depth in _depths(measured, others))
        candidates = [fix for layers in reaches for fix in fixes.in_float(measured, layers, ("fp32", "amp"))]
        candidates = [*fixes.in_16_bits(measured, _leading_to(measured, others, 2)), *candidates]
        yield Candidate("nonfinite", evidence, candidates, True, [failing[layer][0] for layer in others])


def _peaks(measured: MeasuredScheme, layers: list[Layer]) -> dict[str, float]:
    """The largest finite magnitude in fp32 of all that these layers compute and of their constants."""
    network = measured.network
    tensors = [name for layer in layers for name in (*network.inner_tensors(layer), *layer.outputs)]
    peaks = {name: float(values.max(initial=0)) for name, values in measured.peaks(network, tensors).items()}
    for name in (name for layer in layers for node in layer.nodes for name in value_inputs(node)):
        values = network.graph.constants.get(name)
        if values is not None and values.dtype.kind == "f" and name not in network.mask_levels:
            peaks[name] = finite_peak(values)
    return {name: 0 if name in network.mask_levels else peak for name, peak in peaks.items()}


def _beyond(measured: MeasuredScheme, layer: Layer, peaks: Mapping[str, float], limit: float) -> str | None:
    """The first tensor that a layer rounds to fp16 and that passes the limit."""
    planned = measured.plan.by_name[layer.name]
    if planned.precision.activations != FP16:
        return None
    inner = measured.network.inner_tensors(layer) if planned.precision.rounds_inside else []
    rounded = (*planned.constants, *inner, *layer.outputs)
    return next((name for name in rounded if peaks.get(name, 0) > limit), None)


def _overflow_evidence(measured: MeasuredScheme, tensor: str, peak: float) -> str:
    node = measured.network.graph.producers.get(tensor)
    subject = f"The result of {node.op} {node.name!r}" if node else repr(tensor)
    return f"{subject} reaches {peak:.3g} in fp32, and fp16 ends at {_LIMIT:.0f}"


def _evidence(measured: MeasuredScheme, layer: Layer, tensor: str) -> str:
    statistics, node = measured.statistics, measured.network.graph.producers.get(tensor)
    compared = statistics.layers.get(tensor)
    if tensor in statistics.outputs and compared and not compared.nonfinite and not statistics.nonfinite[tensor]:
        return (
            f"{statistics.outputs[tensor].nonfinite} values of this output are NaN or infinite, on samples whose "
            "layers were not compared (`compare: {samples: all}` finds where that starts)"
        )
    count = max(statistics.nonfinite[tensor], compared.nonfinite if compared else 0)
    subject = f"{node.op} {node.name!r}" if node else layer.op
    return f"{subject} gives {count} NaN or infinite values from its rounded operands, where fp32 gives none"


def _depths(measured: MeasuredScheme, layers: list[Layer]) -> list[int]:
    """How far back the fixes reach: a few layers, and to each square, which needs twice the bits of its operand."""
    depths, known = {1, 2, 4}, set(layers)
    for depth in range(1, _FURTHEST + 1):
        added = set(_leading_to(measured, layers, depth)) - known
        if any(layer.nodes and is_square(layer.nodes[0], measured.network.graph) for layer in added):
            depths |= {depth, depth + 1}
        known |= added
    return sorted(depths)


def _leading_to(measured: MeasuredScheme, layers: list[Layer], depth: int) -> list[Layer]:
    """These layers, and those up to `depth` computing layers before them."""
    for _ in range(depth):
        layers = list(dict.fromkeys([*layers, *(measured.encoder(name) for layer in layers for name in layer.inputs)]))
    return layers
