"""Calls on plans, bound plans and streams."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw

X = np.arange(12, dtype=np.float32).reshape(3, 4)
W = np.arange(8, dtype=np.float32).reshape(4, 2) - 3


def product_graph(w_strides=None, y_strides=None):
    g = kw.Graph()
    x, w = g.input("x", [g.dim("rows", 8), 4]), g.input("w", [4, 2], strides=w_strides)
    g.output("y", (x @ w) * g.scalar("gain", 1.0), strides=y_strides)
    return g


def lookup_graph():
    g = kw.Graph()
    g.output("y", g.input_like("table", X)[g.input("ids", [1], "int32")])
    return g


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_sizes_and_scalars_change_without_a_compile(client):
    plan = client.compile(product_graph())
    assert_equal(plan(x=X, w=W)["y"], X @ W)
    outputs = plan(x=X[:1], w=W, gain=3)
    assert outputs.cache_hit
    assert_equal(outputs["y"], 3 * X[:1] @ W)
    assert plan(x=X[:0], w=W)["y"].shape == (0, 2)


def test_arrays_are_laid_out_as_the_descriptors_say(client):
    plan = client.compile(product_graph(w_strides=[1, 6], y_strides=[1, 8]))
    assert_equal(plan(x=np.asfortranarray(X), w=W)["y"], X @ W)
    assert_equal(plan.bind(w=W)(x=X)["y"], X @ W)


@pytest.mark.parametrize("w_strides", [None, [1, 4]])
def test_resident_tensors_of_any_layout_give_the_right_answer(client, w_strides):
    plan = client.compile(product_graph(w_strides))
    padded = client.upload(np.pad(X, ((0, 0), (1, 2))))
    shifted = client.upload(np.append(np.float32(0), X))[1:].reshape(3, 4)
    for w in (client.upload(W), client.upload(W.T).T):
        with plan.bind(w=w) as bound:
            for x in (client.upload(X), padded[:, 1:5], shifted):
                assert_equal(plan(x=x, w=w)["y"], X @ W)
                assert_equal(bound(x=x)["y"], X @ W)


def test_an_output_goes_to_a_view_of_a_resident_tensor(client):
    target = client.allocate([4, 3], "float32")
    assert client.compile(product_graph())(x=X, w=W, y=target[1:3].T) == {}
    assert_equal(target.numpy(), np.pad((X @ W).T, ((1, 1), (0, 0))))


def test_a_size_that_no_tensor_settles_is_given(client):
    g = kw.Graph()
    g.output("y", g.iota(g.dim("n", 9)))
    assert client.compile(g).run({}, dim_sizes={"n": 3})["y"].tolist() == [0, 1, 2]


def test_names_of_dimensions_need_not_be_ascii(client):
    g = kw.Graph()
    x = g.input("x", [g.dim("µ", 4), g.dim("länge", 4)])
    g.output("y", (-x).reshape("µ * länge"))
    assert_equal(client.compile(g)(x=X)["y"], -X.ravel())


def test_timings_come_on_request(client):
    bound = client.compile(product_graph()).bind(w=W)
    assert bound(x=X).timings is None
    assert bound.run({"x": X}, return_timings=True).timings.device_ns > 0
    with client.stream() as stream:
        assert stream.submit(bound, {"x": X}, return_timings=True).result().timings.device_ns > 0


def test_errors_carry_code_reason_and_faults(client):
    g = kw.Graph()
    g.output("y", g.matmul(g.input("x", [4, 8]), g.input("w", [7, 16]), name="project"))
    with pytest.raises(kw.Error, match=r'"project".*inner dimensions') as failure:
        client.compile(g)
    assert failure.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert failure.value.reason == "SHAPE_MISMATCH"
    assert failure.value.faults[0].field.startswith("nodes[0].matmul")
    assert not failure.value.run_began

    with pytest.raises(kw.Error) as failure:
        client.compile(lookup_graph())(table=X, ids=[3])
    assert failure.value.run_began


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"x": X, "w": W, "z": X}, "no input or output 'z'"),
        ({"x": X}, '"w"'),
        ({"x": X.astype(np.float64), "w": W}, "(?i)float64"),
        ({"x": X.ravel(), "w": W}, '"x"'),
        ({"x": X, "w": W, "y": X}, "only be written to a resident tensor"),
        ({"x": X, "w": W, "gain": [1, 2]}, "expected one number"),
    ],
)
def test_wrong_values_are_refused(client, values, complaint):
    with pytest.raises(kw.Error, match=complaint) as failure:
        client.compile(product_graph())(values)
    assert failure.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_wrong_shape_is_blamed_and_not_the_declared_strides(client):
    g = kw.Graph()
    g.output("y", -g.input("w", [2, 3], strides=[1, 2]))
    plan, w = client.compile(g), np.arange(6, dtype=np.float32).reshape(3, 2)
    with pytest.raises(kw.Error, match=r'dimension 0 of "w" \[2, 3\] is 3'):
        plan(w=w)
    with pytest.raises(TypeError, match="takes its tensors by name"):
        plan(w)


def test_a_released_bound_plan_is_gone(client):
    bound = client.compile(product_graph()).bind(w=W)
    bound.release()
    with pytest.raises(kw.Error) as failure:
        bound(x=X)
    assert failure.value.code == grpc.StatusCode.NOT_FOUND


def test_a_plan_outlives_a_restart_of_its_server(start_server):
    first = start_server()
    with kw.Client(first.address) as client:
        plans = [client.compile(product_graph(strides)) for strides in (None, [1, 4], [1, 5])]
        assert first.stop() == 0
        start_server(f"--listen={first.address}")
        assert_equal(plans[0](x=X, w=W)["y"], X @ W)
        assert_equal(plans[1].bind(w=W)(x=X)["y"], X @ W)
        with client.stream() as stream:
            assert_equal(stream.submit(plans[2], {"x": X, "w": W}).result()["y"], X @ W)


def test_tensors_beyond_the_message_limit_go_through_uploads(start_server, rng):
    client = start_server(f"--max_message_bytes={2**17}").connect()
    g = kw.Graph()
    g.output("y", g.input("x", [g.dim("n", 2**12) + 1, 64]).T * 2)
    plan = client.compile(g)
    for rows in (2**12, 2):
        x = rng.standard_normal((rows, 64), np.float32)
        assert_equal(plan(x=x)["y"], 2 * x.T)
        with client.stream() as stream:
            assert_equal(stream.submit(plan, {"x": x}).result()["y"], 2 * x.T)
    assert client.server_info().memory.resident_tensors == 0


def test_threads_share_a_plan(client):
    bound = client.compile(product_graph()).bind(w=W)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda gain: bound(x=X, gain=gain)["y"], range(64))
    for gain, y in enumerate(results):
        assert_equal(y, gain * X @ W)


def test_a_stream_runs_calls_in_order(client):
    g = kw.Graph("int32")
    g.output("y", g.input("x", [1]) * 2 + g.scalar("bit", dtype="int32"))
    plan = client.compile(g)
    cells = [client.allocate([1], "int32") for _ in range(2)]
    with client.stream() as stream:
        for step, bit in enumerate([1, 0, 1, 1, 0, 1]):
            stream.submit(plan, {"x": cells[step % 2], "y": cells[1 - step % 2], "bit": bit})
    assert cells[0].numpy().tolist() == [0b101101]
    with pytest.raises(kw.Error, match="the stream is closed"):
        stream.submit(plan, {"x": [1], "bit": 0})


def test_a_failed_call_fails_only_itself_and_its_dependants(client):
    bound = client.compile(lookup_graph()).bind(table=X)
    with client.stream() as stream:
        bad = stream.submit(bound, {"ids": [7]})
        dependant = stream.submit(bound, {"ids": [1]}, depends_on_previous=True)
        independent = stream.submit(bound, {"ids": [2]})
    assert bad.exception().code == grpc.StatusCode.INVALID_ARGUMENT
    assert not dependant.exception().run_began
    assert_equal(independent.result()["y"], X[2:])
