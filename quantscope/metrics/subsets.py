"""A metric on each class or each group alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from quantscope.core import Array
from quantscope.metrics import detection, roc, segmentation
from quantscope.metrics.classification import LABEL, PREDICTED, Agreement, Classification, MacroF1
from quantscope.metrics.metric import Metric
from quantscope.metrics.records import Table

# For a mean over classes: the column that holds a row's class, and the one that counts it in the labels.
_CLASS_COLUMNS: dict[type[Metric], tuple[int, int]] = {
    detection.MeanAveragePrecision: (detection.CATEGORY, detection.OBJECTS),
    roc.RocAuc: (roc.CLASS, roc.POSITIVE),
    segmentation.MeanIou: (segmentation.CLASS, segmentation.LABELLED),
}


@dataclass(frozen=True)
class Subset:
    """The records that bear on one class or group, of which `samples` hold it. `id` is its number."""

    id: int
    samples: int
    metric: Metric
    run: Table
    baseline: Table


def has_classes(metric: Metric) -> bool:
    return isinstance(metric, (Classification, Agreement, *_CLASS_COLUMNS))


def by_class(metric: Metric, run: Table, baseline: Table) -> Iterator[Subset]:
    """Each class that the labels hold; for agreement, that the baseline answers. The records must be finite."""
    if isinstance(metric, Classification | Agreement):
        for label, positions in members(baseline.rows[:, LABEL]):
            own, count = metric, len(positions)
            if isinstance(metric, MacroF1):  # wrong answers of this class count against it too
                answered = (run.rows[:, PREDICTED] == label) | (baseline.rows[:, PREDICTED] == label)
                own, positions = MacroF1(f"f1:{label}", label), np.union1d(positions, np.flatnonzero(answered))
            yield Subset(label, count, own, run.take(positions), baseline.take(positions))
    elif has_classes(metric):
        column, truth = _CLASS_COLUMNS[type(metric)]
        ours = dict(members(run.rows[:, column]))
        for label, rows in members(baseline.rows[:, column]):
            if count := int(np.count_nonzero(baseline.rows[rows, truth] > 0)):
                tables = run.where(ours.get(label, rows[:0])), baseline.where(rows)
                positions = np.union1d(tables[0].owners, tables[1].owners)
                yield Subset(label, count, metric, tables[0].take(positions), tables[1].take(positions))


def by_group(metric: Metric, run: Table, baseline: Table) -> Iterator[Subset]:
    """The question is then about that one group, so its samples count as independent."""
    for group, positions in members(run.groups) if run.groups is not None else ():
        ours, theirs = (replace(table.take(positions), groups=None) for table in (run, baseline))
        yield Subset(group, len(positions), metric, ours, theirs)


def members(ids: Array) -> Iterator[tuple[int, Array]]:
    """Each id with its positions, in rising order."""
    order = np.argsort(ids, kind="stable")
    values, starts = np.unique(ids[order], return_index=True)
    return zip(map(int, values), np.split(order, starts[1:]), strict=False)
