"""The classes that lose most, and the samples whose answer flipped."""

from collections.abc import Sequence

import numpy as np

from quantscope.core import Array
from quantscope.metrics.classification import LABEL, PREDICTED, Agreement, Classification
from quantscope.metrics.metric import Metric
from quantscope.metrics.paired import Paired
from quantscope.metrics.records import Table
from quantscope.metrics.scoreboard import Scoreboard
from quantscope.metrics.subsets import by_class, has_classes
from quantscope.results.signoff import ClassLoss, Flip, Shifts

LISTED_CLASSES = 10
LISTED_FLIPS = 50


def find_shifts(scoreboard: Scoreboard, paired: Paired, samples: Sequence[int]) -> Shifts | None:
    """By the first metric that has classes, one with labels if there is any. `samples` are the records' ids."""
    for name, metric in sorted(scoreboard.metrics.items(), key=lambda item: isinstance(item[1], Agreement)):
        if isinstance(metric, Classification | Agreement):
            return _flips(*paired.tables(name), samples, labelled=isinstance(metric, Classification))
        if has_classes(metric):
            return _by_class(
                metric, {"map50": "AP50", "map": "AP", "auc": "AUC"}.get(name, "IoU"), *paired.tables(name)
            )
    return None


def _flips(run: Table, baseline: Table, samples: Sequence[int], labelled: bool) -> Shifts:
    labels = baseline.rows[:, LABEL].astype(np.int64)
    before, after = (np.nan_to_num(table.rows[:, PREDICTED], nan=-1).astype(np.int64) for table in (baseline, run))
    was_right, is_right = before == labels, after == labels
    classes, members, counts = np.unique(labels, return_inverse=True, return_counts=True)
    right_before, right_after = (np.bincount(members, right) for right in (was_right, is_right))
    # By samples lost, not by rate: else every class with one unlucky sample would lead the list.
    order = np.lexsort((counts, right_after - right_before))[:LISTED_CLASSES]
    losses = [
        ClassLoss(
            id=int(classes[i]),
            samples=int(counts[i]),
            baseline=right_before[i] / counts[i],
            value=right_after[i] / counts[i],
        )
        for i in order
        if right_after[i] < right_before[i]
    ]
    flipped = np.flatnonzero(before != after).tolist()
    listed = sorted(flipped, key=lambda i: (not was_right[i], bool(is_right[i]), samples[i]))[:LISTED_FLIPS]
    flips = [
        Flip(
            sample=samples[i],
            label=int(labels[i]) if labelled else None,
            baseline=_class(before, i),
            predicted=_class(after, i),
        )
        for i in listed
    ]
    return Shifts(
        figure="top-1" if labelled else "agreement",
        classes=losses,
        flipped=len(flipped),
        lost=int(np.count_nonzero(was_right & ~is_right)) if labelled else None,
        gained=int(np.count_nonzero(~was_right & is_right)) if labelled else None,
        flips=flips,
    )


def _class(answers: Array, position: int) -> int | None:
    return None if answers[position] < 0 else int(answers[position])


def _by_class(metric: Metric, figure: str, run: Table, baseline: Table) -> Shifts | None:
    """For a metric that is a mean over classes."""
    if run.nonfinite or baseline.nonfinite:
        return None
    losses = []
    for one in by_class(metric, run, baseline):
        value, reference = metric.value(one.run), metric.value(one.baseline)
        if value is not None and reference is not None and value < reference:
            losses.append(ClassLoss(id=one.id, samples=one.samples, baseline=reference, value=value))
    losses.sort(key=lambda loss: loss.value - loss.baseline)
    return Shifts(figure=figure, classes=losses[:LISTED_CLASSES])
