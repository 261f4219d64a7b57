"""Loads an exported model and its encodings into AIMET's simulation, under AIMET's default configuration."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOOL = "AIMET"
PACKAGE = "aimet_onnx"
INSTALL = "install aimet-onnx"


def open_model(path: Path) -> Callable[[dict[str, Any]], Any]:
    """Strictly. A new simulation has one type for weights and one for activations, so any others are set first."""
    import onnx
    from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim

    file = path.with_suffix(".encodings")
    encodings = json.loads(file.read_text("utf-8"))
    activations, weights = _types(encodings["activation_encodings"]), _types(encodings["param_encodings"])
    types = activations | weights
    simulation = QuantizationSimModel(
        onnx.load(path),
        param_type=_narrowest(weights),
        activation_type=_narrowest(activations),
        session_options_kwargs={"intra_op_num_threads": 1},
    )
    has_floats = any(name.startswith("float") for name in types.values())
    for name, quantizer in simulation.qc_quantize_op_dict.items():
        # A float layer's constants and inner tensors have no entry.
        if types.get(name) == "float32" or (has_floats and name not in types):
            quantizer.enabled = False
        elif name in types:
            quantizer.set_precision(types[name])
    for section in ("activation_encodings", "param_encodings"):
        encodings[section] = _without(encodings[section], {name for name, one in types.items() if one == "float32"})
    load_encodings_to_sim(simulation, encodings, strict=True)
    return lambda feed: simulation.session.run(None, feed)


def _narrowest(types: dict[str, str]) -> str:
    return next((name for name in ("int4", "int8", "int16", "float16") if name in types.values()), "int8")


def _types(section: Any) -> dict[str, str]:
    """A section is a mapping in version 0.6.1, and a list in 1.0.0."""
    if isinstance(section, dict):
        return {name: f"{channels[0]['dtype']}{channels[0]['bitwidth']}" for name, channels in section.items()}
    return {entry["name"]: f"{entry['dtype'].lower()}{entry['bw']}" for entry in section}


def _without(section: Any, names: set[str]) -> Any:
    if isinstance(section, dict):
        return {name: channels for name, channels in section.items() if name not in names}
    return [entry for entry in section if entry["name"] not in names]
