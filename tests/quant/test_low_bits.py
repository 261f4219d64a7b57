"""4-bit weights, scales for blocks and bf16: against numpy, and against plain onnxruntime on the exported file."""

import json
from contextlib import closing

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from rounding import as_in_the_paper, correlated, one_layer, plan_of
from tiny import config_for, normal, reference_outputs, rows_of, run_scheme, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError
from quantscope.engines.tvm.engine import TvmEngine

MLP = """g (float[N, 2, 40] x) => (float[N, 2, 6] y) {
    [first] p = MatMul(x, w1) a = Add(p, b) r = Relu(a) [second] y = MatMul(r, w2)
}"""
SCHEMES = {
    "w4a8": {"precision": "w4a8"},
    "w4a16, per tensor": {"precision": "w4a16", "per_channel": False},
    "w4a8 in blocks": {"precision": "w4a8", "block_size": 16, "weight_rounding": "gptq"},
    "w4a8, corrected": {"precision": "w4a8", "block_size": 4, "weight_rounding": "gptq", "bias_correction": True},
    "int8 in blocks": {"precision": "int8", "block_size": 5, "weight_calibration": "mse"},
    "bf16": {"precision": "bf16"},
}


def model_and_data(folder, kind="mlp"):
    if kind == "cnn":
        return small_cnn(folder), {"x": normal(8, 3, 8, 8)}
    model = save_model(folder, MLP, w1=normal(40, 32, seed=1), b=normal(32, seed=2), w2=normal(32, 6, seed=3))
    return model, {"x": normal(8, 2, 40)}


def in_blocks(weights, axis, size):
    """Each block's largest magnitude is code 7."""
    pieces = np.split(weights, range(size, weights.shape[axis], size), axis)
    steps = [np.broadcast_to(np.abs(one).max(axis, keepdims=True) / np.float32(7), one.shape) for one in pieces]
    return np.concatenate(steps, axis)


@pytest.mark.parametrize(
    ("node", "shape", "kernel", "axis"),
    [
        ("MatMul", (1, 10), (10, 3), 0),
        ("MatMul", (2, 1, 10), (2, 10, 3), 1),
        ("Gemm<transB = 1>", (1, 10), (3, 10), 1),
        ("Conv<group = 2>", (1, 20, 4), (4, 10, 3), 1),
        ("ConvTranspose", (1, 10, 4), (10, 3, 2), 0),
    ],
)
def test_each_block_of_input_channels_has_its_scale(tmp_path, node, shape, kernel, axis):
    weights, keys = normal(*kernel), {"precision": "w4a8", "block_size": 4, "weight_rounding": "nearest"}
    held = plan_of(one_layer(tmp_path, node, shape, weights), normal(2, *shape), **keys).by_name["layer"].weight
    steps = in_blocks(weights, axis, 4)
    np.testing.assert_allclose(held.as_operand(), np.rint(weights / steps) * steps, rtol=1e-6)


def test_gptq_rounds_on_the_blocks_scales(tmp_path):
    weights, inputs = normal(20, 3), correlated(9, (4, 20))
    plan = plan_of(one_layer(tmp_path, "MatMul", (4, 20), weights), inputs, precision="w4a16", block_size=8)
    expected = as_in_the_paper(weights, inputs.reshape(-1, 20), in_blocks(weights, 0, 8), last=7)
    np.testing.assert_array_equal(plan.by_name["layer"].weight.codes, expected)


def test_a_depthwise_kernel_has_no_blocks_and_a_table_keeps_8_bits(tmp_path):
    text = "g (int64[1, 4] x) => (y) { [table] e = Gather(t, x) [conv] y = Conv<group = 4>(e, w) }"
    model = save_model(tmp_path, text, t=normal(9, 12), w=normal(4, 1, 9))
    run = run_scheme(model, {"x": np.arange(8).reshape(2, 4)}, precision="w4a8", block_size=2)
    assert {name: row.precision for name, row in rows_of(run).items()} == {"table": "int8", "conv": "w4a8"}
    assert run.weight_bytes == (108 + 4 + 1) + (18 + 4 * 4)
    assert any("`block_size` changed nothing" in note for note in run.notes)


def test_size_and_cost_by_hand(tmp_path):
    rules = [{"match": "second", "block_size": False}]
    config = config_for(*model_and_data(tmp_path), {"s": {"precision": "w4a8", "block_size": 16, "layers": rules}})
    run = quantscope.evaluate(config, output=tmp_path / "out").runs["s"]
    assert run.weight_bytes == (40 * 32 // 2 + 4 * 3 * 32 + 4 * 32) + (32 * 6 // 2 + 4 * 6)
    macs, traffic = 2 * (40 * 32 + 32 * 6), 2 * (40 + 32 + 6) * 64
    assert (run.cost, run.int8_mac_share) == (pytest.approx((macs * 32 + traffic) / (macs * 64 + traffic)), 1)
    layers = json.loads((tmp_path / "out/encodings.json").read_text())["schemes"]["s"]["layers"]
    assert {"dtype": "int4", "block_size": 16, "scales": 96}.items() <= layers["first"]["constants"]["w1"].items()


def as_bf16(values):
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_bf16_rounds_constants_and_every_result(tmp_path):
    model, data = model_and_data(tmp_path)
    w1, b, w2 = (as_bf16(onnx.numpy_helper.to_array(one)) for one in onnx.load(model).graph.initializer)
    expected = as_bf16(np.maximum(as_bf16(as_bf16(as_bf16(data["x"]) @ w1) + b), 0) @ w2)
    run = run_scheme(model, data, precision="bf16")
    assert run.outputs[0].sqnr_db == pytest.approx(sqnr(reference_outputs(model, data)[0], expected), abs=0.05)
    assert (run.outputs[0].dtype, run.weight_bytes) == ("bfloat16", 2 * (w1.size + b.size + w2.size))


@pytest.mark.parametrize(
    ("scheme", "kind"), [*((name, "mlp") for name in SCHEMES if "corrected" not in name), ("w4a8, corrected", "cnn")]
)
def test_plain_onnxruntime_and_the_import_give_the_figures_of_the_export(tmp_path, scheme, kind):
    model, data = model_and_data(tmp_path, kind)
    config = config_for(model, data, {"s": SCHEMES[scheme]})
    run, result = quantscope.evaluate(config).runs["s"], quantscope.export(config, output=tmp_path / "out")
    (file,), figure = result.files, pytest.approx(run.outputs[0].sqnr_db, abs=0.1)
    assert not result.warnings
    assert sqnr(reference_outputs(model, data)[0], ort.InferenceSession(file).run(None, data)[0]) == figure
    types = {tensor.data_type for tensor in onnx.load(file).graph.initializer}
    assert (onnx.TensorProto.INT4 in types, onnx.TensorProto.BFLOAT16 in types) == ("w4" in scheme, scheme == "bf16")
    if scheme != "bf16":
        as_model = config_for(file, data, {"s": {"encodings": "model"}}, baseline=str(model))
        for again in (run_scheme(model, data, encodings=str(file)), quantscope.evaluate(as_model).runs["s"]):
            assert (again.outputs[0].sqnr_db, again.outputs[0].precision) == (figure, run.outputs[0].precision)


@pytest.mark.parametrize("scheme", ["w4a8 in blocks", "bf16"])
def test_sensitivity_of_one_layer_is_its_own_error(tmp_path, scheme):
    model = save_model(tmp_path, "g (float[N, 40] x) => (y) { [fc] y = MatMul(x, w) }", w=normal(40, 6))
    schemes = {"s": SCHEMES[scheme] | {"layers": [{"match": "x", "precision": "fp32"}]}}
    config = config_for(model, {"x": normal(8, 40, seed=1)}, schemes)
    (layer,) = (one for one in quantscope.sensitivity(config, exhaustive=True).layers if one.name == "fc")
    assert layer.sqnr_db == pytest.approx(quantscope.evaluate(config).runs["s"].outputs[0].sqnr_db, abs=0.05)


def test_tvm_rounds_to_bf16_as_ml_dtypes_does(tmp_path):
    ties = (np.arange(2**16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    values = ties.view(np.float32).reshape(1, -1)
    path = save_model(tmp_path, f"g (float[1, {values.size}] x) => (y) {{ y = Neg(x) }}")
    with (
        closing(TvmEngine(plan_of(path, np.ones_like(values)[None], precision="bf16"))) as engine,
        np.errstate(all="ignore"),
    ):
        np.testing.assert_array_equal(engine.run({"x": values}, False).tensors["y"].codes, -as_bf16(values))


def test_the_tvm_engine_agrees(tmp_path):
    model, data = model_and_data(tmp_path)
    rules = [{"match": "second", "block_size": False}]
    schemes = {"w4": {"precision": "w4a8", "block_size": 16, "layers": rules}, "bf16": SCHEMES["bf16"]}
    runs = [quantscope.evaluate(config_for(model, data, schemes, engine=one)).runs for one in ("tvm", "onnxruntime")]
    for name in schemes:
        assert runs[0][name].outputs[0].sqnr_db == pytest.approx(runs[1][name].outputs[0].sqnr_db, abs=0.05)
    assert [rows_of(runs[0]["w4"])[name].arithmetic for name in ("first", "second")] == ["simulated", "integer"]


@pytest.mark.parametrize(
    ("scheme", "target", "message"),
    [
        ({"precision": "w4a8"}, "tidl", "target tidl has no w4a8.*int8"),
        ({"precision": "w4a16", "per_channel": False}, "qnn-htp", "only with a scale for each channel"),
        ({"precision": "bf16"}, "rknn", "target rknn has no bf16"),
        ({"precision": "int8", "block_size": 8}, "litert", "target litert has no weight scales for blocks"),
        ({"precision": "int8", "block_size": 8, "per_channel": False}, "generic", "Remove one"),
        ({"precision": "int8", "block_size": True}, "generic", "number of input channels"),
        ({"precision": "int8", "activations": "int4"}, "generic", "int4"),
    ],
)
def test_refusals(tmp_path, scheme, target, message):
    with pytest.raises(InputError, match=message):
        quantscope.evaluate(config_for(*model_and_data(tmp_path), {"s": scheme}, target=target))


@pytest.mark.parametrize(
    ("scheme", "to", "message"),
    [
        (SCHEMES["w4a8"], "tidl", "cannot hold int4"),
        ({"precision": "int8", "weight_rounding": "gptq"}, "tidl", "GPTQ codes"),
        (SCHEMES["bf16"], "aimet", "cannot hold bf16"),
        (SCHEMES["int8 in blocks"], "aimet", "cannot hold block_size"),
    ],
)
def test_an_exporter_refuses_what_it_cannot_hold(tmp_path, scheme, to, message):
    with pytest.raises(InputError, match=message):
        quantscope.export(config_for(*model_and_data(tmp_path), {"s": scheme}), to=to, output=tmp_path / "out")
