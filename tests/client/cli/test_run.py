"""`kernelwire run` against a server. NumPy and safetensors write and read the files."""

import functools
import json
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import kernelwire as kw

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def run(kernelwire, server):
    return functools.partial(kernelwire, "run", f"--server={server.address}")


def assert_same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


def test_runs_the_matmul_example(run, examples, rng, client):
    x = rng.integers(-4, 5, (3, 8)).astype(np.float16)
    w = rng.integers(-4, 5, (8, 16)).astype(np.float16)  # The graph stores it column by column.
    np.save("x.npy", x)
    safetensors.numpy.save_file({"w": w, "other": np.zeros(2, np.uint16)}, "model.safetensors")
    before = client.server_info().memory.leases

    graph = examples / "matmul_relu.json"
    result = run(graph, "--input=x.npy", "--input=model.safetensors", "--output=y.npy")
    assert_same(np.load("y.npy"), np.maximum(x @ w, 0))
    assert result.stdout.startswith("y: float16 [3, 16] = ")
    assert client.server_info().memory.leases == before


def test_a_run_time_value_has_its_default_unless_given(run, examples):
    # A sole key gets all of the weight, so o is v times the gain.
    v = np.arange(128, dtype=np.float16).reshape(1, 1, 2, 64)
    inputs = {"q": np.ones((1, 1, 4, 64), np.float16), "k": np.ones_like(v), "v": v}
    safetensors.numpy.save_file(inputs, "in.safetensors")
    np.save("gain.npy", np.float32(4))
    for gain, options in ((1, []), (-2, ["--scalar", "gain=-2"]), (4, ["--input=gain.npy"])):
        run(examples / "attention.txtpb", "--input=in.safetensors", "--output=o.npy", *options)
        assert_same(np.load("o.npy"), gain * v.repeat(2, axis=2))


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "int32", "int64", "uint8", "bool"]
)
def test_each_numpy_type_survives_both_formats(run, copy_graph, dtype):
    x = (GRID * 5.5).astype(dtype)
    np.save("x.npy", x)
    graph = copy_graph(dtype, [2, 3, 4])
    run(graph, "--input=x.npy", "--output=mid.safetensors")
    assert_same(safetensors.numpy.load_file("mid.safetensors")["y"], x)
    run(graph, "--input=x=mid.safetensors", "--output=y=y.npy")
    assert_same(np.load("y.npy"), x)


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("data_type", ["int32", "int64"])
def test_reads_integer_types_that_graphs_lack(run, copy_graph, dtype, data_type):
    highest = min(np.iinfo(dtype).max, np.iinfo(data_type).max)
    x = np.array([[np.iinfo(dtype).min, 1, 2], [300, highest - 1, highest]], dtype)
    np.save("x.npy", x)
    np.save("turned.npy", x.astype(x.dtype.newbyteorder(">"), order="F"))
    safetensors.numpy.save_file({"x": x}, "x.safetensors")
    for file in ("x.npy", "turned.npy", "x.safetensors"):
        run(copy_graph(data_type, [2, 3]), f"--input=x={file}", "--output=y.npy")
        assert_same(np.load("y.npy"), x.astype(data_type))


def test_an_output_file_keeps_its_permissions_and_its_links(run, copy_graph):
    np.save("x.npy", GRID)
    Path("y.npy").touch(0o600)
    Path("latest.npy").symlink_to("y.npy")
    run(copy_graph("float32", [2, 3, 4]), "--input=x.npy", "--output=latest.npy")
    assert_same(np.load("y.npy"), GRID)
    assert Path("y.npy").stat().st_mode & 0o777 == 0o600


def test_an_output_that_cannot_be_written_whole_leaves_the_old_file(kernelwire, server, copy_graph):
    np.save("x.npy", np.ones(1 << 16, np.float32))
    Path("y.npy").write_text("old")
    words = ["kernelwire", "run", copy_graph("float32", [1 << 16]), f"--server={server.address}"]
    words += ["--input=x.npy", "--output=y.npy"]
    with_a_quota = ["sh", "-c", 'trap "" XFSZ; ulimit -f 8; exec "$@"', "sh", *words]
    result = subprocess.run(with_a_quota, capture_output=True, text=True, check=False)
    assert "cannot write y.npy: File too large" in result.stderr
    assert [path.read_text() for path in Path().glob("y.*")] == ["old"]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(("order", "descr"), [("F", "<f4"), ("C", ">f4"), ("F", ">f4")])
def test_reads_npy_in_any_version_and_order(run, copy_graph, version, order, descr):
    with Path("x.npy").open("wb") as file:
        np.lib.format.write_array(file, GRID.astype(descr, order=order), version)
    run(copy_graph("float32", [2, 3, 4]), "--input=x.npy", "--output=y.npy")
    assert_same(np.load("y.npy"), GRID)


def test_names_need_not_be_ascii_in_a_graph_saved_on_windows(run, copy_graph):
    x = {"name": "größe", "dim_names": ["长度", "", ""]}
    graph = copy_graph("float32", [2, 3, 4], x=x, y={"name": "итог"})
    text = json.dumps(json.loads(graph.read_text()), ensure_ascii=False, indent=2)
    graph.write_text(text, encoding="utf-8-sig", newline="\r\n")
    np.save("größe.npy", GRID[:1])
    safetensors.numpy.save_file({"größe": GRID[:1]}, "données.safetensors", {"format": "np"})
    for file in ("größe.npy", "données.safetensors"):
        result = run(graph, f"--input={file}", "--size=长度=1", "--output=y.safetensors")
        assert result.stdout.startswith("итог: float32 [1, 3, 4]")
        assert_same(safetensors.numpy.load_file("y.safetensors")["итог"], GRID[:1])


def test_a_zero_dimensional_array_is_one_element(run, copy_graph):
    np.save("x.npy", np.int64(2**62 + 1))
    assert run(copy_graph("int64", [1]), "--input=x.npy").stdout == f"y: int64 [1] = {2**62 + 1}\n"


def test_bfloat16_is_read_from_npy_and_widened_into_it(run, copy_graph):
    np.save("x.npy", GRID.astype(ml_dtypes.bfloat16))
    result = run(copy_graph("bfloat16", [2, 3, 4]), "--input=x.npy", "--output=y.npy")
    assert_same(np.load("y.npy"), GRID)
    assert "as float32" in result.stderr


def test_states_a_conversion(run, copy_graph):
    x = np.array([0.1, -np.inf, np.nan, 65504])
    np.save("x.npy", x)
    result = run(copy_graph("float16", [4]), "--input=x.npy", "--convert", "--output=y.npy")
    assert 'converted input "x" from float64 to float16' in result.stderr
    assert_same(np.load("y.npy"), x.astype(np.float16))


def test_files_are_row_major_whatever_the_graphs_strides(run, copy_graph):
    x = np.broadcast_to(GRID[:1], GRID.shape)
    np.save("x.npy", x)
    graph = copy_graph("float32", [2, 3, 4], x={"strides": [0, 1, 5]}, y={"strides": [1, 20, 3]})
    run(graph, "--input=x.npy", "--output=y.npy")
    assert_same(np.load("y.npy"), x)

    np.save("x.npy", GRID)
    assert "several elements in one place" in run(graph, "--input=x.npy", status=1).stderr


@pytest.mark.parametrize("rows", [0, 3 << 20])
def test_takes_tensors_of_any_size(run, copy_graph, rows):
    x = np.arange(rows, dtype=np.int32)
    np.save("x.npy", x)
    named = {"dim_names": ["n"]}
    run(copy_graph("int32", [1 << 22], x=named, y=named), "--input=x.npy", "--output=y.npy")
    assert_same(np.load("y.npy"), x)


def test_a_size_that_no_input_settles_is_given_by_name(run):
    graph = {
        "compute_data_type": "DATA_TYPE_INT32",
        "tensors": [{"uid": 7, "data_type": "DATA_TYPE_INT32", "dims": [9], "dim_names": ["n"]}],
        "nodes": [{"iota": {"output": 7, "size_name": "n"}}],
    }
    Path("iota.json").write_text(json.dumps(graph))
    assert run("iota.json", "--size=n=3").stdout == "7: int32 [3] = 0, 1, 2\n"
    assert '"n"' in run("iota.json", status=1).stderr


def test_writes_an_input_that_the_graph_updates(run):
    graph = {
        "io_data_type": "DATA_TYPE_FLOAT32",
        "compute_data_type": "DATA_TYPE_FLOAT32",
        "tensors": [
            {"uid": 1, "name": "cache", "dims": [1, 2, 3, 4]},
            {"uid": 2, "name": "new", "dims": [1, 1, 3, 4]},
            {"uid": 3, "name": "at", "is_runtime_value": True, "data_type": "DATA_TYPE_INT32"},
            {"uid": 4},
        ],
        "nodes": [{"cache_append": {"cache": 1, "values": 2, "positions": 3, "output": 4}}],
    }
    Path("append.json").write_text(json.dumps(graph))
    np.save("cache.npy", GRID[None])
    np.save("new.npy", -GRID[None, :1])
    options = ["--input=cache.npy", "--input=new.npy", "--output=cache=cache.npy"]

    assert "INDEX_OUT_OF_RANGE" in run("append.json", *options, "--scalar=at=2", status=1).stderr
    assert_same(np.load("cache.npy"), GRID[None])
    run("append.json", *options, "--scalar=at=1")
    assert_same(np.load("cache.npy"), np.stack([GRID[0], -GRID[0]])[None])


def test_a_path_may_hold_an_equals_sign(run, copy_graph):
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/x.npy", GRID)
    run(copy_graph("float32", [2, 3, 4]), "--input=lr=0.1/x.npy", "--output=lr=0.1/y.npy")
    assert_same(np.load("lr=0.1/y.npy"), GRID)


@pytest.mark.cpu
def test_sampling_without_a_seed_draws_afresh_in_each_run(kernelwire, client, start_server):
    g = kw.Graph()
    g.output("y", g.sample(g.input("x", [16, 1000]), temperature=1.0))
    g.save("sampler.json")
    client.compile(g).save("models/sampler", {})
    np.save("x.npy", np.zeros((16, 1000), np.float32))
    server = f"--server={start_server('--model_dir=models').address}"
    for what in ("sampler.json", "--model=sampler"):
        first, second = (kernelwire("run", what, server, "--input=x.npy").stdout for _ in range(2))
        assert first != second
