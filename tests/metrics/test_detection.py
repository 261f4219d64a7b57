import copy
import importlib.util
import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantscope.config.data import Source
from quantscope.core.errors import InputError
from quantscope.core.sample import InputSpec, Sample
from quantscope.data import open_source
from quantscope.metrics import Scoreboard, Scorer
from quantscope.metrics.detection import MATCHED, OBJECTS, SCORE, MeanAveragePrecision
from quantscope.metrics.metric import ScoreError
from quantscope.metrics.records import Table, table_of

BOX = {"bbox": [0, 0, 10, 10], "category_id": 1}


def random_images(count, categories, objects, decimals):
    """For each image its objects and detections, with crowds, misses, duplicates and rounded scores."""
    random = np.random.RandomState(count)
    images = []
    for _ in range(count):
        truth, detections = [], []
        for _ in range(random.randint(objects)):
            box, category = random.rand(4) * 60 + 10, int(random.randint(categories))
            truth.append({"bbox": box.tolist(), "category_id": category, "iscrowd": int(random.rand() < 0.1)})
            for _ in range(random.randint(4)):
                guess = category if random.rand() < 0.9 else int(random.randint(categories + 1))
                moved = abs(box + random.randn(4) * 2).tolist()
                detections.append({"bbox": moved, "category_id": guess, "score": round(random.rand(), decimals)})
        images.append((truth, detections))
    return images


def pycocotools_figures(images, categories):
    truth, results = COCO(), []
    truth.dataset = {"images": [], "annotations": [], "categories": [{"id": i} for i in range(categories + 1)]}
    for image_id, (objects, detections) in enumerate(copy.deepcopy(images)):
        truth.dataset["images"].append({"id": image_id})
        for box in objects:
            box |= {"id": len(truth.dataset["annotations"]) + 1, "area": box["bbox"][2] * box["bbox"][3]}
            truth.dataset["annotations"].append(box | {"image_id": image_id})
        results += [detection | {"image_id": image_id} for detection in detections]
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:2]


def records_of(images, order=None):
    metric, records = MeanAveragePrecision("map"), []
    for position, image_id in enumerate(range(len(images)) if order is None else order):
        objects, detections = images[image_id]
        record = metric.record(detections, None, Sample({}, objects, position, meta={"image_id": image_id}))
        records.append({"map": record, "map50": record})
    return records


@pytest.mark.parametrize(("count", "categories", "objects"), [(40, 4, 8), (300, 1, 16), (3, 1, 200)])
def test_map_equals_pycocotools_in_any_order(count, categories, objects):
    images = random_images(count, categories, objects, decimals=1)
    board = Scoreboard(["map", "map50"])
    records = records_of(images, np.random.RandomState(0).permutation(count).tolist())
    values = board.values(board.from_arrays(board.to_arrays(records)))
    assert list(values.values()) == pytest.approx(pycocotools_figures(images, categories), abs=1e-12)


@pytest.mark.parametrize(("count", "categories", "objects"), [(12, 8, 5), (300, 1, 16)])
def test_a_weight_counts_like_copies_of_the_image(count, categories, objects):
    images = random_images(count, categories, objects, decimals=15)
    weights = np.random.RandomState(0).randint(3, size=(2, count))
    table = table_of(records_of(images), "map")
    copies = [[image for image, weight in zip(images, row, strict=True) for _ in range(weight)] for row in weights]
    expected = [pycocotools_figures(images, categories)[0] for images in copies]
    assert MeanAveragePrecision("map").statistic(table)(weights.astype(float)) == pytest.approx(expected, abs=1e-12)


def test_losing_detections_shows_in_the_interval():
    images = random_images(120, 3, 6, decimals=15)
    worse = [(objects, detections[::2]) for objects, detections in images]
    result = Scoreboard(["map"]).summarize(records_of(worse), records_of(images))["map"]
    assert result.delta == pytest.approx(pycocotools_figures(worse, 3)[0] - pycocotools_figures(images, 3)[0])
    assert result.delta_ci[0] < result.delta < result.delta_ci[1]
    assert 0 < result.value_ci[0] < result.value < result.value_ci[1] < 1


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        ([], 0),
        ([BOX | {"score": 0.5}], 1),
        ([BOX | {"score": 0.5}, BOX | {"score": 0.9, "bbox": [0, 0, -5, 5]}], 0.5),
        ([BOX | {"score": 0.5}, BOX | {"score": 0.9, "bbox": [0, 0, 1e9, 1e9]}], 0.5),
        ([BOX | {"score": np.nan}], None),
    ],
)
def test_broken_detections_count_against_the_model(detections, expected):
    board, records = Scoreboard(["map"]), records_of([([BOX], detections)] * 2)
    assert board.summarize(records, records)["map"].value == expected
    assert (board.near_chance(records) is None) == bool(expected)


def test_images_without_objects_give_no_figure():
    board, records = Scoreboard(["map"]), records_of([([], [])] * 2)
    assert board.summarize(records, records)["map"].value is None
    assert "undefined" in board.near_chance(records)


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        (np.zeros((2, 6)), "not a list of detections"),
        ([BOX], "not a list of detections"),
        ([BOX | {"score": 1, "category_id": 0}], "category_id 0"),
    ],
)
def test_a_malformed_prediction(prediction, message):
    with pytest.raises(ScoreError, match=message):
        MeanAveragePrecision("map").record(prediction, None, Sample({}, [BOX], meta={"category_ids": (1,)}))


def test_missing_pycocotools_names_the_extra(scorer_for, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"quantscope\[coco\]"):
        scorer_for(["map"], [0])


def test_fastestdet_through_the_hook_in_the_manual(testdata, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/detectors.md").read_text()
    (hook,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "def decode" in block]
    (tmp_path / "hooks.py").write_text(hook)
    preprocess = {"resize": [352, 352], "interpolation": "area", "color": "bgr", "divide": 255}
    source = Source(coco=testdata / "data/coco_tiny/instances_val2017.json", preprocess=preprocess)
    dataset = open_source(source, [InputSpec("input.1", np.dtype("float32"), (1, 3, 352, 352))])
    session = onnxruntime.InferenceSession(testdata / "models/fastestdet.onnx")
    scorer, records = Scorer(["map"], f"{tmp_path / 'hooks.py'}:decode", dataset, ["758"]), []
    for sample in dataset:
        prediction = scorer.predict({"758": session.run(None, sample.inputs)[0]}, sample)
        records.append(scorer.score(prediction, prediction, sample))
    assert scorer.values(records)["map"] == pytest.approx(0.146, abs=0.005)


def test_a_large_category_is_not_copied_whole():
    rows = np.zeros((200_000, 6))
    rows[:, SCORE] = np.random.RandomState(0).rand(len(rows))
    rows[::100, OBJECTS] = rows[1::100, MATCHED] = 1
    table, metric = Table(rows, np.arange(2000, dtype=np.int32).repeat(100), 2000), MeanAveragePrecision("map")
    metric.statistic(table)  # imports scipy
    tracemalloc.start()
    metric.statistic(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * rows.nbytes
