"""Each planted fault is named once, where it starts, and its fix repairs it in a whole new evaluation."""

import faults
import numpy as np
import pytest
import yaml
from diagnosing import diagnose, evaluate, fixed, output_db, profile
from tiny import config_for, normal, run_scheme, save_model, small_cnn

import quantscope


@pytest.mark.parametrize("form", faults.MASKS)
def test_a_mask_is_clamped_at_no_cost(tmp_path, form):
    before, after = diagnose(*faults.attention(tmp_path, form), "mask_constant", "join")
    assert output_db(before) < 20 < output_db(after)
    assert after.cost == 1


@pytest.mark.parametrize(("form", "precision"), [("float32 minimum", "fp16"), ("filled", "int16")])
def test_a_mask_harms_wider_precisions_too(tmp_path, form, precision):
    _, after = diagnose(*faults.attention(tmp_path, form), "mask_constant", "join", {"precision": precision})
    assert output_db(after) > 50


@pytest.mark.parametrize(("form", "precision"), [("float32 minimum", "amp"), ("filled with -inf", "fp16")])
def test_a_mask_that_floats_can_hold_is_no_fault(tmp_path, form, precision):
    assert not run_scheme(*faults.attention(tmp_path, form), precision=precision).findings


@pytest.mark.parametrize("form", faults.HEADS)
def test_scores_beside_pixels_share_a_scale(tmp_path, form):
    before, after = diagnose(*faults.detector(tmp_path, form), "shared_scale", "join")
    joined = [next(row for row in run.layers if row.name == "join") for run in (before, after)]
    assert output_db(before) > 35
    assert joined[0].worst_channel_sqnr_db < 5 < 25 < joined[1].worst_channel_sqnr_db
    assert after.int8_mac_share == 1


def test_a_fix_uses_only_what_the_target_has(tmp_path):
    target = profile(tmp_path, precisions=["int8", "fp16"])
    before, _ = diagnose(*faults.detector(tmp_path, "channels first"), "shared_scale", "join", target=target)
    assert before.findings[0].fix == {"layers": [{"match": "join", "precision": "fp16"}]}


def test_a_fault_that_the_target_cannot_fix_is_still_named(tmp_path):
    model, data = faults.detector(tmp_path, "channels first")
    run = evaluate(config_for(model, data, target=profile(tmp_path, precisions=["int8"])), {"precision": "int8"})
    assert [(found.kind, found.layer, found.fix) for found in run.findings] == [("shared_scale", "join", None)]


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("form", ["relu", "relu6", "pooled", "dense"])
def test_imbalanced_channels_are_equalized(tmp_path, form, per_channel):
    scheme = {"per_channel": per_channel}
    before, after = diagnose(*faults.imbalanced(tmp_path, form), "channel_imbalance", "first", scheme)
    assert output_db(before) < 12 < 25 < output_db(after)
    assert after.cost == 1


def test_imbalance_that_cannot_be_folded_gets_more_bits(tmp_path):
    before, after = diagnose(*faults.imbalanced(tmp_path, "unfoldable"), "channel_imbalance", "first")
    assert output_db(before) < 12 < 25 < output_db(after)


def test_imbalanced_weights_get_a_scale_for_each_channel(tmp_path):
    scheme = {"precision": "w8a16", "per_channel": False}
    before, after = diagnose(*faults.imbalanced_weights(tmp_path), "channel_imbalance", "first", scheme)
    assert output_db(before) < 20 < 35 < output_db(after)
    assert after.cost == before.cost


def test_outlier_channels_are_smoothed(tmp_path):
    before, after = diagnose(*faults.outliers(tmp_path, "channels"), "outliers", "first")
    assert before.findings[0].fix == {"smooth": 0.5}
    assert output_db(before) < 12 < 22 < output_db(after)


@pytest.mark.parametrize("form", ["token", "spikes"])
def test_rare_values_are_blamed_where_they_enter(tmp_path, form):
    before, after = diagnose(*faults.outliers(tmp_path, form), "outliers", "x")
    assert output_db(before) < 12 < 25 < output_db(after)


def test_outliers_cannot_hide_their_damage_by_dominating_the_output(tmp_path):
    before, after = diagnose(*faults.outliers(tmp_path, "token in the output"), "outliers", "x")
    assert output_db(before) > 25
    assert before.outputs[0].within_tolerance_pct < 20 < 80 < after.outputs[0].within_tolerance_pct


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("change", [lambda x: x / 5, np.abs], ids=["quiet", "one-sided"])
def test_unrepresentative_calibration_clips_at_the_input(tmp_path, change, precision):
    data = faults.images(3)
    np.savez(other := tmp_path / "other.npz", x=change(data["x"]) * (1 if precision == "int8" else 0.3))
    sets = {"eval": {"arrays": str(tmp_path / "data.npz")}, "calibration": {"arrays": str(other)}}
    config, scheme = config_for(small_cnn(tmp_path), data) | {"data": sets}, {"precision": precision}
    before = evaluate(config, scheme)
    assert [(found.kind, found.layer) for found in before.findings] == [
        ("calibration_mismatch", "x"),
        ("clipping", "x"),
    ]
    after = fixed(config, scheme, before, before.findings[1])
    assert output_db(before) < 15 < 25 < output_db(after)


@pytest.mark.parametrize(
    ("scheme", "layer"),
    [
        ({"calibration": {"percentile": 85}}, "x"),
        ({"layers": [{"match": "conv2", "range": [-0.2, 0.2]}]}, "conv2"),
        ({"layers": [{"match": "add", "calibration": {"percentile": 80}}]}, "add"),
    ],
)
def test_a_range_that_the_scheme_narrowed_clips(tmp_path, scheme, layer):
    before, after = diagnose(small_cnn(tmp_path), faults.images(3), "clipping", layer, scheme)
    assert output_db(before) < 15 < 25 < output_db(after)


@pytest.mark.parametrize(("form", "precision"), [*((form, "fp16") for form in faults.OVERFLOWS), ("scores", "amp")])
def test_fp16_overflow_is_blamed_on_the_first_large_result(tmp_path, form, precision):
    _, after = diagnose(*faults.overflowing(tmp_path, form), "fp16_overflow", "first", {"precision": precision})
    assert output_db(after) > 40
    assert all(row.status != "nonfinite" for row in after.layers)


def test_an_overflow_on_a_sample_that_was_not_compared_is_tracked_down(tmp_path):
    model, data = faults.overflowing(tmp_path, "rms norm")
    data["x"][np.random.RandomState(0).permutation(faults.SAMPLES)[:-1]] /= 100
    before, after = diagnose(model, data, "fp16_overflow", "first", {"precision": "fp16"}, compare={"samples": 4})
    assert output_db(before) < 20 < 50 < output_db(after)


def test_an_overflow_that_changes_no_output_is_a_warning(tmp_path):
    text = """sigmoid (float[N, 12, 16] x) => (float[] y) {
        h = Mul(x, six)  [exp] e = Exp(h)  d = Add(e, one)  y = Reciprocal(d)
    }"""
    model = save_model(tmp_path, text, six=6.0, one=1.0)
    before, _ = diagnose(model, faults.tokens(), "fp16_overflow", "exp", {"precision": "fp16"}, "warning")
    assert output_db(before) > 50


@pytest.mark.parametrize("form", ["log", "division"])
def test_a_value_rounded_to_zero_makes_a_result_nonfinite(tmp_path, form):
    _, after = diagnose(*faults.undefined(tmp_path, form), "nonfinite", "first")
    assert all(row.status != "nonfinite" for row in after.layers)
    assert output_db(after) > 25


def test_a_bias_beyond_int32_is_one_warning(tmp_path):
    text = (
        "two (float[N, 12, 16] x) => (float[] y) { [a] m = MatMul(x, w) h = Add(m, b) n = MatMul(h, w) y = Add(n, b) }"
    )
    weight = faults.dense(1) * np.float32([1e-9] * 2 + [1] * 14)
    model = save_model(tmp_path, text, w=weight, b=np.ones(16, np.float32))
    before, _ = diagnose(model, faults.tokens(), "bias_overflow", "a", None, "warning")
    assert before.findings[0].message.startswith("2 weight scale(s) here and 2 in other layers")


@pytest.mark.parametrize(("engine", "severity"), [("onnxruntime", "warning"), ("tvm", "error")])
def test_sums_beyond_the_accumulator(tmp_path, engine, severity):
    """256 products of about 30,000 x 32,767 need 39 bits with the sign, and 31 with 8-bit weights."""
    model = save_model(
        tmp_path, "m (float[N, 256] x) => (float[] y) { [sum] y = MatMul(x, w) }", w=np.ones((256, 4), "f4")
    )
    data = {"x": np.random.default_rng(0).uniform(0.8, 1, (8, 256)).astype(np.float32)}
    target = profile(tmp_path, precisions=["w8a16", "int16"], arithmetic={"wide": {"accumulator_bits": 32}})
    keys = {"target": target, "engine": engine}
    before, after = diagnose(model, data, "accumulator_overflow", "sum", {"precision": "int16"}, severity, **keys)
    assert before.findings[0].message.startswith("Its sums need 39 bits, and the accumulator has 32")
    assert output_db(after) > 60


def test_one_fault_does_not_hide_another(tmp_path):
    text = """both (float[N, 12, 16] x) => (float[] y) {
        [first] a = MatMul(x, w1)  r = Relu(a)  s = MatMul(r, w2)
        [join] m = Add(s, causal)  p = Softmax<axis = -1>(m)  y = MatMul(p, w3)
    }"""
    sizes = np.geomspace(1, 1e-3, 16).astype(np.float32)
    weights = {"w1": faults.dense(1) * sizes, "w2": faults.dense(2, 16, 12) * 2 / sizes[:, None], "w3": normal(12, 8)}
    model = save_model(tmp_path, text, causal=np.triu(np.full((12, 12), -1e9, np.float32), 1), **weights)
    findings = run_scheme(model, faults.tokens()).findings
    assert {(found.kind, found.layer) for found in findings} == {
        ("mask_constant", "join"),
        ("channel_imbalance", "first"),
    }
    assert output_db(run_scheme(model, faults.tokens(), **findings[0].fix, **findings[1].fix)) > 22


def test_quiet_channels_that_nothing_depends_on_are_no_fault(tmp_path):
    """The output's noise, from a coarse range of its own, is not theirs."""
    text = "cnn (float[N, 8, 8, 8] x) => (float[] y) { a = Conv(x, w1)  r = Relu(a)  [last] y = Conv(r, w2) }"
    sizes = np.float32([1] * 4 + [1e-3] * 4).reshape(8, 1, 1, 1)
    model = save_model(tmp_path, text, w1=faults.pointwise(1) * sizes, w2=faults.pointwise(2))
    run = run_scheme(model, faults.images(), layers=[{"match": "last", "range": [-15, 15]}])
    assert output_db(run) < 25
    assert not run.findings


@pytest.mark.parametrize("precision", ["int8", "w8a16", "int16", "fp16", "amp"])
def test_a_healthy_model_raises_nothing(tmp_path, precision):
    assert not run_scheme(small_cnn(tmp_path), faults.images(3), precision=precision).findings


@pytest.mark.parametrize("name", ["quickstart", "transformer"])
def test_the_bundled_models_raise_nothing(request, name):
    path = request.config.rootpath / "configs" / f"{name}.yaml"
    config = yaml.safe_load(path.read_text().replace("../", f"{request.config.rootpath}/"))
    config["data"]["eval"]["limit"] = 128
    report = quantscope.evaluate(
        {"engine": "onnxruntime", **{key: config[key] for key in ("model", "data", "schemes")}}
    )
    assert {run: found.findings for run, found in report.runs.items()} == {"int8": [], "int16": [], "amp": []}


def test_a_gain_is_the_whole_sets_however_few_samples_were_compared(tmp_path):
    diagnose(*faults.attention(tmp_path, "multiplied"), "mask_constant", "join", compare={"samples": 1})
