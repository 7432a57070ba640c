"""The graph builder's ops for linear layers, on arrays, so that one formula serves both."""

import numpy as np

from reference import indexing, matmul, pointwise, rowwise


def _widened(formula):
    def method(_self, x, **options):
        return formula(x.astype(np.float64), **options).astype(x.dtype)

    return method


class ArrayOps:
    """Each op rounds its result to its first input's type, as `+` and `*` do on arrays.

    So a formula gives the accuracy rule's baseline on its inputs, and the reference on `widen`ed
    ones.
    """

    sigmoid = _widened(pointwise.sigmoid)
    swish = _widened(pointwise.swish)
    gelu = _widened(pointwise.gelu)
    gelu_tanh = _widened(pointwise.gelu_tanh)
    relu = _widened(lambda x, lower=0, upper=None: np.clip(x, lower, upper))

    broadcast = staticmethod(np.broadcast_to)

    def matmul(self, a, b, *, b_scale=None, b_zero_point=None, dtype=None):
        exact = a.dtype == np.float64
        accumulator = np.float64 if exact else np.float32
        weights = matmul.scaled(b, b_scale, b_zero_point).astype(a.dtype)
        product = a.astype(accumulator) @ weights.astype(accumulator)
        return product.astype(accumulator if exact else dtype or a.dtype)

    def layer_norm(self, x, scale=None, bias=None, **options):
        return rowwise.layer_norm(x, scale, bias, **options)[0].astype(x.dtype)

    def rms_norm(self, x, scale=None, **options):
        return self.layer_norm(x, scale, centered=False, **options)

    def rope(self, x, cos, sin, positions=None, *, name=None, **options):
        return indexing.rope(x, cos, sin, positions, dtype=x.dtype, **options)

    def cache_append(self, cache, values, positions, *, page_table=None, name=None):
        starts = np.broadcast_to(positions, len(values))
        return indexing.cache_append(cache, values.astype(cache.dtype), starts, page_table)


def widen(array):
    """Indices stay as they are."""
    return array if array.dtype in (np.int32, np.int64) else array.astype(np.float64)
