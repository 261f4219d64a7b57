import numpy as np
import pytest

from quantscope.core.errors import InputError

MASKS = np.array([[[0, 0, 1], [1, 255, 2]], [[0, 1, 1], [1, 1, 1]]], np.uint8)
PREDICTED = np.array([[[0, 1, 1], [1, 3, 2]], [[0, 1, 1], [1, 1, 2]]])
SCORES = np.eye(4, dtype=np.float32)[PREDICTED]


@pytest.mark.parametrize("outputs", [PREDICTED, SCORES, SCORES.transpose(0, 3, 1, 2)])
def test_miou_by_hand(summary, outputs):
    assert summary(["miou"], MASKS, outputs)["miou"].value == pytest.approx((2 / 3 + 6 / 8 + 1 / 2) / 3)


def test_a_mask_follows_its_image_into_the_models_frame(summary):
    meta = {"height": 2, "width": 3, "input_height": 6, "input_width": 6, "scale": (2, 2), "pad": (0, 1)}
    framed = np.pad(PREDICTED.repeat(2, 1).repeat(2, 2), ((0, 0), (1, 1), (0, 0)), constant_values=3)
    assert summary(["miou"], MASKS, framed, meta=meta)["miou"].value == pytest.approx((2 / 3 + 6 / 8 + 1 / 2) / 3)


@pytest.mark.parametrize(
    ("name", "labels", "outputs", "message"),
    [
        ("miou", MASKS, SCORES[..., :2].transpose(0, 3, 1, 2), "mask holds 2, but the model's classes are 0 to 1"),
        ("miou", MASKS, SCORES[:, :, :2], "do not fit"),
        ("miou", MASKS, SCORES[..., 0], "one float a pixel"),
        ("mae", np.zeros((2, 3)), np.zeros((2, 1)), r"shape \[\] and the label \[3\]"),
        ("mae", np.zeros((2, 2, 3)), np.zeros((2, 3, 2)), "Make them equal"),
        ("rmse", [0, np.nan], [0.0, 0.0], "sample 1: .*label has a non-finite"),
        ("psnr", np.full((2, 2, 2), 90.0), np.zeros((2, 2, 2)), "peak is unknown"),
        ("psnr", np.full((2, 2, 2), 90, np.uint8), np.full((2, 2, 2), 0.4), "scales the prediction"),
    ],
)
def test_what_does_not_fit_is_refused(summary, name, labels, outputs, message):
    with pytest.raises(InputError, match=message):
        summary([name], labels, outputs)


def test_mae_and_rmse_by_hand(summary):
    labels = np.array([[0.0, 0], [1, 1]])
    results = summary(["mae", "rmse"], labels, [[3.0, -4], [1.0, 2]], labels + 1)
    assert (results["mae"].value, results["mae"].delta, results["mae"].higher_is_better) == (2, 1, False)
    assert results["rmse"].value == pytest.approx((26 / 4) ** 0.5)


@pytest.mark.parametrize(("dtype", "peak"), [(np.uint8, 255), (np.uint16, 65535), (np.float64, 1)])
def test_psnr_is_the_mean_over_images(summary, dtype, peak):
    labels = (np.random.RandomState(0).rand(2, 4, 5, 3) * peak).astype(dtype)
    outputs = labels.transpose(0, 3, 1, 2) - np.reshape([0.1, 0.01], (2, 1, 1, 1)) * peak
    assert summary(["psnr"], labels, outputs)["psnr"].value == pytest.approx((20 + 40) / 2)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["mae", "rmse", "psnr"])
def test_one_non_finite_value_makes_the_figure_null(summary, name, bad):
    labels = np.full((3, 2), 0.5)
    result = summary([name], labels, [[0.5, 0.5], [0.5, bad], [0.5, 0.5]], labels)[name]
    assert (result.value, result.delta, result.delta_ci, result.nonfinite) == (None, None, None, 1)


def test_a_non_finite_mask_score_makes_miou_null(summary):
    outputs = SCORES.copy()
    outputs[0, 0, 0, 0] = np.nan
    assert summary(["miou"], MASKS, outputs, SCORES)["miou"].value is None


@pytest.mark.parametrize("name", ["miou", "mae", "psnr"])
def test_a_constant_answer_is_near_chance(evaluate, name):
    masks = np.random.RandomState(0).randint(2, size=(4, 5, 6))
    labels = masks if name == "miou" else masks.astype(float)
    for outputs, warns in ((labels, False), (np.zeros_like(labels), True)):
        scorer, _, baseline = evaluate([name], labels, outputs)
        assert (scorer.near_chance(baseline) is not None) == warns


def test_a_mask_of_0_and_255_does_not_pass_as_perfect(evaluate):
    masks = np.array([[[0, 255], [255, 0]]] * 2, np.uint8)
    scorer, _, baseline = evaluate(["miou"], masks, np.zeros((2, 2, 2), int))
    assert "255 means ignore" in scorer.near_chance(baseline)
