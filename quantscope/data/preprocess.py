"""From a decoded image, or raw arrays, to a model's input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from quantscope.config.data import Preprocess
from quantscope.core import Array, InputError, InputSpec, Sample
from quantscope.data.feeds import FeedError, fixed_size, name_arrays
from quantscope.data.pixels import resize
from quantscope.data.reader import Item
from quantscope.runtime.hooks import LoadedHook

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]  # height, width
_USE_A_HOOK = "Prepare the input yourself, with preprocess: file.py:function."


@dataclass(frozen=True)
class Geometry:
    """Where an image ends up: resized to `resized`, with its corner at `offset` in a frame of size `final`."""

    resized: Size
    offset: Size
    final: Size


class ImageSteps:
    """The steps of a `Preprocess`, with the layout and the colour that it leaves open read off the model."""

    def __init__(self, settings: Preprocess, inputs: Sequence[InputSpec]) -> None:
        self._settings, self._spec = settings, _only_input(inputs)
        self._channels_last = _channels_last(settings, self._spec)
        sizes = [fixed_size(dimension) for dimension in (self._spec.shape or (None,) * 3)[-3:]]
        channels = sizes.pop(-1 if self._channels_last else 0)
        if len(self._spec.shape or ()) == 3 and not self._channels_last and channels is None:
            channels = None if settings.color else 1  # [batch, H, W]
        self._model_size = tuple(sizes)
        self._color = settings.color or ("gray" if channels == 1 else "rgb")
        own_channels = 1 if self._color == "gray" else 3
        if channels not in (None, own_channels):
            raise InputError(
                f"preprocess: color {self._color} gives {own_channels} channels, but {_takes(self._spec)}. "
                "Change color or layout."
            )
        _check_channel_count(settings, own_channels)

    def geometry(self, size: Size, place: str) -> Geometry:
        """Where an image of this size ends up; an error if that does not suit the model."""
        settings = self._settings
        resized = frame = size
        if settings.resize is not None and settings.letterbox:
            frame = _pair(settings.resize)
            ratio = min(frame[0] / size[0], frame[1] / size[1])
            whole = int if settings.letterbox == "top_left" else round  # as YOLOX does, and as Ultralytics does
            resized = max(1, whole(size[0] * ratio)), max(1, whole(size[1] * ratio))
        elif isinstance(settings.resize, int):
            resized = frame = settings.resize * size[0] // min(size), settings.resize * size[1] // min(size)
        elif settings.resize is not None:
            resized = frame = settings.resize
        final = frame if settings.crop is None else _pair(settings.crop)
        if final[0] > frame[0] or final[1] > frame[1]:
            raise InputError(
                f"{place}: the image is {frame[0]} x {frame[1]} (height x width), smaller than the crop. "
                f"Set preprocess.resize to {max(final)} or more."
            )
        if any(wanted not in (None, side) for wanted, side in zip(self._model_size, final, strict=True)):
            wanted = [wanted or side for wanted, side in zip(self._model_size, final, strict=True)]
            raise InputError(
                f"{place}: the image comes out as {final[0]} x {final[1]} (height x width), but {_takes(self._spec)}. "
                f"In preprocess, set {'crop' if settings.crop else 'resize or crop'} to {wanted}."
            )
        padding = [0 if settings.letterbox == "top_left" else (frame[axis] - resized[axis]) // 2 for axis in (0, 1)]
        top, left = (padding[axis] - (frame[axis] - final[axis]) // 2 for axis in (0, 1))
        return Geometry(resized, (top, left), final)

    def apply(self, image: Image, place: str) -> tuple[Array, dict[str, Any]]:
        """The input for an RGB image, and what a hook needs to map positions back to it."""
        settings = self._settings
        geometry = self.geometry((image.height, image.width), place)
        coloured = image.convert("L") if self._color == "gray" else image
        pixels = _frame(
            resize(coloured, geometry.resized, settings.interpolation, settings.antialias), geometry, settings.pad
        )
        values = _normalize(pixels[..., ::-1] if self._color == "bgr" else pixels, settings, axis=-1)
        values = values if self._channels_last else values.transpose(2, 0, 1)
        meta = {
            "scale": (geometry.resized[1] / image.width, geometry.resized[0] / image.height),
            "pad": geometry.offset[::-1],
            "input_height": geometry.final[0],
            "input_width": geometry.final[1],
        }
        return values[None] if self._spec.shape is None else values, meta


class ArraySteps:
    """The steps `divide`, `mean` and `std`, for arrays that are already in the model's layout."""

    def __init__(self, settings: Preprocess, inputs: Sequence[InputSpec]) -> None:
        self._settings, self._spec = settings, _only_input(inputs)
        per_channel = max(len(settings.mean), len(settings.std)) > 1
        is_image = per_channel and (len(self._spec.shape or ()) == 4 or settings.layout)
        self._axis = -3 if is_image and not _channels_last(settings, self._spec) else -1

    def __call__(self, item: Item, index: int) -> Item:
        try:
            values = name_arrays(item.inputs, [self._spec])[self._spec.name]
        except FeedError:
            return item  # the data set reports it, with the sample's id
        if values.dtype.kind not in "biuf":
            return item
        _check_channel_count(self._settings, values.shape[self._axis] if values.ndim >= -self._axis else 1)
        return replace(item, inputs=_normalize(values, self._settings, self._axis))


class HookSteps:
    """A user's function from an image or arrays to the inputs, a pair of them and entries for `meta`, or a Sample."""

    def __init__(self, reference: str) -> None:
        self._hook = LoadedHook(reference)

    def __call__(self, item: Item, index: int) -> Item:
        sample = Sample({}, index=index, name=item.name)
        result = self._hook.call(item.inputs, sample=sample.id)
        if result is None:
            raise InputError(f"{self._hook.reference} returned None for sample {sample.id}. Return the model's inputs.")
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            result = Sample(result[0], meta=result[1])
        if not isinstance(result, Sample):
            return replace(item, inputs=result)
        if result.label is not None:
            raise InputError(
                f"{self._hook.reference} returned a label for sample {sample.id}. Give labels in the data."
            )
        group = next((own for own in (result.group, result.meta.get("group")) if own is not None), item.group)
        return replace(item, inputs=result.inputs, meta={**item.meta, **result.meta}, group=group)


def _pair(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else size


def _takes(spec: InputSpec) -> str:
    return f"the model's input {spec.name!r} is {spec.shape_text}"


def _only_input(inputs: Sequence[InputSpec]) -> InputSpec:
    if len(inputs) != 1:
        names = ", ".join(repr(spec.name) for spec in inputs)
        raise InputError(f"Built-in preprocessing makes one input, but the model's inputs are {names}. {_USE_A_HOOK}")
    return inputs[0]


def _channels_last(settings: Preprocess, spec: InputSpec) -> bool:
    if spec.shape is not None and len(spec.shape) not in (3, 4):
        raise InputError(f"The data are images, but {_takes(spec)}. {_USE_A_HOOK}")
    if settings.layout or spec.shape is None:
        return settings.layout == "NHWC"
    first, last = fixed_size(spec.shape[-3]), fixed_size(spec.shape[-1])
    counts = {1, 3, max(len(settings.mean), len(settings.std))}
    if (first in counts) != (last in counts):
        return last in counts
    if (first is None) != (last is None):
        return last is None
    if first is None or first in counts:
        raise InputError(f"The channel axis is unclear: {_takes(spec)}. Set preprocess.layout to NCHW or NHWC.")
    raise InputError(f"Images have 1 or 3 channels, but {_takes(spec)}. {_USE_A_HOOK}")


def _check_channel_count(settings: Preprocess, channels: int) -> None:
    for key, values in (("mean", settings.mean), ("std", settings.std)):
        if len(values) not in (1, channels):
            raise InputError(
                f"preprocess.{key} has {len(values)} numbers, but the number of channels is {channels}. "
                "Give one number, or one a channel."
            )


def _frame(pixels: Array, geometry: Geometry, pad: int) -> Array:
    (top, left), (height, width) = geometry.offset, geometry.final
    visible = pixels[max(0, -top) : height - top, max(0, -left) : width - left]
    framed = np.full((height, width, pixels.shape[2]), pad, np.uint8)
    framed[max(0, top) :, max(0, left) :][: visible.shape[0], : visible.shape[1]] = visible
    return framed


def _normalize(values: Array, settings: Preprocess, axis: int) -> Array:
    def along_axis(numbers: tuple[float, ...]) -> Array:
        return np.array(numbers, np.float32).reshape((-1, *[1] * (-1 - axis)) if len(numbers) > 1 else ())

    with np.errstate(over="ignore", invalid="ignore"):  # a non-finite result is reported with the sample's id
        return np.asarray((values / np.float32(settings.divide) - along_axis(settings.mean)) / along_axis(settings.std))
