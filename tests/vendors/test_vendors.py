import json

import numpy as np
import pytest
from vendors.dumps import (
    by_name,
    codes,
    floats,
    npy_bytes,
    polygraphy_json,
    qnn_net,
    rknn_map,
    rknn_text,
    tvm_params,
    write,
)

from quantscope.core.errors import InputError
from quantscope.vendors.grids import find_step
from quantscope.vendors.readers import open_trace
from quantscope.vendors.trace import for_samples

A, B = floats(1, 2, 3, 4), floats(1, 5, seed=1)
CODES = codes("uint8", 1, 4, 8, 8)
REAL = ((CODES - 63.0) * 0.1869).astype(np.float32)


class TestTvm:
    @pytest.mark.parametrize(
        "key", ["{node}____topo-index:{index}____output-num:0", "{node}____0", "{node}_0__0.00125"]
    )
    def test_each_key_style_gives_execution_order_without_weights(self, tmp_path, key):
        nodes = {"data": A, "p0": B, "fused_z": A + 1, "fused_a_1": B + 1}
        keys = {key.format(node=name, index=index): array for index, (name, array) in enumerate(nodes.items())}
        folder = tmp_path / "_tvmdbg_device_CPU_0"
        write(folder / "output_tensors.params", tvm_params(dict(reversed(keys.items()))))
        write(folder / "_tvmdbg_graph_dump.json", json.dumps({"nodes": [{"name": n, "op": n} for n in nodes]}))
        trace = open_trace(tmp_path)
        assert list(by_name(trace)) == ["data", "fused_z", "fused_a_1"] and trace.is_ordered
        assert np.array_equal(trace.entries[2].read(0).codes, B + 1)

    def test_a_file_that_tvm_itself_wrote(self, tmp_path):
        import tvm

        arrays = {"f____topo-index:1____output-num:0": A, "f____topo-index:2____output-num:0": CODES}
        data = tvm.runtime.save_param_dict({name: tvm.runtime.tensor(array) for name, array in arrays.items()})
        trace = open_trace(write(tmp_path / "dump.params", data))
        real, integers = (by_name(trace)[name].read(0) for name in ("f#1", "f#2"))
        assert np.array_equal(real.codes, A) and np.array_equal(integers.codes, CODES)
        assert integers.encoding is None

    def test_a_cut_file_names_its_tensor(self, tmp_path):
        with pytest.raises(InputError, match=r"'f____0', holds 89 bytes"):
            open_trace(write(tmp_path / "output_tensors.params", tvm_params({"f____0": A})[:-7]))


class TestPolygraphy:
    def test_iterations_are_samples(self, tmp_path):
        text = polygraphy_json({"trt": [{"a": A, "array": B}, {"a": -A, "array": B[:, :2]}]})
        trace = open_trace(write(tmp_path / "out.json", text))
        assert [entry.shape for entry in trace.entries] == [A.shape, None]
        assert np.array_equal(trace.entries[0].read(1).codes, -A)
        assert np.array_equal(trace.entries[1].read(1).codes, B[:, :2])

    def test_the_device_is_chosen_among_runners(self, tmp_path):
        path = write(tmp_path / "out.json", polygraphy_json({"onnxrt-N0": [{"a": A}], "trt-N0": [{"a": -A}]}))
        trace = open_trace(path)
        assert np.array_equal(trace.entries[0].read(0).codes, -A) and "trt-N0" in trace.warnings[0]
        assert np.array_equal(open_trace(path, "polygraphy:onnxrt").entries[0].read(0).codes, A)

    def test_the_reference_runner_is_not_passed_off_as_the_device(self, tmp_path):
        path = write(tmp_path / "out.json", polygraphy_json({"onnxrt-N0": [{"a": A}]}))
        assert "only onnxruntime" in open_trace(path).warnings[0]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (polygraphy_json({"trt-N0": [{"a": A}], "trt-N1": [{"a": A}]}), "Choose one"),
            (polygraphy_json({"trt": [{"a": A}]}, key="tensor"), "torch pickle"),
            (polygraphy_json({"trt": [{"a": np.array([{}])}]}), "pickled objects"),
            (polygraphy_json({"trt": [{"a": A}]})[:200], "not valid JSON"),
        ],
        ids=["two devices", "torch", "objects", "cut"],
    )
    def test_refusals(self, tmp_path, text, message):
        with pytest.raises(InputError, match=message):
            open_trace(write(tmp_path / "out.json", text))


class TestQnn:
    NET = qnn_net(z=([1, 4, 8, 8], 0x0408, 0.1869, -63), _130=([1, 5], 0x0232, 0, 0))

    @pytest.fixture
    def dump(self, tmp_path):
        for number in range(11):
            write(tmp_path / f"out/Result_{number}/z.raw", REAL.tobytes())
            write(tmp_path / f"out/Result_{number}/_130.raw", (B + number).tobytes())
        return tmp_path / "out"

    def test_the_net_gives_order_shapes_and_codes(self, dump, tmp_path):
        trace = open_trace(dump, artifacts=write(tmp_path / "model_net.json", self.NET))
        first, second = trace.entries
        assert (first.name, first.layout, first.grid.zero_point) == ("z", "NHWC", 63)
        assert np.array_equal(first.read(0).codes, CODES) and np.array_equal(second.read(10).codes, B + 10)
        assert trace.is_ordered and not trace.warnings

    def test_without_the_net_tensors_are_flat_and_show_their_step(self, dump):
        trace = open_trace(dump)
        entry = by_name(trace)["z"]
        assert entry.shape is None and entry.step == pytest.approx(0.1869) and not trace.is_ordered
        assert np.array_equal(entry.read(0).codes, REAL.ravel())

    @pytest.mark.parametrize(("name", "expected"), [("130", "_130"), ("/a.b/Relu:0", "_a_b_Relu_0")])
    def test_renaming(self, dump, name, expected):
        assert next(iter(open_trace(dump).device_names(name))) == expected

    def test_native_codes_need_the_net(self, tmp_path):
        write(tmp_path / "Result_0/z_native.raw", CODES.tobytes())
        with pytest.raises(InputError, match="no type or scale"):
            open_trace(tmp_path)
        write(tmp_path / "model_net.json", self.NET)
        assert np.allclose(open_trace(tmp_path).entries[0].read(0).dequantize(), REAL)

    def test_a_net_of_another_conversion_changes_no_value(self, dump):
        write(dump / "model_net.json", self.NET.replace("0.1869", "0.19"))
        trace = open_trace(dump)
        assert np.array_equal(trace.entries[0].read(0).codes, REAL) and "z disagree" in trace.warnings[0]

    def test_a_cut_file_shows_beside_the_other_results(self, dump):
        write(dump / "Result_4/z.raw", REAL.tobytes()[:-8])
        with pytest.raises(InputError, match=r"Result_4/z\.raw holds"):
            open_trace(dump)

    def test_a_missing_result_is_refused(self, dump):
        (dump / "Result_3").rename(dump / "moved")
        with pytest.raises(InputError, match="lacks Result_3"):
            open_trace(dump)


class TestRknn:
    @pytest.fixture
    def snapshot(self, tmp_path):
        write(tmp_path / "map_name_to_file.txt", rknn_map({"/z.0/Relu": "_z_0_Relu", "out_int8-rs": "out_int8-rs"}))
        for run, values in (("golden", REAL + 0.01), ("simulator", -REAL), ("runtime", REAL)):
            write(tmp_path / run / "_z_0_Relu.txt", rknn_text(values))
            write(tmp_path / run / "out_int8-rs.txt", rknn_text(B))
        return tmp_path

    def test_the_board_is_read_under_the_maps_names(self, snapshot):
        trace = open_trace(snapshot)
        first, second = trace.entries
        assert (first.name, second.hints) == ("/z.0/Relu", ("out_int8", "out")) and not trace.warnings
        assert np.allclose(first.read(0).codes, REAL.ravel(), atol=2e-6)
        assert first.step == pytest.approx(0.1869) and second.step is None

    def test_the_simulator_is_not_passed_off_as_the_board(self, snapshot):
        trace = open_trace(snapshot / "simulator")
        assert np.allclose(trace.entries[0].read(0).codes, -REAL.ravel(), atol=2e-6)
        assert "not the board" in trace.warnings[0]

    def test_golden_alone_is_refused(self, tmp_path):
        write(tmp_path / "golden/a.txt", rknn_text(B))
        with pytest.raises(InputError, match="only golden"):
            open_trace(tmp_path)

    def test_npy_files_give_shapes(self, snapshot):
        write(snapshot / "runtime/npy/_z_0_Relu.npy", npy_bytes(REAL))
        assert open_trace(snapshot).entries[0].shape == REAL.shape

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (rknn_text(B[:, :4]), "has 4 values"),
            (rknn_text(B)[:-3], "middle of a line"),
            (rknn_text(B).replace(".", ","), "one number a line"),
        ],
    )
    def test_damaged_text_is_named(self, snapshot, text, message):
        write(snapshot / "runtime/out_int8-rs.txt", text)
        with pytest.raises(InputError, match=rf"out_int8-rs\.txt.*{message}"):
            open_trace(snapshot)

    def test_nan_is_handed_on(self, snapshot):
        write(snapshot / "runtime/out_int8-rs.txt", "1\nnan\n-inf\n2\n3\n")
        assert np.isfinite(open_trace(snapshot).entries[1].read(0).codes).tolist() == [True, False, False, True, True]


class TestNumpy:
    def test_a_folder_for_each_sample(self, tmp_path):
        for sample in (10, 2):
            write(tmp_path / f"{sample}/_a_Relu_0.npy", npy_bytes(np.asfortranarray(A + sample).astype(">f4")))
        write(tmp_path / "2/._a_Relu_0.npy", "macOS metadata")
        trace = open_trace(tmp_path)
        assert trace.samples == ("2", "10") and np.array_equal(trace.entries[0].read(1).codes, A + 10)
        assert trace.entries[0].name in trace.device_names("/a/Relu:0")

    @pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
    def test_an_archive_and_its_batch(self, tmp_path, save):
        save(tmp_path / "t.npz", **{"/a/b": floats(3, 4), "c": floats(3)})
        trace = open_trace(tmp_path / "t.npz")
        assert for_samples(trace, 1) is trace and for_samples(trace, 2) is trace
        split = for_samples(trace, 3)
        assert len(split.samples) == 3 and np.array_equal(by_name(split)["/a/b"].read(2).codes, floats(3, 4)[2:])

    def test_a_header_that_claims_too_much_allocates_nothing(self, tmp_path):
        write(tmp_path / "a.npy", npy_bytes(B).replace(b"(1, 5), }" + b" " * 12, b"(9999999, 9999999), }"))
        with pytest.raises(InputError, match="beyond the limit"):
            open_trace(tmp_path)


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("gone", {}, "does not exist"),
        ("notes", {}, "It holds readme.txt"),
        ("notes/readme.txt", {}, "not a trace in a known format"),
        (".", {}, "Give the trace inside it: run"),
        ("run", {"format": "tild"}, "Did you mean tidl"),
        ("run", {"format": "qnn"}, "no Result_"),
    ],
)
def test_detection_says_what_it_found(tmp_path, path, keys, message):
    write(tmp_path / "notes/readme.txt", "hello")
    write(tmp_path / "run/0/a.npy", npy_bytes(A))
    with pytest.raises(InputError, match=message):
        open_trace(tmp_path / path, **keys)


def test_no_step_is_seen_in_floats():
    assert find_step([floats(5000)]) is None
    assert find_step([floats(5000).astype(np.float16).astype(np.float32)]) is None
    assert find_step([(codes("int16", 200_000) * 3e-4).astype(np.float32)]) == pytest.approx(3e-4)
