"""Checks `model.state` against a model, finds its first value, and tells a model that looks stateful."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import onnx

from quantscope.core import Array, EngineError, Feed, InputError, InputSpec, Sample, Shape, nearest, quoted
from quantscope.core.state import State
from quantscope.model.graph import Graph
from quantscope.model.load import Model
from quantscope.model.proto import to_proto
from quantscope.model.session import OrtSession

# A rewrite is checked on this step, since a state of zeros would hide what becomes of the recurrent weights.
_CHECKED_STEP = 4
_SIDES = {"in", "input", "inputs", "out", "output", "outputs", "old", "new", "prev", "previous", "last", "next"}
_SIDES |= {"past", "present", "init", "initial", "final", "updated", "n", "i", "o"}
_STATE_WORDS = re.compile(r"state|hidden|cache|memory|past|(^|[^a-z])([hc]x?|cell|mem|rec)([^a-z]|$)", re.IGNORECASE)


def fed_inputs(model: Model, sources: Mapping[str, str] | None) -> tuple[InputSpec, ...]:
    """The inputs that the data must hold. It refuses names that the model lacks."""
    if not sources:
        return model.inputs
    inputs, outputs = [spec.name for spec in model.inputs], model.graph.outputs
    for name, source in sources.items():
        if name in outputs and source in inputs and name not in inputs:
            raise InputError(f"model.state: {name!r} is an output. Write the input first: {{{source}: {name}}}.")
        for given, known, kind in ((name, inputs, "input"), (source, outputs, "output")):
            if given not in known:
                raise InputError(
                    f"model.state: the model has no {kind} {given!r}. Did you mean {nearest(given, known)!r}? "
                    f"Its {kind}s are {quoted(list(known))}."
                )
    if len(sources) == len(inputs):
        raise InputError("model.state lists every input, so none is left for the data. List only what is fed back.")
    return tuple(replace(spec, is_stepped=True) for spec in model.inputs if spec.name not in sources)


def find_state(model: Model, sources: Mapping[str, str] | None, sample: Sample) -> State:
    """A free dimension of the state has the size that one step gives back, and must keep it."""
    if not sources:
        return State()
    step = State(sources).first(sample).inputs
    specs = {spec.name: spec for spec in model.graph.inputs}
    zeros = {name: np.zeros(_first_shape(specs[name], specs, step), specs[name].dtype) for name in sources}
    session = OrtSession(model.graph.extract(sources.values()), optimize=False)
    for may_settle in (True, False):
        try:
            given = session.run(model.prepare(step) | zeros)
        except EngineError as error:
            shapes = ", ".join(f"{name!r} {list(values.shape)}" for name, values in {**step, **zeros}.items())
            raise InputError(
                f"{model.path} does not run on the first step of sample {sample.id}, with {shapes}: {error} "
                "A sample has steps on its first axis. If the state has another size, give it in `model.shapes`."
            ) from error
        for name, source in sources.items():
            _check_pair(specs[name], zeros[name], source, given[source], may_settle)
        zeros = {name: np.zeros(given[source].shape, zeros[name].dtype) for name, source in sources.items()}
    return State(dict(sources), zeros)


def _first_shape(spec: InputSpec, specs: Mapping[str, InputSpec], step: Feed) -> Shape:
    if spec.shape is None:
        raise InputError(f"model.state: the model does not say the shape of {spec.name!r}. Give it in `model.shapes`.")
    named = {
        symbol: size
        for name, values in step.items()
        for symbol, size in zip(specs[name].shape or (), values.shape, strict=False)
        if isinstance(symbol, str)
    }
    return tuple(size if isinstance(size, int) else named.get(size or "", 1) for size in spec.shape)


def _check_pair(spec: InputSpec, fed: Array, source: str, given: Array, may_settle: bool) -> None:
    pair = f"model.state: output {source!r} cannot feed input {spec.name!r}"
    if given.dtype != fed.dtype:
        raise InputError(
            f"{pair}: it is {given.dtype}, and the input {fed.dtype}. Pair each input with its own output."
        )
    if not _may_match(spec, given.shape):
        raise InputError(
            f"{pair}: their shapes differ, {list(given.shape)} and {spec.shape_text}. "
            "Pair each input with the output that holds its next value."
        )
    if given.shape != fed.shape and not may_settle:
        raise InputError(
            f"{pair}: their shapes differ, {list(given.shape)} and {list(fed.shape)}, so the state changes its size "
            "at each step. Export the model with a state of one size, such as a cache with a fixed window."
        )


def checked_feed(model: Model, state: State, sample: Sample) -> Feed:
    """One step as the file takes it, with the state that the steps before it leave."""
    if not state:
        return sample.inputs
    session = OrtSession(model.graph.extract(state.outputs), optimize=False)
    declared = {spec.name: spec for spec in model.inputs}

    def run(step: Sample) -> dict[str, Array]:
        data = {name: values for name, values in step.inputs.items() if name not in state.sources}
        return session.run({**step.inputs, **model.prepare(data)})

    try:
        *_, (step, _) = islice(state.play(sample, run, dict.get), _CHECKED_STEP)
    except EngineError as error:
        raise InputError(f"{model.path} does not run on sample {sample.id}: {error} Check its shapes.") from error
    feed = dict(step.inputs)
    for name in state.sources:
        if model.recorded and declared[name].dtype.kind != feed[name].dtype.kind:  # the file takes codes
            feed[name] = model.recorded.activations[name].quantize(feed[name])
    return feed


def guess_state(model: Model, shapes: Mapping[str, Shape] | None = None) -> dict[str, str]:
    """The inputs that look like a state, each with the output that would feed it. `shapes` are one sample's.

    The output depends on the input and may have its shape. Their names are alike, or both speak of a state. Without
    that, the two must have the very same shape, and be neither the first input nor the first output.
    """
    graph = model.graph
    if len(graph.inputs) < 2:
        return {}
    known: Mapping[str, Sequence[int | None]] = shapes or _inferred_shapes(graph)
    pairs: dict[str, str] = {}
    for _, name, output in sorted(_candidates(graph, known), key=lambda candidate: candidate[0]):
        if name not in pairs and output not in pairs.values():
            pairs[name] = output
    if len(pairs) == len(graph.inputs):  # one of them is the data
        del pairs[
            next((spec.name for spec in graph.inputs if not _STATE_WORDS.search(spec.name)), graph.inputs[0].name)
        ]
    return {spec.name: pairs[spec.name] for spec in graph.inputs if spec.name in pairs}


def _candidates(graph: Graph, shapes: Mapping[str, Sequence[int | None]]) -> Iterator[tuple[int, str, str]]:
    """Each possible pair, after a number that is lower the surer it is."""
    for output in graph.outputs:
        for spec in graph.extract([output]).inputs if output in graph.producers else ():
            if spec.name in shapes:
                spec = replace(spec, shape=tuple(shapes[spec.name]))
            if output in shapes and not _may_match(spec, shapes[output]):
                continue
            is_state = bool(_STATE_WORDS.search(spec.name))
            is_first = output == graph.outputs[0] or spec.name == graph.inputs[0].name
            if _stem(spec.name) == _stem(output) and (is_state or spec.name != graph.inputs[0].name):
                yield 0, spec.name, output
            elif spec.dtype.kind != "f":
                continue
            elif is_state and _STATE_WORDS.search(output) and len(graph.outputs) > 1:
                yield 1, spec.name, output
            elif not is_first and output in shapes and spec.shape == tuple(shapes[output]) and None not in spec.shape:
                yield 2, spec.name, output


def _stem(name: str) -> list[str]:
    """A name without what says which side of a step it is on: `h0` and `hn`, `state` and `stateN`, `r1i` and `r1o`."""
    words = re.findall(r"[a-z]+|[A-Z][a-z]*|\d+", re.sub(r"^([hc])[0n]$", r"\1", name.replace("key_values", "")))
    return [word for word in map(str.lower, words) if word not in _SIDES] or [name]


def _may_match(spec: InputSpec, shape: Sequence[int | None]) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape, shape, strict=False)
    return len(shape) == len(spec.shape) and all(
        not isinstance(one, int) or other in (one, None) for one, other in sizes
    )


def _inferred_shapes(graph: Graph) -> dict[str, tuple[int | None, ...]]:
    """Of the inputs and outputs whose rank ONNX can tell, with a free batch as 1."""
    inputs = tuple(
        replace(spec, shape=(1, *spec.shape[1:])) if spec.shape and not isinstance(spec.shape[0], int) else spec
        for spec in graph.inputs
    )
    inferred = onnx.shape_inference.infer_shapes(
        to_proto(replace(graph, inputs=inputs), "inputs"), data_prop=True
    ).graph
    typed = (value for value in (*inferred.input, *inferred.output) if value.type.tensor_type.HasField("shape"))
    return {value.name: tuple(dim.dim_value or None for dim in value.type.tensor_type.shape.dim) for value in typed}


def stateless_warnings(model: Model, sources: Mapping[str, str] | None, shapes: Mapping[str, Shape]) -> tuple[str, ...]:
    if not (advice := _advice(model, sources, shapes)):
        return ()
    return (
        f"{advice} These figures are for one step from a given state, and can be tens of dB better than with its own "
        "state fed back." + " If nothing is fed back, say so with `model.state: {}`." * (sources is None),
    )


@contextmanager
def suggesting_state(model: Model, sources: Mapping[str, str] | None) -> Iterator[None]:
    """For opening the data, which fails if it holds sequences and the config does not say so."""
    try:
        yield
    except InputError as error:
        if advice := _advice(model, sources, None):
            raise InputError(f"{error} {advice}") from error
        raise


def _advice(model: Model, sources: Mapping[str, str] | None, shapes: Mapping[str, Shape] | None) -> str | None:
    given = dict(sources or {})
    pairs = {} if sources == {} else guess_state(model, shapes)
    if not (
        more := {name: output for name, output in pairs.items() if name not in given and output not in given.values()}
    ):
        return None
    written = ", ".join(f"{name}: {output}" for name, output in (given | more).items())
    return (
        f"The model looks stateful, and `model.state` does not list {quoted(list(more))}: "
        f"set `model.state: {{{written}}}`, and give whole sequences."
    )
