"""Weights that are bound as [K, N] against the same as [N, K], by a real server's clock."""

import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import kernelwire as kw
from harness import loopback
from harness.timing import ROTATION_BYTES, Report, wall_microseconds

# N and K: two of Llama-3-8B's and gpt-oss-20b's QKV.
SHAPES = [(6144, 4096), (4096, 14336), (5120, 2880)]
ROWS = (1, 16, 64, 1024)
CALLS, WARM_UP_CALLS = 15, 4
BFLOAT16 = ml_dtypes.bfloat16
Arrays = dict[str, NDArray[Any]]


def _formats(rng: np.random.Generator, n: int, k: int) -> Iterator[tuple[str, int, Arrays]]:
    """A name, the bits of a weight, and the operands of a matmul as [K, N]."""
    codes = rng.integers(0, 256, (k, n), np.uint8)
    scale = (rng.uniform(0.5, 1, (k // 64, n)) * k**-0.5).astype(BFLOAT16)
    yield "bfloat16", 16, {"b": (codes.astype(np.uint16) << 8 & 0x8100 | 0x3C00).view(BFLOAT16)}
    nibbles = (codes & 0xF).view(ml_dtypes.int4)
    yield "int4", 4, {"b": nibbles, "b_scale": scale, "b_zero_point": nibbles[: k // 64]}
    yield "fp8", 8, {"b": (codes & 0xBF).view(ml_dtypes.float8_e4m3fn), "b_scale": scale[:1]}


class _Layers:
    """Enough copies of one product that their weights do not stay in the L2 cache."""

    def __init__(self, client: kw.Client, operands: Arrays, copies: int, k_major: bool) -> None:
        k, n = operands["b"].shape
        stored = {key: x.T.copy() if k_major else x for key, x in operands.items()}
        g = kw.Graph("bfloat16")
        x = g.input("x", [g.dim("rows", max(ROWS)), k])
        weights: Arrays = {}
        for copy in range(copies):
            inputs: dict[str, Any]
            inputs = {key: g.input_like(f"{key}{copy}", array) for key, array in stored.items()}
            inputs = {key: tensor.T if k_major else tensor for key, tensor in inputs.items()}
            g.output(f"y{copy}", g.matmul(x, **inputs))
            weights |= {f"{key}{copy}": array for key, array in stored.items()}
        self.plan = client.compile(g).bind(weights)
        self.outputs = [client.allocate([max(ROWS), n], BFLOAT16) for _ in range(copies)]

    def microseconds(self, x: kw.ResidentTensor) -> float:
        """Of one product in one call."""
        outputs = {f"y{copy}": y[: x.shape[0]] for copy, y in enumerate(self.outputs)}
        timings = self.plan.run({"x": x, **outputs}, return_timings=True).timings
        assert timings is not None
        return float(timings.device_ns) / 1e3 / len(outputs)


def _compare(report: Report, name: str, pair: Sequence[_Layers], x: kw.ResidentTensor) -> None:
    for side, layers in zip(("[N, K]", "[K, N]"), pair, strict=True):
        first = wall_microseconds(partial(layers.microseconds, x[:1]))
        report.row(f"{name} first call", side, first / len(layers.outputs))
    for rows in ROWS:
        turns = [[layers.microseconds(x[:rows]) for layers in pair] for _ in range(CALLS)]
        best, repacked = map(statistics.median, zip(*turns[WARM_UP_CALLS:], strict=True))
        report.row(f"{name} m{rows}", "[N, K]", best)
        report.row(f"{name} m{rows}", "[K, N]", repacked)
        report.compare("weights bound as [K, N] against [N, K]", best, repacked)
        expected, actual = (layers.outputs[-1][:rows].numpy() for layers in pair)
        assert expected.any()
        np.testing.assert_array_equal(actual.view(np.uint16), expected.view(np.uint16))


def layouts(report: Report) -> None:
    rng = np.random.default_rng(0)
    with loopback.serve() as server:
        for n, k in SHAPES:
            x = server.client.upload(rng.standard_normal((max(ROWS), k)).astype(BFLOAT16))
            for name, bits, operands in _formats(rng, n, k):
                copies = int(ROTATION_BYTES / 2 // (n * k * bits // 8)) + 1
                pair = [_Layers(server.client, operands, copies, side) for side in (True, False)]
                _compare(report, f"{name} n{n} k{k}", pair, x)
