"""LiteRT's kernels that work with any scales: leaky rectifiers, sums, squares, resizing and 16-bit tables."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from quantscope.core import Array, Encoding, Shape
from quantscope.model import Node
from quantscope.quant.integer.fixed_point import interpolated
from quantscope.quant.integer.rescale import Rescale
from quantscope.quant.integer.terms import Codes, Constant, Limited, Lookup, Product, Rescaled, Sum, Taken, Term, bound
from quantscope.quant.plan import LayerPlan
from quantscope.targets.arithmetic import Arithmetic, Function

_BY_NODES: dict[tuple[str, ...], Function] = {
    ("LeakyRelu",): "LeakyRelu",
    ("Abs",): "Abs",
    ("PRelu",): "PRelu",
    ("ReduceSum",): "ReduceSum",
    ("Resize",): "Resize",
    ("Sub", "Mul"): "SquaredDifference",
    ("Sqrt",): "Sqrt",
    ("Sqrt", "Reciprocal"): "Rsqrt",
    ("Exp",): "Exp",
    ("Log",): "Log",
    ("Gelu",): "Gelu",
}
TABULATED = ("Sqrt", "Rsqrt", "Exp", "Log", "Gelu")
_PLACE_BITS, _DIFFERENCE_SHIFT = 10, 7


def kernel_of(planned: LayerPlan, constants: Mapping[str, Array], arithmetic: Arithmetic) -> Function | None:
    """None if the target has no such kernel for this layer with these encodings."""
    nodes = planned.layer.nodes
    own = nodes[:-1] if nodes and nodes[-1].kind == "Clip" else nodes
    if (kernel := _BY_NODES.get(tuple(node.kind for node in own))) is None:
        return None
    node, output = own[0], planned.outputs[planned.layer.tensor]
    count = 2 if kernel in ("PRelu", "SquaredDifference") else 1
    operands = [planned.operand_encoding(name) for name in node.inputs[:count]]
    is_coded = all(one and one.is_integer and one.axis is None and one.bits <= output.bits for one in operands)
    if not is_coded or node.inputs[0] not in planned.inputs or planned.inputs[node.inputs[0]].bits != output.bits:
        return None
    if kernel not in arithmetic.datapath(output.bits).functions or not {*node.inputs[count:]} <= {"", *constants}:
        return None
    if kernel in TABULATED:
        return kernel if kernel == "Sqrt" or output.bits == 16 else None
    if kernel == "Resize":
        return kernel if operands == [output] and _is_bilinear(node, constants) else None
    return kernel if kernel != "SquaredDifference" or own[1].inputs == 2 * node.outputs else None


def _is_bilinear(node: Node, constants: Mapping[str, Array]) -> bool:
    """With places that follow from the two sizes alone."""
    places = node.attribute("coordinate_transformation_mode", "half_pixel")
    is_plain = not any(node.attribute(name) for name in ("axes", "antialias"))
    is_plain &= node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    is_whole = bool(node.input(3)) or not (constants[node.inputs[2]] % 1).any()
    is_known = places in ("half_pixel", "align_corners", "asymmetric")
    return node.attribute("mode") == "linear" and is_plain and is_whole and is_known


def leaky(source: Codes, slope: Term | float, slope_scale: Array | float, output: Encoding) -> Term:
    """Each sign has a factor of its own. A `slope` is a number, or codes with `slope_scale`."""
    scale, unit, limit = source.encoding.scale, output.scale, bound(source)
    above, below = Limited(source, 0, limit), Limited(source, -limit, 0)
    if isinstance(slope, float):
        slope_scale = abs(slope) or 1
        slope = Constant(np.array(int(np.sign(slope))))
    rising = Rescaled(above, Rescale.of(scale / unit, "double"))
    return Sum(rising, Rescaled(Product(below, slope), Rescale.of(scale * slope_scale / unit, "double")))


def tabulated(kernel: Function, node: Node, source: Codes, output: Encoding) -> Term:
    """A root is cut off, not rounded. The others have 512 straight pieces over the whole range of 16-bit codes."""
    from scipy.special import ndtr  # slow to import, and few models need it

    scale, unit, (low, high) = np.float32(source.encoding.scale), np.float32(output.scale), source.encoding.code_range
    first = int(low - source.encoding.zero_point)
    if kernel == "Sqrt":
        values = np.maximum(np.arange(first, first + high - low + 1, dtype=np.float32), 0) * scale
        return Lookup(source, np.minimum(np.sqrt(values) / unit, 2**17).astype(np.int64), first)
    least, most = (np.float32(end) for end in output.real_range)
    functions: dict[str, Callable[[Array], Array]] = {
        "Exp": lambda x: np.exp(np.minimum(x, 60)),
        "Log": lambda x: np.where(x > 0, np.log(x), least),
        "Rsqrt": lambda x: np.where(x > 0, 1 / np.sqrt(x), most),
        "Gelu": lambda x: x * (0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)) if is_tanh else ndtr(x)),
    }
    is_tanh, gain = node.attribute("approximate") == "tanh", np.float32(2) / (most - least)

    def scaled(x: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.clip(functions[kernel](x).astype(np.float32) * gain, -(2**20), 2**20))

    start, end = (np.float32(code - source.encoding.zero_point) * scale for code in (low, high))
    return Lookup(source, interpolated(scaled, float(start), float(end), np.float32), first)


def squared_difference(operands: Sequence[Term], scales: Array, output: Encoding) -> Term:
    """Both are brought to twice the larger scale, with 7 more bits if they have 8."""
    common, unit = 2 * scales.max(), 1 << _DIFFERENCE_SHIFT * (output.bits == 8)
    left, right = (
        Rescaled(Product(operand, Constant(np.array(unit))), Rescale.of(scale / common, "double"))
        for operand, scale in zip(operands, scales, strict=True)
    )
    difference = Sum(left, Product(right, Constant(np.array(-1))))
    return Rescaled(Product(difference, difference), Rescale.of(common**2 / (unit**2 * output.scale), "double"))


def bilinear(node: Node, source: Codes, shape: Shape, constants: Mapping[str, Array]) -> Term:
    """Places have 10 fraction bits, and so has the step between them. The codes are rounded once, away from 0."""
    sizes = constants[node.inputs[3]] if node.input(3) else constants[node.inputs[2]] * shape
    mode, one = node.attribute("coordinate_transformation_mode", "half_pixel"), 1 << _PLACE_BITS
    zero_point, shift = source.encoding.zero_point, 1
    term: Term = Product(Sum(source, Constant(zero_point)), Constant(np.array(2)))
    for axis, (before, after) in enumerate(zip(shape, map(int, sizes), strict=True)):
        if before == after:
            continue
        ends = mode == "align_corners" and after > 1
        step = (one * (before - ends) + (after - ends) // 2) // (after - ends)
        places = np.arange(after) * step + (step // 2 - one // 2 if mode == "half_pixel" else 0)
        lower, upper = (np.clip(end, 0, before - 1) for end in (places // one, -(-places // one)))
        share = (places - one * lower).reshape(-1, *[1] * (len(shape) - axis - 1))
        sides = (Product(Taken(term, at, axis), Constant(part)) for at, part in ((lower, one - share), (upper, share)))
        term, shift = Sum(*sides), shift + _PLACE_BITS
    return Sum(Rescaled(term, Rescale(np.array(1), np.array(shift), "half_away")), Constant(-zero_point))
