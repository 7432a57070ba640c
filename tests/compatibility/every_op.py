"""Inputs for the graph in release_0_1_0/, and what it must give for them."""

import numpy as np

from reference import attention, indexing, pointwise, quantization, rowwise


def _numbers(*shape, start):
    """Multiples of 1/8 from -2 to 2, none of them 0."""
    steps = (start + 7 * np.arange(np.prod(shape))) % 32 - 16
    return ((steps + (steps >= 0)) / 8).astype(np.float32).reshape(shape)


INPUTS = {
    "x": _numbers(3, 4, start=0),
    "y": _numbers(3, 4, start=14)[::-1].copy(),
    "q": _numbers(1, 2, 2, 8, start=3),
    "new": _numbers(1, 2, 1, 8, start=5),
    "cache": _numbers(1, 4, 1, 8, start=9),
    "indices": np.int32([2, -1]),
}
# The saved model holds these. It has "w" column-major, and "gain" and "bias" as one entry.
WEIGHTS = {
    "w": _numbers(4, 2, start=1),
    "gain": _numbers(4, start=2),
    "bias": _numbers(4, start=2),
    "codes": np.int8([[-8, 7, 0, 3], [1, -2, 5, -6]]),  # int4 in the graph.
    "cosines": _numbers(2, 4, start=4),
    "sines": _numbers(2, 4, start=6),
}


def expected():
    x, y = INPUTS["x"].astype(np.float64), INPUTS["y"].astype(np.float64)
    return {**_pointwise(x, y), **_layers(x), **_views(x, y), **_attention()}


def _pointwise(x, y):
    positive = {"log", "sqrt", "rsqrt", "pow"}
    results = {m: f(abs(x) if m in positive else x) for m, f in pointwise.UNARY.items()}
    results |= {m: f(abs(x) if m in positive else x, y) for m, f in pointwise.BINARY.items()}
    for mode, predicate in pointwise.PREDICATES.items():
        results[mode] = predicate(x > 0, y > 0) if mode in ("and", "or", "xor") else predicate(x, y)
    return results | {
        "not": ~(x > 0),
        "select": np.where(x > 0, x, y),
        "cast": x.astype(np.float16),
        "clipped": pointwise.relu(x, -1, 1.5, 0.25),
        "scaled": x * 3,  # By the default of a run-time value.
    }


def _layers(x):
    gain, bias = WEIGHTS["gain"], WEIGHTS["bias"]
    normal, mean, inv_std = rowwise.layer_norm(x, gain, bias, epsilon=0.125)
    return {
        "matmul": x @ WEIGHTS["w"],
        "layer_norm": normal,
        "mean": mean,
        "inv_std": inv_std,
        "rms_norm": rowwise.layer_norm(x, gain, centered=False)[0],
        "softmax": rowwise.softmax(x),
        **{f"reduce_{m}": getattr(x, m)(1) for m in ("sum", "mean", "min", "max", "prod")},
        "argmax": x.argmax(1),
        "greedy": x.argmax(1),
        "top_1": x.argmax(1),
        "quantize": quantization.quantize(x, np.float32([0.25]), None, np.int8),
        "dequantize": WEIGHTS["codes"] * 0.5,
    }


def _views(x, y):
    return {
        "reshape": x.reshape(6, 2),
        "transpose": x.T,
        "slice": x[:, 1::2],
        "broadcast": np.stack([x, x]),
        "iota": np.arange(3),
        "concatenate": np.concatenate([x, y], 1),
        "gather": x[:, INPUTS["indices"]],
    }


def _attention():
    q = indexing.rope(INPUTS["q"], WEIGHTS["cosines"], WEIGHTS["sines"])
    cache = indexing.cache_append(INPUTS["cache"], INPUTS["new"], [1])
    causal = attention.attention(q, cache, cache, causal=True, softcap=4.0)
    both = np.concatenate([cache, INPUTS["new"]], 1)
    merged = attention.attention(q, both, both)
    return {
        "rope": q,
        "attention": causal.o,
        "lse": causal.lse,
        "merged": merged.o,
        "merged_lse": merged.lse,
    }
