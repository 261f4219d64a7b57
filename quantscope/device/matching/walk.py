"""Matching by value: each layer is computed from the device's own earlier tensors, and its result is looked up.

Comparing with the baseline would lose every tensor after a fault. This way only the faulty layer fits nothing, and it
is placed by its successors: the right entry, fed to them, gives tensors that the trace also holds.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import numpy as np

from quantscope.core import Array, Feed, power
from quantscope.device.matching.forecast import Forecast
from quantscope.device.matching.names import Claim, Match
from quantscope.device.matching.pool import CLEAR_DB, LIKELY_DB, PERFECT_DB, Fit, Pool
from quantscope.model import Layer, Network, operators
from quantscope.results.trace import MatchedBy
from quantscope.vendors.trace import Trace, TraceEntry

_GOOD_DB = 20.0
_SURE_DB = 25.0
_TIE_DB = 0.5
_FEW_VALUES = 8
# Scales that are printed with six decimals differ by less.
_SAME_VALUES = 1e-4
_SHORTLIST = 4
_LONG_SHORTLIST = 32
_SUCCESSORS = 3
# A transformer block has about this many computing layers between two similar residual sums.
_RIVALS = 12


def _is_sure(fit: Fit) -> bool:
    return fit.score >= max(LIKELY_DB, min(_SURE_DB, fit.ceiling - 3))


def _needs_no_gain(fit: Fit) -> bool:
    return fit.without_gain is None and fit.score >= max(_GOOD_DB, min(_SURE_DB + 5, fit.ceiling - CLEAR_DB))


def _is_copy(one: Fit, other: Fit) -> bool:
    """Whether two entries differ far less from each other than from the prediction."""
    ours, theirs = (np.nan_to_num(fit.values).astype(np.float64) for fit in (one, other))
    return power(ours - theirs) <= power(ours) * 10 ** (-min(other.score + CLEAR_DB, PERFECT_DB) / 10)


def _gains(support: Mapping[str, float], without: Mapping[str, float], least: float) -> dict[str, float]:
    """By how much an entry improves the fit of successors that then fit well; nothing if it spoils one."""
    if any(score >= _GOOD_DB and support.get(name, 0) < score - CLEAR_DB for name, score in without.items()):
        return {}
    gains = {name: score - without.get(name, 0) for name, score in support.items() if score >= _GOOD_DB - 5}
    return {name: gain for name, gain in gains.items() if gain >= least}


class Walk:
    """One pass over the layers, on the trace's first sample.

    The entries of `proposals` are free, and their names only break ties. `copies` gives, for entries that repeat a
    tensor, that tensor. `vouched` are tensors without an entry, whose successors show that the device had them right.
    """

    def __init__(
        self,
        network: Network,
        feed: Feed,
        trace: Trace,
        claims: Mapping[str, list[Claim]],
        proposals: Mapping[str, list[Claim]],
        pool: Pool,
    ) -> None:
        self._network = network
        self._forecast = Forecast(network, feed)
        self._claims, self._proposals = dict(claims), proposals
        self._pool = pool
        self._is_ordered = trace.is_ordered
        self._places = {entry.name: place for place, entry in enumerate(trace.entries)}
        self._last_place = -1
        # Poor fits that nothing confirms. They count only if no other tensor takes their entry.
        self._weak: list[tuple[str, Fit]] = []
        self.matches: dict[str, Match] = {}
        self.copies: dict[str, str] = {}
        self.vouched: set[str] = set()

    @property
    def values(self) -> Mapping[str, Array]:
        return self._forecast.settled

    def run(self) -> None:
        for layer, predicted in self._forecast:
            inner = self._network.inner_tensors(layer)
            for tensor in (*inner, *layer.outputs):
                if tensor in self._claims:
                    self._follow_name(tensor, layer, predicted)
            for tensor in layer.outputs:
                if tensor not in self.matches and self._pool.free:
                    self._search(tensor, layer, predicted)
            # Only beside its layer's output: alone, it could be that output with the bias or the Relu lost.
            for tensor in inner if layer.tensor in self.matches and self._pool.free else ():
                if tensor not in self.matches:
                    self._search_inner(tensor, predicted, layer.tensor)
        for tensor, fit in sorted(self._weak, key=lambda weak: -weak[1].score):
            if fit.entry.name in self._pool.free and tensor not in self.matches:
                self._record(tensor, fit, "value", doubtful=fit.score < _GOOD_DB)

    def _follow_name(self, tensor: str, layer: Layer, predicted: Mapping[str, Array]) -> None:
        claims = self._claims.pop(tensor)
        matched_by = claims[0].matched_by
        fits = [fit for claim in claims if (fit := self._pool.fit(claim.entry, tensor, predicted[tensor]))]
        if not fits:
            self.matches[tensor] = Match(claims[0].entry, None, matched_by)
            return
        fit = self._among_copies(tensor, fits, claims)
        may_move = matched_by != "map" and tensor not in self._network.graph.outputs
        if may_move and (self._hand_on(tensor, fit, predicted) or self._hand_back(tensor, fit, layer, predicted)):
            return
        if fit.score < LIKELY_DB and tensor in self._network.layer_of:
            fit = self._layout_of_misfit(tensor, fit, predicted[tensor])
        self._record(tensor, fit, matched_by)
        if tensor in self._network.layer_of:
            self._settle(tensor, fit, predicted[tensor])

    def _among_copies(self, tensor: str, fits: list[Fit], claims: list[Claim]) -> Fit:
        """Never the best fit: a copy that is right must not hide one that is wrong."""
        own = {claim.entry.name for claim in claims if not claim.is_alias}
        fits = [fit for fit in fits if fit.entry.name in own] or fits
        first, last = next((fit for fit in fits if fit.has_same_shape), fits[0]), fits[-1]
        # The application gets an output's last copy. An earlier one with the same values may show their grid.
        is_delivered = self._is_ordered and tensor in self._network.graph.outputs
        return last if is_delivered and not np.allclose(last.values, first.values, _SAME_VALUES, 0) else first

    def _layout_of_misfit(self, tensor: str, fit: Fit, predicted: Array) -> Fit:
        """A faulty tensor's values do not show its layout. Its successors do, or else the device's habit."""
        fits = self._pool.fits(fit.entry, tensor, predicted)
        if len(fits) == 1:
            return fit
        supports = [sum(self._support(tensor, self._finite(one.values, predicted), fit.entry).values()) for one in fits]
        habit = Counter(
            match.layout.order
            for name, match in self.matches.items()
            if match.layout and len(self._pool.layouts(match.entry, self._network.shapes[name])) > 1
        )
        best = [one for one, support in zip(fits, supports, strict=True) if support > max(supports) - CLEAR_DB]
        return max(best, key=lambda one: (one.layout == fit.layout and fit.score > 3, habit[one.layout.order]))

    def _hand_on(self, tensor: str, fit: Fit, predicted: Mapping[str, Array]) -> bool:
        """Some compilers name a fused layer after its first part. Then the entry is a later tensor's."""
        ahead, rectified = self._forecast.supposing(predicted), self._rectified(tensor)
        own = [name for name in predicted if name in self._network.layer_of and name != tensor]
        margins = dict.fromkeys((*own, *filter(None, [rectified])), _TIE_DB)
        for output in (name for name in predicted if name in self._network.layer_of and not _is_sure(fit)):
            later = self._forecast.successors(output, _SUCCESSORS)
            margins |= {layer.tensor: CLEAR_DB for layer in later if layer.tensor not in margins}
        for name, margin in margins.items():
            is_taken = name in self._claims or name in self.matches
            if (is_taken and name != rectified) or (values := ahead(name)) is None:
                continue
            if (rival := self._pool.fit(fit.entry, name, values)) is None:
                continue
            if is_taken and rival.score >= fit.score:  # a simulator that rounds on the Relu's range clips it early
                self.copies[fit.entry.name] = name
                return True
            if not is_taken and _is_sure(rival) and rival.score > fit.score + margin:
                self._claims[name] = [Claim(fit.entry, "value")]
                return True
        return False

    def _rectified(self, tensor: str) -> str | None:
        """The result of the Relu or Clip that alone reads a tensor."""
        reader = self._network.graph.sole_consumer(tensor)
        is_rectifier = reader and reader.kind in operators.RECTIFIERS and reader.writes[0] in self._network.layer_of
        return reader.writes[0] if reader and is_rectifier else None

    def _hand_back(self, tensor: str, fit: Fit, layer: Layer, predicted: Mapping[str, Array]) -> bool:
        """A compiler may leave a step, such as a bias or a factor, to the next kernel. Then the entry is an earlier
        tensor's. A kernel that forgets the step gives the same entry, so the successors must show that it was taken.
        """
        if tensor not in layer.outputs or (fit.score >= fit.ceiling - _TIE_DB and fit.without_gain is None):
            return False
        earlier = {name: self.values[name] for name in layer.inputs if name in self.values}
        earlier |= {name: values for name, values in predicted.items() if name not in layer.outputs}
        rivals = {name: one for name, values in earlier.items() if (one := self._pool.fit(fit.entry, name, values))}
        rivals = {name: one for name, one in rivals.items() if _is_sure(one) and one.without_gain is None}
        name = max(rivals, key=lambda name: rivals[name].score, default=None)
        if name is None or rivals[name].score <= fit.score + _TIE_DB:
            return False
        forms = (predicted[tensor], self._finite(fit.values, predicted[tensor]))
        with_step, without = (self._support(tensor, values, fit.entry) for values in forms)
        if not _gains(with_step, without, _TIE_DB):
            return False
        if name in self.matches or name in layer.inputs:
            self.copies[fit.entry.name] = name
        else:
            self._record(name, rivals[name], "value")
        self.vouched.add(tensor)
        return True

    def _search(self, tensor: str, layer: Layer, predicted: Mapping[str, Array]) -> None:
        forms = (values for name, values in predicted.items() if name == tensor or name not in layer.outputs)
        nearest = {entry.name: entry for values in forms for entry in self._pool.nearest(values, 1)}
        fits = (fit for entry in nearest.values() if (fit := self._pool.fit(entry, tensor, predicted[tensor])))
        earlier = {fit.entry.name for fit in fits if self._hand_back(tensor, fit, layer, predicted)}
        self._search_output(tensor, predicted[tensor], earlier)

    def _proposed(self, tensor: str) -> dict[str, Claim]:
        return {one.entry.name: one for one in self._proposals.get(tensor, ()) if one.entry.name in self._pool.free}

    def _search_output(self, tensor: str, predicted: Array, earlier: Collection[str]) -> None:
        candidates = [one for one in self._pool.candidates(predicted.shape) if one.name not in earlier]
        candidates = [one for one in candidates if self._pool.encoding(one, tensor)]
        if not candidates:
            return
        later = [entry for entry in candidates if self._is_ordered and self._places[entry.name] > self._last_place]
        proposed = [entry for entry in candidates if entry.name in self._proposed(tensor)]
        entries = [one for one in self._pool.nearest(predicted, _SHORTLIST) if one.name not in earlier]
        entries += [*proposed, *later[:2]]
        following = next(iter((*proposed, *later)), None)
        alike = [entry for entry in entries if entry is following or self._pool.resembles(entry, predicted)]
        ranked = self._ranked(alike or entries[:1], tensor, predicted)
        ahead = self._forecast.supposing({})
        best = next((fit for fit in ranked if fit.score >= LIKELY_DB and not self._has_rival(fit, ahead)), None)
        if best and self._is_held_moved(tensor, predicted, best):
            return
        if best and (_is_sure(best) or (best.entry is following and best.score >= _GOOD_DB - 3)):
            is_close = any(abs(other.score - best.score) <= 1 and not _is_copy(other, best) for other in ranked)
            is_small = predicted.size < _FEW_VALUES and len(candidates) > 1
            self._record(tensor, best, "value", doubtful=(is_close or is_small) and best.entry is not following)
            self._settle(tensor, best, predicted)
        elif not self._place_by_successors(tensor, predicted, entries, best, following) and best:
            self._weak.append((tensor, best))

    def _is_held_moved(self, tensor: str, predicted: Array, best: Fit) -> bool:
        """Whether the tensor's real entry has the name of the transpose or reshape after it, and `best` is another."""
        reader = self._network.graph.sole_consumer(tensor)
        if reader is None or reader.kind not in operators.MOVES_DATA or reader.writes[0] not in self._claims:
            return False
        if math.prod(self._network.shapes[moved := reader.writes[0]]) != predicted.size:
            return False

        def score(values: Array) -> float:
            result = self._forecast.supposing({tensor: values})(moved)
            fit = None if result is None else self._pool.fit(self._claims[moved][0].entry, moved, result)
            return fit.score if fit else 0.0

        own, theirs = score(predicted), score(self._finite(best.values, predicted))
        return own >= _GOOD_DB and own > theirs + CLEAR_DB

    def _ranked(self, entries: list[TraceEntry], tensor: str, predicted: Array) -> list[Fit]:
        """Best first. Of those that tie with the best, a name decides, then the tensor's own shape, then the order."""
        unique = {entry.name: entry for entry in entries}.values()
        fits = [fit for entry in unique if (fit := self._pool.fit(entry, tensor, predicted))]
        if any(map(_needs_no_gain, fits)):  # a multiple of the tensor may fit better, by having the very same codes
            fits = [fit for fit in fits if fit.without_gain is None]
        tied, proposed = max((fit.score for fit in fits), default=0) - _TIE_DB, self._proposed(tensor)
        fits.sort(
            key=lambda fit: (fit.entry.name not in proposed, not fit.has_same_shape, self._places[fit.entry.name])
        )
        return sorted(fits, key=lambda fit: -min(fit.score, tied))

    def _has_rival(self, fit: Fit, ahead: Callable[[str], Array | None]) -> bool:
        """Whether a later tensor fits the entry better, as it does if the device fused this layer into that one."""
        for layer in self._forecast.upcoming(_SUCCESSORS if fit.score >= _SURE_DB + 5 else _RIVALS):
            for name in layer.outputs:
                if not self._pool.layouts(fit.entry, self._network.shapes[name]):
                    continue
                values = ahead(name)
                if values is None or not self._pool.resembles(fit.entry, values):
                    continue
                rival = self._pool.fit(fit.entry, name, values)
                if rival is None or (rival.without_gain is not None and _needs_no_gain(fit)):
                    continue
                # Scores from before a mask fit the masked ones too, since the masked places are left out.
                if rival.is_masked and not fit.is_masked and _is_sure(fit):
                    continue
                margin = -_TIE_DB if rival.has_same_shape and not fit.has_same_shape else _TIE_DB
                if name in self._claims:  # it has an entry, of which this may be a copy
                    margin = CLEAR_DB
                if rival.score >= LIKELY_DB and rival.score > fit.score + margin:
                    return True
        return False

    def _place_by_successors(
        self, tensor: str, predicted: Array, entries: list[TraceEntry], best: Fit | None, following: TraceEntry | None
    ) -> bool:
        """`best` is the entry that fits best, if one fits at all, and `following` the next in the trace's order."""
        without = self._support(tensor, predicted, best.entry if best else None)
        if not without:
            return False
        if not best and max(without.values()) >= _SURE_DB + 5 and min(without.values()) >= _GOOD_DB:
            self.vouched.add(tensor)
            return False
        if not self._is_ordered and not best and max(without.values()) < _GOOD_DB:
            entries = self._pool.nearest(predicted, _LONG_SHORTLIST)
        telling, ahead = self._forecast.telling_successors(tensor, _SUCCESSORS), self._forecast.supposing({})
        chosen, largest, is_doubtful = None, 0.0, False
        for entry in (fit.entry for fit in self._ranked(entries, tensor, predicted)):
            for fit in self._pool.fits(entry, tensor, predicted):
                is_best = bool(best and (fit.entry, fit.layout) == (best.entry, best.layout))
                forms = [fit.values, *([fit.without_gain] if is_best and fit.without_gain is not None else [])]
                supports = [self._support(tensor, self._finite(values, predicted), entry) for values in forms]
                support = max(supports, key=lambda scores: sum(scores.values()))
                gains = _gains(support, without, CLEAR_DB / 2 if is_best else CLEAR_DB)
                is_confirmed = is_best or not telling.isdisjoint(gains)
                total = sum(gains.values())
                if (is_confirmed or entry is following) and total > largest and not self._has_rival(fit, ahead):
                    chosen, largest, is_doubtful = fit, total + _TIE_DB, not is_confirmed
        if chosen:
            self._record(tensor, chosen, "value" if chosen.score >= _GOOD_DB else "successors", is_doubtful)
            self._settle(tensor, chosen, predicted)
        return chosen is not None

    def _support(self, tensor: str, values: Array, taken: TraceEntry | None) -> dict[str, float]:
        """For each successor, how well the trace's other entries fit it, if the tensor had these values."""
        ahead = self._forecast.supposing({tensor: values})
        scores = {}
        for name in (name for layer in self._forecast.successors(tensor, _SUCCESSORS) for name in layer.outputs):
            named = [claim.entry for claim in self._claims.get(name, ())]
            if not (named or any(self._pool.candidates(self._network.shapes[name]))) or (result := ahead(name)) is None:
                continue
            entries = [entry for entry in named or self._pool.nearest(result, 3) if entry is not taken][:2]
            entries = entries[:1] + [entry for entry in entries[1:] if self._pool.resembles(entry, result)]
            if fits := [fit for entry in entries if (fit := self._pool.fit(entry, name, result))]:
                scores[name] = max(fit.score for fit in fits)
        return scores

    def _search_inner(self, tensor: str, predicted: Mapping[str, Array], output: str) -> None:
        entries = [
            one for one in self._pool.nearest(predicted[tensor], 2) if self._pool.resembles(one, predicted[tensor])
        ]
        if not entries or predicted[tensor].size < _FEW_VALUES:
            return
        fit = next(iter(self._ranked(entries, tensor, predicted[tensor])), None)
        if fit is None or not _is_sure(fit) or fit.without_gain is not None:
            return
        later = [*list(predicted)[list(predicted).index(tensor) + 1 :], output]
        rivals = [self._pool.fit(fit.entry, name, predicted[name]) for name in later if name not in self.matches]
        held = (name for name in (output, *self._network.layer_of[output].inputs) if name in self.values)
        rivals += [self._pool.fit(fit.entry, name, self.values[name]) for name in held]
        is_best = all(rival is None or rival.score < fit.score - _TIE_DB for rival in rivals)
        if is_best and not self._has_rival(fit, self._forecast.supposing({})):
            self._record(tensor, fit, "value")

    def _record(self, tensor: str, fit: Fit, matched_by: MatchedBy, doubtful: bool = False) -> None:
        if proposal := self._proposed(tensor).get(fit.entry.name):
            matched_by, doubtful = proposal.matched_by, False
        self.matches[tensor] = Match(fit.entry, fit.layout, matched_by, doubtful)
        self._pool.free.pop(fit.entry.name, None)
        self._last_place = self._places[fit.entry.name]

    def _settle(self, tensor: str, fit: Fit, predicted: Array) -> None:
        """Go on from what the device's next layers seem to have read.

        That is not the entry itself if they undo a gain in it, or if only the dump of it is wrong.
        """
        values = self._finite(fit.values, predicted)
        if fit.without_gain is not None or fit.score < _SURE_DB + 5:
            other = predicted if fit.without_gain is None else self._finite(fit.without_gain, predicted)
            as_it_is, otherwise = (sum(self._support(tensor, one, fit.entry).values()) for one in (values, other))
            if otherwise > as_it_is + (CLEAR_DB if fit.without_gain is None else -1):
                values = other
        self._forecast.settled[tensor] = values

    @staticmethod
    def _finite(values: Array, predicted: Array) -> Array:
        return np.where(np.isfinite(values), values, predicted)
