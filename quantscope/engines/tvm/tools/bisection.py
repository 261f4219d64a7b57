"""Finds the first pass after which a layer's results move: in TVM's fp32 build first, then in the scheme's."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from quantscope.config.compile import Compile
from quantscope.core import EngineError, Powers, Sample, left_out
from quantscope.engines.tvm.child import shared_child
from quantscope.engines.tvm.program import Program, Recipe, Toolchain
from quantscope.engines.tvm.tools.build_check import BuildCheck, BuildResult, describe
from quantscope.engines.tvm.tools.builds import build_notes, removed_layers
from quantscope.quant import Plan
from quantscope.results.compilation import (
    CODE_GENERATION,
    IMPORT,
    Bisection,
    CheckedBuild,
    Mismatch,
    OutputChange,
    PassEffect,
)
from quantscope.runtime.files import file_sha256


def bisect_passes(
    name: str,
    plan: Plan,
    fp32: Plan,
    options: Compile,
    samples: Sequence[Sample],
    tolerance: float | None,
    progress: bool,
) -> Bisection:
    digests = {str(file): file_sha256(file) for file in options.files}
    trials: list[CheckedBuild] = []
    own = {called for called, _ in options.calls}
    disabled = tuple(step for step in options.disable if step not in own)
    lowering = options.model_copy(update={"passes": (), "disable": disabled})
    search = _Search(BuildCheck(fp32, tolerance), lowering, "fp32", trials, progress)
    whole = search.whole(samples)
    fails_in_fp32 = bool(whole.gaps)
    if not fails_in_fp32:
        search = _Search(BuildCheck(plan, tolerance), options, f"scheme {name}", trials, progress)
        whole = search.whole(samples)
    effects: list[PassEffect] = search.in_child("effects", whole.witnesses[0] if whole.witnesses else samples[0])
    if whole.gaps:
        verdict = search.blame(whole, effects, fails_in_fp32)
    else:
        verdict = _acquit(len(plan.layers) - len(whole.unchecked), len(plan.layers), len(samples))
    return Bisection(
        scheme=name,
        plan_hash=plan.hash,
        pass_files=digests,
        samples=len(samples),
        tolerance=tolerance,
        passes=effects,
        trials=trials,
        removed_layers=removed_layers(whole.summary, plan.network),
        unchecked_layers=whole.unchecked,
        notes=list(build_notes(whole.summary)),
        **verdict,
    )


def _acquit(checked: int, layers: int, samples: int) -> dict[str, Any]:
    message = f"Nothing moved: on {samples} samples, all {layers} layers give what they should."
    if checked < layers:
        message = (
            f"Nothing moved in {checked} of {layers} layers, on {samples} samples. The others cannot be checked, "
            "since they follow a TopK or read NaN or infinity."
        )
    return {"moved": False, "message": message}


@dataclass
class _Search:
    """A bisection over one build's passes. `trials` gathers the builds that were run, in order."""

    check: BuildCheck
    options: Compile
    title: str
    trials: list[CheckedBuild]
    progress: bool

    def whole(self, samples: Sequence[Sample]) -> BuildResult:
        """The build that `eval` runs."""
        return self._try("all passes", Recipe(self.options), samples, None)

    def blame(self, whole: BuildResult, effects: Sequence[PassEffect], fails_in_fp32: bool) -> dict[str, Any]:
        """For a build in which something moved. Only a move that lasts to the end of it is looked for."""
        tensors, samples = {gap.tensor for gap in whole.gaps}, whole.witnesses
        # A required pass is in every build, so it is part of the last step. With other shapes, other passes may act.
        shapes = {tuple(sample.shapes.values()) for sample in samples}
        steps = [one for one in effects if one.origin != "required" and (one.changed or len(shapes) > 1)]

        @cache
        def after(place: int) -> BuildResult:
            build = f"up to pass {steps[place - 1].number}, {steps[place - 1].name}" if place else "no pass"
            return self._try(build, Recipe(self.options, steps[place - 1].number if place else 0), samples, tensors)

        place = bisect_left(range(len(steps)), True, key=lambda place: bool(after(place).gaps))
        if not after(place).gaps:
            raise EngineError(
                f"Layer {whole.gaps[0].layer} moved in one build, and not in a second with the same passes. "
                "A pass is random, or a kernel reads memory that it has not written. Seed your passes and try again."
            )
        diff: str | None = None
        if place:
            name, number, result = steps[place - 1].name, steps[place - 1].number, after(place)
            step, diff = f"pass {number}, {name}", self._diff(number, result)
            outputs = _change(after(place - 1), result)
        elif (stock := self._try("stock tvm.compile", Recipe(stock=True), samples, tensors)).gaps:
            name, number, result = IMPORT, 0, stock
            step, diff, outputs = "the import into TVM, before any pass", self._diff(0, stock), []
        else:
            name, number, result = CODE_GENERATION, len(effects) + 1, after(0)
            step, outputs = "the last step: the required lowering and code generation", _change(stock, result)
        gap = result.gaps[0]
        affected = f"{gap.layer} ({gap.op}): {describe(gap)}"
        message = f"Results first move with {step}. The first layer affected is {affected}."
        if fails_in_fp32:
            message += " That is in TVM's fp32 build of the model, so the scheme and its passes were not tried."
        return {
            "moved": True,
            "message": message,
            "first_pass": name,
            "first_pass_number": number,
            "first_layer": gap.layer,
            "diff": diff,
            "layers": result.gaps,
            "outputs": outputs,
            "findings": [Mismatch(layer=gap.layer, message=message)],
        }

    def _try(self, build: str, recipe: Recipe, samples: Sequence[Sample], only: set[str] | None) -> BuildResult:
        build = f"{self.title}: {build}"
        result = self.check.run(recipe, samples, only, build if self.progress else None)
        first = result.gaps[0].layer if result.gaps else None
        self.trials.append(CheckedBuild(build=build, moved=bool(result.gaps), first_layer=first))
        return result

    def _diff(self, number: int, result: BuildResult) -> str:
        gap = result.gaps[0]
        sample = next((one for one in result.witnesses if one.id in gap.samples), result.witnesses[0])
        diff: str = self.in_child("diff_of", sample, number, gap.layer)
        return diff

    def in_child(self, function: str, sample: Sample, *arguments: object) -> Any:
        shapes = sample.shapes
        setting = Program.of(self.check.plan), shapes, self.options, Toolchain.from_environment()
        return shared_child().call(f"tools.snapshots.{function}", *setting, *arguments, options=self.options)


def _change(before: BuildResult, after: BuildResult) -> list[OutputChange]:
    powers: dict[str, Powers] = {}
    for sample, frame in after.outputs.items():
        for name, tensor in frame.tensors.items():
            reference = before.outputs[sample].tensors[name].dequantize()
            powers.setdefault(name, Powers()).update(reference, tensor.dequantize(), left_out(reference, None))
    return [OutputChange(name=name, sqnr_db=one.sqnr_db) for name, one in powers.items()]
