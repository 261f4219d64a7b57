"""Scored boxes: non-maximum suppression, and the way back from the model's input to the original image."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantscope.core import Array, Sample
from quantscope.metrics.metric import ScoreError


@dataclass(frozen=True)
class Boxes:
    """Detections, each with its `corners` as x1, y1, x2, y2, and the model's own class index."""

    corners: Array
    scores: Array
    classes: Array

    def take(self, positions: Array) -> Self:
        return type(self)(self.corners[positions], self.scores[positions], self.classes[positions])

    def best(self, count: int | None) -> Self:
        return self.take(np.argsort(-self.scores, kind="stable")[:count])

    def suppressed(self, iou: float, count: int | None, across_classes: bool) -> Self:
        """Greedy NMS of boxes that are sorted by score. It stops once it has kept `count`."""
        starts, ends = self.corners[:, :2], self.corners[:, 2:]
        areas = (ends - starts).prod(axis=1)
        kinds = np.zeros_like(self.classes) if across_classes else self.classes
        alive, kept = np.ones(len(areas), bool), list[int]()
        for position in range(len(areas)):
            if not alive[position]:
                continue
            kept.append(position)
            if len(kept) == count:
                break
            rivals = position + np.flatnonzero(alive[position:] & (kinds[position:] == kinds[position]))
            sides = np.minimum(ends[rivals], ends[position]) - np.maximum(starts[rivals], starts[position])
            overlap = sides.clip(min=0).prod(axis=1)
            alive[rivals[overlap > iou * (areas[rivals] + areas[position] - overlap)]] = False
        return self.take(np.array(kept, np.int64))


def input_size(sample: Sample) -> tuple[int, int]:
    """The width and height of the image that the model is fed."""
    if "input_width" in sample.meta and "input_height" in sample.meta:
        return int(sample.meta["input_width"]), int(sample.meta["input_height"])
    shapes = [values.shape for values in sample.inputs.values() if values.ndim == 4]
    if len(shapes) != 1:
        raise ScoreError("the model does not take one batch of images. Decode it with a hook: file.py:function.")
    _, first, second, third = shapes[0]
    return (third, second) if first <= third else (second, first)


def in_original_image(corners: Array, sample: Sample, clip: bool) -> Array:
    """As x, y, width, height, with any resizing, letterbox and crop undone. An array is its own original."""
    meta, fed = sample.meta, input_size(sample)
    size = meta.get("width", fed[0]), meta.get("height", fed[1])
    if "scale" not in meta and size != fed:
        raise ScoreError(
            "the preprocess hook resizes the image and does not say how. Return (inputs, {'scale': (x, y), "
            "'pad': (x, y)}), where a position in the input is original * scale + pad."
        )
    points = (corners.reshape(-1, 2, 2) - np.asarray(meta.get("pad", 0))) / np.asarray(meta.get("scale", 1))
    if clip and ("scale" not in meta or "width" in meta):
        points = points.clip(0, size)
    return np.concatenate([points[:, 0], points[:, 1] - points[:, 0]], axis=1)
