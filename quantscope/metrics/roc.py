"""The area under the ROC curve."""

from typing import Any

import numpy as np

from quantscope.core import Array, Sample
from quantscope.metrics.classification import class_id
from quantscope.metrics.intervals import Statistic
from quantscope.metrics.metric import Metric, NonFinite, ScoreError, as_numbers, mean_of_ratios, overflowed
from quantscope.metrics.records import SampleRecord, Table

# A record has a row for each class, and for each step of a sequence. A lone score is that of class 1.
# Logits of two samples cannot be compared, since each may have any offset, so SOFTMAX takes the place of SCORE if
# any sample's IS_LOGIT. One sample cannot tell: its logits may add up to 1.
CLASS, POSITIVE, SCORE, SOFTMAX, IS_LOGIT = range(5)
_ELEMENTS_AT_ONCE = 2_000_000
_NEAR_CHANCE = 0.55


class RocAuc(Metric):
    """The chance that a positive scores above a negative, with a tie as half: the mean over the classes with both."""

    bounds = (0.0, 1.0)

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        if isinstance(prediction, NonFinite) or overflowed(scores := as_numbers(prediction, "prediction")):
            return np.full((1, 5), np.nan)
        labels = as_numbers(sample.label, "label")
        steps = sample.steps or 1
        steps = steps if np.shape(sample.label)[:1] == (steps,) else 1
        if max(scores.ndim, labels.ndim) > 1 + (steps > 1) or (steps > 1 and scores.shape[:1] != (steps,)):
            raise ScoreError(
                f"the prediction has shape {list(np.shape(prediction))} and the label {list(np.shape(sample.label))}. "
                "It needs one score, or one a class. Add a postprocess hook that returns those."
            )
        scores, labels = scores.reshape(steps, -1).astype(np.float64), labels.reshape(steps, -1)
        count = scores.shape[1]
        classes = np.arange(count) if count > 1 else np.ones(1)
        has_one_class = count > 1 and labels.shape[1] == 1
        if has_one_class:
            labels = np.array([[class_id(label, count)] for label in labels]) == classes
        if labels.shape != scores.shape or not np.isin(labels, (0, 1)).all():
            raise ScoreError(f"each of the {count} score(s) needs a label of 0 or 1, where 1 is what it detects.")
        is_logit = has_one_class and not _are_probabilities(baseline_prediction, scores.shape)
        columns = (classes, labels, scores, _softmax(scores) if has_one_class else scores, np.array(is_logit))
        rows = np.stack(np.broadcast_arrays(*columns), axis=-1)
        return rows[:, int(has_one_class and count == 2) :].reshape(-1, 5)

    def statistic(self, table: Table) -> Statistic:
        order = np.argsort(table.rows[:, CLASS], kind="stable")
        starts = np.flatnonzero(np.diff(table.rows[order, CLASS])) + 1
        column = SOFTMAX if table.rows[:, IS_LOGIT].any() else SCORE
        curves = [_Curve(table.where(rows), column) for rows in np.split(order, starts)]

        def figure(weights: Array) -> Array:
            weights = np.asfortranarray(weights)  # or the sparse product copies them for each class
            ordered, pairs = np.stack([curve.pairs(weights) for curve in curves], axis=-1)
            return mean_of_ratios(ordered, pairs)

        return figure

    def unseen_change(self, run: Table, baseline: Table) -> float:
        """One sample on the rarer side of a class that goes from first to last."""
        sides = np.unique(np.column_stack([baseline.rows[:, [CLASS, POSITIVE]], baseline.owners]), axis=0)
        kinds, counts = np.unique(sides[:, :2], axis=0, return_counts=True)
        classes, seen = np.unique(kinds[:, 0], return_counts=True)
        scored = classes[seen == 2]
        return 1 / (len(scored) * int(counts[np.isin(kinds[:, 0], scored)].min())) if len(scored) else 0.0

    def constant_value(self, table: Table) -> float:
        return 0.5

    def near_chance(self, table: Table) -> str | None:
        if (value := self.value(table)) is not None and value < _NEAR_CHANCE:
            return f"its auc is {value:.3f}, where guessing gives 0.5. A higher score must mean the label 1"
        return None


class _Curve:
    """One class's positives and negatives at each score that a positive has, and between those, in rising order."""

    def __init__(self, table: Table, column: int) -> None:
        scores, positive = table.rows[:, column], table.rows[:, POSITIVE]
        marks = np.unique(scores[positive > 0])
        levels, count = marks.searchsorted(scores, "left") + marks.searchsorted(scores, "right"), 2 * len(marks) + 1
        self._sides = [table.totals(levels, side, count) for side in (positive, 1 - positive)]
        self._step = max(1, _ELEMENTS_AT_ONCE // count)

    def pairs(self, weights: Array) -> Array:
        """[2, resamples]: the pairs of a positive and a negative that are in the right order, and all such pairs."""
        parts = []
        for start in range(0, len(weights), self._step):
            positives, negatives = (side(weights[start : start + self._step]) for side in self._sides)
            ordered = (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)
            parts.append([ordered, positives.sum(axis=1) * negatives.sum(axis=1)])
        return np.concatenate(parts, axis=1)


def _are_probabilities(baseline_prediction: Any, shape: tuple[int, ...]) -> bool:
    """The baseline tells, since quantized probabilities need not add up to 1."""
    if isinstance(baseline_prediction, NonFinite):
        return False
    values = as_numbers(baseline_prediction, "prediction").reshape(shape)
    return bool(values.min() >= 0 and np.allclose(values.sum(axis=1, dtype=np.float64), 1, rtol=0, atol=1e-2))


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))
