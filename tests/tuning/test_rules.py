"""What a person gets to review: few rules, and no setting that is left over from a trial."""

import math

import onnx
import yaml
from tiny import network_of, normal, save_model
from tuning_cases import offset_model, raised, tuned, tuning_config, uniform

import quantscope
from quantscope.commands import tune as command
from quantscope.tuning.selectors import Selectors


def blocks(folder, count, name):
    """Each block needs its `shift` and `back` in 16 bits, and nothing else."""
    nodes = " ".join(
        f"[mix{n}] a{n} = MatMul(t{n}, w{n}) [shift{n}] b{n} = Add(a{n}, offset) [back{n}] t{n + 1} = Sub(b{n}, offset)"
        f" [sign{n}] u{n} = Neg(t{n + 1})".replace(f"MatMul(t{n}", f"MatMul(u{n - 1}" if n else "MatMul(x")
        for n in range(count)
    )
    weights = {f"w{n}": normal(8, 8, seed=n, scale=0.35) for n in range(count)}
    path = save_model(
        folder, f"g (float[N, 4, 8] x) => (float[N, 4, 8] u{count - 1}) {{ {nodes} }}", offset=500.0, **weights
    )
    model = onnx.load(path)
    for position, node in enumerate(model.graph.node):
        name(node, position // 4, node.name.rstrip("0123456789"))
    onnx.save(model, path)
    return path


def test_rules_for_repeated_blocks_are_written_once(tmp_path, monkeypatch):
    def name(node, block, role):
        node.name = f"/net[0]/block.{block}/{role}"

    monkeypatch.setattr(command, "_errors", lambda *_: [])
    own = {"match": "/net[0]/block.0/mix", "weight_calibration": "mse"}
    config = tuning_config(blocks(tmp_path, 3, name), uniform(4, 8), {"min_sqnr_db": 14}, {"layers": [own]}, 16)
    result, run = tuned(config, tmp_path)
    assert (result.met, result.curve[-1].kind) == (True, "rules")
    first, *rules = result.tuned_scheme["layers"]
    assert first == own
    assert set(raised(run)) >= {f"/net[0]/block.{n}/{role}" for n in range(3) for role in ("shift", "back")}
    assert len(rules) < 6
    assert result.curve[-1].figures == result.curve[-2].figures
    assert run.outputs[0].sqnr_db > 14


def test_a_cover_uses_globs_and_module_paths(tmp_path):
    def name(node, block, role):
        node.name = f"/net[0]/block.{block}/{role}"
        scopes = ["", "encoder" if block < 2 else "head", f"call_{block}_{role}"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))

    network = network_of(blocks(tmp_path, 3, name), x=normal(1, 4, 8))

    def cover(blocks, roles, price=math.inf):
        wanted = {f"/net[0]/block.{block}/{role}" for block in blocks for role in roles}
        found = Selectors(network).cover(sorted(wanted), lambda layers, _: price if layers - wanted else 0)
        return [one.keys for one in found]

    assert cover([0, 1], ["mix", "shift", "back", "sign"]) == [{"match": "encoder"}]
    assert cover([0, 1], ["mix"]) == [{"match": "encoder", "op": "MatMul"}]
    assert cover([1], ["mix", "shift", "back", "sign"]) == [{"match": "/net[[]0]/block.1/*"}]
    assert cover([0, 2], ["mix"]) == [{"match": f"/net[0]/block.{block}/mix"} for block in (0, 2)]
    assert cover([0, 2], ["mix"], price=0.5) == [{"op": "MatMul"}]


def test_a_trial_limit_is_not_kept_silently(tmp_path):
    config = tuning_config(offset_model(tmp_path), uniform(8, 32), {"min_sqnr_db": 28})
    result = quantscope.tune(
        config, output=tmp_path / "out", overrides=["data.eval.limit=5", "data.calibration.limit=12"]
    )
    text = (tmp_path / "out/tuned.yaml").read_text()
    data = yaml.safe_load(text)["data"]
    assert (data["eval"].get("limit"), data["calibration"]["limit"]) == (None, 12)
    for words in ("leaves out data.eval.limit: 5", "keeps data.calibration.limit: 12"):
        assert words in text and any(words in warning for warning in result.warnings)
