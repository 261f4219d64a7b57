"""Errors that no layer's figure shows must not get the answer `quantization`."""

import numpy as np
import onnx
import pytest
from boards import IMAGES, blamed, cnn, judge, matches, numbered, run_board, save_dump, save_inputs, weights_of
from tiny import normal, reference_outputs, save_model, sqnr
from typer.testing import CliRunner

import quantscope
from quantscope.cli import app
from quantscope.device.gaps import _is_worse_later
from quantscope.results import Row

ATTENTION = ("q", "k", "s", "a", "p", "y")


def attention(folder, change_mask, rename, tensors=ATTENTION):
    text = """m (float[N, 8, 16] x, float[N, 1, 8] keep) => (float[N, 8, 16] y) {
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        kt = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, kt)
        hidden = Sub(one, keep)
        mask = Mul(hidden, huge)
        [masking] a = Add(s, mask)
        p = Softmax<axis = -1>(a)
        y = MatMul(p, x)
    }"""
    weights = {"wq": normal(16, 16, seed=1, scale=0.15), "wk": normal(16, 16, seed=2, scale=0.15)}
    model = save_model(folder, text, **weights, one=np.float32(1), huge=np.float32(-1e4))
    samples, keep = normal(3, 8, 16, seed=4), np.tile(np.arange(8) < 5, (3, 1, 1)).astype(np.float32)
    dump = run_board(model, {"x": samples, "keep": keep}, tensors, bits=16, faults={"mask": change_mask})
    trace = save_dump(folder / "dump", rename(dump))
    return quantscope.compare(model, trace, inputs=save_inputs(model, samples, keep=keep)).runs["device"]


@pytest.mark.parametrize("rename", [dict, numbered])
def test_a_mask_that_is_not_applied_is_a_fault(tmp_path, rename):
    run = attention(tmp_path, np.zeros_like, rename)
    assert blamed(run) == [("device_fault", "masking")]
    assert "does not mask" in run.findings[0].message


@pytest.mark.parametrize("lowest", [-1e4, -20])
@pytest.mark.parametrize("tensors", [ATTENTION, (*ATTENTION, "mask")])
def test_scores_before_and_after_a_mask_are_told_apart(tmp_path, lowest, tensors):
    run = attention(tmp_path, lambda mask: np.maximum(mask, lowest), numbered, tensors)
    assert (run.findings, run.trace.cause) == ([], "quantization")
    assert list(matches(run).values()) == list(ATTENTION)


def test_a_fault_on_samples_that_are_not_judged_is_not_ruled_out(tmp_path):
    def spoil_the_last(values):
        values[33:] = 0
        return values

    model, samples = cnn(tmp_path), normal(36, 3, 12, 12, seed=3)
    run = judge(model, run_board(model, samples, faults={"r2": spoil_the_last}), samples)
    assert run.trace.cause == "unknown"
    assert "first 32 of 36 samples" in run.trace.answer

    command = ["compare", model, tmp_path / "dump", "--inputs", tmp_path / "inputs.npz", "-o", tmp_path / "out"]
    results = [
        CliRunner().invoke(app, [*map(str, command), "--fail-on-findings", "--samples", count])
        for count in ("all", "0")
    ]
    assert [result.exit_code for result in results] == [1, 2]
    assert "conv2" in results[0].stdout


@pytest.mark.parametrize(("pick", "cause"), [(np.argmax, "quantization"), (np.argmin, "unknown")])
def test_an_integer_output_must_follow_from_the_device_s_tensors(tmp_path, pick, cause):
    text = "m (float[N, 16] x) => (int64[N, 1] best) { y = MatMul(x, w)  best = ArgMax<axis = 1>(y) }"
    model, samples = save_model(tmp_path, text, w=normal(16, 16)), normal(8, 16, seed=5)
    dump = run_board(model, samples, ("y",))
    assert judge(model, dump | {"best": (pick(dump["y"][0], 1, keepdims=True), None)}, samples).trace.cause == cause


@pytest.mark.parametrize(("sign", "cause"), [(-1, "quantization"), (1, "unknown")])
def test_an_output_of_top_k_must_follow_from_the_device_s_tensors(tmp_path, sign, cause):
    text = "m (float[N, 16] x) => (float[N, 3] top) { y = MatMul(x, w)  top, places = TopK(y, k) }"
    model, samples = save_model(tmp_path, text, w=normal(16, 16), k=np.array([3])), normal(8, 16, seed=5)
    scores = samples @ normal(16, 16)
    dump = {"y": (scores, None), "top": (sign * np.sort(sign * scores)[:, :3], None)}
    assert judge(model, dump, samples).trace.cause == cause


def test_a_layer_s_tensor_that_cannot_be_read_is_not_vouched_for(tmp_path):
    model = cnn(tmp_path)
    dump = numbered(run_board(model, IMAGES))
    np.savez(tmp_path / "dump.npz", **{name: np.multiply(*held) for name, held in dump.items()} | {"t2": dump["t2"][0]})
    run = quantscope.compare(model, tmp_path / "dump.npz", inputs=save_inputs(model)).runs["device"]
    assert run.trace.cause == "unknown"
    assert "t2 match no layer" in run.trace.answer


def test_nan_that_the_reference_has_too_is_no_agreement(tmp_path):
    model = cnn(tmp_path)
    dump = run_board(model, IMAGES, bits=None)
    dump["y"][0][1, :4] = np.nan
    source = {"path": str(save_dump(tmp_path / "dump", dump)), "inputs": str(save_inputs(model))}
    signoff = {"runs": ["board"], "rules": [{"outputs": "*", "min_sqnr_db": 20}]}
    traces = {"pc": source, "board": source | {"reference": "pc"}}
    report = quantscope.evaluate({"model": str(model), "traces": traces, "signoff": signoff})
    assert (report.verdict, blamed(report.runs["board"])) == ("fail", [("nonfinite", "fc")])
    assert report.runs["board"].outputs[0].nonfinite_values == 4


def test_a_gain_in_a_model_output_is_never_divided_out(tmp_path):
    model, gains = cnn(tmp_path), np.geomspace(0.4, 2.5, 10, dtype=np.float32)
    proto, old = onnx.load(model), weights_of(model)
    proto.graph.output.append(onnx.helper.make_tensor_value_info("r1", onnx.TensorProto.FLOAT, ["N", 10, 12, 12]))
    onnx.save(proto, model)
    outputs, inputs = gains[:, None, None, None], gains[:, None, None]
    weights = {"w1": old["w1"] * outputs, "b1": old["b1"] * gains, "w2": old["w2"] / inputs}
    weights |= {"w3": old["w3"] * outputs, "b3": old["b3"] * gains, "w4": old["w4"] / inputs}
    run = judge(model, dump := run_board(model, IMAGES, weights=weights))
    expected = sqnr(reference_outputs(model, {"x": IMAGES})[1], np.multiply(*dump["r1"]))
    assert run.outputs[1].sqnr_db == pytest.approx(expected, abs=0.01)
    assert blamed(run)[0] == ("device_fault", "conv1")


@pytest.mark.parametrize(("expected", "later", "is_worse"), [(None, 24, True), (25, 24, False), (25, 20, True)])
def test_later_samples_may_be_as_bad_as_the_scheme_predicts(expected, later, is_worse):
    output = Row.model_construct(sqnr_db=later, expected_sqnr_db=expected)
    assert _is_worse_later(output, Row.model_construct(sqnr_db=30)) == is_worse


def test_indices_that_go_wrong_after_the_judged_samples_are_not_cleared(tmp_path):
    text = "g (float[N, 40] x) => (int64[N] k) { [tanh] t = Tanh(x) [pick] k = ArgMax<axis = 1, keepdims = 0>(t) }"
    model, samples = save_model(tmp_path, text), normal(6, 40)
    picked = samples.argmax(1) + (np.arange(6) >= 2)
    trace = save_dump(tmp_path / "dump", {"t": (np.tanh(samples), None), "k": (picked, None)})
    run = quantscope.compare(model, trace, inputs=save_inputs(model, samples), samples=2).runs["device"]
    assert run.trace.cause == "unknown" and "many values of k are wrong" in run.trace.answer


def test_values_beyond_float32_are_not_cleared(tmp_path):
    model = cnn(tmp_path)
    dump = run_board(model, IMAGES, bits=None)
    assert judge(model, dump | {"y": (dump["y"][0].astype("f8") * 1e300, None)}).trace.cause != "quantization"
