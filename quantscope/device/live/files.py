"""The files of the model that a device runs."""

from pathlib import Path

from quantscope.config.devices import DeviceSource
from quantscope.model.read import model_files


def device_files(source: DeviceSource) -> tuple[Path, ...]:
    """Its model may be in any format, or a folder."""
    if not isinstance(source.model, Path):
        return ()
    if source.model.is_dir():
        return tuple(sorted(path for path in source.model.rglob("*") if path.is_file()))
    return model_files(source.model) if source.model.suffix.lower() == ".onnx" else (source.model,)
