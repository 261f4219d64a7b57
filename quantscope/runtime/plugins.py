"""Engines, device runners and trace readers by name: quantscope's own, and installed packages' entry points."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from quantscope.core import InputError

OWN_ENGINES = {
    "onnxruntime": "quantscope.engines.onnxruntime:OnnxRuntimeEngine",
    "tvm": "quantscope.engines.tvm.engine:TvmEngine",
}
OWN_RUNNERS = {
    "command": "quantscope.vendors.command.runner:CommandRunner",
    "litert": "quantscope.vendors.litert.runner:LiteRtRunner",
    "onnxruntime": "quantscope.vendors.onnx.runner:OrtRunner",
    "qnn": "quantscope.vendors.qnn.runner:QnnRunner",
}


def registered(group: str, own: Mapping[str, str]) -> dict[str, EntryPoint]:
    """Quantscope's own come first. No other may take one of their names, which reports vouch for."""
    found = {name: EntryPoint(name, value, group) for name, value in own.items()}
    for entry in entry_points(group=group):
        if (known := found.setdefault(entry.name.lower(), entry)).value != entry.value:
            raise InputError(
                f"{known.value} and {entry.value} are both registered as {entry.name!r} in {group}. "
                f"Uninstall the package of {entry.module}."
            )
    return found


def load_plugin(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot load {entry.value}, registered as {entry.name!r} in {entry.group}: {error}. "
            "Repair or uninstall its package."
        ) from error


def registered_engines() -> dict[str, EntryPoint]:
    return registered("quantscope.engines", OWN_ENGINES)


def registered_runners() -> dict[str, EntryPoint]:
    return registered("quantscope.runners", OWN_RUNNERS)
