"""`quantscope init`: a commented config for a model, or the bundled example."""

import shutil
from pathlib import Path

from quantscope.core import InputError

_PACKAGE = Path(__file__).parents[1]
_EXAMPLE_FILES = ("cnn.onnx", "transformer.onnx", "test.npz", "classes.txt", "README.md", "LICENSE")


def write_example(folder: Path) -> Path:
    # A wheel has the example inside the package; a checkout has it beside.
    root = _PACKAGE / "example" if (_PACKAGE / "example").is_dir() else _PACKAGE.parent
    data = root / "datasets" / "fashion_mnist"
    text = (root / "configs" / "quickstart.yaml").read_text(encoding="utf-8")
    text = text.replace("../datasets/fashion_mnist/", "fashion_mnist/").replace("../runs/", "runs/")
    copies = {folder / "fashion_mnist" / name: data / name for name in _EXAMPLE_FILES}
    for copy, original in copies.items():
        if copy.exists() and copy.read_bytes() != original.read_bytes():
            raise InputError(f"{copy} exists and would be replaced. Choose another folder.")
    config = _write_new(folder / "config.yaml", text)
    (folder / "fashion_mnist").mkdir(exist_ok=True)
    for copy, original in copies.items():
        shutil.copyfile(original, copy)
    return config


def write_config(model_path: Path, folder: Path) -> Path:
    from quantscope.commands.starter.config import starter_files  # the example needs no onnxruntime

    files = starter_files(model_path, folder)
    for name, text in files.items():
        _refuse_to_replace(folder / name, text)
    for name, text in files.items():
        _write_new(folder / name, text)
    return folder / "config.yaml"


def _refuse_to_replace(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and would be replaced. Move it, or choose another folder.")


def _write_new(path: Path, text: str) -> Path:
    _refuse_to_replace(path, text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another folder.") from error
    return path
