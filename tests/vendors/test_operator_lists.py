"""The operator lists of `ethos-u` and the LiteRT targets, against what Vela and LiteRT did with small models."""

from pathlib import Path

import quantscope

ROOT = Path(__file__).resolve().parents[2]
# docs/operators.md explains them.
MISSES = {
    "ethos-u": {"Einsum", "Conv 3-D", "Greater", "Gather of one, as tf.gather", "LpNormalization, spelled out"},
    "litert": {"Einsum", "Conv 3-D"},
    "litert-xnnpack": {"Einsum", "Conv 3-D", "Pow 1.7"},
    "litert-micro": {"Einsum"},
}


def test_they_agree_with_the_recorded_placements(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from placement.compare import outcomes
    from placement.probes import PROBES

    found = outcomes(tmp_path)
    assert all(rows.keys() == PROBES.keys() for rows in found.values())
    misses = {target: {name for name, (ours, real) in rows.items() if ours != real} for target, rows in found.items()}
    assert misses == MISSES
    # Only `float` changes a scheme's figures, so it must never be claimed wrongly.
    assert {real for rows in found.values() for ours, real in rows.values() if ours == "float"} == {"float"}


def test_the_bundled_cnn_stays_on_ethos_u_as_it_does_in_vela():
    result = quantscope.inspect(ROOT / "datasets/fashion_mnist/cnn.onnx", "ethos-u")
    assert (result.accelerator_mac_share, result.hand_overs) == (1, 0)
    assert {layer.placement for layer in result.layers} == {"accelerator"}


def test_each_norm_of_the_bundled_transformer_leaves_ethos_u_as_it_does_in_vela():
    result = quantscope.inspect(ROOT / "datasets/fashion_mnist/transformer.onnx", "ethos-u")
    assert (result.accelerator_mac_share, result.hand_overs) == (1, 10)
    assert [layer.op for layer in result.layers if layer.placement == "cpu"] == ["LayerNormalization"] * 5
