"""The custom operator that ends SSD and EfficientDet files: it decodes boxes and suppresses overlapping ones."""

import numpy as np
from onnx import TensorProto

from quantscope.core import Array
from quantscope.model.tflite.builder import UnreadForm
from quantscope.model.tflite.call import Call


def postprocess(call: Call) -> tuple[str, ...]:
    """Boxes, classes, scores and their count, with zeros after the last detection."""
    graph, options, call.is_one_layer = call.graph, call.operator.options, False
    is_by_class, most = options.get("use_regular_nms", False), options["max_detections"]
    if options.get("max_classes_per_detection", 1) != 1:
        raise UnreadForm("gives several classes for each detection")
    (_, anchors, columns), boxes = call.shape(1), _corners(call)
    # The classes may follow one for the background.
    scores = _last_axis(call, call.read(1), columns - options["num_classes"], columns)
    scores = graph.transpose(scores, (0, 2, 1))
    best = None if is_by_class else graph.add("ArgMax", scores, axis=1, keepdims=0)
    scores = scores if is_by_class else graph.add("ReduceMax", scores, graph.constant([1]))
    # LiteRT keeps a score that equals the threshold, and ONNX does not.
    least = np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf))
    limits = [graph.constant([options.get("detections_per_class", 100) if is_by_class else most])]
    limits += [graph.constant([limit], np.float32) for limit in (options["nms_iou_threshold"], least)]
    kept = graph.add("NonMaxSuppression", boxes, scores, *limits)

    def padded(name: str, *row: int) -> str:
        return graph.add("Concat", name, graph.constant(np.zeros((most, *row)), graph.dtypes[name]), axis=0)

    def picked(name: str, places: str) -> str:
        return graph.add("Gather", name, places, axis=0)

    classes, rows = (graph.add("Gather", kept, graph.constant(column), axis=1) for column in (1, 2))
    classes = picked(graph.reshape(best, (anchors,)), rows) if best else classes
    top, order = graph.add_several("TopK", [padded(graph.add("GatherND", scores, kept)), graph.constant([most])], 2)
    count = graph.add("Min", graph.add("Shape", rows), graph.constant([most]))
    return (
        graph.reshape(picked(padded(picked(graph.reshape(boxes, (anchors, 4)), rows), 4), order), (1, most, 4)),
        graph.add("Cast", graph.reshape(picked(padded(classes), order), (1, most)), to=TensorProto.FLOAT),
        graph.reshape(top, (1, most)),
        graph.add("Cast", count, to=TensorProto.FLOAT),
    )


def _last_axis(call: Call, name: str, start: int, stop: int) -> str:
    return call.graph.add("Slice", name, *(call.graph.constant([value]) for value in (start, stop, -1)))


def _corners(call: Call) -> str:
    """Anchors and offsets are y, x, height and width; corners are top, left, bottom and right."""
    graph, anchors = call.graph, call.graph.setting(call.tensor(2))
    scales = np.array([call.operator.options[f"{part}_scale"] for part in "yxhw"], np.float32)

    def apply(op: str, name: str, values: Array) -> str:
        return graph.add(op, name, graph.constant(values, np.float32))

    shifts, growth = (apply("Div", _last_axis(call, call.read(), at, at + 2), scales[at : at + 2]) for at in (0, 2))
    centres = apply("Add", apply("Mul", shifts, anchors[:, 2:]), anchors[:, :2])
    halves = apply("Mul", graph.add("Exp", growth), anchors[:, 2:] / 2)
    return graph.add("Concat", graph.add("Sub", centres, halves), graph.add("Add", centres, halves), axis=-1)
