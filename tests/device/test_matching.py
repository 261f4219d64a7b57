import numpy as np
import onnx
import pytest
from boards import CNN_TENSORS, IMAGES, blamed, cnn, judge, matches, numbered, run_board, save_dump, save_inputs
from tiny import normal, reference_outputs, save_model, sqnr

import quantscope
from quantscope import InputError

TRUTH = {f"t{number}": tensor for number, tensor in enumerate(CNN_TENSORS)}


@pytest.fixture
def model(tmp_path):
    return cnn(tmp_path)


def padded(values):
    return np.pad(values, [(0, 0), (0, 6), (0, 0), (0, 0)], constant_values=77)


def images_only(store):
    return lambda values: store(values) if values.ndim == 4 else values


def test_rows_hold_the_figures_of_the_named_tensors(model):
    dump = run_board(model, IMAGES)
    run = judge(model, dump)
    baseline = reference_outputs(model, {"x": IMAGES}, list(CNN_TENSORS))
    assert [(row.tensor, row.matched_by, row.doubtful) for row in run.layers] == [
        (name, "name", False) for name in dump
    ]
    expected = [sqnr(reference, np.multiply(*held)) for reference, held in zip(baseline, dump.values(), strict=True)]
    assert [row.sqnr_db for row in run.layers] == pytest.approx(expected, abs=0.01)
    assert (run.trace.cause, run.trace.coverage_pct, run.findings) == ("quantization", 100, [])


@pytest.mark.parametrize(
    ("store", "layout"),
    [
        (np.asarray, None),
        (lambda values: values.transpose(0, 2, 3, 1), "channels last"),
        (lambda values: values.transpose(0, 2, 3, 1).ravel(), "channels last"),
        (padded, "as in the model, channels padded to a multiple of 8"),
        (lambda values: padded(values).transpose(0, 2, 3, 1), "channels last, channels padded to a multiple of 8"),
        (
            lambda values: np.moveaxis(padded(values).reshape(1, 2, 8, *values.shape[2:]), 2, -1),
            "channels in blocks of 8",
        ),
    ],
)
def test_numbered_tensors_are_matched_in_any_layout(model, store, layout):
    run = judge(model, numbered(run_board(model, IMAGES)), store=images_only(store))
    assert matches(run) == TRUTH
    assert (run.layers[0].trace_layout, run.layers[0].matched_by) == (layout, "value")
    assert min(row.sqnr_db for row in run.layers) > 25
    assert not run.findings


def test_names_that_a_file_system_changed_are_matched(tmp_path):
    model = save_model(tmp_path, 'm (float[N, 64] x) => (float[N, 64] y) { "/a/b.c:0" = Tanh(x)  y = Neg("/a/b.c:0") }')
    samples = normal(2, 64)
    run = judge(model, {"_a_b_c_0": (np.tanh(samples), None)}, samples)
    assert [(row.tensor, row.matched_by) for row in run.layers] == [("/a/b.c:0", "renaming")]


def test_a_fused_layer_named_after_its_first_tensor_is_matched_to_its_last(model):
    dump = {{"r2": "b"}.get(name, name): held for name, held in run_board(model, IMAGES).items()}
    run = judge(model, dump)
    assert matches(run)["b"] == "r2"
    assert not run.findings


@pytest.mark.parametrize("rename", [dict, numbered])
def test_tensors_inside_a_layer_get_rows_of_their_own(model, rename):
    run = judge(model, rename(run_board(model, IMAGES, ("b", *CNN_TENSORS))))
    assert [row.nodes for row in run.layers[1:3]] == [["conv2"], ["relu2"]]
    assert not run.findings


def test_a_row_covers_the_nodes_since_the_last_matched_tensor(model):
    dump = run_board(model, IMAGES)
    run = judge(model, {"first": dump["r1"], "second": dump["r3"], "stray": (normal(3, 7), None)})
    assert run.layers[1].nodes == ["conv2", "relu2", "conv3", "add", "relu3"]
    assert [tensor.name for tensor in run.trace.unmatched_tensors] == ["stray"]
    assert run.trace.unmatched_layers == ["x", "conv2", "conv3", "conv4", "pool", "flatten", "fc"]
    assert (run.trace.cause, run.trace.missing_outputs, run.outputs) == ("unknown", ["y"], [])
    assert "only 33% of the layers" in run.trace.answer
    assert "lacks the output" in run.trace.answer


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_layer_that_gives_garbage_is_placed_and_so_are_those_after_it(model, is_ordered):
    dump = numbered(run_board(model, IMAGES, faults={"r2": lambda values: np.abs(normal(*values.shape, seed=5))}))
    if is_ordered:
        run = judge(model, dump)
    else:
        np.savez(model.parent / "dump.npz", **{name: np.multiply(*dump[name]) for name in reversed(dump)})
        run = quantscope.compare(model, model.parent / "dump.npz", inputs=save_inputs(model)).runs["device"]
    assert matches(run) == TRUTH
    assert (run.layers[1].matched_by, run.layers[1].doubtful) == ("successors", False)
    assert blamed(run) == [("device_fault", "conv2")]


def test_a_match_that_only_order_supports_is_doubtful(model):
    run = judge(model, numbered(run_board(model, IMAGES, faults={"y": lambda values: normal(*values.shape, seed=5)})))
    assert (run.outputs[0].matched_by, run.outputs[0].doubtful) == ("order", True)
    assert [(finding.layer, finding.severity) for finding in run.findings] == [("fc", "warning")]


def test_a_layer_without_its_bias_is_not_passed_off_as_the_tensor_before_the_bias(tmp_path):
    text = (
        "m (float[N, 8, 16] x) => (float[N, 8, 16] y) { [dense] p = MatMul(x, w)  s = Add(p, b)  [tanh] y = Tanh(s) }"
    )
    model = save_model(tmp_path, text, w=normal(16, 16, scale=0.2), b=normal(16, seed=1, scale=0.3))
    samples = normal(2, 8, 16, seed=2)
    dump = run_board(model, samples, ("s", "y"), weights={"b": np.zeros(16, np.float32)})
    run = judge(model, numbered(dump), samples)
    assert matches(run) == {"t0": "s", "t1": "y"}
    assert blamed(run) == [("device_fault", "dense")]


def test_a_multiple_of_a_tensor_is_not_taken_for_it(tmp_path):
    text = (
        "m (float[N, 256] x) => (float[N, 256] y) { a = Tanh(x)  half = Mul(a, k)  b = Identity(a)  y = Add(b, half) }"
    )
    model, samples = save_model(tmp_path, text, k=0.5), normal(2, 256)
    dump = run_board(model, samples, ("a", "half", "b", "y"))
    dump["half"] = np.rint(np.multiply(*dump["half"]) / 0.005).astype(np.int8), 0.005
    run = judge(model, numbered(dump), samples)
    assert (matches(run), run.findings) == ({"t0": "a", "t1": "half", "t2": "b", "t3": "y"}, [])


def test_the_map_overrides_names_and_values(model):
    run = judge(model, run_board(model, IMAGES), map={"r2": "conv4", "r4": None})
    row = next(row for row in run.layers if row.tensor == "r4")
    assert (row.trace_name, row.matched_by) == ("r2", "map")
    assert row.sqnr_db < 3
    assert [(one.name, one.reason) for one in run.trace.unmatched_tensors] == [("r4", "the map leaves it out")]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"r22": "r2"}, "Did you mean 'r2'"),
        ({"r2": "conv22"}, "Did you mean 'conv2'"),
        ({"r1": "c", "r2": "c"}, "two of"),
    ],
)
def test_a_wrong_map_is_refused(model, names, message):
    with pytest.raises(InputError, match=message):
        judge(model, run_board(model, IMAGES), map=names)


def test_a_named_tensor_of_another_shape_gets_no_score(model):
    dump = run_board(model, IMAGES)
    run = judge(model, dump | {"r2": (dump["r2"][0][:, :, 1:], dump["r2"][1])})
    assert (run.layers[1].status, run.layers[1].sqnr_db) == ("shape_mismatch", None)
    assert run.layers[2].local_sqnr_db > 25
    assert run.trace.cause == "unknown"


def test_a_trace_of_another_model_is_refused(model):
    with pytest.raises(InputError, match=r"no tensor of .* matches"):
        judge(model, {"t0": (normal(3, 5, 7), None)})


def test_inputs_must_be_as_many_as_the_samples(model):
    with pytest.raises(InputError, match=r"has 3 sample.* has 2"):
        judge(model, run_board(model, IMAGES), IMAGES[:2])


def test_codes_without_a_scale_are_refused(model):
    np.savez(model.parent / "dump.npz", r1=run_board(model, IMAGES)["r1"][0])
    with pytest.raises(InputError, match=r"r1.*scale"):
        quantscope.compare(model, model.parent / "dump.npz", inputs=save_inputs(model))


def test_samples_may_differ_in_length(tmp_path):
    model = save_model(tmp_path, "m (float[1, L, 8] x) => (float[1, L, 8] y) { h = Tanh(x)  y = Exp(h) }")
    (tmp_path / "inputs").mkdir()
    for sample, length in enumerate((5, 9)):
        np.save(tmp_path / "inputs" / f"{sample}.npy", values := normal(1, length, 8, seed=sample))
        (folder := tmp_path / "dump" / str(sample)).mkdir(parents=True)
        np.save(folder / "first.npy", np.tanh(values))
        np.save(folder / "second.npy", np.exp(np.tanh(values)))
    run = quantscope.compare(model, tmp_path / "dump", inputs=tmp_path / "inputs").runs["device"]
    assert matches(run) == {"first": "h", "second": "y"}
    assert [row.samples for row in run.layers] == [2, 2]
    assert min(row.sqnr_db for row in run.layers) > 100


def deep_transformer(folder, blocks, width=16):
    """Twenty nodes a block. Its 16 layers' outputs nearly all have one shape, and the residual sums are alike."""
    block = """
        n{i} = LayerNormalization(x{i}, ones)
        qm{i} = MatMul(n{i}, wq{i})  q{i} = Add(qm{i}, bq{i})
        km{i} = MatMul(n{i}, wk{i})  k{i} = Add(km{i}, bk{i})
        vm{i} = MatMul(n{i}, wv{i})  v{i} = Add(vm{i}, bv{i})
        kt{i} = Transpose<perm = [0, 2, 1]>(k{i})
        s{i} = MatMul(q{i}, kt{i})  d{i} = Mul(s{i}, quarter)  p{i} = Softmax(d{i})  a{i} = MatMul(p{i}, v{i})
        o{i} = MatMul(a{i}, wo{i})  h{i} = Add(x{i}, o{i})
        m{i} = LayerNormalization(h{i}, ones)
        [up{i}] um{i} = MatMul(m{i}, wu{i})  u{i} = Add(um{i}, bu{i})  g{i} = Tanh(u{i})
        f{i} = MatMul(g{i}, wf{i})  x{j} = Add(h{i}, f{i})"""
    body = "".join(block.format(i=i, j=i + 1) for i in range(blocks))
    random, constants = np.random.default_rng(0), {"ones": np.ones(width, np.float32), "quarter": 0.25}
    for i in range(blocks):
        constants |= {f"w{key}{i}": random.normal(0, 0.25, (width, width)).astype(np.float32) for key in "qkvouf"}
        constants |= {f"b{key}{i}": random.normal(0, 0.1, width).astype(np.float32) for key in "qkvu"}
    shape = f"float[N, {width}, {width}]"
    tensors = [f"{key}{i + (key == 'x')}" for i in range(blocks) for key in [*"nqkv", "kt", *"sdpaohmugfx"]]
    return save_model(folder, f"deep ({shape} x0) => ({shape} x{blocks}) {{{body}\n}}", **constants), tensors


def test_a_fault_is_placed_among_800_nodes_with_numbers_for_names(tmp_path):
    model, tensors = deep_transformer(tmp_path, blocks=40)
    samples = normal(1, 16, 16, seed=1)
    dump = run_board(model, {"x0": samples}, set(tensors), bits=16, faults={"u37": lambda values: values[..., ::-1]})
    np.savez(tmp_path / "inputs.npz", x0=samples)
    trace = save_dump(tmp_path / "dump", numbered(dump))
    run = quantscope.compare(model, trace, inputs=tmp_path / "inputs.npz").runs["device"]
    assert len(onnx.load(model).graph.node) == 800
    assert matches(run) == {f"t{number}": tensor for number, tensor in enumerate(tensors)}
    assert blamed(run) == [("device_fault", "up37")]
