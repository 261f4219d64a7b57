"""Encodings that a target fixes or shares, and the activations that it fuses. The figures are LiteRT's spec's."""

import numpy as np
import onnx
import pytest
from engines.tvm.plans import GENERIC, calibrated, network_of, parse
from onnx.reference import ReferenceEvaluator
from pydantic import ValidationError

import quantscope
from quantscope.core import Encoding
from quantscope.model import OrtSession
from quantscope.targets.profile import load_target

LITERT = load_target("litert")
FEED = {"x": np.linspace(-1, 2, 16, dtype=np.float32).reshape(2, 8)}
NUMBERS = {"three": 3, "six": 6, "zero": 0, "sixth": 1 / 6}


def model(body):
    text = f"(float[2, 8] x) => (float[N, M] y) {{ {body} }}"
    return parse(text, **{name: np.float32(value) for name, value in NUMBERS.items()})


@pytest.mark.parametrize(
    ("op", "scale", "zero_point"),
    [("Softmax", 1 / 256, -128), ("Sigmoid", 1 / 256, -128), ("Tanh", 1 / 128, 0), ("LogSoftmax", 16 / 256, 127)],
)
def test_fixed_encodings(op, scale, zero_point):
    plan = calibrated(model(f"y = {op}(x)"), FEED, LITERT, precision="int8")
    assert plan.encodings["y"] == Encoding.of(np.int8, scale, zero_point)


def test_a_range_that_the_target_overrules_is_named():
    rules = [{"match": "y", "range": [0, 0.5]}]
    plan = calibrated(model("y = Sigmoid(x)"), FEED, LITERT, precision="int8", layers=rules)
    assert plan.encodings["y"].scale == 1 / 256
    assert "`range` has no effect on 'y'" in plan.notes[0]


JOINED = "a = Mul(x, three) b = Mul(x, sixth) c = Identity(b) d = Sigmoid(x) y = Concat<axis=1>(a, c, d)"


def test_a_concat_imposes_its_encoding_on_all_but_fixed_inputs():
    encodings = calibrated(model(JOINED), FEED, LITERT, precision="int8").encodings
    assert encodings["a"] == encodings["b"] == encodings["y"]
    assert (encodings["y"].scale, encodings["d"].scale) == (pytest.approx(9 / 255), 1 / 256)


@pytest.mark.parametrize("rule", [{"range": [-1, 1]}, {"precision": "w8a16"}])
def test_a_rule_takes_a_layer_out_of_a_shared_encoding(rule):
    plan = calibrated(model(JOINED), FEED, LITERT, precision="int8", layers=[{"match": "b", **rule}])
    assert plan.encodings["b"].scale < plan.encodings["y"].scale / 4


@pytest.mark.parametrize(
    "fixed",
    [{"int8": {"scale": 1, "zero_point": 128}}, {"int8": {"scale": 0}}, {"int8": {"scale": 1}, "uint8": {"scale": 1}}],
)
def test_impossible_fixed_encodings_are_refused(fixed):
    with pytest.raises(ValidationError):
        GENERIC.model_validate(GENERIC.model_dump() | {"fixed_encodings": {"Tanh": fixed}})


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("s = Sigmoid(x) y = Mul(s, x)", "Swish"),
        ("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)", "HardSwish"),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(c, sixth) y = Mul(x, m)", "HardSwish"),
        ("s = HardSigmoid(x) y = Mul(x, s)", None),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, three)", None),
        ("s = Sigmoid(x) m = Mul(s, x) y = Add(m, s)", None),
    ],
)
def test_swishes_fuse_where_the_target_says_so(body, op):
    fusing = GENERIC.model_copy(update={"fusions": ("silu", "hard_swish")})
    ops = [layer.op for layer in network_of(model(body), FEED, fusing).layers[1:]]
    assert ops == [op] if op else not {"Swish", "HardSwish"} & set(ops)
    assert len(network_of(model(body), FEED).layers) > 2


def test_an_input_that_is_overwritten_in_place_covers_the_outputs_range():
    """As in TensorFlow's converter: x is read twice, so the sum goes into `a`."""
    body = "a = Mul(x, sixth) b = Add(x, a) y = Relu(x) z = Identity(b)"
    model = parse(f"(float[2, 8] x) => (float[2, 8] y, float[2, 8] z) {{ {body} }}", sixth=np.float32(1 / 6))
    ours, plain = (calibrated(model, FEED, target, precision="int8").encodings for target in (LITERT, GENERIC))
    assert ours["a"] == ours["b"] == plain["b"] != plain["a"]
    assert ours["x"] == plain["x"]


@pytest.mark.parametrize(("axis", "operands"), [(-1, "x, gain, gain"), (0, "x, gain")])
def test_a_layer_norm_is_split_into_the_steps_that_litert_rounds(axis, operands):
    text = f"(float[2, 8] x) => (float[2, 8] y) {{ [norm] y = LayerNormalization<axis={axis}>({operands}) }}"
    norm = parse(text, gain=np.linspace(1, 2, 8, dtype=np.float32))
    network = network_of(norm, FEED, LITERT)
    assert len(network.layers) == 11
    expected = ReferenceEvaluator(norm).run(None, FEED)[0]
    np.testing.assert_allclose(OrtSession(network.graph).run(FEED)["y"], expected, atol=1e-5)
    for rule in ({"op": "LayerNormalization"}, {"match": "norm"}):
        plan = calibrated(norm, FEED, LITERT, precision="int8", layers=[{**rule, "precision": "fp32"}])
        assert {planned.precision.name for planned in plan.layers[1:]} == {"fp32"}


def test_given_encodings_keep_a_layer_norm_whole_and_say_so(tmp_path):
    text = "(float[N, 8] x) => (float[N, 8] y) { y = LayerNormalization(x, gain) }"
    onnx.save(parse(text, gain=np.ones(8, np.float32)), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32))
    data = {"eval": {"arrays": tmp_path / "x.npz"}, "calibration": {"arrays": tmp_path / "x.npz"}}
    config = {"model": tmp_path / "model.onnx", "data": data, "engine": "onnxruntime"}
    quantscope.export(config | {"schemes": {"s": {"precision": "int8"}}}, output=tmp_path / "out")
    schemes = {"s": {"encodings": str(tmp_path / "out/model_qdq.onnx")}}
    report = quantscope.evaluate(config | {"target": "litert", "schemes": schemes})
    assert len(report.runs["s"].layers) == 2
    assert "rounds it once" in report.model_dump_json()


@pytest.mark.parametrize("target", ["litert", "litert-xnnpack", "litert-micro"])
def test_the_default_export_has_litert_s_own_types(tmp_path, target):
    onnx.save(parse("(float[N, 8] x) => (float[N, 8] y) { y = Sigmoid(x) }"), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **FEED)
    data = {"eval": {"arrays": tmp_path / "x.npz"}, "calibration": {"arrays": tmp_path / "x.npz"}}
    config = {"model": tmp_path / "model.onnx", "target": target, "data": data, "schemes": {"s": {"precision": "int8"}}}
    quantscope.export(config | {"engine": "onnxruntime"}, output=tmp_path / "out")
    types = {tensor.data_type for tensor in onnx.load(tmp_path / "out/model_qdq.onnx").graph.initializer}
    assert types == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT8}


def test_smoothing_reaches_the_gain_of_a_split_norm():
    body = "a = MatMul(x, w) n = LayerNormalization(a, gain, gain) y = MatMul(n, w)"
    text = f"(float[2, 8] x) => (float[2, 8] y) {{ {body} }}"
    weights = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    norm = parse(text, w=weights, gain=np.geomspace(1, 50, 8, dtype=np.float32))
    assert "n" in calibrated(norm, FEED, LITERT, precision="int8", smooth=0.5).channel_factors


def test_every_encoding_is_the_one_that_tensorflows_converter_chose():
    """The figures are from TensorFlow 2.22's file for this model, by scripts/conformance_targets/_to_tflite.py."""
    text = """(float[N, 4, 6, 6] x) => (float[N, 4, 12, 12] y, float[N, 4, 6, 6] l, float[N, 4, 6, 6] n) {
        a = Conv(x, w0) h = HardSwish(a) b = Conv(h, w1) s = Sigmoid(b) m = Mul(b, s) c = Conv(m, w2) t = Tanh(c)
        d = Conv(t, w3) e = Conv(t, w4) mx = Max(d, e) f = Conv(mx, w5) g = Conv(mx, w6) mn = Min(f, g)
        i = Conv(mn, w7) y = Resize<mode="linear">(i, , sizes) j = Conv(x, w8) l = LogSoftmax(j)
        k = Conv(x, w9) n = LpNormalization(k) }"""
    random = np.random.default_rng(0)
    weights = {f"w{at}": np.float32(random.normal(size=(4, 4, 1, 1)) * (0.4 + 0.3 * (at % 3))) for at in range(10)}
    feed = {"x": random.normal(size=(32, 4, 6, 6))[16:].astype(np.float32)}
    plan = calibrated(parse(text, sizes=np.float32([1, 1, 2, 2]), **weights), feed, LITERT, precision="int8")
    theirs = {
        "x": (0.02458, -5),
        "a": (0.02693, 4),
        "h": (0.01444, -102),
        "b": (0.02068, -3),
        "s": (0.00391, -128),
        "m": (0.01101, -103),
        "c": (0.02502, 3),
        "t n": (0.00781, 0),
        "d e mx": (0.01018, -41),
        "f g mn": (0.00947, 55),
        "i y": (0.01686, 56),
        "j": (0.07948, 22),
        "l": (0.0625, 127),
        "k": (0.02543, -9),
    }
    ours = {name: (round(float(one.scale), 5), int(one.zero_point)) for name, one in plan.encodings.items()}
    assert ours == {name: figures for names, figures in theirs.items() for name in names.split()}


@pytest.mark.parametrize("selector", [{"op": "HardSigmoid"}, {"match": "gate"}, {"match": "g"}])
def test_a_range_for_a_gate_does_not_clip_the_fused_layer(selector):
    swish = model("[gate] g = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) [product] y = Mul(x, g)")
    plan = calibrated(swish, FEED, LITERT, precision="int8", layers=[selector | {"range": [0, 1]}])
    # x (x + 3) / 6 runs from -1/3 to 5/3.
    assert plan.encodings["y"].scale == pytest.approx(2 / 255)
    assert any("gate of 'product'" in note for note in plan.notes)


@pytest.mark.parametrize("selector", [{"op": "HardSwish"}, {"op": "Mul"}, {"match": "product"}, {"match": "*y"}])
def test_a_range_for_a_fused_layer_applies(selector):
    swish = model("[gate] g = HardSigmoid<alpha = 0.16666667, beta = 0.5>(x) [product] y = Mul(x, g)")
    plan = calibrated(swish, FEED, LITERT, precision="int8", layers=[selector | {"range": [0, 1]}])
    assert plan.encodings["y"].scale == pytest.approx(1 / 255)


@pytest.mark.parametrize("selector", [{"op": "LayerNormalization"}, {"match": "norm"}])
def test_a_range_for_a_split_norm_is_for_its_output(selector):
    text = "(float[2, 8] x) => (float[2, 8] y) { [norm] y = LayerNormalization(x, gain) }"
    norm = parse(text, gain=np.ones(8, np.float32))
    plain = calibrated(norm, FEED, LITERT, precision="int8").encodings
    ruled = calibrated(norm, FEED, LITERT, precision="int8", layers=[selector | {"range": [-5, 5]}]).encodings
    assert ruled["y"].scale == pytest.approx(10 / 255)
    assert ruled["y/variance"] == plain["y/variance"]


def test_per_channel_on_a_deconvolution_that_has_one_scale_runs_and_says_so():
    text = "(float[1, 2, 4, 4] x) => (float[1, 2, 8, 8] y) { [up] y = ConvTranspose<strides = [2, 2]>(x, w) }"
    deconvolution = parse(text, w=np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 2, 2, 2))
    feed = {"x": np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 2, 4, 4)}
    plan = calibrated(deconvolution, feed, load_target("tidl"), precision="int8", per_channel=True)
    assert plan.by_name["up"].weight.encoding.axis is None
    assert any("despite `per_channel: true`" in note for note in plan.notes)


def test_a_pads_constant_widens_its_input_as_in_the_converter():
    text = "(float[2, 8] x) => (float[2, 10] y) { t = Abs(x) y = Pad(t, pads, value) }"
    padded = parse(text, pads=np.array([0, 1, 0, 1]), value=np.float32(-5))
    encodings = calibrated(padded, FEED, LITERT, precision="int8").encodings
    assert encodings["t"] == encodings["y"] and encodings["y"].scale == pytest.approx(7 / 255)
