"""AIMET's layer outputs, and RKNN's quantization.cfg and fp16 snapshots."""

import json

import numpy as np
import pytest
from tiny import config_for, normal, save_model

import quantscope
from quantscope import InputError
from quantscope.vendors.readers import open_trace

CODES = np.arange(-128, 128, 3)
# As rknn-toolkit2 2.5.0 lays it out.
CFG = """custom_quantize_layers: {}
quantize_parameters:
""" + "".join(
    f"    {name}:\n        qtype: asym\n        dtype: {dtype}\n        scale:{scale}\n        zero_point:{zero}\n"
    for name, dtype, scale, zero in [
        ("x", "float32", " []", " []"),
        ("'010'", "int8", "\n        -   0.02", "\n        -   -128"),
        ("y_mm", "int8", "\n        -   0.5", "\n        -   0"),
        ("y", "float32", " []", " []"),
        ("x_int8", "int8", "\n        -   0.03", "\n        -   1"),
        ("y_int8", "int8", "\n        -   0.25", "\n        -   7"),
    ]
)


def aimet_dump(folder):
    for sample in (0, 2, 10):
        (own := folder / f"outputs/layer_outputs_{sample}").mkdir(parents=True)
        for name in ("_a_Relu_output_0", "y"):
            (CODES * 0.5 + sample).astype(np.float32).tofile(own / f"{name}.raw")
    (folder / "layer_output_name_order.json").write_text(json.dumps({"layer_output_names": ["y", "_a_Relu_output_0"]}))
    return folder


def test_aimet_s_layer_outputs_are_read_in_the_samples_order(tmp_path):
    trace = open_trace(aimet_dump(tmp_path))
    assert (trace.format, trace.samples) == ("aimet", ("0", "2", "10"))
    assert [entry.name for entry in trace.entries] == [*trace.device_names("/a/Relu_output_0"), "y"]
    np.testing.assert_array_equal(trace.entries[1].read(2).codes, CODES * 0.5 + 10)


@pytest.mark.parametrize("pattern", ["outputs/*_2/y.raw", "outputs/*/y.raw"])
def test_a_missing_file_of_aimet_s_is_named(tmp_path, pattern):
    for file in list(aimet_dump(tmp_path).glob(pattern)):
        file.unlink()
    with pytest.raises(InputError, match="lacks y"):
        open_trace(tmp_path)


def snapshot(folder, **tensors):
    (folder / "snapshot/runtime").mkdir(parents=True)
    for name, values in tensors.items():
        np.savetxt(folder / f"snapshot/runtime/{name}.txt", values, "%.6f")
    return folder / "snapshot"


def test_an_rknn_cfg_beside_the_snapshot_gives_the_codes_that_are_on_its_grids(tmp_path):
    (tmp_path / "m.quantization.cfg").write_text(CFG)
    inner, output = open_trace(snapshot(tmp_path, **{"010": normal(64), "y": (CODES - 7) * 0.25})).entries
    assert (inner.grid, float(output.grid.scale), int(output.grid.zero_point)) == (None, 0.25, 7)
    np.testing.assert_array_equal(output.read(0).codes, CODES)


def test_an_rknn_cfg_of_another_build_is_not_used(tmp_path):
    (cfg := tmp_path / "other.cfg").write_text(CFG)
    trace = open_trace(snapshot(tmp_path, y=CODES * 0.3), artifacts=cfg)
    assert trace.entries[0].grid is None
    assert "another build" in trace.warnings[0]


@pytest.mark.parametrize(("others", "dtype"), [(np.float16, "float16"), (np.float32, "float32")])
def test_an_fp16_build_shows_in_six_decimals(tmp_path, others, dtype):
    tensors = {"a": normal(64).astype(others), "b": normal(64, seed=1).astype(others), "pixels": np.arange(256)}
    assert [entry.read(0).codes.dtype.name for entry in open_trace(snapshot(tmp_path, **tensors)).entries] == [
        dtype
    ] * 3


def scheme_of(folder, text):
    model = save_model(
        folder, 'm (float[N, 8] x) => (float[N, 8] y) { "010" = Abs(x)  y = MatMul("010", w) }', w=normal(8, 8)
    )
    (folder / "m.quantization.cfg").write_text(text)
    schemes = {"rknn": {"encodings": folder / "m.quantization.cfg"}}
    return quantscope.evaluate(config_for(model, {"x": normal(4, 8)}, schemes)).runs["rknn"]


def test_an_rknn_cfg_runs_as_a_scheme(tmp_path):
    grids = [(row.tensor, row.scale, row.zero_point) for row in scheme_of(tmp_path, CFG).layers]
    assert grids == [("x", pytest.approx(0.03), 1), ("010", pytest.approx(0.02), -128), ("y", 0.25, 7)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("{}", "{y: float16}", "custom_quantize_layers"), ("0.25", "[", "damaged"), ("0.25", "0", "no usable scale")],
)
def test_a_cfg_that_cannot_be_followed_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        scheme_of(tmp_path, CFG.replace(old, new))
