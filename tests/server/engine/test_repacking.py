"""Bound weights that are [K, N] are transposed in place, which nothing else may notice."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from support.one_call import BFLOAT16, E4M3, INT4, assert_same_bits

K, N, ROWS = 192, 96, 3
REPACKED = "b is repacked as [N, K]"


def integers(rng, shape, dtype=BFLOAT16):
    """So small that every product here is exact."""
    return rng.integers(-3, 4, shape).astype(dtype)


def wide(array):
    return array.astype(np.float32)


def compiled(client, formula, **examples):
    g = kw.Graph(BFLOAT16)
    tensors = {name: g.input_like(name, example) for name, example in examples.items()}
    g.output("y", formula(g, **tensors), np.float32)
    return client.compile(g)


def product(g, x, w, **tables):
    return g.matmul(x, w, **tables, dtype=np.float32)


@pytest.fixture
def x(rng):
    return integers(rng, (ROWS, K))


@pytest.mark.parametrize("dtype", [BFLOAT16, E4M3, INT4])
def test_weights_can_be_read_and_written_between_calls(client, rng, x, dtype):
    w = integers(rng, (K, N), dtype)
    resident = client.upload(w)
    plan = compiled(client, product, x=x, w=w)
    bound = plan.bind(w=resident)
    for rows in [slice(None), slice(2, 6), slice(100, None)]:
        for _ in range(3):  # A GPU replays the third call.
            assert_array_equal(bound(x=x)["y"], wide(x) @ wide(w))
        assert_array_equal(plan(x=x, w=resident)["y"], wide(x) @ wide(w))
        bound(x=x)
        assert_same_bits(resident.numpy(), w)
        bound(x=x)
        w[rows] = integers(rng, w[rows].shape, dtype)
        resident[rows].write(w[rows])
    assert_array_equal(bound(x=x)["y"], wide(x) @ wide(w))


def test_scales_and_zero_points_follow_their_weights(client, rng, x):
    weights = {
        "w": integers(rng, (K, N), INT4),
        "b_scale": (2.0 ** rng.integers(-2, 2, (3, N))).astype(BFLOAT16),
        "b_zero_point": integers(rng, (3, N), INT4),
    }
    w, scale, zero = (wide(a).repeat(K // len(a), 0) for a in weights.values())
    plan = compiled(client, product, x=x, **weights)
    resident = {name: client.upload(array) for name, array in weights.items()}
    for fixed in [weights.keys(), {"w"}, {"b_scale"}]:
        bound = plan.bind({name: resident[name] for name in fixed})
        y = bound(x=x, **{name: resident[name] for name in weights.keys() - fixed})["y"]
        assert_array_equal(y, wide(x) @ ((w - zero) * scale))
    for name, array in weights.items():
        assert_same_bits(resident[name].numpy(), array)


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        ((K, 4, N // 4), lambda w: w.reshape(K, N)),
        ((2, K // 2, N), lambda w: w.reshape(K, N)),
        ((K * N,), lambda w: w.reshape(K, N)),
        ((K, 3 * N), lambda w: w[:, N : 2 * N]),
        ((2 * K, N), lambda w: w[K // 2 : K // 2 + K]),
        ((2, K, N), lambda w: w[1]),
    ],
)
def test_a_graph_may_take_any_view_of_its_weights(client, rng, x, shape, view):
    w = integers(rng, shape)
    bound = compiled(client, lambda g, x, w: product(g, x, view(w)), x=x, w=w).bind(w=w)
    assert_array_equal(bound(x=x)["y"], wide(x) @ wide(view(w)))


@pytest.mark.parametrize("offset", [0, N, K * N])
def test_two_weights_may_share_a_resident_tensor(client, rng, x, offset):
    flat = integers(rng, 2 * K * N)
    resident = client.upload(flat)
    w, v = (flat[start : start + K * N].reshape(K, N) for start in (0, offset))
    plan = compiled(
        client, lambda g, x, w, v: product(g, x, w) - 2 * product(g, x, v), x=x, w=w, v=v
    )
    views = {"w": resident.view((K, N)), "v": resident.view((K, N), offset=offset)}
    expected = wide(x) @ (wide(w) - 2 * wide(v))
    assert_array_equal(plan.bind(views)(x=x)["y"], expected)
    assert_array_equal(plan.bind(w=views["w"])(x=x, v=views["v"])["y"], expected)
    assert_same_bits(resident.numpy(), flat)


def test_plans_that_want_other_orders_run_at_once(client, rng, x):
    w, z = integers(rng, (K, N)), integers(rng, (ROWS, N))
    resident = client.upload(w)
    forward = compiled(client, product, x=x, w=w).bind(w=resident)
    back = compiled(client, lambda g, x, w: product(g, x, w.T), x=z, w=w).bind(w=resident)
    folded = w.reshape(N, K)
    refolded = compiled(client, product, x=z, w=folded).bind(w=resident.reshape(N, K))
    users = [
        (lambda: forward(x=x)["y"], wide(x) @ wide(w)),
        (lambda: back(x=z)["y"], wide(z) @ wide(w).T),
        (lambda: refolded(x=z)["y"], wide(z) @ wide(folded)),
        (lambda: wide(resident[7:9].numpy()), wide(w[7:9])),
    ]

    def use(run, expected):
        for _ in range(40):
            assert_array_equal(run(), expected)

    with ThreadPoolExecutor(len(users)) as pool:
        list(pool.map(use, *zip(*users, strict=True)))


def test_a_stream_orders_calls_that_write_the_weights(client, rng, x):
    versions = [integers(rng, (K, N)) for _ in range(12)]
    resident = client.allocate((K, N), BFLOAT16)
    bound = compiled(client, product, x=x, w=versions[0]).bind(w=resident)
    g = kw.Graph(BFLOAT16)
    g.output("w", -g.input("negated", [K, N]))
    update = client.compile(g)
    results = []
    with client.stream() as stream:
        for w in versions:
            stream.submit(update, {"negated": -w, "w": resident})
            results.append(stream.submit(bound, {"x": x}))
    for w, result in zip(versions, results, strict=True):
        assert_array_equal(result.result()["y"], wide(x) @ wide(w))


def test_calls_that_run_out_of_time_leave_the_weights_whole(client, rng):
    x, w = integers(rng, (1, 1024)), integers(rng, (1024, 1024))
    resident = client.upload(w)
    plan = compiled(client, product, x=x, w=w)
    bound = plan.bind(w=resident)
    for timeout in np.geomspace(1e-4, 1e-2, 20):
        for runnable, values in [(bound, {"x": x}), (plan, {"x": x, "w": resident})]:
            with contextlib.suppress(kw.Error):
                runnable.run(values, timeout=timeout)
    assert_array_equal(bound(x=x)["y"], wide(x) @ wide(w))
    assert_same_bits(resident.numpy(), w)


def test_experts_are_repacked_too(client, rng, x):
    w, ids = integers(rng, (4, K, N)), rng.integers(0, 4, (ROWS, 2), np.int32)

    def experts(g, x, w, ids):
        return g.grouped_matmul(x[:, None], w, ids, dtype=np.float32)

    y = compiled(client, experts, x=x, w=w, ids=ids).bind(w=w)(x=x, ids=ids)["y"]
    assert_array_equal(y, np.einsum("tk,tskn->tsn", wide(x), wide(w)[ids]))


def test_a_saved_model_gets_the_kernel_of_the_best_layout(client, start_server, rng, x, tmp_path):
    w = integers(rng, (K, N))
    compiled(client, product, x=x, w=w).save(tmp_path / "linear", {"w": w})
    best = compiled(client, lambda g, x, w: product(g, x, w.T), x=x, w=w.T.copy())
    model = start_server(f"--model_dir={tmp_path}").connect().model("linear")
    assert model.explain().kernels == best.explain().kernels
    assert REPACKED in str(model.explain())
    assert_array_equal(model(x=x)["y"], wide(x) @ wide(w))


@pytest.mark.parametrize("dtype", [BFLOAT16, INT4])
def test_repacking_takes_no_room_beside_the_weights(start_server, rng, dtype):
    client = start_server(f"--max_memory_bytes={72 << 20}").connect()
    k, n = 4608, 4096 if dtype == BFLOAT16 else 8192
    block = integers(rng, (k // 8, n // 8), dtype)
    w, x = np.tile(block, (8, 8)), integers(rng, (1, k))
    w[::7] = w[1]
    resident = client.upload(w)
    y = compiled(client, product, x=x, w=w).bind(w=resident)(x=x)["y"]
    assert_array_equal(y, np.tile(wide(x) @ wide(w[:, : n // 8]), 8))
    assert_same_bits(resident[-64:].numpy(), w[-64:])
