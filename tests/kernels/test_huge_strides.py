"""Every kernel on views that reach past 2^31 bytes, 2^31 elements and 2^32 elements.

Each operand and the output in turn is spread out along each of its axes, and the result must be the
one that compact operands give.
"""

import numpy as np
import pytest

import kernelwire as kw
from support.one_call import E4M3

HALF = np.float16
SPANS = [2**30 + 128, 2**31 + 128, 2**32 + 128]
POOL_ELEMENTS = SPANS[-1] + 2**25


def attention(head_dim, queries, dtype=HALF, cache=HALF, keys=70, **options):
    shapes = [(2, queries, 4, head_dim), (2, keys, 2, head_dim), (2, keys, 2, head_dim)]
    operands = list(zip(shapes, [dtype, cache, cache], strict=True))
    return operands, lambda g, q, k, v: g.attention(q, k, v, causal=True, **options)


def paged(queries):
    def formula(g, q, k, v):
        table = g.iota(4).reshape(2, 2)
        return g.attention(q, k, v, page_table=table, kv_lens=g.iota(2) + 20)

    return halves((2, queries, 4, 64), (4, 16, 2, 64), (4, 16, 2, 64)), formula


def halves(*shapes):
    return [(shape, HALF) for shape in shapes]


def linear(rows, formula, weights=HALF):
    return [((rows, 64), HALF), ((256, 64), weights), ((rows, 256), HALF)], formula


def append(g, cache, values):
    return g.cache_append(cache, values, g.iota(2)) * 1.0


CASES = {
    "matmul": (halves((3, 64), (64, 64)), lambda g, a, b: a @ b),
    "batched matmul": (halves((2, 40, 64), (2, 64, 24)), lambda g, a, b: a @ b),
    "one row": (halves((1, 64), (64, 3)), lambda g, a, b: a @ b),
    "float32 matmul": ([((3, 64), np.float32), ((64, 8), np.float32)], lambda g, a, b: a @ b),
    "fp8 matmul": ([((32, 64), E4M3), ((16, 64), E4M3)], lambda g, a, b: a @ b.T),
    "quantized matmul": ([((3, 64), HALF), ((64, 16), E4M3)], lambda g, a, b: a @ b),
    "skinny": linear(3, lambda g, x, w, r: g.rms_norm(x) @ w.T + r),
    "skinny fp8": linear(3, lambda g, x, w, r: x @ w.T + r, E4M3),
    "swap_ab": linear(40, lambda g, x, w, r: x @ w.T + r, E4M3),
    "dequantize": ([((40, 64), HALF), ((64, 16), E4M3)], lambda g, a, b: a @ b),
    "tiled": linear(40, lambda g, x, w, r: x @ w.T + r),
    "decode": attention(64, 2),
    "fp8 decode": attention(64, 2, cache=E4M3),
    "prefill": attention(64, 40),
    "fp8 prefill": attention(64, 40, E4M3, E4M3),
    "portable": attention(64, 40, cache=E4M3),
    "mem_efficient": attention(320, 3),
    "math": attention(8, 3, backend="math"),
    "paged decode": paged(1),
    "paged prefill": paged(40),
    "mask": (
        halves((2, 40, 2, 64), (2, 2, 40, 40)),
        lambda g, q, mask: g.attention(q, q, q, mask=mask),
    ),
    "pointwise": (halves((3, 2, 64), (3, 1, 64)), lambda g, x, y: g.gelu(x) * y),
    "copy": (halves((3, 2, 64)), lambda g, x: x.transpose(2, 0, 1)),
    "concatenate": (halves((3, 64), (2, 64)), lambda g, x, y: g.concatenate([x, y])),
    "norm": (halves((3, 2, 64), (64,)), lambda g, x, scale: g.layer_norm(x, scale)),
    "softmax": (halves((3, 2, 64)), lambda g, x: g.softmax(x, 0)),
    "reduce": (halves((3, 2, 64)), lambda g, x: g.reduce("sum", x, [0, 2])),
    "cumsum": (halves((3, 70)), lambda g, x: g.cumsum(x, 1)),
    "sample": (halves((3, 64)), lambda g, x: g.sample(x, top_k=5, temperature=1.0, seed=1) * 1.0),
    "gather": (halves((3, 2, 64)), lambda g, x: x[2 - g.iota(3)]),
    "rope": (halves((2, 3, 2, 64), (2, 3, 32), (2, 3, 32)), lambda g, *inputs: g.rope(*inputs)),
    "cache_append": (halves((2, 4, 2, 64), (2, 3, 2, 64)), append),
    "quantize": (halves((3, 64)), lambda g, x: g.dequantize(g.quantize(x, 0.5, dtype="int8"), 0.5)),
}


def run(client, formula, inputs, output=None):
    g = kw.Graph(HALF)
    values = {f"x{i}": value for i, value in enumerate(inputs)}
    g.output("y", formula(g, *(g.input_like(name, x) for name, x in values.items())), HALF)
    if output is None:
        return client.compile(g)(values)["y"]
    client.compile(g)(values | {"y": output})
    return copy(client, output)


def copy(client, source, target=None):
    """By a kernel, which touches the elements alone."""
    g = kw.Graph(source.dtype)
    g.output("y", g.pointwise("identity", g.input_like("x", source), dtype=source.dtype))
    return client.compile(g)({"x": source} | ({} if target is None else {"y": target})).get("y")


def spread_views(pool, shape):
    """Views of that shape with one long stride each, and a compact one at the pool's end."""
    compact = [stride // pool.dtype.itemsize for stride in np.empty(shape, pool.dtype).strides]
    yield pool.view(shape, compact, SPANS[-1])
    for axis in np.flatnonzero(np.array(shape) > 1):
        for span in SPANS:
            strides = list(compact)
            strides[axis] = -(-span // (shape[axis] - 1) // 2**14) * 2**14 + 64
            yield pool.view(shape, strides, 0)


@pytest.mark.large
@pytest.mark.timeout(900)
def test_every_kernel_takes_huge_strides_and_offsets(start_server, rng):
    server = start_server(f"--max_memory_bytes={8 * POOL_ELEMENTS}")
    client = server.connect()
    pools = {t: client.allocate([POOL_ELEMENTS], t) for t in (HALF, E4M3, np.float32)}

    def check(y, expected, label):
        np.testing.assert_allclose(y, expected, rtol=4e-3, atol=4e-3, err_msg=label)

    for name, (operands, formula) in CASES.items():
        arrays = [rng.standard_normal(shape).astype(dtype) for shape, dtype in operands]
        inputs = [client.upload(array) for array in arrays]
        expected = run(client, formula, inputs)
        for i, (shape, dtype) in enumerate(operands):
            for view in spread_views(pools[dtype], shape):
                copy(client, arrays[i], view)
                y = run(client, formula, [*inputs[:i], view, *inputs[i + 1 :]])
                check(y, expected, f"{name}: operand {i} with strides {view.strides}")
        for view in spread_views(pools[HALF], expected.shape):
            y = run(client, formula, inputs, view)
            check(y, expected, f"{name}: the output with strides {view.strides}")
    assert "a slow kernel" not in server.log()
