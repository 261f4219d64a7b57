"""Tells a model that looks stateful, from its names and shapes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from quantscope.core import InputError, quoted
from quantscope.model.feedback import may_match
from quantscope.model.graph import Graph
from quantscope.model.load import Model
from quantscope.model.network import Network
from quantscope.model.proto import to_proto

_NAMELESS = 2
_SIDES = {"in", "input", "inputs", "out", "output", "outputs", "old", "new", "prev", "previous", "last", "next"}
_SIDES |= {"past", "present", "init", "initial", "final", "updated", "n", "i", "o"}
_STATE_WORDS = re.compile(r"state|hidden|cache|memory|past|(^|[^a-z])([hc]x?|cell|mem|rec)([^a-z]|$)", re.IGNORECASE)


def guess_state(model: Model, network: Network | None = None, by_name: bool = False) -> dict[str, str]:
    """The inputs that look like a state, each with the output that would feed it. A `network` knows all shapes.

    The output depends on the input and may have its shape. Their names are alike, or both speak of a state. Without
    that, the two must have the very same shape, and be neither the first input nor the first output; `by_name`
    leaves such pairs out.
    """
    graph = model.graph
    if len(graph.inputs) < 2:
        return {}
    shapes, dtypes = (network.shapes, network.dtypes) if network else _inferred(graph)
    pairs: dict[str, str] = {}
    for doubt, name, output in sorted(_candidates(graph, shapes), key=lambda candidate: candidate[0]):
        if (by_name and doubt == _NAMELESS) or dtypes.get(output, dtypes[name]) != dtypes[name]:
            continue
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
            if output in shapes and not may_match(spec, shapes[output]):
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
                yield _NAMELESS, spec.name, output


def _stem(name: str) -> list[str]:
    """A name without what says which side of a step it is on: `h0` and `hn`, `state` and `stateN`, `r1i` and `r1o`."""
    words = re.findall(r"[a-z]+|[A-Z][a-z]*|\d+", re.sub(r"^([hc])[0n]$", r"\1", name.replace("key_values", "")))
    return [word for word in map(str.lower, words) if word not in _SIDES] or [name]


def _inferred(graph: Graph) -> tuple[Mapping[str, Sequence[int | None]], Mapping[str, np.dtype[Any]]]:
    """The shapes and types of the inputs and outputs, where ONNX can tell them, with a free batch as 1."""
    inputs = tuple(
        replace(spec, shape=(1, *spec.shape[1:])) if spec.shape and not isinstance(spec.shape[0], int) else spec
        for spec in graph.inputs
    )
    inferred = onnx.shape_inference.infer_shapes(
        to_proto(replace(graph, inputs=inputs), "inputs"), data_prop=True
    ).graph
    types = {value.name: value.type.tensor_type for value in (*inferred.input, *inferred.output)}
    return (
        {
            name: [dim.dim_value or None for dim in one.shape.dim]
            for name, one in types.items()
            if one.HasField("shape")
        },
        {name: onnx.helper.tensor_dtype_to_np_dtype(one.elem_type) for name, one in types.items() if one.elem_type},
    )


def stateless_warnings(model: Model, sources: Mapping[str, str] | None, network: Network) -> tuple[str, ...]:
    if not (advice := _advice(model, sources, network)):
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


def _advice(model: Model, sources: Mapping[str, str] | None, network: Network | None) -> str | None:
    given = dict(sources or {})
    pairs = {} if sources == {} else guess_state(model, network, by_name=bool(sources))
    if not (
        more := {name: output for name, output in pairs.items() if name not in given and output not in given.values()}
    ):
        return None
    written = ", ".join(f"{name}: {output}" for name, output in (given | more).items())
    return (
        f"The model looks stateful, and `model.state` does not list {quoted(list(more))}: "
        f"set `model.state: {{{written}}}`, and give whole sequences."
    )
