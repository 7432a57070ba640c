"""Matmul by its formula."""

import numpy as np

from reference import pointwise

ACTIVATIONS = {
    None: np.positive,
    "relu": pointwise.relu,
    "clamp": lambda x: np.clip(x, -0.5, 1.5),
    "gelu_tanh": pointwise.gelu_tanh,
    "swish": pointwise.swish,
}


def repeat_to(array, shape):
    """Repeats each element in place until the array's last dimensions are `shape`."""
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = np.repeat(array, size // array.shape[axis], axis)
    return array


def scaled(values, scale=None, zero_point=None):
    """(values - zero_point) * scale, in float64."""
    result = values.astype(np.float64)
    if zero_point is not None:
        result = result - repeat_to(zero_point.astype(np.float64), values.shape)
    if scale is not None:
        result = result * repeat_to(scale.astype(np.float64), values.shape)
    return result


def product(a, b):
    """a @ b, where a batch dimension of one may be any divisor of the other's."""
    rank = max(a.ndim, b.ndim) - 2
    a_batch, b_batch = ((1,) * (rank + 2 - x.ndim) + x.shape[:-2] for x in (a, b))
    batch = tuple(map(max, a_batch, b_batch))
    return repeat_to(a, batch + a.shape[-2:]) @ repeat_to(b, batch + b.shape[-2:])


def matmul(a, b, bias=None, activation=None, *, rounding=np.float64):
    """activation(a @ b + bias). With another `rounding`, the accuracy rule's baseline."""

    def rounded(x):
        return x.astype(rounding).astype(np.float64)

    accumulator = np.float64 if rounding == np.float64 else np.float32
    result = rounded(product(rounded(a).astype(accumulator), rounded(b).astype(accumulator)))
    if bias is not None:
        result = rounded(result + bias.astype(np.float64))
    return rounded(ACTIVATIONS[activation](result))


def grouped_matmul(a, b, groups, bias=None, *, rounding=np.float64):
    """c[t, s] = a[t, s] @ b[groups[t, s]] + bias[groups[t, s]]."""
    a = np.broadcast_to(a, (*groups.shape, a.shape[-1]))
    c = np.zeros((*groups.shape, b.shape[-1]))
    for group in np.unique(groups):
        own_bias = None if bias is None else bias[group]
        c[groups == group] = matmul(a[groups == group], b[group], own_bias, rounding=rounding)
    return c
