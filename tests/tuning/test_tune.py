import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import yaml
from tiny import config_for, normal, save_model, small_cnn
from tuning_cases import offset_model, raised, tuned, tuning_config, uniform

import quantscope
from quantscope import InputError
from quantscope.commands import tune as command
from quantscope.tuning import search


def test_a_tensor_is_raised_with_its_reader_and_nothing_else(tmp_path):
    result, run = tuned(tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 28}), tmp_path)
    assert result.met
    assert result.tuned_scheme["layers"] == [{"match": name, "precision": "w8a16"} for name in ("shift", "back")]
    assert run.int8_mac_share == 1
    assert run.outputs[0].sqnr_db > 28
    assert result.result.sqnr_db == pytest.approx(run.outputs[0].sqnr_db, abs=1.5)
    assert result.curve[0].figures.sqnr_db < 15
    rules = [line for line in (tmp_path / "out/tuned.yaml").read_text().splitlines() if "match:" in line]
    assert "# its output alone: " in rules[0]
    assert "# reads shift" in rules[1]


def test_only_the_targets_precisions_are_used(tmp_path):
    profile = {"name": "two", "precisions": ["int8", "int16"], "tune_precisions": ["int8", "int16"]}
    (target := tmp_path / "two.yaml").write_text(yaml.safe_dump(profile))
    config = tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 28}, target=str(target))
    result, run = tuned(config, tmp_path)
    assert result.met
    assert set(raised(run).values()) == {"int16"}


def test_a_free_repair_comes_before_any_raise(tmp_path):
    text = """g (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) {
        [a] a = Conv(x, w1) r = Relu(a) [b] y = Conv(r, w2)
    }"""
    sizes = np.geomspace(0.01, 30, 8, dtype=np.float32)
    w1, w2 = normal(8, 8, 1, 1) * sizes[:, None, None, None], normal(8, 8, 1, 1, seed=1) / sizes[:, None, None]
    config = tuning_config(save_model(tmp_path, text, w1=w1, w2=w2), uniform(8, 6, 6), {"min_sqnr_db": 28})
    result, run = tuned(config, tmp_path)
    assert result.tuned_scheme["equalize"] and "layers" not in result.tuned_scheme
    assert run.cost == 1
    assert run.outputs[0].sqnr_db > 28


def test_a_mask_is_clamped_though_another_fault_hides_the_gain(tmp_path):
    text = """g (float[N, 8, 8] x) => (float[N, 8, 8] y) {
        [shift] b = Add(x, offset)
        [back] c = Sub(b, offset)
        [scores] s = MatMul(c, w)
        [masked] m = Add(s, mask)
        [softmax] p = Softmax(m)
        [last] y = MatMul(p, c)
    }"""
    mask = np.triu(np.full((8, 8), -1e9, np.float32), 1)
    model = save_model(tmp_path, text, offset=2000.0, w=normal(8, 8), mask=mask)
    result, run = tuned(tuning_config(model, uniform(8, 8), {"min_sqnr_db": 20}), tmp_path)
    assert result.met
    assert result.tuned_scheme["clamp_masks"] < 0
    assert run.outputs[0].sqnr_db > 20


def test_a_channel_goal_separates_a_concats_scales(tmp_path):
    text = """g (float[N, 4, 6, 6] x) => (float[N, 8, 6, 6] y) {
        [boxes] b = Conv(x, w1) [logits] l = Conv(x, w2) [scores] s = Sigmoid(l) [join] y = Concat<axis = 1>(b, s)
    }"""
    model = save_model(tmp_path, text, w1=normal(4, 4, 1, 1, scale=200), w2=normal(4, 4, 1, 1, seed=1))
    result, run = tuned(tuning_config(model, uniform(4, 6, 6), {"min_channel_sqnr_db": 20}), tmp_path)
    assert raised(run) == {"join": "w8a16"}
    assert run.outputs[0].worst_channel_sqnr_db > 20 > result.curve[0].figures.worst_channel_sqnr_db


def test_a_channel_goal_sees_channels_that_a_concat_joins_across(tmp_path):
    text = """g (float[N, 6, 4] x) => (float[N, 12, 8] y) {
        [boxes] b = MatMul(x, w1) [logits] l = MatMul(x, w2) [scores] s = Sigmoid(l)
        [head] h = Concat<axis = 2>(b, s) [other] o = Neg(h) [join] y = Concat<axis = 1>(h, o)
    }"""
    model = save_model(tmp_path, text, w1=normal(4, 4, scale=200), w2=normal(4, 4, seed=1))
    result, run = tuned(tuning_config(model, uniform(6, 4), {"min_channel_sqnr_db": 20}), tmp_path)
    assert result.curve[0].figures.worst_channel_sqnr_db < 3
    assert run.outputs[0].worst_channel_sqnr_db > 20


def test_a_scheme_that_meets_the_goal_is_left_alone(tmp_path):
    scheme = {"per_channel": False, "layers": [{"match": "conv*", "calibration": {"percentile": 99.99}}]}
    config = tuning_config(small_cnn(tmp_path), uniform(3, 8, 8), {"min_sqnr_db": 15}, scheme)
    result, _ = tuned(config, tmp_path)
    assert len(result.curve) == 1
    assert result.tuned_plan_hash == result.start_plan_hash == quantscope.evaluate(config).runs["int8"].plan_hash


def test_max_cost_is_kept_and_the_miss_is_reported(tmp_path):
    config = tuning_config(small_cnn(tmp_path), uniform(3, 8, 8), {"min_sqnr_db": 60, "max_cost": 1.5})
    result, run = tuned(config, tmp_path)
    assert not result.met
    assert "min_sqnr_db is 60" in result.shortfalls[0]
    assert run.cost <= 1.5


def test_max_cost_alone_asks_for_the_least_error_within_it(tmp_path):
    result, run = tuned(tuning_config(offset_model(tmp_path), uniform(8, 32), {"max_cost": 1.6}), tmp_path)
    assert result.met
    assert 1 < run.cost <= 1.6
    assert run.outputs[0].sqnr_db > 28


def test_an_agreement_goal(tmp_path):
    text = "g (float[N, 10] x) => (float[N, 10] y) { [shift] b = Add(x, offset) [back] y = Sub(b, offset) }"
    config = tuning_config(save_model(tmp_path, text, offset=200.0), uniform(10), {"min_agreement": 0.9})
    result, run = tuned({**config, "metrics": ["agreement"]}, tmp_path)
    assert result.curve[0].figures.agreement < 0.8
    assert min(result.result.agreement, run.metrics["agreement"].value) >= 0.9


def test_the_evaluation_set_has_no_say(tmp_path):
    config = tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 28})
    before = quantscope.tune(config)
    np.savez(tmp_path / "eval.npz", x=normal(100, 8, 32, scale=50))
    assert quantscope.tune(config) == before


def identity_config(folder, values, goal):
    model = save_model(folder, "g (float[N, 64] x) => (float[N, 64] y) { [copy] y = Neg(x) }")
    return tuning_config(model, lambda count, seed: {"x": values}, goal)


def test_figures_come_from_samples_that_did_not_set_the_ranges(tmp_path):
    # With ranges from the quiet sample, the loud one is clipped to a tenth: 1 - 0.1 of it is error.
    signs = np.sign(normal(64))
    result = quantscope.tune(identity_config(tmp_path, np.stack([signs, 10 * signs]), {"min_sqnr_db": 30}))
    assert not result.met
    assert (result.result.samples, result.curve[0].figures.samples) == (1, 1)
    assert min(result.result.sqnr_db, result.curve[0].figures.sqnr_db) == pytest.approx(-20 * np.log10(0.9), abs=0.05)


def test_data_tune_is_scored_without_its_calibration_samples(tmp_path):
    config = tuning_config(small_cnn(tmp_path), uniform(3, 8, 8), {"min_sqnr_db": 15})
    repeated = np.load(tmp_path / "calibration.npz")["x"]
    np.savez(tmp_path / "tune.npz", x=np.concatenate([repeated, uniform(3, 8, 8)(10, 7)["x"]]))
    config["data"]["tune"] = {"arrays": str(tmp_path / "tune.npz")}
    result, _ = tuned(config, tmp_path)
    assert (result.curve[0].figures.samples, result.result.samples) == (5, 5)


@pytest.mark.parametrize("name", ['a"b: [c], #d', "line\nbreak: 1", "1e3", "*", "größe\u2028"])
def test_any_layer_name_survives_in_tuned_yaml(tmp_path, name):
    path = offset_model(tmp_path)
    model = onnx.load(path)
    model.graph.node[1].name = name
    onnx.save(model, path)
    _, run = tuned(tuning_config(path, uniform(8, 32), {"min_sqnr_db": 28}), tmp_path)
    assert set(raised(run)) == {name, "turn", "back", "turn_again"}


def test_tuned_yaml_keeps_tidl_options_and_signs_off_the_tuned_scheme(tmp_path):
    options = {"tensor_bits": 8, "accuracy_level": 0, "advanced_options:quantization_scale_type": 4}
    config = tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 25}, target="tidl")
    config["schemes"] = {"ti": {"tidl_options": options}}
    config["signoff"] = {"runs": ["ti"], "rules": [{"outputs": "*", "min_sqnr_db": 25}]}
    result, run = tuned(config, tmp_path)
    assert result.tuned_scheme["tidl_options"] == options
    assert run.rules[0].verdict == "pass"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tune": None}, "has no goal"),
        ({"schemes": {"s": {"precision": "amp"}}}, "Start from `precision: int8`"),
        ({"schemes": {"s": {"precision": "int16"}}, "tune": {"max_cost": 1}}, "never lowers"),
        ({"tune": {"min_channel_sqnr_db": 10}, "calibration": 8, "limit": 8}, "no output channel"),
        ({"calibration": 1}, "needs two samples"),
    ],
)
def test_what_cannot_be_tuned_is_refused(tmp_path, changes, message):
    changes = dict(changes)
    count, limit = changes.pop("calibration", 40), changes.pop("limit", None)
    config = tuning_config(small_cnn(tmp_path), uniform(3, 8, 8), {"min_sqnr_db": 20}, calibration=count) | changes
    config["data"]["eval"]["limit"] = limit
    with pytest.raises(InputError, match=message):
        quantscope.tune(config, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missed_goal_exits_1_with_the_best_found(tmp_path):
    config = tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 200})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "quantscope", "tune", "config.yaml", "--output", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Goal MISSED" in done.stdout
    assert (tmp_path / "out/tuned.yaml").read_text().startswith("# Goal MISSED")
    assert json.loads((tmp_path / "out/tuning.json").read_text())["result"]["sqnr_db"] > 35


def test_the_result_is_confirmed_in_the_schemes_own_engine(tmp_path):
    config = tuning_config(small_cnn(tmp_path), uniform(3, 8, 8), {"min_sqnr_db": 15}, {"engine": "tvm"})
    result = quantscope.tune(config)
    assert (result.engine, result.tuned_scheme["engine"], result.met) == ("tvm", "tvm", True)


def test_free_settings_get_another_turn_before_a_dear_raise(tmp_path, monkeypatch):
    """Raising the offset's layers is almost free, and raising a MatMul is not. The goal needs both."""
    text = """g (float[N, 1024] x) => (float[N, 1024] y) {
        [first] a = MatMul(x, w1)
        [relu] s = Relu(a)
        [shift] b = Add(s, offset)
        [back] c = Sub(b, offset)
        [last] y = MatMul(c, w2)
    }"""
    model = save_model(tmp_path, text, w1=normal(1024, 1024, scale=0.05), w2=normal(1024, 1024, seed=1), offset=200.0)
    costs, improve = [], search.improve_layers

    def watched(trials, survey, point, *arguments, **options):
        costs.append(point.figures.cost)
        return improve(trials, survey, point, *arguments, **options)

    monkeypatch.setattr(search, "improve_layers", watched)
    scheme = {"weight_rounding": "nearest"}
    monkeypatch.setattr(command, "_errors", lambda *_: [])
    result = quantscope.tune(tuning_config(model, uniform(1024), {"min_sqnr_db": 40}, scheme, calibration=20))
    assert result.result.cost > 1.4
    assert any(1 < cost < 1.005 for cost in costs)


def test_tuned_yaml_keeps_only_the_devices_that_would_run_the_tuned_scheme(tmp_path):
    model, runner = small_cnn(tmp_path), {"runner": "onnxruntime"}
    devices = {
        "same": runner | {"scheme": "a", "expect": "a", "timeout": 9},
        "other": runner | {"scheme": "b"},
        "file": runner | {"model": str(model), "expect": "a"},
    }
    schemes = {"a": {"precision": "int8"}, "b": {"precision": "int16"}}
    config = config_for(model, {"x": normal(8, 3, 8, 8)}, schemes, devices=devices, tune={"min_sqnr_db": 5})
    quantscope.tune(config, "a", output=tmp_path / "out")
    kept = quantscope.load_config(tmp_path / "out/tuned.yaml").devices
    assert {name: (one.scheme, one.expect, one.timeout) for name, one in kept.items()} == {
        "same": ("tuned", "tuned", 9)
    }
