"""What a model's own numbers say about the pixel values that it was trained on."""

from dataclasses import dataclass

import numpy as np

from quantscope.core import Array, Feed
from quantscope.model import operators
from quantscope.model.load import Model
from quantscope.model.session import OrtSession

# A first layer's filters make up for the size of its input. Their median length was 0.01 to 0.02 in the models tried
# that take 0 to 255, and 0.6 to 8 in those that take values around 1.
_LONGEST_FOR_RAW_PIXELS = 0.1


@dataclass(frozen=True)
class PixelScale:
    """Signs of an image input's scale. `recorded` is its range in a quantized file.

    `is_raw` says that the first weights suit 0 to 255, and `is_centred` that the graph subtracts a mean itself.
    """

    recorded: tuple[float, float] | None
    is_raw: bool
    is_centred: bool


def find_pixel_scale(model: Model, feed: Feed) -> PixelScale | None:
    """`feed` is any prepared sample. None where no weights of the model come first."""
    graph = model.graph
    (spec,) = graph.inputs
    first = next((node for node in graph.nodes if node.kind in operators.WEIGHTED), None)
    if first is None or (weights := graph.constants.get(first.inputs[1])) is None:
        return None
    axis = operators.weight_axis(first, 1, weights.ndim) or 0
    filters = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1).astype(np.float64)

    def reaching(level: int) -> Array:
        image = np.full_like(feed[spec.name], level)
        if first.inputs[0] == spec.name:
            return image
        return OrtSession(graph.extract(first.inputs[:1]), optimize=False).run({spec.name: image})[first.inputs[0]]

    black = reaching(0).astype(np.float64)
    gain = np.median(np.abs(reaching(1) - black))
    is_raw = 0 < gain * np.median(np.linalg.norm(filters, axis=1)) < _LONGEST_FOR_RAW_PIXELS
    # A file that takes floats quantizes them in its first node.
    is_unchanged = abs(gain - 1) < 0.05 and not black.any()
    encodings = model.recorded.activations if model.recorded else {}
    encoding, recorded = encodings.get(spec.name) or (encodings.get(first.inputs[0]) if is_unchanged else None), None
    if encoding and encoding.is_integer:
        low, high = encoding.dequantize(np.array(encoding.code_range)).tolist()
        recorded = low, high
    return PixelScale(recorded, bool(is_raw), bool(np.median(np.abs(black)) > 0.1 * gain))
