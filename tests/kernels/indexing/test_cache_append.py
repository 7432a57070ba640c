"""Appending to a resident cache."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference import indexing as reference
from reference.quantization import quantize
from support.one_call import BFLOAT16, E4M3, E5M2, WIDE_FLOATS, assert_same_bits, random_codes

BATCH, NEW, HEADS, CAPACITY, PAGE_SIZE, PAGES = 4, 5, 3, 12, 3, 20
POSITIONS = np.int32([0, 7, 2, 4])
LENGTHS = np.int64([2, 5, 0, 3])
OFFSETS = np.int32([0, 2, 7, 7, 10])


def append(client, cache, values, positions, offsets=None, multiplier=None, **optional):
    """Writes to the resident `cache`. The optional operands are arrays or None."""
    inputs = {"cache": cache, "values": values, "positions": positions, "offsets": offsets}
    inputs = {name: x for name, x in (inputs | optional).items() if x is not None}
    graph = kw.Graph()
    tensors = {name: graph.input_like(name, x) for name, x in inputs.items()}
    if offsets is not None:
        tensors["values"].ragged(tensors.pop("offsets"), multiplier)
    graph.cache_append(**tensors)
    client.compile(graph)(inputs)


def make_cache(rng, paged, head_dim, dtype):
    """A cache of arbitrary bits, and its page table."""
    if not paged:
        return random_codes(rng, (BATCH, CAPACITY, HEADS, head_dim), dtype), None
    table = rng.permutation(PAGES)[: BATCH * CAPACITY // PAGE_SIZE].reshape(BATCH, -1)
    return random_codes(rng, (PAGES, PAGE_SIZE, HEADS, head_dim), dtype), table.astype(np.int32)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("form", ["whole", "lengths", "ragged", "ragged by elements"])
def test_only_the_new_rows_change(client, rng, paged, form):
    pairs = [*zip(WIDE_FLOATS, WIDE_FLOATS, strict=True), (np.float32, BFLOAT16)]
    for (dtype, cache_type), head_dim in zip(pairs, [32, 13, 128, 8, 20], strict=True):
        before, page_table = make_cache(rng, paged, head_dim, cache_type)
        values = rng.standard_normal((BATCH, NEW, HEADS, head_dim)).astype(dtype)
        sequences = (
            values if form == "whole" else [v[:n] for v, n in zip(values, LENGTHS, strict=True)]
        )
        operands = {"lengths": LENGTHS} if form == "lengths" else {}
        if form.startswith("ragged"):
            values = np.concatenate(
                [*sequences, values[0]]
            )  # Rows past the last offset are unused.
            by_elements = {"offsets": OFFSETS * HEADS * head_dim, "multiplier": 1}
            operands = {"offsets": OFFSETS} if form == "ragged" else by_elements

        cache = client.upload(before)
        append(client, cache, values, POSITIONS, page_table=page_table, **operands)
        expected = reference.cache_append(
            before, [s.astype(cache_type) for s in sequences], POSITIONS, page_table
        )
        assert_same_bits(cache.numpy(), expected, f"from {values.dtype}, head_dim {head_dim}")


def test_one_position_serves_a_heads_first_cache(client, rng):
    before = random_codes(rng, (BATCH, HEADS, CAPACITY, 16), np.float16)
    values = rng.standard_normal((BATCH, 1, HEADS, 16)).astype(np.float16)
    cache = client.upload(before)
    append(client, cache.transpose(0, 2, 1, 3), values, np.int64([CAPACITY - 1]))
    before[:, :, -1] = values[:, 0]
    assert_same_bits(cache.numpy(), before)


@pytest.mark.parametrize("cache_type", [E4M3, E5M2])
@pytest.mark.parametrize(("scales", "head_dim"), [(1, 64), (HEADS, 20)])
def test_a_scaled_cache_saturates(client, rng, cache_type, scales, head_dim):
    before, page_table = make_cache(rng, True, head_dim, cache_type)
    shape = BATCH, NEW, HEADS, head_dim
    values = (rng.standard_normal(shape) * rng.choice([1, 1e4], shape)).astype(BFLOAT16)
    scale = rng.uniform(0.05, 0.3, scales).astype(np.float32)
    cache = client.upload(before)
    append(client, cache, values, POSITIONS, page_table=page_table, scale=scale)
    rows = quantize(values, scale, None, cache_type, axis=2)
    assert_same_bits(cache.numpy(), reference.cache_append(before, rows, POSITIONS, page_table))


@pytest.mark.parametrize(("cache_type", "largest"), [(E4M3, 448), (E5M2, 57344)])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16, np.float64])
@pytest.mark.parametrize("head_dim", [5, 16])
def test_an_fp8_cache_saturates_without_a_scale_too(client, cache_type, largest, dtype, head_dim):
    given = [largest * 470 / 448, -1e9, np.inf, 1.5, np.nan]
    stored = [largest, -largest, largest, 1.5, np.nan]
    cache = client.allocate([1, 1, 1, head_dim], cache_type)
    append(client, cache, np.resize(given, cache.shape).astype(dtype), np.int32([0]))
    np.testing.assert_array_equal(cache.numpy().astype(np.float32), np.resize(stored, cache.shape))


def test_a_matmul_after_an_empty_append_waits_for_its_inline_weights(client, rng):
    """The append launches nothing, so it is no kernel that the matmul may overlap."""
    g = kw.Graph("float16")
    values = g.input("values", [1, g.dim("rows", 4), 1, 8])
    cache = g.input("cache", [1, 4, 1, 8])
    g.cache_append(cache, values, g.input("positions", [1], "int32"))
    g.output("y", g.input("x", [1, 256]) @ g.input("w", [96, 256]).T)
    plan = client.compile(g).bind(cache=client.allocate([1, 4, 1, 8], "float16"))
    fixed = {"values": np.zeros((1, 0, 1, 8), np.float16), "positions": np.int32([0])}
    for _ in range(50):
        x, w = (rng.integers(-2, 3, (rows, 256)).astype(np.float16) for rows in (1, 96))
        assert_same_bits(plan(x=x, w=w, **fixed)["y"], x @ w.T)


def test_what_is_not_used_is_not_checked(client, rng):
    before, _ = make_cache(rng, True, 8, np.float32)
    values = rng.standard_normal((2, NEW, HEADS, 8), np.float32)
    page_table = np.int32([[-1, 6, -1], [-1, -1, -1]])
    cache = client.upload(before)
    append(
        client, cache, values, np.int32([4, -1]), lengths=np.int32([2, 0]), page_table=page_table
    )
    before[6, 1:] = values[0, :2]
    assert_same_bits(cache.numpy(), before)


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ({"positions": np.int32([8])}, "position 8 .* 0 to 7"),
        ({"positions": np.int32([-1])}, "position -1 .* 0 to 7"),
        ({"positions": np.int64([2**63 - 1])}, "position 9223372036854775807"),
        ({"lengths": np.int32([6])}, "length 6 .* 0 to 5"),
        ({"lengths": np.int64([-1])}, "length -1 .* 0 to 5"),
        ({"page_table": np.int32([[1]])}, "page number 1 .* 0 to 0"),
        ({"page_table": np.int32([[-1]])}, "page number -1 .* 0 to 0"),
        ({"page_table": np.int32([[0]]), "positions": np.int32([12])}, "position 12 .* 0 to 7"),
        ({"offsets": np.int32([0, 6])}, "offset 6 .* 0 to 5"),
        ({"offsets": np.int32([0, -1])}, "offset -1 .* 0 to 5"),
        ({"offsets": np.int32([5, 5])}, "offset 5 .* 0 to 0"),
        ({"offsets": np.int64([0, 2**62])}, "offset 4611686018427387904"),
        ({"offsets": np.int64([-(2**63), 2**63 - 1])}, "offset -9223372036854775808"),
        ({"lengths": np.int64([-(2**63)])}, "length -9223372036854775808"),
        ({"page_table": np.int32([[2**31 - 1]])}, "page number 2147483647"),
        ({"offsets": np.int32([0, 7]), "multiplier": 1}, "offset 7 .* 0 to 0"),
    ],
)
def test_a_bad_index_fails_the_call_and_writes_nothing(client, rng, operands, message):
    before = random_codes(rng, (3, CAPACITY, HEADS, 8), np.float32)
    values = rng.standard_normal((1, NEW, HEADS, 8), np.float32)
    storage = client.upload(before)
    operands = {"positions": np.int32([0])} | operands
    with pytest.raises(kw.Error, match=message) as error:
        append(client, storage[1:2], values[0] if "offsets" in operands else values, **operands)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert_same_bits(storage.numpy(), before)


def test_offsets_that_decrease_fail_the_call(client, rng):
    cache = client.allocate((BATCH, CAPACITY, HEADS, 8), np.float32)
    values = rng.standard_normal((NEW, HEADS, 8), np.float32)
    with pytest.raises(kw.Error, match=r"offset 1 .* 4 to 5"):
        append(client, cache, values, POSITIONS, offsets=np.int32([0, 4, 1, 5, 5]))


@pytest.mark.large
def test_a_pool_of_more_than_2_to_the_32_elements(client, rng):
    pages = 2**18 + 2
    values = rng.standard_normal((1, 16, 8, 128)).astype(E4M3)
    with client.allocate((pages, 16, 8, 128), E4M3) as cache:
        append(client, cache, values, np.int32([0]), page_table=np.int32([[pages - 1]]))
        assert_same_bits(cache[-1:].numpy(), values)
        graph = kw.Graph(E4M3)
        graph.output(
            "y", graph.gather(graph.input_like("pool", cache), graph.input("page", [1], np.int32))
        )
        assert_same_bits(client.compile(graph)(pool=cache, page=np.int32([pages - 1]))["y"], values)


@pytest.mark.parametrize("heads", [1, 3])
def test_many_rows_of_single_elements(client, rng, heads):
    expected = rng.standard_normal((3, 64, heads, 1), np.float32)
    values = rng.standard_normal((3, 43, heads, 1)).astype(BFLOAT16)
    positions, lengths = np.int32([0, 8, 21]), np.int32([40, 19, 43])
    cache = client.upload(expected)
    append(client, cache, values, positions, lengths=lengths)
    for rows, new, start, length in zip(expected, values, positions, lengths, strict=True):
        rows[start : start + length] = new[:length]
    assert_same_bits(cache.numpy(), expected)
