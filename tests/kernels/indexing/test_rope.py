"""Rotary position embedding."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference import indexing as reference
from reference.accuracy import assert_accurate
from support.one_call import BFLOAT16, WIDE_FLOATS, assert_same_bits, call


def tables(rng, shape, dtype):
    angles = rng.uniform(-np.pi, np.pi, shape)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def check(client, x, cos, sin, positions, interleaved, view=lambda x: x):
    def formula(graph, x, cos, sin, positions):
        return graph.rope(
            view(x), cos, sin, positions=positions, interleaved=interleaved, dtype=x.dtype
        )

    result = call(client, formula, x, cos, sin, positions, dtype=x.dtype)
    operands = view(x), cos, sin, positions
    expected = reference.rope(*operands, interleaved=interleaved)
    baseline = reference.rope(*operands, interleaved=interleaved, dtype=x.dtype)
    assert result.kernels == ["rope"]
    assert_accurate(result.y, expected, baseline, label=f"tables {cos.dtype} {cos.shape}")
    rotated = 2 * cos.shape[-1]
    assert_same_bits(result.y[..., rotated:], view(x)[..., rotated:])


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_whole_and_partial_heads(client, rng, dtype, interleaved):
    for head_dim, pairs, table_type in [
        (128, 64, np.float32),
        (80, 16, dtype),
        (40, 20, dtype),
        (11, 3, dtype),
    ]:
        x = rng.standard_normal((2, 9, 3, head_dim)).astype(dtype)
        positions = rng.integers(0, 30, (2, 9), np.int32)
        check(client, x, *tables(rng, (30, pairs), table_type), positions, interleaved)


@pytest.mark.parametrize(
    ("tokens", "table_shape", "position_shape"),
    [
        ((2, 5), (2, 5, 8), None),
        ((2, 5), (5, 8), None),
        ((2, 5), (2, 1, 8), None),
        ((2, 5), (1, 5, 8), None),
        ((2, 5), (1, 8), None),
        ((7,), (7, 8), None),
        ((2, 5), (12, 8), (5,)),
        ((2, 5), (12, 8), (2, 1)),
        ((7,), (12, 8), (7,)),
        ((7,), (12, 8), (1,)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_tables_and_positions_broadcast(client, rng, tokens, table_shape, position_shape, dtype):
    x = rng.standard_normal((*tokens, 4, 16)).astype(dtype)
    positions = position_shape and rng.integers(0, 12, position_shape, np.int32)
    check(client, x, *tables(rng, table_shape, np.float32), positions, interleaved=False)


@pytest.mark.parametrize("view", [np.s_[:, :, 2:5], np.s_[..., 1:33], np.s_[..., ::2]])
def test_a_view_is_read_in_place(client, rng, view):
    x = rng.standard_normal((2, 3, 6, 64)).astype(BFLOAT16)
    check(client, x, *tables(rng, (3, 16), np.float32), None, False, lambda x: x[view])


@pytest.mark.parametrize("position", [-1, 12, 2**40, 2**63 - 1, -(2**63)])
def test_a_bad_position_fails_the_call(client, rng, position):
    x = rng.standard_normal((2, 4, 16), np.float32)
    with pytest.raises(kw.Error, match=f"position {position} .* 0 to 11") as error:
        check(client, x, *tables(rng, (12, 8), np.float32), np.array([11, position]), False)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
