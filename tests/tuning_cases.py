"""Configs and models that the tests of `tune` share."""

import numpy as np
from tiny import normal, save_model

import quantscope


def tuning_config(model, make, goal, scheme=None, calibration=40, **keys):
    """`make(count, seed)` gives the arrays of one set."""
    data = {}
    for seed, (role, count) in enumerate((("eval", 100), ("calibration", calibration)), 100):
        np.savez(path := model.parent / f"{role}.npz", **make(count, seed))
        data[role] = {"arrays": str(path)}
    schemes = {"int8": {"precision": "int8", **(scheme or {})}}
    return {"model": str(model), "engine": "onnxruntime", "data": data, "schemes": schemes, "tune": goal, **keys}


def uniform(*shape):
    return lambda count, seed: {"x": np.random.default_rng(seed).uniform(-1, 1, (count, *shape)).astype(np.float32)}


def tuned(config, folder):
    """The result, and the run that `eval` gives for tuned.yaml."""
    result = quantscope.tune(config, output=folder / "out")
    run = quantscope.evaluate(folder / "out/tuned.yaml").runs["tuned"]
    assert (run.plan_hash, run.cost) == (result.tuned_plan_hash, result.result.cost)
    return result, run


def raised(run):
    return {row.name: row.precision for row in run.layers if row.precision != "int8"}


def offset_model(folder):
    """A large offset is added and taken away again, which only wider activations survive."""
    text = """g (float[N, 8, 32] x) => (float[N, 8, 32] y) {
        [first] a = MatMul(x, w1)
        [shift] b = Add(a, offset)
        [turn] t = Transpose<perm = [0, 2, 1]>(b)
        [back] c = Sub(t, offset)
        [turn_again] d = Transpose<perm = [0, 2, 1]>(c)
        [last] y = MatMul(d, w2)
    }"""
    return save_model(folder, text, w1=normal(32, 32, scale=0.3), w2=normal(32, 32, seed=1), offset=200.0)
