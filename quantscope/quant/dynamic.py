"""Dynamic quantization as ONNX nodes, which every engine runs."""

from collections.abc import Callable

import numpy as np

from quantscope.core import Array
from quantscope.model import Node
from quantscope.model.recorded import DynamicRounding


def rounding_nodes(
    source: str, rounding: DynamicRounding, namer: Callable[[str], str]
) -> tuple[list[Node], dict[str, Array]]:
    """The last node gives `source` on its grid. Returns their constants too.

    The grid is DynamicQuantizeLinear's, of 256 codes over the values and zero; or, if symmetric, of 255 around zero.
    """
    nodes: list[Node] = []
    constants: dict[str, Array] = {}

    def constant(values: Array) -> str:
        constants[name := namer(f"{source}#dynamic")] = values
        return name

    def step(op: str, *inputs: str | float) -> str:
        names = [one if isinstance(one, str) else constant(np.array(one, np.float32)) for one in inputs]
        nodes.append(Node.make(op, names, [namer(f"{source}#dynamic")]))
        return nodes[-1].outputs[0]

    axes = [constant(np.array(rounding.axes, np.int64))] if rounding.axes else []
    tiny = float(np.finfo(np.float32).tiny)  # for a tensor of zeros
    if rounding.symmetric:
        scale = step("Max", step("Div", step("ReduceMax", step("Abs", source), *axes), 127), tiny)
        steps = step("Round", step("Div", source, scale))
    else:
        low, high = step("Min", step("ReduceMin", source, *axes), 0), step("Max", step("ReduceMax", source, *axes), 0)
        scale = step("Max", step("Div", step("Sub", high, low), 255), tiny)
        first = step("Round", step("Div", low, scale))
        steps = step("Min", step("Round", step("Div", source, scale)), step("Add", first, 255))
    step("Mul", steps, scale)
    return nodes, constants
