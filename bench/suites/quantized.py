"""Matmuls with quantized weights, against cuBLAS on the same weights in bfloat16."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, rand, rotation
from suites.dense import CHECKED_ROWS, PROJECTIONS, linear

# N and K: Llama-3-8B's four, Qwen2.5-7B's up projection and gpt-oss-20b's QKV.
SHAPES = [*((n, k) for _, n, k in PROJECTIONS), (18944, 3584), (5120, 2880)]
ROWS = (1, 16, 32, 64, 128, 512, 4096)


@dataclass(frozen=True)
class Format:
    name: str
    dtype: str
    codes: Any  # The NumPy type of one element.
    bits: int
    group: int  # 0 is one scale for each column.
    k_major: bool = True

    def make(self, n: int, k: int) -> Tensors:
        shape = (n, k * self.bits // 8) if self.k_major else (k, n * self.bits // 8)
        w = torch.randint(0, 256, shape, dtype=torch.uint8, device="cuda")
        if self.dtype == "fp8_e4m3":
            w &= 0xBF  # Neither NaN nor large.
        groups = k // np.gcd(k, self.group)
        scale = (rand(n, groups).abs() + 0.5) * k**-0.5
        return {"w": w, "scale": scale if self.k_major else scale.T.contiguous()}

    def formula(self, g: Any, x: Any, w: Any, scale: Any) -> Any:
        return g.matmul(x, w.T, b_scale=scale.T) if self.k_major else g.matmul(x, w, b_scale=scale)

    def dequantized(self, w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """[N, K] in float64."""
        numbers = np.arange(2**self.bits, dtype=np.uint8).view(self.codes).astype(np.float64)
        codes = torch.stack([w & 0xF, w >> 4], -1).flatten(1) if self.bits == 4 else w
        values = torch.from_numpy(numbers).cuda()[codes.int()]
        values, scale = (values, scale) if self.k_major else (values.T, scale.T)
        return values * scale.double().repeat_interleave(values.shape[1] // scale.shape[1], 1)


FORMATS = [
    Format("int4", "int4", ml_dtypes.int4, 4, 128),
    Format("int4 groups of 32", "int4", ml_dtypes.int4, 4, 32),
    Format("fp4 groups of 32", "fp4_e2m1", ml_dtypes.float4_e2m1fn, 4, 32),
    Format("fp8", "fp8_e4m3", ml_dtypes.float8_e4m3fn, 8, 0),
    Format("int8", "int8", np.int8, 8, 0),
    Format("int4 as [K, N]", "int4", ml_dtypes.int4, 4, 128, k_major=False),
]


def _work(rows: int, w: torch.Tensor, n: int, k: int) -> Work:
    return Work(flops=2 * rows * n * k) if rows > 128 else Work(size_bytes=w.nbytes)


def _time_cublas(report: Report, rows: int, n: int, k: int) -> float:
    x = rand(rows, k)
    sets = [{"x": x, **w} for w in rotation(lambda: {"w": rand(n, k)})]
    return report.time(
        f"bfloat16 m{rows} n{n} k{k}", "cublas", linear, sets, _work(rows, sets[0]["w"], n, k)
    )


def quantized(report: Report) -> None:
    for n, k in SHAPES:
        theirs = {rows: _time_cublas(report, rows, n, k) for rows in ROWS}
        for form in FORMATS:
            weights = rotation(partial(form.make, n, k))
            exact = form.dequantized(**weights[-1])
            for rows in ROWS:
                case, x = f"{form.name} m{rows} n{n} k{k}", rand(rows, k)
                sets = [{"x": x, **w} for w in weights]
                plan = CompiledGraph(form.formula, sets[0], byte_types={"w": form.dtype})
                ours = report.time(case, OURS, plan, sets, _work(rows, weights[0]["w"], n, k))
                last = x[-CHECKED_ROWS:]
                check(
                    case,
                    plan.output[-CHECKED_ROWS:],
                    last.double() @ exact.T,
                    last @ exact.bfloat16().T,
                )
                report.compare(f"{form.name} with {rows} rows against cublas", theirs[rows], ours)
