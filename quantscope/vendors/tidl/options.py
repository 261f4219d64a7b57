"""Turns a pasted dict of TIDL compile options into scheme keys, and says how each option was taken."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from quantscope.config.scheme import Scheme
from quantscope.core import InputError, listing, nearest
from quantscope.model import Layer, Network
from quantscope.quant.compiler_calibration import Calibrator
from quantscope.quant.fallback import steps_on_cpu
from quantscope.quant.selection import names_of
from quantscope.quant.settings import is_one_to_one
from quantscope.targets.profile import Target, WeightRule, load_target
from quantscope.vendors.tidl.calibration import FixedPointPasses, FromPrototxt
from quantscope.vendors.tidl.records import CONVERTED

_PRECISIONS = {8: "int8", 16: "int16", 32: "fp32"}
# Each switch of accuracy_level 9: its scheme key, that key's value when on and off, and what it means when on.
_SWITCHES: dict[str, tuple[str, Any, Any, str]] = {
    "activation_clipping": ("calibration", "trimmed_mean", "mean", "`calibration: trimmed_mean`"),
    "weight_clipping": ("weight_calibration", "median", "minmax", "`weight_calibration: median`"),
    "bias_calibration": ("bias_correction", True, False, "`bias_correction: true`, which approximates TI's method"),
}
# Under scale type 4, the range of a table activation's input ends where the function turns flat.
_TABLE_LIMITS = {
    **{"Sigmoid": (-6, 6), "Tanh": (-4, 4), "HardSigmoid": (-3, 3), "Asin": (-1, 1)},
    **{"Elu": (-4, None), "Gelu": (-5, None), "HardSwish": (-3, None)},
}
_CHANNEL_WISE, _UNDOCUMENTED = "channel_wise_quantization", "per_channel_quantization"
_MOST_COUNTED = 100_000
_SCALE_TYPE = "quantization_scale_type"
_FRAMES, _ITERATIONS, _PROTOTXT = "calibration_frames", "calibration_iterations", "quant_params_proto_path"
_WIDENED = {"output_feature_16bit_names_list": "activations", "params_16bit_names_list": "weights"}
_DENIED_TYPES, _DENIED_NAMES = ("deny_list:layer_type", "deny_list"), "deny_list:layer_name"
_WITHOUT_EFFECT = {
    "mixed_precision_factor": "TI's search for 16-bit layers is not simulated; `quantscope tune` makes its own",
    "pre_batchnorm_fold": "BatchNorm is folded into the layer before it only",
    **dict.fromkeys(
        ("add_data_convert_ops", "high_resolution_optimization", "inference_mode", "num_cores", "max_num_subgraphs"),
        "It decides where or how fast layers run",
    ),
    **dict.fromkeys(
        ("artifacts_folder", "tidl_tools_path", "debug_level", "platform", "version", "import", "model_type"),
        "It does not concern quantization",
    ),
}
_KNOWN = (
    *("tensor_bits", "accuracy_level", _SCALE_TYPE, _CHANNEL_WISE, _UNDOCUMENTED, _DENIED_NAMES),
    *(_FRAMES, _ITERATIONS, _PROTOTXT),
    *(*_SWITCHES, *_WIDENED, *_DENIED_TYPES, *_WITHOUT_EFFECT),
)


class AppliedOptions(NamedTuple):
    """The plain scheme that options stand for, the target with their kind of scale, and a note on each option.

    `calibrator` is set where ranges and biases do not come from the float pass alone.
    """

    scheme: Scheme
    target: Target
    notes: list[str]
    calibrator: Calibrator | None


def apply_tidl_options(
    scheme: Scheme, options: Mapping[str, Any], network: Network, target: Target, where: str
) -> AppliedOptions:
    """The scheme's own keys outrank the options, and its rules come after theirs. `where` starts any error message."""
    reader = _Translation(options, network, f"{where}.tidl_options")
    bits = reader.choice("tensor_bits", _PRECISIONS, default=8)
    reader.keys["precision"] = _PRECISIONS[bits]
    reader.note("tensor_bits", f"`precision: {_PRECISIONS[bits]}`")
    calibrator: Calibrator | None = None
    if bits != 32:
        kind = _read_scale_type(reader, target)
        target = _with_scales(reader, _read_accuracy_level(reader, kind), kind, network, target)
        if scheme.calibration is None and reader.keys["calibration"] != "minmax":
            # TIDL takes an input's extremes over all frames, whatever the level.
            inputs = [layer.name for layer in network.layers if not layer.nodes]
            reader.keys["layers"] += [{"match": name, "calibration": "minmax"} for name in inputs]
        denied = _read_denied(reader, network)
        calibrator = _read_prototxt(reader, scheme.tidl_prototxt, denied, network, target)
        if calibrator is None:
            _read_widened(reader, bits, network)
            calibrator = _read_passes(reader, kind)
        reader.keys["layers"] += denied
    texts = {key: _unused(_short_name(key), is_float=bits == 32) for key in options} | reader.notes
    notes = [f"TIDL option {key}: {text}." for key, text in texts.items()]
    own = scheme.model_dump(exclude_none=True, exclude={"tidl_options"})
    if overridden := [key for key in own if key in reader.keys and key != "layers"]:
        notes.append(f"The scheme's own keys outrank the TIDL options: {', '.join(overridden)}.")
    keys = {**reader.keys, **own, "layers": [*reader.keys["layers"], *own["layers"]]}
    return AppliedOptions(Scheme.model_validate(keys), target, notes, calibrator)


def _short_name(key: str) -> str:
    return key.strip().removeprefix("advanced_options:")


def _unused(option: str, is_float: bool) -> str:
    if option in _WITHOUT_EFFECT:
        return f"no effect. {_WITHOUT_EFFECT[option]}"
    if option not in _KNOWN:
        return f"not simulated, as this option is unknown here. The nearest known one is {nearest(option, _KNOWN)}"
    return "no effect, as nothing is quantized" if is_float else "no effect, as it is empty"


class _Translation:
    """TIDL options as a scheme's `keys`, with `notes` by option as written. `tensors` and `nodes` name their layers."""

    def __init__(self, options: Mapping[str, Any], network: Network, where: str) -> None:
        self.options, self.where, layers = options, where, network.layers
        self.tensors = {name: one.name for one in layers for name in (*network.inner_tensors(one), *one.outputs)}
        self.nodes = {name: one.name for one in layers for name in one.node_names[:1]}
        self.keys: dict[str, Any] = {"layers": []}
        self.notes: dict[str, str] = {}

    def key(self, option: str) -> str | None:
        """The option as it was written, if it has a value."""
        return next(
            (key for key, value in self.options.items() if _short_name(key) == option and value is not None), None
        )

    def note(self, option: str, text: str) -> None:
        self.notes[self.key(option) or f"{option} (not given)"] = text

    def choice(self, option: str, allowed: Collection[int], default: int) -> int:
        if (key := self.key(option)) is None:
            return default
        text = str(self.options[key]).strip().lower().removesuffix(".0")
        number = {"true": "1", "false": "0"}.get(text, text)
        if number not in map(str, allowed):
            raise InputError(
                f"{self.where}: {key} is {self.options[key]!r}. Write one of {', '.join(map(str, allowed))}."
            )
        return int(number)

    def count(self, option: str, default: int) -> int:
        if (key := self.key(option)) is None:
            return default
        text = str(self.options[key]).strip().removesuffix(".0")
        if not text.isdecimal() or not 0 < float(text) <= _MOST_COUNTED:
            raise InputError(f"{self.where}: {key} is {self.options[key]!r}. Write a number from 1 to {_MOST_COUNTED}.")
        return int(text)

    def items(self, option: str) -> list[str]:
        value = self.options[key] if (key := self.key(option)) else ""
        parts = map(str, value) if isinstance(value, list | tuple) else str(value).split(",")
        return [part.strip() for part in parts if part.strip()]


def _read_scale_type(reader: _Translation, target: Target) -> int:
    kind = reader.choice(_SCALE_TYPE, (0, 1, 3, 4), default=0)
    if kind == 3:
        raise InputError(
            f"{reader.where}: {_SCALE_TYPE} 3 takes the scales of a quantized model. "
            "Replace `tidl_options` with `encodings: model`, or with the path of the QDQ file."
        )
    if kind == 4 and (target.activations.int8.symmetric or target.weights.per_channel is not True):
        raise InputError(
            f"{reader.where}: {_SCALE_TYPE} 4 needs asymmetric activations and per-channel weights, which target "
            f"{target.name} lacks. Use 0 or 1, or `target: tidl` for a device other than TDA4VM."
        )
    return kind


def _read_accuracy_level(reader: _Translation, kind: int) -> int:
    level = reader.choice("accuracy_level", (0, 1, 2, 9), default=1)
    taken = []
    for option, (key, on, off, meaning) in _SWITCHES.items():
        is_set, is_bias = reader.choice(option, (0, 1), default=1), key == "bias_correction"
        if level == 2:
            is_on, ignored, off = is_bias, "no effect at accuracy_level 2", off and "minmax"
        elif kind == 4:
            is_on, ignored = is_bias and bool(is_set), "" if is_bias else f"no effect under {_SCALE_TYPE} 4"
        else:
            is_on = bool(is_set if level == 9 else level)
            ignored = "" if level == 9 else "no effect unless accuracy_level is 9"
        reader.keys[key] = on if is_on else off
        taken.append(meaning if is_on else f"`{key}: {str(off).lower()}`")
        if reader.key(option):
            reader.note(option, f"{ignored}. It is {('off', 'on')[is_on]}" if ignored else taken[-1])
    reader.note("accuracy_level", f"level {level} under scale type {kind}: {'; '.join(taken)}")
    return level


def _with_scales(reader: _Translation, level: int, kind: int, network: Network, target: Target) -> Target:
    """The target with the rules of a scale type. Each of the two TIDL profiles has those of one kind."""
    is_channel_wise = _read_channel_wise(reader, level, kind, network)
    rules = load_target("tidl" if kind == 4 else "tidl-tda4vm")
    is_same_kind = target.scaling.clip_sets_range and (target.scaling.multiplier is not None) == (kind == 4)
    scaling = (target if is_same_kind else rules).scaling
    changes: dict[str, Any] = {
        "power_of_two_scales": kind == 1 or is_channel_wise,
        "scaling": scaling.model_copy(update={"input_limits": _TABLE_LIMITS}) if kind == 4 else scaling,
        "narrowing_operators": target.narrowing_operators or rules.narrowing_operators,
    }
    if kind == 4:
        reader.note(_SCALE_TYPE, "type 4: asymmetric 8-bit activations, per-channel weights and an 8-bit multiplier")
    else:
        changes |= {"activations": rules.activations, "weights": rules.weights}
        changes["fixed_encodings"] = rules.fixed_encodings
        if not is_channel_wise:
            changes["weights"] = WeightRule(per_channel=False)
        scales = "scales that are powers of two" if changes["power_of_two_scales"] else "free weight scales"
        reader.note(_SCALE_TYPE, f"type {kind}: symmetric activations, {scales}, and layers that only shift")
    return target.model_copy(update=changes)


def _read_channel_wise(reader: _Translation, level: int, kind: int, network: Network) -> bool:
    given = {
        option: reader.choice(option, (0, 1), 0) for option in (_CHANNEL_WISE, _UNDOCUMENTED) if reader.key(option)
    }
    if len(set(given.values())) > 1:
        raise InputError(f"{reader.where}: {_CHANNEL_WISE} and {_UNDOCUMENTED} disagree. Keep the first.")
    is_on = False
    if kind == 4:
        effect = f"no effect, as {_SCALE_TYPE} 4 has per-channel weights"
    elif level != 9:
        effect = "no effect unless accuracy_level is 9, so weights have one scale a tensor"
    elif not any(given.values()):
        effect = "off: weights have one scale a tensor"
    elif is_on := any(is_one_to_one(layer, network) for layer in network.layers):
        effect = f"per-channel weights on depthwise convolutions, which puts the whole network under {_SCALE_TYPE} 1"
    else:
        effect = "no effect, as no convolution has as many groups as input channels and output channels"
    for option in given:
        undocumented = f"TI does not document this option, and its compiler may ignore it. Taken as {_CHANNEL_WISE}: "
        reader.note(option, (undocumented if option == _UNDOCUMENTED else "") + effect)
    return is_on


def _read_passes(reader: _Translation, kind: int) -> FixedPointPasses | None:
    """They take long, so they are run only where their number is written."""
    passes = FixedPointPasses(reader.count(_ITERATIONS, 50), reader.count(_FRAMES, 20), is_asymmetric=kind == 4)
    if not reader.key(_ITERATIONS):
        reader.note(
            _ITERATIONS,
            "ranges are from the float model, and biases are corrected once. TIDL refines both in 50 passes over the "
            "quantized network, which took up to 6 dB more from small models. Write this option to simulate them",
        )
        if reader.key(_FRAMES):
            reader.note(_FRAMES, f"no effect without {_ITERATIONS}. All samples of `data.calibration` calibrate")
        return None
    frames = f"the first {passes.frames} samples of `data.calibration` at most"
    reader.note(_ITERATIONS, f"{passes.count} pass(es) of the quantized network over {frames}")
    if reader.key(_FRAMES):
        reader.note(_FRAMES, f"each pass takes {frames}. The float pass before them takes all")
    return passes


def _read_prototxt(
    reader: _Translation, path: Path | None, denied: list[dict[str, str]], network: Network, target: Target
) -> FromPrototxt | None:
    if path is None:
        if key := reader.key(_PROTOTXT):
            reader.note(_PROTOTXT, f"{reader.options[key]!r} is empty or not there, so TIDL calibrates by itself")
        return None
    file, left_out = FromPrototxt.read(path), {step.name for step in steps_on_cpu(network, target)}
    left_out |= {one.name for one in network.layers for rule in denied if {one.name, one.op} & set(rule.values())}
    layers = [layer for layer in network.layers if layer.name not in left_out]
    # An input that only the CPU reads never enters the accelerator.
    layers = [one for one in layers if one.nodes or any(one.tensor in other.inputs for other in layers)]
    if lacking := file.lacking(layers, network):
        reader.note(_PROTOTXT, f"{path.name} has no range for {listing(lacking)}, so TIDL calibrates by itself")
        return None
    for layer in (one for one in layers if one.tensor in file.entries):
        entry = file.entries[layer.tensor]
        held = {"activations": entry.outputs, "weights": entry.weights if layer.weight else ()}
        if wide := {key: "int16" for key, records in held.items() if records and records[0].dtype.itemsize == 2}:
            reader.keys["layers"].append({"match": layer.name, **wide})
    # A layer without a bias gets one, to hold the file's.
    biased = (one for one in layers if not one.bias and one.tensor in file.entries and file.entries[one.tensor].bias)
    reader.keys["bias_correction"] = False
    reader.keys["layers"] += [{"match": layer.name, "bias_correction": True} for layer in biased]
    for option in filter(reader.key, (*_WIDENED, _FRAMES, _ITERATIONS, "activation_clipping", "bias_calibration")):
        reader.note(option, f"no effect beside {_PROTOTXT}")
    reader.note(_PROTOTXT, f"ranges, biases and 16-bit layers are those of {path.name}, in place of calibration")
    return file


def _read_widened(reader: _Translation, bits: int, network: Network) -> None:
    known = {layer.tensor: layer.name for layer in network.layers}
    edges = (*(spec.name for spec in network.graph.inputs), *network.handed_over)
    known |= {name + CONVERTED: known[name] for name in edges if name in known}
    for option, key in _WIDENED.items():
        if not (items := [name for item in reader.items(option) for name in item.replace(",", " ").split()]):
            continue
        if bits == 16:
            reader.note(option, "no effect, as every layer has 16 bits")
            continue
        layers = list(dict.fromkeys(known[item] for item in items if item in known))
        reader.keys["layers"] += [{"match": layer, key: "int16"} for layer in layers]
        parts = [f"`{key}: int16` for the layers {', '.join(layers)}"] if layers else []
        for item in items:
            if item not in known:
                meant = next((one.tensor for one in network.layers if item in _names(one, network)), None)
                parts.append(
                    f"{item!r} is ignored, as TIDL does with a name that is no layer's first output tensor "
                    f"(did you mean {meant or nearest(item, known)!r}?)"
                )
        reader.note(option, "; ".join(parts))


def _names(layer: Layer, network: Network) -> list[str]:
    return [*names_of(layer, network), *network.inner_tensors(layer)]


def _layer(name: str, layers: Mapping[str, str], option: str, reader: _Translation) -> str:
    if name not in layers:
        raise InputError(
            f"{reader.where}: {option} names {name!r}, which the model lacks. Did you mean {nearest(name, layers)!r}?"
        )
    return layers[name]


def _read_denied(reader: _Translation, network: Network) -> list[dict[str, str]]:
    """Rules that leave layers in float."""
    rules = []
    # Nodes that follow the first in a layer cannot be moved to the CPU alone.
    followers = {name for layer in network.layers for name in (*layer.node_names[1:], *layer.node_ops[1:])}
    for option in (*_DENIED_TYPES, _DENIED_NAMES):
        items = reader.items(option)
        if option == _DENIED_NAMES:
            fused = [item for item in items if item in followers and item not in reader.nodes]
            known = {**reader.tensors, **reader.nodes}
            moved = [_layer(item, known, option, reader) for item in items if item not in fused]
            absent = []
        else:
            fused = [item for item in items if item in followers]
            moved = [item for item in items if any(layer.op == item for layer in network.layers)]
            absent = [item for item in items if item not in (*fused, *moved)]
        selector = "match" if option == _DENIED_NAMES else "op"
        rules += [{selector: item, "precision": "fp32"} for item in moved]
        parts = [
            (moved, "`precision: fp32` for {}"),
            (fused, "no effect on {} inside fused layers, which stay quantized"),
            (absent, "no effect for {}, which the model lacks"),
        ]
        if items:
            reader.note(option, "; ".join(text.format(", ".join(found)) for found, text in parts if found))
    return rules
