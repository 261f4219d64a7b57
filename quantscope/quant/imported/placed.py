"""A file's encodings under this model's names."""

from dataclasses import dataclass, field

from quantscope.core.arrays import Array
from quantscope.core.encoding import Encoding
from quantscope.core.names import listing
from quantscope.core.trace import Tensor
from quantscope.model.layers import Layer

RUN_THE_FILE = (
    "To run the file as it is, make it the `model`, with `encodings: model` and the fp32 model as `baseline`."
)


@dataclass
class Placed:
    """`activations` are for layers' outputs, and `biases` are real values.

    `listed` counts the file's tensors, of which `unmatched` have no place in the model and `inner` lie inside a
    layer. `split` are the layers that hold those. `misfits` are weights that the file's encoding does not suit, out
    of `checked`. With `is_complete`, the file is the whole computation: a constant with no encoding stays in float.
    `copied` are tensors that the file rounds for some readers only. Each of `obstacles` is something that the file
    does and the model's layers cannot, as a phrase that follows the file's name.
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
    copied: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def remedy(self) -> str:
        """How to get the roundings that have no place in the model's layers."""
        if not self.is_complete:
            return "To round them all, use a target profile with `fusions: []`."
        return RUN_THE_FILE


def quoted(names: list[str]) -> str:
    return listing([repr(name) for name in names])
