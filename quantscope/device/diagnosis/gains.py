"""Finds per-channel gains that a compiler put into one tensor and took out of the next, as equalizing does."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import numpy as np

from quantscope.core import Array
from quantscope.device.diagnosis.replay import LayerReplay
from quantscope.device.diagnosis.residual import Residual
from quantscope.device.diagnosis.view import DeviceView
from quantscope.model import Segment

_SCREENED_SAMPLES = 2
_MIN_GAIN = 0.01
_EXPLAINED_SHARE = 0.6
_MIN_VALUES_PER_GAIN = 16
# How much a reader's noise must change with the gain to count as evidence either way.
_TELLING_RATIO = 1.5
_UNIFORM_SPREAD = 0.05
_CLEAR_SPREAD = 0.1
_SPOILT_RATIO = 4.0
_REFUTING_RATIO = 10.0
_MIN_COMPARED_GAINS = 8
_SPOILT_ERROR = 0.1
# A reader with this much noise for its signal, with and without the gain, has a fault of its own.
_BROKEN = 0.01


def fit_gains(view: DeviceView) -> None:
    """Set `view.gains`.

    A gain is fitted, so it is kept only on other evidence: the layers that read the tensor must have undone it.
    """
    sources = {name: view.matched.segment(name).sources for name in view.matched.cuts}
    readers = defaultdict(list)
    for tensor, read in sources.items():
        for name in read:
            readers[name].append(tensor)
    fitted: dict[str, Residual] = {}
    for tensor in sources:
        if not readers[tensor] or not _may_have_gains(view, tensor):
            continue
        replay = _replay(view, tensor)
        _drop_wrong_scales(view, replay, fitted)
        if donor := _share_gains(view, replay, readers):
            fitted = dict.fromkeys((*sources[tensor], tensor), fitted[donor]) | fitted
        elif residual := _fit_own_gains(view, replay):
            fitted[tensor] = residual
    for tensor in (name for name in reversed(list(sources)) if name in fitted and name in view.gains):
        if not _is_undone(view, tensor, fitted[tensor], readers[tensor]):
            del view.gains[tensor]


def _drop_wrong_scales(view: DeviceView, replay: LayerReplay, fitted: Mapping[str, Residual]) -> None:
    """Take one gain for all channels from an input, if this layer evidently read it as it is.

    Left in, it would give this layer gains too, and a row of wrong scales would pass for equalization.
    """
    sources = replay.segment.sources
    uniform = tuple(name for name in sources if name in view.gains and _spread(fitted[name]) < _UNIFORM_SPREAD)
    if uniform and replay.segment.has_weights and not _multiplies_by_constant(replay.segment):
        as_held, undone = _without_gains(replay, uniform), replay.residual()
        if as_held.noise - as_held.noise_from_gain < _TELLING_RATIO * (undone.noise - undone.noise_from_gains):
            for name in uniform:
                del view.gains[name]


def _fit_own_gains(view: DeviceView, replay: LayerReplay) -> Residual | None:
    """Give a tensor gains, if they explain most of its error. Returns that error."""
    if not _shows_gains(replay.residual(positions=view.positions[:_SCREENED_SAMPLES])):
        return None
    residual = replay.residual()
    if not _shows_gains(residual) or (gains := _gains(residual)) is None:
        return None
    view.gains[replay.tensor], view.gain_errors[replay.tensor] = gains, _gain_errors(residual)
    if _relative_noise(replay.residual()) < (1 - _EXPLAINED_SHARE) * _relative_noise(residual):
        return residual
    del view.gains[replay.tensor]
    return None


def _is_undone(view: DeviceView, tensor: str, residual: Residual, readers: list[str]) -> bool:
    spread = _spread(residual)
    evidence = {_evidence(view, reader, tensor, spread < _UNIFORM_SPREAD) for reader in readers}
    # One fault in the reader is likelier than that and another which happens to be a gain for each channel.
    is_plain = residual.count >= _MIN_VALUES_PER_GAIN * len(view.gains[tensor]) and spread > _CLEAR_SPREAD
    return "kept" not in evidence and ("undone" in evidence or ("broken" in evidence and is_plain))


def _replay(view: DeviceView, tensor: str) -> LayerReplay:
    return LayerReplay(view, view.matched.segment(tensor))


def _share_gains(view: DeviceView, replay: LayerReplay, readers: Mapping[str, list[str]]) -> str | None:
    """A sum's inputs and output have the same gains, so each channel takes the best fit among the inputs.

    That also gives gains to an input whose own fit a fault has spoilt. Returns an input that had gains before.
    """
    tensors, network = (*replay.segment.sources, replay.tensor), view.network
    donors = [name for name in replay.segment.sources if name in view.gains]
    is_sum = len(tensors) > 2 and all(layer.op in ("Add", "Sub", "Sum") for layer in replay.segment.layers)
    is_alike = len({(network.shapes[name], network.channel_axes.get(name)) for name in tensors}) == 1
    if not (donors and is_sum and is_alike and all(_may_have_gains(view, name) for name in tensors)):
        return None
    as_held = _without_gains(replay, tensors)
    if as_held.noise >= _BROKEN * as_held.signal:
        return None
    if len(donors) == 2 and _differ_by_one_factor(view, *donors):
        # One of them has a wrong scale. A tensor that other layers read too is the better witness.
        witnesses = [name for name in donors if len(readers[name]) > 1]
        if len(witnesses) == 1:
            donors = witnesses
        else:
            view.disputed.update(donors)
    errors = np.array([view.gain_errors[name] for name in donors])
    gains = np.choose(errors.argmin(axis=0), [view.gains[name] for name in donors])
    if any(_refutes(view, name, gains) for name in replay.segment.sources if name not in view.gains):
        for name in donors:
            del view.gains[name]
        return None
    for name in tensors:
        if name in donors:
            is_worse = view.gain_errors[name] > np.maximum(_SPOILT_RATIO * errors.min(axis=0), _SPOILT_ERROR)
            view.gains[name] = np.where(is_worse, gains, view.gains[name])
        else:
            view.gains[name], view.gain_errors[name] = gains, errors.min(axis=0)
    return donors[0]


def _refutes(view: DeviceView, tensor: str, gains: Array) -> bool:
    """Whether a tensor is right as it is, and would not be with these gains."""
    residual = _replay(view, tensor).residual()
    with_gains = float((gains - 1) ** 2 @ residual.totals[1])
    return _relative_noise(residual) < _BROKEN and with_gains > _REFUTING_RATIO * residual.noise


def _differ_by_one_factor(view: DeviceView, first: str, second: str) -> bool:
    known = np.maximum(view.gain_errors[first], view.gain_errors[second]) < 2 * _SPOILT_ERROR
    if known.sum() < _MIN_COMPARED_GAINS:
        return False
    low, high = np.percentile(np.log(view.gains[first] / view.gains[second])[known], [25, 75])
    return bool(low > _CLEAR_SPREAD or high < -_CLEAR_SPREAD)


def _may_have_gains(view: DeviceView, tensor: str) -> bool:
    if tensor in view.network.graph.outputs:  # the application reads it as it is
        return False
    axis, encoding = view.network.channel_axes.get(tensor), view.matched.read(tensor, 0).encoding
    if axis is None or (encoding and encoding.axis not in (None, axis)):
        return False
    return len({view.matched.shapes(position)[tensor][axis] for position in view.positions}) == 1


def _shows_gains(residual: Residual) -> bool:
    explained = residual.noise_from_gains
    return explained > _EXPLAINED_SHARE * residual.noise and explained > _MIN_GAIN**2 * residual.signal


def _relative_noise(residual: Residual) -> float:
    return residual.noise / (residual.signal or 1)


def _gains(residual: Residual) -> Array | None:
    gains = residual.gains
    known = gains > 0
    if not known.any():
        return None
    # The largest gain makes the least of a stray code in a silent channel, and the smallest explains a vanished one.
    return np.where(known, gains, np.where(residual.totals[1] > 0, gains[known].min(), gains[known].max()))


def _gain_errors(residual: Residual) -> Array:
    """Rounded weights look like a gain in part, so a fitted one is about as far off as the noise that it leaves."""
    gains, (_, signal, noise) = np.nan_to_num(residual.gains), residual.totals
    rest = np.maximum(noise - (gains - 1) ** 2 * residual.linear[2], 0)
    return np.where(gains > 0, np.sqrt(rest / np.maximum(gains**2 * signal, rest + 1e-300)), 1)


def _spread(residual: Residual) -> float:
    """How much the channels' gains differ from their common one, relative to it."""
    deviation = max(residual.noise_from_gains - residual.noise_from_gain, 0) / residual.linear[2].sum()
    return float(np.sqrt(deviation) / (abs(residual.gain) or 1))


def _evidence(
    view: DeviceView, reader: str, tensor: str, is_uniform: bool
) -> Literal["undone", "kept", "broken", "none"]:
    """What a reader did with the gain."""
    replay = _replay(view, reader)
    # One gain for all channels is a wrong scale, unless it is a later multiplication that was folded in early.
    if is_uniform and reader not in view.gains and not _multiplies_by_constant(replay.segment):
        return "kept"
    undone = replay.residual()
    # The reader's other inputs may have gains that are just as false.
    options = dict.fromkeys([(tensor,), tuple(name for name in replay.segment.sources if name in view.gains)])
    kept = min((_without_gains(replay, names) for names in options), key=lambda residual: residual.noise)
    if kept.noise > _TELLING_RATIO * undone.noise:
        return "undone"
    if min(_relative_noise(kept), _relative_noise(undone)) > _BROKEN and not is_uniform:
        return "kept" if kept.noise < undone.noise / 10 else "broken"
    return "kept" if undone.noise > _TELLING_RATIO * kept.noise else "none"


def _without_gains(replay: LayerReplay, tensors: tuple[str, ...]) -> Residual:
    with replay.view.without_gains(tensors):
        return replay.residual()


def _multiplies_by_constant(segment: Segment) -> bool:
    constants = segment.network.graph.constants.keys()
    return any(
        layer.op in ("Mul", "Div") and not constants.isdisjoint(layer.nodes[0].inputs) for layer in segment.layers
    )
