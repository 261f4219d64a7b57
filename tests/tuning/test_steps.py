"""Steps of the search that only models of a certain build reach."""

from dataclasses import replace

import numpy as np
import pytest
from tiny import normal, save_model
from tuning_cases import raised, tuned, tuning_config, uniform

import quantscope
from quantscope.commands import tune as command
from quantscope.tuning import condensing, global_transforms
from quantscope.tuning.goal import Gain
from quantscope.tuning.path import Tuner


@pytest.fixture(autouse=True)
def only_these_steps(monkeypatch):
    monkeypatch.setattr(command, "_errors", lambda *_: [])
    monkeypatch.setattr(global_transforms, "_OPTIONS", {})


def sums(folder, offsets, goal, inputs):
    """One product, and then pairs of layers that add an offset and take it away. No glob picks some of them."""
    pairs = " ".join(
        f"[{letter}up] s{n} = Add(t{n}, o{n}) [{letter}down] t{n + 1} = Sub(s{n}, o{n})"
        for n, letter in enumerate("abcdefghijklmnop"[: len(offsets)])
    )
    text = f"g (float[N, {inputs}] x) => (float[N, 8] t{len(offsets)}) {{ [product] t0 = MatMul(x, w) {pairs} }}"
    constants = {f"o{n}": float(offset) for n, offset in enumerate(offsets)}
    model = save_model(folder, text, w=normal(inputs, 8, scale=inputs**-0.5), **constants)
    return tuning_config(model, uniform(inputs), goal, calibration=24)


def test_many_nearly_free_layers_between_products_are_raised_in_one_step(tmp_path):
    result, run = tuned(sums(tmp_path, range(200, 212), {"min_sqnr_db": 15}, inputs=4096), tmp_path)
    (step,) = (step for step in result.curve if step.kind == "precision")
    assert result.met and run.outputs[0].sqnr_db > 15
    assert len(step.settings["layers"]) >= 24 and len(result.tuned_scheme["layers"]) <= 3
    assert run.int8_mac_share == 1 and run.cost < 1.015
    assert "between products" in (tmp_path / "out/tuned.yaml").read_text()


def test_that_step_keeps_max_cost(tmp_path):
    result = quantscope.tune(sums(tmp_path, range(200, 212), {"min_sqnr_db": 15, "max_cost": 1.002}, inputs=4096))
    assert not result.met and result.result.cost <= 1.002


def test_rules_take_in_further_layers_to_be_few(tmp_path, monkeypatch):
    monkeypatch.setattr(condensing, "MOST_RULES", 3)
    config = sums(tmp_path, [300, 0.1, 0.1, 310, 0.1, 0.1, 320], {"min_sqnr_db": 12}, inputs=1024)
    result, run = tuned(config, tmp_path)
    exact, written = result.curve[-2:]
    chosen = {rule["match"] for step in result.curve[1:-1] for rule in step.settings.get("layers", ())}
    assert (result.met, written.kind) == (True, "rules") and len(result.tuned_scheme["layers"]) <= 3
    assert chosen < raised(run).keys()
    assert exact.figures.cost < run.cost <= 1.05 * exact.figures.cost
    assert run.outputs[0].sqnr_db > 12 and "of them chosen" in (tmp_path / "out/tuned.yaml").read_text()


def test_equalize_is_tried_together_with_gptq(tmp_path):
    text = "g (float[N, 16, 4, 4] x) => (float[N, 16, 4, 4] y) { [a] a = Conv(x, w1) [b] y = Conv(a, w2) }"
    sizes = np.geomspace(0.1, 5, 16, dtype=np.float32)
    w1, w2 = normal(16, 16, 1, 1) * sizes[:, None, None, None], normal(16, 16, 1, 1, seed=1) / sizes[:, None, None]

    def correlated(count, seed):
        return {"x": np.einsum("nkhw,kc->nchw", uniform(4, 4, 4)(count, seed)["x"], normal(4, 16, seed=2))}

    config = tuning_config(save_model(tmp_path, text, w1=w1, w2=w2), correlated, {"max_cost": 1}, {"precision": "w4a8"})
    result, run = tuned(config, tmp_path)
    assert result.curve[1].settings.items() >= {"weight_rounding": "gptq", "equalize": True}.items()
    alone = {"alone": {"precision": "w4a8", "weight_rounding": "gptq"}}
    assert (
        run.outputs[0].sqnr_db > quantscope.evaluate(config | {"schemes": alone}).runs["alone"].outputs[0].sqnr_db + 1
    )


@pytest.mark.parametrize(("gain", "kept"), [(Gain(-0.3, 1), True), (Gain(-3, 1), False)])
def test_four_bit_weights_get_gptq_unless_it_measurably_harms(tmp_path, monkeypatch, gain, kept):
    def unlucky(tuner, point, change, may_give_up=False):
        return replace(attempt(tuner, point, change), gain=gain)

    attempt = Tuner.attempt
    monkeypatch.setattr(Tuner, "attempt", unlucky)
    text = "g (float[N, 4, 32] x) => (float[N, 4, 32] y) { y = MatMul(x, w) }"
    model = save_model(tmp_path, text, w=normal(32, 32))
    result = quantscope.tune(tuning_config(model, uniform(4, 32), {"max_weight_bytes": 700}))
    assert ("weight_rounding" in result.tuned_scheme) == kept


@pytest.mark.parametrize("start", ["w4a8", "w4a16"])
def test_four_bit_weights_do_not_skip_eight(tmp_path, start):
    text = "g (float[N, 4, 32] x) => (float[N, 4, 32] y) { [only] y = MatMul(x, w) }"
    scheme = {"precision": start, "weight_rounding": "nearest"}
    config = tuning_config(save_model(tmp_path, text, w=normal(32, 32)), uniform(4, 32), {"min_sqnr_db": 30}, scheme)
    result = quantscope.tune(config)
    assert result.met and result.result.weight_bytes == 32 * 32 + 32 * 4
