"""Writes ONNX's and onnxruntime's attention operators as two products and a softmax. No size but a head's is fixed."""

import math

import numpy as np
from onnx import TensorProto

from quantscope.model.expand.observed import Observed
from quantscope.model.expand.parts import Inexpandable, Parts

_SHARED_ATTRIBUTES = "num_heads scale mask_filter_value unidirectional"


def standard_attention(parts: Parts, seen: Observed) -> None:
    node, add = parts.node, parts.add
    parts.allow(6, "is_causal scale softcap q_num_heads kv_num_heads softmax_precision qk_matmul_output_mode")
    q, k, v = node.inputs[:3]
    if is_flat := len(seen.shape(q)) == 3:
        heads, shared = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
        size = seen.shape(q)[2] // heads
        q, k, v = _heads(parts, "q", q, heads), _heads(parts, "k", k, shared), _heads(parts, "v", v, shared)
    else:
        heads, shared, size = seen.shape(q)[1], seen.shape(k)[1], seen.shape(q)[3]
    present = k, v = _after(parts, "k", node.input(4), k), _after(parts, "v", node.input(5), v)
    if heads != shared:
        owners = np.arange(heads) // (heads // shared)
        k, v = add("Gather", "k_repeated", k, owners, axis=1), add("Gather", "v_repeated", v, owners, axis=1)
    scores = _scores(parts, q, k, size)
    if cap := node.attribute("softcap", 0.0):
        scores = add("Mul", "capped", add("Tanh", "squashed", add("Mul", "shrunk", scores, 1 / cap)), cap)

    mask, kept = node.input(3), _causal(parts, q, k, node.input(4)) if node.attribute("is_causal", 0) else None
    visible = mask
    if mask and seen.first[mask].dtype != bool:
        scores, visible = add("Add", "biased", scores, mask), add("Greater", "finite", mask, -math.inf)
    if mask and kept:
        visible = add("And", "visible", visible, kept)
    if kept := visible if mask and seen.first[mask].dtype == bool else kept:
        scores = add("Where", "masked", kept, scores, -math.inf)
    result = _weighted(parts, scores, v)
    if mask:  # a query that sees no key gives zeros
        count = add("ReduceMax", "seen", add("Cast", "flags", visible, to=TensorProto.INT32), [-1])
        result = add("Where", "attended", add("Cast", "any", count, to=TensorProto.BOOL), result, 0.0)
    parts.finish(_merged(parts, result) if is_flat else result, *present)


def projecting_attention(parts: Parts, seen: Observed) -> None:
    """`com.microsoft.Attention`, which holds the weights of its three projections."""
    node, add, heads = parts.node, parts.add, parts.node.attribute("num_heads")
    parts.allow(6, f"{_SHARED_ATTRIBUTES} qkv_hidden_sizes")
    weights = parts.weights(1)
    sizes = node.attribute("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    ends, projected = np.cumsum(sizes)[:2], []
    for number, label in enumerate("qkv"):
        product = add("MatMul", f"{label}_product", node.inputs[0], np.split(weights, ends, axis=1)[number])
        if node.input(2):
            product = add("Add", label, product, np.split(parts.weights(2), ends)[number])
        projected.append(_heads(parts, label, product, heads))
    (q, k, v), past = projected, ""
    if node.input(4):
        past, past_v = (add("Gather", f"past{n}", node.inputs[4], np.array(n), axis=0) for n in range(2))
        k, v = _after(parts, "k", past, k), _after(parts, "v", past_v, v)
    result = _masked_attention(parts, seen, (q, k, v), sizes[0] // heads, node.input(3), node.input(5), past)
    pair = [add("Unsqueeze", f"present{n}", one, [0]) for n, one in enumerate((k, v))]
    parts.finish(result, add("Concat", "present", *pair, axis=0))


def multi_head_attention(parts: Parts, seen: Observed) -> None:
    node, heads = parts.node, parts.node.attribute("num_heads")
    parts.allow(8, _SHARED_ATTRIBUTES)
    if not all(map(node.input, range(3))) or len(seen.shape(node.inputs[0])) != 3:
        raise Inexpandable("its queries, keys and values are packed")
    width, projected = seen.shape(node.inputs[0])[2], []
    for number, (label, tensor) in enumerate(zip("qkv", node.inputs, strict=False)):
        if len(seen.shape(tensor)) == 3:  # else it is split into heads already, and has its bias
            if node.input(3):
                tensor = parts.add("Add", label, tensor, np.split(parts.weights(3), [width, 2 * width])[number])
            tensor = _heads(parts, label, tensor, heads)
        projected.append(tensor)
    q, k, v = projected
    k, v = _after(parts, "k", node.input(6), k), _after(parts, "v", node.input(7), v)
    result = _masked_attention(parts, seen, (q, k, v), width // heads, node.input(4), node.input(5), node.input(6))
    parts.finish(result, k, v)


def _masked_attention(
    parts: Parts, seen: Observed, qkv: tuple[str, str, str], size: int, mask: str, bias: str, past: str
) -> str:
    """What onnxruntime's operators have in common. They add `mask_filter_value` to the scores of padding."""
    (q, k, v), add = qkv, parts.add
    scores = _scores(parts, q, k, size)
    if bias:
        scores = add("Add", "biased", scores, bias)
    if mask:
        fill = float(parts.node.attribute("mask_filter_value", -10000.0))
        scores = add("Add", "padded", scores, add("Where", "mask", _unpadded(parts, seen, mask, k), 0.0, fill))
    if parts.node.attribute("unidirectional", 0):
        scores = add("Where", "masked", _causal(parts, q, k, past), scores, -math.inf)
    return _merged(parts, _weighted(parts, scores, v))


def _unpadded(parts: Parts, seen: Observed, mask: str, k: str) -> str:
    """A mask holds a flag for each key or each pair, or each sequence's end and then perhaps each one's start."""
    add, shape, batch = parts.add, seen.shape(mask), seen.shape(parts.node.inputs[0])[0]
    if len(shape) in (2, 3):
        flags = add("Greater", "flags", mask, np.array(0, np.int32))
        return add("Unsqueeze", "unpadded", flags, [1, 2] if len(shape) == 2 else [1])
    if shape not in ((batch,), (2 * batch,)):
        raise Inexpandable(f"its mask is {list(shape)}")
    limits = add("Reshape", "limits", add("Cast", "wide", mask, to=TensorProto.INT64), [shape[0] // batch, -1, 1, 1, 1])
    keys = _positions(parts, "keys", k)
    kept = add("Less", "before_end", keys, add("Gather", "ends", limits, np.array(0), axis=0))
    if shape == (batch,):
        return kept
    started = add("GreaterOrEqual", "started", keys, add("Gather", "starts", limits, np.array(1), axis=0))
    return add("And", "unpadded", kept, started)


def _heads(parts: Parts, label: str, tensor: str, heads: int) -> str:
    split = parts.add("Reshape", f"{label}_split", tensor, [0, 0, heads, -1])
    return parts.add("Transpose", f"{label}_heads", split, perm=[0, 2, 1, 3])


def _merged(parts: Parts, tensor: str) -> str:
    return parts.add("Reshape", "merged", parts.add("Transpose", "tokens", tensor, perm=[0, 2, 1, 3]), [0, 0, -1])


def _after(parts: Parts, label: str, past: str, tensor: str) -> str:
    return parts.add("Concat", f"{label}_all", past, tensor, axis=2) if past else tensor


def _scores(parts: Parts, q: str, k: str, size: int) -> str:
    product = parts.add("MatMul", "product", q, parts.add("Transpose", "k_transposed", k, perm=[0, 1, 3, 2]))
    return parts.add("Mul", "scores", product, float(parts.node.attribute("scale", 0) or size**-0.5))


def _weighted(parts: Parts, scores: str, v: str) -> str:
    return parts.add("MatMul", "context", parts.add("Softmax", "softmax", scores, axis=-1), v)


def _length(parts: Parts, label: str, tensor: str) -> str:
    return parts.add("Gather", f"{label}_length", parts.add("Shape", f"{label}_shape", tensor), np.array(2))


def _positions(parts: Parts, label: str, tensor: str) -> str:
    return parts.add("Range", label, np.array(0), _length(parts, label, tensor), np.array(1))


def _causal(parts: Parts, q: str, k: str, past: str) -> str:
    """A query sees the keys up to its own place, which comes after the past ones."""
    places = parts.add("Unsqueeze", "places", _positions(parts, "queries", q), [1])
    if past:
        places = parts.add("Add", "shifted", places, _length(parts, "past", past))
    return parts.add("LessOrEqual", "causal", _positions(parts, "columns", k), places)
