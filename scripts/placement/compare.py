"""What a profile predicts for a probe, and what the tools did with it, in the same words."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from placement.probes import PROBES, Probe
from quantscope.model import build_network, load_model
from quantscope.model.placement import place
from quantscope.model.stand_in import stand_in_feed
from quantscope.targets.profile import Target, load_target

TARGETS = ("ethos-u", "litert", "litert-xnnpack", "litert-micro")
VECTORS = Path(__file__).resolve().parents[2] / "tests/vendors/placements.jsonl"


def outcomes(folder: Path) -> dict[str, dict[str, tuple[str, str]]]:
    """By target and probe, what is predicted and what was recorded."""
    targets = [load_target(name) for name in TARGETS]
    rows: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in TARGETS}
    for name, seen in map(json.loads, VECTORS.read_text().splitlines()):
        for target, prediction in zip(TARGETS, predicted(PROBES[name], targets, folder), strict=True):
            rows[target][name] = prediction, observed(seen, target)
    return rows


def predicted(probe: Probe, targets: list[Target], folder: Path) -> list[str]:
    """For each target, `accelerator` or the fallback. The profiles must have the same fusions."""
    onnx.save(_as_onnx(probe), path := folder / "probe.onnx")
    model = load_model(path)
    network = build_network(model, targets[0], stand_in_feed(model.inputs, {}))
    placed = (place(network, target.support).values() for target in targets)
    found = ({off.fallback for off in steps if off} for steps in placed)
    return [next((kind for kind in ("custom", "float", "integer") if kind in kinds), "accelerator") for kinds in found]


def observed(seen: dict[str, Any] | None, target: str) -> str:
    """A model that does not convert, or that the runtime does not load, needs a `custom` kernel."""
    key = {"ethos-u": "after_vela", "litert-xnnpack": "outside_xnnpack"}.get(target, "in_float")
    if seen is None or seen[key] is None:
        return "custom"
    left = [name for name in seen[key] if name != "ethos-u"]
    needs_micro = target == "litert-micro" or (target == "ethos-u" and left)
    if needs_micro and not seen["runs_on_micro"]:
        return "custom"
    return "float" if seen["in_float"] else "integer" if left else "accelerator"


def _as_onnx(probe: Probe) -> onnx.ModelProto:
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in zip("xz", probe.shapes, strict=False))
    results = "y, other" if probe.call.startswith(("Split", "TopK")) else "y"
    text = f'<ir_version: 10, opset_import: ["": 21]> probe ({inputs}) => (y) {{ {results} = {probe.call} }}'
    model = onnx.parser.parse_model(text)
    weights = {name: np.random.default_rng(0).standard_normal(shape) for name, shape in probe.weights.items()}
    for name, value in (probe.values | weights).items():
        array = np.asarray(value)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array.astype("f") if array.dtype == float else array, name)
        )
    return onnx.shape_inference.infer_shapes(model)
