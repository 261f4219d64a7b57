"""Tries each less common node by itself against onnxruntime, before a model is built on it.

TVM's importer ignores some attributes without a word, such as a Resize's `antialias`. The wrong values would be
reported as quantization error.
"""

import hashlib

import numpy as np

from quantscope.core import Array, EngineError, InputSpec
from quantscope.engines.tvm.executable import Executable
from quantscope.engines.tvm.frontend.module import ImportedModule, NotImportable, import_program
from quantscope.engines.tvm.frontend.nodes import failure
from quantscope.engines.tvm.machine import Machine
from quantscope.engines.tvm.pipeline import build_passes
from quantscope.engines.tvm.program import Program
from quantscope.model import Graph, OrtSession
from quantscope.runtime.cache import Cache
from quantscope.targets.arithmetic import Arithmetic

_TOLERANCE = 1e-4
_passed: set[str] = set()


def audit(imported: ImportedModule, machine: Machine, cache: Cache) -> None:
    """Raises `NotImportable` for the first node that TVM computes wrongly or cannot lower."""
    for graph in imported.doubtful:
        if (signature := _signature(graph)) not in _passed:
            if reason := _fault(graph, machine, cache):
                node = graph.nodes[0]
                raise NotImportable(f"TVM cannot import {node.kind} node {node.name!r}: {reason}")
            _passed.add(signature)


def _signature(graph: Graph) -> str:
    node = graph.nodes[0]
    parts: list[object] = [node.kind, graph.opsets[""], [bool(name) for name in node.outputs]]
    parts += [node.attributes[name].SerializeToString() for name in sorted(node.attributes)]
    specs = {spec.name: (spec.dtype, spec.shape) for spec in graph.inputs}
    for name in node.inputs:
        values = graph.constants.get(name)
        parts.append(specs.get(name) if values is None else (values.dtype, values.shape, _digest(values)))
    return repr(parts)


def _digest(values: Array) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()


def _fault(graph: Graph, machine: Machine, cache: Cache) -> str | None:
    if (example := _example(graph)) is None:
        return "onnxruntime cannot run it on test values, so TVM's result cannot be checked"
    feed, expected = example
    dtypes = {name: values.dtype for name, values in expected.items()}
    program = Program(graph, dtypes, (), Arithmetic(), frozenset())
    try:
        imported = import_program(program, {name: values.shape for name, values in feed.items()})
        actual = Executable(imported, build_passes(machine), machine, cache).run(list(feed.values()))
    except NotImportable as error:
        return str(error.__cause__ or error)
    except Exception as error:  # noqa: BLE001  (TVM's lowering refuses with errors of every kind)
        return failure(error)
    if all(_agree(expected[name], actual[name]) for name in expected):
        return None
    return "with these attributes, its result differs from onnxruntime's"


def _example(graph: Graph) -> tuple[dict[str, Array], dict[str, Array]] | None:
    """Inputs that the node takes, and its outputs. Integers may be indices or divisors, so few values are safe."""
    for low, high in ((0, 1), (1, 1), (0, 0)):
        generator = np.random.default_rng(0)
        feed = {spec.name: _random(spec, generator, low, high) for spec in graph.inputs}
        divides_by_zero = graph.nodes[0].kind == "Mod" and low == 0
        try:
            if not divides_by_zero:
                return feed, OrtSession(graph, optimize=False).run(feed)
        except EngineError:
            continue
    return None


def _random(spec: InputSpec, generator: np.random.Generator, low: int, high: int) -> Array:
    shape = tuple(int(size or 0) for size in spec.shape or ())
    values = (
        2 * generator.standard_normal(shape) if spec.dtype.kind == "f" else generator.integers(low, high + 1, shape)
    )
    return np.asarray(values, spec.dtype)


def _agree(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    sizes = np.abs(expected[np.isfinite(expected)])
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0
    return np.allclose(actual, expected, rtol=_TOLERANCE, atol=10 * _TOLERANCE * typical, equal_nan=True)
