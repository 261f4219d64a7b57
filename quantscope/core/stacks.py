"""The arrays of several samples, or of a sequence's steps, as one array with a further first axis."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantscope.core.arrays import Array
from quantscope.core.tensor import Frame, Tensor


def stack_values(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: stack_arrays([part[name] for part in parts]) for name in parts[0]}


def stack_frames(parts: Sequence[Frame]) -> Frame:
    tensors = {name: stack_tensors([part.tensors[name] for part in parts]) for name in parts[0].tensors}
    nonfinite, overflows = Counter[str](), Counter[str]()
    for part in parts:
        nonfinite.update(part.nonfinite)
        overflows.update(part.overflows)
    return Frame(tensors, nonfinite, overflows)


def stack_tensors(parts: Sequence[Tensor]) -> Tensor:
    encoding = parts[0].encoding
    if any(part.encoding is not encoding and part.encoding != encoding for part in parts):  # dynamic quantization
        return Tensor.plain(stack_arrays([part.as_operand() for part in parts]))
    if any(part.codes.shape != parts[0].codes.shape for part in parts):
        return Tensor(stack_arrays([part.as_operand() for part in parts]), None)
    if encoding and encoding.axis is not None and encoding.axis >= 0:
        encoding = replace(encoding, axis=encoding.axis + 1)
    return Tensor(stack_arrays([part.codes for part in parts]), encoding)


def stack_arrays(parts: Sequence[Array]) -> Array:
    """Parts of several shapes, such as detections, become an array of arrays. A lone part is not copied."""
    if len(parts) == 1:
        return np.asarray(parts[0])[None]
    if all(part.shape == parts[0].shape for part in parts):
        return np.array(parts)
    return np.fromiter(parts, object, len(parts))
