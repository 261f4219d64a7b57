"""The one place where a config built in code admits Python objects in place of files. docs/notebooks.md lists them."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from quantscope.core import InputError
from quantscope.runtime.in_memory import InMemory, as_numpy, is_array

_SOURCE_KINDS = ("arrays", "python", "images", "coco")
_SOURCE_SETTINGS = ("classes", "text_labels", "optional_labels", "preprocess", "limit")
_ROLES = ("eval", "calibration", "tune")
METRIC_KEYS = ("score", "name", "direction", "unit", "aggregate", "needs_labels")


def with_objects(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config, not yet validated, with each object as an `InMemory`. The caller's mapping stays as it is."""
    return _each(
        config,
        "",
        model=lambda value, key: _each(value, key, path=model_of) if isinstance(value, Mapping) else _whole(value, key),
        baseline=model_of,
        data=_data,
        postprocess=functools.partial(_hook, arguments=("outputs", "sample")),
        metrics=_metrics,
        traces=functools.partial(_runs, inputs=_samples, labels=_values),
        devices=functools.partial(_runs, model=model_of, runner=_runner),
    )


def objects_in(value: Any, key: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], InMemory]]:
    """Those of a validated config, or of a section, each with its place."""
    if isinstance(value, InMemory):
        yield key, value
    elif isinstance(value, BaseModel | dict | tuple):
        for name, inner in enumerate(value) if isinstance(value, tuple) else dict(value).items():
            yield from objects_in(inner, (*key, name))


def written_again(config: BaseModel) -> dict[str, Any]:
    """A validated config as plain values that give it again, with its objects."""
    values = config.model_dump(mode="json")
    for (*parents, last), held in objects_in(config):
        functools.reduce(lambda inner, part: inner[part], parents, values)[last] = held  # type: ignore[index]
    return values


def model_of(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    if getattr(getattr(value, "DESCRIPTOR", None), "full_name", None) != "onnx.ModelProto":
        raise InputError(
            f"{key}: expected a path or an onnx.ModelProto, not a {type(value).__name__}. "
            "Export the model to ONNX, and read bytes with onnx.load_from_string."
        )
    return InMemory(value, "model", f"{'baseline' if key == 'baseline' else 'model'} {value.graph.name}".strip())


def _whole(value: Any, key: str) -> Any:
    model = model_of(value, key)
    return {"path": model} if isinstance(model, InMemory) else model


def _is_written(value: Any) -> bool:
    """Whether a file could hold it too. The schema then judges it."""
    return value is None or isinstance(value, str | os.PathLike | int | float | BaseModel)


def _each(keys: Mapping[str, Any], parent: str, /, **admit: Callable[[Any, str], Any]) -> dict[str, Any]:
    return {
        name: admit[name](value, f"{parent}.{name}".lstrip(".")) if name in admit else value
        for name, value in keys.items()
    }


def _runs(runs: Any, key: str, **admit: Callable[[Any, str], Any]) -> Any:
    if not isinstance(runs, Mapping):
        return runs
    return {
        name: _each(one, f"{key}.{name}", **admit) if isinstance(one, Mapping) else one for name, one in runs.items()
    }


def _data(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    if not isinstance(value, Mapping) or (set(value).isdisjoint(_ROLES) and _holds_arrays(value)):
        value = {"eval": value}
    return _each(value, key, **dict.fromkeys(_ROLES, _source))


def _source(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    keys = dict(value) if isinstance(value, Mapping) else {"arrays": value}
    if _holds_arrays(keys) and not _names_samples(keys):
        # `images` and `labels` are also what people call their arrays.
        settings = [name for name in keys if name in _SOURCE_SETTINGS or (name == "labels" and _is_written(keys[name]))]
        arrays = {name: one for name, one in keys.items() if name not in settings}
        keys = {name: keys[name] for name in settings} | {"arrays": arrays}
        if arrays.keys() - {"labels"} == {"images"} and not is_array(arrays["images"]):
            keys |= {"arrays": arrays["images"], "labels": arrays.get("labels", keys.get("labels"))}
    given = [name for name in ("arrays", "python") if not _is_written(keys.get(name))]
    if len(given) == 1:
        samples = keys.pop(given[0])
        if _is_pair(samples) and keys.get("labels") is None:
            samples, keys["labels"] = samples
        samples = _samples(samples, key)
        if keys.get(key_for(samples)) is not None:
            raise InputError(f"{key}: give either arrays or python, not both.")
        keys[key_for(samples)] = samples
    return _each(keys, key, labels=_values, classes=_values, preprocess=functools.partial(_hook, arguments=("inputs",)))


def key_for(samples: Any) -> str:
    """The key of a source under which these samples go."""
    return "python" if isinstance(samples, InMemory) and samples.kind != "values" else "arrays"


def _holds_arrays(keys: Mapping[str, Any]) -> bool:
    others = [value for name, value in keys.items() if name not in _SOURCE_SETTINGS]
    return any(not _is_written(value) and not isinstance(value, Mapping) for value in others)


def _names_samples(keys: Mapping[str, Any]) -> bool:
    """`arrays` and `python` may hold objects. `images` and `coco` are settings only where they are paths."""
    present = [name for name in _SOURCE_KINDS if keys.get(name) is not None]
    return any(name in ("arrays", "python") or _is_written(keys[name]) for name in present)


def _is_pair(value: Any) -> bool:
    """`(inputs, labels)`, as Keras and scikit-learn have it."""
    if type(value) is not tuple or len(value) != 2:
        return False
    return (is_array(value[1]) or type(value[1]) is list) and not isinstance(value[0], tuple)


def _samples(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    role, kind = key.split(".")[1], type(value)
    if isinstance(value, Mapping):
        return InMemory(value if kind is dict else dict(value), "values", f"{role} arrays")
    if is_array(value):
        # One of objects holds whole samples, as a column of pandas does.
        if str(getattr(value, "dtype", "")) in ("object", "str", "string"):
            return InMemory(as_numpy(value, key), "samples", f"{role} samples")
        return InMemory(value, "values", f"{role} array")
    if hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not isinstance(value, bytes):
        return InMemory(value, "samples", f"{role} {kind.__name__}")
    if callable(value):
        return _code(value, key)
    fix = "Give an array, a dict of arrays, or a sequence of samples."
    if hasattr(value, "dataset"):
        fix = "Give its `.dataset`: samples are shuffled and batched here."
    elif isinstance(value, Iterable) and not isinstance(value, bytes):
        fix = "Make it a list, or give a function that returns it."
    raise InputError(f"{key}: samples are read by index, and more than once, which a {kind.__name__} cannot do. {fix}")


def _values(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    if not is_array(value) and not isinstance(value, list | tuple | range):
        raise InputError(f"{key}: expected a path, an array or a list, not a {type(value).__name__}.")
    return InMemory(list(value) if isinstance(value, range) else value, "values", " ".join(key.split(".")[1:]))


def _code(value: Any, key: str, label: str | None = None) -> Any:
    if not callable(value):
        return value
    return InMemory(value, "code", label or _label(value))


def _hook(value: Any, key: str, arguments: tuple[str, ...]) -> Any:
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # it is compiled, or no function, which the schema reports
        return _code(value, key)
    try:
        signature.bind(*arguments)
    except TypeError as error:
        raise InputError(
            f"{key}: {_label(value)}{signature} cannot be called with ({', '.join(arguments)}). "
            f"Write it as `lambda {', '.join(arguments)}: ...`."
        ) from error
    return _code(value, key)


def _label(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _label(value.func)
    return str(getattr(value, "__name__", type(value).__name__)).strip("<>")


def _runner(value: Any, key: str) -> Any:
    if hasattr(value, "run") and not isinstance(value, type):
        raise InputError(
            f"{key}: give the class {type(value).__name__}, or a function of (model, options) that returns the runner, "
            "so that it runs the model that the report names."
        )
    return _code(value, key)


def _metrics(value: Any, key: str) -> Any:
    if _is_written(value):
        return value
    if isinstance(value, Mapping) and "score" not in value and all(map(callable, value.values())):
        return [_code(one, key, str(name)) for name, one in value.items()]
    is_one = isinstance(value, Mapping) or callable(value) or hasattr(value, "score")
    entries = value if isinstance(value, Iterable) and not is_one else [value]
    metrics = [_metric(one, f"{key}.{position}") for position, one in enumerate(entries)]
    nameless = [position for position, one in enumerate(metrics) if isinstance(one, InMemory) and one.label == "lambda"]
    for number, position in enumerate(nameless[1:], 2):
        metrics[position] = InMemory(metrics[position].value, "code", f"lambda_{number}")
    return metrics


def _metric(value: Any, key: str) -> Any:
    if isinstance(value, Mapping) and callable(value.get("score")):
        if stray := [name for name in value if name not in METRIC_KEYS]:
            raise InputError(f"{key}: a metric has no key {stray[0]!r}. Valid here: {', '.join(METRIC_KEYS)}.")
        return InMemory(SimpleNamespace(**value), "code", str(value.get("name") or _label(value["score"])))
    if not _is_written(value) and hasattr(value, "score"):
        return InMemory(value, "code", _label(value))
    return _code(value, key)
