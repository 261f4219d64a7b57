"""A first guess at how a model's images are prepared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from quantscope.config.starter import Guess
from quantscope.core import InputSpec
from quantscope.model.pixel_scale import PixelScale

_IMAGENET = {"divide": 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_CENTRED = {"divide": 1, "mean": 127.5, "std": 127.5}
_UNIT, _RAW = {"divide": 255}, {"divide": 1}
# What each gives for black and white.
_RANGES = (
    ((0, 1), _UNIT),
    ((-1, 1), _CENTRED),
    ((0, 255), _RAW),
    ((-2.12, 2.64), _IMAGENET),
    ((-128, 127), _RAW | {"mean": 128}),
)


@dataclass(frozen=True)
class ImageInput:
    """An input that is shaped like a batch of images. `axes` are those of its height and width."""

    spec: InputSpec
    channels: int
    axes: tuple[int, int]

    @classmethod
    def of(cls, inputs: tuple[InputSpec, ...]) -> Self | None:
        shape = inputs[0].shape or ()
        if len(inputs) > 1 or len(shape) != 4:
            return None
        for channels, axes in ((shape[1], (2, 3)), (shape[3], (1, 2))):
            if isinstance(channels, int) and channels in (1, 3):
                return cls(inputs[0], channels, axes)
        return None

    def sides(self, free: Sequence[int]) -> list[int]:
        """Its height and width, with these where the model leaves them open."""
        own = ((self.spec.shape or ())[axis] for axis in self.axes)
        return [side if isinstance(side, int) else other for side, other in zip(own, free, strict=True)]

    @property
    def is_sized(self) -> bool:
        return all(isinstance((self.spec.shape or ())[axis], int) for axis in self.axes)


def guess_preprocess(
    image: ImageInput, sides: list[int], kind: str | None, scale: PixelScale | None
) -> dict[str, Guess]:
    """`kind` is a decoder's name, `imagenet` or None. `sides` are the height and width."""
    size = "the model's size" if image.is_sized else "the model takes other sizes too"
    steps = {"resize": Guess(sides, size)}
    if kind and kind.startswith("yolo"):
        steps["letterbox"] = Guess("top_left" if kind == "yolox" else True, f"as {kind}'s makers do")
        steps["antialias"] = Guess(False, "they resize with OpenCV")
    elif kind == "imagenet" and sides[0] == sides[1]:
        steps = {
            "resize": Guess(round(sides[0] / 0.875), "the shorter side, as is usual for ImageNet"),
            "crop": Guess(sides[0], size),
        }
    if image.channels == 3:
        steps["color"] = Guess("bgr", "as YOLOX does") if kind == "yolox" else Guess("rgb", "OpenCV gives bgr")
    values, why = _scaling(image, kind, scale)
    return steps | {key: Guess(value, why if key == "divide" else "likewise") for key, value in values.items()}


def _scaling(image: ImageInput, kind: str | None, scale: PixelScale | None) -> tuple[dict[str, object], str]:
    """By the surest sign first."""
    if scale and scale.recorded:
        low, high = scale.recorded
        for (black, white), values in _RANGES:
            fits = abs(low - black) + abs(high - white) < 0.1 * (white - black)
            if fits and (values is not _IMAGENET or image.channels == 3):
                return dict(values), f"the file quantizes its input from {low:.3g} to {high:.3g}"
    if image.spec.dtype.kind != "f":
        return dict(_RAW), f"the input is {image.spec.dtype}"
    if scale and scale.is_raw:
        return dict(_RAW), "the first layer's weights suit pixels of 0 to 255, from which some models take a mean"
    if scale and scale.is_centred:
        return dict(_UNIT), "the graph subtracts a mean itself"
    if kind in ("yolov5", "yolov8"):
        return dict(_UNIT), f"as {kind}'s makers do"
    if kind == "yolox":
        return dict(_IMAGENET), "the first layer's weights suit values around 1, as in YOLOX's earliest models"
    if kind == "imagenet" and image.channels == 3 and image.axes == (2, 3):
        return dict(_IMAGENET), "torchvision's and timm's usual values; some models take -1 to 1"
    if kind in ("imagenet", "ctc"):
        return dict(_CENTRED), "-1 to 1 is usual for such a model"
    sign = "the first layer's weights suit values around 1" if scale else "nothing in the model tells"
    return dict(_UNIT), f"{sign}; add `mean` and `std` if it had them"
