"""Coordinates, fill values, calibration data in other units, and faults far from where they show."""

from types import SimpleNamespace

import faults
import numpy as np
import pytest
from diagnosing import diagnose, evaluate, fixed, output_db
from tiny import config_for, normal, save_model, small_cnn

from quantscope.findings.evaluation import describe, tensor_gains, tensor_losses


def uniform(high, *shape):
    return np.random.default_rng(1).uniform(0, high, shape).astype(np.float32)


@pytest.mark.parametrize(("precision", "latest"), [("int8", 100), ("amp", 4000)])
def test_a_time_embedding_has_coarse_phases(tmp_path, precision, latest):
    text = "m (float[N, 1] t) => (float[] y) { [phase] p = Mul(t, rates)  s = Sin(p)  y = MatMul(s, w) }"
    model = save_model(tmp_path, text, rates=np.geomspace(2, 0.1, 16).astype("f4"), w=faults.dense(1))
    data = {"t": uniform(latest, 32, 1)}
    before, after = diagnose(model, data, "coarse_coordinates", "phase", {"precision": precision})
    assert output_db(before) < 20 < 25 < output_db(after)


def test_rotary_phases_that_a_product_makes_of_positions(tmp_path):
    text = """m (float[N, 8, 16] x, float[N, 8, 1] position) => (float[] y) {
        half = MatMul(position, rates)  [phase] p = Concat<axis = 2>(half, half)  c = Cos(p)  y = Mul(x, c)
    }"""
    model = save_model(tmp_path, text, rates=np.geomspace(1, 0.01, 8, dtype="f4")[None])
    data = {"x": normal(16, 8, 16), "position": np.rint(uniform(30000, 16, 8, 1))}
    before, after = diagnose(model, data, "coarse_coordinates", "phase", {"precision": "amp"})
    assert output_db(before) < 6 < 40 < output_db(after)


def test_a_figure_that_a_fix_makes_worse_is_stated():
    def run(sqnr_db, within):
        figures = {"sqnr_db": sqnr_db, "worst_channel_sqnr_db": None, "within_tolerance_pct": within}
        return SimpleNamespace(figure=lambda _, name: figures[name])

    compared = run(1.5, 11), run(0.4, 86), ["y"]
    text = describe([*tensor_gains(*compared), *tensor_losses(*compared)])
    assert text.endswith("from 11.0% to 86.0%, but 'y' from 1.5 dB to 0.4 dB")


def test_regions_are_read_from_the_wrong_pixels(tmp_path):
    text = """m (float[1, 2, 4, 300] x, float[1, 1] left) => (float[] y) {
        along = Mul(left, sideways)  [rois] r = Add(along, box)
        y = RoiAlign<output_height = 2, output_width = 4, sampling_ratio = 1>(x, r, first)
    }"""
    constants = {"sideways": np.float32([1, 0, 1, 0]), "box": np.float32([0, 0, 4, 4]), "first": np.int64([0])}
    data = {"x": normal(16, 2, 4, 300), "left": uniform(290, 16, 1)}
    before, after = diagnose(save_model(tmp_path, text, **constants), data, "coarse_coordinates", "rois")
    assert output_db(before) < 12 < 25 < output_db(after)


def test_whole_numbers_that_a_fine_grid_misses_pick_the_wrong_row(tmp_path):
    text = """m (float[N, 12, 16] x) => (float[] y) {
        s = Sigmoid(x)  p = Mul(s, rows)  [whole] r = Round(p)  i = Cast<to = 7>(r)  y = Gather(table, i)
    }"""
    model = save_model(tmp_path, text, rows=10.0, table=normal(11, 4))
    before, after = diagnose(model, faults.tokens(), "coarse_coordinates", "whole", {"precision": "int16"})
    assert "off by one" in before.findings[0].message
    assert output_db(before) < 12 < 25 < output_db(after)


@pytest.mark.parametrize(
    ("reach", "offset", "kind"), [(30, 3000, "shared_scale"), (3000, 0, "coarse_coordinates"), (30, 0, None)]
)
def test_boxes_that_lose_their_size_before_nms(tmp_path, reach, offset, kind):
    text = """m (float[1, 24, 2] corner, float[1, 1, 24] score) => (int64[] kept) {
        both = Concat<axis = 2>(corner, corner)  [boxes] b = Add(both, sides)
        kept = NonMaxSuppression(b, score, most, iou)
    }"""
    sides = np.float32([0, 0, 9, 9]) + offset * (np.arange(24, dtype="f4") % 2)[:, None]
    model = save_model(tmp_path, text, sides=sides, most=np.int64([24]), iou=np.float32([0.3]))
    data = {"corner": uniform(reach, 16, 24, 2), "score": uniform(1, 16, 1, 24)}
    if kind:
        diagnose(model, data, kind, "boxes")
    else:
        assert not evaluate(config_for(model, data), {"precision": "int8"}).findings


FILLS = {
    "pad": ("[fill] f = Pad(a, pads, huge)  m = MaxPool<kernel_shape = [2, 2]>(f)", -1e4),
    "positive": ("[fill] f = Where(keep, a, huge)  m = ReduceMin<axes = [3]>(f)", 1e6),
}


@pytest.mark.parametrize("form", FILLS)
def test_a_huge_fill_saturates_at_no_cost(tmp_path, form):
    steps, huge = FILLS[form]
    text = f"m (float[N, 8, 8, 8] x) => (float[] y) {{ a = Conv(x, w)  {steps}  y = Conv(m, w) }}"
    constants = {"pads": np.int64([0, 0, 0, 0, 0, 0, 1, 1]), "keep": np.arange(8) < 5, "w": faults.pointwise(1)}
    before, after = diagnose(
        save_model(tmp_path, text, huge=huge, **constants), faults.images(), "mask_constant", "fill"
    )
    assert output_db(before) < 6 < 25 < output_db(after)
    assert after.cost == 1


def calibrated_on(folder, change, precision="int8"):
    config = config_for(small_cnn(folder), {"x": uniform(1, *faults.images(3)["x"].shape)})
    np.savez(other := folder / "other.npz", x=change(np.load(folder / "data.npz")["x"][::-1]))
    config["data"]["calibration"] = {"arrays": str(other)}
    return evaluate(config, {"precision": precision})


@pytest.mark.parametrize("change", [lambda x: x * 255, lambda x: x / 255, lambda x: x - 1])
def test_calibration_data_in_other_units_is_named_first(tmp_path, change):
    findings = calibrated_on(tmp_path, change).findings
    assert (findings[0].kind, findings[0].severity, findings[0].layer) == ("calibration_mismatch", "error", "x")
    assert {one.kind for one in findings[1:]} <= {"clipping"}


def test_other_units_that_16_bits_survive_are_a_warning(tmp_path):
    run = calibrated_on(tmp_path, lambda x: x * 50, "int16")
    assert [(one.kind, one.severity) for one in run.findings] == [("calibration_mismatch", "warning")]


def test_somewhat_louder_calibration_data_is_no_fault(tmp_path):
    assert not calibrated_on(tmp_path, lambda x: x * 2).findings


def test_confidences_that_a_reshape_hides_are_the_worst_channel(tmp_path):
    text = """m (float[N, 12, 16] x) => (float[] y) {
        s = Sigmoid(x)  p = Mul(s, size)  c = Unsqueeze(s, last)  xy = Unsqueeze(p, last)
        [join] j = Concat<axis = 3>(xy, xy, c)  t = Transpose<perm = [0, 1, 3, 2]>(j)  y = Reshape(t, shape)
    }"""
    model = save_model(tmp_path, text, size=640.0, last=np.int64([3]), shape=np.int64([-1, 36, 16]))
    before, after = diagnose(model, faults.tokens(), "shared_scale", "join")
    assert before.outputs[0].worst_channel % 3 == 2
    assert before.outputs[0].worst_channel_sqnr_db < 3 < 25 < after.outputs[0].worst_channel_sqnr_db


def test_the_fix_of_a_log_reaches_back_to_the_square(tmp_path):
    text = """m (float[N, 12, 16] x) => (float[] y) {
        a = MatMul(x, w)  [square] s = Pow(a, two)  r = Sqrt(s)  b = Mul(r, two)  c = Div(b, three)  d = Mul(c, three)
        e = Div(d, two)  [log] y = Log(e)
    }"""
    model = save_model(tmp_path, text, w=faults.dense(1), two=2.0, three=3.0)
    data = {"x": faults.tokens()["x"] * np.geomspace(1, 0.02, 12, dtype="f4")[:, None]}
    config, scheme = config_for(model, data), {"precision": "int16"}
    before = evaluate(config, scheme)
    assert (before.findings[0].kind, before.findings[0].severity) == ("nonfinite", "error")
    assert "square" in {rule["match"] for rule in before.findings[0].fix["layers"]}
    assert output_db(before) < 12 < 25 < output_db(fixed(config, scheme, before, before.findings[0]))


def test_a_clipping_fix_covers_samples_that_were_not_compared(tmp_path):
    text = "m (float[N, 12, 16] x) => (float[] y) { a = MatMul(x, w)  e = Exp(a)  y = Mul(e, stride) }"
    config = config_for(save_model(tmp_path, text, w=faults.dense(1), stride=8.0), {"x": normal(8, 12, 16, seed=3)})
    np.savez(other := tmp_path / "other.npz", x=normal(48, 12, 16, scale=1.4))
    config |= {"compare": {"samples": 4}, "data": {**config["data"], "eval": {"arrays": str(other)}}}
    before = evaluate(config, {"precision": "int16"})
    assert (before.findings[0].kind, before.findings[0].severity) == ("clipping", "error")
    assert output_db(before) < 12 < 40 < output_db(fixed(config, {"precision": "int16"}, before, before.findings[0]))
