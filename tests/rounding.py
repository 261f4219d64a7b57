"""One weighted layer, its plan, and a reference for GPTQ."""

import numpy as np
from tiny import network_of, normal, save_model

from quantscope.config.scheme import Scheme
from quantscope.core import Sample
from quantscope.quant.schemes import ResolvedScheme, SchemePlanner
from quantscope.quant.settings import resolve_settings
from quantscope.targets.profile import load_target


def correlated(count, shape):
    return normal(count, *shape, seed=2) + 3 * normal(count, *[1] * len(shape), seed=3)


def one_layer(folder, node, shape, weights, file="model.onnx"):
    text = f"m (float{list(shape)} x) => (float[] y) {{ [layer] y = {node}(x, w) }}"
    return save_model(folder, text, file=file, w=weights)


def plan_of(path, inputs, **keys):
    network, target = network_of(path, x=inputs[0]), load_target("generic")
    scheme = Scheme(**{"precision": "int8", "weight_rounding": "gptq", **keys})
    resolved = ResolvedScheme(scheme, resolve_settings(scheme, network, target, "scheme"))
    return SchemePlanner(network, target, [Sample({"x": one}) for one in inputs]).plan(resolved)


def as_in_the_paper(weights, vectors, scales, last=127):
    """Frantar et al.'s update by the inverse Hessian, strongest input first. `weights` are [inputs, outputs]."""
    hessian = vectors.T.astype(np.float64) @ vectors
    diagonal = hessian.diagonal().copy()
    damping = 0.01 * diagonal.mean() + (0.3 * diagonal + 0.5 * diagonal.mean()) * len(hessian) / len(vectors)
    inverse = np.linalg.inv(hessian + np.diag(damping))
    weights, codes, scales = weights.astype(np.float64), np.zeros(weights.shape), np.broadcast_to(scales, weights.shape)
    for at in np.argsort(-diagonal):
        codes[at] = np.clip(np.rint(weights[at] / scales[at]), -last, last)
        weights -= np.outer(inverse[at] / inverse[at, at], weights[at] - codes[at] * scales[at])
        inverse -= np.outer(inverse[at], inverse[at]) / inverse[at, at]
    return codes
