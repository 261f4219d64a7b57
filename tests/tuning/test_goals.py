"""Goals beyond the outputs' SQNR: living channels, no error finding, a metric, and a size."""

import json
from itertools import combinations

import numpy as np
import pytest
from tiny import normal, save_model
from tuning_cases import offset_model, tuned, tuning_config, uniform

import quantscope
from quantscope import InputError
from quantscope.commands import tune as command
from quantscope.core import Sample
from quantscope.metrics.scoreboard import BUILT_IN
from quantscope.report.wording import tuning_verdict
from quantscope.results import Finding
from quantscope.tuning import task
from quantscope.tuning.lowering import choose
from quantscope.tuning.path import Tuner
from quantscope.tuning.self_labels import label_from


@pytest.fixture
def no_findings(monkeypatch):
    monkeypatch.setattr(command, "_errors", lambda *_: [])


def detector(folder, goal):
    """Scores beside boxes of up to 1,000, on a grid with steps of about 8."""
    text = """g (float[N, 4, 6, 6] x) => (float[N, 8, 6, 6] y) {
        [boxes] b = Conv(x, w1) [logits] l = Conv(x, w2) [scores] s = Sigmoid(l) [join] y = Concat<axis = 1>(b, s)
    }"""
    model = save_model(folder, text, w1=normal(4, 4, 1, 1, scale=200), w2=normal(4, 4, 1, 1, seed=1))
    return tuning_config(model, uniform(4, 6, 6), goal, calibration=16)


def test_the_search_starts_from_a_findings_fix(tmp_path):
    result, run = tuned(detector(tmp_path, {"min_sqnr_db": 25}), tmp_path)
    start, fix = result.curve
    assert (start.figures.sqnr_db > 25, start.figures.dead_channels) == (True, 4)
    assert (fix.kind, fix.figures.dead_channels, result.met) == ("fix", 0, True)
    assert run.outputs[0].worst_channel_sqnr_db > 20
    assert "# repairs shared_scale" in (tmp_path / "out/tuned.yaml").read_text()


def test_dead_channels_are_revived_though_no_finding_names_them(tmp_path, no_findings):
    result, run = tuned(detector(tmp_path, {"min_sqnr_db": 25}), tmp_path)
    assert result.met
    assert run.outputs[0].worst_channel_sqnr_db > 20


@pytest.mark.parametrize("goal", [{"min_sqnr_db": 25, "max_cost": 1}, {"max_cost": 1}])
def test_no_goal_is_met_with_dead_channels(tmp_path, goal):
    result = quantscope.tune(detector(tmp_path, goal))
    assert (result.met, result.result.cost) == (False, 1)
    assert "4 channel(s) of 'y' are dead, first index 4 along axis 1" in result.shortfalls[0]
    assert "shared_scale stands at 'join'" in result.shortfalls[1]


def test_no_goal_is_met_while_an_error_stands(tmp_path, monkeypatch):
    finding = Finding(kind="outliers", severity="error", layer="shift", message="Nothing helps.")
    monkeypatch.setattr(command, "_errors", lambda *_: [finding])
    result = quantscope.tune(tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 3}, calibration=8))
    assert result.shortfalls == ["the error finding outliers stands at 'shift': Nothing helps"]


def test_classes_that_never_occur_are_not_dead(tmp_path):
    text = "g (float[N, 6] x) => (float[N, 6] y) { [bias] b = Add(x, prior) [softmax] y = Softmax(b) }"
    model = save_model(tmp_path, text, prior=np.array([0, 0, 0, 0, -9, -9], np.float32))
    result = quantscope.tune(tuning_config(model, uniform(6), {"min_sqnr_db": 15}))
    assert (result.met, len(result.curve)) == (True, 1)


def classifier(folder, goal, labelled, calibration=60):
    """Its answer is the largest input, and so is the label, but for every fourth sample's."""

    def make(count, seed):
        arrays = uniform(10)(count, seed)
        label = (arrays["x"].argmax(axis=1) + (np.arange(count) % 4 == 0)) % 10
        return arrays | ({"label": label} if labelled or seed == 100 else {})

    text = "g (float[N, 10] x) => (float[N, 10] y) { [shift] b = Add(x, offset) [back] y = Sub(b, offset) }"
    return tuning_config(save_model(folder, text, offset=200.0), make, goal, calibration=calibration, metrics=["top1"])


@pytest.mark.parametrize(("labelled", "limit"), [(True, {"max_drop": 0.02}), (False, {"min_relative": 0.98})])
def test_a_metric_goal(tmp_path, labelled, limit):
    result, run = tuned(classifier(tmp_path, {"metric": "top1", **limit}, labelled), tmp_path)
    metric = result.metric
    assert (result.shortfalls, metric.labels, metric.samples) == ([], "data" if labelled else "baseline", 30)
    confirming = np.random.RandomState(0).permutation(60)[:30]
    assert metric.value - metric.delta == pytest.approx(np.mean(confirming % 4 > 0) if labelled else 1)
    assert result.curve[0].figures.metric < 0.6
    assert run.metrics["top1"].delta >= -0.02
    # Even with no sample changed, 30 cannot rule out a loss of two points.
    assert metric.delta_ci[0] < -0.02 and not metric.proven
    saved = json.loads((tmp_path / "out/tuning.json").read_text())
    assert (saved["met"], saved["unproven"]) == (False, True)
    assert tuning_verdict(result).startswith("Goal NOT PROVEN")
    assert (tmp_path / "out/tuned.yaml").read_text().startswith("# Goal NOT PROVEN")


@pytest.mark.parametrize("labelled", [True, False])
def test_a_metric_is_proven_on_all_samples_that_the_search_left(tmp_path, labelled, no_findings, monkeypatch):
    monkeypatch.setattr(task, "_MOST_SCORED", 16)
    config = classifier(tmp_path, {"metric": "top1", "max_drop": 0.04}, labelled, 16)
    x = uniform(10)(300, 7)["x"]
    label = (x.argmax(axis=1) + (np.arange(300) % 2)) % 10
    np.savez(path := tmp_path / "tune.npz", x=x, **({"label": label} if labelled else {}))
    config["data"]["tune"] = {"arrays": str(path)}
    result = quantscope.tune(config)
    metric = result.metric
    assert (result.met, result.unproven, result.result.samples, metric.samples) == (True, False, 16, 284)
    assert metric.value - metric.delta == pytest.approx(0.5 if labelled else 1, abs=0.03)
    assert metric.delta_ci[0] >= -0.04 and "on 284 samples" in tuning_verdict(result)


def test_each_further_scheme_that_is_confirmed_gets_a_wider_interval(tmp_path, no_findings, monkeypatch):
    def after_three_others(tuner, scheme):
        tuner._looks = 3
        return start(tuner, scheme)

    config = classifier(tmp_path, {"metric": "top1", "max_drop": 0.25}, True)
    config["schemes"]["int8"]["precision"] = "int16"
    first, start = quantscope.tune(config).metric, Tuner.start
    monkeypatch.setattr(Tuner, "start", after_three_others)
    fourth = quantscope.tune(config).metric
    assert (first.confidence, fourth.confidence) == pytest.approx((0.95, 0.9875))
    assert fourth.delta == first.delta and fourth.delta_ci[0] < first.delta_ci[0]


def test_a_wide_limit_is_proven_and_an_unaffordable_one_missed(tmp_path, no_findings):
    assert quantscope.tune(classifier(tmp_path, {"metric": "top1", "max_drop": 0.25}, True)).metric.proven
    missed = quantscope.tune(classifier(tmp_path, {"metric": "top1", "max_drop": 0.02, "max_cost": 1}, True, 20))
    assert not missed.met
    assert missed.shortfalls[0].startswith("max_drop is 0.02, and the best found has top1 0.")


def test_a_metric_for_which_lower_is_better(tmp_path, no_findings):
    config = classifier(tmp_path, {"metric": "mae", "max_drop": 0.02}, False, 20) | {"metrics": []}
    result = quantscope.tune(config)
    # Steps of 201 / 255 leave a mean error of about a quarter of that.
    assert result.curve[0].figures.metric == pytest.approx(0.2, abs=0.05)
    assert not result.shortfalls and 0 < result.metric.value < 0.02
    with pytest.raises(InputError, match="a share of it means nothing"):
        quantscope.tune(config | {"tune": {"metric": "mae", "min_relative": 0.9}})


def test_no_cost_is_spent_on_a_miss_that_may_be_chance(tmp_path, no_findings):
    def make(count, seed):
        """One sample of each half is beyond the ranges, and alone has a large error."""
        x = uniform(10)(count, seed)["x"]
        x[np.random.RandomState(0).permutation(count)[[0, -1]], 0] = 9, -9
        return {"x": x}

    model = save_model(tmp_path, "g (float[N, 10] x) => (float[N, 10] y) { y = Neg(x) }")
    result = quantscope.tune(tuning_config(model, make, {"metric": "mae", "max_drop": 0.05}, calibration=16))
    assert result.shortfalls and not result.met and not result.unproven
    assert result.result.cost == 1 and any("may be chance" in warning for warning in result.warnings)


def test_labels_from_predictions():
    boxes = [{"bbox": [0, 0, 5, 5], "category_id": 1, "score": score} for score in (0.9, 0.1)]
    assert label_from(BUILT_IN["map"], boxes, Sample({})).label == boxes[:1]
    scores = normal(1, 3, 8, 6)
    for prediction in (scores, np.moveaxis(scores, 1, -1)):
        assert (label_from(BUILT_IN["miou"], prediction, Sample({})).label == scores[0].argmax(axis=0)).all()


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"metric": "top1"}, "go together"),
        ({"max_drop": 0.01}, "go together"),
        ({"metric": "top1", "min_relative": 99}, "such as 0.99"),
        ({"metric": "top1", "max_drop": 1}, "0.01 is one point"),
        ({"metric": "topp1", "max_drop": 0.01}, "Did you mean top1"),
        ({"metric": "psnr", "max_drop": 0.5}, "needs true labels"),
        ({"max_weight_bytes": 1}, "no layer that can go to 4 bits"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused(tmp_path, goal, message, no_findings):
    with pytest.raises(InputError, match=message):
        quantscope.tune(classifier(tmp_path, goal, False, 4))


def two_branches(folder, goal, scheme=None):
    """Two matrices of 1,024 weights. The errors of `faint` hardly reach the output. The inputs are correlated."""
    text = """g (float[N, 8, 32] x) => (float[N, 8, 32] y) {
        [loud] a = MatMul(x, w1) [faint] b = MatMul(x, w2) [sum] y = Add(a, b)
    }"""
    model = save_model(folder, text, w1=normal(32, 32), w2=normal(32, 32, seed=1, scale=0.02))

    def make(count, seed):
        return {"x": uniform(8, 6)(count, seed)["x"] @ normal(6, 32, seed=2)}

    return tuning_config(model, make, goal, scheme)


def test_the_least_sensitive_layer_is_lowered_to_fit(tmp_path):
    result, run = tuned(two_branches(tmp_path, {"max_weight_bytes": 2000, "min_sqnr_db": 25}), tmp_path)
    assert {row.name: row.precision for row in run.layers if row.op == "MatMul"} == {"loud": "int8", "faint": "w4a8"}
    assert result.met
    assert run.weight_bytes == result.result.weight_bytes == 1024 + 512 + 2 * 32 * 4


def test_gptq_is_a_free_repair_and_raising_keeps_the_size(tmp_path, no_findings):
    config = two_branches(tmp_path, {"max_weight_bytes": 1400, "min_sqnr_db": 45}, {"precision": "w4a8"})
    result, run = tuned(config, tmp_path)
    assert result.tuned_scheme["weight_rounding"] == "gptq"
    assert run.outputs[0].sqnr_db > result.curve[0].figures.sqnr_db + 5
    assert not result.met and run.weight_bytes <= 1400


def test_four_bit_weights_are_raised_to_eight(tmp_path, no_findings):
    scheme = {"precision": "w4a8", "weight_rounding": "nearest"}
    result, run = tuned(two_branches(tmp_path, {"min_sqnr_db": 28}, scheme), tmp_path)
    assert result.met
    assert {row.name: row.precision for row in run.layers if row.op == "MatMul"} == {"loud": "int8", "faint": "w4a8"}


def test_the_choice_of_layers_is_near_the_best():
    random = np.random.default_rng(0)
    for _ in range(20):
        options = {(str(key),): (random.lognormal(), int(random.integers(1, 100))) for key in range(8)}
        wanted = sum(saving for _, saving in options.values()) // 2
        totals = [np.sum(some, axis=0) for count in range(1, 9) for some in combinations(options.values(), count)]
        error, saving = np.sum([options[key] for key in choose(options, wanted)], axis=0)
        assert saving >= wanted
        assert error <= 1.25 * min(error for error, saving in totals if saving >= wanted)
