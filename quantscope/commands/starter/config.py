"""The files that `init` writes for a model."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from quantscope.commands.starter.images import ImageInput
from quantscope.commands.starter.task import guess_task, stand_ins
from quantscope.config.starter import Guess, Starter
from quantscope.core import InputError
from quantscope.model import Model, load_model
from quantscope.model.read import is_tflite, tflite_inputs
from quantscope.model.stand_in import unsized_inputs
from quantscope.targets.profile import load_target

_VOCABULARIES = ("vocab.json", "tokens.txt", "vocab.txt")
_WRITTEN_VOCABULARY = "vocabulary.json"


def starter_files(path: Path, folder: Path) -> dict[str, str]:
    """Each file's text, by its name in `folder`."""

    def located(file: Path) -> str:
        return Path(os.path.relpath(file.parent.resolve() / file.name, folder.resolve())).as_posix()

    is_litert = path.is_file() and is_tflite(path)
    model, shapes = _load_sized(path) if is_litert else (load_model(path), {})
    proto = onnx.ModelProto() if is_litert else onnx.load(path, format="protobuf", load_external_data=False)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    beside = next((file for name in _VOCABULARIES if (file := path.with_name(name)).is_file()), None)
    vocabulary = Guess(located(beside), "it lies beside the model") if beside else None
    if tokens := metadata.get("character", "").removesuffix("\n"):  # as PaddleOCR's models are passed around
        vocabulary = Guess(_WRITTEN_VOCABULARY, "from the model's metadata")
    target = load_target("litert" if is_litert else "generic")
    task = guess_task(model, target, metadata, vocabulary)
    if shapes:
        guess = Guess(shapes, "a .tflite file is read at one size; write that of your data")
        task = replace(task, model={"shapes": guess, **task.model})
    starter = Starter(
        location=located(path),
        inputs=model.inputs,
        outputs=model.graph.outputs,
        task=task,
        is_quantized=bool(model.recorded and model.recorded.has_integers),
        target=Guess(target.name, "LiteRT's reference kernels; or litert-xnnpack, litert-micro, ethos-u")
        if is_litert
        else None,
        precisions=["int8", "w8a16"] if is_litert else ["int8", "int16", "amp"],
    )
    files = {"config.yaml": starter.text()}
    if tokens and "vocabulary" in task.postprocess:
        files[_WRITTEN_VOCABULARY] = json.dumps(tokens.split("\n"), ensure_ascii=False) + "\n"
    return files


def _load_sized(path: Path) -> tuple[Model, dict[str, list[int]]]:
    """A .tflite file at the first of the usual sizes that it takes, and the shapes that this gave its free inputs."""
    inputs = tflite_inputs(path)
    free = {spec.name for spec in unsized_inputs(inputs)}
    *others, last = (
        {spec.name: [int(size or 1) for size in spec.shape or ()] for spec in specs if spec.name in free}
        for specs in stand_ins(inputs, ImageInput.of(inputs), ())
    )
    for shapes in others if free else ():
        with suppress(InputError):  # the last one's error is raised
            return load_model(path, shapes), shapes
    return load_model(path, last), last
