"""Codes from LiteRT's three runtimes and the TOSA reference model; scripts/make_vectors.py regenerates them."""

import json
from pathlib import Path

import numpy as np
import pytest
from engines.tvm.plans import OneLayer, calibrated, parse, read_vectors, run

from quantscope.config.scheme import Scheme
from quantscope.core import Tensor
from quantscope.model.load import load_model
from quantscope.model.network import build_network
from quantscope.quant.executor import LayerExecutor
from quantscope.quant.integer.reference import run_layer
from quantscope.quant.planner import make_plan
from quantscope.quant.settings import resolve_settings
from quantscope.targets.profile import load_target


def vectors_of(*targets):
    return {
        f"{target}-{name}": (make, codes)
        for target in targets
        for name, make, codes in read_vectors(Path(__file__).parent / f"vectors/{target}.npz")
    }


CASES = vectors_of("litert", "tosa")


@pytest.mark.parametrize("name", CASES)
def test_both_implementations_give_the_runtimes_codes(name):
    make, codes = CASES[name]
    layer = make()
    np.testing.assert_array_equal(layer.in_numpy().tensors["y"].codes, codes, strict=True)
    np.testing.assert_array_equal(layer.in_tvm().tensors["y"].codes, codes, strict=True)


# The kinds of layer that litert-xnnpack lists under `approximates`.
APPROXIMATED = tuple(f"litert-xnnpack-{kind}-int8" for kind in ("matmul", "mean", "hard_swish"))
VARIANTS = vectors_of("litert-xnnpack", "litert-micro")


@pytest.mark.parametrize("name", VARIANTS)
def test_the_variants_give_their_own_runtimes_codes(name):
    make, codes = VARIANTS[name]
    layer = make()
    ours = LayerExecutor(layer.plan, layer.plan.by_name["layer"]).run(layer.inputs)["y"].codes
    np.testing.assert_allclose(ours.astype(int), codes, rtol=0, atol=int(name.startswith(APPROXIMATED)))


@pytest.mark.parametrize("bits", [8, 16])
def test_a_softmax_of_a_single_row_compiles(bits):
    make, codes = CASES[f"litert-softmax-int{bits}-random"]
    whole = make()
    row = Tensor(whole.inputs["a"].codes[:1], whole.inputs["a"].encoding)
    layer = OneLayer("Softmax", [row], whole.plan.encodings["y"], target=whole.plan.target)
    np.testing.assert_array_equal(layer.in_tvm().tensors["y"].codes, codes[:1])


@pytest.mark.parametrize(("op", "axis"), [("Softmax", 1), ("Softmax", -1), ("HardSwish", None)])
@pytest.mark.parametrize("precision", ["int8", "w8a16"])
def test_functions_after_a_convolution_are_compiled_as_defined(op, axis, precision):
    random, settings = np.random.default_rng(0), "" if axis is None else f"<axis={axis}>"
    text = f"(float[1, 3, 5, 7] x) => (float[1, 4, 5, 7] y) {{ c = Conv(x, w) y = {op}{settings}(c) }}"
    feed = {"x": random.normal(size=(1, 3, 5, 7)).astype(np.float32)}
    model = parse(text, w=random.normal(size=(4, 3, 1, 1)).astype(np.float32))
    plan = calibrated(model, feed, load_target("litert"), precision=precision)
    tensors, executor = run(plan, feed).tensors, LayerExecutor(plan, plan.by_name["y"])
    assert executor.is_integer == (op == "Softmax" or precision == "int8")
    codes, in_float = tensors["y"].codes.astype(int), executor.in_float(executor.real(tensors))["y"]
    np.testing.assert_allclose(codes, executor.run(tensors)["y"].codes, rtol=0, atol=int(not executor.is_integer))
    np.testing.assert_allclose(tensors["y"].dequantize(), in_float, atol=0.03)


@pytest.mark.parametrize("name", [name for name in CASES if "conv" in name and name.endswith("ties")])
def test_the_vectors_tell_rounding_rules_apart(name):
    make, codes = CASES[name]
    layer = make()
    half_even = run_layer(layer.plan, "layer", layer.inputs, load_target("generic").arithmetic)
    assert np.mean(half_even.tensors["y"].codes != codes) > 0.02


def test_resnet8_as_litert_computes_it(testdata):
    folder, target = testdata / "traces/litert_resnet8", load_target("litert")
    images = next(iter(np.load(folder / "inputs.npz").values())).astype(np.float32)
    model = load_model(folder / "model_qdq.onnx")
    network = build_network(model, target, {"input": images[:1]})
    plan = make_plan(
        network, target, resolve_settings(Scheme(encodings="model"), network, target, ""), {}, model.recorded
    )
    manifest = json.loads((folder / "trace/manifest.json").read_text())
    for place, sample in enumerate(manifest["samples"]):
        tensors = run(plan, {"input": images[place : place + 1]}).tensors
        for entry in manifest["tensors"]:
            theirs = np.fromfile(folder / "trace" / entry["file"].format(sample=sample), np.int8).reshape(
                entry["shape"]
            )
            theirs = theirs.transpose(0, 3, 1, 2) if theirs.ndim == 4 else theirs
            np.testing.assert_array_equal(tensors[entry["name"]].codes, theirs, entry["name"])
