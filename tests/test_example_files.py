"""The bundled data, models and configs, checked with numpy and onnxruntime alone."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from onnxruntime.quantization import QuantType, quantize_static

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = ROOT / "datasets" / "fashion_mnist"

each_model = pytest.mark.parametrize("name", ["cnn", "transformer"])


@pytest.fixture(scope="module")
def data():
    with np.load(EXAMPLE / "test.npz", allow_pickle=False) as arrays:
        return dict(arrays)


def logits(path, images, batch=100):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Fused int8 kernels saturate on x86 without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    batches = np.split(images.astype(np.float32), len(images) // batch)
    return np.concatenate([session.run(["logits"], {"image": pixels})[0] for pixels in batches])


def top1(path, data):
    return np.mean(logits(path, data["image"]).argmax(axis=1) == data["label"])


def test_data_is_the_whole_test_split(data):
    assert set(data) == {"image", "label"}
    assert data["image"].shape == (10_000, 1, 28, 28)
    assert data["image"].dtype == np.uint8
    assert np.bincount(data["label"]).tolist() == [1000] * 10
    assert data["label"][:10].tolist() == [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]


@each_model
def test_model_is_a_small_valid_file_with_named_nodes(name):
    path = EXAMPLE / f"{name}.onnx"
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert path.stat().st_size < 1_000_000
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
    node_names = [node.name for node in model.graph.node]
    assert all(node_names)
    assert len(set(node_names)) == len(node_names)


@each_model
def test_model_is_above_85_percent(name, data):
    assert top1(EXAMPLE / f"{name}.onnx", data) > 0.85


@each_model
def test_logits_do_not_depend_on_the_batch_size(name, data):
    path, images = EXAMPLE / f"{name}.onnx", data["image"][:7]
    np.testing.assert_allclose(logits(path, images, batch=1), logits(path, images, batch=7), atol=1e-4)


def test_cnn_has_depthwise_convolutions():
    nodes = onnx.load(EXAMPLE / "cnn.onnx").graph.node
    groups = [attribute.i for node in nodes for attribute in node.attribute if attribute.name == "group"]
    assert [group for group in groups if group > 1] == [16, 32, 64, 64]


def test_transformer_has_layer_norm_gelu_and_attention():
    operators = Counter(node.op_type for node in onnx.load(EXAMPLE / "transformer.onnx").graph.node)
    assert (operators["LayerNormalization"], operators["Erf"], operators["Softmax"]) == (5, 2, 2)


def test_cnn_keeps_its_accuracy_under_onnxruntimes_quantizer(data, tmp_path):
    feeds = iter([{"image": data["image"][:256].astype(np.float32)}])
    quantize_static(
        EXAMPLE / "cnn.onnx",
        tmp_path / "int8.onnx",
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        per_channel=True,
        activation_type=QuantType.QInt8,
        weight_type=QuantType.QInt8,
    )
    held_out = {key: values[1000:] for key, values in data.items()}
    assert top1(tmp_path / "int8.onnx", held_out) >= top1(EXAMPLE / "cnn.onnx", held_out) - 0.003


@pytest.mark.parametrize(("config_name", "model_name"), [("quickstart", "cnn"), ("transformer", "transformer")])
def test_config_points_at_the_bundled_files(config_name, model_name):
    folder = ROOT / "configs"
    config = yaml.safe_load((folder / f"{config_name}.yaml").read_text(encoding="utf-8"))
    assert (folder / config["model"]).samefile(EXAMPLE / f"{model_name}.onnx")
    assert (folder / config["data"]["eval"]["arrays"]).samefile(EXAMPLE / "test.npz")
