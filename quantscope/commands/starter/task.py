"""A model's task, from the shapes of its outputs, its last nodes and its exporter's metadata."""

import ast
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quantscope.commands.starter.images import ImageInput, guess_preprocess
from quantscope.config.starter import Guess, Task
from quantscope.core import EngineError, InputSpec, Shape, one_line
from quantscope.metrics.decoders.categories import COCO_CLASSES
from quantscope.metrics.decoders.yolo_heads import guess_family
from quantscope.model import Model, Network, build_network, operators
from quantscope.model.cut import find_cut
from quantscope.model.pixel_scale import find_pixel_scale
from quantscope.model.stand_in import length_axes, stand_in_feed
from quantscope.model.state import guess_state
from quantscope.targets.profile import Target

# What is tried for free axes: a photo, and a line of text; frames, a second of audio, and a chunk of it.
_SIDES, _LENGTHS = ((224, 224), (48, 320)), (128, 16000, 512)
_SAMPLE_RATE = 16000
_YOLO_SIDES = (640, 640)
_AFTER_LOGITS = operators.REARRANGES | operators.SOFTMAXES | {"Add", "Clip", "Cast", "Sigmoid"}
_POOLING = {"GlobalAveragePool", "AveragePool", "ReduceMean", "Relu"}
_FEWEST_TOKENS, _MANY_CLASSES = 10, 100


@dataclass(frozen=True)
class _Tried:
    """A model with its layers on a made-up sample."""

    model: Model
    network: Network
    metadata: Mapping[str, str]

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self.network.shapes.get(name, ()) for name in self.network.graph.outputs}

    def ends_in_weights(self, through: frozenset[str]) -> set[str] | None:
        """The operators between the last weights and the first output, if all are among `through`."""
        graph, passed = self.network.graph, set[str]()
        node = graph.producers.get(graph.outputs[0])
        while node and node.kind in through:
            passed.add(node.kind)
            node = next((graph.producers[name] for name in node.inputs if name in graph.producers), None)
        return passed if node and node.kind in operators.WEIGHTED else None


def guess_task(model: Model, target: Target, metadata: Mapping[str, str], vocabulary: Guess | None) -> Task:
    """`vocabulary` is for a model that turns out to be a CTC one."""
    image, state = ImageInput.of(model.inputs), guess_state(model)
    fed_back = {"state": Guess(state, "these look fed back; write {} if nothing is")} if state else {}
    task, failure = Task(source="images" if image else "arrays", model=fed_back), ""
    for specs in stand_ins(model.inputs, image, state):
        feed = model.prepare(stand_in_feed(specs, {spec.name: _SAMPLE_RATE for spec in specs if _is_sample_rate(spec)}))
        try:
            tried = _Tried(model, build_network(model, target, feed), metadata)
            break
        except EngineError as error:
            failure = one_line(error, 200)
    else:
        task = replace(task, note=f"No metric was guessed, since the model does not run on made-up inputs: {failure}")
        return replace(task, preprocess=guess_preprocess(image, image.sides(_SIDES[0]), None, None)) if image else task

    if not (results := tuple(name for name in model.graph.outputs if name not in state.values())):
        return task
    # Metrics pass over the state.
    tried = replace(tried, network=replace(tried.network, graph=replace(tried.network.graph, outputs=results)))
    sides = [feed[image.spec.name].shape[axis] for axis in image.axes] if image else []
    task = (image and _detector(tried, sides)) or _ctc(tried, task, vocabulary) or _classifier(tried, task) or task
    kind = task.postprocess["decoder"].value if task.postprocess else None
    if not image or (kind is None and image.channels == 1 and max(sides) > 2 * min(sides)):  # as a spectrogram is
        return replace(task, source="arrays")
    if task.source == "coco":
        stated = _literal(metadata, "imgsz")
        sides = image.sides(stated if isinstance(stated, list) and len(stated) == 2 else _YOLO_SIDES)
    elif kind is None and task.metrics and max(next(iter(tried.shapes.values()))) in (1000, 1001):
        kind = "imagenet"
    return replace(task, preprocess=guess_preprocess(image, sides, kind, find_pixel_scale(model, feed)))


def stand_ins(inputs: Sequence[InputSpec], image: ImageInput | None, state: Collection[str]) -> list[list[InputSpec]]:
    """The inputs with usual sizes for their free axes."""
    if image:
        return [[_sized(image.spec, dict(zip(image.axes, sides, strict=True)))] for sides in _SIDES]
    lengths = [(spec, [] if spec.name in state else length_axes(spec)) for spec in inputs]
    return [[_sized(spec, dict.fromkeys(axes, size)) for spec, axes in lengths] for size in _LENGTHS]


def _is_sample_rate(spec: InputSpec) -> bool:
    return spec.name in ("sr", "sample_rate", "sampling_rate") and spec.dtype.itemsize > 1


def _sized(spec: InputSpec, sizes: Mapping[int, int]) -> InputSpec:
    shape = (None, None) if spec.shape is None else spec.shape
    return replace(spec, shape=tuple(n if isinstance(n, int) else sizes.get(axis, 1) for axis, n in enumerate(shape)))


def _detector(tried: _Tried, sides: list[int]) -> Task | None:
    shapes = {name: (1, *shape[1:]) for name, shape in tried.shapes.items()}
    name, shape = next((item for item in shapes.items() if len(item[1]) == 3), ("", ()))
    family = guess_family(shapes, (sides[1], sides[0]))
    if tried.metadata.get("author") == "Ultralytics" and shape:
        if (stated := tried.metadata.get("task")) not in ("detect", "segment"):
            return Task(source="images", note=f"This is a YOLO model for {stated}, which needs a `postprocess` hook.")
        family = "yolov8"
    if family is None or not any(node.kind in ("Sigmoid", "HardSigmoid") for node in tried.network.graph.nodes):
        return None
    postprocess = {"decoder": Guess(family, f"{name} is {list(shape)} for an image of {sides}")}
    names = _literal(tried.metadata, "names")
    names = [
        str(one) for one in (names.values() if isinstance(names, dict) else names if isinstance(names, list) else ())
    ]
    if not all(one.removeprefix("class").isdecimal() for one in names):
        classes = "coco" if tuple(names) == COCO_CLASSES else names
        postprocess["classes"] = Guess(classes, "the names in the model's metadata; the annotations must have the same")
    model = {}
    if not (tried.model.recorded and tried.model.recorded.has_integers) and find_cut(tried.network):
        model["cut"] = Guess("auto", "the host decodes the boxes, in float. Remove it if the accelerator will")
    return Task("coco", None, model, {}, postprocess, Guess(["map", "map50"], "for a detector"))


def _ctc(tried: _Tried, task: Task, vocabulary: Guess | None) -> Task | None:
    name, shape = next(iter(tried.shapes.items()))
    is_sequence = len(shape) == 3 and 1 in shape[:2] and max(shape[:2]) > 1 and shape[2] >= _FEWEST_TOKENS
    passed = tried.ends_in_weights(_AFTER_LOGITS - {"Sigmoid"})
    if not is_sequence or passed is None or tried.model.graph.inputs[0].dtype.kind != "f":
        return None
    if not (
        vocabulary or passed & operators.SOFTMAXES or any(word in name.lower() for word in ("logit", "prob", "ctc"))
    ):
        return None
    postprocess = {"decoder": Guess("ctc", f"{name} has {shape[2]} scores for each frame")}
    postprocess |= {"vocabulary": vocabulary} if vocabulary else {}
    note = None if vocabulary else "For text, write `postprocess: {decoder: ctc, vocabulary: vocab.json}`, and add wer."
    metrics = Guess(["cer", "wer"] if vocabulary else ["cer"], "for speech or OCR")
    return replace(task, note=note, postprocess=postprocess, metrics=metrics)


def _classifier(tried: _Tried, task: Task) -> Task | None:
    name, shape = next(iter(tried.shapes.items()))
    scores = [size for size in shape[len(shape) > 1 :] if size != 1]
    passed = tried.ends_in_weights(_AFTER_LOGITS | _POOLING)
    if len(scores) > 1 or passed is None:
        return None
    if "Sigmoid" in passed:
        return replace(task, metrics=Guess(["auc"], f"{name} comes from a sigmoid, so each label is 0 or 1"))
    # Most streaming models that give a vector a step filter a signal.
    if not scores or ("state" in task.model and passed.isdisjoint(operators.SOFTMAXES)):
        return None
    metrics = ["top1", *["top5"] * (scores[0] >= _MANY_CLASSES), "agreement"]
    return replace(task, metrics=Guess(metrics, f"a classifier, since {name} is one vector of {scores[0]} scores"))


def _literal(metadata: Mapping[str, str], key: str) -> Any:
    """Ultralytics writes its values as Python does. Any other text under the key says nothing."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        return ast.literal_eval(metadata.get(key, ""))
    return None
