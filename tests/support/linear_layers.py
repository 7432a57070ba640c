"""Runs formulas of linear layers on a server, and holds them to the same formulas on arrays."""

import numpy as np

import kernelwire as kw
from reference.accuracy import assert_accurate
from reference.layers import ArrayOps, widen
from reference.quantization import saturate
from support.one_call import BFLOAT16, E2M1, E4M3, E8M0, INT4, random_codes

SKINNY, SWAP_AB, TILED, NORM = "skinny_matmul", "swap_ab_matmul", "tiled_matmul", "row_norm"
NARROW = "narrow_matmul"
HALVES = [np.float16, BFLOAT16]
ACTIVATIONS = {
    "relu": lambda g, x: g.relu(x),
    "clamp": lambda g, x: g.relu(x, lower=-0.5, upper=1),
    "gelu": lambda g, x: g.gelu(x),
    "gelu_tanh": lambda g, x: g.gelu_tanh(x),
    "swish": lambda g, x: g.swish(x),
}


# The weights' type, whether they have zero points, and the smallest block of scales.
QUANTIZED = {
    "e4m3": (E4M3, False, 64),
    "int4": (INT4, False, 32),
    "int4_zero_points": (INT4, True, 32),
    "fp4": (E2M1, False, 32),
}


def normal(rng, dtype, *shape):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def weights(rng, dtype, columns, k):
    """As PyTorch stores them, and so small that a product's elements are about 1."""
    return (normal(rng, np.float32, columns, k) * k**-0.5).astype(dtype)


def every_code(dtype, k):
    """[256, k] weights that have each finite code at each place along K."""
    codes = np.arange(16 if dtype in (INT4, E2M1) else 256, dtype=np.uint8).view(dtype)
    finite = codes[np.isfinite(codes.astype(np.float32))]
    return np.stack([np.roll(np.resize(finite, 256), -shift) for shift in range(k)], axis=1)


def product(g, x, w):
    return {"y": g.matmul(x, w.T)}


def scaled_product(g, x, w, scale=None, zero=None):
    return {"y": g.matmul(x, w.T, b_scale=scale, b_zero_point=zero)}


def quantized(rng, kind, x, columns, scale_shape, order="C", scale_type=None):
    """Inputs of `scaled_product`, with its tables in C or Fortran order."""
    dtype, has_zero_points, _ = (np.int8, False, None) if kind == "int8" else QUANTIZED[kind]
    k = x.shape[-1]
    if dtype == E4M3:
        w = saturate(3 * rng.standard_normal((columns, k)), dtype)
    else:
        w = random_codes(rng, (columns, k), dtype)
    usual_scale_type = E8M0 if dtype == E2M1 and x.dtype == BFLOAT16 else x.dtype
    scale = (rng.uniform(0.1, 1, scale_shape) * k**-0.5).astype(scale_type or usual_scale_type)
    tables = {"scale": scale}
    if has_zero_points:
        tables["zero"] = random_codes(rng, scale_shape, INT4)
    return {"x": x, "w": w} | {name: np.asarray(t, order=order) for name, t in tables.items()}


def swiglu(g, x, w):
    h = g.matmul(x, w.T)
    half = h.shape[-1] // 2
    return {"y": g.swish(h[..., :half]) * h[..., half:]}


def compile_formula(client, formula, inputs):
    """A result that is named after an input is that input after its update."""
    g = kw.Graph(inputs["x"].dtype, compute=np.float32)
    tensors = {name: g.input_like(name, array) for name, array in inputs.items()}
    for name, result in formula(g, **tensors).items():
        if name not in inputs:
            g.output(name, result)
    return client.compile(g)


def kernels_of(explanation):
    """Both pointwise kernels go by one name."""
    return [kernel.removeprefix("vector_") for kernel in explanation.kernels]


class Layers:
    """Checks formula(g, **tensors), which gives its results by name. `x` has the graph's type."""

    def __init__(self, client, unfused):
        self.client = client
        self.unfused = unfused
        self.on_hopper = client.server_info().device.compute_capability == 90

    def check(self, formula, kernels, **inputs):
        """On sm_90, `kernels` must be all that run."""
        __tracebackhide__ = True
        self._check_on([self.client], formula, kernels, inputs)

    def check_fusion(self, formula, kernels, **inputs):
        """The same, and the graph must also be right on a server that fuses nothing."""
        __tracebackhide__ = True
        self._check_on([self.client, self.unfused], formula, kernels, inputs)

    def _check_on(self, clients, formula, kernels, inputs):
        baseline = formula(ArrayOps(), **inputs)
        reference = formula(ArrayOps(), **{name: widen(x) for name, x in inputs.items()})
        shapes = {name: f"{x.dtype}{list(x.shape)}" for name, x in inputs.items()}
        for client in clients:
            plan = compile_formula(client, formula, inputs)
            explanation = plan.explain()
            label = f"{shapes}\n{explanation}"
            if client is self.unfused:
                assert "fused" not in str(explanation), label
            elif self.on_hopper:
                assert kernels_of(explanation) == kernels, label

            caches = {name: client.upload(inputs[name]) for name in reference if name in inputs}
            results = {**plan({**inputs, **caches})}
            results |= {name: cache.numpy() for name, cache in caches.items()}
            for name, expected in reference.items():
                assert_accurate(
                    results[name],
                    expected,
                    baseline[name],
                    sum_length=inputs["x"].shape[-1],
                    label=f"{name} of {label}",
                )
