import numpy as np
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
from tiny import config_for, normal, reference_outputs, rows_of, run_scheme, save_model, small_cnn, sqnr

import quantscope

X = normal(16, 3, 8, 8)
VENDOR = {"vendor": {"encodings": "model"}}


class Reader(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter({"x": x[None]} for x in X)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(params=[QuantType.QInt8, QuantType.QUInt8, QuantType.QInt16])
def models(request, tmp_path):
    parent, quantized = small_cnn(tmp_path), tmp_path / "qdq.onnx"
    quantize_static(parent, quantized, Reader(), per_channel=True, activation_type=request.param)
    return parent, quantized


def test_a_qdq_model_runs_with_its_own_scales(models, tmp_path):
    _, quantized = models
    report = quantscope.evaluate(config_for(quantized, {"x": X}, VENDOR, save_traces=True), output=tmp_path / "out")
    output = report.runs["vendor"].outputs[0]
    codes = np.concatenate([np.load(file) for file in sorted(tmp_path.glob("out/traces/vendor/*/*_y.npy"))])
    expected = np.rint(reference_outputs(quantized, {"x": X})[0] / output.scale) + output.zero_point
    assert np.abs(codes - expected).max() <= 1
    assert np.mean(codes == expected) > 0.9
    # The quantizer dropped both Relu nodes; a baseline without their Clip would be far away.
    assert output.sqnr_db > 30
    assert not report.baseline.is_fp32
    assert "not fp32" in report.warnings[0]
    assert output.weight_sqnr_db is None


def test_the_true_baseline(models):
    parent, quantized = models
    report = quantscope.evaluate(config_for(quantized, {"x": X}, VENDOR, baseline=str(parent)))
    run = report.runs["vendor"]
    expected = sqnr(*(reference_outputs(path, {"x": X})[0] for path in models))
    assert run.outputs[0].sqnr_db == pytest.approx(expected, abs=0.1)
    assert report.baseline.is_fp32
    assert run.uncompared_layers == []


def test_a_pair_for_each_reader_gives_the_same_figures(tmp_path):
    parent, figures = small_cnn(tmp_path), []
    for dedicated in (False, True):
        quantize_static(parent, tmp_path / "qdq.onnx", Reader(), extra_options={"DedicatedQDQPair": dedicated})
        run = quantscope.evaluate(config_for(tmp_path / "qdq.onnx", {"x": X}, VENDOR, baseline=str(parent))).runs[
            "vendor"
        ]
        figures.append([row.sqnr_db for row in run.layers])
    assert figures[0] == figures[1]


def test_integer_inputs_and_outputs_hold_codes(tmp_path):
    text = """g (int8[N, 2, 2] x) => (int8[N, 4] y) {
        flat = Flatten(x)
        real = DequantizeLinear(flat, half, three)
        [double] twice = Add(real, real)
        y = QuantizeLinear(twice, four, zero) }"""
    path = save_model(tmp_path, text, half=0.5, four=4.0, three=np.int8(3), zero=np.int8(0))
    run = run_scheme(path, {"x": np.int8([[[4, 8], [13, 3]]])}, encodings="model")
    # Twice the real input is 1, 5, 10, 0, and the output holds 0, 4, 8, 0.
    assert run.outputs[0].sqnr_db == pytest.approx(10 * np.log10(126 / 6))
    assert (rows_of(run)["x"].scale, rows_of(run)["x"].zero_point) == (0.5, 3)


def test_a_quantized_embedding_and_pytorchs_cast(tmp_path):
    text = """g (int64[N, 1] ids) => (float[N, 1, 2] y) {
        codes = Gather(table, ids)
        real = DequantizeLinear(codes, half, zero)
        coarse = QuantizeLinear(real, four, zero)
        same = Cast<to = 3>(coarse)
        y = DequantizeLinear(same, four, zero) }"""
    path = save_model(tmp_path, text, table=np.int8([[0, 0], [6, 18]]), half=0.5, four=4.0, zero=np.int8(0))
    # 3 and 9 become 4 and 8.
    output = run_scheme(path, {"ids": np.int64([[1]])}, encodings="model").outputs[0]
    assert output.sqnr_db == pytest.approx(10 * np.log10(90 / 2))


def test_a_rule_replaces_a_recorded_encoding(models):
    rules = [{"match": "conv2", "precision": "fp32"}]
    rows = rows_of(run_scheme(models[1], {"x": X}, encodings="model", layers=rules))
    assert (rows["conv2"].dtype, rows["conv1"].arithmetic) == ("float32", "simulated")


def test_a_float_model_has_no_encodings(tmp_path):
    with pytest.raises(quantscope.InputError, match="needs a QDQ model"):
        run_scheme(small_cnn(tmp_path), {"x": X}, encodings="model")
