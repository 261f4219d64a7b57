"""Each form holds the same two boxes, on a 64 x 64 input. The expected values are hand arithmetic."""

import json

import numpy as np
import PIL.Image
import pytest
from tiny import save_model

import quantscope
from quantscope import InputError
from quantscope.config.decoders import YoloOptions
from quantscope.config.root import load_config
from quantscope.core import Sample
from quantscope.metrics.decoders.yolo import YoloDecoder
from quantscope.metrics.metric import ScoreError

CELLS = 64 + 16 + 4
# A 128 x 64 image, halved and padded by 16 rows.
META = {"width": 128, "height": 64, "input_width": 64, "input_height": 64, "scale": (0.5, 0.5), "pad": (0, 16)}
EXPECTED = [([24, 8, 32, 16], 7, 0.9), ([64, 16, 32, 32], 3, 0.5)]
TWO = {3: "dog", 7: "person"}


def table(count, classes=2, first=1, second=0):
    """Centre, size, objectness and classes. Row 27 overlaps row 26 by 15/17."""
    rows = np.zeros((count, 5 + classes), np.float32)
    rows[[26, 27, 74], :5] = [[20, 24, 16, 8, 1], [21, 24, 16, 8, 1], [40, 32, 16, 16, 0.5]]
    rows[[26, 27, 74], [5 + first, 5 + first, 5 + second]] = [0.9, 0.8, 1]
    return rows


def as_v8(rows):
    return np.concatenate([rows[:, :4], rows[:, 5:] * rows[:, 4:5]], axis=1).T


def in_shares(rows):
    return np.concatenate([rows[:, :4] / 64, rows[:, 4:]], axis=1)


def raw_yolox():
    """Row 26 is column 2 and row 3 at stride 8. Row 74 is column 2 and row 2 at stride 16."""
    rows = table(CELLS)
    rows[[26, 27, 74], :4] = [[0.5, 0, np.log(2), 0], [-0.375, 0, np.log(2), 0], [0.5, 0, 0, 0]]
    return rows


FINAL = np.array([[12, 20, 28, 28, 0.9, 1], [32, 24, 48, 40, 0.5, 0], [0] * 6], np.float32)
MASKED = np.concatenate([as_v8(table(CELLS)), np.full((32, CELLS), 5, np.float32)])


def decode(family, *outputs, annotated=TWO, label=(), meta=META, **options):
    decoder = YoloDecoder(YoloOptions(decoder=family, **options), annotated)
    named = {f"output{number}": values[None] for number, values in enumerate(outputs)}
    sample = Sample({"x": np.zeros((1, 3, 64, 64))}, list(label), meta=meta)
    decoder.check(named, sample)
    found = decoder.decode(named, sample)
    return [(np.round(one["bbox"], 4).tolist(), one["category_id"], round(one["score"], 4)) for one in found]


@pytest.mark.parametrize(
    ("family", "outputs"),
    [
        ("yolov5", [table(3 * CELLS)]),
        ("yolov5", [in_shares(table(3 * CELLS))]),
        ("yolov5", [table(3 * CELLS), np.ones((3, 8, 8, 7))]),
        ("yolov8", [as_v8(table(CELLS))]),
        ("yolov8", [as_v8(in_shares(table(CELLS)))]),
        ("yolov8", [MASKED, np.ones((32, 16, 16))]),
        ("yolov8", [np.ones((16, 16, 32)), MASKED]),
        ("yolov8", [FINAL]),
        ("yolov8", [in_shares(FINAL)]),
        ("yolox", [table(CELLS)]),
        ("yolox", [raw_yolox()]),
    ],
)
def test_each_exported_form(family, outputs):
    assert decode(family, *outputs) == EXPECTED


def test_options_and_the_makers_defaults():
    rows = table(3 * CELLS)
    assert decode("yolov5", rows, conf=0.6) == decode("yolov5", rows, max_det=1) == EXPECTED[:1]
    assert len(decode("yolov5", rows, iou=0.89)) == 3
    rows[26, 5] = 0.1
    assert decode("yolov5", rows) == [*EXPECTED, (EXPECTED[0][0], 3, 0.1)]
    assert decode("yolov5", rows, agnostic_nms=True) == decode("yolox", rows[:CELLS]) == EXPECTED


def test_boxes_are_clipped_as_the_maker_does():
    rows = table(3 * CELLS)
    rows[74, 3] = 64
    assert decode("yolov5", rows)[1][0] == [64, 0, 32, 64]
    assert decode("yolox", rows[:CELLS])[1][0] == [64, -32, 32, 128]


def test_classes_go_by_name_where_the_counts_differ():
    coco = table(3 * CELLS, classes=80, first=0, second=16)
    assert decode("yolov5", coco) == EXPECTED
    assert decode("yolov5", coco, annotated={7: "Person"}) == EXPECTED[:1]
    assert [one[1] for one in decode("yolov5", table(3 * CELLS), classes=["person", "dog"])] == [3, 7]
    with pytest.raises(ScoreError, match="no class named 'helmet'"):
        decode("yolov5", coco, annotated={1: "helmet"}, label=[{"category_id": 1}])


@pytest.mark.parametrize(
    ("family", "outputs", "keys", "message"),
    [
        ("yolov5", [as_v8(table(CELLS))], {}, "set `postprocess: yolov8`"),
        ("yolov8", [table(3 * CELLS)], {}, "set `postprocess: yolov5`"),
        ("yolov8", [raw_yolox()], {}, "set `postprocess: yolox`"),
        ("yolov5", [raw_yolox()], {}, "Set `postprocess: yolox`"),
        ("yolov5", [np.ones((21, 8, 8)), np.ones((21, 4, 4))], {}, r"gives output0 \[1, 21, 8, 8\].*model.cut: auto"),
        ("yolov5", [table(3 * CELLS) * 9], {}, "not from 0 to 1"),
        ("yolov5", [table(3 * CELLS, classes=3)], {}, "3 classes, but the annotations have 2"),
        ("yolov5", [table(3 * CELLS)], {"meta": {"width": 128, "height": 64}}, "does not say how"),
        ("yolov8", [FINAL], {"annotated": {1: "car"}}, "only 1 are known"),
    ],
)
def test_a_misfit_is_refused(family, outputs, keys, message):
    with pytest.raises(ScoreError, match=message):
        decode(family, *outputs, **keys)


@pytest.fixture
def config(tmp_path):
    PIL.Image.new("RGB", (128, 64)).save(tmp_path / "a.png")
    boxes = [{"image_id": 1, "bbox": box, "category_id": category} for box, category, _ in EXPECTED]
    categories = [{"id": number, "name": name} for number, name in TWO.items()]
    content = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": boxes, "categories": categories}
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    text = "m (float[1, 3, 64, 64] x) => (float[1, 84, 7] y) { m = ReduceMin<keepdims = 0>(x) y = Add(m, rows) }"
    source = {"coco": str(tmp_path / "boxes.json"), "preprocess": {"resize": 64, "letterbox": True}}
    return {
        "model": str(save_model(tmp_path, text, rows=raw_yolox()[None])),
        "engine": "onnxruntime",
        "data": {"eval": source, "calibration": "none"},
        "schemes": {"half": {"precision": "fp16"}},
        "postprocess": "yolox",
        "metrics": ["map"],
    }


def test_a_config_needs_no_hook(config):
    assert quantscope.evaluate(config).baseline.metrics["map"] == pytest.approx(1)
    # The same outputs are then 32 pixels too low.
    config["data"]["eval"]["preprocess"]["letterbox"] = "top_left"
    assert quantscope.evaluate(config).baseline.metrics["map"] == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"postprocess": "yolov8"}, "postprocess: yolov8 does not fit, on sample 0"),
        ({"postprocess": "yolo11"}, "later models take yolov8"),
        ({"postprocess": {"decoder": "yolox", "conf_thres": 0.1}}, "Did you mean 'conf'"),
        ({"postprocess": {"decoder": "yolox", "iou": 45}}, "postprocess.iou"),
        ({"metrics": ["top1"]}, "Use map or map50"),
    ],
)
def test_a_bad_config_is_refused(config, changes, message):
    with pytest.raises(InputError, match=message):
        quantscope.evaluate(config | changes)


def test_a_tuned_config_keeps_every_option(config):
    options = {"decoder": "yolov5", "conf": 0.001, "iou": 0.7, "max_det": None, "multi_label": False}
    written = load_config(config | {"postprocess": options}).model_dump(mode="json", exclude_defaults=True)
    assert written["postprocess"] == options
