"""A target's known shortfall is said on the run, and no rule passes by less."""

import pytest
import yaml
from tiny import config_for, normal, save_model

import quantscope
from quantscope import InputError
from quantscope.config.shortfall import Shortfall
from quantscope.results import Report, Row, RuleResult, Run
from quantscope.results.signoff import TargetFacts
from quantscope.signoff.shortfall import with_shortfall

TEXT = "g (float[1, 8] x) => (float[1, 8] y) { p = MatMul(x, w) y = Tanh(p) }"


def evaluated(folder, target, precision, limits=()):
    signoff = {"signoff": {"rules": [{"outputs": "y", "min_sqnr_db": limit} for limit in limits]}} if limits else {}
    model = save_model(folder, TEXT, w=normal(8, 8, scale=0.2))
    config = config_for(model, {"x": normal(16, 8)}, {"s": {"precision": precision}}, target=target, **signoff)
    return quantscope.evaluate(config).runs["s"]


@pytest.mark.parametrize(("target", "precision", "db"), [("rknn", "int8", 2.5), ("qnn-htp", "fp16", 28)])
def test_a_rule_must_pass_by_the_shortfall(tmp_path, target, precision, db):
    run = evaluated(tmp_path, target, precision)
    assert any(f"up to {db} dB too high" in note for note in run.notes)
    figure = run.outputs[0].sqnr_db
    rules = evaluated(tmp_path, target, precision, [figure - db - 0.1, figure - db + 0.1, figure + 0.1]).rules
    assert [rule.verdict for rule in rules] == ["pass", "inconclusive", "fail"]


def test_other_precisions_and_operators_are_not_concerned(tmp_path):
    shortfalls = [
        {"db": 9, "precisions": ["fp16"], "seen": "here"},
        {"db": 9, "precisions": ["int8"], "operators": ["Conv"], "seen": "here"},
    ]
    profile = {"name": "npu", "precisions": ["int8", "fp16"], "shortfalls": shortfalls}
    (path := tmp_path / "npu.yaml").write_text(yaml.safe_dump(profile))
    assert not any("too high" in note for note in evaluated(tmp_path, str(path), "int8").notes)
    shortfalls[1]["operators"] = ["Tan h"]
    path.write_text(yaml.safe_dump(profile))
    with pytest.raises(InputError, match="Did you mean Tanh"):
        evaluated(tmp_path, str(path), "int8")


@pytest.mark.parametrize(
    ("key", "figure", "limit", "source", "verdict"),
    [
        ("max_drop", 0.001, 0.011, "scheme", "pass"),
        ("max_drop", 0.001, 0.009, "scheme", "inconclusive"),
        ("max_drop", 0.001, 0.009, "trace", "pass"),
        ("max_drop", -0.01, 0.0, "scheme", "pass"),
        ("min_cosine", 0.999, 0.989, "scheme", "pass"),
        ("min_cosine", 0.999, 0.991, "scheme", "inconclusive"),
    ],
)
def test_ten_decibels_are_ten_times_the_loss(key, figure, limit, source, verdict):
    target = TargetFacts(name="npu", shortfalls=[Shortfall(db=10, precisions=("int8",), seen="here")])
    run = Run.model_construct(source=source, layers=[Row.model_construct(op="Conv", precision="int8")])
    numbers = {"figure": figure, "limit": limit, "margin": abs(figure - limit)}
    rule = RuleResult(kind="metric", subject="top1", key=key, verdict="pass", reason="", **numbers)
    assert with_shortfall(rule, Report.model_construct(target=target), run).verdict == verdict
