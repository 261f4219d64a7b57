import json

import numpy as np
import onnx
import pytest
from boards import CNN_TENSORS, IMAGES, blamed, cnn, judge, numbered, run_board, weights_of
from tiny import normal, reference_outputs, save_model


@pytest.fixture
def model(tmp_path):
    return cnn(tmp_path)


def swap(values):
    return values[:, [0, 1, 7, 3, 4, 5, 6, 2, 8, 9]]


def spoil_right_edge(values):
    values[..., -1] *= 0.5
    return values


def spoil_one_channel(values):
    values[:, 4] += normal(*values[:, 4].shape, scale=0.3)
    return values


def spoil_last_sample(values):
    values[-1] += normal(*values[-1].shape, scale=0.3)
    return values


@pytest.mark.parametrize("rename", [dict, numbered])
@pytest.mark.parametrize(
    ("fault", "layer", "symptom"),
    [
        ({"pads": {"conv3": [0, 0, 2, 2]}}, "conv3", "moved by [-1, -1]"),
        ({"pads": {"conv1": [2, 1, 0, 1]}}, "conv1", "moved by [1, 0]"),
        ({"faults": {"c": swap}}, "conv3", "2 holds 7, 7 holds 2"),
        ({"faults": {"r1": swap}}, "conv1", "2 holds 7, 7 holds 2"),
        ({"weights": {"b2": np.zeros(10, np.float32)}}, "conv2", "without its bias"),
        ({"faults": {"r3": lambda values: 2 * values}}, "add", "are 2 times"),
        ({"faults": {"r4": lambda values: 0.9 * values}}, "conv4", "are 0.9"),
        ({"faults": {"c": spoil_right_edge}}, "conv3", "Only its border is wrong"),
        ({"faults": {"c": spoil_one_channel}}, "conv3", "1 of 10 channels: 4"),
        ({"faults": {"c": spoil_last_sample}}, "conv3", "sample(s) 2"),
    ],
)
def test_a_fault_is_blamed_once_and_described(model, fault, layer, symptom, rename):
    run = judge(model, rename(run_board(model, IMAGES, **fault)))
    assert blamed(run) == [("device_fault", layer)]
    assert symptom in run.findings[0].message
    assert run.trace.cause == "device"


@pytest.mark.parametrize("factor", [None, 2])
def test_a_tensor_that_is_only_dumped_wrong_does_not_put_blame_on_its_readers(model, factor):
    dump = run_board(model, IMAGES)
    codes, scale = dump["r2"]
    run = judge(model, dump | {"r2": (codes, scale * factor) if factor else (swap(codes), scale)})
    assert blamed(run) == [("device_fault", "conv2")]
    assert "Later layers computed as if it were right" in run.findings[0].message


def test_two_faults_are_both_found(model):
    run = judge(model, run_board(model, IMAGES, faults={"r2": swap, "c": swap}))
    assert blamed(run) == [("device_fault", "conv2"), ("device_fault", "conv3")]


GAINS = np.geomspace(0.4, 2.5, 10, dtype=np.float32)


def equalized(model):
    weights = weights_of(model)
    gains = GAINS[:, None, None]
    return {"w2": weights["w2"] * gains[..., None], "b2": weights["b2"] * GAINS, "w3": weights["w3"] / gains}


@pytest.mark.parametrize("rename", [dict, numbered])
def test_a_gain_that_the_next_layer_undoes_is_no_fault(model, rename):
    run = judge(model, rename(run_board(model, IMAGES, weights=equalized(model))))
    assert (run.findings, run.trace.rescaled_layers) == ([], ["conv2"])
    assert run.layers[1].sqnr_db > 25


def test_a_gain_that_is_not_undone_is_a_fault_and_stays_in_the_figures(model):
    run = judge(model, run_board(model, IMAGES, faults={"r2": lambda values: values * GAINS[:, None, None]}))
    assert (blamed(run), run.trace.rescaled_layers) == ([("device_fault", "conv2")], [])
    assert run.layers[1].sqnr_db < 10


def test_a_fault_after_an_equalized_layer_is_not_put_on_that_layer(model):
    run = judge(model, run_board(model, IMAGES, weights=equalized(model), pads={"conv3": [0, 0, 2, 2]}))
    assert blamed(run) == [("device_fault", "conv3")]


def test_clipped_weights_are_no_fault(tmp_path):
    weights = normal(64, 64, scale=0.1)
    weights[3, 5] = 2
    model = save_model(
        tmp_path, "m (float[N, 8, 64] x) => (float[N, 8, 64] y) { h = Tanh(x)  y = MatMul(h, w) }", w=weights
    )
    samples = normal(2, 8, 64, seed=1)
    run = judge(model, run_board(model, samples, ("h", "y"), weights={"w": weights.clip(-0.4, 0.4)}), samples)
    assert not run.findings
    assert any("clipped weights" in note for note in run.notes)


def test_saturation_is_the_quantization_s_doing(tmp_path):
    model = save_model(tmp_path, "m (float[N, 256] x) => (float[N, 256] y) { [exp] y = Exp(x) }")
    samples = normal(2, 256)
    run = judge(model, {"y": (np.rint(np.exp(samples) / 0.03).clip(0, 127).astype(np.int8), 0.03)}, samples)
    assert run.layers[0].local_sqnr_db < 10
    assert (run.findings, run.trace.cause) == ([], "quantization")
    assert "out of range" in run.trace.answer


@pytest.mark.parametrize("tensors", [CNN_TENSORS, ("y",)])
def test_dequantized_floats_are_judged_as_the_integers_that_they_were(model, tensors):
    dump = run_board(model, IMAGES)
    assert not judge(model, {name: (np.multiply(*dump[name]), None) for name in tensors}).findings


def per_tensor(values):
    scale = np.abs(values).max() / 127
    return np.rint(values / scale) * scale


def to_bfloat16(values):
    return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize(("rounding", "is_known"), [(per_tensor, True), (lambda one: np.round(one, 2), False)])
def test_floats_from_rounded_weights_are_cleared_only_if_a_rounding_reproduces_them(model, rounding, is_known):
    rounded = {name: rounding(values) for name, values in weights_of(model).items() if name.startswith("w")}
    run = judge(model, run_board(model, IMAGES, bits=None, weights=rounded))
    assert (run.trace.cause == "quantization", bool(run.findings)) == (is_known, not is_known)
    assert any("rounded weights" in note for note in run.notes) == is_known


def test_a_bfloat16_device_is_held_to_that_precision(model):
    weights = {name: to_bfloat16(values) for name, values in weights_of(model).items()}
    dump = run_board(model, IMAGES, bits=None, weights=weights, faults=dict.fromkeys(CNN_TENSORS, to_bfloat16))
    assert judge(model, dump).trace.cause == "quantization"


def test_a_float_trace_is_held_to_a_float_s_precision(model):
    run = judge(model, run_board(model, IMAGES, bits=None, faults={"c": lambda values: np.round(values, 1)}))
    assert not run.findings  # on a grid, so quantized
    noisy = run_board(model, IMAGES, bits=None, faults={"c": lambda values: values + normal(*values.shape, scale=0.02)})
    assert blamed(judge(model, noisy)) == [("device_fault", "conv3")]


@pytest.mark.parametrize("rename", [dict, numbered])
@pytest.mark.parametrize(
    ("fed", "hint"),
    [
        (IMAGES[:, ::-1], "BGR"),
        (IMAGES * 0.25 + 0.5, "check mean, std"),
        (IMAGES * 255, "check mean, std"),
        (IMAGES.transpose(0, 2, 3, 1).reshape(IMAGES.shape), "NHWC"),
        (IMAGES[[1, 0, 2]], "check their order"),
        (normal(*IMAGES.shape, seed=7), "other samples"),
    ],
)
def test_wrong_inputs_are_one_finding(model, fed, hint, rename):
    run = judge(model, rename(run_board(model, np.ascontiguousarray(fed))))
    assert blamed(run) == [("input_mismatch", "conv1")]
    assert hint in run.findings[0].message
    assert (len(run.layers), run.trace.cause) == (len(CNN_TENSORS), "inputs")


def test_a_dumped_input_shows_the_slip_itself(model):
    fed = IMAGES * np.float32(0.5) + np.float32(0.25)
    run = judge(model, {"x": (fed, None)} | run_board(model, fed))
    assert blamed(run) == [("input_mismatch", "x")]
    assert "[0.5, 0.5, 0.5] + [0.25, 0.25, 0.25]" in run.findings[0].message


@pytest.mark.parametrize("rename", [dict, numbered])
def test_nan_is_located_and_counted(model, rename):
    def poison(values):
        values[1, 2, 3, 4:6] = np.nan
        return values

    run = judge(model, rename(run_board(model, IMAGES, bits=None, faults={"c": poison})))
    assert blamed(run) == [("nonfinite", "conv3")]
    assert "holds 2 NaN" in run.findings[0].message
    assert "at [0, 2, 3, 4] on sample 1" in run.findings[0].message
    assert (run.layers[2].status, run.layers[2].sqnr_db, run.layers[2].nonfinite_values) == ("nonfinite", None, 2)


def test_the_reproducer_runs_alone_and_goes_when_the_fault_does(model, tmp_path):
    dump = run_board(model, IMAGES[:1], faults={"c": swap})
    run = judge(model, dump, IMAGES[:1], output=tmp_path / "out")
    folder = tmp_path / "out" / run.trace.reproducers["conv3"]
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert [node.name for node in onnx.load(folder / "model.onnx").graph.node] == ["conv3"]
    inputs, expected, device, codes = (
        np.load(folder / f"{name}.npz") for name in ("inputs", "expected", "device", "codes")
    )
    np.testing.assert_allclose(inputs["r2"], np.multiply(*dump["r2"]), rtol=1e-6)
    np.testing.assert_allclose(reference_outputs(folder / "model.onnx", dict(inputs))[0], expected["c"], atol=1e-5)
    np.testing.assert_allclose(device["c"], swap(expected["c"]), atol=0.1)
    np.testing.assert_array_equal(codes["c"], dump["c"][0])
    assert json.loads((folder / "fault.json").read_text())["tensors"]["c"]["scale"] == pytest.approx(dump["c"][1])

    judge(model, run_board(model, IMAGES[:1]), IMAGES[:1], output=tmp_path / "out")
    assert not folder.exists()


def test_a_stale_first_tensor_is_not_taken_for_folded_preprocessing(model):
    stale = run_board(model, normal(*IMAGES.shape, seed=7))["r1"]
    run = judge(model, run_board(model, IMAGES) | {"r1": stale})
    assert blamed(run) == [("device_fault", "conv1")]
    assert "a stale file" in run.findings[0].message


def test_garbage_in_the_only_tensor_is_not_put_on_the_inputs_alone(model):
    run = judge(model, {"y": (normal(3, 10), None)})
    assert "or miscomputes" in run.trace.answer


@pytest.mark.parametrize(("pads", "shift"), [([0, 0, 2, 2], [-1, -1]), ([2, 1, 0, 1], [1, 0])])
def test_a_strided_first_layer_that_pads_on_one_side_is_the_device_s_fault(tmp_path, pads, shift):
    text = """m (float[N, 3, 32, 32] x) => (float[N, 8, 16, 16] y) {
        [stem] y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
    }"""
    model, samples = save_model(tmp_path, text, w=normal(8, 3, 3, 3)), normal(2, 3, 32, 32, seed=1)
    run = judge(model, run_board(model, samples, ("y",), pads={"stem": pads}), samples)
    assert blamed(run) == [("device_fault", "stem")]
    assert f"input moved by {shift}" in run.findings[0].message


@pytest.mark.parametrize("is_spread", [True, False])
def test_a_bias_correction_does_not_excuse_one_wrong_logit(tmp_path, is_spread):
    text = "m (float[N, 64] x) => (float[N, 500] y) { h = Tanh(x)  [fc] y = Gemm(h, w, b) }"
    weights, bias, samples = normal(64, 500, scale=0.1), normal(500, seed=1), normal(1, 64, seed=2)
    model = save_model(tmp_path, text, w=weights, b=bias)
    codes = np.rint(np.tanh(samples) * 4).astype(np.int8)
    inherited = (codes / 4 - np.tanh(samples)) @ weights
    # Both have the power of the inherited error.
    offsets = inherited[:, ::-1] if is_spread else np.linalg.norm(inherited) * (np.arange(500) == 7)
    logits = codes / 4 @ weights + bias + offsets
    run = judge(model, {"h": (codes, 1 / 4), "y": (np.rint(logits / 2e-4).astype(np.int16), 2e-4)}, samples)
    assert blamed(run) == ([] if is_spread else [("device_fault", "fc")])
    assert any("a corrected bias" in note for note in run.notes) == is_spread


@pytest.mark.parametrize("is_swapped", [True, False])
def test_swapped_channels_show_though_an_outlier_leaves_them_few_codes(tmp_path, is_swapped):
    model = save_model(tmp_path, "m (float[N, 64, 32] x) => (float[N, 64, 32] y) { [scale] y = Mul(x, k) }", k=0.7)
    samples = normal(1, 64, 32)
    samples[0, 0, 0] = 150
    codes = np.rint(samples * 0.7).astype(np.int8)
    if is_swapped:
        codes[..., [3, 9]] = codes[..., [9, 3]]
    run = judge(model, {"x": (samples, None), "y": (codes, 1.0)}, samples)
    assert blamed(run) == [("device_fault", "scale")] * is_swapped
    assert all("3 and 9" in finding.message for finding in run.findings)


def test_a_bias_correction_does_not_excuse_a_wrong_scale(tmp_path):
    text = "m (float[N, 64] x) => (float[N, 500] y) { h = Tanh(x)  [fc] y = Gemm(h, w, b) }"
    weights, bias, samples = normal(64, 500, scale=0.1), normal(500, seed=1, scale=0.1), normal(1, 64, seed=2)
    model = save_model(tmp_path, text, w=weights, b=bias)
    codes = np.rint(np.tanh(samples) * 2).astype(np.int8)
    logits = 0.8 * (codes / 2 @ weights + bias)
    run = judge(model, {"h": (codes, 1 / 2), "y": (np.rint(logits / 2e-4).astype(np.int16), 2e-4)}, samples)
    assert blamed(run) == [("device_fault", "fc")]


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (0.8, [("device_fault", "conv3")])])
def test_a_wrong_scale_shows_where_equalized_branches_join(model, factor, expected):
    old, outputs, inputs = weights_of(model), GAINS[:, None, None, None], GAINS[:, None, None]
    weights = {"w1": old["w1"] * outputs, "b1": old["b1"] * GAINS, "w2": old["w2"] / inputs}
    weights |= {"w3": old["w3"] * outputs, "b3": old["b3"] * GAINS, "w4": old["w4"] / inputs}
    run = judge(model, run_board(model, IMAGES, weights=weights, faults={"c": lambda values: values * factor}))
    assert blamed(run) == expected
