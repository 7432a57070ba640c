"""The attention kernels, and how a test runs on some of them."""

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import FP8_RELATIVE_RMS_ERROR, assert_accurate

HOPPER, PORTABLE = "flash_attn/hopper", "flash_attn/portable"
DECODE = f"{HOPPER}/decode"
MEM_EFFICIENT, MATH = "mem_efficient", "math"
# These take every variant, and any number of queries.
GENERAL_KERNELS = (HOPPER, PORTABLE, MEM_EFFICIENT, MATH)


def case_on(kernel, *values):
    """Parameters that start with the `kernel` fixture's. Only math also runs on the CPU."""
    return pytest.param(kernel, *values, marks=[] if kernel == MATH else [pytest.mark.gpu])


def only_on(*kernels):
    """Narrows the `kernel` fixture to those that can take a test's calls."""
    return pytest.mark.parametrize("kernel", [case_on(name) for name in kernels], indirect=True)


class Kernel:
    """Calls attention, and makes sure that one kernel runs it."""

    def __init__(self, name, client):
        self.name = name
        self.backend = name.partition("/")[0]
        self.client = client

    def run(self, q, k, v, *, place=None, o_strides=None, **options):
        """As `Client.attention`, with a log-sum-exp. `place(name, array)` lays out an operand."""
        arguments = {"q": q, "k": k, "v": v, **options}
        operands = {
            name: place(name, value) if place and isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
            if isinstance(value, np.ndarray | kw.ResidentTensor)
        }
        graph = kw.Graph(np.float32)
        arguments |= {name: graph.input_like(name, value) for name, value in operands.items()}
        o, *others = graph.attention(**arguments, return_lse=True, backend=self.backend)
        graph.output("o", o, strides=o_strides)
        for name, tensor in zip(("lse", "softmax"), others, strict=False):
            graph.output(name, tensor)
        plan = self.client.compile(graph)
        explanation = plan.explain()
        assert explanation.kernels == [self.name], explanation
        outputs = plan(operands)
        return reference.Result(outputs["o"], outputs["lse"], outputs.get("softmax"))

    def check(self, q, k, v, *, place=None, o_strides=None, **options):
        """Runs it, and holds every result to the accuracy rule."""
        result = self.run(q, k, v, place=place, o_strides=o_strides, **options)
        self.assert_matches(result, q, k, v, **options)
        return result

    def assert_matches(self, result, q, k, v, **options):
        expected = reference.attention(q, k, v, **options)
        # The narrowest type that the formula computes in. FP8 is only stored.
        types = [x.dtype for x in (result.o, q, k, v) if x.itemsize > 1]
        narrowest = min(types, key=lambda dtype: ml_dtypes.finfo(dtype).nmant)
        baseline = reference.attention(q, k, v, round_to=narrowest, **options)

        # A score's roundings are relative to its size; after exp, to its probability.
        table = options.get("page_table")
        roundings = 8 + q.shape[-1] + k.shape[-3] * (1 if table is None else table.shape[1])
        size = 1 + np.abs(expected.lse[np.isfinite(expected.lse)]).max(initial=0)
        for name in ("o", "softmax") if options.get("return_softmax") else ("o",):
            assert_accurate(
                getattr(result, name).astype(narrowest),
                getattr(expected, name),
                getattr(baseline, name),
                sum_length=roundings * size**2 if narrowest.itemsize > 2 else None,
                label=f"{name} of {self.name}",
            )
        np.testing.assert_allclose(
            result.lse,
            expected.lse,
            rtol=0,
            atol=roundings * size * np.finfo(np.float32).eps,
            err_msg=f"lse of {self.name}",
        )


def check_fp8(client, q, k, v, dtype=np.float16, **options):
    """Holds the kernel whose products are in FP8 to its own, looser rule."""
    explanation = client.explain_attention(q, k, v, dtype=dtype, **options)
    assert explanation.kernels == [f"{HOPPER}/fp8"], explanation
    o, lse = client.attention(q, k, v, dtype=dtype, return_lse=True, **options)
    expected = reference.attention(q, k, v, **options)
    error = np.linalg.norm(o.astype(np.float64) - expected.o) / np.linalg.norm(expected.o)
    assert error <= FP8_RELATIVE_RMS_ERROR, f"the relative RMS error is {error:.3f}"
    np.testing.assert_array_equal(o[expected.o == 0].astype(np.float32), 0)
    np.testing.assert_allclose(lse, expected.lse, atol=0.02)
