"""LiteRT's elementwise operators, conversions and reductions."""

from functools import partial

import numpy as np
from onnx import helper

from quantscope.model.tflite.builder import TO_FIRST, GraphBuilder, UnreadForm
from quantscope.model.tflite.call import Call, Translation

_BOUNDS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_ELEMENTWISE = """
    ADD:Add SUB:Sub MUL:Mul DIV:Div POW:Pow MAXIMUM:Max MINIMUM:Min ADD_N:Sum PRELU:PRelu
    ABS:Abs NEG:Neg EXP:Exp LOG:Log SQRT:Sqrt SIN:Sin COS:Cos FLOOR:Floor CEIL:Ceil ROUND:Round SIGN:Sign
    LOGISTIC:Sigmoid TANH:Tanh ELU:Elu HARD_SWISH:HardSwish RSQRT:Sqrt:Reciprocal
    EQUAL:Equal NOT_EQUAL:Equal:Not LESS:Less LESS_EQUAL:LessOrEqual GREATER:Greater GREATER_EQUAL:GreaterOrEqual
    LOGICAL_AND:And LOGICAL_OR:Or LOGICAL_NOT:Not SELECT_V2:Where
"""
_REDUCTIONS = "MEAN:ReduceMean SUM:ReduceSum REDUCE_MAX:ReduceMax REDUCE_MIN:ReduceMin REDUCE_PROD:ReduceProd"


def activated(graph: GraphBuilder, name: str, function: str) -> str:
    if function in _BOUNDS:
        return graph.clip(name, *_BOUNDS[function])
    if function not in ("NONE", "RELU"):
        raise UnreadForm(f"has the fused activation {function}")
    return graph.add("Relu", name) if function == "RELU" else name


def _operands(call: Call) -> list[str]:
    call.follow_layout(None)
    return call.read_all()


def _elementwise(call: Call, ops: list[str]) -> str:
    names = _operands(call)
    for op in ops:
        names = [call.graph.add(op, *names)]
    return names[0]


def _square(call: Call) -> str:
    operands = _operands(call)
    base = call.graph.add("Sub", *operands) if call.operator.kind == "SQUARED_DIFFERENCE" else operands[0]
    return call.graph.add("Mul", base, base)


def _select(call: Call) -> str:
    if call.shape(0) not in (call.shape(1), ()):
        raise UnreadForm("selects whole rows")
    return _elementwise(call, ["Where"])


def _floor_divide(call: Call) -> str:
    graph, (left, right) = call.graph, _operands(call)
    if graph.dtypes[left].kind == "f":
        return graph.add("Floor", graph.add("Div", left, right))
    return graph.add("Div", graph.add("Sub", left, graph.add("Mod", left, right)), right)


def _floor_mod(call: Call) -> str:
    graph, (left, right) = call.graph, _operands(call)
    if graph.dtypes[left].kind == "f":
        return graph.add("Sub", left, graph.add("Mul", _floor_divide(call), right))
    return graph.add("Mod", left, right)


def _to(call: Call, name: str, position: int = 0) -> str:
    """In the type that the file gives an output."""
    dtype = call.operator.outputs[position].dtype
    is_same = call.graph.dtypes[name] == dtype
    return name if is_same else call.graph.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))


def _cast(call: Call) -> str:
    if call.tensor(0).encoding or call.operator.outputs[0].encoding:
        raise UnreadForm("casts codes")
    return _to(call, _operands(call)[0])


def _quantize(call: Call) -> str:
    """Real values stay what they are: the output's encoding rounds them."""
    (name,), encoding = _operands(call), call.operator.outputs[0].encoding
    if encoding is None:
        raise ValueError("its output has no scale")
    return call.graph.add("Identity", name) if call.tensor(0).encoding else call.graph.clip(name, *encoding.real_range)


def _softmax(call: Call) -> str:
    name, beta = call.read(), call.option("Beta", 1.0)
    scaled = name if beta == 1 else call.graph.add("Mul", name, call.graph.constant(beta, np.float32))
    return call.graph.add("Softmax", scaled, axis=-1)


def _reduce(call: Call, op: str) -> str:
    rank, keeps = len(call.shape()), int(call.option("KeepDims"))
    axes = sorted({range(rank)[axis] for axis in call.integers(1)})
    left = [axis for axis in TO_FIRST if axis not in axes]
    if keeps or (axes and left == sorted(left)):
        call.follow_layout()
    settings = call.graph.constant(sorted(map(call.axis, axes)))
    result = call.graph.add(op, call.read(), settings, keepdims=keeps, **({} if axes else {"noop_with_empty_axes": 1}))
    call.channels_first &= bool(keeps)
    return result


def _extreme_index(call: Call, op: str) -> str:
    return _to(call, call.graph.add(op, call.read(), axis=call.integers(1)[0], keepdims=0))


def _top_k(call: Call) -> tuple[str, ...]:
    values, indices = call.graph.add_several("TopK", [call.read(), call.graph.constant(call.integers(1))], 2)
    return values, _to(call, indices, 1)


def _cumulative_sum(call: Call) -> str:
    settings = {"exclusive": int(call.option("Exclusive")), "reverse": int(call.option("Reverse"))}
    return call.graph.add("CumSum", call.read(), call.graph.constant(call.integers(1)[0]), **settings)


FUNCTIONS: dict[str, Translation] = {
    **{kind: partial(_elementwise, ops=ops) for kind, *ops in (row.split(":") for row in _ELEMENTWISE.split())},
    **{kind: partial(_reduce, op=op) for kind, op in (row.split(":") for row in _REDUCTIONS.split())},
    **dict.fromkeys(("RELU", *_BOUNDS), lambda call: activated(call.graph, _operands(call)[0], call.operator.kind)),
    "LEAKY_RELU": lambda call: call.graph.add("LeakyRelu", *_operands(call), alpha=float(call.option("Alpha"))),
    "GELU": lambda call: call.graph.add(
        "Gelu", *_operands(call), approximate="tanh" if call.option("Approximate") else "none"
    ),
    "SQUARE": _square,
    "SQUARED_DIFFERENCE": _square,
    "SELECT": _select,
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": _floor_mod,
    "CAST": _cast,
    "QUANTIZE": _quantize,
    **dict.fromkeys(("DEQUANTIZE", "DENSIFY"), lambda call: _operands(call)[0]),
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": lambda call: call.graph.add("LogSoftmax", call.read(), axis=-1),
    "L2_NORMALIZATION": lambda call: call.graph.add("LpNormalization", call.read(), axis=-1, p=2),
    "ARG_MAX": partial(_extreme_index, op="ArgMax"),
    "ARG_MIN": partial(_extreme_index, op="ArgMin"),
    "TOPK_V2": _top_k,
    "CUMSUM": _cumulative_sum,
}
