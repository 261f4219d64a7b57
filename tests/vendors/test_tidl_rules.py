"""TIDL's rules, against plain restatements of them and against the numbers of a real compile."""

import json
import math
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
from tiny import config_for, network_of, normal, save_model, small_cnn

import quantscope
from quantscope.commands.experiment import open_experiment
from quantscope.config.root import load_config
from quantscope.config.scheme import Scheme
from quantscope.core import Encoding
from quantscope.engines.tvm.engine import TvmEngine
from quantscope.model import Recorded
from quantscope.quant.distribution import Distribution
from quantscope.quant.executor import LayerExecutor
from quantscope.quant.planner import make_plan
from quantscope.quant.settings import resolve_settings
from quantscope.targets.profile import load_target

IMAGES = {"x": normal(8, 3, 8, 8)}
INT8 = {"precision": "int8"}
TYPE_0 = {"tidl_options": {"accuracy_level": 0}}


def plan_of(model, scheme, target="tidl", arrays=IMAGES):
    experiment = open_experiment(load_config(config_for(model, arrays, {"s": scheme}, target=target)))
    return experiment.plans(experiment.config.schemes)["s"]


def one_layer(folder, nodes, **constants):
    constants = {"w": normal(16, 3, 3, 3, seed=1, scale=0.05)} | constants
    return save_model(folder, f"g (float[N, 3, 8, 8] x) => (float[N, C, H, W] y) {{ {nodes} }}", **constants)


def factors(planned):
    (source,), (output,) = planned.inputs.values(), planned.outputs.values()
    return np.atleast_1d(source.scale * planned.weight.encoding.scale / output.scale)


def searched(ratio, at_least):
    tried = [m / 2 ** round(math.log2(m / ratio)) for m in range(1, 256)]
    return min((one for one in tried if one >= ratio or not at_least), key=lambda one: abs(one - ratio))


@pytest.mark.parametrize(("precision", "last"), [("int8", 127), ("int16", 32767)])
@pytest.mark.parametrize("layer", ["conv2", "fc"])
def test_the_multiplier_has_8_bits_and_a_large_error_moves_into_the_weights(tmp_path, precision, last, layer):
    plan = plan_of(small_cnn(tmp_path), {"precision": precision})
    planned = plan.by_name[layer]
    weights, codes = (
        np.moveaxis(one, planned.layer.weight_axis, 0)
        for one in (plan.network.graph.constants[planned.layer.weight], planned.weight.codes)
    )
    per_weight_step = factors(planned) / planned.weight.encoding.scale
    for channel, held in enumerate(factors(planned)):
        ratio = per_weight_step[channel] * np.abs(weights[channel]).max() / last
        best = searched(ratio, at_least=layer == "fc")
        assert held == pytest.approx(best, rel=1e-6)
        step = (best if abs(best / ratio - 1) > 0.001 else ratio) / per_weight_step[channel]
        assert np.abs(codes[channel] - np.clip(weights[channel] / step, -last - 1, last)).max() < 0.51


@pytest.mark.parametrize(("target", "codes"), [("tidl-tda4vm", [1, 3, -1, -3]), ("generic", [0, 2, 0, -2])])
def test_a_float_inputs_ties_round_away_from_zero(tmp_path, target, codes):
    model = save_model(tmp_path, "g (float[1, 5] x) => (float[1, 5] y) { y = Neg(x) }")
    scheme = {**INT8, "layers": [{"match": "x", "range": [-128, 127]}]}
    feed = {"x": np.array([[0.5, 2.5, -0.5, -2.5, 127]], np.float32)}
    plan = plan_of(model, scheme, target, feed)
    executor = LayerExecutor(plan, plan.by_name["x"])
    with closing(TvmEngine(plan)) as engine:
        for held in (engine.run(feed, all_layers=True).tensors["x"], executor.run(executor.operands(feed, {}))["x"]):
            assert held.dequantize()[0, :4].tolist() == codes


def test_both_engines_show_the_multipliers_error(tmp_path):
    pytest.importorskip("tvm")
    schemes = {name: {"precision": "int16", "engine": name} for name in ("tvm", "onnxruntime")}
    model = one_layer(tmp_path, "y = Conv(x, w)")
    runs = quantscope.evaluate(config_for(model, IMAGES, schemes, target="tidl")).runs
    figures = [runs[name].outputs[0].sqnr_db for name in schemes]
    assert 60 < figures[0] < 75 and figures[0] == pytest.approx(figures[1], abs=0.1)


@pytest.mark.parametrize(
    ("kernel", "attributes", "is_conv"),
    [
        (2, "strides = [2, 2]", False),
        (3, "strides = [2, 2]", False),
        (3, "strides = [2, 2], pads = [1, 1, 1, 1]", True),
        (5, "strides = [4, 4], pads = [1, 1, 1, 1]", True),
        (2, "strides = [1, 1]", True),
    ],
)
def test_a_deconvolution_has_one_scale_and_shifts_unless_it_is_rewritten(tmp_path, kernel, attributes, is_conv):
    model = one_layer(tmp_path, f"[up] y = ConvTranspose<{attributes}>(x, w)", w=normal(3, 4, kernel, kernel))
    planned = plan_of(model, INT8).by_name["up"]
    assert len(factors(planned)) == (4 if is_conv else 1)
    if not is_conv:
        assert np.log2(factors(planned)[0]) == pytest.approx(round(np.log2(factors(planned)[0])), abs=1e-6)
        assert planned.inputs["x"].zero_point == planned.outputs["y"].zero_point == 0


@pytest.mark.parametrize(
    ("target", "low", "scale"), [("tidl", 0.0, 6 / 255), ("tidl-tda4vm", 0.0, 6 / 256), ("tidl-tda4vm", -6.0, 6 / 128)]
)
def test_a_clip_sets_the_range(tmp_path, target, low, scale):
    model = one_layer(tmp_path, "[conv] a = Conv(x, w) y = Clip(a, low, high)", low=low, high=6.0)
    plan = plan_of(model, INT8 | {"layers": [{"match": "conv", "range": [0, 1]}]}, target)
    assert plan.encodings["y"].scale == pytest.approx(scale) and "outrank the `range`" in plan.notes[0]
    if target != "tidl":
        assert np.log2(factors(plan.by_name["conv"])) % 1 == pytest.approx(0, abs=1e-6)


def test_a_clip_with_one_bound_keeps_the_other_end(tmp_path):
    model = one_layer(tmp_path, "a = Conv(x, w) y = Clip(a, low)", low=0.0)
    assert plan_of(model, INT8).encodings["y"].scale == plan_of(model, INT8, "generic").encodings["y"].scale


def compiled_scales(folder, source, layer, readers=()):
    """TIDL's scales of the weights and the output of a 16-bit convolution, under scale type 0.

    Each layer is given as in a prototxt: the (min, max, scale) of its `outputs`, `weights` and `bias`.
    """
    constants, nodes = {}, []
    for number, one in enumerate((layer, *readers)):
        constants[f"w{number}"] = np.resize(np.float32(one["weights"][:2]), (3, 3, 1, 1))
        constants[f"b{number}"] = np.resize(np.float32(one.get("bias", (0, 0))[:2]), 3)
        nodes.append(f"y{number} = Conv({'y0' if number else 'x'}, w{number}, b{number})")
    outputs = ", ".join(f"float[N, 3, 8, 8] y{number}" for number in range(len(nodes)))
    model = save_model(folder, f"g (float[N, 3, 8, 8] x) => ({outputs}) {{ {' '.join(nodes)} }}", **constants)
    target = load_target("tidl-tda4vm").model_copy(update={"power_of_two_scales": False})
    network = network_of(model, x=IMAGES["x"][:1])
    scheme = Scheme(precision="int16", layers=[{"op": "Conv", "range": layer["outputs"][:2]}])
    settings = resolve_settings(scheme, network, target, "s")
    settings["x"] = replace(settings["x"], precision=None)
    recorded = Recorded(activations={"x": source})
    planned = make_plan(network, target, settings, {}, recorded).by_name["y0"]
    return 1 / planned.weight.encoding.scale, 1 / planned.outputs["y0"].scale


def test_shifts_give_the_scales_that_tis_compiler_chose(tmp_path):
    first = {"weights": (-0.106318265, 0.0910233408), "outputs": (-48.6513863, 48.7318382)}
    second = {"weights": (-0.684322238, 0.555610299), "outputs": (0, 39.165535)}
    scales = [
        *compiled_scales(tmp_path, Encoding.of(np.int16, 1 / 128), first),
        *compiled_scales(tmp_path, Encoding.of(np.int16, 1 / 601.9661865), second),
    ]
    assert scales == pytest.approx([308206.6875, 601.9661865, 47883.875, 879.6531372], rel=1e-6)


def test_shifts_on_a_whole_real_compile(tmp_path, testdata):
    folder = testdata / "vendor/tidl"
    pattern = r"(outputs|weights|bias) \{\s+min: (\S+)\s+max: (\S+)[^}]*?type: (\d)\s+scale: (\S+)"
    layers = [
        {kind: tuple(map(float, numbers)) for kind, *numbers in re.findall(pattern, text)}
        for text in (folder / "model_qparams.prototxt").read_text().split("layers {")[1:]
    ]
    rows = [line.split("|") for line in (folder / "subgraph_0_tidl_net.bin_netLog.txt").read_text().splitlines()]
    sources = {int(row[0]): int(row[6].split()[0]) for row in rows if row[1:] and "Convolution" in row[1]}
    same = []
    for number, source in sources.items():
        layer, (*_, element_type, scale) = layers[number], layers[source]["outputs"]
        readers = [layers[reader] for reader, read in sources.items() if read == number]
        encoding = Encoding.of(np.int16 if element_type == 3 else np.uint16, 1 / scale)
        ours = compiled_scales(tmp_path, encoding, layer, readers)
        same.append(np.isclose(ours, (layer["weights"][-1], layer["outputs"][-1]), rtol=1e-5))
    assert (len(same), *np.sum(same, axis=0)) == (84, 84, 84)


def test_16_bit_weights_truncate_an_8_bit_output(tmp_path):
    pytest.importorskip("tvm")
    model = one_layer(tmp_path, "[conv] y = Conv(x, w)", w=normal(16, 3, 1, 1))
    scheme = {"tidl_options": {"accuracy_level": 0, "params_16bit_names_list": "y"}}
    experiment = open_experiment(load_config(config_for(model, IMAGES, {"s": scheme}, target="tidl", engine="tvm")))
    plan = experiment.plans(experiment.config.schemes)["s"]
    engine = experiment.open_engine("s", plan)
    tensors = engine.run(experiment.compared[0].inputs, all_layers=True).tensors
    engine.close()
    planned = plan.by_name["conv"]
    sums = np.einsum("oi,nihw->nohw", planned.weight.codes[:, :, 0, 0].astype(int), tensors["x"].codes.astype(int))
    shift = -round(np.log2(factors(planned)[0])) - 8
    assert np.array_equal(tensors["y"].codes, np.clip(sums + 2 ** (shift - 1) >> shift, -32768, 32767) >> 8)


def test_a_large_bias_coarsens_the_weights_by_powers_of_two(tmp_path):
    model = one_layer(tmp_path, "[conv] a = Conv(x, w, b) y = Relu(a)", b=np.float32([-1e6, *[0] * 15]))
    planned = plan_of(model, INT8).by_name["conv"]
    assert 2**29 < -planned.bias.codes[0] <= 2**30 * 1.01 and planned.widened_channels == 1


def widths(plan):
    return {
        one.layer.name: (
            *(encoding.bits for encoding in one.inputs.values()),
            one.weight and one.weight.encoding.bits,
            one.outputs[one.layer.tensor].bits,
        )
        for one in plan.layers
    }


CHAIN = """g (float[N, 3, 8, 8] x) => (float[N, 4] y) {
    [first] a = Conv(x, w) [pool] p = MaxPool<kernel_shape = [2, 2]>(a) [second] b = Conv(p, w) [third] c = Conv(p, w)
    [add] s = Add(b, c) [flat] f = Flatten(s) [fc] y = MatMul(f, m)
}"""


@pytest.mark.parametrize(
    ("option", "names", "expected"),
    [
        ("params", "a", {"first": (8, 16, 8)}),
        ("output_feature", "b", {"second": (8, 16, 16), "third": (8, 16, 16), "add": (16, 16, None, 8)}),
        ("params", "p", {"first": (8, 16, 16), "pool": (16, None, 16), "second": (16, 16, 8), "third": (16, 16, 8)}),
        ("params", "fc\ty", {"add": (8, 8, None, 16), "flat": (16, None, 16), "fc": (16, 16, 16)}),
        ("output_feature", "first, nothing", {}),
    ],
)
def test_16_bits_spread(tmp_path, option, names, expected):
    model = save_model(tmp_path, CHAIN, w=normal(3, 3, 1, 1), m=normal(147, 4))
    plan = plan_of(model, {"tidl_options": {"quantization_scale_type": 4, f"{option}_16bit_names_list": names}})
    assert {name: bits for name, bits in widths(plan).items() if 16 in bits} == expected
    assert expected or any("'first' is ignored" in note and "mean 'a'" in note for note in plan.notes)


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm"])
def test_w8a16_runs_as_int16_and_says_so(tmp_path, target):
    mixed, wide = (plan_of(small_cnn(tmp_path), {"precision": name}, target) for name in ("w8a16", "int16"))
    assert mixed.hash == wide.hash and "has no w8a16" in mixed.notes[0] and not wide.notes


@pytest.mark.parametrize(("outputs", "has_channels"), [(3, True), (6, False)])
def test_channel_wise_weights_need_a_depthwise_layer_and_bring_powers_of_two(tmp_path, outputs, has_channels):
    model = one_layer(tmp_path, "[conv] y = Conv<group = 3>(x, w)", w=normal(outputs, 1, 3, 3))
    plan = plan_of(model, {"tidl_options": {"accuracy_level": 9, "channel_wise_quantization": 1}})
    scales = plan.by_name["conv"].weight.encoding.scale
    assert (scales.size == outputs) == (np.log2(scales) % 1 == 0).all() == has_channels


@pytest.mark.parametrize(("level", "pooled"), [(0, np.mean), (1, np.mean), (2, np.max)])
def test_ranges_are_means_over_frames_but_for_the_input(tmp_path, level, pooled):
    model = one_layer(tmp_path, "[conv] y = Conv(x, w)", w=np.eye(3, dtype=np.float32).reshape(3, 3, 1, 1))
    frames = IMAGES["x"] * np.float32([9, *[1] * 7]).reshape(-1, 1, 1, 1)
    options = {"accuracy_level": level, "quantization_scale_type": 4}
    plan = plan_of(model, {"tidl_options": options}, arrays={"x": frames})
    ends = -pooled(-frames.min(axis=(1, 2, 3))), pooled(frames.max(axis=(1, 2, 3)))
    assert plan.by_name["conv"].ranges["y"] == pytest.approx(ends)
    assert plan.by_name["x"].ranges["x"] == pytest.approx((frames.min(), frames.max()))
    assert plan.by_name["conv"].layer.bias  # type 4 calibrates biases at every level


@pytest.mark.parametrize("values", [normal(100_000), np.abs(normal(100_000)) + 1, np.maximum(normal(100_000), 0)])
def test_trimming_cuts_a_hundredth_of_a_percent_from_each_frame(values):
    counts, edges = np.histogram(values, 1023)
    low, high = edges[np.argmax(np.cumsum(counts) >= 10)], edges[-1 - np.argmax(np.cumsum(counts[::-1]) >= 10)]
    expected = low if values.min() < 0 else values.min(), high
    assert Distribution.of(values).histogram.sample_ends[1] == pytest.approx(expected, abs=2 * float(np.diff(edges)[0]))


@pytest.mark.parametrize(("largest", "limit"), [(15, 15), (100, 7)])
def test_weights_are_clipped_by_their_median(tmp_path, largest, limit):
    weights = np.full((16, 3, 3, 3), 0.3, np.float32)
    weights[0, 0, 0, 0] = largest
    plan = plan_of(one_layer(tmp_path, "[conv] y = Conv(x, w)", w=weights), {"tidl_options": {"accuracy_level": 1}})
    assert plan.by_name["conv"].weight.encoding.scale == pytest.approx(limit / 128)


def test_clipping_that_leaves_no_range_is_named(tmp_path):
    weights = np.full((16, 3, 3, 3), 0.01, np.float32)
    weights[0, 0, 0, 0] = 20
    plan = plan_of(one_layer(tmp_path, "[conv] y = Conv(x, w)", w=weights), {"tidl_options": {"accuracy_level": 1}})
    assert "leaves no range to conv" in plan.notes[-1]


def test_weights_round_ties_away_from_zero(tmp_path):
    weights = np.float32([-128, 0.5, -0.5, 2.5, -2.5, 128]).reshape(2, 3, 1, 1) / 128
    planned = plan_of(one_layer(tmp_path, "[conv] y = Conv(x, w)", w=weights), TYPE_0).by_name["conv"]
    assert planned.weight.codes.ravel().tolist() == [-128, 1, -1, 3, -3, 127]


@pytest.mark.parametrize(("operator", "low", "high"), [("Sigmoid", -6, 6), ("Tanh", -4, 4), ("HardSwish", -3, None)])
def test_type_4_clamps_what_feeds_a_table(tmp_path, operator, low, high):
    model = one_layer(tmp_path, f"[conv] a = Conv(x, w) y = {operator}(a)", w=normal(4, 3, 3, 3, scale=3))
    free = plan_of(model, INT8).by_name["conv"].ranges["a"]
    plan = plan_of(model, {"tidl_options": {"quantization_scale_type": 4, "accuracy_level": 2}})
    assert free[0] < -10 and plan.by_name["conv"].ranges["a"] == (low, high or free[1])


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm"])
def test_the_exported_prototxt_holds_ranges_biases_and_widths(tmp_path, target):
    model = small_cnn(tmp_path)
    scheme = INT8 | {"layers": [{"match": "conv2", "precision": "int16"}, {"match": "conv1", "range": [0, 3]}]}
    result = quantscope.export(
        config_for(model, IMAGES, {"s": scheme}, target=target), to="tidl", output=tmp_path / "o"
    )
    options, prototxt = json.loads(result.files[0].read_text()), result.files[1]
    assert options["advanced_options:quant_params_proto_path"] == prototxt.name and not result.warnings
    blocks = prototxt.read_text().split("layers {")[1:]
    layers = {re.search(r'name: "(.*)"\s+layer_type: "TIDL_(.*)Layer"', text).groups(): text for text in blocks}
    edges = {("x", "Data"), ("x_netFormat", "DataConvert"), ("y_netFormat", "InnerProduct"), ("y", "DataConvert")}
    assert edges | {("y", "Data"), ("b", "Convolution")} <= set(layers)
    assert re.search(r"outputs \{[^}]*min: 0.0\s+max: 3.0\s", layers["r", "Convolution"])
    assert re.findall(r'element_type: "(.*)"', layers["b", "Convolution"])[:2] == ["int16", "int16"]
    plan = plan_of(model, scheme, target)
    values = [float(value) for value in re.findall(r"value: (.*)", layers["b", "Convolution"])]
    assert values == pytest.approx(plan.network.graph.constants["b2"])
    assert layers["b", "Convolution"].count("bias {") == (len(values) if target == "tidl" else 1)
    back = plan_of(model, {"encodings": str(prototxt)}, target)
    for name, encoding in plan.encodings.items():
        assert (back.encodings[name].dtype, back.encodings[name].zero_point) == (encoding.dtype, encoding.zero_point)
        assert back.encodings[name].scale == pytest.approx(encoding.scale)


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm"])
def test_operators_beyond_tis_table_go_to_the_cpu(tmp_path, target):
    nodes = """[fits] a = Conv(x, w) [uneven] b = Conv<strides = [1, 2]>(a, w) [erf] c = Erf(b)
        [channels] d = Softmax<axis = 1>(c) [width] y = Softmax<axis = 3>(d)"""
    result = quantscope.inspect(one_layer(tmp_path, nodes, w=normal(3, 3, 3, 3)), target, output=tmp_path / "out")
    assert [row.name for row in result.layers if row.placement == "cpu"] == ["uneven", "erf", "channels"]


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm"])
def test_clipped_weights_reach_tidl_in_the_model(tmp_path, target):
    model, scheme = small_cnn(tmp_path), INT8 | {"weight_calibration": {"percentile": 90}}
    config = config_for(model, IMAGES, {"s": scheme}, target=target)
    clipped, options, _ = quantscope.export(config, to="tidl", output=tmp_path / "out").files
    assert json.loads(options.read_text())["advanced_options:weight_clipping"] == 0
    plan = plan_of(model, scheme, target)
    ranges = [{"match": one.layer.name, "range": ends} for one in plan.layers for ends in one.ranges.values()]
    again = plan_of(clipped, INT8 | {"layers": ranges}, target)
    for name in ("conv1", "conv2", "fc"):
        assert np.array_equal(again.by_name[name].weight.codes, plan.by_name[name].weight.codes)


def test_a_float_tensor_that_a_concat_reads_enters_the_prototxt(tmp_path):
    model = one_layer(tmp_path, "a = Erf(x) y = Concat<axis = 1>(a, x)")
    config = config_for(model, IMAGES, {"s": INT8}, target="tidl")
    text = quantscope.export(config, to="tidl", output=tmp_path / "out").files[-1].read_text()
    assert re.findall(r'name: "a(.*)"\s+layer_type: "TIDL_(.*)Layer"', text) == [
        ("", "Data"),
        ("_netFormat", "DataConvert"),
    ]


@pytest.mark.parametrize("target", ["tidl", "tidl-tda4vm", "ethos-u", "litert-micro"])
def test_a_qdq_export_has_a_static_batch(tmp_path, target):
    result = quantscope.export(config_for(small_cnn(tmp_path), IMAGES, target=target), output=tmp_path / "out")
    assert onnx.load(result.files[0]).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
    assert any("takes static shapes, and input 'x'" in warning for warning in result.warnings)
