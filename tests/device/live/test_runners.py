"""Each built-in runner on its real runtime."""

import sys
from importlib.util import find_spec
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from tiny import config_for, normal, reference_outputs, save_model, small_cnn, sqnr

import quantscope
from quantscope import InputError
from quantscope.vendors.command.runner import CommandRunner
from quantscope.vendors.litert.runner import LiteRtRunner
from quantscope.vendors.onnx.runner import OrtRunner

SAMPLES = normal(12, 3, 8, 8)


def doubling_tflite(folder, signature=None):
    """NHWC int8 at scale 1/32: x + x, whose sum has the scale 1/16, then a reversal of the channels."""
    graph = schema.SubGraphT()
    graph.tensors, graph.inputs, graph.outputs = [], [0], [2]
    for name, scale in (("image", 1 / 32), ("sum", 1 / 16), ("reversed", 1 / 16), ("axis", None)):
        graph.tensors.append(tensor := schema.TensorT())
        tensor.name, tensor.shape, tensor.type = name, [1, 8, 8, 3], schema.TensorType.INT8
        tensor.shapeSignature = signature if scale else None
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [0]
    tensor.shape, tensor.type, tensor.buffer, tensor.quantization = [1], schema.TensorType.INT32, 1, None
    model = schema.ModelT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT(), schema.BufferT()]
    model.buffers[1].data = np.array([3], "<i4").view("u1")
    model.operatorCodes, graph.operators = [], []
    for number, (name, inputs) in enumerate((("ADD", [0, 0]), ("REVERSE_V2", [1, 3]))):
        model.operatorCodes.append(code := schema.OperatorCodeT())
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, name)
        graph.operators.append(operator := schema.OperatorT())
        operator.opcodeIndex, operator.inputs, operator.outputs = number, inputs, [number + 1]
    first = graph.operators[0]
    first.builtinOptionsType, first.builtinOptions = schema.BuiltinOptions.AddOptions, schema.AddOptionsT()
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    (path := folder / "model.tflite").write_bytes(builder.Output())
    return path


@pytest.mark.parametrize(("kernels", "fell_back"), [("reference", []), ("xnnpack", ["reversed (REVERSE_V2)"])])
def test_litert_quantizes_the_input_exposes_every_tensor_and_lists_fall_backs(tmp_path, kernels, fell_back):
    runner = LiteRtRunner(doubling_tflite(tmp_path), {"kernels": kernels})
    codes = np.clip(np.rint(32 * SAMPLES[:1].transpose(0, 2, 3, 1)), -128, 127)
    tapped = runner.run({"x": SAMPLES[:1]}, all_layers=True)
    assert list(tapped) == ["image", "sum", "reversed"] and runner.cpu_nodes == fell_back
    assert np.array_equal(tapped["sum"].dequantize(), codes / 16)
    plain = runner.run({"x": SAMPLES[:1]}, all_layers=False)
    assert list(plain) == ["reversed"] and np.array_equal(plain["reversed"].codes, codes[..., ::-1])
    with pytest.raises(InputError, match=r"is \[1, 8, 8, 3\], but the sample is \[1, 3, 8, 4\]"):
        runner.run({"x": SAMPLES[:1, ..., :4]}, all_layers=False)


def test_litert_keeps_the_layout_on_a_sample_that_fits_both_ways(tmp_path):
    runner = LiteRtRunner(doubling_tflite(tmp_path, [1, -1, -1, 3]), {"kernels": "reference"})
    for width in (8, 3):
        sample = SAMPLES[:1, ..., :width]
        codes = np.clip(np.rint(32 * sample.transpose(0, 2, 3, 1)), -128, 127)
        assert np.array_equal(runner.run({"x": sample}, all_layers=False)["reversed"].codes, codes[..., ::-1])


@pytest.mark.parametrize(("name", "shape"), [("recurrent", (1, 30, 3)), ("spectrum", (1, 40))])
def test_litert_starts_each_sample_afresh_and_hands_over_real_numbers(name, shape):
    runner = LiteRtRunner(Path(__file__).parents[2] / f"model/tflite_files/{name}_float.tflite", {})
    first, second = (runner.run({"x": normal(*shape)}, all_layers=True) for _ in range(2))
    assert all(
        one.codes.dtype.kind != "c" and np.array_equal(one.codes, second[key].codes) for key, one in first.items()
    )


def test_litert_refuses_other_files_and_unknown_options(tmp_path):
    with pytest.raises(InputError, match=r"not a \.tflite file"):
        LiteRtRunner(small_cnn(tmp_path), {})
    with pytest.raises(InputError, match="kernels"):
        LiteRtRunner(doubling_tflite(tmp_path), {"kernel": "reference"})


def test_resnet8_on_litert_is_healthy(testdata):
    device = {"runner": "litert", "model": str(testdata / "models/resnet8_int8.tflite")}
    data = {"eval": {"arrays": str(testdata / "data/cifar10.npz"), "limit": 16}}
    config = {
        "model": str(testdata / "models/resnet8.onnx"),
        "target": "litert",
        "data": data,
        "compare": {"samples": 4},
    }
    run = quantscope.evaluate({**config, "devices": {"phone": device}}).runs["phone"]
    assert len(run.layers) >= 15 and not run.findings and run.outputs[0].samples == 16


def test_onnxruntime_runs_the_exports_of_schemes_as_predicted(tmp_path):
    schemes = {"int8": {"precision": "int8"}, "half": {"precision": "fp16"}}
    devices = {f"{name} live": {"runner": "onnxruntime", "scheme": name} for name in schemes}
    runs = quantscope.evaluate(config_for(small_cnn(tmp_path), {"x": SAMPLES}, schemes, devices=devices)).runs
    for name in schemes:
        live, predicted = runs[f"{name} live"], runs[name]
        assert {row.name for row in live.layers} >= {row.name for row in predicted.layers}
        assert live.outputs[0].sqnr_db == pytest.approx(predicted.outputs[0].sqnr_db, abs=0.5)
        assert live.outputs[0].expected_sqnr_db == predicted.outputs[0].sqnr_db
        assert (live.trace.cause, live.findings) == ("quantization", [])


def test_onnxruntime_exposes_the_codes_of_a_file_with_integer_inputs(tmp_path):
    text = """m (uint8[1, 4] x) => (float[1, 4] y) {
        real = DequantizeLinear(x, half, zero)
        root = Sqrt(real)
        codes = QuantizeLinear(root, half, zero)
        rounded = DequantizeLinear(codes, half, zero)
        y = Neg(rounded)
    }"""
    runner = OrtRunner(save_model(tmp_path, text, half=0.5, zero=np.uint8(2)), {})
    tensors = runner.run({"other_name": np.array([[0, 1, 2, 9]], "f4")}, all_layers=True)
    assert {name: one.codes.tolist() for name, one in tensors.items()} == {
        "root": [[2, 4, 5, 8]],
        "y": [[0, -1, -1.5, -3]],
    }


def test_onnxruntime_never_passes_the_cpu_off_as_another_provider(tmp_path):
    model = small_cnn(tmp_path)
    with pytest.raises(InputError, match="has no NoSuchExecutionProvider, and would fall back"):
        OrtRunner(model, {"provider": "NoSuchExecutionProvider"})
    # The usual build has this provider, which takes no standard operator.
    with pytest.raises(InputError, match=r"took no node of model\.onnx"):
        OrtRunner(model, {"provider": "AzureExecutionProvider"}).run({"x": SAMPLES[:1]}, all_layers=False)


@pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="the extra qnn is not installed")
def test_htp_emulator_runs_a_scheme_as_predicted(tmp_path):
    devices = {"npu": {"runner": "qnn", "scheme": "int8", "options": {"soc_model": 57}}}
    runs = quantscope.evaluate(config_for(small_cnn(tmp_path), {"x": SAMPLES}, target="qnn-htp", devices=devices)).runs
    live = runs["npu"]
    assert live.outputs[0].sqnr_db == pytest.approx(runs["int8"].outputs[0].sqnr_db, abs=1.5)
    assert len(live.layers) == len(runs["int8"].layers) and not live.findings and not live.device.cpu_nodes


def local_board(folder, command, **options):
    (board := folder / "the board's tmp").mkdir()
    return {"shell": ["sh", "-c"], "command": command, "folder": str(board), **options}


def test_command_runs_the_set_on_a_local_process(tmp_path):
    model = save_model(tmp_path, "m (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Identity(x) }")
    held = {"dtype": "int8", "scale": 1 / 32, "zero_point": 1}
    copy = 'test -s "$MODEL" && cp "$INPUTS/x.raw" "$OUTPUTS/y.raw" && echo done'
    options = local_board(tmp_path, copy, format="raw", tensors={"x": held, "y": held})
    config = config_for(
        model, {"x": SAMPLES}, devices={"board": {"runner": "command", "model": model, "options": options}}
    )
    run = quantscope.evaluate({**config, "schemes": {}}).runs["board"]
    assert run.outputs[0].sqnr_db == pytest.approx(sqnr(SAMPLES, np.clip(np.rint(32 * SAMPLES), -129, 126) / 32))
    assert not list((tmp_path / "the board's tmp").iterdir())


def test_command_passes_npy_files_to_a_program(tmp_path):
    (program := tmp_path / "infer.py").write_text(
        "import os, numpy, onnxruntime\n"
        "feed = {'x': numpy.load(os.environ['INPUTS'] + '/x.npy')}\n"
        "y = onnxruntime.InferenceSession(os.environ['MODEL']).run(None, feed)[0]\n"
        "numpy.save(os.environ['OUTPUTS'] + '/%2Ffc%2Fy' + os.environ['ALL_LAYERS'], y)\n"
    )
    model = small_cnn(tmp_path)
    tensors = CommandRunner(model, local_board(tmp_path, f"{sys.executable} {program}")).run({"x": SAMPLES[:1]}, True)
    assert np.allclose(tensors["/fc/y1"].codes, reference_outputs(model, {"x": SAMPLES[:1]})[0], atol=1e-5)


@pytest.mark.parametrize(
    ("second_time", "message"),
    [
        ("true", r"wrote no \.raw file"),
        ("echo no NPU found >&2; exit 7", "exit code 7, and printed: no NPU found"),
        ('printf abc > "$OUTPUTS/y.raw"', "is cut"),
    ],
)
def test_command_never_takes_the_last_samples_files(tmp_path, second_time, message):
    command = f'if [ -e ran ]; then {second_time}; else touch ran; cp "$INPUTS"/* "$OUTPUTS"; fi'
    runner = CommandRunner(small_cnn(tmp_path), local_board(tmp_path, command, format="raw"))
    name = "a/b $(c)"
    assert np.array_equal(runner.run({name: SAMPLES[0]}, False)[name].codes, SAMPLES[0].ravel())
    with pytest.raises(InputError, match=message):
        runner.run({name: SAMPLES[0]}, False)
