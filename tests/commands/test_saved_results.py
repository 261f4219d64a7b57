import hashlib
import json
import py_compile
import shutil

import numpy as np
import pytest
import yaml
from made_up import row, run
from PIL import Image
from tiny import command, config_for, normal, reference_outputs, small_cnn

import quantscope
from quantscope import Finding, InputError, MetricResult
from quantscope.report.regression import Limits, run_changes


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def mismatches(folder, **keys):
    return {(one.role, one.status) for one in quantscope.verify(folder, **keys).checks if one.status != "ok"}


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [("seed=0", 0, "PASS"), ("signoff.rules.1.min_sqnr_db=60", 1, "FAIL"), ("data.eval.limit=10", 3, "INCONCLUSIVE")],
)
def test_eval_ends_with_the_verdict_the_reports_path_and_an_exit_code(passing, tmp_path, change, code, word):
    done = command("eval", passing.parent / "config.yaml", "--set", change, "--output", tmp_path)
    *_, verdict, path = done.stdout.splitlines()
    assert (done.returncode, path) == (code, f"Report: {tmp_path / 'report.html'}")
    assert verdict.startswith(f"Sign-off: {word}.")
    if code == 0:
        for name in ("report.json", "details.npz", "summary.md", "junit.xml"):
            assert (tmp_path / name).read_bytes() == (passing / name).read_bytes()


def test_rules_are_checked_before_calibration(passing, tmp_path, monkeypatch):
    monkeypatch.setattr("quantscope.commands.experiment.Experiment.plans", None)
    with pytest.raises(InputError, match=r"signoff\.rules\.1: 'conv3' matches no layer"):
        quantscope.evaluate(passing.parent / "config.yaml", output=tmp_path, overrides=["signoff.rules.1.layers=conv3"])


def test_flipped_samples_are_named_by_their_index_in_the_data(passing, tmp_path):
    coarse = ["schemes.int8.layers=[{match: x, range: [-60, 60]}]", "thumbnails=false"]
    shifts = quantscope.evaluate(passing.parent / "config.yaml", output=tmp_path, overrides=coarse).runs["int8"].shifts
    data = np.load(passing.parent / "data.npz")
    answers = reference_outputs(passing.parent / "model.onnx", {"x": data["x"]})[0].argmax(axis=1)
    assert len(shifts.flips) > 10
    assert all((one.label, one.baseline) == (data["label"][one.sample], answers[one.sample]) for one in shifts.flips)
    assert "image/jpeg" not in (tmp_path / "report.html").read_text()


def test_rendering_again_gives_the_same_bytes(passing, result, tmp_path):
    (result / "report.html").unlink()
    quantscope.render(result)
    quantscope.render(result / "report.json", output=tmp_path / "copy")
    assert contents(result) == contents(tmp_path / "copy") == contents(passing)


def test_new_rules_give_what_eval_would_without_the_model_or_the_data(tmp_path, make_project):
    config = make_project(tmp_path)
    changes = ["signoff.confidence=0.8", "signoff.rules.0={metric: top1, min_relative: 0.999}", "signoff.runs=int8"]
    quantscope.evaluate(config, output=tmp_path / "saved")
    quantscope.evaluate(config, output=tmp_path / "fresh", overrides=changes)
    for name in ("model.onnx", "data.npz", "config.yaml"):
        (tmp_path / name).unlink()
    done = command("report", tmp_path / "saved", *(part for change in changes for part in ("--set", change)))
    assert done.returncode in (1, 3)
    saved, fresh = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("saved", "fresh"))
    history = {"overrides": None, "earlier_signoffs": None}
    assert saved | history == fresh | history


@pytest.mark.parametrize(("other_change", "expected"), [({}, set()), ({"seed": 5}, {("config", "changed")})])
def test_an_edited_config_verifies_once_its_rules_are_applied_if_nothing_else_changed(
    tmp_path, make_project, other_change, expected
):
    config, out = make_project(tmp_path), tmp_path / "out"
    quantscope.evaluate(config, output=out)
    stricter = {"signoff": {"rules": [{"outputs": "y", "min_sqnr_db": 90}]}}
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | stricter | other_change))
    assert mismatches(out) == {("config", "changed")}
    assert quantscope.render(out, rules=config).verdict == "fail"
    assert mismatches(out) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("compare.rtol=0.5", "only `signoff`"),
        ("signoff.rules.0.metric=top5", "not measured"),
        ("signoff.rules.1.layers=nothing", "matches no layer"),
        ("signoff.rules.0.max_dorp=0.1", "Did you mean 'max_drop'"),
    ],
)
def test_bad_new_rules_leave_the_result_as_it_was(passing, result, override, message):
    with pytest.raises(InputError, match=message):
        quantscope.render(result, overrides=[override])
    assert contents(result) == contents(passing)


def test_a_metric_hook_runs_only_if_a_rule_needs_it_and_it_is_unchanged(tmp_path, make_project):
    hook, helper = tmp_path / "hooks.py", tmp_path / "peak_helper.py"
    helper.touch()
    hook.write_text(
        "import peak_helper\n"
        "class Peak:\n    name, direction, unit = 'peak', 'higher', ''\n"
        "    def score(self, prediction, sample):\n        return prediction.max()\n"
    )
    quantscope.evaluate(make_project(tmp_path, metrics=["top1", "hooks.py:Peak"]), output=tmp_path / "out")
    on_peak = ["signoff.rules.0={metric: peak, min: 1000}"]
    assert quantscope.render(tmp_path / "out", overrides=on_peak, output=tmp_path / "other").verdict == "fail"
    helper.write_text("GAIN = 2")
    with pytest.raises(InputError, match=r"peak_helper\.py has changed"):
        quantscope.render(tmp_path / "out", overrides=on_peak)
    hook.write_text("raise SystemExit")
    assert (
        "peak" in quantscope.render(tmp_path / "out", overrides=["signoff.rules.0.max_drop=0.2"]).runs["int8"].metrics
    )
    with pytest.raises(InputError, match=r"hooks\.py has changed"):
        quantscope.render(tmp_path / "out", overrides=on_peak)


def test_an_edited_report_is_caught_and_cannot_be_rendered_clean(result):
    path = result / "report.json"
    path.write_text(path.read_text().replace('"samples": 400', '"samples": 4000'))
    with pytest.raises(InputError, match="has changed"):
        quantscope.render(result)
    assert mismatches(result) == {("result", "changed")}
    (result / "checksums.json").unlink()
    quantscope.render(result)
    assert mismatches(result) == {("result", "missing")}


@pytest.mark.parametrize("name", ["report.json", "details.npz", "run.json"])
def test_a_cut_file_is_named(result, name):
    (result / "checksums.json").unlink()
    (result / name).write_bytes((result / name).read_bytes()[:100])
    with pytest.raises(InputError, match=name):
        quantscope.render(result)


def test_the_report_alone_renders_but_takes_no_new_rules(passing, tmp_path):
    shutil.copy(passing / "report.json", tmp_path)
    assert quantscope.render(tmp_path).verdict == "pass"
    with pytest.raises(InputError, match=r"details\.npz"):
        quantscope.render(tmp_path, overrides=["signoff.confidence=0.9"])


def test_the_evidence_is_sha256_of_the_files(passing):
    evidence = json.loads((passing / "report.json").read_text())["evidence"]
    recorded = {one["role"]: one["sha256"] for one in evidence["inputs"]} | {"encodings": evidence["encodings_sha256"]}
    files = {
        "model": "model.onnx",
        "data.eval": "data.npz",
        "data.calibration": "data.npz",
        "encodings": "out/encodings.json",
    }
    assert recorded == {
        role: hashlib.sha256((passing.parent / name).read_bytes()).hexdigest() for role, name in files.items()
    }
    assert command("verify", passing).returncode == 0


def test_verify_follows_moved_inputs_and_sees_one_changed_byte(passing, tmp_path):
    copy = shutil.copytree(passing.parent, tmp_path / "copy")
    moved = {str(passing.parent): copy}
    assert mismatches(copy / "out", moved=moved) == set()
    (copy / "model.onnx").write_bytes((copy / "model.onnx").read_bytes() + b"\0")
    (copy / "data.npz").unlink()
    expected = {("model", "changed"), ("data.eval", "missing"), ("data.calibration", "missing")}
    assert mismatches(copy / "out", moved=moved) == expected


def test_verify_names_the_one_changed_image_of_a_folder(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number in range(10):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8)).save(
            photos / f"{number}.png"
        )
    config = config_for(small_cnn(tmp_path), {"x": normal(4, 3, 8, 8)})
    config["data"]["eval"] = {"images": str(photos), "preprocess": {"divide": 255}}
    digest = quantscope.evaluate(config, output=tmp_path / "out").evidence.inputs[1]
    listing = "".join(
        f"{hashlib.sha256(one.read_bytes()).hexdigest()}  {one.name}\n" for one in sorted(photos.iterdir())
    )
    assert (digest.files, digest.sha256) == (10, hashlib.sha256(listing.encode()).hexdigest())
    shutil.copy(photos / "3.png", photos / "7.png")
    done = command("verify", tmp_path / "out")
    assert done.returncode == 1
    assert [line.strip() for line in done.stdout.splitlines() if ".png" in line] == ["7.png"]


def test_a_devices_trace_is_signed_off_and_verified_like_a_scheme(passing, tmp_path):
    config = passing.parent / "config.yaml"
    quantscope.evaluate(config, output=tmp_path / "saved", overrides=["save_traces=true", "compare.samples=30"])
    dump = tmp_path / "saved/traces/int8"
    samples = [int(name) for name in json.loads((dump / "manifest.json").read_text())["samples"]]
    data = np.load(passing.parent / "data.npz")
    np.savez(tmp_path / "inputs.npz", x=data["x"][samples], label=data["label"][samples])
    board = [f"traces.board={{path: {dump}, inputs: {tmp_path / 'inputs.npz'}}}", "signoff.runs=board"]
    report = quantscope.evaluate(config, output=tmp_path / "out", overrides=board)
    rules = [(rule.verdict, rule.samples) for rule in report.runs["board"].rules]
    assert (report.verdict, rules) == ("inconclusive", [("inconclusive", 30), ("pass", 8)])
    assert quantscope.render(tmp_path / "out", overrides=["signoff.rules.0.max_drop=0.4"]).verdict == "pass"
    (dump / "manifest.json").write_text("{}")
    assert mismatches(tmp_path / "out") == {("traces.board.path", "changed")}


def test_diff_gates_on_a_run_that_got_worse_and_not_on_one_that_got_better(passing, tmp_path):
    coarse = ["schemes.int8.layers=[{match: x, range: [-200, 200]}]"]
    worse = quantscope.evaluate(passing.parent / "config.yaml", output=tmp_path / "worse", overrides=coarse)
    done = command("diff", passing, tmp_path / "worse", "--output", tmp_path)
    changes = [one for one in json.loads((tmp_path / "diff.json").read_text())["changes"] if one["regression"]]
    assert done.returncode == 1
    assert {"verdict", "metric", "output"} <= {one["kind"] for one in changes}
    assert {one["run"] for one in changes} == {"int8"}
    top1 = next(one for one in changes if one["kind"] == "metric")
    assert top1["delta_ci"][0] < top1["delta"] < top1["delta_ci"][1] < 0
    assert top1["new"] == f"{worse.runs['int8'].metrics['top1'].value:.4f}"
    assert "schemes.int8.layers.0.range" in (tmp_path / "diff.md").read_text()
    assert not quantscope.diff(tmp_path / "worse", passing).regression
    assert quantscope.diff(passing, passing).changes == []


def test_diff_pairs_runs_and_notices_other_samples_and_a_lost_run(passing, tmp_path):
    assert quantscope.diff(passing, passing, pairs={"int16": "int8"}).regression
    fewer = ["schemes={int8: {precision: int8}}", "data.eval.limit=300"]
    quantscope.evaluate(passing.parent / "config.yaml", output=tmp_path, overrides=fewer)
    difference = quantscope.diff(passing, tmp_path)
    assert [(one.kind, one.run) for one in difference.changes if one.regression] == [("run", "int16")]
    assert any("not paired" in line for line in difference.context)
    with pytest.raises(InputError, match="no run 'int9'"):
        quantscope.diff(passing, tmp_path, pairs={"int8": "int9"})


def test_diff_sees_a_new_run_that_fails(passing, tmp_path):
    added = ["schemes.coarse={precision: int8, layers: [{match: x, range: [-200, 200]}]}"]
    quantscope.evaluate(passing.parent / "config.yaml", output=tmp_path, overrides=added)
    changes = quantscope.diff(passing, tmp_path).changes
    assert [(one.run, one.kind, one.new) for one in changes if one.regression] == [("coarse", "verdict", "fail")]


def test_diff_pairs_a_mean_of_ones_own_without_running_it(tmp_path, make_project):
    (tmp_path / "hooks.py").write_text(
        "class Rough:\n    name, direction, unit = 'rough', 'lower', ''\n"
        "    def score(self, prediction, sample):\n"
        "        return sample.index + len(set(prediction.ravel().tolist())) / -100 + prediction.max() / 1e6\n"
    )
    config = make_project(tmp_path, metrics=["top1", "hooks.py:Rough"])
    quantscope.evaluate(config, output=tmp_path / "out")
    (tmp_path / "hooks.py").unlink()
    changes = quantscope.diff(tmp_path / "out", tmp_path / "out", pairs={"int16": "int8"}).changes
    # The scores spread over hundreds, so only a paired interval can show a change of under 0.01.
    assert [(one.regression, one.delta < 0.01) for one in changes if one.subject == "rough"] == [(True, True)]


@pytest.mark.parametrize("name", ["held_samples.npy", "held_helper.py"])
def test_verify_covers_what_a_hook_reads(tmp_path, name):
    np.save(tmp_path / "held_samples.npy", normal(6, 1, 3, 8, 8))
    (tmp_path / "held_helper.py").write_text("GAIN = 1\n")
    py_compile.compile(tmp_path / "held_helper.py")
    (tmp_path / "source.py").write_text(
        "import pathlib, numpy, quantscope, held_helper\n"
        "def load():\n"
        "    pathlib.Path(__file__).with_name('log.txt').write_text('loading')\n"
        "    inputs = numpy.load(pathlib.Path(__file__).with_name('held_samples.npy'))\n"
        "    return [quantscope.Sample({'x': one * held_helper.GAIN}) for one in inputs]\n"
    )
    config = config_for(small_cnn(tmp_path), {"x": normal(4, 3, 8, 8)})
    config["data"]["eval"] = {"python": f"{tmp_path}/source.py:load"}
    quantscope.evaluate(config, output=tmp_path / "out")
    assert mismatches(tmp_path / "out") == set()
    assert ["only those listed" in note for note in quantscope.verify(tmp_path / "out").notes] == [False, True]
    (tmp_path / "log.txt").unlink()
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes() + b"\n")
    assert mismatches(tmp_path / "out") == {("read by a hook", "changed")}


def metric(value, higher_is_better=True):
    return {"m": MetricResult(value=value, delta=0, delta_ci=None, samples=9, higher_is_better=higher_is_better)}


FAULT = Finding(kind="clipping", severity="error", layer="a", message="")


@pytest.mark.parametrize(
    ("old", "new", "interval", "limits", "regresses"),
    [
        (run(row("a", 30)), run(row("a", 29.1)), None, {}, False),
        (run(row("a", 30)), run(row("a", 28.9)), None, {}, True),
        (run(row("a", 30)), run(row("a", 28.9)), None, {"max_db": 2}, False),
        (run(row("a", 300)), run(row("a", 130)), None, {}, False),
        (run(row("a", worst_channel_sqnr_db=25)), run(row("a", worst_channel_sqnr_db=0)), None, {}, True),
        (run(row("a", None, equal_pct=99)), run(row("a", None, equal_pct=90)), None, {}, True),
        (run(row("a"), row("b")), run(row("a", 10), row("b")), None, {}, False),
        (run(row("a"), outputs=[]), run(row("a", 10), outputs=[]), None, {}, True),
        (run(row("a"), row("b")), run(row("a", status="nonfinite"), row("b")), None, {}, True),
        (run(row("a")), run(row("a"), outputs=[]), None, {}, True),
        (run(row("a")), run(row("a"), findings=[FAULT]), None, {}, True),
        (run(verdict="pass"), run(), None, {}, True),
        (run(verdict="fail"), run(verdict="inconclusive"), None, {}, False),
        (run(metrics=metric(0.8)), run(metrics=metric(0.79)), (-0.03, 0.01), {}, False),
        (run(metrics=metric(0.8)), run(metrics=metric(0.79)), (-0.03, 0.01), {"max_drop": 0.005}, True),
        (run(metrics=metric(0.8)), run(metrics=metric(0.79)), (-0.015, -0.005), {}, True),
        (run(metrics=metric(0.8)), run(metrics=metric(0.79)), (-0.015, -0.005), {"max_drop": 0.01}, False),
        (run(metrics=metric(1, False)), run(metrics=metric(2, False)), (0.5, 1.5), {}, True),
        (run(metrics=metric(0.8)), run(metrics=metric(None)), None, {}, True),
        (run(metrics=metric(0.8)), run(), None, {}, True),
    ],
)
def test_what_counts_as_a_regression(old, new, interval, limits, regresses):
    changes = run_changes("r", old, new, {"m": interval} if interval else {}, Limits(**limits))
    assert any(change.regression for change in changes) == regresses


def test_diff_sees_a_second_failed_rule_of_a_run_that_failed_already(result):
    quantscope.render(result, overrides=["signoff.rules.0={metric: top1, min: 0.99}"])
    old = quantscope.Report.model_validate_json((result / "report.json").read_bytes()).runs["int8"]
    new = old.model_copy(update={"rules": [rule.model_copy(update={"verdict": "fail"}) for rule in old.rules]})
    changes = run_changes("int8", old, new, {}, Limits())
    assert [(one.kind, one.subject, one.regression) for one in changes] == [("rule", "* min_sqnr_db 15", True)]
