"""Batches save time, and change no byte."""

import time
from concurrent.futures import Future

import numpy as np
import pytest
from tiny import config_for, network_of, normal, reference_outputs, save_model, small_cnn

import quantscope
from quantscope.compare import batches
from quantscope.compare.comparison import Comparer
from quantscope.compare.statistics import ErrorStatistics, Tolerance
from quantscope.core import Encoding, Sample, Tensor
from quantscope.engines.tvm.engine import TvmEngine

COUNT = 41
LABELS = np.arange(COUNT) % 4


def classifier(folder):
    x = normal(COUNT, 3, 8, 8)
    x[30:35] = x[:5]  # copies are scored, but are no evidence
    return config_for(small_cnn(folder), {"x": x, "label": LABELS}, metrics=["top1", "top5", "f1", "agreement"])


def on_tvm(folder):
    """One sample overflows fp16."""
    model = save_model(folder, "net (float[N, 6] x) => (y) { a = MatMul(x, w) y = Relu(a) }", w=normal(6, 4, scale=9))
    x = normal(COUNT, 6)
    x[17] *= 2e4
    schemes = {"int8": {"precision": "int8"}, "amp": {"precision": "amp"}}
    return config_for(model, {"x": x, "label": LABELS}, schemes, metrics=["top1"], engine="tvm")


def undefined_baseline(folder):
    x = np.abs(normal(COUNT, 4)) + 1
    x[[9, 33], 2] = -1
    model = save_model(folder, "net (float[N, 4] x) => (y) { y = Log(x) }")
    return config_for(model, {"x": x, "label": LABELS}, {"amp": {"precision": "amp"}}, metrics=["top1", "agreement"])


def several_outputs(folder):
    text = """net (float[2, 3, 5, 9] x) => (y, best, found, total) {
        y = Tanh(x) best = ArgMax(y) big = Greater(x, one) found = NonZero(big) total = ReduceMean<keepdims = 0>(y)
    }"""
    arrays = {"x": normal(COUNT, 3, 5, 9), "label": normal(COUNT, 3, 5, 9, seed=1)}
    return config_for(save_model(folder, text, one=1.0), arrays, metrics=["mae"])


def several_lengths(folder):
    (folder / "data").mkdir()
    for index in range(COUNT):
        np.save(folder / f"data/{index}.npy", normal(1, 2 + index % 5 // 4, 40, seed=index))
    model = save_model(folder, "net (float[1, L, 40] x) => (y) { y = Sigmoid(x) }")
    return config_for(model, {}, data={role: {"arrays": str(folder / "data")} for role in ("eval", "calibration")})


@pytest.mark.parametrize("case", [classifier, on_tvm, undefined_baseline, several_outputs, several_lengths])
def test_any_batch_size_and_thread_count_give_the_same_bytes(case, tmp_path, monkeypatch):
    config, results = case(tmp_path) | {"compare": {"samples": 3}}, []
    for size, threads in ((1, 1), (7, 3), (256, 2)):
        monkeypatch.setattr(batches, "MOST_SAMPLES", size)
        monkeypatch.setenv("QUANTSCOPE_THREADS", str(threads))
        quantscope.evaluate(config, output=tmp_path / str(size))
        results.append([(tmp_path / str(size) / name).read_bytes() for name in ("report.json", "details.npz")])
    assert results[1:] == [results[0]] * 2


def test_a_batch_is_scored_as_numpy_scores_it(tmp_path):
    config = classifier(tmp_path) | {"compare": {"samples": 1}}
    (scores,) = reference_outputs(config["model"], {"x": np.load(tmp_path / "data.npz")["x"]})
    metrics, order = quantscope.evaluate(config).baseline.metrics, np.argsort(-scores, axis=1)
    assert [metrics["top1"], metrics["top5"]] == [(order[:, :k] == LABELS[:, None]).any(axis=1).mean() for k in (1, 5)]


@pytest.mark.parametrize("shape", [(1, 10), (1,), (3, 1, 300), (200, 1, 1), (9, 7, 1), (1, 2, 4000), (1, 5, 33)])
def test_a_samples_sums_do_not_depend_on_its_stack(shape):
    reference = normal(13, *shape)
    encoding = Encoding.of(np.int8, np.linspace(0.01, 0.03, shape[-1]), 3, axis=-1)
    codes, results = encoding.quantize(reference), []
    for size in (1, 2, 5, 13):
        total = ErrorStatistics()
        for part in (slice(start, start + size) for start in range(0, 13, size)):
            total.add(total.count(reference[part], Tensor(codes[part], encoding), range(13)[part], Tolerance(), 1))
        results.append({key: np.asarray(value).tolist() for key, value in vars(total).items()})
    assert results[1:] == [results[0]] * 3
    errors = (codes.astype(float) - 3) * encoding.scale - reference
    assert (total.noise, total.max_error) == pytest.approx((np.sum(errors**2), np.abs(errors).max()), rel=1e-12)
    ratios = [
        np.sum(np.square(one, dtype=float)) / np.sum(error**2) for one, error in zip(reference, errors, strict=True)
    ]
    assert total.worst_sample == (pytest.approx(10 * np.log10(min(ratios))), np.argmin(ratios))


def test_tvm_gets_one_message_for_a_batch(tmp_path, monkeypatch):
    sizes, run_batch = [], TvmEngine.run_batch
    monkeypatch.setattr(TvmEngine, "run_batch", lambda *given: sizes.append(len(given[1])) or run_batch(*given))
    config = on_tvm(tmp_path) | {"schemes": {"fp32": {"precision": "fp32"}}, "compare": {"samples": 3}}
    quantscope.evaluate(config)
    assert sizes == [1, 1, 1, COUNT - 3]


def test_a_large_model_and_large_samples_go_one_at_a_time(tmp_path):
    model = save_model(tmp_path, "net (float[1, L] x) => (y) { y = Relu(x) }")
    assert [batches.batch_size(network_of(model, x=normal(1, size))) for size in (8, 2**18)] == [256, 1]
    samples = [Sample({"x": np.zeros(size, np.float32)}) for size in (8, 8, 2**18, 2**18, 8, 8, 8)]
    found = [(start, len(batch)) for start, batch in batches.batches(samples, range(7), 256, split=6)]
    assert found == [(0, 2), (2, 1), (3, 1), (4, 2), (6, 1)]


def test_outputs_far_larger_than_the_first_samples_are_not_held_together(tmp_path, monkeypatch):
    text = "net (float[1, 1] x, int64[2] size) => (y) { a = Tanh(x) y = Expand(a, size) }"
    arrays = {"x": normal(COUNT, 1), "size": np.tile([1, 2], (COUNT, 1))}
    model, one = save_model(tmp_path, text), {"compare": {"samples": 1}}
    (first,) = quantscope.evaluate(config_for(model, arrays, **one)).compared_samples()
    arrays["size"][np.arange(COUNT) != first, 1] = 2**17
    sizes, add_outputs = [], Comparer.add_outputs
    monkeypatch.setattr(Comparer, "add_outputs", lambda *given: sizes.append(len(given[2])) or add_outputs(*given))
    quantscope.evaluate(config_for(model, arrays, **one))
    assert (max(sizes), sum(sizes)) == (2, COUNT)


@pytest.mark.parametrize("slow", ["hook", "device"])
def test_ctrl_c_does_not_wait_for_the_batches_under_way(slow, tmp_path, monkeypatch):
    calls = []

    def step(result):
        calls.append(time.sleep(0.002))
        return result

    class Board:
        def __init__(self, model, options):
            pass

        def run(self, inputs, all_layers):
            return step({"y": -inputs["x"]})

    def interrupt(future, timeout=None):
        """Ctrl-C, in the main thread's wait for a batch."""
        while not future.done():
            if len(calls) >= 20:
                raise KeyboardInterrupt
            time.sleep(0.001)
        return result(future)

    result = Future.result
    monkeypatch.setattr(Future, "result", interrupt)
    monkeypatch.setenv("QUANTSCOPE_THREADS", "4")
    model = save_model(tmp_path, "net (float[N, 4] x) => (y) { y = Neg(x) }")
    keys = {
        "hook": {"postprocess": lambda outputs, sample: step(outputs["y"])},
        "device": {"devices": {"board": {"runner": Board, "model": str(model)}}},
    }
    config = config_for(model, {"x": normal(1030, 4)}, metrics=["agreement"], compare={"samples": 1}, **keys[slow])
    with pytest.raises(KeyboardInterrupt):
        quantscope.evaluate(config)
    assert len(calls) < 1000


def test_a_users_metric_sees_each_sample_once_a_run(tmp_path):
    seen = []
    metric = {"score": lambda prediction, sample: seen.append(sample.index) or 0.5, "direction": "higher"}
    quantscope.evaluate(classifier(tmp_path) | {"compare": {"samples": 1}, "metrics": ["top1", metric]})
    assert sorted(np.bincount(seen)) == [2] * (COUNT - 1) + [3]  # one is also tried before the long work
