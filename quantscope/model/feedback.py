"""Checks `model.state` against a model, and finds its first value."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from quantscope.core import Array, EngineError, Feed, InputError, InputSpec, Sample, Shape, nearest, quoted
from quantscope.core.state import State
from quantscope.model.load import Model
from quantscope.model.session import OrtSession

# A rewrite is checked on this step, since a state of zeros would hide what becomes of the recurrent weights.
_CHECKED_STEP = 4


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
    if not may_match(spec, given.shape):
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


def may_match(spec: InputSpec, shape: Sequence[int | None]) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape, shape, strict=False)
    return len(shape) == len(spec.shape) and all(
        not isinstance(one, int) or other in (one, None) for one, other in sizes
    )
