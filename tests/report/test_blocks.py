"""A model's wiring, and folding it into blocks."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tiny import config_for, normal, save_model

import quantscope
from quantscope.report.page.blocks import MOST_PARTS, fold
from quantscope.report.page.layout import lay_out
from quantscope.report.wiring import Vertex, Wiring


def chain(names, modules=None):
    return [
        Vertex(name=name, op="Conv", module=modules and modules[position], sources=[position - 1] * bool(position))
        for position, name in enumerate(names)
    ]


def nested(block):
    return [{part.label: nested(part)} if part.parts else part.members[0] for part in block.parts]


def test_the_wiring_follows_the_data_through_the_cut_and_leaves_shapes_out(tmp_path):
    text = """g (float[1, 4] x) => (int64[1, 1] y) {
        a = Tanh(x)  b = Add(a, x)  size = Shape(x)  c = Reshape(b, size)  d = Sigmoid(c)  y = ArgMax<axis = 1>(d) }"""
    config = config_for(model := save_model(tmp_path, text), {"x": normal(2, 4)})
    quantscope.evaluate(config | {"model": {"path": str(model), "cut": ["c"]}}, output=tmp_path / "out")
    wiring = Wiring.from_arrays(np.load(tmp_path / "out/details.npz"))
    assert [(one.op, one.kind, one.sources) for one in wiring.vertices] == [
        ("Input", "layer", []),
        ("Tanh", "layer", [0]),
        ("Add", "layer", [0, 1]),
        ("Reshape", "layer", [2]),
        ("Sigmoid", "host", [3]),
        ("ArgMax", "host", [4]),
        ("Output", "output", [5]),
    ]
    assert (wiring.vertices[2].shape, wiring.is_placed) == ([1, 4], False)


@pytest.mark.parametrize(
    ("form", "label"),
    [
        ("/vit/encoder/layer.{}/{}/Conv", "vit/encoder/layer.{}"),
        ("vit.layer.{}.{}", "vit.layer.{}"),
        ("a/{}/{};b/c", "a/{}"),
    ],
)
def test_a_transformer_opens_as_its_blocks(form, label):
    names = [form.format(block, step) for block in range(12) for step in ("query", "key", "add")]
    expected = [{label.format(block): [3 * block + step for step in range(3)]} for block in range(12)]
    assert nested(fold(chain(names))) == expected


def test_module_paths_outrank_names_and_a_layer_without_one_stays_with_its_neighbours():
    modules = ["blocks.0.conv", None, "blocks.0.norm", None, "blocks.1.conv", "blocks.1.norm"]
    folded = fold(chain([f"/same/node{number}" for number in range(6)], modules))
    assert nested(folded) == [{"blocks.0": [0, 1, 2]}, 3, {"blocks.1": [4, 5]}]


def test_interleaved_towers_stay_whole_and_a_module_called_twice_is_two_blocks():
    towers = [Vertex(name=f"/t{n % 2}/n{n}", op="Conv", sources=[n - 2] * (n > 1)) for n in range(4)]
    assert nested(fold(towers)) == [{"t0": [0, 2]}, {"t1": [1, 3]}]
    twice = chain(["/m0/a", "/m0/b", "/x", "/y", "/m0/c", "/m0/d"])
    assert nested(fold(twice)) == [{"m0": [0, 1]}, 2, 3, {"m0": [4, 5]}]


def test_flat_layers_are_cut_between_residual_blocks():
    """Each Add, at a multiple of three, also reads the Add before it."""
    vertices = [
        Vertex(name=f"Conv_{n}", op="Conv", sources=[n - 1, n - 3][: bool(n) * (1 + (n % 3 == 0))]) for n in range(2000)
    ]
    root = fold(vertices)
    assert len(root.parts) == 16
    assert root.parts[0].label == f"Conv_0 … Conv_{root.parts[0].members[-1]}"
    assert all(part.members[-1] % 3 == 0 for part in root.parts[:-1])


def test_a_densely_wired_block_is_cut_so_that_its_layout_is_quick():
    root = fold([Vertex(name=f"Conv_{n}", op="Conv", sources=list(range(n))) for n in range(48)])
    assert max(len(block.parts) for block in (root, *root.parts)) <= 16


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text("ab/.1;", max_size=6), st.integers(0, 99)), min_size=1, max_size=8), st.integers(1, 20)
)
def test_any_names_fold_into_small_blocks_that_hold_each_layer_once_and_in_order(pattern, times):
    vertices = [
        Vertex(name=name, op="Conv", sources=[n % at] if at else []) for at, (name, n) in enumerate(pattern * times)
    ]

    def leaves(block):
        assert len(block.parts) <= MOST_PARTS
        return [leaf for part in block.parts for leaf in leaves(part)] or list(block.members)

    order = leaves(fold(vertices))
    assert sorted(order) == list(range(len(vertices)))
    assert all(order.index(source) < order.index(at) for at, one in enumerate(vertices) for source in one.sources)


def test_a_layout_points_down_and_its_edges_join_their_boxes():
    drawn = lay_out(["block", "layer", "layer"], [(2, 0), (2, 1), (1, 0)])
    assert drawn["boxes"][2][1] < drawn["boxes"][1][1] < drawn["boxes"][0][1]
    assert {(tail, head) for tail, head, _ in drawn["edges"]} == {(2, 0), (2, 1), (1, 0)}
    for tail, head, spline in drawn["edges"]:
        for number, (x, y) in ((tail, spline[0]), (head, spline[-1])):
            centre_x, centre_y, width, height = drawn["boxes"][number]
            assert max(abs(x - centre_x) - width / 2, abs(y - centre_y) - height / 2) == pytest.approx(0, abs=2)
