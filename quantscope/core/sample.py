"""What a model takes, and one item of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantscope.core.arrays import Array, Shape
from quantscope.core.encoding import Encoding


@dataclass(frozen=True)
class InputSpec:
    """A model input as the user's file declares it.

    A dimension is a size, a symbol, or None for free. `shape` is None where even the rank is undeclared.
    With an `encoding`, the file takes codes and quantscope takes real values; data of the codes' type is dequantized.
    If it `is_stepped`, the model streams, and a sample holds such a value for each step.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    encoding: Encoding | None = None
    is_stepped: bool = False

    @property
    def shape_text(self) -> str:
        if self.shape is None:
            return "any shape"
        return "[" + ", ".join("?" if size in (None, "") else str(size) for size in self.shape) + "]"


@dataclass(frozen=True)
class Sample:
    """One item of a data set, with `inputs` exactly as the model is fed.

    `index` is its position in the whole set before shuffling, and `name` its file's name where it has one.
    `meta` holds what a post-processing hook may need, such as the size of the image before resizing.
    For a model with a fixed batch above 1, the inputs hold the item `repeats` times along their first axis.
    Samples of one `group`, such as the frames of a video, are not independent evidence.
    A streaming model's sample is a sequence: each input has a further first axis, with so many `steps`.
    """

    inputs: Mapping[str, Array]
    label: Any = None
    index: int = 0
    name: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    repeats: int = 1
    group: str | None = None
    steps: int | None = None

    @property
    def id(self) -> str:
        return sample_id(self.index, self.name)

    @property
    def shapes(self) -> dict[str, Shape]:
        """Those of its inputs, by name."""
        return {name: values.shape for name, values in self.inputs.items()}

    def without_repeats(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        """A model's outputs for this one item, where a fixed batch was filled with copies of it."""
        repeated = (self.repeats,) if self.repeats > 1 else None
        if self.steps:
            return {name: one[:, :1] if one.shape[1:2] == repeated else one for name, one in outputs.items()}
        return {name: values[:1] if values.shape[:1] == repeated else values for name, values in outputs.items()}


def sample_id(index: int, name: str | None) -> str:
    """How messages and reports name a sample."""
    return f"{index} ({name})" if name else str(index)
