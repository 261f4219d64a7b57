"""COCO mean average precision for boxes.

pycocotools matches each image's detections to its objects. The accumulation over images is done here, since
pycocotools cannot weight an image and drops one that is listed twice.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantscope.core import Array, InputError, Sample, install_advice
from quantscope.metrics.intervals import Statistic
from quantscope.metrics.metric import Metric, NonFinite, ScoreError, mean_of_ratios, step_of_rarest_class
from quantscope.metrics.records import SampleRecord, Table

# A record has a row for each detection, and one for each category's count of objects, whose OBJECTS is above 0.
# MATCHED and IGNORED have one bit for each IoU threshold. IMAGE orders equal scores, as the image id does in COCO.
CATEGORY, OBJECTS, SCORE, MATCHED, IGNORED, IMAGE = range(6)
_THRESHOLD_BITS = 1 << np.arange(10)  # IoU 0.50, 0.55, ... 0.95
_RECALL_LEVELS = np.linspace(0, 1, 101)
_MAX_DETECTIONS = 100
_ELEMENTS_AT_ONCE = 200_000
_FORM = "{'bbox': [x, y, width, height], 'category_id': ..., 'score': ...}"

_Boxes = dict[int, list[dict[str, Any]]]


class MeanAveragePrecision(Metric):
    """COCO's mean average precision: `map` averages over ten IoU thresholds; `map50` uses 0.5 alone."""

    bounds = (0.0, 1.0)

    def record(self, prediction: Any, baseline_prediction: Any, sample: Sample) -> SampleRecord:
        objects = _objects(sample.label)
        detections = None if isinstance(prediction, NonFinite) else _detections(prediction, sample)
        if detections is None:
            return np.full((1, 6), np.nan)
        image_id = sample.meta.get("image_id")
        return _match(objects, detections, image_id if isinstance(image_id, int) else sample.index)

    def statistic(self, table: Table) -> Statistic:
        categories = table.rows[:, CATEGORY].copy()  # contiguous, since it is searched once for each
        labelled = np.unique(categories[table.rows[:, OBJECTS] > 0])
        bits = _THRESHOLD_BITS[: 1 if self.name == "map50" else None].tolist()
        curves = [_Category(table, np.flatnonzero(categories == category), bits) for category in labelled]

        def figure(weights: Array) -> Array:
            by_sample = np.ascontiguousarray(weights.T, np.float32)  # small whole numbers, so still exact
            precision, present = np.zeros((2, len(weights), len(curves)))
            for column, curve in enumerate(curves):
                precision[:, column], present[:, column] = curve.average_precision(by_sample)
            return mean_of_ratios(precision, present)

        return figure

    def resamples(self, samples: int) -> int:
        return int(np.clip(2_000_000 // samples, 200, 1000))

    def unseen_change(self, run: Table, baseline: Table) -> float:
        return step_of_rarest_class(baseline.rows[baseline.rows[:, OBJECTS] > 0, CATEGORY], baseline.samples)

    def near_chance(self, table: Table) -> str | None:
        value = self.value(table)
        if value is not None and value < (0.04 if self.name == "map50" else 0.02):
            return f"its {self.name} is {value:.3f}. Boxes must be [x, y, width, height] in the original image's pixels"
        return None


def require_pycocotools() -> None:
    if importlib.util.find_spec("pycocotools") is None:
        raise InputError(f"The metrics map and map50 need pycocotools. {install_advice('coco')}")


class _Category:
    """One category's precision-recall curves, from the positions of its `own` rows in the table.

    A curve peaks only at true positives. So the detections between two that match anything are summed in one
    sparse product, and the work for each IoU threshold is in proportion to its matches, not to all detections.
    """

    def __init__(self, table: Table, own: Array, bits: Sequence[int]) -> None:
        from scipy.sparse import csr_array

        # One column at a time, since a category may have millions of rows.
        rows = table.rows
        is_count = rows[own, OBJECTS] > 0
        self._object_owners, self._object_counts = table.owners[own[is_count]], rows[own[is_count], OBJECTS]
        own = own[~is_count]
        own = own[np.lexsort((rows[own, IMAGE], -rows[own, SCORE]))]
        matched, ignored = (rows[own, column].astype(np.int16) for column in (MATCHED, IGNORED))
        owners, events = table.owners[own], np.flatnonzero(matched | ignored)
        ends = np.concatenate([[0], events + 1]).astype(owners.dtype)
        ones = np.ones(ends[-1], np.float32)
        self._runs = csr_array((ones, owners[: ends[-1]], ends), shape=(len(events), table.samples))
        self._event_owners = owners[events]
        self._thresholds = [
            (np.flatnonzero(matched[events] & ~ignored[events] & bit), np.flatnonzero(ignored[events] & bit))
            for bit in bits
        ]

    def average_precision(self, weights: Array) -> tuple[Array, Array]:
        """For weights as [samples, resamples]: each resample's AP, and whether it has any object of this category."""
        objects = self._object_counts @ weights[self._object_owners]
        runs, own = (self._runs @ weights).T, weights[self._event_owners].T
        total = np.zeros(len(objects))
        step = max(1, _ELEMENTS_AT_ONCE // max(1, len(self._event_owners)))
        for start in range(0, len(objects), step):
            part = slice(start, start + step)
            detected = np.cumsum(np.ascontiguousarray(runs[part], np.float64), axis=1)
            event_weights = np.ascontiguousarray(own[part], np.float64)
            for hits, ignored in self._thresholds:
                if len(hits):
                    total[part] += _area(event_weights, detected, hits, ignored, np.maximum(objects[part], 1))
        return total / len(self._thresholds), objects > 0


def _area(weights: Array, detected: Array, hits: Array, ignored: Array, objects: Array) -> Array:
    """The mean, over 101 recall levels, of the best precision at or beyond that level."""
    true = np.cumsum(weights.take(hits, axis=1), axis=1)
    counted = detected.take(hits, axis=1)
    if len(ignored):
        skipped = np.cumsum(np.pad(weights.take(ignored, axis=1), ((0, 0), (1, 0))), axis=1)
        counted -= skipped.take(np.searchsorted(ignored, hits), axis=1)
    precision = true / np.maximum(counted, 1)
    recall = true / objects[:, None]
    if len(hits) > 10 * len(_RECALL_LEVELS):  # on a long curve, look the levels up in it
        return np.array([_long_area(*curve) for curve in zip(precision, recall, strict=True)])
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    levels_reached = np.diff(np.searchsorted(_RECALL_LEVELS, recall, side="right"), axis=1, prepend=0)
    return np.asarray((envelope * levels_reached).sum(axis=1) / len(_RECALL_LEVELS))


def _long_area(precision: Array, recall: Array) -> float:
    starts = np.searchsorted(recall, _RECALL_LEVELS)
    best = np.maximum.reduceat(precision, starts[starts < len(recall)])
    return float(np.maximum.accumulate(best[::-1]).sum() / len(_RECALL_LEVELS))


def _match(objects: _Boxes, detections: _Boxes, image: int) -> SampleRecord:
    from pycocotools.cocoeval import COCOeval

    # COCOeval.evaluate prints, and indexes a whole data set; these are its two steps for one image.
    evaluator = COCOeval(iouType="bbox")
    evaluator._gts = defaultdict(list, {(0, category): boxes for category, boxes in objects.items()})
    evaluator._dts = defaultdict(list, {(0, category): boxes for category, boxes in detections.items()})
    blocks = [np.empty((0, 6))]
    for category, boxes in objects.items():
        if count := sum(not box["iscrowd"] for box in boxes):
            blocks.append(np.array([[category, count, 0, 0, 0, image]], np.float64))
    for category in detections:
        evaluator.ious = {(0, category): evaluator.computeIoU(0, category)}
        result = evaluator.evaluateImg(0, category, evaluator.params.areaRng[0], _MAX_DETECTIONS)
        block = np.zeros((len(result["dtScores"]), 6))
        block[:, CATEGORY], block[:, SCORE], block[:, IMAGE] = category, result["dtScores"], image
        block[:, MATCHED] = _THRESHOLD_BITS @ (result["dtMatches"] > 0)
        block[:, IGNORED] = _THRESHOLD_BITS @ (result["dtIgnore"] > 0)
        blocks.append(block)
    return np.concatenate(blocks)


def _fields(entries: Any, keys: Sequence[str], problem: str) -> Array:
    """[entries, 4 + len(keys)]: each entry's box, then its values for `keys`, of which the first is the category."""
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, Mapping) for entry in entries):
        raise ScoreError(problem)
    try:
        rows = [[*entry["bbox"], *(entry[key] for key in keys)] for entry in entries]
        fields = np.array(rows, np.float64).reshape(len(rows), 4 + len(keys))
    except (KeyError, TypeError, ValueError) as error:
        raise ScoreError(problem) from error
    if (np.isfinite(fields[:, 4]) & (fields[:, 4] != np.rint(fields[:, 4]))).any():
        raise ScoreError(problem)
    return fields


def _objects(label: Any) -> _Boxes:
    problem = "the label is not a list of boxes. Use a `coco` source, or give labels as [{'bbox', 'category_id'}, ...]."
    fields = _fields(label, ["category_id"], problem)
    if not np.isfinite(fields).all():
        raise ScoreError("the label has a non-finite value. Repair or remove this sample.")
    objects: _Boxes = defaultdict(list)
    for number, (entry, (*box, category)) in enumerate(zip(label, fields.tolist(), strict=True), start=1):
        crowd = int(bool(entry.get("iscrowd")))
        objects[int(category)].append({"id": number, "bbox": box, "area": 1, "iscrowd": crowd, "ignore": crowd})
    return objects


def _detections(prediction: Any, sample: Sample) -> _Boxes | None:
    """Detections by category; None if any number is not finite."""
    problem = f"the prediction is not a list of detections. Add a postprocess hook that returns [{_FORM}, ...]."
    fields = _fields(prediction, ["category_id", "score"], problem)
    if not np.isfinite(fields).all():
        return None
    known = sample.meta.get("category_ids")
    if known is not None and (unknown := set(fields[:, 4].astype(int).tolist()) - set(known)):
        raise ScoreError(
            f"a detection has category_id {min(unknown)}, which the annotations lack. "
            "Map the model's class i to sample.meta['category_ids'][i] in the hook."
        )
    # pycocotools ignores a false positive with a negative or huge area, so it is given none.
    fields[:, 2:4] = fields[:, 2:4].clip(min=0)
    detections: _Boxes = defaultdict(list)
    for number, (*box, category, score) in enumerate(fields.tolist(), start=1):
        detections[int(category)].append({"id": number, "bbox": box, "area": 1, "score": score})
    return detections
