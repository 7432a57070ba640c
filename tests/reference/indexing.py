"""RoPE and cache appends, by their formulas."""

import numpy as np


def rope(x, cos, sin, positions=None, *, interleaved=False, dtype=np.float64):
    """Every intermediate is rounded to `dtype`."""
    x, cos, sin = (array.astype(dtype) for array in (x, cos, sin))
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[..., None, :], sin[..., None, :]
    pairs = np.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    y = x.copy()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def cache_append(cache, sequences, positions, page_table=None):
    """The cache after each sequence's new rows, already in the cache's type, were written."""
    cache = cache.copy()
    for batch, (rows, position) in enumerate(zip(sequences, positions, strict=True)):
        for slot, row in enumerate(rows, position):
            if page_table is None:
                cache[batch, slot] = row
            else:
                page, slot_in_page = divmod(slot, cache.shape[1])
                cache[page_table[batch, page], slot_in_page] = row
    return cache
