"""Loads a model and normalizes it, checking that it still computes what the file does."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from quantscope.core import Array, EngineError, Feed, InputError, InputSpec, nearest
from quantscope.model.graph import Graph, nested_graphs
from quantscope.model.operators import RANDOM, WEIGHTED
from quantscope.model.passes.affine import fold_affine
from quantscope.model.passes.constants import expose_mask_fills, fold_constants
from quantscope.model.passes.float32 import other_float_types, to_float32
from quantscope.model.passes.opset import fit_opset_to_runtime, upgrade_opset
from quantscope.model.passes.qdq import is_qdq, rounding_points, strip_qdq
from quantscope.model.read import read_model
from quantscope.model.recorded import Recorded
from quantscope.model.session import OrtSession
from quantscope.runtime.in_memory import Stored
from quantscope.runtime.shards import map_samples

# Folding reorders float32 sums, which moves outputs by about 100 dB; a wrong rewrite moves them by far more.
_SAME_FUNCTION_DB = 60


@dataclass(frozen=True, eq=False)
class Model:
    """A model file, read and normalized.

    `graph` is the baseline: float32, normalized, and without Q/DQ nodes.

    `inputs` are as the file declares them, and `prepare` turns such a feed into one for `graph`.
    `recorded` holds the encodings of a model that was quantized already. `warnings` say how the baseline is not fp32.
    """

    path: Stored
    files: tuple[Path, ...]
    inputs: tuple[InputSpec, ...]
    graph: Graph
    recorded: Recorded | None
    warnings: tuple[str, ...]
    # Tensors that the file has, or that ONNX's definitions of its operators do; others were added by a rewrite.
    original_tensors: frozenset[str]
    # Pairs of graphs that must agree: before and after rewriting.
    rewrites: tuple[tuple[Graph, Graph], ...]
    # From `model/expand/`: what it did, the inputs' values that it relied on, and the tensors that share a range.
    notes: tuple[str, ...] = ()
    fixed_inputs: Mapping[str, Array] = field(default_factory=dict)
    tied_ranges: tuple[tuple[str, ...], ...] = ()

    def prepare(self, feed: Feed) -> dict[str, Array]:
        prepared = {}
        for declared, spec in zip(self.inputs, self.graph.inputs, strict=True):
            if spec.name not in feed:  # a state, which no sample holds
                continue
            values = feed[spec.name]
            if (fixed := self.fixed_inputs.get(spec.name)) is not None and not np.all(values == fixed):
                raise InputError(
                    f"Input {spec.name!r} is {fixed.tolist()} in all of `data`, and the model's branches were chosen "
                    "for that. Another sample has another value: add it to `data.eval`, or give it a config of its own."
                )
            if self.recorded and declared.dtype.kind in "iu" and spec.dtype.kind == "f":
                values = self.recorded.activations[spec.name].dequantize(values)
            prepared[spec.name] = np.asarray(values, spec.dtype)
        return prepared

    def verified(self, feeds: Mapping[str, Feed]) -> "Model":
        """Check normalization on samples, by id. The result no longer holds the file's own copy of the weights."""
        for before, after in self.rewrites:
            # Rounding would turn a difference in the last bit into a whole step, so both go on from the file's codes.
            values, codes = (_computed_by_both(names, before, after) for names in rounding_points(before))
            expected = self._outputs(before.extract((*before.outputs, *values, *codes)), feeds)
            first = next(iter(expected.values()), {})
            specs = [InputSpec(name, first[name].dtype, (None,) * first[name].ndim) for name in codes if first]
            after = after.extract((*after.outputs, *values, *codes), specs)
            given = {sample: {name: outputs[name] for name in codes} for sample, outputs in expected.items()}
            results = self._outputs(after, feeds, given).values()
            for (sample, outputs), actual in zip(expected.items(), results, strict=True):
                for name in outputs:
                    if not agree(outputs[name], actual[name]):
                        raise EngineError(
                            f"{self.path}: after upgrading the opset and folding constants and BatchNorm, output "
                            f"{name!r} differs from the file's own on sample {sample}, so no figure would be right. "
                            "Export the model with opset 21 and BatchNorm folded, and please report this."
                        )
        return replace(self, rewrites=())

    def _outputs(
        self, graph: Graph, feeds: Mapping[str, Feed], given: Mapping[str, Feed] | None = None
    ) -> dict[str, dict[str, Array]]:
        """`given` has, for each sample, the inner tensors that `graph` takes as inputs."""
        try:
            session = OrtSession(graph, optimize=False)
        except EngineError as error:
            raise _cannot_load(self.path, error) from error
        own = [spec for spec in graph.inputs if any(spec.name == other.name for other in self.inputs)]
        takes_codes = any(spec.dtype.kind in "iu" and spec not in self.graph.inputs for spec in own)
        samples = list(feeds.items())

        def run(position: int) -> dict[str, Array]:
            sample, feed = samples[position]
            fed = {spec.name: np.asarray(feed[spec.name], spec.dtype) for spec in own}
            try:
                return session.run({**(fed if takes_codes else self.prepare(feed)), **(given[sample] if given else {})})
            except EngineError as error:
                raise InputError(
                    f"{self.path} does not run on sample {sample}: {error} Check the sample's shapes and values."
                ) from error

        return dict(zip(feeds, map_samples(run, range(len(samples))), strict=True))


def load_model(
    path: Stored,
    shapes: Mapping[str, Sequence[int]] | None = None,
    shapes_key: str = "model.shapes",
    keep: Collection[str] = (),
) -> Model:
    """`shapes` fixes the free dimensions of inputs. Messages call it `shapes_key`. No tensor in `keep` is folded."""
    try:
        return _load(path, shapes or {}, shapes_key, keep)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except EngineError as error:
        raise _cannot_load(path, error) from error


def _computed_by_both(names: list[str], before: Graph, after: Graph) -> list[str]:
    return [name for name in names if name in before.producers and name in after.producers]


def _cannot_load(path: Stored, error: EngineError) -> InputError:
    return InputError(f"{path}: {error} Export a model that onnxruntime runs, with standard operators.")


def _load(path: Stored, shapes: Mapping[str, Sequence[int]], shapes_key: str, keep: Collection[str]) -> Model:
    file = read_model(path, lambda inputs: _with_shapes(inputs, shapes, shapes_key))
    declared, recorded = file.graph, file.recorded
    _refuse_unsupported(declared)
    warnings = [
        f"The model is {name}. The baseline computes in fp32 with its {name} weights."
        for name in other_float_types(declared).values()
    ]
    if recorded and not recorded.has_integers:
        warnings.append("The model is fp16. The baseline computes in fp32 with its fp16 weights.")
    original = fit_opset_to_runtime(to_float32(declared))
    named = original.tensor_names - file.inner
    graph = fold_constants(upgrade_opset(original), keep_qdq=True)
    rewrites = []
    if is_qdq(graph):
        rewrites.append((original, graph))
        original, recorded = strip_qdq(graph)
        graph = fold_constants(original)
    graph = fold_affine(expose_mask_fills(graph), {*keep, *(recorded.constants if recorded else ())})
    _refuse_nonfinite_weights(graph)
    rewrites.append((original, graph))
    return Model(path, file.files, declared.inputs, graph, recorded, tuple(warnings), named, tuple(rewrites))


def _refuse_unsupported(graph: Graph) -> None:
    for node in graph.nodes:
        trains = node.kind == "Dropout" and np.any(graph.constants.get(node.input(2), False))
        inner = {part.op_type for body in node.bodies for one in nested_graphs(body) for part in one.node}
        if node.kind in RANDOM or trains or not RANDOM.isdisjoint(inner):
            raise InputError(
                f"node {node.name!r} ({node.op}) draws random numbers, so two runs cannot be compared. "
                "Export the model in evaluation mode, with any noise as an input."
            )


def _refuse_nonfinite_weights(graph: Graph) -> None:
    for node in graph.nodes:
        if node.kind in WEIGHTED:
            for name in node.inputs:
                if name in graph.constants and not np.isfinite(graph.constants[name]).all():
                    raise InputError(f"the weights of node {node.name!r} hold NaN or infinity. Export the model again.")


def _with_shapes(inputs: tuple[InputSpec, ...], shapes: Mapping[str, Sequence[int]], key: str) -> tuple[InputSpec, ...]:
    specs = {spec.name: spec for spec in inputs}
    for name, shape in shapes.items():
        if name not in specs:
            raise InputError(f"{key}: it has no input {name!r}. Did you mean {nearest(name, specs)!r}?")
        declared = specs[name].shape
        fits = declared is None or (
            len(declared) == len(shape)
            and all(size == wanted or not isinstance(size, int) for size, wanted in zip(declared, shape, strict=True))
        )
        if not fits or any(size < 1 for size in shape):
            raise InputError(
                f"{key}: input {name!r} is {list(declared or ())}, which {list(shape)} does not fit. "
                "Give a size above 0 for each dimension, and keep those that the model fixes."
            )
        specs[name] = replace(specs[name], shape=tuple(shape))
    return tuple(specs.values())


def agree(expected: Array, actual: Array) -> bool:
    if not isinstance(expected, np.ndarray):
        raise InputError(
            "An output of the model is a sequence or a map. Export it with tensors as outputs (no ZipMap)."
        )
    if expected.dtype.kind == "O":
        raise InputError("An output of the model holds text. Export it with numbers as outputs, such as class ids.")
    if expected.shape != actual.shape:
        return False
    if expected.dtype.kind != "f":
        # An index may flip where two scores tie to the last bit.
        return bool(np.count_nonzero(expected != actual) <= expected.size // 1000)
    finite = np.isfinite(expected)
    if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
        return False
    reference = expected[finite].astype(np.float64)
    if not reference.any():  # terms that cancel exactly in the file may leave a rounding error
        return bool(np.abs(actual[finite]).max(initial=0) <= 1e-5)
    return bool(np.sum((reference - actual[finite]) ** 2) <= np.sum(reference**2) * 10 ** (-_SAME_FUNCTION_DB / 10))
