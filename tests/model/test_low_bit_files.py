"""Files with 4-bit or blocked weights, held against plain onnxruntime on the same file."""

import ml_dtypes
import numpy as np
import pytest
from tiny import config_for, normal, reference_outputs, run_scheme, save_model, sqnr

import quantscope
from quantscope import InputError

DATA, RANDOM = {"x": normal(4, 40)}, np.random.default_rng(0)
BYTES = RANDOM.integers(0, 256, (3, 3, 16), np.uint8)
# onnxruntime's symmetric quantizer writes negative scales, and zero for a block of zeros.
SCALES = np.float32([[0.1, -0.2, 0.3], [-0.1, 0, 0.2], [0.3, 0.1, -0.3]])
CODES = RANDOM.integers(-8, 8, (40, 3)).astype(ml_dtypes.int4)
NBITS = "[fc] y = com.microsoft.MatMulNBits<K = 40, N = 3, block_size = 16, {}>(x, q, s{})"
BLOCKED = "w = DequantizeLinear<axis = {}, block_size = 16>(q, s)"
FILES = {
    "blocks": (f"{BLOCKED.format(0)} [fc] y = MatMul(x, w)", {"q": CODES, "s": SCALES}),
    "transposed": (f"{BLOCKED.format(1)} t = Transpose(w) [fc] y = MatMul(x, t)", {"q": CODES.T.copy(), "s": SCALES}),
    "float weights": (
        "q = QuantizeLinear<axis = 1>(f, s, z) w = DequantizeLinear<axis = 1>(q, s, z) [fc] y = MatMul(x, w)",
        {"f": normal(40, 3), "s": np.float32([0.3, 0.4, 0.5]), "z": np.array([7, 8, 9]).astype(ml_dtypes.uint4)},
    ),
    "MatMulNBits": (NBITS.format("bits = 4", ""), {"q": BYTES[..., :8].copy(), "s": SCALES}),
    "with zero points": (
        NBITS.format("bits = 4", ", z"),
        {"q": BYTES[..., :8].copy(), "s": SCALES.ravel(), "z": BYTES[0, :, :2].copy()},
    ),
}


def saved(folder, body, constants, file="low.onnx"):
    text = f"g (float[N, 40] x) => (float[N, 3] y) {{ {body} }}"
    return save_model(folder, text, 21, file, ', "com.microsoft": 1', **constants)


@pytest.mark.parametrize("form", FILES)
def test_the_figures_are_the_files_own(tmp_path, form):
    file = saved(tmp_path, *FILES[form])
    weights = reference_outputs(file, {"x": np.eye(40, dtype=np.float32)})[0] + normal(40, 3, scale=0.05)
    parent = saved(tmp_path, "[fc] y = MatMul(x, w)", {"w": weights}, "fp32.onnx")
    expected = sqnr(reference_outputs(parent, DATA)[0], reference_outputs(file, DATA)[0])
    as_model = config_for(file, DATA, {"s": {"encodings": "model"}}, baseline=str(parent))
    for run in (run_scheme(parent, DATA, encodings=str(file)), quantscope.evaluate(as_model).runs["s"]):
        assert (run.outputs[0].sqnr_db, run.outputs[0].precision) == (pytest.approx(expected, abs=0.01), "w4a32")


@pytest.mark.parametrize(
    ("file", "target", "message"),
    [
        (FILES["float weights"], "litert", "Target litert has no int4 weights"),
        ((NBITS.format("accuracy_level = 4", ""), FILES["MatMulNBits"][1]), "generic", "`accuracy_level` 4"),
        (
            ("w = DequantizeLinear<axis = 1, block_size = 2>(q, s) y = MatMul(x, w)", {"q": CODES, "s": normal(40, 2)}),
            "generic",
            "run along its output channels",
        ),
    ],
)
def test_refusals(tmp_path, file, target, message):
    with pytest.raises(InputError, match=message):
        quantscope.evaluate(config_for(saved(tmp_path, *file), DATA, {"s": {"encodings": "model"}}, target=target))
