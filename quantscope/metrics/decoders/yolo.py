"""YOLO's outputs as COCO detections, in the original image's pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantscope.config.decoders import YoloOptions
from quantscope.core import Array, Sample
from quantscope.metrics.decoders.boxes import Boxes, in_original_image, input_size
from quantscope.metrics.decoders.categories import Categories
from quantscope.metrics.decoders.yolo_heads import Head, Size, grid, read_head, strides_for
from quantscope.metrics.metric import ScoreError

_MOST_CANDIDATES = 30_000  # as the makers have it
_ROWS_TO_SHOW_CORNERS = 50
_LEAST_PIXELS = 4
_LARGEST_LOG_SIZE = 30
_ROUNDING = 0.02  # what a quantized file's scores may exceed 0 and 1 by


class YoloDecoder:
    """A decoder of one family. `annotated` has the data's category names by id."""

    def __init__(self, options: YoloOptions, annotated: Mapping[int, str]) -> None:
        self._options, self._family = options, options.decoder
        self._categories = Categories(options.classes, annotated)
        self._first_class = 4 if self._family == "yolov8" else 5

    def decode(self, outputs: Mapping[str, Array], sample: Sample) -> list[dict[str, Any]]:
        options, size = self._options, input_size(sample)
        head = read_head(outputs, self._family, size)
        if head.is_final:
            boxes = self._final(head.rows, size).best(options.max_det)
            count = self._categories.count or int(boxes.classes.max(initial=0)) + 1
        else:
            boxes = self._candidates(head, size).best(_MOST_CANDIDATES)
            boxes = boxes.suppressed(options.iou, options.max_det, options.agnostic_nms)
            count = head.rows.shape[1] - self._first_class
        ids = self._categories.ids(count)
        self._categories.check_label(sample.label or (), ids)
        placed = in_original_image(boxes.corners, sample, clip=self._family != "yolox")
        found = zip(placed.tolist(), boxes.classes.tolist(), boxes.scores.tolist(), strict=True)
        return [{"bbox": box, "category_id": ids[index], "score": score} for box, index, score in found if index in ids]

    def check(self, outputs: Mapping[str, Array], sample: Sample) -> None:
        """Refuse values that this family does not give. It is for the baseline: in a run they are errors to measure."""
        size = input_size(sample)
        head = read_head(outputs, self._family, size)
        fix = "Export the model as its makers do, or decode it with a hook, file.py:function."
        scores = head.rows[:, 4:5] if head.is_final else head.rows[:, 4:]
        if scores.size and not -_ROUNDING <= scores.min() <= scores.max() <= 1 + _ROUNDING:
            raise ScoreError(
                f"the scores in {head.name} run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1. "
                f"Check that the model is a {self._family}. {fix}"
            )
        if head.is_final:
            classes, count = head.rows[:, 5], self._categories.count
            if (classes != np.rint(classes)).any():
                raise ScoreError(f"the last column of {head.name} holds no class indices. {fix}")
            if count and classes.max(initial=0) >= count:
                raise ScoreError(
                    f"{head.name} has the class {classes.max():.0f}, but only {count} are known. List the model's "
                    "class names as `postprocess.classes`, or set that to coco."
                )
            return
        has_grid, has_pixels = strides_for(len(head.rows), size), self._has_pixels(head)
        if self._family == "yolov5" and has_grid and not has_pixels and head.rows[:, :4].any():
            raise ScoreError(f"{head.name} has one box a cell, and no pixels: that is YOLOX. Set `postprocess: yolox`.")
        if self._family == "yolox" and not has_grid and not has_pixels:
            raise ScoreError(f"the {len(head.rows)} boxes in {head.name} fit no grid on this input. {fix}")
        boxes = self._in_pixels(head, size)
        if np.median(boxes[:, 2:]) < 0 or (np.median(boxes[:, :2], axis=0) > size).any():
            raise ScoreError(f"the first four values of each box in {head.name} are no centre and size. {fix}")
        # A far corner is never before the near one, whereas many a box is narrower than its distance from the edge.
        if len(boxes) >= _ROWS_TO_SHOW_CORNERS and (boxes[:, 2:] > boxes[:, :2]).all():
            raise ScoreError(f"the boxes in {head.name} are corners, not centres and sizes. {fix}")

    def _final(self, rows: Array, size: Size) -> Boxes:
        corners = rows[:, :4].astype(np.float64)
        corners *= (*size, *size) if corners.max(initial=0) < _LEAST_PIXELS else 1
        boxes = Boxes(corners, rows[:, 4], np.rint(rows[:, 5]).astype(np.int64))
        return boxes.take(np.flatnonzero(boxes.scores > self._options.conf))

    def _candidates(self, head: Head, size: Size) -> Boxes:
        rows, conf = head.rows, self._options.conf
        objectness = np.ones(len(rows), np.float32) if self._family == "yolov8" else rows[:, 4]
        likely = np.flatnonzero(objectness > conf)
        scores = rows[likely, self._first_class :] * objectness[likely, None]
        if self._options.multi_label:
            chosen, classes = np.nonzero(scores > conf)
        else:
            chosen = np.flatnonzero(scores.max(axis=1) > conf)
            classes = scores[chosen].argmax(axis=1)
        centres, sizes = np.split(self._in_pixels(head, size)[likely[chosen]], 2, axis=1)
        return Boxes(
            np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1), scores[chosen, classes], classes
        )

    def _in_pixels(self, head: Head, size: Size) -> Array:
        """Each box's centre and size in the input."""
        boxes = head.rows[:, :4].astype(np.float64)
        if self._has_pixels(head):
            return boxes
        strides = strides_for(len(boxes), size)
        if strides and self._family == "yolox":
            cells = grid(strides, size)
            sizes = np.exp(boxes[:, 2:].clip(max=_LARGEST_LOG_SIZE))
            return np.asarray(np.concatenate([boxes[:, :2] + cells[:, :2], sizes], axis=1) * cells[:, 2:])
        return np.asarray(boxes * (*size, *size))  # exports for LiteRT give shares of the input

    def _has_pixels(self, head: Head) -> bool:
        """Centres in pixels spread over the whole input. Shares of it, and offsets within a cell, stay around 0.5."""
        if np.median(head.rows[:, :2]) >= _LEAST_PIXELS:
            return True
        # Some heads zero the rows that hold nothing.
        scores = head.rows[:, 4:] if self._family == "yolov8" else head.rows[:, 4:5]
        found = head.rows[scores.max(axis=1) > self._options.conf, :4]
        return bool(len(found) and np.median(found.max(axis=1)) >= 2 * _LEAST_PIXELS)
