"""An index that is computed from activations can leave its table once they are quantized."""

import signal

import numpy as np
import onnxruntime
import pytest
import tiny
from engines.tvm.plans import calibrated, parse, run

import quantscope
from quantscope.core.errors import EngineError
from quantscope.engines.tvm.child import shared_child
from quantscope.engines.tvm.engine import TvmEngine

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4)
READERS = [
    "y = Gather <axis = 1> (t, i)",
    "y = GatherElements <axis = -1> (t, i)",
    "y = GatherND (t, i)",
    "y = ScatterElements <axis = 1> (t, i, x)",
    "u = Squeeze (x, zero)  w = ReduceSum <keepdims = 1> (u)  y = ScatterND (t, i, w)",
    "n = Gather (numbers, i)  y = Cast <to = 1> (n)",
]


def reading(nodes):
    text = f"(float[1,2] x, float[3,4] t) => (float[] y) {{ i = Cast <to = 7> (x)  {nodes} }}"
    return parse(text, zero=np.array([0]), numbers=np.array([5, 6, 7, 8]))


@pytest.mark.parametrize("nodes", READERS)
def test_indices_at_both_ends_work_and_those_beyond_are_refused(nodes):
    model, feed = reading(nodes), {"x": np.float32([[-3, 3]]), "t": TABLE}
    plan, oracle = calibrated(model, feed, precision="fp32"), onnxruntime.InferenceSession(model.SerializeToString())
    np.testing.assert_array_equal(run(plan, feed).tensors["y"].codes, oracle.run(["y"], feed)[0])
    for index in (4, -5, 2**40):
        with pytest.raises(EngineError, match=r"An index of node '[yn]' is out of range"):
            run(plan, feed | {"x": np.float32([[0, index]])}, all_layers=False)


def lookup(tmp_path, engine):
    """3.999 is in the table of 4, but its int8 code on a grid that ends at 4 is not."""
    text = "net (float[1, 2] x) => (y, z) { z = Tanh(x) i = Cast<to = 7>(x) [lookup] y = Gather(table, i) }"
    model = tiny.save_model(tmp_path, text, table=tiny.normal(4, 3))
    scheme = {"precision": "int8", "layers": [{"match": "x", "range": [0, 4.002]}]}
    return tiny.config_for(model, {"x": np.float32([[0, 3.999]] * 3)}, {"s": scheme}, engine=engine)


@pytest.mark.parametrize("engine", ["onnxruntime", "tvm"])
def test_neither_engine_scores_a_run_whose_index_quantization_has_broken(tmp_path, engine):
    with pytest.raises(EngineError, match=r"which the baseline runs.*lookup.*`precision: fp32`"):
        quantscope.evaluate(lookup(tmp_path, engine))


def test_the_sample_that_fails_in_a_batch_is_named(tmp_path):
    config = lookup(tmp_path, "tvm") | {"compare": {"samples": 1}}
    np.savez(tmp_path / "data.npz", x=np.float32([[0.1 * at, 3.999 if at == 5 else 1.5] for at in range(9)]))
    with pytest.raises(EngineError, match=r"fails on sample 5, which the baseline runs.*lookup"):
        quantscope.evaluate(config)


def test_a_crash_is_not_put_down_to_an_index(tmp_path, monkeypatch):
    healthy, child = TvmEngine.run, shared_child()

    def crashing(*arguments):
        child.process.send_signal(signal.SIGABRT)
        return healthy(*arguments)

    monkeypatch.setattr(TvmEngine, "run", crashing)
    with pytest.raises(EngineError, match="The TVM process crashed") as caught:
        quantscope.evaluate(lookup(tmp_path, "tvm"))
    assert "index" not in str(caught.value)


def test_the_check_of_a_node_outside_any_layer_is_in_the_kernel_table(tmp_path):
    text = "net (float[1, 2] x) => (y) { i = Cast<to = 7>(x) [lookup] n = Gather(numbers, i) y = Cast<to = 1>(n) }"
    model = tiny.save_model(tmp_path, text, numbers=np.array([5, 6]))
    config = tiny.config_for(model, {"x": np.float32([[0, 1]] * 3)}, {"s": {"precision": "fp32"}})
    for fuse in (True, False):
        config["schemes"]["s"]["compile"] = {"fuse": fuse}
        kernels = quantscope.compile(config).kernels
        assert all(kernel.nodes.count("lookup") == 1 for kernel in kernels)
    assert "check" in {kernel.purpose for kernel in kernels}
