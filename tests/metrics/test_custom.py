import numpy as np
import pytest

from quantscope.core.errors import InputError

HEAD = "import numpy as np\nclass M:\n    name = 'own'\n    direction = 'lower'\n    unit = 'm'\n"
ERROR = "    def score(self, prediction, sample): return abs(prediction.item() - sample.label)\n"
RATIO = "    def score(self, prediction, sample): return prediction.item(), sample.label\n"
LABELS = np.arange(1.0, 121)
OUTPUTS = LABELS + np.random.RandomState(0).randn(120)


def test_a_mean_equals_the_built_in_one(summary):
    results = summary(["h.py:M", "mae"], LABELS, OUTPUTS, LABELS + 0.5, hooks=HEAD + ERROR)
    assert results["own"].model_dump(exclude={"unit"}) == results["mae"].model_dump(exclude={"unit"})
    assert (results["own"].value, results["own"].unit) == (pytest.approx(abs(OUTPUTS - LABELS).mean()), "m")


def test_zeros_and_ones_get_a_score_interval(summary):
    result = summary(["h.py:M"], np.zeros(20), np.arange(20.0) % 2, hooks=HEAD + ERROR)["own"]
    assert (result.interval, result.delta_ci) == ("score", pytest.approx((-0.1611, 0.1611), abs=1e-4))


def test_an_aggregate_is_resampled(summary):
    aggregate = "    def aggregate(self, scores, weights): return np.divide(*(weights @ scores))"
    result = summary(["h.py:M"], LABELS, OUTPUTS, LABELS, hooks=HEAD + RATIO + aggregate)["own"]
    assert result.value == pytest.approx(OUTPUTS.sum() / LABELS.sum())
    half_width = 1.96 * np.std(OUTPUTS - LABELS) * 120**0.5 / LABELS.sum()
    assert result.delta_ci[1] - result.delta == pytest.approx(half_width, rel=0.15)


def test_nan_makes_it_null(summary):
    assert summary(["h.py:M"], [0, 0], [0, np.nan], [0.0, 0.0], hooks=HEAD + ERROR)["own"].value is None


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (HEAD.replace("'lower'", "None") + ERROR, "which way is better"),
        (HEAD.replace("'own'", "'top1'") + ERROR, "Give it its own name"),
        (HEAD, "needs a method score"),
        (HEAD + RATIO, "returned 2 numbers"),
        (HEAD + "    def score(self, prediction, sample): pass", "NoneType"),
        (HEAD + "    def score(self, prediction, sample): return 1 / (sample.index - 3)", "line 6: .* on sample 3"),
        (HEAD + ERROR + "    def aggregate(self, scores, weights): return scores.mean()", "not follow its weights"),
    ],
)
def test_a_faulty_class_is_refused(summary, hooks, message):
    with pytest.raises(InputError, match=message):
        summary(["h.py:M"], LABELS, OUTPUTS, hooks=hooks)
