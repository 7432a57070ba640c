"""What the portable kernels do for few queries, and in float32."""

import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import (
    BFLOAT16,
    FP8S,
    HALVES,
    normal,
    offsets_of,
    paged,
    poisoned,
    qkv,
    ragged,
)
from support.attention_kernels import MEM_EFFICIENT, PORTABLE, case_on, only_on

TILINGS = [
    *(case_on(PORTABLE, BFLOAT16, head_dim) for head_dim in (40, 128, 256)),
    *(case_on(MEM_EFFICIENT, np.float16, head_dim) for head_dim in (320, 712)),
    *(case_on(MEM_EFFICIENT, np.float32, head_dim) for head_dim in (36, 128, 200)),
]


@pytest.mark.parametrize(("kernel", "dtype", "head_dim"), TILINGS, indirect=["kernel"])
@pytest.mark.parametrize("queries", [2, 12])
@pytest.mark.parametrize("variants", ["positions", "scores"])
def test_few_queries_split_the_keys(kernel, rng, dtype, head_dim, queries, variants):
    lengths = np.int32([3, 0, 1700, 600])
    q, k, v = qkv(rng, queries, 1700, batch=4, heads=(3, 1), head_dims=(head_dim,) * 2, dtype=dtype)
    if variants == "positions":
        q_lens = [1, 1, queries, 2]
        k, v, table = paged(rng, k, v, lengths, 3)
        q = ragged(q, q_lens, spare_rows=2)
        options = {"q_ragged_offsets": offsets_of(q_lens), "page_table": table}
        options |= {"window": (1200, 0), "sinks": normal(rng, 3, np.float32)}
    else:
        k, v = poisoned(k, lengths), poisoned(v, lengths)
        if dtype in HALVES:
            k, v = k.astype(FP8S[0]), v.astype(FP8S[1])
        keeps = rng.random((4, 3, queries, 1700)) < 0.3
        keeps[2, 0], keeps[2, 1, :, :900] = False, False
        options = {"mask": keeps, "softcap": 5.0, "alibi_slopes": np.float32([0.5, 0.01, 0])}
        options |= {"dropout": 0.25, "training": True, "seed": 0, "v_scale": np.float32([2])}
    kernel.check(q, k, v, kv_lens=lengths, **options)


@only_on(PORTABLE)
def test_one_sequence_may_have_many_splits(kernel, rng):
    kernel.check(*qkv(rng, 1, 20000, batch=1, heads=(2, 1)))


@only_on(PORTABLE)
def test_every_entry_of_a_long_page_table_is_checked(kernel, rng):
    q, k, v = qkv(rng, 1, 1100, heads=(1, 1), head_dims=(8, 8))
    lengths = np.int32([5, 1100])
    k, v, table = paged(rng, k, v, lengths, 1)
    for entry in (0, 1023, 1099):
        wrong = table.copy()
        wrong[1, entry] = 2**31 - 1
        with pytest.raises(kw.Error, match="page number"):
            kernel.run(q, k, v, kv_lens=lengths, page_table=wrong)


@only_on(PORTABLE)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cache_type", FP8S)
def test_every_fp8_code_is_widened_exactly(kernel, dtype, cache_type):
    v = np.arange(256, dtype=np.uint8).view(cache_type).reshape(1, 1, 1, 256)
    o = kernel.run(np.zeros(v.shape, dtype), np.zeros_like(v), v).o
    np.testing.assert_array_equal(o.astype(np.float32), v.astype(np.float32))


@only_on(MEM_EFFICIENT)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_float32_sums_of_one_sign_do_not_drift(kernel, rng, head_dim):
    q, k, v = qkv(rng, 20, 256, batch=1, heads=(1, 1), head_dims=(head_dim,) * 2, dtype=np.float32)
    result = kernel.run(q, k, v + 4)
    assert_accurate(result.o, reference.attention(q, k, v + 4).o, sum_length=256)


@only_on(MEM_EFFICIENT)
def test_float32_infinities_are_not_nan(kernel, rng):
    q, k, v = qkv(rng, 20, 100, dtype=np.float32)
    q[..., 0], k[:, 5, :, 0], v[:, 9, :, 3] = 1, -np.inf, np.inf
    o = kernel.run(q, k, v).o
    assert np.isposinf(o[..., 3]).all()
    assert np.isfinite(np.delete(o, 3, -1)).all()
