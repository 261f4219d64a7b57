import json
import re
import struct

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from tiny import config_for, normal, reference_outputs, save_model, small_cnn, sqnr
from vendors.dumps import tidl_layer, tidl_prototxt, write

import quantscope
from quantscope.api import export
from quantscope.core.encoding import FP16, Encoding
from quantscope.core.errors import InputError
from quantscope.model.load import load_model
from quantscope.model.network import build_network
from quantscope.targets.profile import load_target
from quantscope.vendors.encodings import import_encodings

X = normal(16, 3, 8, 8)
W, GAIN = normal(4, 3, 1, 1, seed=1), np.float32([8, -4, 0.25, 16])
W_SCALES = np.abs(W).max(axis=(1, 2, 3)) / 127


def imported(model_path, file, target="generic", feed=None):
    model, target = load_model(model_path), load_target(target)
    network = build_network(model, target, feed or {"x": X[:1]})
    recorded, notes, _ = import_encodings(file, model, network, target)
    return recorded, " ".join(notes)


def conv_relu(folder):
    text = "g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) { [conv] c = Conv(x, w) [relu] y = Relu(c) }"
    return save_model(folder, text, w=W)


def conv_norm(folder):
    text = """g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {
        [conv] c = Conv(x, w)
        [norm] y = BatchNormalization<epsilon = 0.0>(c, gain, shift, zero, one)
    }"""
    return save_model(folder, text, w=W, gain=GAIN, shift=normal(4), zero=np.zeros(4, "f4"), one=np.ones(4, "f4"))


def aimet(folder, version="0.6.1", **tensors):
    """Each tensor is (scales, offset) or (scales, offset, bits)."""
    rows = {name: (np.atleast_1d(row[0]).tolist(), row[1], (*row, 8)[2]) for name, row in tensors.items()}
    if version == "2.0.0":
        items = [
            {"name": name, "output_dtype": f"uint{bits}", "y_scale": scales, "y_zero_point": -offset, "axis": 0}
            for name, (scales, offset, bits) in rows.items()
        ]
        return write(folder / "m.encodings", json.dumps({"version": version, "encodings": items}))
    values = {"version": version}
    for section, is_weight in (("activation_encodings", False), ("param_encodings", True)):
        chosen = {name: row for name, row in rows.items() if name.startswith("w") == is_weight}
        values[section] = {
            name: [{"bitwidth": bits, "dtype": "int", "scale": scale, "offset": offset} for scale in scales]
            for name, (scales, offset, bits) in chosen.items()
        }
        if version == "1.0.0":
            values[section] = [
                {"name": name, "bw": bits, "dtype": "INT", "scale": scales, "offset": [offset] * len(scales)}
                for name, (scales, offset, bits) in chosen.items()
            ]
    return write(folder / "m.encodings", json.dumps(values))


def cache(folder, scales):
    lines = [f"{name}: {struct.unpack('>I', struct.pack('>f', scale))[0]:x}\n" for name, scale in scales.items()]
    return write(folder / "cache.bin", "TRT-8601-EntropyCalibration2\n" + "".join(lines))


def quantized(path, **options):
    feeds = iter({"x": x[None]} for x in X)
    reader = type("Reader", (CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
    quantize_static(path, result := path.with_name("qdq.onnx"), reader, **options)
    return result


def renamed(path):
    """Every activation takes the name of the one before it."""
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output][:-1]
    new = dict(zip(names, [names[-1], *names[:-1]], strict=True))
    for node in model.graph.node:
        node.name = ""
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
    del model.graph.value_info[:]
    onnx.save(model, path)
    return path


def output_sqnr(model, file):
    run = quantscope.evaluate(config_for(model, {"x": X}, {"run": {"encodings": str(file)}})).runs["run"]
    return run.outputs[0].sqnr_db


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0", "2.0.0"])
def test_aimet_scores_as_its_own_formula(tmp_path, version):
    def fake(values, scale, offset):
        return (np.clip(np.rint(values / scale) - offset, 0, 255) + offset) * scale

    file = aimet(tmp_path, version, x=(0.03, -100), y=(0.02, 0), w=(W_SCALES, -128))
    weights = fake(W[:, :, 0, 0], W_SCALES[:, None], -128)
    result = fake(np.maximum(np.einsum("oc,nchw->nohw", weights, fake(X, 0.03, -100)), 0), 0.02, 0)
    reference = np.maximum(np.einsum("oc,nchw->nohw", W[:, :, 0, 0], X), 0)
    assert output_sqnr(conv_relu(tmp_path), file) == pytest.approx(sqnr(reference, result), abs=0.01)


def test_narrow_weights_keep_to_their_own_codes(tmp_path):
    file = aimet(tmp_path, x=(0.03, -100), y=(0.02, 0), w=(np.abs(W).max() / 9, -8, 4))
    codes = imported(conv_relu(tmp_path), file)[0].constants["w"].codes
    assert np.array_equal(codes, np.clip(np.rint(W / np.abs(W).max() * 9), -8, 7))


def test_float16_and_a_range_without_a_scale(tmp_path):
    activations = {"x": [{"bitwidth": 8, "min": -1.0, "max": 4.1}], "y": [{"bitwidth": 16, "dtype": "float"}]}
    file = write(tmp_path / "overrides.json", json.dumps({"activation_encodings": activations}))
    encodings = imported(conv_relu(tmp_path), file)[0].activations
    assert (encodings["x"].scale, encodings["x"].zero_point, encodings["y"]) == (pytest.approx(0.02), 50, FP16)


def test_an_encoding_before_the_relu_serves_the_layer(tmp_path):
    recorded, notes = imported(conv_relu(tmp_path), aimet(tmp_path, x=(0.03, -100), c=(0.5, -128)))
    assert recorded.activations["y"] == Encoding.of(np.uint8, 0.5, 128) and "inside" not in notes


def test_a_rounding_inside_a_layer_is_not_dropped_in_silence(tmp_path):
    recorded, notes = imported(conv_relu(tmp_path), aimet(tmp_path, x=(0.03, -100), c=(0.5, -128), y=(0.02, 0)))
    assert recorded.activations["y"].scale == 0.02 and "in one step: 'c'" in notes


@pytest.mark.parametrize("offset", [-128, -120])
@pytest.mark.parametrize("per_channel", [False, True])
def test_weight_encodings_from_before_batch_norm_folding(tmp_path, per_channel, offset):
    scales = W_SCALES if per_channel else W_SCALES.max(keepdims=True)
    recorded, notes = imported(conv_norm(tmp_path), aimet(tmp_path, x=(0.03, -99), y=(1, -99), w=(scales, offset)))
    scales = scales.reshape(-1, 1, 1, 1)
    expected = np.clip(np.rint(W / scales), offset, 255 + offset) * scales * GAIN.reshape(-1, 1, 1, 1)
    assert np.allclose(recorded.constants["w#folded"].dequantize(), expected, rtol=1e-5) and "before Batch" in notes


def test_weight_encodings_from_after_batch_norm_folding(tmp_path):
    folded = W * GAIN.reshape(-1, 1, 1, 1)
    scale = np.abs(folded).max() / 127
    recorded, notes = imported(conv_norm(tmp_path), aimet(tmp_path, x=(0.03, -99), y=(1, -99), w=(scale, -128)))
    assert np.array_equal(recorded.constants["w#folded"].codes, np.rint(folded / scale)) and "Batch" not in notes


def test_a_tensorrt_cache_gets_weights_by_the_targets_rule(tmp_path):
    scales = dict.fromkeys("xarbstpf", 0.0625) | {"(Unnamed Layer* 4) [Shuffle]_output": 1, "odd: name": 1}
    recorded, notes = imported(small_cnn(tmp_path), cache(tmp_path, scales))
    assert recorded.activations == dict.fromkeys("xrbtpf", Encoding.of(np.int8, 0.0625))
    weights = normal(8, 3, 3, 3, seed=1, scale=0.15)
    assert np.allclose(recorded.constants["w1"].encoding.scale, np.abs(weights).max(axis=(1, 2, 3)) / 127)
    assert "match nothing in the model: 'odd: name'." in notes and "stays in float: 'fc'." in notes
    assert "3 layer(s) have no encoding for their weights" in notes and "inside" not in notes


def test_a_tidl_prototxt(tmp_path):
    tensor_scale = float(32767 / np.abs(W).max())
    weights = f"  weights {{ element_type: 3 scale: {tensor_scale} zero_point: 0 }}\n  bias {{ value: 1 value: 2 }}\n"
    layers = [tidl_layer("x_netFormat", (), "int16", 4096), tidl_layer("y", (), "uint16", 5000) | {"extra": weights}]
    recorded, _ = imported(conv_relu(tmp_path), write(tmp_path / "q.txt", tidl_prototxt(layers)))
    assert recorded.activations == {"x": Encoding.of(np.int16, 1 / 4096), "y": Encoding.of(np.uint16, 1 / 5000)}
    assert np.abs(recorded.constants["w"].codes - W.astype(float) * tensor_scale).max() <= 0.51


@pytest.mark.parametrize("rename", [lambda path: path, renamed], ids=["same names", "misleading names"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_qdq_file_scores_as_onnxruntime_runs_it(tmp_path, per_channel, rename):
    model = small_cnn(tmp_path)
    file = rename(quantized(model, per_channel=per_channel))
    expected = sqnr(reference_outputs(model, {"x": X})[0], reference_outputs(file, {"x": X})[0])
    assert output_sqnr(model, file) == pytest.approx(expected, abs=0.1)


def test_a_qdq_file_with_an_unfolded_batch_norm(tmp_path):
    model = conv_norm(tmp_path)
    options = {"op_types_to_quantize": ["Conv"], "extra_options": {"OpTypesToExcludeOutputQuantization": ["Conv"]}}
    recorded, notes = imported(model, quantized(model, per_channel=True, **options))
    scales = W_SCALES.reshape(-1, 1, 1, 1)
    expected = np.rint(W / scales) * scales * GAIN.reshape(-1, 1, 1, 1)
    assert np.allclose(recorded.constants["w#folded"].dequantize(), expected, rtol=1e-5) and "before Batch" in notes


def matmul_bias(folder):
    text = "g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 4] y) { [mm] m = MatMul(x, w) [add] y = Add(m, b) }"
    return save_model(folder, text, w=normal(8, 4), b=normal(4, scale=3))


def layer_norm(folder):
    text = """g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] y) {
        mean = ReduceMean<axes = [-1]>(x)
        centred = Sub(x, mean)
        square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        normed = Div(centred, deviation)
        y = Mul(normed, gain)
    }"""
    return save_model(folder, text, two=2.0, epsilon=1e-5, gain=normal(8))


@pytest.mark.parametrize("rename", [lambda path: path, renamed], ids=["same names", "misleading names"])
@pytest.mark.parametrize(("make", "op"), [(conv_norm, "Conv"), (matmul_bias, "MatMul")])
def test_a_layer_whose_only_rounding_is_inside_it_is_refused(tmp_path, make, op, rename):
    model = make(tmp_path)
    with pytest.raises(InputError, match=r"rounds values inside the layer .* make it the `model`"):
        imported(model, rename(quantized(model, op_types_to_quantize=[op])))


def test_a_qdq_file_that_rounds_inside_a_norm_is_refused(tmp_path):
    model = layer_norm(tmp_path)
    with pytest.raises(InputError, match="rounds values inside the layer"):
        imported(model, quantized(model))


@pytest.mark.parametrize("rename", [lambda path: path, renamed], ids=["same names", "misleading names"])
def test_a_sum_is_rounded_once_after_its_bias(tmp_path, rename):
    model = matmul_bias(tmp_path)
    recorded, notes = imported(model, rename(quantized(model)))
    result = reference_outputs(model, {"x": X})[0]
    assert recorded.activations["y"].scale == pytest.approx(np.ptp(result) / 255) and "in one step" in notes


def test_a_target_without_fusions_takes_every_rounding(tmp_path):
    model, file = matmul_bias(tmp_path), aimet(tmp_path, x=(0.03, -100), m=(0.5, -128))
    with pytest.raises(InputError, match=r"`fusions: \[\]`"):
        imported(model, file)
    profile = write(tmp_path / "unfused.yaml", "name: unfused\nprecisions: [int8]\nfusions: []\n")
    assert imported(model, file, profile)[0].activations["m"].scale == 0.5


@pytest.mark.parametrize("to", ["qdq", "aimet"])
def test_an_export_scores_as_the_scheme_that_it_came_from(tmp_path, to):
    text = """g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {
        c = Conv(x, w)
        n = BatchNormalization(c, gain, one, one, one)
        y = Softmax<axis = 1>(n)
    }"""
    model = save_model(tmp_path, text, opset=11, w=W, gain=GAIN / 8, one=np.ones(4, "f4"))
    config = config_for(model, {"x": X})
    export(config, to=to, output=tmp_path / "out")
    file = next((tmp_path / "out").glob("model_qdq.onnx" if to == "qdq" else "*.encodings"))
    expected = quantscope.evaluate(config).runs["int8"].outputs[0].sqnr_db
    assert output_sqnr(model, file) == pytest.approx(expected, abs=0.01)


def test_a_qdq_file_brings_its_own_bias(tmp_path):
    model = small_cnn(tmp_path)
    changed = onnx.load(model)
    bias = next(tensor for tensor in changed.graph.initializer if tensor.name == "b3")
    bias.CopyFrom(onnx.numpy_helper.from_array(np.full(10, 0.5, np.float32), "b3"))
    onnx.save(changed, tmp_path / "corrected.onnx")
    recorded, _ = imported(model, quantized(tmp_path / "corrected.onnx"))
    assert np.allclose(recorded.constants["b3"].dequantize(), 0.5, atol=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: cache(folder, {"x": 1, "130": 1, "133": 1}), "2 of its 3 tensors are not there"),
        (lambda folder: cache(folder, {"x": 1, "a": 1, "r": 1}), "covers only 1 of the 3 layers"),
        (lambda folder: cache(folder, {}), "quantizes none"),
        (lambda folder: cache(folder, {"x": -1}), "no usable scale"),
        (lambda folder: aimet(folder, x=(1, 0), w1=(1e-5, -128)), "does not fit 1 of 1 layers' weights"),
        (lambda folder: aimet(folder, x=(1, 0), w1=([0.1] * 5, -128)), "5 scales, which do not fit"),
        (lambda folder: aimet(folder, x=(1, 3)), "Check its sign"),
        (lambda folder: aimet(folder, x=(1, 0, 4)), "activation with 4 bits"),
        (lambda folder: aimet(folder, "3.0.0", x=(1, 0)), "version 3.0.0"),
        (lambda folder: write(folder / "notes.txt", "hello"), "not a known file of encodings"),
        (lambda folder: folder, "not a file"),
        (lambda folder: folder / "model.onnx", "no QuantizeLinear"),
    ],
)
def test_refusals(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        imported(small_cnn(tmp_path), make(tmp_path))


def test_a_qdq_file_with_the_same_graph_and_other_weights_is_refused(tmp_path):
    file = quantized(conv_relu(tmp_path))
    text = "g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) { [conv] c = Conv(x, w) [relu] y = Relu(c) }"
    with pytest.raises(InputError, match=r"is not for model\.onnx: it does not fit 1 of 1"):
        imported(save_model(tmp_path, text, w=normal(4, 3, 1, 1, seed=2)), file)


def test_a_qdq_file_of_another_graph_is_refused(tmp_path):
    file = quantized(small_cnn(tmp_path))
    with pytest.raises(InputError, match=r"is not for|Give a QDQ form"):
        imported(conv_relu(tmp_path), file)


def test_another_converters_qdq_file_pairs_with_its_parent(testdata):
    folder = testdata / "traces/litert_resnet8"
    feed = {"input_1": next(iter(np.load(folder / "inputs.npz").values()))[:1].astype(np.float32)}
    recorded, notes = imported(testdata / "models/resnet8.onnx", folder / "model_qdq.onnx", "litert", feed)
    device = {spec["name"]: spec for spec in json.loads((folder / "trace/manifest.json").read_text())["tensors"]}
    for name, tensor in (("t22", "Relu__5:0"), ("t29", "Relu__19:0"), ("t36", "Add__29:0"), ("t37", "Identity")):
        assert recorded.activations[tensor] == Encoding.of(np.int8, device[name]["scale"], device[name]["zero_point"])
    assert len(recorded.constants) == 20 and "match nothing" not in notes


def model_and_file(folder, plain, quantized):
    """`b = QDQ(a, scale)` stands for a pair of nodes. The scale `wide` has 16 bits."""
    constants = {"w": normal(3, 3, 1, 1, seed=1), "v": normal(3, 3, 1, 1, seed=2), "w4": W, "b4": normal(4)}
    constants |= {"fine": 0.04, "coarse": 0.5, "wide": 0.002, "zero": 0.0, "one": 1.0, "z": np.int8(0)}
    constants |= {"z16": np.int16(0), "scales": np.float32([0.02, 0.03, 0.04]), "zeros": np.zeros(3, np.int8)}
    pair = r"\1_q = QuantizeLinear(\2, \3, z) \1 = DequantizeLinear(\1_q, \3, z)"
    quantized = re.sub(r"(\w+) = QDQ\((\w+), (\w+)\)", pair, quantized).replace("wide, z", "wide, z16")
    return [
        save_model(folder, f"g (float[N, 3, 8, 8] x) => (float[N, C, 8, 8] y) {{ {body} }}", 21, file, **constants)
        for body, file in ((plain, "model.onnx"), (quantized, "qdq.onnx"))
    ]


def sqnr_in_onnxruntime(model, file):
    return sqnr(reference_outputs(model, {"x": X})[0], reference_outputs(file, {"x": X})[0])


BRANCHES = "r = Conv(x, w)  a = Conv(r, w)  b = Conv(r, v)  y = Add(a, b)"
READERS = "a = Conv(p, w)  b = Conv(q, v)  y = Add(a, b)"


@pytest.mark.parametrize(
    ("plain", "file", "message"),
    [
        (BRANCHES, f"r = Conv(x, w)  p = QDQ(r, coarse)  q = QDQ(r, fine)  {READERS}", "'r' with two scales"),
        (BRANCHES, f"r = Conv(x, w)  p = QDQ(r, coarse)  q = QDQ(p, fine)  {READERS}", "'r' with two scales"),
        ("a = Conv(x, w)  b = Conv(x, v)  y = Add(a, b)", f"p = QDQ(x, coarse)  q = QDQ(x, fine)  {READERS}", "'x'"),
        (
            "a = Conv(x, w)  y = Conv(a, w)",
            "w1 = QDQ(w, coarse)  w2 = QDQ(w, fine)  a = Conv(x, w1)  y = Conv(a, w2)",
            "shared constant 'w' in two ways",
        ),
        ("a = Conv(x, w)  y = Clip(a, zero, one)", "a = Conv(x, w)  r = Relu(a)  y = QDQ(r, fine)", "more Relu nodes"),
        ("y = Conv(x, w)", "a = Conv(x, w)  r = Clip(a, zero, one)  y = QDQ(r, fine)", "more Clip nodes"),
    ],
)
def test_a_file_that_the_models_layers_cannot_follow_is_refused_with_a_way_that_works(tmp_path, plain, file, message):
    model, file = model_and_file(tmp_path, plain, file)
    with pytest.raises(InputError, match=f"{message}.* make it the `model`"):
        imported(model, file)
    config = config_for(file, {"x": X}, {"run": {"encodings": "model"}}, baseline=str(model))
    figure = quantscope.evaluate(config).runs["run"].outputs[0].sqnr_db
    assert figure == pytest.approx(sqnr_in_onnxruntime(model, file), abs=0.05)


@pytest.mark.parametrize("pairs", ["p = QDQ(r, coarse)  q = QDQ(r, wide)", "q = QDQ(r, wide)  p = QDQ(q, coarse)"])
def test_of_a_tensor_and_its_narrower_copy_the_copy_counts(tmp_path, pairs):
    recorded, notes = imported(*model_and_file(tmp_path, BRANCHES, f"r = Conv(x, w)  {pairs}  {READERS}"))
    assert recorded.activations["r"] == Encoding.of(np.int8, 0.5) and "only some of their readers: 'r'" in notes


def test_weight_scales_along_the_input_channels_leave_the_bias_in_float(tmp_path):
    body = """p = QDQ(x, fine)  codes = QuantizeLinear<axis = 1>(w4, scales, zeros)
        real = DequantizeLinear<axis = 1>(codes, scales, zeros)  a = Conv(p, real, b4)  y = QDQ(a, fine)"""
    model, file = model_and_file(tmp_path, "y = Conv(x, w4, b4)", body)
    assert output_sqnr(model, file) == pytest.approx(sqnr_in_onnxruntime(model, file), abs=0.05)


def test_a_batch_norms_offset_is_not_taken_for_the_folded_bias(tmp_path):
    text = """g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {
        c = Conv(x, w)
        y = BatchNormalization<epsilon = 0.0>(c, gain, shift, mean, variance)
    }"""
    values = {"gain": 1, "shift": 3, "mean": 0.5, "variance": 1}
    model = save_model(tmp_path, text, w=W, **{name: np.full(4, value, "f4") for name, value in values.items()})
    file = quantized(model, activation_type=QuantType.QUInt16)
    assert output_sqnr(model, file) == pytest.approx(sqnr_in_onnxruntime(model, file), abs=0.5)


def run_with(model, file, x=X, output=None, **keys):
    config = config_for(model, {"x": x}, {"run": {"encodings": str(file)}}, **keys)
    return quantscope.evaluate(config, output=output).runs["run"]


@pytest.mark.parametrize(
    ("plain", "file"),
    [
        ("a = Conv(x, w)  y = LeakyRelu<alpha = 0.1>(a)", "a = Conv(x, w)  r = LeakyRelu<alpha = 0.3>(a)"),
        ("a = Conv(x, w)  t = Tanh(a)  y = Mul(t, one)", "a = Conv(x, w)  t = Tanh(a)  r = Mul(t, coarse)"),
        ("a = Conv(x, w)  y = Relu(a)", "a = Conv(x, w)  b = QDQ(a, coarse)  r = Relu(b)"),
    ],
)
def test_a_file_that_is_much_worse_than_its_encodings_is_refused_with_its_own_figure(tmp_path, plain, file):
    model, file = model_and_file(tmp_path, plain, f"{file}  y = QDQ(r, fine)")
    with pytest.raises(InputError, match=f"'y' has {sqnr_in_onnxruntime(model, file):.1f} dB in qdq.onnx itself"):
        run_with(model, file)


def test_a_file_that_is_somewhat_worse_gets_a_note_and_a_faithful_one_none(tmp_path):
    body = "a = Conv(x, w)  r = LeakyRelu<alpha = {}>(a)  y = QDQ(r, wide)"
    plain = "a = Conv(x, w)  y = LeakyRelu<alpha = 0.1>(a)"
    assert "itself" not in " ".join(run_with(*model_and_file(tmp_path, plain, body.format(0.1))).notes)
    model, file = model_and_file(tmp_path, plain, body.format(0.1006))
    run, own = run_with(model, file, output=tmp_path / "out"), sqnr_in_onnxruntime(model, file)
    assert 2 < run.outputs[0].sqnr_db - own < 6
    assert f"has {own:.1f} dB in qdq.onnx itself" in (tmp_path / "out/summary.md").read_text().replace("\\", "")


def leaky(folder, file, alpha, shape, is_quantized, outputs="y"):
    """`y` follows a LeakyRelu. The output `z` is ruined by its grid, whatever that does."""
    rounding = "{0}_q = QuantizeLinear({0}, {2}, zero) {1} = DequantizeLinear({0}_q, {2}, zero)"
    if not is_quantized:
        rounding = "{1} = Identity({0})"
    body = f"r = LeakyRelu<alpha = {alpha}>(x) {rounding.format('r', 'y', 'fine')}"
    if "z" in outputs:
        body += f" t = Tanh(x) {rounding.format('t', 'z', 'coarse')}"
    declared = ", ".join(f"float{shape} {name}" for name in outputs)
    text = f"g (float{shape} x) => ({declared}) {{ {body} }}"
    return save_model(folder, text, 21, file, fine=0.04, coarse=4.0, zero=np.int8(0))


@pytest.mark.parametrize(("size", "ours", "theirs"), [(32, "yz", "yz"), (32, "yz", "y"), (1, "y", "y")])
def test_a_gap_shows_beside_a_worse_output_and_on_an_output_of_one_value(tmp_path, size, ours, theirs):
    model = leaky(tmp_path, "model.onnx", 0.1, f"[N, {size}]", False, ours)
    file = leaky(tmp_path, "qdq.onnx", 0.145, f"[N, {size}]", True, theirs)
    x = normal(200, size)
    right = leaky(tmp_path, "right.onnx", 0.1, f"[N, {size}]", True, theirs)
    assert run_with(model, right, x).outputs[0].sqnr_db > 30
    with pytest.raises(InputError, match=r"output 'y' has .* in qdq\.onnx itself"):
        run_with(model, file, x)


def test_a_files_external_data_is_hashed_for_the_cache_and_for_verify(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, file = model_and_file(tmp_path, "y = Conv(x, w)", "a = Conv(x, w)  y = QDQ(a, fine)")

    def save_with_scale(scale):
        proto = onnx.load(file)
        (tensor,) = (one for one in proto.graph.initializer if one.name == "fine")
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(scale), "fine"))
        (tmp_path / "q.data").unlink(missing_ok=True)
        onnx.save(proto, tmp_path / "q.onnx", save_as_external_data=True, location="q.data", size_threshold=0)
        return (tmp_path / "q.onnx").read_bytes()

    before = save_with_scale(0.04)
    run_with(model, tmp_path / "q.onnx", output=tmp_path / "out", cache=True)
    assert save_with_scale(0.5) == before
    assert not quantscope.verify(tmp_path / "out").ok
    assert run_with(model, tmp_path / "q.onnx", cache=True).outputs[0].scale == 0.5


def test_layers_that_the_quantizer_merged_share_its_encodings(tmp_path):
    head = "g (float[N, 3, 8, 8] x) => (float[N, 3, 8, 8] low, float[N, 3, 8, 8] high)"
    model = save_model(tmp_path, f"{head} {{ a = Tanh(x) low = Sub(x, a) b = Tanh(x) high = Add(x, b) }}")
    scales = {"x": 0.03, "b": 0.01, "low": 0.02, "high": 0.04}

    def rounded(name, source, result):
        return f"{name}q = QuantizeLinear({source}, {name}s, z) {result} = DequantizeLinear({name}q, {name}s, z)"

    merged = f"""{head} {{ {rounded("x", "x", "xr")} b = Tanh(xr) {rounded("b", "b", "br")}
        d = Sub(xr, br) {rounded("low", "d", "low")} s = Add(xr, br) {rounded("high", "s", "high")} }}"""
    file = save_model(tmp_path, merged, file="q.onnx", z=np.int8(0), **{f"{k}s": v for k, v in scales.items()})
    found = {name: float(one.scale) for name, one in imported(model, file)[0].activations.items()}
    assert found == pytest.approx({**scales, "a": 0.01})
