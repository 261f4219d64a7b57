"""Which of the annotations' categories each of a detector's classes is."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from quantscope.data.classes import fold_name, read_classes
from quantscope.metrics.metric import ScoreError

# In the order of their ids, which run from 1 to 90 with gaps.
_COCO = """person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,
parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,
frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,
wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,
potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,
refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"""
COCO_CLASSES = tuple(name.strip() for name in _COCO.split(","))
_FIX = "List the model's class names, in its order and as the annotations spell them, as `postprocess.classes`."


class Categories:
    """A map from class indices to the ids of `annotated`, the data's category names by id, which may be empty."""

    def __init__(self, classes: Sequence[str] | Literal["coco"] | Path | None, annotated: Mapping[int, str]) -> None:
        names = read_classes(classes).names if isinstance(classes, Path) else classes
        self._names = COCO_CLASSES if names == "coco" else names
        self._annotated = annotated

    @property
    def count(self) -> int | None:
        """How many classes a model has that does not show it."""
        return len(self._names or self._annotated) or None

    def ids(self, count: int) -> dict[int, int]:
        """A class that the annotations lack is left out. COCO's evaluation passes over its detections too."""
        names = self._names
        if names and len(names) != count:
            raise ScoreError(f"the output scores {count} classes, but `postprocess.classes` has {len(names)}. {_FIX}")
        if not self._annotated or (not names and count == len(self._annotated)):
            return dict(enumerate(sorted(self._annotated) or range(count)))
        if not names and count != len(COCO_CLASSES):
            raise ScoreError(
                f"read this way, the output scores {count} classes, but the annotations have {len(self._annotated)} "
                f"categories. {_FIX} A pose or oriented-box model needs a hook."
            )
        by_name = {fold_name(name): category for category, name in self._annotated.items()}
        folded = enumerate(map(fold_name, names or COCO_CLASSES))
        return {index: by_name[name] for index, name in folded if name in by_name}

    def check_label(self, label: Any, ids: Mapping[int, int]) -> None:
        """An object that no class stands for could never be found, which would pass for a weak model."""
        if self._annotated and (lost := {box["category_id"] for box in label} - set(ids.values())):
            raise ScoreError(f"the model has no class named {self._annotated[min(lost)]!r}, as an object is. {_FIX}")
