"""Takes apart the fused operators that onnxruntime's optimizer writes around attention."""

import numpy as np

from quantscope.model.expand.observed import Observed
from quantscope.model.expand.parts import Inexpandable, Parts


def skip_norm(parts: Parts, seen: Observed) -> None:
    """SkipLayerNormalization, and its simplified form, which is an RMS norm and has no offset."""
    node, is_rms = parts.node, "Simplified" in parts.node.op
    parts.allow(4 if is_rms else 5, "epsilon")
    x, bias, epsilon = node.inputs[0], node.input(3 if is_rms else 4), node.attribute("epsilon", 1e-12)
    total = parts.add("Add", "sum", parts.add("Add", "biased", x, bias) if bias else x, node.inputs[1])
    if is_rms:
        result = _rms_norm(parts, total, node.inputs[2], [-1], epsilon)
    else:
        result = parts.add("LayerNormalization", "norm", total, *filter(None, node.inputs[2:4]), epsilon=epsilon)
    parts.finish(result, None, None, total)


def simplified_norm(parts: Parts, seen: Observed) -> None:
    parts.allow(2, "axis epsilon stash_type")
    node, rank = parts.node, len(seen.shape(parts.node.inputs[0]))
    axes = list(range(node.attribute("axis", -1) % rank, rank))
    parts.finish(_rms_norm(parts, node.inputs[0], node.inputs[1], axes, node.attribute("epsilon", 1e-5)))


def _rms_norm(parts: Parts, x: str, gain: str, axes: list[int], epsilon: float) -> str:
    """In the steps that a target's `norm` fusion puts together again."""
    power = parts.add("ReduceMean", "power", parts.add("Mul", "squared", x, x), axes)
    root = parts.add("Sqrt", "root", parts.add("Add", "padded", power, epsilon))
    return parts.add("Mul", "norm", parts.add("Div", "normalized", x, root), gain)


def embedding_norm(parts: Parts, seen: Observed) -> None:
    parts.allow(9, "epsilon mask_index_type")
    node, add = parts.node, parts.add
    ids, segments, words, places, kinds, gain, offset, mask, positions = map(node.input, range(9))
    if not positions:
        length = add("Gather", "length", add("Shape", "shape", ids), np.array(1))
        positions = add("Range", "range", np.array(0), length, np.array(1))
    total = add("Add", "placed", add("Gather", "words", words, ids), add("Gather", "positions", places, positions))
    if segments:
        total = add("Add", "sum", total, add("Gather", "segments", kinds, segments))
    result = add("LayerNormalization", "norm", total, gain, offset, epsilon=node.attribute("epsilon", 1e-12))
    lengths = add("ReduceSum", "lengths", mask or add("Sub", "zeros", ids, ids), [1], keepdims=0)
    parts.finish(result, lengths, total)


def gelu(parts: Parts, seen: Observed) -> None:
    """Gelu, BiasGelu and FastGelu."""
    parts.allow(2)
    x, bias = parts.node.inputs[0], parts.node.input(1)
    form = "tanh" if parts.node.op == "FastGelu" else "none"
    parts.finish(parts.add("Gelu", "gelu", parts.add("Add", "biased", x, bias) if bias else x, approximate=form))


def quick_gelu(parts: Parts, seen: Observed) -> None:
    x, alpha = parts.node.inputs[0], parts.node.attribute("alpha", 1.702)
    gate = parts.add("Sigmoid", "gate", x if alpha == 1 else parts.add("Mul", "scaled", x, alpha))
    parts.finish(parts.add("Mul", "gated", x, gate))


def fused_product(parts: Parts, seen: Observed) -> None:
    """FusedMatMul."""
    parts.allow(2, "alpha transA transB")
    factors = list(parts.node.inputs)
    for number, side in enumerate("AB"):
        if parts.node.attribute(f"trans{side}", 0) and (rank := len(seen.shape(factors[number]))) > 1:
            order = [*range(rank - 2), rank - 1, rank - 2]
            factors[number] = parts.add("Transpose", f"transposed{side}", factors[number], perm=order)
    product, alpha = parts.add("MatMul", "product", *factors), parts.node.attribute("alpha", 1.0)
    parts.finish(product if alpha == 1 else parts.add("Mul", "scaled", product, alpha))


def fused_activation(parts: Parts, seen: Observed) -> None:
    """FusedConv and FusedGemm: the plain operator, a FusedConv's further addend, and an activation."""
    node = parts.node
    own = {name: node.attribute(name) for name in node.attributes if not name.startswith("activation")}
    result = parts.add(node.op.removeprefix("Fused"), "product", *filter(None, node.inputs[:3]), **own)
    if node.input(3):
        result = parts.add("Add", "sum", result, node.inputs[3])
    given = (node.attribute(f"activation_{name}") for name in ("alpha", "beta"))
    values = node.attribute("activation_params") or [value for value in given if value is not None]
    if (op := node.attribute("activation")) == "Clip":
        result = parts.add(op, "activation", result, *values)
    elif op in ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid"):
        result = parts.add(op, "activation", result, **dict(zip(("alpha", "beta"), values, strict=False)))
    elif op:
        raise Inexpandable(f"it has the activation {op}")
    parts.finish(result)
