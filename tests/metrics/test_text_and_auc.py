"""reference_figures.json has jiwer's and scikit-learn's figures: as they are, and with the samples' `weights`."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from tiny import config_for, save_model

import quantscope
from quantscope import InputError
from quantscope.core import Sample
from quantscope.metrics.records import table_of
from quantscope.metrics.scoreboard import BUILT_IN

REFERENCE = json.loads(Path(__file__).with_name("reference_figures.json").read_text(encoding="utf-8"))
LOGITS, CLASSES, TAGS = (np.array(REFERENCE["auc"][key]) for key in ("logits", "classes", "tags"))


def figures(name, predictions, labels, **fields):
    metric, pairs = BUILT_IN[name], zip(predictions, labels, strict=True)
    records = [{name: metric.record(one, one, Sample({}, label, **fields))} for one, label in pairs]
    return metric.statistic(table_of(records, name))(np.array([[1] * 15, REFERENCE["weights"]], float)).tolist()


@pytest.mark.parametrize("name", ["cer", "wer"])
def test_error_rates_are_jiwers(name):
    assert figures(name, REFERENCE["predictions"], REFERENCE["labels"]) == pytest.approx(REFERENCE[name], abs=1e-12)


@pytest.mark.parametrize(
    ("key", "predictions", "labels"),
    [
        ("one score", LOGITS[:, 1], CLASSES % 2),
        ("two logits", LOGITS[:, :2], CLASSES % 2),
        ("classes figure", LOGITS, CLASSES),
        ("classes figure", softmax(LOGITS, axis=1), CLASSES),
        ("tags figure", LOGITS, TAGS),
    ],
)
def test_auc_is_scikit_learns(key, predictions, labels):
    assert figures("auc", predictions, labels) == pytest.approx(REFERENCE["auc"][key], abs=1e-12)


def test_auc_pools_the_steps_of_a_sequence():
    found = figures("auc", LOGITS[:, :, None, None], TAGS, steps=3)
    assert found == pytest.approx(REFERENCE["auc"]["steps"], abs=1e-12)


def test_a_dead_output_scores_a_half_and_nan_scores_nothing(summary):
    labels = [0, 1, 0, 1]
    baseline = [[0.1], [0.9], [0.2], [0.8]]
    assert summary(["auc"], labels, [[0.0]] * 4, baseline)["auc"].delta == -0.5
    assert summary(["auc"], labels, [[np.nan], *baseline[1:]], baseline)["auc"].value is None
    assert summary(["auc"], [1] * 4, baseline)["auc"].value is None


def test_an_unchanged_auc_leaves_room_for_the_rarer_side(summary):
    labels = np.arange(200) < 10
    result = summary(["auc"], labels, labels[:, None] * 1.0)["auc"]
    assert result.delta_ci[0] == pytest.approx(np.log(0.025) / 10)


def test_auc_refuses_labels_that_are_not_0_or_1(summary):
    with pytest.raises(InputError, match="needs a label of 0 or 1"):
        summary(["auc"], [0, 2], [[0.1], [0.2]])


def spoken(tmp_path, margins, **keys):
    """Each sample says `ab ba`. A small margin is lost in int8, and the text with it."""
    model = save_model(tmp_path, "m (float[1, 6, 4] x) => (float[1, 6, 4] y) { y = Relu(x) }")
    x = np.eye(4, dtype=np.float32)[[1, 2, 3, 2, 1, 0]] * np.asarray(margins, np.float32)[:, None, None]
    x[:, -1, 0] = 100 + np.arange(len(x))
    postprocess = {"decoder": "ctc", "vocabulary": ["-", "a", "b", "|"]}
    arrays = {"x": x, "label": ["ab ba"] * len(x), "group": np.arange(len(x)) // 2}
    config = config_for(model, arrays, postprocess=postprocess, metrics=["cer", "wer"], compare={"samples": 2}, **keys)
    np.savez(tmp_path / "other.npz", x=x[:1] * 4)
    return config | {"data": config["data"] | {"calibration": {"arrays": str(tmp_path / "other.npz")}}}


def test_rules_on_error_rates_go_by_groups(tmp_path):
    rules = [{"metric": "wer", "max_drop": 0.2}, {"metric": "cer", "max": 0.01}]
    report = quantscope.evaluate(spoken(tmp_path, [0.01] * 20 + [50] * 220, signoff={"rules": rules}))
    run = report.runs["int8"]
    assert report.baseline.metrics == {"cer": 0, "wer": 0}
    assert run.metrics["wer"].value == pytest.approx(20 / 240) == run.metrics["cer"].value
    assert [(rule.verdict, rule.groups) for rule in run.rules] == [("pass", 120), ("fail", 120)]


def test_a_limit_in_percent_is_refused(tmp_path):
    with pytest.raises(InputError, match="is one point"):
        quantscope.evaluate(spoken(tmp_path, [50] * 4, signoff={"rules": [{"metric": "wer", "max_drop": 1}]}))


def test_the_cache_follows_the_vocabulary(tmp_path):
    config, path, found = spoken(tmp_path, [50] * 4, cache=True), tmp_path / "tokens.txt", []
    for tokens, options in (("-ab|", {}), ("-Ab|", {}), ("-Ab|", {"ignore_case": True})):
        path.write_text("\n".join(tokens))
        report = quantscope.evaluate(config | {"postprocess": {"decoder": "ctc", "vocabulary": str(path), **options}})
        found.append(report.runs["int8"].metrics["cer"].value)
    assert found == [0, 0.4, 0]
    assert "postprocess.vocabulary" in [digest.role for digest in report.evidence.inputs]
