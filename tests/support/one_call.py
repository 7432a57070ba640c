"""Runs a formula as a graph of its own, for tests of single ops."""

import dataclasses

import ml_dtypes
import numpy as np

import kernelwire as kw

BFLOAT16 = ml_dtypes.bfloat16
E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
E2M3, E3M2, E2M1 = ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn
INT4 = ml_dtypes.int4

WIDE_FLOATS = [np.float32, np.float16, BFLOAT16, np.float64]
NARROW_FLOATS = [E4M3, E5M2, E8M0, E2M3, E3M2, E2M1]
INTEGERS = [np.uint8, np.int8, np.int32, np.int64, INT4]
ALL_TYPES = [*WIDE_FLOATS, *NARROW_FLOATS, *INTEGERS, np.bool_]


def both_layouts(array):
    """The same matrices, row-major and column-major."""
    return [array, np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)]


@dataclasses.dataclass(frozen=True)
class Call:
    y: np.ndarray
    kernels: list[str]

    def __str__(self):
        return f"kernels: {self.kernels}"


def call(client, formula, *inputs, dtype=np.float32, strides=None):
    """Computes formula(graph, *tensors) in a graph of `dtype`. The result has the given strides.

    An input is an array, a resident tensor, or None, which reaches the formula as None.
    """
    graph = kw.Graph(dtype)
    values = {f"x{i}": value for i, value in enumerate(inputs)}
    tensors = [None if x is None else graph.input_like(name, x) for name, x in values.items()]
    graph.output("y", formula(graph, *tensors), strides=strides)
    plan = client.compile(graph)
    y = plan({name: x for name, x in values.items() if x is not None})["y"]
    return Call(y, list(plan.explain().kernels))


def codes_of(array):
    return array.view(f"u{array.itemsize}")


def random_codes(rng, shape, dtype):
    """Any bits that the type can hold, NaNs with payloads included."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return rng.random(shape) < 0.5
    bits = (ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo)(dtype).bits
    return rng.integers(0, 2**bits, shape, f"u{dtype.itemsize}").view(dtype)


def assert_same_bits(actual, expected, label="", *, inputs=None, any_nan=False):
    """With `any_nan`, one NaN is as good as another. `inputs` are shown beside a difference."""
    __tracebackhide__ = True
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    differs = codes_of(actual) != codes_of(expected)
    if any_nan:
        differs &= ~(np.isnan(actual.astype(np.float64)) & np.isnan(expected.astype(np.float64)))
    lines = [
        f"at {list(map(int, at))}: got {actual[at]} ({codes_of(actual)[at]:#x}), "
        f"expected {expected[at]} ({codes_of(expected)[at]:#x})"
        + ("" if inputs is None else f", from {inputs[at]}")
        for at in map(tuple, np.argwhere(differs)[:6])
    ]
    assert not lines, "\n".join([f"{differs.sum()} of {differs.size} differ; {label}", *lines])
