"""Writes a layer in each quantized format, an element at a time as the format defines it.

Each writer draws codes and scales, and gives the tensors with the weight that they stand for. The
scales have four significant bits, so a weight of 4-bit or FP8 codes is exact in bfloat16.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# The tensors by the last part of their names, and the [outputs, inputs] weight.
Written = tuple[dict[str, Array], Array]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scales(rng: np.random.Generator, shape: tuple[int, ...], exponent: int) -> Array:
    return np.ldexp(rng.integers(8, 16, shape), exponent - 3)


def _pack_rows(codes: Array, bits: int) -> Array:
    """Consecutive rows share a word, the first in its lowest bits."""
    count = 32 // bits
    words = np.zeros((-(-len(codes) // count), codes.shape[1]), np.uint32)
    for index, row in enumerate(codes):
        words[index // count] |= row.astype(np.uint32) << np.uint32(index % count * bits)
    return words.view(np.int32)


class _Integers:
    """Unsigned codes [outputs, inputs], with zero points and scales [outputs, groups]."""

    def __init__(
        self,
        rng: np.random.Generator,
        shape: tuple[int, int],
        bits: int = 4,
        group_size: int = 32,
        symmetric: bool = False,
        order_seed: int | None = None,
    ) -> None:
        self.groups = np.arange(shape[1], dtype=np.int32) // (group_size or shape[1])
        if order_seed is not None:
            np.random.default_rng(order_seed).shuffle(self.groups)
        by_group, middle = (shape[0], self.groups.max() + 1), 2 ** (bits - 1)
        self.codes = rng.integers(0, 2**bits, shape)
        self.zeros = np.full(by_group, middle) if symmetric else rng.integers(1, 2**bits, by_group)
        self.scales = _scales(rng, by_group, -bits - 3).astype(np.float16)
        self.weight = (self.codes - self.zeros[:, self.groups]) * self.scales[:, self.groups]


def gptq(
    rng: np.random.Generator, shape: tuple[int, int], bits: int = 4, version: int = 1, **rest: Any
) -> Written:
    drawn = _Integers(rng, shape, bits, **rest)
    return {
        "qweight": _pack_rows(drawn.codes.T, bits),
        "qzeros": _pack_rows(drawn.zeros - (version == 1), bits).T,
        "scales": drawn.scales.T,
        "g_idx": drawn.groups,
    }, drawn.weight


def awq(rng: np.random.Generator, shape: tuple[int, int], **rest: Any) -> Written:
    drawn = _Integers(rng, shape, **rest)
    evens_first = [8 * word + i for word in range(shape[0] // 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {
        "qweight": _pack_rows(drawn.codes[evens_first], 4).T,
        "qzeros": _pack_rows(drawn.zeros[evens_first], 4).T,
        "scales": drawn.scales.T,
    }, drawn.weight


def pack_quantized(
    rng: np.random.Generator, shape: tuple[int, int], bits: int = 4, **rest: Any
) -> Written:
    drawn = _Integers(rng, shape, bits, **rest)
    tensors = {
        "weight_packed": _pack_rows(drawn.codes.T, bits).T,
        "weight_scale": drawn.scales,
        "weight_shape": np.array(shape),
    }
    if not rest.get("symmetric"):
        tensors["weight_zero_point"] = _pack_rows(drawn.zeros, bits)
    if rest.get("order_seed") is not None:
        tensors["weight_g_idx"] = drawn.groups
    return tensors, drawn.weight


def fp8(
    rng: np.random.Generator, shape: tuple[int, int], block: Any, scale: str = "weight_scale"
) -> Written:
    """`block` is "tensor", "output", or a block's outputs and inputs."""
    rows, columns = {"tensor": shape, "output": (1, shape[1])}.get(block, block)
    values = rng.normal(0, 64, shape).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    scales = _scales(rng, (-(-shape[0] // rows), -(-shape[1] // columns)), -10).astype(np.float32)
    spread = np.kron(scales, np.ones((rows, columns)))[: shape[0], : shape[1]]
    tensors = {"weight": values, scale: scales}
    if block == "tensor":
        tensors |= {scale: scales.reshape(()), "input_scale": np.array(0.3, np.float32)}
    return tensors, values.astype(np.float64) * spread


def mxfp4(rng: np.random.Generator, shape: tuple[int, int]) -> Written:
    codes = rng.integers(0, 16, (shape[0], shape[1] // 32, 32), np.uint8)
    exponents = rng.integers(120, 124, codes.shape[:2], np.uint8)
    weight = _E2M1[codes] * 2.0 ** (exponents[..., None] - 127.0)
    tensors = {"blocks": codes[..., 0::2] + 16 * codes[..., 1::2], "scales": exponents}
    return tensors, weight.reshape(shape)
