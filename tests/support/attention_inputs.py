"""Makes the operands of attention tests."""

import numpy as np

from support.one_call import BFLOAT16, E4M3, E5M2

HALVES = (np.float16, BFLOAT16)
FP8S = (E4M3, E5M2)


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def qkv(rng, q_len, kv_len, *, batch=2, heads=(4, 2), head_dims=(64, 64), dtype=np.float16):
    """`heads` are those of q and of k; `head_dims` those of q and of v."""
    return (
        normal(rng, (batch, q_len, heads[0], head_dims[0]), dtype),
        normal(rng, (batch, kv_len, heads[1], head_dims[0]), dtype),
        normal(rng, (batch, kv_len, heads[1], head_dims[1]), dtype),
    )


def poisoned(padded, lengths, junk=np.nan):
    """A copy with `junk` past each sequence's length."""
    padded = padded.copy()
    for sequence, length in zip(padded, lengths, strict=True):
        sequence[length:] = junk
    return padded


def offsets_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def ragged(padded, lengths, spare_rows=0):
    """The sequences end to end, then rows of NaN that belong to none."""
    spare = np.full((spare_rows, *padded.shape[2:]), np.nan, padded.dtype)
    return np.concatenate([*(s[:n] for s, n in zip(padded, lengths, strict=True)), spare])


def paged(rng, k, v, lengths, page_size):
    """Returns two shuffled pools and their table. All that no length reaches is NaN or invalid."""
    batch, max_pages = len(k), -(-k.shape[1] // page_size)
    table = rng.permutation(batch * max_pages + 1)[1:].reshape(batch, max_pages).astype(np.int32)
    pools = [np.full((table.size + 1, page_size, *c.shape[2:]), np.nan, c.dtype) for c in (k, v)]
    for index, length in enumerate(lengths):
        page, row = np.divmod(np.arange(length), page_size)
        for pool, cache in zip(pools, (k, v), strict=True):
            pool[table[index, page], row] = cache[index, :length]
        table[index, -(-length // page_size) :] = rng.choice([-1, 2**31 - 1])
    return *pools, table
