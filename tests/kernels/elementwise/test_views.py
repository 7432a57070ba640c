"""Reshape, transpose, slice, broadcast and concatenate against NumPy, and when they copy."""

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw

ROWS = (0, 1, 5, 16)

# Each takes the graph or NumPy, and x: [n, 4, 6].
VIEWS = {
    "join": lambda m, x: x.reshape(x.shape[0] * 4, 6),
    "split": lambda m, x: x.reshape(x.shape[0], 2, 2, 3, 2),
    "transpose": lambda m, x: x.transpose(2, 0, 1),
    "slice": lambda m, x: x[:, 1:3, 1::2],
    "index": lambda m, x: x[:, -1],
    "split_a_slice": lambda m, x: x[:, :, 2:].reshape(x.shape[0], 2, 2, 2, 2),
    "broadcast": lambda m, x: broadcast(m, x[:, :, :1], (2, x.shape[0], 4, 3)),
    "slice_a_transpose": lambda m, x: x.transpose(1, 2, 0)[1:, ::4],
}
COPIES = {
    "join_a_transpose": lambda m, x: x.transpose(1, 0, 2).reshape(x.shape[0] * 4, 6),
    "join_a_slice": lambda m, x: x[:, :, :5].reshape(x.shape[0], 20),
    "repeat_heads": lambda m, x: broadcast(m, x[:, :, None], (x.shape[0], 4, 3, 6)).reshape(
        x.shape[0], 12, 6
    ),
}


def broadcast(module, x, shape):
    return np.broadcast_to(x, shape) if module is np else module.broadcast(x, shape)


def rows_graph(dtype=np.float32):
    g = kw.Graph(dtype)
    return g, g.input("x", [g.dim("n", 16), 4, 6])


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def copies(plan):
    notes = (note for step in plan.explain().steps for note in step.notes)
    return [note for note in notes if note.startswith("copied")]


@pytest.mark.parametrize("name", [*VIEWS, *COPIES])
def test_a_view_between_nodes_copies_only_if_no_strides_express_it(client, name):
    view = (VIEWS | COPIES)[name]
    g, x = rows_graph()
    g.output("y", -view(g, x))
    plan = client.compile(g)

    for rows in ROWS:
        x = counting(rows, 4, 6)
        np.testing.assert_array_equal(plan(x=x)["y"], -view(np, x), strict=True)
    if name in VIEWS:
        assert (copies(plan), plan.explain().workspace_bytes) == ([], 0)
    else:
        assert copies(plan) == ["copied: no strides give the input's elements these dimensions"]


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.int64])
@pytest.mark.parametrize("name", [*VIEWS, *COPIES])
def test_a_view_of_an_input_as_an_output_is_a_copy(client, name, dtype):
    view = (VIEWS | COPIES)[name]
    g, x = rows_graph(dtype)
    g.output("y", view(g, x))
    plan = client.compile(g)

    for rows in (0, 5):
        x = counting(rows, 4, 6, dtype=dtype)
        np.testing.assert_array_equal(plan(x=x)["y"], view(np, x), strict=True)
    assert len(copies(plan)) == 1


def test_a_result_is_written_straight_into_the_output_that_reshapes_it(client):
    g, x = rows_graph()
    negated = -x
    g.output("flat", negated.reshape(-1))
    g.output("doubled", negated * 2)
    plan = client.compile(g)

    x = counting(5, 4, 6)
    outputs = plan(x=x)
    np.testing.assert_array_equal(outputs["flat"], -x.ravel())
    np.testing.assert_array_equal(outputs["doubled"], -2 * x)
    assert (copies(plan), plan.explain().workspace_bytes) == ([], 0)


def test_a_view_converts_to_the_type_and_strides_of_its_output(client):
    g = kw.Graph(np.float32)
    x = g.input("x", [4, 6])
    g.output("y", g.reshape(x.T, [3, 8], dtype=np.float16), np.float16, strides=[1, 3])
    x = counting(4, 6) / 7
    np.testing.assert_array_equal(
        client.compile(g)(x=x)["y"], x.T.reshape(3, 8).astype(np.float16), strict=True
    )


def test_slice_bounds_follow_named_dimensions(client):
    g = kw.Graph(np.float32)
    n = g.dim("n", 16)
    x = g.input("x", [n, 3])
    g.output("differences", x[1:] - x[: n - 1])
    g.output("offset", x[-1] + g.input("table", [16, 3])[:n])
    plan = client.compile(g)

    table = counting(16, 3)
    for rows in (1, 2, 7, 16):
        x = counting(rows, 3) ** 2
        outputs = plan(x=x, table=table)
        np.testing.assert_array_equal(outputs["differences"], np.diff(x, axis=0), strict=True)
        np.testing.assert_array_equal(outputs["offset"], x[-1] + table[:rows], strict=True)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenate_joins_parts_of_any_size(client, axis):
    def shape(size):
        dims = [2, 3, 4]
        dims[axis] = size
        return dims

    g = kw.Graph(np.float16)
    past, new = g.input("past", shape(g.dim("p", 9))), g.input("new", shape(g.dim("n", 5)))
    g.output("y", g.concatenate([past, -new, past], axis=axis))
    plan = client.compile(g)

    for past_size, new_size in [(0, 0), (0, 3), (3, 0), (7, 1), (9, 5)]:
        past = counting(*shape(past_size), dtype=np.float16)
        new = counting(*shape(new_size), dtype=np.float16)
        np.testing.assert_array_equal(
            plan(past=past, new=new)["y"], np.concatenate([past, -new, past], axis), strict=True
        )


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e3m2fn]
)
def test_types_narrower_than_a_byte_are_cut_and_joined_anywhere(client, rng, dtype):
    def results(module, x):
        return {
            "inside_a_byte": x[1:, 2:7],
            "on_a_byte": x[:, 4:],
            "transposed": x.T.reshape(-1),
            "joined": module.concatenate([x[:, :3], x], axis=1),
        }

    g = kw.Graph(dtype, compute=np.float32)
    for name, tensor in results(g, g.input("x", [3, 9])).items():
        g.output(name, tensor)
    x = rng.uniform(-6, 6, (3, 9)).astype(np.float32).astype(dtype)
    outputs = client.compile(g)(x=x)

    for name, expected in results(np, x).items():
        assert outputs[name].dtype == dtype
        np.testing.assert_array_equal(
            outputs[name].astype(np.float32), expected.astype(np.float32), err_msg=name
        )


def test_a_view_of_a_cache_keeps_the_values_from_before_an_append(client):
    g = kw.Graph(np.float32)
    cache = g.input("cache", [1, 4, 2, 8])
    before = cache[:, 2:]
    after = g.cache_append(cache, g.input("row", [1, 1, 2, 8]), 2)[:, 2:]
    g.output("change", after - before)
    plan = client.compile(g)

    old, row = counting(1, 4, 2, 8), np.full((1, 1, 2, 8), -1, np.float32)
    new = old.copy()
    new[:, 2:3] = row
    resident = client.upload(old)
    np.testing.assert_array_equal(plan(cache=resident, row=row)["change"], (new - old)[:, 2:])
    np.testing.assert_array_equal(resident.numpy(), new)
    assert copies(plan) == ["copied: the input is updated before the output's last use"]


def test_nodes_that_no_output_depends_on_do_not_run(client):
    g, x = rows_graph()
    g.exp(x, name="unused")
    g.output("y", -x)
    explanation = client.compile(g).explain()

    (dropped,) = (step for step in explanation.steps if "unused" in step.nodes[0])
    assert dropped.notes == ["dropped: no output depends on it"]
    assert len(explanation.kernels) == 1


@pytest.mark.parametrize("rows", [pytest.param(3, marks=pytest.mark.sanitize), 4100])
def test_concatenate_joins_many_parts_of_any_layout_and_type(client, rng, rows):
    widths = [1024, 3, 5, 2048, 64, 8, 1, 7, 16, 24, 520]
    parts = [rng.standard_normal((rows, width)).astype(np.float16) for width in widths]
    parts[2] = parts[2].astype(np.float32)
    values = {f"x{i}": part for i, part in enumerate(parts)} | {"x4": parts[4].T.copy()}
    g = kw.Graph(np.float16)
    tensors = [g.input_like(name, value) for name, value in values.items()]
    tensors[4] = g.transpose(tensors[4], (1, 0))
    g.output("y", g.concatenate(tensors, axis=1, dtype=np.float16))
    np.testing.assert_array_equal(client.compile(g)(values)["y"], np.concatenate(parts, 1))


def test_concatenating_into_a_narrower_type_rounds_once(client):
    g = kw.Graph(np.float32)
    x = g.input("x", [1])
    g.output("y", g.concatenate([x, -x], dtype=ml_dtypes.float4_e2m1fn))
    # Float16 would round this to 2.5, the tie between 2 and 3.
    y = client.compile(g)(x=np.array([2.5001], np.float32))["y"]
    assert y.astype(np.float32).tolist() == [3, -3]
