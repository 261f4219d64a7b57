"""Files from TensorFlow's converter, against LiteRT's reference kernels. scripts/make_tflite_models.py makes them."""

import re
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from flatbuffers import flexbuffers
from tiny import config_for, normal, rows_of, save_model, sqnr

import quantscope
from quantscope.core import InputError, Tensor
from quantscope.model import OrtSession, build_network, load_model
from quantscope.model.proto import to_proto
from quantscope.model.tflite.translate import TRANSLATIONS
from quantscope.quant import Plan
from quantscope.quant.executor import LayerExecutor
from quantscope.quant.imported.assemble import recorded_plan
from quantscope.targets.profile import load_target

FILES = Path(__file__).parent / "tflite_files"
AS_IT_IS = {"file": {"encodings": "model"}}
# Computed in float and then rounded, so up to one code away.
ROUNDED = {"DIV", "LOG_SOFTMAX", "L2_NORMALIZATION"}
NOT_AS_THEY_ARE = ("phases_float", "recurrent_int8", "audio_unsized")


def file(name):
    return FILES / f"{name}.tflite"


def on_litert(path, x):
    """The interpreter, after it has run one sample."""
    runtime = Interpreter(
        str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF, experimental_preserve_all_tensors=True
    )
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], x)
    runtime.invoke()
    return runtime


def outputs_on_litert(path, samples):
    def output(runtime):
        details = runtime.get_output_details()[0]
        scale, zero_point = details["quantization"]
        return (runtime.get_tensor(details["index"]).astype(float) - zero_point) * (scale or 1)

    return np.concatenate([output(on_litert(path, x[None])) for x in samples])


def evaluated(folder, model, x, schemes=AS_IT_IS, **keys):
    config = config_for(folder / "unused", {"x": x}, schemes, target="litert", **keys)
    return quantscope.evaluate(config | {"model": str(model)})


@pytest.mark.parametrize(
    "path", sorted(set(FILES.iterdir()) - {*map(file, NOT_AS_THEY_ARE)}), ids=lambda path: path.stem
)
def test_every_layer_gives_litert_s_tensor_from_litert_s_inputs(path):
    model, target = load_model(path), load_target("litert")
    (spec,) = model.inputs
    feed = {spec.name: normal(*spec.shape, seed=1)}
    network = build_network(model, target, feed)
    plan = recorded_plan(network, target, model.recorded) if model.recorded else Plan.in_fp32(network, target)
    given = Tensor(plan.encodings[spec.name].quantize(feed[spec.name]), plan.encodings[spec.name])
    runtime, held = on_litert(path, given.codes), {spec.name: given}
    indices = {details["name"]: details["index"] for details in runtime.get_tensor_details()}
    kinds = {index: one["op_name"] for one in runtime._get_ops_details() for index in one["outputs"]}
    checked = set()
    for planned in plan.layers[1:]:
        executor = LayerExecutor(plan, planned)
        results = executor.run(executor.operands(feed, held))
        held |= results
        for name in results.keys() & indices.keys():
            ours, theirs = results[name], runtime.get_tensor(indices[name])
            theirs = abs(theirs) if theirs.dtype.kind == "c" else theirs
            layouts = [theirs, *([theirs.transpose(0, 3, 1, 2)] if theirs.ndim == 4 else [])]
            values = ours.as_operand() if theirs.dtype.kind == "f" else ours.codes.astype(int)
            theirs = min((one for one in layouts if one.shape == values.shape), key=lambda one: abs(one - values).sum())
            allowed = 2e-5 * abs(theirs).max() if theirs.dtype.kind == "f" else int(kinds[indices[name]] in ROUNDED)
            np.testing.assert_allclose(values, theirs, rtol=0, atol=allowed, err_msg=name)
            if theirs.dtype == ours.codes.dtype:
                held[name] = Tensor(theirs, ours.encoding)
            checked.add(name)
    assert checked >= set(network.graph.outputs) & network.layer_of.keys()
    assert len(checked) > len(network.layers) / 2


@pytest.mark.parametrize("name", ["segmenter_int8", "segmenter_fp16", "detector_16x8", "audio_dynamic"])
def test_a_file_beside_its_float_parent(tmp_path, name):
    parent = file(name.split("_")[0] + "_float")
    x = normal(4, *load_model(parent).inputs[0].shape[1:])
    run = evaluated(tmp_path, file(name), x, baseline=str(parent)).runs["file"]
    expected = sqnr(outputs_on_litert(parent, x), outputs_on_litert(file(name), x))
    assert run.outputs[0].sqnr_db == pytest.approx(expected, abs=0.3)
    assert run.uncompared_layers == []
    assert min(row.local_sqnr_db for row in run.layers) > 20
    names = {details["name"] for details in on_litert(file(name), x[:1]).get_tensor_details()}
    assert {row.name for row in run.layers if row.op in ("Conv", "ConvTranspose", "MatMul", "Gemm")} <= names


def test_an_onnx_parent_with_its_channels_first_and_other_names(tmp_path):
    graph = load_model(file("segmenter_float")).graph
    proto = to_proto(graph)
    names = {name: f"t{number}" for number, name in enumerate(graph.producers)} | {"x": "last"}
    for node in proto.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in part] for part in (node.input, node.output))
    proto.graph.node.append(onnx.helper.make_node("Transpose", ["image"], ["last"], perm=[0, 2, 3, 1]))
    proto.graph.node.append(onnx.helper.make_node("Transpose", [names[graph.outputs[0]]], ["y"], perm=[0, 3, 1, 2]))
    proto.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("image", 1, ["N", 3, 17, 16]))
    proto.graph.output[0].name = "y"
    onnx.save(proto, parent := tmp_path / "parent.onnx")
    x = normal(4, 17, 16, 3)
    run = evaluated(tmp_path, file("segmenter_int8"), x, baseline=str(parent)).runs["file"]
    fp32 = outputs_on_litert(file("segmenter_float"), x)
    assert run.outputs[0].sqnr_db == pytest.approx(sqnr(fp32, outputs_on_litert(file("segmenter_int8"), x)), abs=0.3)
    assert run.uncompared_layers == []


def test_an_integer_input_takes_its_codes_or_real_values(tmp_path):
    path, codes = file("segmenter_codes"), np.random.default_rng(0).integers(64, 192, (2, 17, 16, 3), np.uint8)
    scale, zero_point = on_litert(path, codes[:1]).get_input_details()[0]["quantization"]
    real = (codes.astype(np.float32) - zero_point) * np.float32(scale)
    first, second = (evaluated(tmp_path, path, x).runs["file"] for x in (codes, real))
    assert first.outputs[0].sqnr_db == second.outputs[0].sqnr_db
    assert (rows_of(first)["x"].dtype, rows_of(first)["x"].zero_point) == ("uint8", zero_point)
    with pytest.raises(InputError, match="may be codes or real values"):
        evaluated(tmp_path, path, codes.astype(np.int64))


def test_a_float_file_is_quantized_as_the_converter_does_it(tmp_path):
    x = normal(16, 20, 22)  # what the converter calibrated on
    run = evaluated(tmp_path, file("audio_float"), x, {"int8": {"precision": "int8"}}).runs["int8"]
    expected = sqnr(*(outputs_on_litert(file(f"audio_{form}"), x) for form in ("float", "int8")))
    assert run.outputs[0].sqnr_db == pytest.approx(expected, abs=1)


def assembled(folder, codes, graph, buffers):
    model, builder = schema.ModelT(3, codes, [graph]), flatbuffers.Builder()
    model.buffers = [schema.BufferT(), *(schema.BufferT(list(one.tobytes())) for one in buffers)]
    builder.Finish(model.Pack(builder), b"TFL3")
    (folder / "model.tflite").write_bytes(builder.Output())
    return folder / "model.tflite"


def test_sparse_weights_in_mediapipes_transposed_convolution(tmp_path):
    """Blocks of two input channels; the four taps keep the second block, none, both and the first."""
    lists = [schema.SparseIndexVector.Int32Vector, schema.Int32VectorT([0, 1, 1, 3, 4])]
    lists += [schema.SparseIndexVector.Uint8Vector, schema.Uint8VectorT([1, 0, 1, 0])]
    levels = [schema.DimensionMetadataT(0, size) for size in (1, 2, 2, 2)]
    levels.insert(3, schema.DimensionMetadataT(1, 0, *lists))
    shapes = {"x": [1, 1, 1, 4], "sparse": [1, 2, 2, 4], "dense": [1, 2, 2, 4], "bias": [1], "y": [1, 2, 2, 1]}
    tensors = [schema.TensorT(shape, 0, {"sparse": 1, "bias": 2}.get(name, 0), name) for name, shape in shapes.items()]
    tensors[1].sparsity = schema.SparsityParametersT([0, 1, 2, 3, 4], [3], levels)
    options = list(np.int32([1, 2, 2]).tobytes())
    operators = [schema.OperatorT(0, [1], [2]), schema.OperatorT(1, [0, 2, 3], [4], customOptions=options)]
    kinds = (schema.BuiltinOperator.DENSIFY, None), (schema.BuiltinOperator.CUSTOM, "Convolution2DTransposeBias")
    codes = [schema.OperatorCodeT(code, name, 1, code) for code, name in kinds]
    buffers = np.arange(1, 9, dtype=np.float32), np.float32([0.5])
    graph = load_model(assembled(tmp_path, codes, schema.SubGraphT(tensors, [0], [4], operators), buffers)).graph
    y = OrtSession(graph).run({"x": np.float32([[[[1000, 100, 10, 1]]]])})["y"]
    assert y.ravel().tolist() == [12.5, 0.5, 3456.5, 7800.5]


def test_inspect_lists_the_files_own_operators():
    layers = quantscope.inspect(file("detector_int8"), target="litert-xnnpack").layers
    assert {layer.op for layer in layers if layer.placement == "cpu"} == {"HardSwish", "Tile"}
    assert {layer.placement for layer in layers if layer.op in ("Conv", "Transpose")} == {"accelerator"}


def ssd_tail(folder, **options):
    """The converter writes this operator only for the Object Detection API's models, so it is put together here."""
    anchors = np.random.default_rng(0).uniform(0.2, 0.6, (30, 4)).astype(np.float32)
    shapes = {"x": [1, 30, 8], "offsets": [1, 30, 4], "logits": [1, 30, 4], "anchors": [30, 4], "axis": []}
    shapes |= {"boxes": [], "classes": [], "scores": [], "count": []}
    buffers = {"anchors": anchors, "axis": np.int32([2])}
    tensors = [
        schema.TensorT(shape, 2 * (name == "axis"), [*buffers, name].index(name) + 1 if name in buffers else 0, name)
        for name, shape in shapes.items()
    ]
    options |= {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.4}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "detections_per_class": 4}
    operators = [
        schema.OperatorT(0, [4, 0], [1, 2], schema.BuiltinOptions.SplitOptions, schema.SplitOptionsT(2)),
        schema.OperatorT(1, [1, 2, 3], [5, 6, 7, 8], customOptions=list(flexbuffers.Dumps(options))),
    ]
    split, custom = schema.BuiltinOperator.SPLIT, schema.BuiltinOperator.CUSTOM
    codes = [
        schema.OperatorCodeT(split, None, 1, split),
        schema.OperatorCodeT(custom, "TFLite_Detection_PostProcess", 1, custom),
    ]
    return assembled(folder, codes, schema.SubGraphT(tensors, [0], [5, 6, 7, 8], operators), buffers.values())


@pytest.mark.parametrize("least", [0.5, 1.5])
@pytest.mark.parametrize("by_class", [False, True])
def test_the_detection_postprocess(tmp_path, by_class, least):
    path, x = ssd_tail(tmp_path, use_regular_nms=by_class, nms_score_threshold=least), normal(1, 30, 8)
    x[..., 4:] = np.rint(x[..., 4:] * 2) / 2  # scores that were codes tie, with each other and with the threshold
    runtime, ours = on_litert(path, x), OrtSession(load_model(path).graph).run({"x": x})
    theirs = {one["name"]: runtime.get_tensor(one["index"]) for one in runtime.get_output_details()}
    count = int(theirs.pop("count")[0])
    assert ours["count"] == count > 1
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name][:, :count], values[:, :count], atol=1e-6, err_msg=name)
    run = evaluated(tmp_path, path, x, {"fp32": {"precision": "fp32"}}, baseline=str(path)).runs["fp32"]
    assert [row.status for row in run.outputs] == ["data_dependent"] * 4


def test_a_file_is_no_set_of_encodings_for_another_model(tmp_path):
    with pytest.raises(InputError, match="make it the `model`"):
        evaluated(tmp_path, file("audio_float"), normal(2, 20, 22), {"file": {"encodings": str(file("audio_int8"))}})


def test_the_docs_list_the_operators_that_are_read():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    table = page.partition("| Kind | Operators |")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == set(TRANSLATIONS)


@pytest.mark.parametrize(
    ("name", "message"),
    [("phases_float", "does not read its operator.*REAL"), ("recurrent_int8", "SEQUENCE_LSTM .* is quantized")],
)
def test_other_operators_are_refused_by_name(name, message):
    with pytest.raises(InputError, match=message):
        load_model(file(name))


def test_an_lstm_clips_its_cell():
    """The first cell rises for 19 steps and falls for 11, so it ends below 0 only if it was clipped at 10."""
    path, x = file("recurrent_float"), np.zeros((1, 30, 3), np.float32)
    x[:, 19:, 0] = 1
    graph = load_model(path).graph
    (y,) = OrtSession(graph).run({graph.inputs[0].name: x}).values()
    np.testing.assert_allclose(y, outputs_on_litert(path, x), atol=1e-5)


def test_an_unrolled_lstm_cannot_pass_for_litert_s_kernel(tmp_path):
    text = "g (float[2, 1, 3] x) => (y) { y = LSTM<hidden_size = 1>(x, w, r) }"
    model = save_model(tmp_path, text, w=normal(1, 4, 3), r=normal(1, 4, 1))
    signoff = {"rules": [{"outputs": "*", "min_sqnr_db": 10}]}
    run = evaluated(tmp_path, model, normal(8, 2, 1, 3), {"int8": {"precision": "int8"}}, signoff=signoff).runs["int8"]
    assert any("was unrolled here" in objection.message for objection in run.objections)


def test_init_gives_a_free_length_a_size(tmp_path):
    config = quantscope.init(file("audio_unsized"), output=tmp_path)
    assert "shapes: {x: [1, 128, 22]}  # a guess" in config.read_text("utf-8")
    np.savez(tmp_path / "data.npz", x=normal(10, 128, 22))
    assert quantscope.evaluate(config, overrides=["engine=onnxruntime"]).runs["int8"].outputs[0].sqnr_db > 20


def test_a_cut_says_that_the_file_itself_rounds_more(tmp_path):
    config = config_for(tmp_path / "unused", {"x": normal(2, 12, 10, 3)}, AS_IT_IS)
    report = quantscope.evaluate(config | {"model": {"path": str(file("detector_int8")), "cut": "auto"}})
    assert any("also rounds what follows `model.cut`" in warning for warning in report.warnings)


@pytest.mark.parametrize("kept", [0, 6, 8, 40, 0.1, 0.5, 0.9, -20])
def test_a_cut_file(tmp_path, kept):
    content = file("segmenter_int8").read_bytes()
    (path := tmp_path / "cut.tflite").write_bytes(content[: int(kept * len(content)) if 0 < kept < 1 else kept])
    with pytest.raises(InputError, match=r"cut\.tflite: .*damaged.*Copy it again"):
        load_model(path)


def test_damage_is_refused_or_leaves_a_model(tmp_path):
    content, random, refused = np.fromfile(file("segmenter_int8"), np.uint8), np.random.default_rng(0), 0
    for _ in range(20):
        changed = content.copy()
        changed[random.integers(8, content.size, 4)] = random.integers(256, size=4)
        changed.tofile(path := tmp_path / "damaged.tflite")
        try:
            load_model(path)
        except InputError:
            refused += 1
    assert refused > 5
