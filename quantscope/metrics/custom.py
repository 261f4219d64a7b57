"""A metric that a user wrote, named as `file.py:Class` or given as an object."""

import inspect
import re
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from quantscope.config.objects import METRIC_KEYS
from quantscope.core import Array, InputError, Sample
from quantscope.metrics.intervals import Statistic
from quantscope.metrics.metric import Metric, NonFinite, ScoreError, as_numbers, overflowed, step_of_coarse_results
from quantscope.metrics.records import SampleRecord, Table
from quantscope.runtime.hooks import LoadedHook
from quantscope.runtime.in_memory import InMemory

_LABEL_PARAMETERS = ("label", "labels", "target", "y", "y_true")


class MeanScore(Metric):
    """The mean of one saved score a sample. It takes none of the user's code."""

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        raise TypeError(f"{self.name} was restored from saved scores, and cannot score a sample")

    def hits(self, table: Table) -> Array | None:
        # A mean of zeros and ones is a proportion, for which a bootstrap would be too sure of itself.
        return np.asarray(table.rows[:, 0] == 1) if np.isin(table.rows, (0, 1)).all() else None

    def statistic(self, table: Table) -> Statistic:
        return lambda weights: (weights * table.rows[:, 0]).sum(axis=1) / weights.sum(axis=1)

    def near_chance(self, table: Table) -> str | None:
        miss = 0 if self.higher_is_better else 1
        all_missed = table.samples > 1 and (table.rows == miss).all()
        return f"its {self.name} is {miss} on every sample, which may be a slip in the metric" if all_missed else None

    def unseen_change(self, run: Table, baseline: Table) -> float:
        return step_of_coarse_results(self, run, baseline)


class CustomMetric(MeanScore):
    """A user's class with `name`, `direction`, `unit` and `score`, and perhaps `aggregate` and `needs_labels`.

    A record has one row for each number that `score` returns, so that its width does not depend on the hook.
    """

    def __init__(self, reference: str) -> None:
        self._reference, self._hook = reference, LoadedHook(reference)
        with self._hook.running("when created"):
            is_made = isinstance(reference, InMemory) and not isinstance(reference.value, type)
            instance = _with_defaults(reference) if isinstance(reference, InMemory) and is_made else self._hook.member()
            score, name, direction, unit, self._aggregate, needs_labels = (
                getattr(instance, key, None) for key in METRIC_KEYS
            )
        if is_made and direction is None:
            direction, self.states_direction = "higher", False
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w .@%+-]*", name):
            raise InputError(f"The metric {reference} needs a plain name. In the class, write: name = 'my_metric'")
        if direction not in ("higher", "lower"):
            raise InputError(
                f"The metric {reference} must say which way is better. Give it direction = 'higher' or 'lower'"
            )
        if not isinstance(unit, str):
            raise InputError(f"The metric {reference} needs a unit, which may be empty. In the class, write: unit = ''")
        if not callable(score):
            raise InputError(f"The metric {reference} needs a method score(self, prediction, sample). Add it.")
        super().__init__(name)
        self.unit, self._score = unit, score
        self.higher_is_better, self.needs_labels = direction == "higher", bool(needs_labels)

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        if isinstance(prediction, NonFinite) or (isinstance(prediction, np.ndarray) and overflowed(prediction)):
            return np.full((1, 1), np.nan)
        result = self._hook.call(prediction, sample, sample=sample.id, method=self._score)
        numbers = as_numbers(result, "result of its score method").astype(np.float64).reshape(-1, 1)
        if len(numbers) > 1 and self._aggregate is None:
            raise ScoreError(
                f"score returned {len(numbers)} numbers. Return one, or add aggregate(self, scores, weights)."
            )
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def hits(self, table: Table) -> Array | None:
        return super().hits(table) if self._aggregate is None else None

    def statistic(self, table: Table) -> Statistic:
        if len(set(np.bincount(table.owners).tolist())) > 1:
            raise InputError(f"The metric {self._reference} must return equally many numbers for every sample.")
        scores = table.rows.reshape(table.samples, -1)
        if (aggregate := self._aggregate) is None:
            return super().statistic(table)

        def figure(weights: Array) -> Array:
            with self._hook.running("in aggregate"), np.errstate(divide="ignore", invalid="ignore"):
                return np.array([float(aggregate(scores.copy(), row.copy())) for row in weights])

        self._check_weights_count(scores, figure)
        return figure

    def _check_weights_count(self, scores: Array, figure: Statistic) -> None:
        """An aggregate that ignores its weights would give intervals of zero width."""
        weights = np.arange(len(scores)) % 3
        if self._aggregate is None or len(scores) < 3:
            return
        weighted = figure(weights[None].astype(np.float64))[0]
        repeated = np.repeat(scores, weights, axis=0)
        with self._hook.running("in aggregate"), np.errstate(divide="ignore", invalid="ignore"):
            expected = float(self._aggregate(repeated, np.ones(len(repeated))))
        if not np.isclose(weighted, expected, rtol=1e-5, atol=1e-12, equal_nan=True):
            raise InputError(
                f"The aggregate method of {self._reference} does not follow its weights: it gives {weighted:g} with "
                f"weights, and {expected:g} with the samples repeated as often. Count sample i weights[i] times."
            )


class _NoLabel(Sample):
    """A sample that refuses to be taken for its label. It would equal no prediction, so no run would lose anything."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) if isinstance(other, Sample) else self.__array__()

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("its second argument is the Sample. Name that parameter `label`, or read its `.label`")


def _with_defaults(held: InMemory) -> SimpleNamespace:
    """A plain function is the `score`. One whose second parameter is named for the label gets that, not the sample."""
    own = {key: value for key in METRIC_KEYS if (value := getattr(held.value, key, None)) is not None}
    members = {"name": held.label, "unit": "", "score": held.value} | own
    try:
        names = list(inspect.signature(score := members["score"]).parameters)
    except (TypeError, ValueError):  # it is compiled, or no function, which the caller reports
        names = []
    if names[:1] in (["label"], ["labels"], ["y_true"]):  # as scikit-learn has it
        raise TypeError(f"a metric takes the prediction first, and then {names[0]}")
    if len(names) > 1 and names[1] in _LABEL_PARAMETERS:
        members |= {"score": lambda prediction, sample: score(prediction, sample.label), "needs_labels": True}
    elif callable(score):
        members["score"] = lambda prediction, sample: score(prediction, _NoLabel(**vars(sample)))
    return SimpleNamespace(**members)
