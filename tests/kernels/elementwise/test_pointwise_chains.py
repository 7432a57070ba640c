"""Fused chains of pointwise nodes, and the layouts that pointwise kernels read and write."""

import numpy as np
import pytest

import kernelwire as kw
from reference import pointwise as reference
from reference.accuracy import assert_accurate
from support.one_call import ALL_TYPES, BFLOAT16, E4M3, INT4, assert_same_bits, call, random_codes

TYPES = [np.float32, np.float16, BFLOAT16]


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype)


def small_integers(rng, shape, dtype):
    """Sums and products of a few of these are exact in every type of 16 bits or more."""
    return rng.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_bias_and_gelu_are_one_kernel(client, device, rng, dtype):
    x, bias = normal(rng, (67, 1032), dtype), normal(rng, 1032, dtype)
    result = call(client, lambda g, x, bias: g.gelu(x + bias), x, bias, dtype=dtype)
    assert result.kernels == ["vector_pointwise" if device == "cuda" else "pointwise"]
    expected = reference.gelu(x.astype(np.float64) + bias.astype(np.float64))
    assert_accurate(
        result.y,
        expected,
        reference.gelu((x + bias).astype(np.float64)).astype(dtype),
        label=result,
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_swiglu_reads_the_halves_of_a_row_in_place(client, rng, dtype):
    x = normal(rng, (33, 2 * 520), dtype)
    result = call(client, lambda g, x: g.swish(x[:, :520]) * x[:, 520:], x, dtype=dtype)
    assert len(result.kernels) == 1
    gate, up = np.split(x.astype(np.float64), 2, axis=1)
    baseline = reference.swish(gate).astype(dtype) * x[:, 520:]
    assert_accurate(result.y, reference.swish(gate) * up, baseline, label=result)


def test_explain_does_not_list_the_copy_kernel_as_a_candidate(client):
    graph = kw.Graph()
    graph.output("y", -graph.input("x", [8]))
    assert client.compile(graph).explain().steps[0].notes == []


def test_a_longest_chain_keeps_many_results_at_once(client, rng):
    def formula(a, b, c):
        for _ in range(7):
            a, b = b, a - b
            b = c - b
        return (a + b) * a

    inputs = [small_integers(rng, 3000, np.float32) for _ in range(3)]
    result = call(client, lambda g, *xs: formula(*xs), *inputs)
    assert len(result.kernels) == 1
    np.testing.assert_array_equal(result.y, formula(*inputs), str(result))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, E4M3, np.int8, np.bool_])
def test_a_cast_inside_a_chain_rounds(client, rng, dtype):
    x = normal(rng, 1000, np.float32)
    compute = {"compute": np.float32, "dtype": np.float32}
    result = call(client, lambda g, x: g.pointwise("sub", (x * 4).astype(dtype), x, **compute), x)
    assert len(result.kernels) == 1
    assert_same_bits(result.y, (x * 4).astype(dtype).astype(np.float32) - x, result, inputs=x)


def test_an_integer_inside_a_chain_wraps_in_its_own_type(client):
    a = np.array([100, -100, 5], np.int8)
    assert call(client, lambda g, a: g.pointwise("div", a + a, a), a).y.tolist() == [0, 0, 2]


@pytest.mark.parametrize("dtype", [*TYPES, np.float64])
def test_a_comparison_feeds_a_selection(client, rng, dtype):
    a, b = small_integers(rng, (5, 300), dtype), small_integers(rng, 300, dtype)
    result = call(client, lambda g, a, b: g.select(a > b, a * b, -3.0), a, b, dtype=dtype)
    np.testing.assert_array_equal(result.y, np.where(a > b, a * b, dtype(-3)), str(result))


def test_a_run_time_scalar_is_read_in_each_call(client, rng):
    graph = kw.Graph(BFLOAT16)
    graph.output("y", graph.input("x", [graph.dim("n", 99), 24]) * graph.scalar("s", 2.0))
    plan = client.compile(graph)
    for rows, scalar in [(99, 3.0), (1, -0.5), (0, 1.0)]:
        x = small_integers(rng, (rows, 24), BFLOAT16)
        assert_same_bits(plan(x=x, s=scalar)["y"], x * BFLOAT16(scalar), rows)


def random_view(client, rng, array):
    """A resident view that equals `array`, with shuffled, padded and stepped dimensions."""
    order = rng.permutation(array.ndim) if rng.random() < 0.4 else np.arange(array.ndim)
    begins = rng.choice([0, 0, 1, 8], array.ndim) * (np.array(array.shape)[order] > 4)
    steps = rng.choice([1, 1, 1, 2], array.ndim)
    window = tuple(
        slice(int(begin), None, int(step)) for begin, step in zip(begins, steps, strict=True)
    )
    storage = random_codes(rng, begins + steps * np.array(array.shape)[order], array.dtype)
    storage[window] = array.transpose(order)
    return client.upload(storage)[window].transpose(np.argsort(order).tolist())


@pytest.mark.parametrize("seed", range(4))
def test_random_broadcasts_strides_and_types(client, rng, seed):
    for _ in range(25):
        outer = rng.integers(1, 5, rng.integers(0, 6)).tolist()
        shape = [*outer, int(rng.choice([1, 3, 8, 16, 37, 64, 530 if len(outer) < 3 else 12]))]
        choices = [*TYPES, np.float64] if seed == 0 else TYPES if seed == 1 else TYPES[1:]
        types = [choices[i] for i in rng.integers(0, len(choices), 4)]
        shapes = [shape] + [
            [n if rng.random() < 0.7 else 1 for n in shape[rng.integers(len(shape)) :]]
            for _ in range(2)
        ]
        a, b, c = (small_integers(rng, s, t) for s, t in zip(shapes, types, strict=False))
        views = [random_view(client, rng, x) for x in (a, b, c)]
        strides = random_view(client, rng, a).strides if rng.random() < 0.4 else None

        result = call(
            client,
            lambda g, a, b, c, t=types[3]: g.pointwise("add", a * b, c, dtype=t),
            *views,
            strides=strides,
        )
        expected = a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)
        label = f"{views} to {types[3]} with strides {strides}; {result}"
        np.testing.assert_array_equal(result.y.astype(np.float64), expected, label)


@pytest.mark.parametrize("dtype", ALL_TYPES)
@pytest.mark.parametrize("shape", [(3, 70, 131), (3, 40, 136)], ids=str)
def test_copies_keep_every_bit(client, rng, dtype, shape):
    x = random_codes(rng, shape, dtype)
    for permutation in [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 0, 2)]:
        result = call(
            client, lambda g, x, p=permutation: g.identity(x.transpose(p), dtype=dtype), x
        )
        assert_same_bits(result.y, x.transpose(permutation), f"{permutation}; {result}")
    wide = random_codes(rng, (5, 64), dtype)
    for columns in [np.s_[16:48], np.s_[8:40], np.s_[4:36], np.s_[2:34], np.s_[1:33], np.s_[::2]]:
        result = call(client, lambda g, x, c=columns: g.identity(x[:, c], dtype=dtype), wide)
        assert_same_bits(result.y, wide[:, columns], f"{columns}; {result}")


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_a_strided_output_leaves_its_gaps_alone(client, rng, dtype):
    x, before = small_integers(rng, (6, 21), dtype), random_codes(rng, (6, 32), dtype)
    storage = client.upload(before)
    graph = kw.Graph(dtype)
    graph.output("y", -graph.input_like("x", x), strides=[32, 1])
    client.compile(graph)(x=x, y=storage[:, :21])
    before[:, :21] = -x
    assert_same_bits(storage.numpy(), before)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float16, INT4])
def test_iota_counts_to_the_size_of_the_call(client, dtype):
    graph = kw.Graph()
    graph.output("y", graph.iota(graph.dim("n", 2000), dtype=dtype), strides=[1])
    plan = client.compile(graph)
    for size in [2000, 7, 0]:
        assert_same_bits(plan.run({}, dim_sizes={"n": size})["y"], np.arange(size).astype(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(4099, 8200), (2**17 + 1, 381)])
def test_threads_that_do_several_rounds(client, rng, rows, columns):
    """Only 2^25 elements or more get them. The input repeats every 61 rows, as must the result."""
    block, bias = (
        small_integers(rng, (61, columns), BFLOAT16),
        small_integers(rng, columns, BFLOAT16),
    )
    sources = np.arange(rows, dtype=np.int32) % 61

    def formula(graph, block, sources, bias):
        x = block[sources]
        return (x + bias) * (x - bias)

    result = call(client, formula, block, sources, bias, dtype=BFLOAT16)
    assert_same_bits(result.y, ((block + bias) * (block - bias))[sources], result)


@pytest.mark.large
def test_offsets_beyond_32_bits(client):
    rows, columns = 5, 2**30
    graph = kw.Graph(np.float16)
    values = graph.input("values", [rows, 1])
    graph.output("y", graph.broadcast(values, [rows, columns]) + 1)
    with client.allocate([rows, columns], np.float16) as y:
        client.compile(graph)(values=np.arange(rows, dtype=np.float16)[:, None], y=y)
        assert [y[row, -1:].numpy().item() for row in range(rows)] == [1, 2, 3, 4, 5]
