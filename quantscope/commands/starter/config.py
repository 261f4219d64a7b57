"""The files that `init` writes for a model."""

import json
import os
from pathlib import Path

import onnx

from quantscope.commands.starter.task import guess_task
from quantscope.config.starter import Guess, Starter
from quantscope.model import load_model
from quantscope.model.read import is_tflite
from quantscope.targets.profile import load_target

_VOCABULARIES = ("vocab.json", "tokens.txt", "vocab.txt")
_WRITTEN_VOCABULARY = "vocabulary.json"


def starter_files(path: Path, folder: Path) -> dict[str, str]:
    """Each file's text, by its name in `folder`."""

    def located(file: Path) -> str:
        return Path(os.path.relpath(file.parent.resolve() / file.name, folder.resolve())).as_posix()

    model, is_litert = load_model(path), is_tflite(path)
    proto = onnx.ModelProto() if is_litert else onnx.load(path, format="protobuf", load_external_data=False)
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    beside = next((file for name in _VOCABULARIES if (file := path.with_name(name)).is_file()), None)
    vocabulary = Guess(located(beside), "it lies beside the model") if beside else None
    if tokens := metadata.get("character", "").removesuffix("\n"):  # as PaddleOCR's models are passed around
        vocabulary = Guess(_WRITTEN_VOCABULARY, "from the model's metadata")
    target = load_target("litert" if is_litert else "generic")
    task = guess_task(model, target, metadata, vocabulary)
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
