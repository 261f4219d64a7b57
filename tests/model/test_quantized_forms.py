"""Files as onnxruntime's quantizer and Brevitas write them. The expected figures are plain onnxruntime's."""

import numpy as np
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_dynamic, quantize_static
from tiny import config_for, normal, reference_outputs, rows_of, save_model, small_cnn, sqnr

import quantscope
from quantscope.model.load import load_model

X = normal(6, 3, 8, 8)
AS_IT_IS = {"file": {"encodings": "model"}}


class Reader(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter({"x": x[None]} for x in X)

    def get_next(self):
        return next(self.feeds, None)


def many_operators(folder):
    text = """g (float[N, 3, 8, 8] x) => (float[N, 4, 16, 16] y, float[N, 5] p) {
        padded = Pad(x, pads)
        [conv] a = Conv(padded, w1, b1)
        leaky = LeakyRelu<alpha = 0.1>(a)
        gate = Sigmoid(leaky)
        m = Mul(leaky, gate)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(m)
        both = Concat<axis = 1>(pooled, m)
        left, right = Split<axis = 1>(both)
        s = Add(left, right)
        [last] e = Conv(s, w2)
        f = Clip(e, zero, six)
        y = Resize<mode = "linear">(f, "", scales)
        mean = GlobalAveragePool(f)
        flat = Flatten(mean)
        [fc] i = Gemm<transB = 1>(flat, w3, b3)
        j = MatMul(i, w4)
        p = Softmax(j) }"""
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (4, 4, 1, 1), "w3": (7, 4), "b3": (7,), "w4": (7, 5)}
    weights = {name: normal(*shape, seed=seed, scale=0.5) for seed, (name, shape) in enumerate(shapes.items())}
    settings = {"pads": [0, 0, 1, 1] * 2, "zero": 0.0, "six": 6.0, "scales": [1.0, 1.0, 2.0, 2.0]}
    return save_model(folder, text, **weights, **settings)


def run_beside(model, parent, x=X):
    return quantscope.evaluate(config_for(model, {"x": x}, AS_IT_IS, baseline=str(parent))).runs["file"]


def own_figures(model, parent):
    outputs = ([reference_outputs(path, {"x": x[None]}) for x in X] for path in (parent, model))
    stacked = ([np.concatenate(parts) for parts in zip(*one, strict=True)] for one in outputs)
    return [sqnr(*pair) for pair in zip(*stacked, strict=True)]


@pytest.mark.parametrize(("codes", "per_channel"), [(QuantType.QUInt8, False), (QuantType.QInt8, True)])
def test_a_qoperator_file_gives_onnxruntimes_figures(tmp_path, codes, per_channel):
    parent, model = many_operators(tmp_path), tmp_path / "q.onnx"
    settings = {"activation_type": codes, "weight_type": codes, "per_channel": per_channel}
    quantize_static(parent, model, Reader(), QuantFormat.QOperator, **settings)
    run = run_beside(model, parent)
    assert [row.sqnr_db for row in run.outputs] == pytest.approx(own_figures(model, parent), abs=0.2)
    assert run.uncompared_layers == []
    assert min(row.local_sqnr_db for row in run.layers) > 25
    assert rows_of(run)["conv_quant"].tensor == "a_quantized"


@pytest.mark.parametrize("settings", [{}, {"per_channel": True, "reduce_range": True}])
def test_a_dynamic_file_gives_onnxruntimes_figures(tmp_path, settings):
    parent, model = many_operators(tmp_path), tmp_path / "q.onnx"
    quantize_dynamic(parent, model, weight_type=QuantType.QUInt8, **settings)
    run = run_beside(model, parent)
    assert [row.sqnr_db for row in run.outputs] == pytest.approx(own_figures(model, parent), abs=0.01)
    assert (run.uncompared_layers, run.int8_mac_share) == ([], 1)
    with pytest.raises(quantscope.InputError, match="range at run time"):
        quantscope.export(config_for(model, {"x": X}, AS_IT_IS), to="qdq", output=tmp_path / "export")


def test_a_dynamic_layers_sensitivity_is_that_of_its_input(tmp_path):
    quantize_dynamic(small_cnn(tmp_path), tmp_path / "q.onnx", weight_type=QuantType.QUInt8)
    ranked = quantscope.sensitivity(config_for(tmp_path / "q.onnx", {"x": X[:2]}, AS_IT_IS))
    assert {layer.blame for layer in ranked.layers} - {None} == {"activations"}


@pytest.mark.parametrize("engine", ["onnxruntime", "tvm"])
def test_a_fused_dynamic_product_rounds_its_input(tmp_path, engine):
    text = "g (float[1, 3] x) => (y) { [fc] y = com.microsoft.DynamicQuantizeMatMul(x, w, half, zero, b) }"
    constants = {"w": np.int8([[0], [2], [0]]), "half": 0.5, "zero": np.int8(0), "b": [1.0]}
    path = save_model(tmp_path, text, domains=', "com.microsoft": 1', **constants)
    report = quantscope.evaluate(config_for(path, {"x": np.float32([[-110, 9.5, 400]])}, AS_IT_IS, engine=engine))
    # The step is 510 / 255, so 9.5 becomes 10.
    assert report.runs["file"].outputs[0].sqnr_db == pytest.approx(20 * np.log10(10.5 / 0.5))


@pytest.mark.parametrize("option", ["QDQKeepRemovableActivations", "ActivationSymmetric"])
def test_what_a_kept_relu_cuts_off_anyway_is_no_error(tmp_path, option):
    parent, model = small_cnn(tmp_path), tmp_path / "q.onnx"
    quantize_static(parent, model, Reader(), extra_options={option: True})
    rows = rows_of(run_beside(model, parent))
    assert {"conv1", "relu1", "add", "relu2"} <= rows.keys()
    assert min(min(row.sqnr_db, row.local_sqnr_db) for row in rows.values()) > 25


def test_what_a_range_cuts_off_beyond_the_relu_is_an_error(tmp_path):
    head = "g (float[N, 3] x) => (float[N, 3] y) { [twice] a = Add(x, x) "
    parent = save_model(tmp_path, head + "y = Relu(a) }")
    body = "q = QuantizeLinear(a, scale) d = DequantizeLinear(q, scale) y = Relu(d) }"
    model = save_model(tmp_path, head + body, file="q.onnx", scale=1.0)
    # Of -100, 3 and 300, the Relu leaves 0, 3 and 300, and the codes hold 0, 3 and 255.
    row = rows_of(run_beside(model, parent, np.float32([[-50, 1.5, 150]])))["twice"]
    assert row.sqnr_db == pytest.approx(10 * np.log10((9 + 300**2) / 45**2))


NARROW = """
    q = QuantizeLinear(x, half, zero) c = Clip(q, low, high) d = DequantizeLinear(c, half, zero)
    wq = QuantizeLinear(w, half, zero) wc = Clip(wq, low, high) wd = DequantizeLinear(wc, half, zero)"""
QONNX = """
    d = qonnx.custom_op.general.Quant<signed = 1, narrow = 1>(x, half, nought, four)
    wd = qonnx.custom_op.general.{}<signed = 1, narrow = 1>(w, half, nought, four)"""


def narrow_model(folder, body, name="q.onnx"):
    text = f"g (float[N, 2] x) => (float[N, 1] y) {{ {body} [fc] y = MatMul(d, wd) }}"
    constants = {"half": 0.5, "zero": np.int8(0), "low": np.int8(-7), "high": np.int8(7), "nought": 0.0, "four": 4.0}
    return save_model(folder, text, file=name, domains=', "qonnx.custom_op.general": 1', w=[[1.1], [-4.0]], **constants)


@pytest.mark.parametrize("body", [NARROW, QONNX.format("Quant")], ids=["Q-Clip-DQ", "QONNX"])
def test_a_narrow_range(tmp_path, body):
    parent = narrow_model(tmp_path, "d = Identity(x) wd = Identity(w)", "fp32.onnx")
    run = run_beside(narrow_model(tmp_path, body), parent, np.float32([[-5, 1.2]]))
    # -5 * 1.1 + 1.2 * -4 becomes -3.5 * 1 + 1 * -3.5.
    assert run.outputs[0].sqnr_db == pytest.approx(20 * np.log10(10.3 / 3.3), abs=1e-4)


def test_other_qonnx_operators_are_refused_by_name(tmp_path):
    with pytest.raises(quantscope.InputError, match=r"QONNX's BipolarQuant.*export_onnx_qcdq"):
        load_model(narrow_model(tmp_path, QONNX.format("BipolarQuant")))


def test_other_integer_operators_are_refused_by_name(tmp_path):
    text = "g (float[1, 16] x) => (y) { [fc] y = com.microsoft.MatMulBnb4<K = 16, N = 1, block_size = 16>(x, w, s) }"
    path = save_model(tmp_path, text, domains=', "com.microsoft": 1', w=np.zeros((1, 1, 8), np.uint8), s=[1.0])
    with pytest.raises(quantscope.InputError, match="'fc' is a MatMulBnb4, which quantscope does not read"):
        load_model(path)


def test_layers_pair_by_value_where_names_mislead(tmp_path):
    """The parent has its branches in the other order, and its bias folded."""
    weights = {"u": normal(4, 4, seed=1), "v": normal(4, 4, seed=2), "bias": normal(4, seed=3, scale=0.1)}
    parent_text = """g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {
        a = Gemm(x, v) b = Gemm(x, u, bias) y = Tanh(a) z = Tanh(b) }"""
    text = """g (float[N, 4] x) => (float[N, 4] y, float[N, 4] z) {
        [first] c = MatMul(x, u) q = QuantizeLinear(c, scale, zero) d = DequantizeLinear(q, scale, zero)
        [bias] s = Add(d, bias) [second] b = MatMul(x, v) y = Tanh(s) z = Tanh(b) }"""
    parent = save_model(tmp_path, parent_text, **weights)
    model = save_model(tmp_path, text, file="q.onnx", scale=0.05, zero=np.int8(0), **weights)
    run = run_beside(model, parent, normal(6, 4))
    assert run.uncompared_layers == ["first"]
    assert min(row.sqnr_db for row in (*run.layers, *run.outputs)) > 30
