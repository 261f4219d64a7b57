import numpy as np
import pytest

from quantscope.core.errors import InputError
from quantscope.metrics import Scoreboard

ONE_HOT = np.eye(10, dtype=np.float32)


def test_top_k_and_agreement_equal_a_stable_sort(summary):
    random = np.random.RandomState(0)
    labels = random.randint(10, size=200)
    baseline = random.randn(200, 10) + 2 * ONE_HOT[labels]
    coarse = np.round(baseline)
    results = summary(["top1", "top5", "agreement"], labels, coarse, baseline)
    ranking = np.argsort(-coarse, axis=1, kind="stable")
    assert results["top1"].value == (ranking[:, 0] == labels).mean()
    assert results["top5"].value == (ranking[:, :5] == labels[:, None]).any(axis=1).mean()
    assert results["top1"].delta == pytest.approx(results["top1"].value - (baseline.argmax(1) == labels).mean())
    assert results["agreement"].value == (coarse.argmax(1) == baseline.argmax(1)).mean()
    assert results["agreement"].delta_ci == pytest.approx(np.subtract(results["agreement"].value_ci, 1))


def test_a_dead_output_scores_chance(summary):
    results = summary(["top1", "top5"], np.arange(10), np.zeros((10, 10)))
    assert (results["top1"].value, results["top5"].value) == (0.1, 0.5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("postprocess", [None, "h.py:top"])
def test_a_non_finite_output_is_wrong(summary, bad, postprocess):
    outputs = ONE_HOT[:4].copy()
    outputs[0, 0] = bad  # argmax would pick it, and it is the label
    hook = {"hooks": "def top(outputs, sample): return outputs['y'].argmax()", "postprocess": postprocess}
    results = summary(["top1", "agreement", "f1"], np.arange(4), outputs, ONE_HOT[:4], **hook)
    assert [(result.value, result.nonfinite) for result in results.values()] == [(0.75, 1), (0.75, 1), (None, 1)]
    assert results["f1"].delta_ci is None


def test_minus_infinity_is_a_masked_class(summary):
    assert summary(["top1"], [1, 0], [[-np.inf, 0], [-np.inf, -np.inf]])["top1"].value == 0.5


def test_two_non_finite_outputs_do_not_agree(evaluate):
    scorer, records, baseline = evaluate(["agreement"], None, np.array([[np.nan, 0], [0, 1], [0, 1]]))
    result = scorer.summarize(records, baseline)["agreement"]
    assert (result.value, result.delta) == pytest.approx((2 / 3, -1 / 3))
    assert scorer.values(baseline) == {}
    assert "not finite on 1 of 3" in scorer.near_chance(baseline)


def test_macro_f1_by_hand(summary):
    result = summary(["f1"], [0, 0, 0, 1, 1, 2], ONE_HOT[[0, 0, 1, 1, 1, 3]])["f1"]
    assert result.value == pytest.approx((4 / 5 + 4 / 5 + 0 + 0) / 4)
    assert not result.enough_samples


def test_equal_runs_do_not_prove_equal_f1(summary):
    labels = np.arange(100) % 2
    result = summary(["f1"], labels, ONE_HOT[labels])["f1"]
    assert result.delta_ci == pytest.approx((-0.0369, 0.0369), abs=1e-4)
    assert result.value_ci == pytest.approx((0.9631, 1), abs=1e-4)


def test_one_hot_labels_and_int8_scores(summary):
    assert summary(["top1"], ONE_HOT[[3, 4]], ONE_HOT[[3, 5]].astype(np.int8))["top1"].value == 0.5


@pytest.mark.parametrize(
    ("name", "labels", "outputs", "message"),
    [
        ("top1", [0, 10], ONE_HOT[:2], "sample 1: .*label is 10, but the model's classes are 0 to 9"),
        ("top1", [0, -1], ONE_HOT[:2], "sample 1: .*label is -1"),
        ("top1", [0, 0.5], ONE_HOT[:2], "label is 0.5"),
        ("top1", [[1, 2], [1, 2]], ONE_HOT[:2], r"label has shape \[2\]"),
        ("top1", ["cat", "dog"], ONE_HOT[:2], "10 classes, but there are 2 names"),
        ("top5", [0, 1], np.eye(5)[:2], "could not miss"),
        ("top5", [0, 1], [0, 1], "only a class id"),
        ("top1", [0, 1], [[0, 1, 2], [1, 0, 2]], "not one score a class"),
        ("agreement", [0, 1], [[0.2], [0.9]], "single score"),
        ("agreement", [0, 1], np.zeros((2, 3, 4)), r"shape \[1, 3, 4\]"),
    ],
)
def test_what_cannot_be_scored_is_refused(summary, name, labels, outputs, message):
    with pytest.raises(InputError, match=message):
        summary([name], labels, outputs)


def test_the_first_sample_exposes_a_later_bad_label(scorer_for):
    scorer, dataset = scorer_for(["top1"], [1, 2, 10])
    with pytest.raises(InputError, match="sample 2"):
        scorer.check({"y": ONE_HOT[:1]}, dataset[0])


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [(["top-1"], [0], "Did you mean top1"), (["f1"], None, "needs labels"), (["map"], [0], "Set postprocess")],
)
def test_faults_that_need_no_model_come_first(scorer_for, names, labels, message):
    with pytest.raises(InputError, match=message):
        scorer_for(names, labels)


@pytest.mark.parametrize(
    ("labels", "predicted", "warns"),
    [
        (np.arange(200) % 10, np.arange(200) // 20, True),
        (np.arange(200) < 10, np.zeros(200), True),  # 95% right by always naming the common class
        (np.arange(200) % 10, np.where(np.arange(200) < 80, np.arange(200) % 10, 0), False),
        (np.arange(4), np.arange(4), False),
        (np.ones(20), np.ones(20), False),
    ],
)
def test_near_chance(evaluate, labels, predicted, warns):
    scorer, _, baseline = evaluate(["top1"], labels.astype(int), ONE_HOT[predicted.astype(int)])
    assert ("near chance" in (scorer.near_chance(baseline) or "")) == warns


def test_saved_records_give_the_same_results_without_the_data(evaluate, tmp_path):
    random = np.random.RandomState(1)
    names, outputs = ["top1", "f1", "agreement"], random.randn(2, 120, 4)
    scorer, records, baseline = evaluate(names, random.randint(4, size=120), *outputs)
    board, restored = Scoreboard(names), []
    for saved in (records, baseline):
        np.savez(tmp_path / "details.npz", **scorer.to_arrays(saved))
        with np.load(tmp_path / "details.npz", allow_pickle=False) as arrays:
            restored.append(board.from_arrays(arrays))
    assert board.summarize(*restored) == scorer.summarize(records, baseline)
    assert board.summarize(*restored, seed=1)["f1"].delta_ci != scorer.summarize(records, baseline)["f1"].delta_ci
