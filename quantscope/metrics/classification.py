"""Top-k accuracy, macro F1 and agreement with the baseline."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quantscope.core import Array, Sample
from quantscope.metrics.intervals import Statistic, wilson
from quantscope.metrics.metric import (
    Metric,
    NonFinite,
    ScoreError,
    as_numbers,
    mean_of_ratios,
    overflowed,
    step_of_rarest_class,
)
from quantscope.metrics.records import SampleRecord, Table

# A record's columns. RANK counts the classes ahead of the label. CLASSES is 0 where the prediction is a bare id.
RANK, LABEL, PREDICTED, CLASSES = range(4)
_SAMPLES_TO_SHOW_A_CONSTANT = 20


def class_scores(prediction: Any) -> Array | None:
    """A vector with one score a class, or a 0-d class id; None if the prediction is not finite."""
    if isinstance(prediction, NonFinite):
        return None
    scores = as_numbers(prediction, "prediction")
    if overflowed(scores):
        return None
    if scores.ndim == 0 and scores.dtype.kind == "f":
        raise ScoreError(
            "the prediction is a single score, which has no top class. "
            "Add a postprocess hook that returns the class id, such as int(score > 0.5)."
        )
    # Narrow integers are a quantized model's scores. Wide ones are usually indices, as from TopK.
    if scores.ndim > 1 or (scores.ndim == 1 and scores.dtype.kind in "iu" and scores.itemsize > 2):
        raise ScoreError(
            f"the prediction is {scores.dtype} of shape {list(np.shape(prediction))}, not one score a class. "
            "Add a postprocess hook that returns a vector of float scores, or the class id."
        )
    return scores


def class_id(label: Any, classes: int) -> int:
    """A label as an id below `classes`, unless that is 0 for unknown. A one-hot vector is read as its id."""
    values = as_numbers(label, "label")
    if values.ndim == 1 and classes in (0, len(values)) and np.count_nonzero(values) == 1 and values.max() == 1:
        return int(values.argmax())
    if values.ndim or not float(values).is_integer():
        found = f"has shape {list(values.shape)}" if values.ndim else f"is {values}"
        raise ScoreError(f"the label {found}, which is not a class id. Give a whole number or a name.")
    if values < 0 or 0 < classes <= int(values):
        known = f"the model's classes are 0 to {classes - 1}" if classes else "class ids start at 0"
        raise ScoreError(f"the label is {int(values)}, but {known}. Number the labels as the model does, from 0.")
    return int(values)


def _top_class(scores: Array) -> int:
    return int(scores.argmax() if scores.ndim else scores)


def _record(scores: Array | None, label: int) -> SampleRecord:
    if scores is None:
        return np.array([[np.nan, label, np.nan, 0]])
    if scores.ndim == 0:
        return np.array([[int(scores) != label, label, int(scores), 0]], np.float64)
    return _ranked(scores[None], np.array([label]))


def _ranked(scores: Array, labels: Array) -> Array:
    """A record for each row of scores."""
    own, ids = scores[np.arange(len(scores)), labels, None], np.arange(scores.shape[1])
    # Coarse codes tie often. The lower id goes first, as in argmax: a tie is no free hit.
    ahead = (scores > own) | ((scores == own) & (ids < labels[:, None]))
    records = np.empty((len(scores), 4))
    records[:, RANK], records[:, LABEL] = ahead.sum(axis=1), labels
    records[:, PREDICTED], records[:, CLASSES] = scores.argmax(axis=1), len(ids)
    return records


def commonest_share(table: Table, column: int, count: int = 1) -> float:
    """The share of the samples that have one of the `count` commonest classes."""
    return float(np.sort(np.unique(table.rows[:, column], return_counts=True)[1])[-count:].sum() / table.samples)


class Classification(Metric):
    """A metric of one class a sample against its label."""

    bounds = (0.0, 1.0)

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        scores = class_scores(prediction)
        return _record(scores, class_id(sample.label, len(scores) if scores is not None and scores.ndim else 0))

    def stacked_records(self, predictions: Array, baseline: Array, samples: Sequence[Sample]) -> Array | None:
        scores, labels = predictions.reshape(len(samples), -1), [sample.label for sample in samples]
        classes = scores.shape[1]
        are_ids = all(type(label) is int and 0 <= label < classes for label in labels)
        return _ranked(scores, np.array(labels)) if are_ids and classes > 1 else None

    def near_chance(self, table: Table) -> str | None:
        labels, predicted = table.rows[:, LABEL], table.rows[:, PREDICTED]
        present, counts = np.unique(labels, return_counts=True)
        chance = 1 / (table.rows[:, CLASSES].max() or max(2, len(present)))
        if len(present) > 1:
            # The accuracy of the same predictions dealt out at random: high where one class dominates both.
            answers = dict(zip(*np.unique(predicted, return_counts=True), strict=True))
            dealt = sum(count * answers.get(label, 0) for label, count in zip(present, counts, strict=True))
            chance = max(chance, dealt / table.samples**2)
        correct = int(np.count_nonzero(labels == predicted))
        gain = (correct / table.samples - chance) / (1 - chance)
        if gain < 0.1 or (gain < 0.3 and wilson(correct, table.samples, 0.95)[0] <= chance):
            return f"its top-1 accuracy is {correct / table.samples:.3f}, where guessing gives {chance:.3f}"
        return None


class TopK(Classification):
    """The share of samples whose label is among the k highest scores."""

    def __init__(self, k: int) -> None:
        super().__init__(f"top{k}")
        self._k = k

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        record = super().record(prediction, baseline_prediction, sample)
        classes = int(record[0, CLASSES])
        if self._k > 1 and classes <= self._k and not np.isnan(record[0, RANK]):
            found = f"the scores of {classes} classes, so it could not miss" if classes else "only a class id"
            raise ScoreError(f"it needs scores of over {self._k} classes, but has {found}. Remove it from metrics.")
        return record

    def hits(self, table: Table) -> Array:
        return table.rows[:, RANK] < self._k

    def constant_value(self, table: Table) -> float:
        return commonest_share(table, LABEL, self._k)


class MacroF1(Classification):
    """The mean F1 score of the classes that occur as a label or as a prediction, or of `only` one."""

    def __init__(self, name: str, only: int | None = None) -> None:
        super().__init__(name)
        self._only = only

    def statistic(self, table: Table) -> Statistic:
        classes, positions = np.unique(table.rows[:, [LABEL, PREDICTED]], return_inverse=True)
        labels, predicted = positions.reshape(-1, 2).T
        ones = np.ones(table.samples)
        correct = table.totals(labels, ones * (labels == predicted), len(classes))
        labelled = table.totals(labels, ones, len(classes))
        answered = table.totals(predicted, ones, len(classes))
        own = slice(None) if self._only is None else classes == self._only
        return lambda weights: mean_of_ratios(
            2 * correct(weights)[:, own], (labelled(weights) + answered(weights))[:, own]
        )

    def unseen_change(self, run: Table, baseline: Table) -> float:
        labels = baseline.rows[:, LABEL]
        return step_of_rarest_class(labels if self._only is None else labels[labels == self._only], baseline.samples)

    def constant_value(self, table: Table) -> float:
        share = commonest_share(table, LABEL)
        return 2 * share / (1 + share) / len(np.unique(table.rows[:, LABEL]))


class Agreement(Metric):
    """The share of samples whose top class is the baseline's, which takes the label's place in the record."""

    needs_labels = False
    bounds = (0.0, 1.0)

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        scores, reference = class_scores(prediction), class_scores(baseline_prediction)
        if reference is None or scores is None:
            return _record(None, -1 if reference is None else _top_class(reference))
        if scores.shape != reference.shape:
            raise ScoreError(f"there are {scores.size} scores, but the baseline has {reference.size}. Check the hook.")
        return _record(scores, _top_class(reference))

    def stacked_records(self, predictions: Array, baseline: Array, samples: Sequence[Sample]) -> Array | None:
        scores, reference = predictions.reshape(len(samples), -1), baseline.reshape(len(samples), -1)
        return _ranked(scores, reference.argmax(axis=1)) if scores.shape[1] > 1 else None

    def hits(self, table: Table) -> Array:
        return np.asarray(table.rows[:, RANK] == 0)

    def constant_value(self, table: Table) -> float:
        return commonest_share(table, LABEL)

    def near_chance(self, table: Table) -> str | None:
        answers = np.unique(table.rows[:, LABEL])
        if len(answers) == 1 and table.samples >= _SAMPLES_TO_SHOW_A_CONSTANT:
            return f"it answers class {int(answers[0])} for all {table.samples} samples, so a constant would agree"
        return None
