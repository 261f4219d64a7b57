"""The TIDL compile options that come nearest to a plan, and the prototxt that carries its ranges and biases."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from quantscope.core import InputError, listing
from quantscope.core.formats import INT16
from quantscope.model import Graph, operators
from quantscope.model.read import is_tflite
from quantscope.model.stand_in import free_axes
from quantscope.quant import LayerPlan, LayerSettings, Plan
from quantscope.quant.grid import Grid
from quantscope.quant.transforms.editor import Editor
from quantscope.quant.weights import encoded_limits
from quantscope.targets.profile import Target
from quantscope.vendors.exporters import ExportRequest, WrittenFiles, node_names
from quantscope.vendors.tidl.prototxt import prototxt_of

FORMAT = "tidl"
_PROTOTXT, _PATH_OPTION = "tidl_quant_params.prototxt", "quant_params_proto_path"


def write(request: ExportRequest) -> WrittenFiles:
    plan, settings, graph = request.plan, request.settings, request.plan.network.graph
    request.refuse("TIDL's options", "int4", "bf16", "block_size")
    weighted = [one.layer.name for one in plan.layers if one.integer_factors and one.weight]
    if fitted := [name for name in weighted if settings[name].weight_quantizer.reads_inputs]:
        raise InputError(
            f"TIDL rounds float weights itself, so the GPTQ codes of {listing(fitted)} would be lost. "
            "Set `weight_rounding: nearest`, or export with `--to qdq`, which holds them."
        )
    if not _clips_as_tidl(plan, settings):
        graph = _with_clipped_weights(plan, settings)
    is_rewritten = any(one.rewrites_graph for one in settings.values())
    lacking = (layer for layer in request.network.layers if not layer.bias and settings[layer.name].corrects_bias)
    is_rewritten |= graph is not plan.network.graph or any(plan.by_name[layer.name].bias for layer in lacking)
    needs_model = is_rewritten or _has_nameless_float_layer(plan) or request.model.recorded is not None
    needs_model |= request.network.host is not None or is_tflite(request.model.path) or not request.model.files
    options, warnings = _compile_options(plan, settings, max(request.calibration_samples, 1), needs_model)
    written = request.save_model(graph, "model_tidl.onnx") if needs_model else WrittenFiles()
    has_ranges = options["tensor_bits"] != 32
    if has_ranges:
        options |= {"advanced_options:add_data_convert_ops": 3, f"advanced_options:{_PATH_OPTION}": _PROTOTXT}
    written.files.append(request.save_json(options, "tidl_options.json"))
    model = f"model_tidl.onnx (opset {graph.opsets['']})" if needs_model else request.model.path.name
    written.notes.append(f"Compile {model} with these options, and check a trace with `quantscope compare`.")
    written.notes += [
        f"TIDL takes static shapes, and input {spec.name!r} is {spec.shape_text}. Fix it before you compile."
        for spec in filter(free_axes, graph.inputs)
    ]
    if has_ranges:
        text, unknown = prototxt_of(plan, is_asymmetric=_scale_type(plan.target) == 4)
        (request.folder / _PROTOTXT).write_text(text, "utf-8")
        written.files.append(_PROTOTXT)
        written.notes.append(
            f"Set {_PATH_OPTION} to the full path of a copy of {_PROTOTXT}. No TI tool has read it. If it lacks a "
            "layer that TIDL makes, TIDL calibrates by itself, and its log says so."
        )
        if _scale_type(plan.target) == 4:
            written.notes.append(
                f"Without {_PROTOTXT}, TIDL takes the mean of the samples' ranges, which can lose far more than this "
                "scheme. To see how much, evaluate these options as `tidl_options`, without that path."
            )
        if unknown:
            warnings.append(
                f"TIDL's layer type is not known for {listing(unknown)}. If it runs them, it will not use {_PROTOTXT}."
            )
    written.warnings += warnings
    if any(one.clamp_masks for one in settings.values()):
        fed = [spec.name for spec in graph.inputs if spec.name in request.network.mask_levels]
        written.warnings += [f"The mask {name!r} is a model input: clamp it before you feed it." for name in fed]
    return written


def _clips_as_tidl(plan: Plan, settings: Mapping[str, LayerSettings]) -> bool:
    """Whether TIDL's one switch for clipping weights does what the scheme does."""
    methods = {settings[one.layer.name].weight_calibration.method for one in plan.layers if one.integer_factors}
    return methods == {"median"} and _scale_type(plan.target) != 4


def _with_clipped_weights(plan: Plan, settings: Mapping[str, LayerSettings]) -> Graph:
    """TIDL takes the weights' extremes itself, so a narrower range must be cut into them."""
    editor, is_changed = Editor(plan.network), False
    for planned in plan.layers:
        layer, calibration = planned.layer, settings[planned.layer.name].weight_calibration
        if calibration.method == "minmax" or not (planned.integer_factors and planned.weight and layer.weight):
            continue
        weights, encoding = plan.network.graph.constants[layer.weight], planned.weight.encoding
        assert encoding
        limits = encoded_limits(weights, encoding.axis, calibration, Grid.for_weights(plan.target, encoding.format))
        limits = limits.astype(weights.dtype).reshape(encoding.broadcast(weights.ndim)[0].shape)
        if (np.abs(weights) > limits).any():
            editor.set_constant(layer.nodes[0], layer.weight, np.clip(weights, -limits, limits))
            is_changed = True
    return editor.finish().graph if is_changed else plan.network.graph


def _compile_options(
    plan: Plan, settings: Mapping[str, LayerSettings], frames: int, names_of_export: bool
) -> tuple[dict[str, object], list[str]]:
    """The options, and warnings about what they cannot say. Nodes are named as in the user's file, or the export's."""
    if halves := [planned.layer.name for planned in plan.layers if planned.precision.activations.is_half]:
        raise InputError(f"TIDL has no fp16, which layer {halves[0]!r} uses. Export an int8, int16 or fp32 scheme.")
    deciding = [planned for planned in plan.layers if not planned.shares_encoding or planned.layer.weight]
    integer = [planned for planned in deciding if planned.precision.is_integer]
    weighted = [planned for planned in integer if planned.layer.weight]
    wide_outputs = [planned for planned in integer if planned.precision.activations == INT16]
    wide_weights = [planned for planned in weighted if planned.precision.weights == INT16]
    bits = 8 if (wide_outputs, wide_weights) != (integer, weighted) else 16 if integer else 32
    names = node_names(plan.network.graph)
    denied = [
        name
        for planned in deciding
        if not planned.precision.is_integer and bits != 32
        for name in ([names[node] for node in planned.layer.nodes] if names_of_export else planned.layer.node_names)
    ]
    switches = _switches(integer, settings)
    advanced = {
        "quantization_scale_type": _scale_type(plan.target),
        "activation_clipping": _majority(switches["calibration"]),
        "weight_clipping": int(_clips_as_tidl(plan, settings)),
        "bias_calibration": _majority(switches["bias_correction"]),
        "channel_wise_quantization": int(any(switches["per_channel"])),
        "calibration_frames": frames,
        # These two name layers by their outputs.
        "output_feature_16bit_names_list": _tensors(wide_outputs if bits == 8 else []),
        "params_16bit_names_list": _tensors(wide_weights if bits == 8 else []),
    }
    options = {
        "tensor_bits": bits,
        "accuracy_level": 9,  # the only level at which the switches count
        **{f"advanced_options:{key}": value for key, value in advanced.items()},
        "deny_list:layer_name": _listed(denied),  # they stay on the CPU, in float
    }
    return options, list(_warnings(plan, integer, settings))


def _tensors(layers: Sequence[LayerPlan]) -> str:
    names = [planned.layer.tensor for planned in layers]
    if spaced := [name for name in names if len(name.split()) > 1]:
        raise InputError(f"TIDL's 16-bit lists are split at white space, so they cannot name {spaced[0]!r}. Rename it.")
    return _listed(names)


def _listed(names: Sequence[str]) -> str:
    for name in names:
        if "," in name or name != name.strip():
            raise InputError(f"TIDL's lists are split at commas and trimmed, so they cannot name {name!r}. Rename it.")
    return ",".join(names)


def _has_nameless_float_layer(plan: Plan) -> bool:
    """Such a layer cannot be put on the deny list of the user's own file."""
    floats = [planned.layer for planned in plan.layers if not planned.precision.is_integer and planned.layer.nodes]
    is_mixed = any(planned.precision.is_integer for planned in plan.layers)
    return is_mixed and any(layer.node_names[:1] != [layer.name] for layer in floats)


def _switches(layers: list[LayerPlan], settings: Mapping[str, LayerSettings]) -> dict[str, list[bool]]:
    """For each scheme key that TIDL has one switch for: whether it is on, in each layer that it applies to."""
    chosen = [settings[planned.layer.name] for planned in layers if planned.layer.nodes]
    weighted = [planned for planned in layers if planned.weight and planned.layer.op in operators.WEIGHTED]
    of_weights = [settings[planned.layer.name] for planned in weighted]
    encodings = [planned.weight.encoding for planned in weighted if planned.weight]
    return {
        "calibration": [one.calibration.method not in ("minmax", "mean") for one in chosen],
        "bias_correction": [one.bias_correction for one in of_weights],
        "per_channel": [encoding is not None and encoding.axis is not None for encoding in encodings],
    }


def _majority(switch: list[bool]) -> int:
    return int(2 * sum(switch) > len(switch))


def _scale_type(target: Target) -> Literal[0, 1, 4]:
    if target.power_of_two_scales:
        return 1
    return 0 if target.activations.int8.symmetric else 4


def _warnings(plan: Plan, layers: list[LayerPlan], settings: Mapping[str, LayerSettings]) -> Iterator[str]:
    if not plan.target.name.startswith("tidl"):
        yield (
            f"The scheme was analyzed under target {plan.target.name}, whose rules are not TIDL's. "
            "Set `target: tidl` or `tidl-tda4vm`, and check it again."
        )
    switches = _switches(layers, settings)
    if _scale_type(plan.target) == 4 and switches["per_channel"] and not any(switches["per_channel"]):
        yield "Scale type 4 always has per-channel weights, and the scheme has none."
    if any(planned.is_recorded for planned in layers):
        yield "TIDL derives its scales again from the recorded ranges, so they may change. `--to qdq` keeps them."
