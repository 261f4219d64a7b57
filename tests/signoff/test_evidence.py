"""Bad models and weak evidence, from a config to its verdict."""

import numpy as np
import pytest
import yaml
from tiny import normal, save_model

import quantscope
from quantscope import InputError
from quantscope.report import wording
from quantscope.report.markdown import summary_markdown

IDENTITY = "g (float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }"
TOP1, SQNR = {"metric": "top1", "max_drop": 0.01}, {"outputs": "*", "min_sqnr_db": 25}


def classes(count, labels=None, seed=0):
    """Samples whose largest value is at their label, by far."""
    labels = np.arange(count) % 8 if labels is None else labels
    return {"x": (4 * np.eye(8)[labels] + normal(count, 8, seed=seed, scale=0.1)).astype("f4"), "label": labels}


@pytest.fixture
def evaluate(tmp_path):
    def run(arrays, *rules, calibration=None, text=IDENTITY, w=None, data=None, **keys):
        model = save_model(tmp_path, text, w=np.eye(8, dtype="f4") if w is None else w)
        np.savez(tmp_path / "eval.npz", **arrays)
        np.savez(tmp_path / "calibration.npz", x=classes(64, seed=9)["x"] if calibration is None else calibration)
        sets = {role: {"arrays": str(tmp_path / f"{role}.npz")} for role in ("eval", "calibration")}
        config = {
            "model": str(model),
            "engine": "onnxruntime",
            "cache": False,
            "data": sets | (data or {}),
            "schemes": {"s": {"precision": "int8"}},
            "metrics": sorted({rule["metric"] for rule in rules if "metric" in rule}),
            "signoff": {"rules": list(rules)},
        }
        return quantscope.evaluate(config | keys, output=tmp_path / "result")

    return run


def objections(report):
    return [one.kind for one in report.runs["s"].objections]


def test_distinct_samples_pass_and_as_many_copies_do_not(evaluate, tmp_path):
    assert evaluate(classes(720), TOP1).verdict == "pass"
    report = evaluate({key: np.repeat(values, 60, axis=0) for key, values in classes(12).items()}, TOP1)
    (rule,), metric = report.runs["s"].rules, report.runs["s"].metrics["top1"]
    assert (report.verdict, rule.samples, metric.samples) == ("inconclusive", 12, 720)
    assert metric.delta_ci[0] == pytest.approx(-3.841459 / 15.841459)
    assert "Only 12 of the 720" in rule.reason
    assert quantscope.render(tmp_path / "result", overrides=["signoff.rules.0.max_drop=0.02"]).verdict == "inconclusive"


def test_copies_of_an_easy_sample_do_not_lift_a_pooled_figure(evaluate):
    x = classes(30)["x"]
    x[1:] *= 2  # beyond the range
    assert (
        evaluate({"x": np.concatenate([x, np.repeat(x[:1], 20000 // 10, axis=0)])}, SQNR | {"min_sqnr_db": 15}).verdict
        == "fail"
    )


@pytest.mark.parametrize(("size", "verdict"), [(2, "pass"), (60, "inconclusive")])
def test_intervals_go_by_groups(evaluate, size, verdict):
    report = evaluate(classes(960) | {"group": np.arange(960) // size}, TOP1)
    assert (report.verdict, report.runs["s"].rules[0].groups) == (verdict, 960 // size)
    assert report.runs["s"].metrics["top1"].delta_ci[0] == pytest.approx(-3.841459 / (960 / size + 3.841459))


def test_a_bootstrap_needs_a_hundred_groups(evaluate):
    x = normal(300, 8)
    rule = {"metric": "mae", "max_drop": 0.05}
    assert evaluate({"x": x, "label": x}, rule, calibration=2 * x).verdict == "pass"
    report = evaluate({"x": x, "label": x, "group": np.arange(300) % 10}, rule, calibration=2 * x)
    assert (report.verdict, "100 groups" in report.runs["s"].rules[0].reason) == ("inconclusive", True)


@pytest.mark.parametrize("role", ["calibration", "tune"])
@pytest.mark.parametrize(("shared", "verdict"), [(10, "pass"), (495, "inconclusive"), (500, "inconclusive")])
def test_samples_that_set_the_ranges_are_no_evidence(evaluate, tmp_path, role, shared, verdict):
    arrays = classes(500)
    np.savez(tmp_path / "used.npz", x=np.concatenate([arrays["x"][:shared], classes(50, seed=1)["x"]]))
    report = evaluate(arrays, TOP1, SQNR, data={role: {"arrays": str(tmp_path / "used.npz")}})
    assert (report.verdict, objections(report)) == (verdict, [] if verdict == "pass" else ["seen_samples"])
    assert [rule.samples for rule in report.runs["s"].rules] == [490 if verdict == "pass" else 500] * 2


def test_the_unseen_samples_decide(evaluate):
    x = classes(2000)["x"]
    x[:30] *= 1.5
    report = evaluate({"x": x}, SQNR, {"layers": "*", "min_sqnr_db": 25}, calibration=x[30:])
    assert [(rule.verdict, rule.samples) for rule in report.runs["s"].rules] == [("fail", 30)] * 2


def test_a_float_scheme_has_no_range_to_leak(evaluate):
    x = classes(50)["x"]
    assert evaluate({"x": x}, SQNR, calibration=x, schemes={"s": {"precision": "amp"}}).verdict == "pass"


def test_a_quantized_file_without_its_parent_passes_only_absolute_rules(evaluate, tmp_path):
    arrays, rules = classes(500), [TOP1, SQNR, {"metric": "agreement", "min": 0.9}, {"metric": "top1", "min": 0.9}]
    quantscope.export(evaluate(arrays, TOP1).config, output=tmp_path)
    keys = {"model": str(tmp_path / "model_qdq.onnx"), "schemes": {"s": {"encodings": "model"}}}
    alone = evaluate(arrays, *rules, **keys).runs["s"].rules
    assert [rule.verdict for rule in alone] == ["inconclusive"] * 3 + ["pass"]
    assert "`baseline:`" in alone[0].reason
    assert evaluate(arrays, *rules, **keys, baseline=str(tmp_path / "model.onnx")).verdict == "pass"


@pytest.mark.parametrize(("broken", "verdict"), [(3, "pass"), (97, "inconclusive")])
@pytest.mark.parametrize("operator", ["Sqrt", "Exp"])
def test_a_baseline_that_is_mostly_undefined(evaluate, operator, broken, verdict):
    clean = np.abs(normal(100, 8)) + 0.5
    x = clean.copy()
    x[:broken, 0] = -1 if operator == "Sqrt" else 100
    text = f"g (float[1, 8] x) => (float[1, 8] y) {{ a = MatMul(x, w) y = {operator}(a) }}"
    report = evaluate({"x": x}, SQNR, text=text, schemes={"s": {"precision": "amp"}})
    assert (report.verdict, objections(report)) == (verdict, [] if verdict == "pass" else ["undefined_baseline"])


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ({"metric": "agreement", "min": 0.99}, "inconclusive"),
        ({"metric": "top1", "max_drop": 0.05}, "inconclusive"),
        ({"metric": "top1", "max_drop": 0.005}, "pass"),
    ],
)
def test_a_baseline_with_one_answer_needs_a_rule_that_a_constant_misses(evaluate, rule, verdict):
    report = evaluate(classes(1000, (np.arange(1000) < 20).astype(int)), rule)
    assert (report.verdict, objections(report)) == (verdict, [] if verdict == "pass" else ["constant_baseline"])


def test_outputs_that_hardly_vary_need_no_metric_to_be_noticed(evaluate):
    x = 3 + normal(200, 8, scale=0.003)
    report = evaluate({"x": x}, SQNR)
    assert (report.verdict, objections(report)) == ("inconclusive", ["constant_baseline"])


@pytest.mark.parametrize(
    "rule",
    [
        {"metric": "top1", "max_drop": 0.9},
        {"metric": "top1", "min": 0.1},
        {"metric": "agreement", "min_relative": 0.11},
        {"outputs": "*", "min_sqnr_db": 0},
        {"layers": "*", "min_cosine": 0.1},
    ],
)
def test_a_rule_that_cannot_fail_is_warned_of_until_it_is_replaced(evaluate, tmp_path, rule):
    report = evaluate(classes(80), rule)
    assert ["can hardly fail" in text for text in report.warnings] == [True]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"signoff": {"rules": [SQNR]}}))
    assert not [
        one for one in quantscope.render(tmp_path / "result", rules=tmp_path / "rules.yaml").warnings if "hardly" in one
    ]


def test_an_empty_section_is_warned_of(evaluate):
    report = evaluate(classes(80), signoff=None)
    assert (report.verdict, ["is empty" in text for text in report.warnings]) == (None, [True])


def rare_class():
    """Class 7 wins by less than one step of the grid, so a tie gives it to class 0."""
    arrays = classes(4000, np.where(np.arange(4000) < 20, 7, np.arange(4000) % 7))
    arrays["x"][:20, 0], arrays["x"][:20, 7] = 4.0, 4.0001
    return arrays


@pytest.mark.parametrize("metric", ["top1", "agreement", "f1"])
def test_each_class_finds_what_the_pooled_rule_passes(evaluate, metric):
    each = {"metric": metric, "each": "class", "max_drop": 0.3}
    run = evaluate(rare_class(), TOP1, each).runs["s"]
    assert [(rule.verdict, round(rule.figure, 3)) for rule in run.rules] == [("pass", 0.005), ("fail", 1.0)]
    assert "class 7, with 20 sample(s)" in run.rules[1].reason
    warnings = [one for one in run.findings if one.severity == "warning"]
    assert [(one.kind, "class 7 goes from" in one.message) for one in warnings] == [("uneven_loss", True)]


def test_each_group_finds_it_too(evaluate):
    groups = np.where(np.arange(4000) < 20, "night", np.array(["a", "b", "c"])[np.arange(4000) % 3])
    run = evaluate(rare_class() | {"group": groups}, {"metric": "top1", "each": "group", "max_drop": 0.3}).runs["s"]
    assert (run.verdict, "group night" in run.rules[0].reason) == ("fail", True)
    assert ["group night" in one.message for one in run.findings] == [False, True]


# z squared for two-sided tails of 0.05 / 8 and 0.05 / 2
@pytest.mark.parametrize(("each", "samples", "z2"), [("class", 100, 7.476773), ("group", 400, 5.023886)])
def test_each_shares_the_confidence(evaluate, each, samples, z2):
    groups = {"group": np.array(["a", "b"]).repeat(400)} if each == "group" else {}
    (rule,) = evaluate(classes(800) | groups, {"metric": "top1", "each": each, "max_drop": 0.1}).runs["s"].rules
    assert (rule.verdict, rule.interval[1]) == ("pass", pytest.approx(z2 / (samples + z2)))


def test_a_class_without_samples_is_not_vouched_for(evaluate):
    (rule,) = (
        evaluate(classes(700, np.arange(700) % 7), {"metric": "top1", "each": "class", "max_drop": 0.1}).runs["s"].rules
    )
    assert (rule.verdict, "first 7" in rule.reason) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"metric": "top1", "each": "group", "max_drop": 0.1}, "needs groups"),
        ({"metric": "mae", "each": "class", "max_drop": 0.1}, "has no classes"),
        (SQNR | {"each": "class"}, "applies to a metric"),
    ],
)
def test_each_is_refused_where_there_is_nothing_to_split_by(evaluate, rule, message):
    arrays = classes(20)
    with pytest.raises(InputError, match=message):
        evaluate(arrays | {"label": arrays["x"]} if rule.get("metric") == "mae" else arrays, rule)


def test_quiet_samples_are_found_and_can_be_bounded(evaluate):
    x = normal(200, 8)
    x[5:25] *= 0.001
    run = evaluate({"x": x}, SQNR, {"outputs": "*", "min_sample_sqnr_db": 10}, calibration=1.01 * x).runs["s"]
    # They round to zero, which leaves as much noise as signal.
    assert [(rule.verdict, rule.figure == pytest.approx(0)) for rule in run.rules] == [("pass", False), ("fail", True)]
    assert run.outputs[0].worst_sample in range(5, 25)
    assert [(one.kind, one.message[:9]) for one in run.findings] == [("uneven_loss", "20 of 200")]


@pytest.mark.parametrize("last", ["Identity(a)", "Sigmoid(a)"])
def test_a_single_value_near_zero_is_no_quiet_sample(evaluate, last):
    x, text = normal(2000, 8), f"g (float[1, 8] x) => (float[1, 1] y) {{ a = MatMul(x, w) y = {last} }}"
    assert evaluate({"x": x}, SQNR, calibration=1.01 * x, text=text, w=2 * normal(8, 1)).runs["s"].findings == []


@pytest.mark.parametrize("count", [6, 40])
def test_a_collapse_on_few_samples_fails(evaluate, count):
    x = normal(count, 8)
    assert evaluate({"x": x, "label": x}, {"metric": "mae", "max_drop": 0.02}, calibration=x / 100).verdict == "fail"


def test_a_collapse_in_every_one_of_few_groups_fails(evaluate):
    arrays = classes(200, 1 + np.arange(200) % 7) | {"group": np.arange(200) % 2}
    assert evaluate(arrays, TOP1, calibration=1e5 * arrays["x"]).verdict == "fail"


def test_the_margin_is_from_the_end_that_decides_and_layer_rules_show_their_samples(evaluate, tmp_path):
    report = evaluate(classes(500), TOP1, {"layers": "*", "min_sqnr_db": 20})
    rule = report.runs["s"].rules[0]
    assert rule.margin == pytest.approx(0.01 - 3.841459 / 503.841459)
    assert wording.rule_margin(rule) == "+0.0024"
    for text in (summary_markdown(report), (tmp_path / "result/report.html").read_text()):
        assert "Rules on layers rest on 32 of the 500 samples." in text


def test_an_overflow_on_a_sample_that_calibrated_still_fails(evaluate):
    x = classes(100)["x"]
    x[0] *= 3e4
    report = evaluate({"x": x}, SQNR, calibration=x[:5], schemes={"s": {"precision": "fp16"}})
    assert (report.verdict, objections(report)) == ("fail", ["nonfinite"])


DEAD = 1e4 * classes(64, seed=9)["x"]  # ranges so wide that every value rounds to zero
SCORE = """
class Score:
    name, direction, unit, needs_labels = "score", "{}", "", True
    def score(self, prediction, sample):
        return {}
"""


@pytest.mark.parametrize(
    ("direction", "score", "calibration"),
    [
        ("higher", "float(prediction.argmax() == str(sample.label))", None),
        ("lower", "float(prediction.argmax() != str(sample.label))", None),
        ("lower", "float(prediction.argmax() == sample.label) + sample.index / 1e4", DEAD),
    ],
    ids=["always zero", "always one", "wrong direction"],
)
def test_a_slip_in_ones_own_metric_gives_no_pass(evaluate, tmp_path, direction, score, calibration):
    (tmp_path / "own.py").write_text(SCORE.format(direction, score))
    rule, metrics = {"metric": "score", "max_drop": 0.05}, [f"{tmp_path}/own.py:Score"]
    report = evaluate(classes(500), rule, calibration=calibration, metrics=metrics)
    assert report.verdict == "inconclusive"
    assert "near_chance" in objections(report) or "far better" in report.runs["s"].rules[0].reason


def test_each_group_does_not_tell_a_baseline_from_a_constant(evaluate):
    arrays = classes(2000, (np.arange(2000) < 10).astype(int)) | {"group": np.arange(2000) % 2}
    report = evaluate(arrays, {"metric": "top1", "each": "group", "max_drop": 0.02})
    assert (report.verdict, objections(report)) == ("inconclusive", ["constant_baseline"])


def test_a_mean_over_classes_is_as_sure_as_its_rarest(evaluate):
    report = evaluate(classes(1000, (np.arange(1000) < 100).astype(int)), {"metric": "f1", "max_drop": 0.01})
    # 3.69 unseen changes among the 100 samples of one of two classes
    assert report.verdict == "inconclusive"
    assert report.runs["s"].metrics["f1"].delta_ci[0] == pytest.approx(-3.688879 / 200)


@pytest.mark.parametrize(
    ("rule", "verdict"), [(TOP1 | {"max_drop": 0.002}, "fail"), (SQNR | {"min_sqnr_db": 32}, "inconclusive")]
)
def test_calibrating_on_the_samples_that_fail_does_not_hide_them(evaluate, rule, verdict):
    arrays = rare_class()
    if "outputs" in rule:
        arrays["x"][:20] *= 10
    percentile = {"s": {"precision": "int8", "layers": [{"match": "*", "range": [-5, 5]}]}}
    report = evaluate(arrays, rule, calibration=arrays["x"][:20], schemes=percentile)
    assert report.verdict == verdict


def test_one_sample_is_no_evidence_however_often_it_is_copied(evaluate):
    report = evaluate({"x": classes(1)["x"].repeat(500, axis=0)}, SQNR)
    assert (report.verdict, objections(report)) == ("inconclusive", ["few_samples"])


def test_copies_are_told_before_a_hook_adds_noise(evaluate, tmp_path):
    (tmp_path / "noise.py").write_text(
        "import numpy as np\ndef add(one):\n    return (one['x'] + np.random.normal(0, 1e-3, 8)).astype('f4')[None]"
    )
    source = {"arrays": str(tmp_path / "eval.npz"), "preprocess": f"{tmp_path}/noise.py:add"}
    arrays = {key: np.repeat(values, 60, axis=0) for key, values in classes(12).items()}
    assert evaluate(arrays, TOP1, data={"eval": source}).runs["s"].basis.counted == 12


def test_a_layer_that_is_an_output_is_judged_on_all_samples(evaluate):
    x = classes(500)["x"]
    x[np.random.RandomState(0).permutation(500)[-5:]] *= 100  # the last to be evaluated
    (rule,) = evaluate({"x": x}, {"layers": "*", "min_sqnr_db": 25}).runs["s"].rules
    assert (rule.verdict, rule.samples) == ("fail", 500)


def test_an_output_that_has_become_a_constant_does_not_pass_on_its_offset(evaluate):
    text = "g (float[1, 8] x) => (float[1, 8] y) { a = MatMul(x, w) k = Constant<value_float = 20.0>() y = Add(a, k) }"
    scheme = {"precision": "int8", "layers": [{"match": "a", "range": [-1e4, 1e4]}]}
    report = evaluate(classes(200), SQNR | {"min_sqnr_db": 22}, text=text, schemes={"s": scheme})
    assert (report.runs["s"].rules[0].verdict, objections(report)) == ("pass", ["damaged_output"])


def test_a_ruined_output_needs_a_rule_of_its_own(evaluate):
    text = "g (float[1, 8] x) => (float[1, 8] y, float[1, 8] z) { y = MatMul(x, w) z = MatMul(x, w) }"
    schemes = {"s": {"precision": "int8", "layers": [{"match": "z", "range": [-1, 1]}]}}
    report = evaluate(classes(500), TOP1, text=text, schemes=schemes)
    assert (report.verdict, objections(report)) == ("inconclusive", ["damaged_output"])
    assert (
        evaluate(classes(500), TOP1, {"outputs": "z", "min_cosine": 0.8}, text=text, schemes=schemes).verdict == "pass"
    )


def test_fp32_passes_only_as_a_control(evaluate):
    fp32 = {"s": {"precision": "fp32"}}
    assert evaluate(classes(50), SQNR, schemes=fp32).verdict == "inconclusive"
    assert evaluate(classes(50), SQNR, schemes=fp32 | {"int8": {"precision": "int8"}}).verdict == "pass"


def test_each_fails_where_all_together_do(evaluate):
    arrays = classes(32) | {"group": np.arange(32) // 2}
    assert evaluate(arrays, {"metric": "top1", "each": "group", "max_drop": 0.05}, calibration=DEAD).verdict == "fail"
