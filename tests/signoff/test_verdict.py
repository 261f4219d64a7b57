import pytest
from made_up import answers, device, judged, row, run
from pydantic import ValidationError

from quantscope import Finding, InputError
from quantscope.config.signoff import Signoff
from quantscope.metrics import Scoreboard
from quantscope.metrics.paired import Paired
from quantscope.results.report import BaselineSummary
from quantscope.results.signoff import TargetFacts

ALL = {"layers": "*", "min_sqnr_db": 20}
OUTPUTS = {"outputs": "*", "min_sqnr_db": 20}
A, B, C = row("a", 40), row("b", 25), row("c", 30)


def only_rule(one_run, rule, **keys):
    return judged({"r": one_run}, rule, **keys).runs["r"].rules[0]


def finding(kind):
    return Finding(kind=kind, severity="error", layer="b", message="")


def records(name, paired):
    to_arrays = Scoreboard(["top1"]).to_arrays
    parts = {"metrics": to_arrays(paired.run), "baseline_metrics": to_arrays(paired.baseline)}
    return {f"{name}/{part}/{key}": values for part, arrays in parts.items() for key, values in arrays.items()}


@pytest.mark.parametrize(
    ("pattern", "limit", "verdict", "worst", "margin"),
    [
        ("*", 25, "pass", "b", 0),
        ("*", 26, "fail", "b", -1),
        ("[ac]", 26, "pass", "c", 4),
        ("a_relu", 26, "pass", "a", 14),
        ("b_out", 26, "fail", "b", -1),
    ],
)
def test_the_worst_selected_layer_decides(pattern, limit, verdict, worst, margin):
    result = only_rule(run(A, B, C), {"layers": pattern, "min_sqnr_db": limit})
    assert (result.verdict, result.worst_layer, result.margin) == (verdict, worst, margin)


def test_each_limit_of_a_rule_is_judged():
    report = judged({"r": run(A, B, C)}, {**OUTPUTS, "min_cosine": 0.9999})
    assert [(one.key, one.verdict) for one in report.runs["r"].rules] == [
        ("min_sqnr_db", "pass"),
        ("min_cosine", "fail"),
    ]


def test_a_glob_reports_what_it_skipped_and_what_the_run_lacks():
    result = only_rule(device(row("a", None, status="zero_reference"), C), ALL)
    assert result.verdict == "pass"
    assert result.coverage.model_dump() == {"selected": 3, "checked": 1, "failed": 0, "absent": 1, "skipped": 1}


def test_a_glob_covers_a_tensor_that_the_device_dumped_from_inside_a_layer():
    assert only_rule(device(A, row("inner", 3, tensor="b_in"), B, C), ALL).verdict == "fail"


@pytest.mark.parametrize("pattern", ["b", "b_relu", "b_out", "b_in", "b*"])
def test_an_absent_tensor_fails_though_a_later_row_covers_its_nodes(pattern):
    covering = row("c", nodes=["b", "b_relu", "c"])
    assert only_rule(device(A, covering), {"layers": pattern, "min_sqnr_db": 1}).verdict == "fail"


def test_a_trace_without_the_output_fails_output_and_metric_rules():
    trace = device(A, B, outputs=[], trace={"missing_outputs": ["c_out"]})
    assert only_rule(trace, OUTPUTS).verdict == "fail"
    assert only_rule(trace, {"metric": "top1", "min": 0.5}, metrics=["top1"]).verdict == "fail"


@pytest.mark.parametrize(
    ("last", "limit", "advice"),
    [
        (row("c", None, status="zero_reference", masked_pct=0), "min_sqnr_db", "all zeros"),
        (row("c", None, status="zero_reference", masked_pct=40), "min_sqnr_db", "is a mask or not finite"),
        (row("c", None, status="zero_reference"), "min_sqnr_db", "is empty"),
        (row("c", 50, status="data_dependent"), "min_sqnr_db", "metric rule"),
        (row("c", None, status="exact", equal_pct=100), "min_sqnr_db", "min_equal_pct"),
        (C, "min_channel_sqnr_db", "more samples"),
    ],
)
def test_an_undefined_figure_is_no_pass(last, limit, advice):
    result = only_rule(run(A, B, last), {"outputs": "*", limit: 10})
    assert result.verdict == "inconclusive"
    assert advice in result.reason


def test_a_dead_layer_is_not_skipped_for_lack_of_a_cosine():
    assert only_rule(run(A, row("b", 0, cosine=None), C), {"layers": "*", "min_cosine": 0.9}).verdict == "fail"


@pytest.mark.parametrize(
    ("one_run", "fields", "verdict", "kind"),
    [
        (run(A, row("b", 60, status="nonfinite"), C), {}, "fail", "nonfinite"),
        (run(A, row("b", None, status="shape_mismatch"), C), {}, "fail", "shape_mismatch"),
        (device(A, B, C, findings=[finding("device_fault")]), {}, "fail", "device_fault"),
        (device(A, B, C, findings=[finding("input_mismatch")]), {}, "inconclusive", "input_mismatch"),
        (run(A, B, C), {"baseline": BaselineSummary(near_chance=True)}, "inconclusive", "near_chance"),
    ],
)
def test_objections_outrank_rules_that_pass(one_run, fields, verdict, kind):
    report = judged({"r": one_run}, OUTPUTS, **fields)
    assert report.runs["r"].rules[0].verdict == "pass"
    assert (report.verdict, [one.kind for one in report.runs["r"].objections]) == (verdict, [kind])


def test_a_cap_does_not_lift_a_failure():
    assert judged({"r": run(A, B, row("c", 3))}, OUTPUTS, baseline=BaselineSummary(near_chance=True)).verdict == "fail"


@pytest.mark.parametrize(
    ("engine", "op", "bit_exact", "verdict"),
    [
        ("onnxruntime", "Softmax", True, "inconclusive"),
        ("onnxruntime", "Conv", False, "pass"),
        ("tvm", "Conv", True, "inconclusive"),
        ("tvm", "Softmax", True, "pass"),
    ],
)
def test_float_simulation_cannot_pass_a_bit_exact_target(engine, op, bit_exact, verdict):
    simulated = run(A, B, row("c", op=op, arithmetic="simulated"), engine=engine)
    assert judged({"r": simulated}, ALL, target=TargetFacts(name="t", bit_exact=bit_exact)).verdict == verdict


def test_a_doubtful_match_matters_only_under_a_rule():
    runs = {"r": device(A, row("b", doubtful=True), C)}
    assert [judged(runs, rule).verdict for rule in (ALL, OUTPUTS)] == ["inconclusive", "pass"]


@pytest.mark.parametrize(("doubtful", "verdict"), [(False, "pass"), (True, "inconclusive")])
def test_a_trace_is_paired_with_the_baseline_on_its_own_samples(doubtful, verdict):
    labels = [0, 1] * 300
    paired = Paired(answers(labels, labels), answers(labels, labels))
    others = Scoreboard(["top1"]).to_arrays(answers([0] * 7, [1] * 7))
    details = records("r", paired) | {f"baseline/metrics/{key}": values for key, values in others.items()}
    trace = device(
        A, B, row("c", doubtful=doubtful), metrics=Scoreboard(["top1"]).summarize(paired.run, paired.baseline)
    )
    report = judged({"r": trace}, {"metric": "top1", "max_drop": 0.01}, metrics=["top1", "f1"], details=details)
    assert (report.verdict, report.runs["r"].rules[0].samples) == (verdict, 600)


def test_a_rule_says_when_its_figure_is_against_another_trace():
    assert "the trace emulation" in only_rule(device(A, B, C, trace={"reference": "emulation"}), ALL).reason


@pytest.mark.parametrize(
    ("gating", "verdict"),
    [
        (None, "fail"),
        (["good"], "pass"),
        ("good", "pass"),
        (["good", "unsure"], "inconclusive"),
        (["bad", "unsure"], "fail"),
    ],
)
def test_only_the_named_runs_decide(gating, verdict):
    runs = {"good": run(A, B, C), "unsure": device(A, B, row("c", doubtful=True)), "bad": run(A, B, row("c", 3))}
    report = judged(runs, ALL, signoff={"runs": gating})
    assert report.verdict == verdict
    assert [one.verdict for one in report.runs.values()] == ["pass", "inconclusive", "fail"]


@pytest.mark.parametrize(
    ("rule", "signoff", "message"),
    [
        ({"layers": "b_rel", "min_sqnr_db": 1}, {}, "nearest layer is 'b'"),
        ({"layers": "z*", "min_sqnr_db": 1}, {}, "matches no layer"),
        ({"outputs": "b_out", "min_sqnr_db": 1}, {}, "nearest is 'c_out'"),
        ({"metric": "top1", "min": 0.5}, {}, "not measured"),
        (ALL, {"runs": ["int9"]}, "Did you mean 'int8'"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error(rule, signoff, message):
    with pytest.raises(InputError, match=message):
        judged({"int8": run(A, B, C)}, rule, signoff=signoff)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"rules": []}, "no rules"),
        ({"rules": [ALL], "runs": []}, "sign off nothing"),
        ({"rules": [ALL], "confidence": 95}, "such as 0.95"),
        ({"rules": [{"layers": "*"}]}, "no limit"),
        ({"rules": [{"min": 0.5}]}, "exactly one"),
        ({"rules": [{**ALL, "metric": "top1"}]}, "exactly one"),
        ({"rules": [{"metric": "top1", "min_sqnr_db": 3}]}, "does not apply"),
        ({"rules": [{"metric": "top1", "min_relative": 99}]}, "write 0.99"),
        ({"rules": [{"metric": "top1", "max_drop": float("nan")}]}, "finite"),
        ({"rules": [{"outputs": "*", "min_within_tolerance_pct": 0.95}]}, "Write 95"),
    ],
)
def test_a_section_that_could_mislead_is_refused(section, message):
    with pytest.raises(ValidationError, match=message):
        Signoff.model_validate(section)


def test_a_trace_that_stops_short_passes_only_a_rule_on_what_it_holds():
    trace = device(A, B, outputs=[], trace={"missing_outputs": ["c_out"]})
    assert only_rule(trace, ALL).verdict == "inconclusive"
    assert only_rule(trace, ALL | {"layers": "[ab]"}).verdict == "pass"


def test_a_share_to_lose_is_not_taken_for_the_share_to_keep():
    with pytest.raises(ValidationError, match=r"write 0\.99"):
        Signoff.model_validate({"rules": [{"metric": "top1", "min_relative": 0.01}]})
