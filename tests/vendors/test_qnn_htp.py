"""Target `qnn-htp` and its exports. The tests on a vendor's tool skip where it is not installed."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from tiny import config_for, normal, reference_outputs, save_model, sqnr

import quantscope
from quantscope import InputError
from quantscope.vendors.tools import VendorTool

BLOCK = """g (float[1, 8, 16] x) => (float[1, 8, 8] y) {
    [norm] mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)
    padded = Add(variance, epsilon)
    spread = Sqrt(padded)
    unit = Div(centred, spread)
    scaled = Mul(unit, gain)
    n = Add(scaled, offset)
    [linear] p = MatMul(n, w)
    h = Add(p, b)
    [gelu] d = Div(h, root)
    e = Erf(d)
    f = Add(e, one)
    m = Mul(h, f)
    g = Mul(m, half)
    [keys] k = Transpose<perm = [0, 2, 1]>(g)
    [scores] s = MatMul(n, k)
    [damp] y = Div(s, two)
}"""
BRANCHES = """g (float[1, 2, 4, 4] x) => (float[1, 16] y) {
    [conv] d = Conv<group = 2>(x, w)
    c = Relu(d)
    [join] j = Concat<axis = 1>(x, c)
    [pool] p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(j)
    [flat] y = Flatten(p)
}"""


@pytest.fixture
def block(tmp_path):
    scalars = {"two": 2.0, "one": 1.0, "half": 0.5, "root": 2**0.5, "epsilon": 1e-5}
    weights = {"gain": 1 + normal(16, scale=0.2), "offset": normal(16, seed=1), "w": normal(16, 16), "b": normal(16)}
    return save_model(tmp_path, BLOCK, **scalars, **weights), {"x": normal(32, 8, 16)}


@pytest.fixture
def branches(tmp_path):
    return save_model(tmp_path, BRANCHES, w=normal(2, 1, 1, 1, scale=30)), {"x": normal(32, 2, 4, 4)}


@pytest.fixture
def partly_on_cpu(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 8] y) { p = MatMul(x, w) [soft] s = Softsign(p) y = MatMul(s, w) }"
    return save_model(tmp_path, text, w=normal(8, 8)), {"x": normal(32, 8)}


@pytest.fixture(autouse=True)
def without_tools(request, monkeypatch):
    if "vendor" not in request.fixturenames:
        monkeypatch.setattr(VendorTool, "find", lambda name: VendorTool(name, None, "install it", None))


def export(model, arrays, precision="int8", to="qdq", target="qnn-htp", **scheme):
    config = config_for(model, arrays, {"s": {"precision": precision, **scheme}}, target=target)
    return quantscope.export(config, to=to, output=model.parent / "out")


def operand_types(path):
    """For each operator, the type of the codes behind each operand. It fails on a node that is no unit."""
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {node.output[0]: constants[node.input[2]].dtype.name for node in graph.node if "uantize" in node.op_type}
    quantized = {node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    nodes = [node for node in graph.node if "uantize" not in node.op_type]
    assert all(node.output[0] in quantized for node in nodes)
    return {node.op_type: [types.get(name) or constants[name].dtype.name for name in node.input] for node in nodes}


@pytest.mark.parametrize(("precision", "codes"), [("int8", "uint8"), ("w8a16", "uint16")])
def test_each_layer_is_one_integer_operator_with_htps_types(block, precision, codes):
    result = export(*block, precision)
    assert operand_types(result.files[0]) == {
        "LayerNormalization": [codes, "uint8", "int32"],
        "Reshape": [codes, "int64"],
        "Gemm": [codes, "int8", "int32"],
        "Gelu": [codes],
        "Transpose": [codes],
        "MatMul": [codes, "uint8"],
        "Mul": [codes, codes],
    }
    assert result.check.plain_sqnr_db == pytest.approx(result.check.simulated_sqnr_db, abs=0.05)
    assert not result.warnings


def test_a_wide_layer_reads_narrow_codes_in_its_own_type(block):
    result = export(*block, layers=[{"match": "linear", "precision": "w8a16"}])
    assert operand_types(result.files[0])["Gemm"][0] == "uint16"
    assert result.check.plain_sqnr_db == pytest.approx(result.check.simulated_sqnr_db, abs=0.05)


@pytest.mark.parametrize(("bias", "finer"), [(1, 256), (2e4, 8)])
def test_a_widened_copy_spans_its_type_as_far_as_the_bias_allows(tmp_path, bias, finer):
    """The input's step is 0.01 and the weights' 0.01, so the larger bias has 2e8 steps: int32 holds 8 times that."""
    text = "g (float[1, 2] x) => (float[1, 1] y) { [fc] y = Gemm(x, w, b) }"
    model, arrays = save_model(tmp_path, text, w=[[1.27], [0.5]], b=[float(bias)]), {"x": np.float32([[-1, 1.55]])}
    graph = onnx.load(export(model, arrays, layers=[{"match": "fc", "precision": "w8a16"}]).files[0]).graph
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {node.output[0]: values[node.input[1]] for node in graph.node if node.op_type == "DequantizeLinear"}
    (gemm,) = (node for node in graph.node if node.op_type == "Gemm")
    assert [scales[name].item() for name in gemm.input] == pytest.approx([0.01 / finer, 0.01, 1e-4 / finer])


def test_a_half_precision_gelu_is_one_node_too(block):
    result = export(*block, "fp16")
    assert "Erf" not in {node.op_type for node in onnx.load(result.files[0]).graph.node}
    assert result.check.plain_sqnr_db > 55


def test_a_bias_beyond_int32_widens_the_weights_scale(tmp_path):
    text = "g (float[1, 8] x) => (float[1, 8] y) { y = Gemm(x, w, b) }"
    model, arrays = save_model(tmp_path, text, w=normal(8, 8), b=normal(8, scale=1e5)), {"x": normal(4, 8)}
    path, first = export(model, arrays, "w8a16").files[0], {"x": arrays["x"][:1]}
    assert operand_types(path) == {"Gemm": ["uint16", "int8", "int32"]}
    assert sqnr(reference_outputs(model, first)[0], reference_outputs(path, first)[0]) > 80


def test_a_layer_that_stays_in_float_is_named(tmp_path):
    model = save_model(tmp_path, "g (float[1, 8] x) => (float[1, 8] y) { [power] y = Pow(x, e) }", e=3.0)
    assert "first 'power', have a float constant" in export(model, {"x": normal(4, 8)}).warnings[0]


@pytest.mark.parametrize(("precision", "nearest"), [("int16", "w8a16"), ("amp", "fp16"), ("fp32", "fp16")])
def test_a_precision_that_htp_lacks_is_refused(block, precision, nearest):
    with pytest.raises(InputError, match=f"qnn-htp has no {precision}. The nearest precision that it has is {nearest}"):
        export(*block, precision)


def test_aimet_gets_encodings_where_it_has_quantizers(block):
    """The names and marks are those that aimet-onnx 2.42 loads strictly."""
    encodings = json.loads(export(*block, to="aimet").files[1].read_text())
    marks = {
        section: {name: (len(channels), channels[0]["is_symmetric"]) for name, channels in encodings[section].items()}
        for section in ("activation_encodings", "param_encodings")
    }
    plain = dict.fromkeys(["x", "n", "h", "s", "two", "y"], (1, "False"))
    assert marks["activation_encodings"] == plain | {"g": (1, "True")}
    assert marks["param_encodings"] == {"gain": (1, "False"), "w": (16, "True")}


def test_aimet_gets_the_bounds_of_each_clip(tmp_path):
    text = """g (float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y) {
        a = Conv(x, w) b = Clip(a, low, high) c = Conv<group = 2>(b, each) y = Clip(c, low, high)
    }"""
    model = save_model(tmp_path, text, w=normal(2, 2, 1, 1), each=normal(2, 1, 1, 1), low=0.0, high=6.0)
    encodings = json.loads(export(model, {"x": normal(4, 2, 4, 4)}, to="aimet").files[1].read_text())
    assert set(encodings["activation_encodings"]) == {"x", "b", "c", "y", "low2", "high2", "low3", "high3"}
    assert encodings["activation_encodings"]["high2"][0]["max"] == pytest.approx(6)


def test_aimet_is_told_that_a_single_scale_is_a_channels(tmp_path):
    model = save_model(tmp_path, "g (float[1, 2] x) => (float[1, 1] y) { y = MatMul(x, w) }", w=[[1.27], [0.5]])
    encodings = json.loads(export(model, {"x": normal(4, 2)}, to="aimet").files[1].read_text())
    (weights,) = encodings["param_encodings"]
    assert (encodings["version"], weights["enc_type"], weights["offset"]) == ("1.0.0", "PER_CHANNEL", [-128])
    assert weights["scale"] == pytest.approx([0.01])


def test_aimet_gets_a_copy_of_shared_weights(partly_on_cpu):
    result = export(*partly_on_cpu, to="aimet", target="generic")
    assert len(json.loads(result.files[1].read_text())["param_encodings"]) == 2


@pytest.mark.parametrize("target", ["qnn-htp", "generic"])
def test_tensors_that_aimet_ties_have_one_encoding(branches, target):
    result = export(*branches, to="aimet", target=target)
    activations = json.loads(result.files[1].read_text())["activation_encodings"]
    joined = next(node.input for node in onnx.load(result.files[0]).graph.node if node.op_type == "Concat")
    assert "y" not in activations
    assert activations["d"] == activations["c"] != activations["j"]
    assert all(activations[name] == activations["j"] for name in (*joined, "p"))
    assert any("another encoding in the file" in warning for warning in result.warnings) == (target == "generic")


def aimet_activations(*arguments, **scheme):
    return json.loads(export(*arguments, to="aimet", **scheme).files[1].read_text())["activation_encodings"]


def test_aimet_gets_a_float_layers_output_as_its_reader_rounds_it(partly_on_cpu):
    (entry,) = aimet_activations(*partly_on_cpu)["s"]
    assert entry["bitwidth"] == 8 and -1.01 < entry["min"] < -0.5 and 0.5 < entry["max"] < 1.01


def test_aimet_gets_the_gate_of_a_fused_silu(tmp_path):
    model = save_model(tmp_path, "g (float[1, 8] x) => (float[1, 8] y) { s = Sigmoid(x) y = Mul(x, s) }")
    (gate,) = aimet_activations(model, {"x": normal(4, 8)}, target="rknn")["s"]
    assert (gate["min"], gate["max"]) == pytest.approx((0, 1))


def test_aimet_gets_an_instance_norms_gain_in_the_outputs_width(tmp_path):
    text = "g (float[1, 2, 4] x) => (float[1, 2, 4] y) { y = InstanceNormalization(x, gain, offset) }"
    result = export(
        save_model(tmp_path, text, gain=[1.0, 2.0], offset=[0.0, 1.0]), {"x": normal(4, 2, 4)}, "w8a16", "aimet"
    )
    (gain,) = json.loads(result.files[1].read_text())["param_encodings"]["gain"]
    assert (gain["bitwidth"], gain["max"]) == (16, pytest.approx(2))


def test_aimet_gets_a_place_for_a_new_width(branches):
    result = export(*branches, to="aimet", layers=[{"match": "flat", "precision": "w8a16"}])
    assert [node.op_type for node in onnx.load(result.files[0]).graph.node[-2:]] == ["Flatten", "Mul"]
    assert json.loads(result.files[1].read_text())["activation_encodings"]["y"][0]["bitwidth"] == 16


@pytest.mark.parametrize("model", ["block", "branches", "partly_on_cpu"])
@pytest.mark.parametrize(
    ("vendor", "to", "precision"), [("qnn", "qdq", "int8"), ("qnn", "qdq", "w8a16"), ("aimet", "aimet", "int8")]
)
def test_the_vendors_tool_gives_what_was_predicted(request, model, vendor, to, precision):
    if not VendorTool.find(vendor).python:
        pytest.skip(f"needs the tool of {vendor}")
    result = export(*request.getfixturevalue(model), precision, to)
    assert result.tool_check, result.warnings
    assert np.isclose(result.tool_check.tool_sqnr_db, result.tool_check.simulated_sqnr_db, atol=1.5)
