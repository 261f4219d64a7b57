"""Random layers. The expected sums come from onnxruntime and numpy, and the expected rounding from fractions."""

import math
from fractions import Fraction

import numpy as np
import onnxruntime as ort
import pytest
from engines.tvm.plans import GENERIC, OneLayer, target_with

from quantscope.core.encoding import Encoding
from quantscope.core.tensor import Tensor

ROUNDINGS = {
    "half_even": round,
    "half_up": lambda x: math.floor(x + Fraction(1, 2)),
    "half_away": lambda x: math.floor(abs(x) + Fraction(1, 2)) * (1 if x > 0 else -1),
    "truncate": math.floor,
}
TYPES = [("int8", "int8"), ("uint8", "int8"), ("int16", "int8"), ("int16", "int16"), ("uint16", "int16")]
TYPES += [("int8", "int16"), ("uint8", "uint8"), ("int16", "uint16")]


def generator(seed, cpu):
    return np.random.default_rng([seed, len(cpu)])


def random_tensor(random, shape, dtype, axis=None):
    limits, count = np.iinfo(dtype), None if axis is None else shape[axis]
    zero_point = random.integers(limits.min, limits.max, count) if axis is None or limits.min == 0 else 0
    codes = random.integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)
    return Tensor(codes, Encoding.of(dtype, random.uniform(0.01, 0.02, count), zero_point, axis))


def centred(tensor):
    return tensor.codes.astype(np.int64) - tensor.encoding.broadcast(tensor.codes.ndim)[1]


def encoding_for(values, dtype, random):
    """One that clips a few of the values."""
    limits = np.iinfo(dtype)
    zero_point = (limits.min + limits.max) // 2 + random.integers(-9, 9)
    return Encoding.of(dtype, 1.7 * max(np.abs(values).max(), 1e-3) / (limits.max - limits.min), zero_point)


def requantize(sums, factors, output, rounding="half_even"):
    def one(total, factor):
        fraction, exponent = math.frexp(factor)
        multiplier = math.floor(fraction * 2**31 + 0.5) * Fraction(2) ** (exponent - 31)
        return ROUNDINGS[rounding](int(total) * multiplier) + int(output.zero_point)

    return np.clip(np.frompyfunc(one, 2, 1)(sums, factors), *output.code_range).astype(output.dtype)


def exact_sums(op, left, right, attributes):
    """onnxruntime's float32 result is exact on single bytes, so the operands are taken a byte at a time."""
    unit = Encoding.of(np.int8)
    model = OneLayer(op, [Tensor(left, unit), Tensor(right, unit)], unit, **attributes).model
    session = ort.InferenceSession(model.SerializeToString())

    def parts(values):
        return [(values & 255).astype(np.float32), (values >> 8).astype(np.float32)]

    return sum(
        session.run(None, {"a": a, "b": b})[0].astype(np.int64) << 8 * (i + j)
        for i, a in enumerate(parts(left))
        for j, b in enumerate(parts(right))
    )


def check(layer, expected):
    np.testing.assert_array_equal(layer.in_numpy().tensors["y"].codes, expected, strict=True)
    np.testing.assert_array_equal(layer.in_tvm().tensors["y"].codes, expected, strict=True)


def random_rounding(random):
    rounding = str(random.choice(list(ROUNDINGS)))
    return rounding, target_with({"narrow": {"rounding": rounding}, "wide": {"rounding": rounding}})


@pytest.mark.parametrize("seed", range(16))
def test_convolutions(seed, cpu):
    random = generator(seed, cpu)
    op, rank = ("Conv", "Conv", "ConvTranspose")[seed % 3], int(random.choice([1, 2, 2, 2, 3]))
    groups, depth, width = [(1, 3, 70), (1, 7, 5), (3, 2, 17), (19, 1, 1), (3, 1, 2), (100, 1, 1)][random.integers(6)]
    kernel, dilations, strides = (random.integers(1, most, rank) for most in (4, 3, 4))
    attributes = {"group": groups, "strides": strides.tolist(), "dilations": dilations.tolist()}
    attributes["pads"] = random.integers(0, 3, 2 * rank).tolist()
    if op == "ConvTranspose":
        attributes["output_padding"] = random.integers(0, strides).tolist()
    size = random.integers(5, 6 if rank == 3 else 9, rank).tolist()
    source_type, weight_type = TYPES[seed % len(TYPES)]
    source = random_tensor(random, (random.integers(1, 3), groups * depth, *size), source_type)
    shape, axis = ((groups * width, depth), 0) if op == "Conv" else ((groups * depth, width), 1)
    weights = random_tensor(random, (*shape, *kernel), weight_type, axis)
    scale = source.encoding.scale * np.resize(weights.encoding.scale, groups * width)
    bias = Tensor(random.integers(-(10**5), 10**5, groups * width), Encoding.of(np.int64, scale, 0, 0))

    channels = (-1, *[1] * rank)
    sums = exact_sums(op, centred(source), centred(weights), attributes) + bias.codes.reshape(channels)
    output = encoding_for(sums * scale.reshape(channels), random.choice(["int8", "uint8", "int16"]), random)
    rounding, target = random_rounding(random)
    expected = requantize(sums, scale.reshape(channels) / output.scale, output, rounding)
    check(OneLayer(op, [source, weights, bias], output, 2, target, **attributes), expected)


@pytest.mark.parametrize("seed", range(16))
def test_matrix_products(seed, cpu):
    random = generator(seed, cpu)
    rows, depth, columns = random.integers(1, 15), random.choice([1, 5, 64, 777]), random.choice([1, 7, 33, 80])
    constant = seed // len(TYPES) % 2
    batches = [((), ()), ((2, 3), ()), ((2, 1), (3,)), ((), (2,))][random.integers(2 if constant else 4)]
    left_type, right_type = TYPES[seed % len(TYPES)]
    left = random_tensor(random, (*batches[0], rows, depth), left_type)
    right = random_tensor(random, (*batches[1], depth, columns), right_type, 1 if constant else None)
    sums, scale = centred(left) @ centred(right), left.encoding.scale * right.encoding.scale
    output = encoding_for(sums * scale, random.choice(["int8", "int16"]), random)
    rounding, target = random_rounding(random)
    check(
        OneLayer("MatMul", [left, right], output, constant, target),
        requantize(sums, scale / output.scale, output, rounding),
    )


@pytest.mark.parametrize(("source_type", "weight_type"), [TYPES[0], *TYPES[2:4]])
@pytest.mark.parametrize("constant", [0, 1])
def test_the_largest_sums_do_not_overflow(source_type, weight_type, constant, cpu):
    depth = 70001
    left, right = (
        Tensor(np.full(shape, np.iinfo(dtype).min, dtype), Encoding.of(dtype, 1, zero_point))
        for shape, dtype, zero_point in (((2, depth), source_type, 127), ((depth, 3), weight_type, 0))
    )
    total = depth * (np.iinfo(source_type).min - 127) * np.iinfo(weight_type).min
    output = Encoding.of(np.int16, total / 30000)
    check(OneLayer("MatMul", [left, right], output, constant), np.full((2, 3), 30000, np.int16))


@pytest.mark.parametrize(("flip_left", "flip_right"), [(0, 1), (1, 0)])
def test_gemm_with_transposes_and_a_bias_near_64_bits(flip_left, flip_right):
    random = np.random.default_rng(0)
    left, right = random_tensor(random, (6, 6), "int16"), random_tensor(random, (6, 6), "int16")
    # Each channel has a shift of its own, from far under 31 bits to far over 62.
    factors = np.array([3.0, 0.3, 1e-5, 1e-9, 1e-13, 3e-15])
    right = Tensor(right.codes, Encoding.of(np.int16, factors / left.encoding.scale, 0, 1 - flip_right))
    scale = left.encoding.scale * right.encoding.scale
    bias = Tensor(np.array([2**62, -(2**62), 5, 2**40, -(2**57), 2**62]), Encoding.of(np.int64, scale, 0, 0))
    a, b = centred(left), centred(right)
    sums = (a.T if flip_left else a) @ (b.T if flip_right else b) + bias.codes
    output = Encoding.of(np.int16)
    layer = OneLayer("Gemm", [left, right, bias], output, 2, transA=flip_left, transB=flip_right)
    check(layer, requantize(sums, scale, output))


@pytest.mark.parametrize("rounding", [*ROUNDINGS, "double"])
def test_ties_in_a_product_beyond_64_bits(rounding):
    steps = np.arange(-40, 40)
    source = Tensor(np.array([[-1], [0], [1]], np.int16), Encoding.of(np.int16))
    weights = Tensor(np.ones((1, 80), np.int16), Encoding.of(np.int16))
    bias = Tensor(steps << 44, Encoding.of(np.int64))
    output = Encoding.of(np.int16, 2.0**45)
    sums = bias.codes + source.codes
    if rounding == "double":  # the first rounding is of sums / 2, with ties going up
        sums += sums % 2
    expected = requantize(sums, 2.0**-45, output, rounding.replace("double", "half_away"))
    target = target_with({"wide": {"rounding": rounding}})
    check(OneLayer("Gemm", [source, weights, bias], output, 2, target), expected)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("seed", range(6))
def test_elementwise_layers(op, seed):
    random = np.random.default_rng(seed)
    left_type, right_type = TYPES[seed]
    left = random_tensor(random, (2, 5, 3, 7), left_type)
    right = random_tensor(random, [(2, 5, 3, 7), (5, 1, 1), ()][seed % 3], right_type)
    # With scales of few bits, the multipliers are exact and so is the result.
    left, right = (
        Tensor(np.asarray(x.codes), Encoding.of(x.codes.dtype, random.integers(1, 99) / 64, x.encoding.zero_point))
        for x in (left, right)
    )
    exact = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[op](left.dequantize(), right.dequantize())
    output = Encoding.of(left_type, 2 ** np.round(np.log2(encoding_for(exact, left_type, random).scale)), 3)
    check(OneLayer(op, [left, right], output, seed % 2), output.quantize(exact))


def test_a_mask_does_not_cost_the_scores_their_precision():
    scores = Tensor(np.arange(-128, 128, dtype=np.int8), Encoding.of(np.int8, 0.0173))
    mask = Tensor(np.resize(np.array([127, 127, 126], np.int8), 256), Encoding.of(np.int8, 1e36, 127))
    output = Encoding.of(np.int8, 0.0191)
    check(OneLayer("Add", [scores, mask], output), output.quantize(scores.dequantize() + mask.dequantize()))


def test_concat_requantizes_each_input():
    random = np.random.default_rng(0)
    parts = [random_tensor(random, (2, size, 3), dtype) for size, dtype in ((1, "int8"), (20, "int16"), (3, "uint8"))]
    output = parts[0].encoding
    expected = [requantize(centred(part), part.encoding.scale / output.scale, output) for part in parts]
    check(OneLayer("Concat", parts, output, axis=-2), np.concatenate(expected, 1))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("seed", range(8))
def test_pools(op, seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 2
    kernel = random.integers(2, 5, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": random.integers(1, 4, rank).tolist()}
    attributes |= {"pads": random.integers(0, np.tile(kernel, 2)).tolist(), "ceil_mode": seed // 2 % 2}
    attributes |= {"count_include_pad": seed // 4} if op == "AveragePool" else {"dilations": [1] * rank}
    source = random_tensor(random, (1, random.choice([3, 40]), *random.integers(5, 11, rank)), TYPES[seed][0])
    output = Encoding.of(source.codes.dtype, source.encoding.scale * 0.8317, source.encoding.zero_point)
    layer = OneLayer(op, [source], output, **attributes)
    session = ort.InferenceSession(layer.model.SerializeToString())
    steps = session.run(None, {"a": centred(source).astype(np.float32)})[0].astype(np.float64) / 0.8317
    actual = layer.in_tvm().tensors["y"].codes
    np.testing.assert_array_equal(actual, layer.in_numpy().tensors["y"].codes, strict=True)
    assert np.abs(actual - np.clip(steps + output.zero_point, *output.code_range)).max() < 0.51


@pytest.mark.parametrize(("overflow", "codes"), [("wrap", [117, -100, 100, 0]), ("saturate", [117, 127, -128, 0])])
def test_overflowing_accumulators_are_counted(overflow, codes):
    # The sums are 30000, 40000, -40000 and 0. In 16 bits, 40000 wraps to -25536.
    source = Tensor(np.full((1, 4), 100, np.int8), Encoding.of(np.int8))
    weights = Tensor(np.tile(np.array([75, 100, -100, 0], np.int8), (4, 1)), Encoding.of(np.int8))
    target = target_with({"narrow": {"accumulator_bits": 16}, "overflow": overflow})
    layer = OneLayer("MatMul", [source, weights], Encoding.of(np.int8, 256), 1, target)
    check(layer, np.array([codes], np.int8))
    assert layer.in_numpy().overflows == layer.in_tvm().overflows == {"layer": 2}
    assert not OneLayer("MatMul", [source, weights], Encoding.of(np.int8, 256), 1, GENERIC).in_tvm().overflows


def test_kernels_for_processors_other_than_x86():
    """Without the x86 multiply-add instructions, as on Arm: int32 and float64 sums, run on this host."""
    from dataclasses import replace

    from quantscope.engines.tvm.executable import Executable
    from quantscope.engines.tvm.frontend.module import import_program
    from quantscope.engines.tvm.machine import Machine
    from quantscope.engines.tvm.pipeline import build_passes
    from quantscope.engines.tvm.program import Program
    from quantscope.runtime.cache import Cache

    host = Machine.host()
    passes = build_passes(replace(host, features=frozenset()))
    random = np.random.default_rng(0)
    for (left_type, right_type), constant in zip(TYPES, [1, 0] * 4, strict=True):
        left, right = random_tensor(random, (9, 37), left_type), random_tensor(random, (37, 21), right_type)
        sums, scale = centred(left) @ centred(right), left.encoding.scale * right.encoding.scale
        output = encoding_for(sums * scale, "int16", random)
        layer = OneLayer("MatMul", [left, right], output, constant)
        imported = import_program(Program.of(layer.plan), {name: x.shape for name, x in layer.feed.items()})
        actual = Executable(imported, passes, host, Cache.named("kernels")).run(list(layer.feed.values()))
        np.testing.assert_array_equal(actual["y"], requantize(sums, scale / output.scale, output))


@pytest.mark.parametrize(("source_type", "weight_type"), TYPES[:5])
def test_depthwise_convolutions(source_type, weight_type, cpu):
    random, attributes = generator(0, cpu), {"group": 37, "pads": [1, 2, 1, 0], "strides": [1, 2]}
    source, weights = (
        random_tensor(random, (1, 37, 5, 6), source_type),
        random_tensor(random, (37, 1, 3, 3), weight_type, 0),
    )
    sums = exact_sums("Conv", centred(source), centred(weights), attributes)
    scale = (source.encoding.scale * weights.encoding.scale).reshape(-1, 1, 1)
    output = encoding_for(sums * scale, "int16", random)
    check(OneLayer("Conv", [source, weights], output, 1, **attributes), requantize(sums, scale / output.scale, output))
