"""The forms in which the makers of each YOLO family export its output, told apart by shape.

    yolov5  [1, 3 x cells, 5 + classes]  centre, size, objectness, classes
    yolox   [1, cells, 5 + classes]      the same, or with the box as offsets and log sizes in units of the stride
    yolov8  [1, 4 + classes, cells]      centre, size, classes
    yolov8  [1, detections, 6]           corners, score, class: with NMS inside, or from a model that needs none

A segmenter adds a weight for each of its prototype masks, which are its second output.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from quantscope.core import Array, Shape
from quantscope.metrics.metric import ScoreError

Family: TypeAlias = Literal["yolov5", "yolov8", "yolox"]
Size: TypeAlias = tuple[int, int]  # width, height

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS = 3
_FINAL_COLUMNS, _MOST_FINAL_ROWS = 6, 1000
_FORMS = {
    "yolov5": "[1, boxes, 5 + classes]",
    "yolox": "[1, cells, 5 + classes], with a cell for each step of 8, 16 and 32 pixels",
    "yolov8": "[1, 4 + classes, boxes] or [1, detections, 6]",
}


@dataclass(frozen=True)
class Head:
    """One output with a row for each box, without any masks' weights. `is_final` rows are detections already."""

    name: str
    rows: Array
    is_final: bool


def strides_for(cells: int, size: Size) -> tuple[int, ...] | None:
    """The strides whose grids have this many cells on an image of this size."""
    return next((one for one in _STRIDES if cells == sum(_sides(size, stride).prod() for stride in one)), None)


def grid(strides: tuple[int, ...], size: Size) -> Array:
    """Each cell's column, row and stride, level by level and row by row."""
    levels = []
    for stride in strides:
        columns, rows = _sides(size, stride)
        row, column = np.divmod(np.arange(columns * rows), columns)
        levels.append(np.stack([column, row, np.full_like(row, stride)], axis=1))
    return np.concatenate(levels)


def _sides(size: Size, stride: int) -> Array:
    return np.asarray(-(-np.array(size) // stride))


def guess_family(shapes: Mapping[str, Shape], size: Size) -> Family | None:
    """From the outputs' shapes. [1, detections, 6] is left to the caller, since other models have it too."""
    if (found := _main_output(shapes, size)) is None:
        return None
    _, first, second = shapes[found[0]]
    by_row: Family | None = None
    if second >= 6 and first % _ANCHORS == 0 and strides_for(first // _ANCHORS, size):
        by_row = "yolov5"
    elif second >= 6 and strides_for(first, size):
        by_row = "yolox"
    # On a small image, the number of classes may happen to fit a grid too.
    return "yolov8" if first >= 5 and strides_for(second, size) and (second > first or not by_row) else by_row


def read_head(outputs: Mapping[str, Array], family: Family, size: Size) -> Head:
    shapes = {name: values.shape for name, values in outputs.items()}
    guess = guess_family(shapes, size)
    if found := _main_output(shapes, size):
        name, masks = found
        table = outputs[name][0]
        is_final = family == "yolov8" and table.shape[1] - masks == _FINAL_COLUMNS and len(table) <= _MOST_FINAL_ROWS
        rows = table.T if family == "yolov8" and not is_final else table
        rows = rows[:, : max(rows.shape[1] - masks, 0)]
        # A pruned or custom head fits no usual grid. YOLOv6 has YOLOX's shape, and YOLOv5's values.
        fits = is_final or guess in (None, family) or (guess, family) == ("yolox", "yolov5")
        if fits and rows.shape[1] >= (5 if family == "yolov8" else 6):
            return Head(name, rows, is_final)
    listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    fix = f"That is the form of {guess}: set `postprocess: {guess}`."
    if guess is None:
        fix = (
            "Export the model as its makers do, and leave its decoding on the host with `model.cut: auto`; "
            "or decode it with a hook, file.py:function."
        )
    raise ScoreError(f"it reads one output as {_FORMS[family]}, but the model gives {listed}. {fix}")


def _main_output(shapes: Mapping[str, Shape], size: Size) -> tuple[str, int] | None:
    """Its name, and the number of prototype masks. YOLOv5 before 6.1 also gives its raw levels, with five axes."""
    tables = [name for name, shape in shapes.items() if len(shape) == 3 and shape[0] == 1]
    maps = [shape for shape in shapes.values() if len(shape) == 4]
    if len(tables) != 1:
        return None
    if len(maps) != 1:
        return tables[0], 0
    _, first, second, third = maps[0]
    return tables[0], first if second * size[0] == third * size[1] else third  # masks have the input's proportions
