import numpy as np
import onnx
import pytest
from tiny import normal, reference_outputs, small_cnn


@pytest.fixture
def model(tmp_path):
    return onnx.load(small_cnn(tmp_path))


@pytest.fixture
def x():
    """Two samples cover its range, so that no time goes to findings."""
    return np.sign(normal(20, 3, 8, 8))


@pytest.fixture
def y(model, tmp_path, x):
    """The baseline's answers, with every fifth one wrong."""
    return (reference_outputs(tmp_path / "model.onnx", {"x": x})[0].argmax(axis=1) + (np.arange(20) % 5 == 0)) % 10


@pytest.fixture
def config(model, x, y):
    return {
        "model": model,
        "data": {"eval": {"x": x, "label": y}},
        "schemes": {"int8": {"precision": "int8"}},
        "engine": "onnxruntime",
        "metrics": ["top1"],
        "compare": {"samples": 4},
    }
