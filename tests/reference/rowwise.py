"""The ops that work along axes, in float64."""

import numpy as np


def layer_norm(x, scale=None, bias=None, *, epsilon=1e-5, axis=-1, centered=True):
    """The result, the mean and 1 / sqrt(variance + epsilon). Not centered, it is RMSNorm."""
    x = x.astype(np.float64)
    axes = tuple(range(axis % x.ndim, x.ndim))
    mean = x.mean(axes, keepdims=True) * centered
    inv_std = 1 / np.sqrt(np.square(x - mean).mean(axes, keepdims=True) + epsilon)
    y = (x - mean) * inv_std
    if scale is not None:
        y = y * scale.astype(np.float64)
    if bias is not None:
        y = y + bias.astype(np.float64)
    return y, mean, inv_std


def softmax(x, axis=-1):
    x = x.astype(np.float64)
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def top_k(x, k, axis=-1, smallest=False):
    """The values and the indices. Integers are compared exactly, and NaN is the largest."""
    is_float = x.dtype.kind not in "iub"
    _, ranks = np.unique(x.astype(np.float64) if is_float else x, return_inverse=True)
    ranks = ranks.reshape(x.shape)
    indices = np.argsort(ranks if smallest else -ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def token_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """How likely sampling is to draw each token of one row."""
    unfiltered = softmax(logits.astype(np.float64) / temperature)
    order = np.argsort(-logits.astype(np.float64), kind="stable")[: top_k or None]
    share = np.cumsum(unfiltered[order]) / unfiltered[order].sum()
    kept = order[: np.searchsorted(share, top_p) + 1] if top_p < 1 else order
    kept = kept[unfiltered[kept] >= min_p * unfiltered.max()]
    probabilities = np.zeros_like(unfiltered)
    probabilities[kept] = unfiltered[kept] / unfiltered[kept].sum()
    return probabilities
