"""Gather, against NumPy's take."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from support.one_call import ALL_TYPES, BFLOAT16, assert_same_bits, call, random_codes


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_rows_of_every_type_and_width(client, rng, dtype):
    for width, index_type in [(576, np.int32), (6, np.int64), (7, np.int32)]:
        table = random_codes(rng, (50, width), dtype)
        ids = rng.integers(0, 50, (3, 11)).astype(index_type)
        result = call(client, lambda g, table, ids: g.gather(table, ids, dtype=dtype), table, ids)
        assert_same_bits(result.y, table[ids], f"width {width}; {result}")


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("index_shape", [(1,), (8,), (2, 3, 4)])
def test_any_axis_and_strides(client, rng, axis, index_shape):
    contiguous = random_codes(rng, (4, 6, 8), np.float32)
    indices = rng.integers(-4, 4, index_shape[::-1]).T
    for data in [contiguous, np.asfortranarray(contiguous)]:
        result = call(
            client, lambda g, *xs: g.gather(*xs, axis=axis, wrap_negative=True), data, indices
        )
        assert len(result.kernels) == 1
        assert_same_bits(result.y, np.take(data, indices, axis), f"strides {data.strides}")


def test_the_output_may_have_another_type(client, rng):
    table, ids = rng.standard_normal((9, 16)).astype(BFLOAT16), np.int32([8, 0, 8])
    result = call(client, lambda g, *xs: g.gather(*xs, dtype=np.float32), table, ids)
    assert_same_bits(result.y, table[ids].astype(np.float32), result)


@pytest.mark.parametrize(
    ("index", "wrap_negative", "expected"),
    [
        (10, False, "0 to 9"),
        (-1, False, "0 to 9"),
        (-11, True, "-10 to 9"),
        (2**32, False, "0 to 9"),
        (-(2**63), True, "-10 to 9"),
    ],
)
def test_a_bad_index_fails_only_its_call(client, rng, index, wrap_negative, expected):
    table = rng.standard_normal((10, 8), np.float32)
    graph = kw.Graph()
    operands = graph.input_like("table", table), graph.input("ids", [2], np.int64)
    graph.output("y", graph.gather(*operands, wrap_negative=wrap_negative, name="embed"))
    plan = client.compile(graph)
    with pytest.raises(kw.Error, match=f'"embed": index {index} .* {expected}') as error:
        plan(table=table, ids=np.array([3, index]))
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert_same_bits(plan(table=table, ids=np.array([3, 9]))["y"], table[[3, 9]])


@pytest.mark.parametrize("width", [384, 1024])
def test_a_gather_so_large_that_a_thread_takes_several_words(client, rng, width):
    table = random_codes(rng, (50, width), np.float16)
    ids = rng.integers(0, 50, (1 << 22) // width + 3)
    assert_same_bits(call(client, lambda g, x, i: g.gather(x, i), table, ids).y, table[ids])
