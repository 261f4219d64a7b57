"""A file's encodings under this model's names."""

from dataclasses import dataclass, field

from quantscope.core.arrays import Array
from quantscope.core.encoding import Encoding
from quantscope.core.trace import Tensor
from quantscope.model.layers import Layer


@dataclass
class Placed:
    """`activations` are for layers' outputs, and `biases` are real values.

    `listed` counts the file's tensors, of which `unmatched` have no place in the model and `inner` lie inside a
    layer. `split` are the layers that hold those. `misfits` are weights that the file's encoding does not suit, out
    of `checked`. With `is_complete`, the file is the whole computation: a constant with no encoding stays in float.
    """

    title: str
    is_complete: bool = False
    activations: dict[str, Encoding] = field(default_factory=dict)
    constants: dict[str, Tensor] = field(default_factory=dict)
    biases: dict[str, Array] = field(default_factory=dict)
    listed: int = 0
    unmatched: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)
    split: list[Layer] = field(default_factory=list)
    checked: int = 0
    misfits: list[str] = field(default_factory=list)
    unfolded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
