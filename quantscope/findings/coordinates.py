"""`coarse_coordinates`: positions, indices, phases or boxes on a grid that is too coarse for what reads them.

Their SQNR is high, and says nothing: what counts is the step against a pixel, a radian or a box's side.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, finite_peak
from quantscope.findings import fixes
from quantscope.findings.scheme_evidence import Candidate, MeasuredScheme
from quantscope.model import Layer, Network, Node, operators
from quantscope.results import FindingKind

# For each operator: which input holds coordinates, and what they count.
_READERS = {
    "GridSample": (1, "pixels"),
    "RoiAlign": (1, "pixels"),
    "NonMaxSuppression": (0, "times the side of a typical box"),
    **dict.fromkeys(("Sin", "Cos", "Tan"), (0, "radians")),
    **dict.fromkeys(("Floor", "Ceil", "Round", "Cast"), (0, "of an index")),
}
# A step of this many units leaves about 35 dB of a signal that changes by its own size in one.
_COARSE = 0.06
# Boxes that are moved apart by class reach this many times further than the boxes themselves.
_OFFSET = 8
_SAMPLES = 4


@dataclass(frozen=True)
class _Coarse:
    """Coordinates in `tensor` whose grid has steps of `size` of the units that `reader` works in."""

    reader: Node
    tensor: str
    size: float


def box_sides(boxes: Array, node: Node) -> Array:
    """The heights and widths of the boxes that a NonMaxSuppression reads."""
    return boxes[..., 2:] if node.attribute("center_point_box", 0) else np.abs(boxes[..., 2:] - boxes[..., :2])


def coordinate_candidates(measured: MeasuredScheme, damaged: bool) -> Iterator[Candidate]:
    """What NMS makes has no SQNR that could show damage, so its boxes are examined even without any."""
    network = measured.network
    read = [
        (node, node.inputs[_READERS[node.kind][0]])
        for node in network.graph.nodes
        if _reads_coordinates(node, network) and (damaged or node.kind == "NonMaxSuppression")
    ]
    read = [(node, name) for node, name in read if measured.plan.encodings[name].bits < 32]
    values = measured.values({name for _, name in read}, _SAMPLES)
    found = [_Coarse(node, name, _step_in_units(measured, node, name, values[name])) for node, name in read]
    by_kind: dict[FindingKind, list[_Coarse]] = {}
    for one in sorted(found, key=lambda one: -one.size):
        if one.size >= _COARSE or _truncates_whole_numbers(measured, one, values[one.tensor]):
            by_kind.setdefault("shared_scale" if _has_offsets(measured, one) else "coarse_coordinates", []).append(one)
    for kind, coarse in by_kind.items():
        yield _candidate(measured, kind, coarse)


def _reads_coordinates(node: Node, network: Network) -> bool:
    if node.kind not in _READERS or network.is_on_host(node):
        return False
    is_index = node.kind != "Cast" or network.dtypes[node.outputs[0]].kind in "iu"
    return is_index and node.inputs[_READERS[node.kind][0]] in network.layer_of


def _step_in_units(measured: MeasuredScheme, node: Node, tensor: str, values: list[Array]) -> float:
    encoding = measured.plan.baseline_encoding(tensor)
    peak = max(map(finite_peak, values))
    # fp16 has 10 bits after the leading one, and bf16 has 7.
    fraction_bits = 10 if encoding.format.name == "fp16" else 7
    step = float(encoding.scale.max() if encoding.is_integer else 2.0 ** (np.frexp(peak)[1] - 1 - fraction_bits))
    if node.kind == "GridSample":
        return step * max(measured.network.shapes[node.inputs[0]][2:]) / 2
    if node.kind == "NonMaxSuppression":
        sides = np.concatenate([box_sides(one, node).ravel() for one in values])
        return step / float(np.median(sides[sides > 0])) if (sides > 0).any() else 0.0
    return step * float(node.attribute("spatial_scale", 1.0))


def _truncates_whole_numbers(measured: MeasuredScheme, one: _Coarse, values: list[Array]) -> bool:
    """However fine the grid, 3 may land on 2.9999, which these take for 2."""
    is_whole = all(np.array_equal(own, np.rint(own)) for own in values)
    return is_whole and one.reader.kind in ("Cast", "Floor", "Ceil") and measured.plan.encodings[one.tensor].is_integer


def _has_offsets(measured: MeasuredScheme, one: _Coarse) -> bool:
    layer, profiles = measured.encoder(one.tensor), measured.statistics.profiles
    if one.reader.kind != "NonMaxSuppression" or layer.op not in ("Add", "Sub"):
        return False
    peaks = {name: profiles[name].peak for name in (*layer.inputs, layer.tensor) if name in measured.steps}
    return any(_OFFSET * peak <= peaks.get(layer.tensor, 0) for peak in peaks.values())


def _candidate(measured: MeasuredScheme, kind: FindingKind, coarse: list[_Coarse]) -> Candidate:
    holders = list(dict.fromkeys(measured.encoder(one.tensor) for one in coarse))
    chain = _computing(measured, holders)
    sources = [measured.encoder(name) for layer in chain for name in layer.inputs]
    # A product may be part of the arithmetic, as when positions meet frequencies. Then what it reads counts too.
    earlier = _computing(measured, [measured.encoder(name) for layer in sources for name in layer.inputs])
    # From the layers that hold the coordinates, through the arithmetic before them, to the weights that predict them.
    reaches = [holders, chain, [*chain, *sources], [*chain, *sources, *earlier]]
    raised = [list(dict.fromkeys([*layers, *measured.reading(layers)])) for layers in reaches]
    candidates = [fix for layers in raised for fix in fixes.in_16_bits(measured, layers)]
    candidates += [fix for layers in raised for fix in fixes.in_float(measured, layers, ("fp32",))]
    candidates = [fix for position, fix in enumerate(candidates) if fix not in candidates[:position]]
    others = [layer for layer in raised[-1] if layer not in chain]
    first = measured.first_of(holders)
    evidence: dict[str, str] = {}
    for one in (one for one in coarse if measured.encoder(one.tensor) in first):
        evidence.setdefault(measured.encoder(one.tensor).name, _evidence(kind, one))
    return Candidate(kind, evidence, candidates, control=fixes.wider(measured, others)[-1:])


def _computing(measured: MeasuredScheme, layers: list[Layer]) -> list[Layer]:
    """These layers, and the arithmetic that leads to them since the last weights."""
    chain = set(layers)
    for layer in reversed(measured.network.layers):
        if layer in chain and layer.op not in operators.WEIGHTED:
            earlier = (measured.network.layer_of[name] for name in layer.inputs)
            chain.update(one for one in earlier if one.op not in operators.WEIGHTED | operators.NORMS)
    return [layer for layer in measured.network.layers if layer in chain]


def _evidence(kind: FindingKind, one: _Coarse) -> str:
    reader = f"{one.reader.op} {one.reader.name!r}"
    if one.size < _COARSE:
        return f"{one.tensor!r} holds whole numbers that its grid just misses, so {reader} is often off by one"
    unit = _READERS[one.reader.kind][1]
    unit = "indices" if unit == "of an index" and one.size >= 1 else unit
    cause = "The boxes share a scale with the offsets that keep classes apart, so " if kind == "shared_scale" else ""
    return f"{cause}{reader} reads {one.tensor!r} in steps of {one.size:.3g} {unit}"
