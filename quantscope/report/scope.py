"""What a report did and did not check."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantscope.report.wording import counted
from quantscope.results import Report, Run
from quantscope.signoff.tensor_rules import without_signal


@dataclass(frozen=True)
class ScopeNote:
    """A statement of what was checked, or not, about `names`. One that `warns` is shown even in a short summary."""

    text: str
    names: Sequence[str] = ()
    runs: tuple[str, ...] = ()
    warns: bool = False

    @property
    def sentence(self) -> str:
        return f"{', '.join(self.runs)}: {self.text}" if self.runs else self.text


def checked(report: Report) -> list[ScopeNote]:
    counts, statements = report.samples, []
    if any(run.source == "scheme" for run in report.runs.values()):
        statements.append(ScopeNote(f"The schemes' outputs and metrics cover {counted(counts.evaluated, 'sample')}."))
        statements.append(ScopeNote(f"Their layers were compared on the first {counts.compared:,} of those."))
    if counts.calibration:
        is_held_out = (report.config.get("data") or {}).get("calibration") is None
        apart = ", set aside and not evaluated" if is_held_out else " from data.calibration"
        statements.append(ScopeNote(f"Ranges were calibrated on {counted(counts.calibration, 'sample')}{apart}."))
    if report.target and report.target.verified_against:
        text = f"These parts of the profile of target {report.target.name} were held against the vendor's own work."
        statements.append(ScopeNote(text, report.target.verified_against))
    return statements + _merged({name: list(_run_checked(run)) for name, run in report.runs.items()})


def not_checked(report: Report) -> list[ScopeNote]:
    runs, statements = report.runs.values(), []
    if all(run.source == "scheme" for run in runs):
        statements.append(ScopeNote("Nothing was measured on a device. To check one, add `devices` or `traces`."))
    if not any(run.metrics for run in runs):
        statements.append(ScopeNote("No task metric was measured. Tensor error alone does not give accuracy."))
    if report.target and report.target.approximates:
        text = f"The profile of target {report.target.name} approximates some of the hardware."
        statements.append(ScopeNote(text, report.target.approximates))
    held = report.evidence.in_memory if report.evidence else []
    if unhashed := [f"{one.role}: {one.name}" for one in held if one.sha256 is None]:
        text = "These inputs were in memory, and cannot be hashed or verified. Nothing that needs them was cached."
        statements.append(ScopeNote(text, unhashed))
    statements += _merged({name: list(_run_not_checked(run)) for name, run in report.runs.items()})
    if report.verdict and (others := tuple(name for name, run in report.runs.items() if not run.gating)):
        statements.append(ScopeNote("Judged for information only, and no part of the verdict.", runs=others))
    return statements


def _merged(by_run: dict[str, list[ScopeNote]]) -> list[ScopeNote]:
    """What holds for several runs is said once."""
    runs: dict[tuple[str, tuple[str, ...], bool], list[str]] = {}
    for name, statements in by_run.items():
        for statement in statements:
            runs.setdefault((statement.text, tuple(statement.names), statement.warns), []).append(name)
    return [ScopeNote(text, names, tuple(owners), warns) for (text, names, warns), owners in runs.items()]


def _run_checked(run: Run) -> Iterator[ScopeNote]:
    if trace := run.trace:
        against = f"the trace {trace.reference}, not the baseline," if trace.reference else "the baseline"
        how = f"Read from a trace ({trace.format}) of"
        if run.device:
            how = f"Run live by {run.device.runner}{f' ({run.device.runtime})' if run.device.runtime else ''} on"
        yield ScopeNote(
            f"{how} {counted(trace.samples, 'sample')}. Its "
            f"{counted(len(run.layers), 'matched tensor')} cover {math.floor(trace.coverage_pct)}% of the computing "
            f"layers, and were compared with {against} on {counted(trace.compared, 'sample')}."
        )
        for op, found in trace.rounding.items():
            alike = f" (these samples also fit {', '.join(found.also_fits)})" if found.also_fits else ""
            yield ScopeNote(
                f"{op} follows {f'the rounding rule {found.rule}{alike}' if found.rule else 'no known rounding rule'}."
            )
        if trace.first_difference:
            yield ScopeNote(f"The first difference from {trace.reference} is at {trace.first_difference}.")
        return
    integer = sum(row.arithmetic == "integer" for row in run.layers)
    how = f"{integer:,} of them in the target's integer arithmetic" if integer else "in floating point"
    yield ScopeNote(f"{counted(len(run.layers), 'layer')} ran on the host in {run.engine}, {how}.")


def _run_not_checked(run: Run) -> Iterator[ScopeNote]:
    for names, noun, text, warns in _gaps(run):
        if names:
            yield ScopeNote(text.format(counted(len(names), noun)), names, warns=warns)


def _gaps(run: Run) -> Iterator[tuple[Sequence[str], str, str, bool]]:
    """Each kind of gap: the names, what they name, the sentence, and whether it warns."""
    if run.source == "scheme":
        simulated = [row.name for row in run.layers if row.arithmetic == "simulated"]
        yield simulated, "layer", "The integers of {} were simulated in float; a device's codes may differ.", False
        yield [row.name for row in run.layers if row.precision == "fp32"], "layer", "Left in fp32: {}.", False
    on_cpu = [f"{layer.name}: {layer.reason}" for layer in run.cpu_layers]
    yield on_cpu, "layer", "On the CPU, not the accelerator: {}.", True
    in_float = [layer.name for layer in run.cpu_layers if layer.fallback == "float"]
    yield in_float, "layer", "In float on the CPU, so without quantization error: {}.", True
    if (macs := run.macs) and macs.on_host:
        share = macs.on_host / (macs.on_host + macs.total)
        text = f"The cut leaves {share:.1%} of the MACs unquantized on the host, and more than decoding: {{}}."
        yield macs.learned_on_host, "layer", text, True
    nodes = [f"{node.name} ({node.op})" for node in run.float_nodes]
    yield nodes, "node", "In float under every scheme, which hides their error: {}.", True
    yield run.uncompared_layers, "layer", "Without a twin in the baseline, so not compared: {}.", True
    chosen = [row.name for row in run.layers if row.status == "data_dependent"]
    yield chosen, "layer", "Chosen by the data, as after NMS, so skipped by rules: {}.", False
    silent = [(without_signal(row), row.name) for row in run.layers if row.status == "zero_reference"]
    for kind in dict.fromkeys(kind for kind, _ in silent):
        names = [name for own, name in silent if own == kind]
        yield names, "layer", f"{kind.capitalize()} in the baseline, so skipped by rules: {{}}.", False
    doubtful = [f"{row.trace_name} as {row.name}" for row in run.layers if row.doubtful]
    yield doubtful, "tensor", "Matched with doubt: {}.", True
    if device := run.device:
        yield device.cpu_nodes, "node", "Fell back to the runtime's own CPU kernels: {}.", True
        changed = [output.name for output in device.changed_by_taps]
        yield changed, "output", "Changed by exposing the layers, whose rows are thus of another build: {}.", True
    if trace := run.trace:
        yield trace.missing_outputs, "model output", "Not in the trace: {}.", True
        yield trace.unmatched_layers, "layer", "Not in the trace: {}.", trace.coverage_pct < 100
        unmatched = [f"{tensor.name}: {tensor.reason}" for tensor in trace.unmatched_tensors]
        yield unmatched, "tensor", "In the trace, but matched to no layer: {}.", True
        yield trace.unjudged_layers, "layer", "Not checked for device faults: {}.", True
        yield trace.rescaled_layers, "layer", "Rescaled by the device, channel by channel: {}.", False
