"""Every instantiation of every CUDA kernel, with as little work as takes it round its rings.

Racecheck's time goes by the blocks of keys that pass through shared memory. So most sequences here
are there only to be counted, and what does not depend on the type is done in one type. The calls
choose their kernels by shape, so that one server runs them all.
"""

import numpy as np
import pytest

from support.attention_inputs import BFLOAT16, FP8S, HALVES, normal, offsets_of, paged, qkv, ragged
from support.attention_kernels import HOPPER, MATH, MEM_EFFICIENT, PORTABLE, Kernel, check_fp8

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]

MULTIPROCESSORS = 132  # The most that an sm_90 GPU has.


def shared_pages(rng, batch, rows, keys, head_dim, dtype, page_size):
    """Returns q, k, v and a table that gives every sequence the same pages."""
    _, k, v = qkv(rng, 1, keys, batch=1, heads=(1, 1), head_dims=(head_dim,) * 2, dtype=dtype)
    k, v, table = paged(rng, k, v, [keys], page_size)
    return normal(rng, (batch, rows, 1, head_dim), dtype), k, v, table.repeat(batch, 0)


def score_changes(rng, rows, keys):
    mask = rng.random((rows, keys)) < 0.8
    return {"mask": mask, "softcap": 5.0, "dropout": 0.25, "training": True, "seed": 0}


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("general", [False, True])
def test_hopper_with_more_tiles_than_blocks(hopper_client, rng, head_dim, general):
    batch = MULTIPROCESSORS + 4
    q, k, v, table = shared_pages(rng, batch, 70, 544, head_dim, np.float16, page_size=16)
    lengths = np.full(batch, 9, np.int32)
    lengths[[0, 1, -1]] = 530, 0, 530
    options = score_changes(rng, 70, 544) if general else {}
    Kernel(HOPPER, hopper_client).check(q, k, v, kv_lens=lengths, page_table=table, **options)


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("general", [False, True])
def test_hopper_with_ragged_sequences(hopper_client, rng, head_dim, general):
    q_lens, kv_lens = [200, 0, 5], [300, 7, 0]
    q, k, v = qkv(rng, 200, 300, batch=3, heads=(1, 1), head_dims=(head_dim,) * 2, dtype=BFLOAT16)
    Kernel(HOPPER, hopper_client).check(
        ragged(q, q_lens),
        ragged(k, kv_lens),
        ragged(v, kv_lens),
        q_ragged_offsets=offsets_of(q_lens),
        kv_ragged_offsets=offsets_of(kv_lens),
        causal=True,
        **(score_changes(rng, 200, 300) if general else {}),
    )


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, np.float16), (256, BFLOAT16)])
def test_hopper_in_fp8(prefill_client, rng, head_dim, dtype):
    batch = MULTIPROCESSORS // 7 + 1
    q, k, v = qkv(
        rng, 10, 1100, batch=batch, heads=(7, 1), head_dims=(head_dim,) * 2, dtype=FP8S[0]
    )
    lengths = np.int32([1100] + [40] * (batch - 1))
    check_fp8(prefill_client, q, k, v, dtype, kv_lens=lengths)


# The head_dim, the type of the cache, and the keys in a block.
DECODE_TILINGS = [(64, None, 128), (128, None, 64), (256, None, 32), (128, FP8S[0], 128)]


@pytest.mark.parametrize(("head_dim", "cache_type", "block"), DECODE_TILINGS)
def test_decode_in_one_split(decode_kernel, rng, head_dim, cache_type, block):
    heads, keys = MULTIPROCESSORS // 2 + 1, 2 * block + 5
    q, k, v = qkv(rng, 1, keys, heads=(heads, heads), head_dims=(head_dim,) * 2)
    k, v = (x.astype(cache_type or q.dtype) for x in (k, v))
    decode_kernel.check(q, k, v, kv_lens=np.int32([keys, 3]))


@pytest.mark.parametrize(("head_dim", "cache_type", "block"), DECODE_TILINGS)
def test_decode_in_many_splits(decode_kernel, rng, head_dim, cache_type, block):
    lengths = np.int32([16 * block + 5, 0])
    q, k, v = qkv(rng, 3, lengths[0], heads=(4, 1), head_dims=(head_dim,) * 2, dtype=BFLOAT16)
    k, v, table = paged(rng, *(x.astype(cache_type or q.dtype) for x in (k, v)), lengths, 16)
    decode_kernel.check(q, k, v, kv_lens=lengths, page_table=table, causal=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_hopper_gathers_a_cache_and_splits_its_keys(hopper_client, rng, dtype):
    q, k, v, table = shared_pages(rng, 1, 70, 1100, 64, dtype, page_size=100)
    if dtype == BFLOAT16:
        k, v = k.astype(FP8S[0]), v.astype(FP8S[0])
    Kernel(HOPPER, hopper_client).check(q, k, v, kv_lens=np.int32([1050]), page_table=table)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("head_dim", "tall"), [(64, False), (64, True), (128, False), (128, True), (256, False)]
)
def test_portable(client, rng, dtype, head_dim, tall):
    batch = MULTIPROCESSORS + 1 if tall else 1
    # Some blocks lie in one of the pages, and some in two.
    q, k, v, table = shared_pages(rng, batch, 70, 264, head_dim, dtype, page_size=132)
    options = {"q_lens": np.int32([70] + [0] * (batch - 1)), "kv_lens": np.int32([260])}
    if dtype == BFLOAT16:
        k, v = k.astype(FP8S[0]), v.astype(FP8S[1])
        options |= score_changes(rng, 70, 264)
    else:
        options["dtype"] = np.float32  # The Hopper kernels decline this, and k and v of two types.
    Kernel(PORTABLE, client).check(q, k, v, page_table=table, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("head_dims", "keys"), [((264, 136), 260), ((648, 72), 130)])
def test_mem_efficient(client, rng, dtype, head_dims, keys):
    q, k, v = qkv(rng, 30, keys, batch=1, heads=(1, 1), head_dims=head_dims, dtype=dtype)
    if dtype == BFLOAT16:
        k, v = k.astype(FP8S[0]), v.astype(FP8S[1])
    Kernel(MEM_EFFICIENT, client).check(q, k, v, causal=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math(client, rng, dtype):
    operands = qkv(rng, 5, 70, batch=1, heads=(1, 1), head_dims=(66, 130), dtype=dtype)
    Kernel(MATH, client).check(*operands, return_softmax=True, **score_changes(rng, 5, 70))
