"""FP8 times FP8 beside `torch._scaled_mm`, and the quantization of activations before it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, rand, rotation
from suites.dense import CHECKED_ROWS, PROJECTIONS

# N and K: Llama-3-8B's four, Qwen2.5-7B's up projection and DeepSeek-V3's output projection.
SHAPES = [*((n, k) for _, n, k in PROJECTIONS), (18944, 3584), (7168, 16384)]
ROWS = (64, 4096)
BLOCK = 128
E4M3 = torch.float8_e4m3fn
BYTE_TYPES = {"x": "fp8_e4m3", "w": "fp8_e4m3"}


def _scales(rows: int, columns: int, size: float) -> torch.Tensor:
    return (rand(rows, columns).float().abs() + 0.5) * size


def _dequantized(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    for axis in (0, 1):
        scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
    return codes.double() * scales.double()


@dataclass(frozen=True)
class Scaling:
    """Both sides get scales in cuBLASLt's layouts, the only ones that PyTorch takes."""

    name: str
    has_blocks: bool

    def activations(self, rows: int, k: int) -> Tensors:
        blocks = k // BLOCK if self.has_blocks else 1
        return {"x": rand(rows, k).to(E4M3), "x_scale": _scales(blocks, rows, 1)}

    def weights(self, n: int, k: int) -> Tensors:
        shape = (n // BLOCK, k // BLOCK) if self.has_blocks else (n, 1)
        return {"w": rand(n, k).to(E4M3), "w_scale": _scales(*shape, k**-0.5)}

    def peer(self, x: Any, x_scale: Any, w: Any, w_scale: Any) -> torch.Tensor:
        if self.has_blocks:
            a_scale, b_scale = x_scale.T, w_scale.T
        else:
            a_scale, b_scale = x_scale.view(-1, 1), w_scale.view(1, -1)
        return torch._scaled_mm(x, w.T, a_scale, b_scale, out_dtype=torch.bfloat16)


SCALINGS = [Scaling("row scales", has_blocks=False), Scaling("block scales", has_blocks=True)]


def _product(g: Any, x: Any, x_scale: Any, w: Any, w_scale: Any) -> Any:
    return g.matmul(x, w.T, a_scale=x_scale.T, b_scale=w_scale.T)


def _time_products(report: Report, scaling: Scaling, n: int, k: int) -> None:
    weights = rotation(partial(scaling.weights, n, k))
    exact = _dequantized(weights[-1]["w"], weights[-1]["w_scale"])
    for rows in ROWS:
        case, inputs = f"{scaling.name} m{rows} n{n} k{k}", scaling.activations(rows, k)
        sets = [{**inputs, **w} for w in weights]
        work = Work(flops=2 * rows * n * k) if rows > BLOCK else Work(size_bytes=n * k)
        plan = CompiledGraph(_product, sets[0], byte_types=BYTE_TYPES)
        ours = report.time(case, OURS, plan, sets, work)
        x = _dequantized(inputs["x"][-CHECKED_ROWS:], inputs["x_scale"].T[-CHECKED_ROWS:])
        check(case, plan.output[-CHECKED_ROWS:], x @ exact.T, x.bfloat16() @ exact.bfloat16().T)
        theirs = report.time(case, "torch", scaling.peer, sets, work)
        report.compare(f"FP8 with {scaling.name} and {rows} rows against torch", theirs, ours)


def _quantized(prologue: str, block_size: int, g: Any, x: Any, weight: Any) -> Any:
    half = x.shape[-1] // 2
    x = g.rms_norm(x, weight) if prologue == "norm" else g.swish(x[:, :half]) * x[:, half:]
    return g.quantize_dynamic(x, block_size=block_size)[0]


def _time_quantization(report: Report, prologue: str, width: int, block_size: int) -> None:
    rows, length = ROWS[-1], width if prologue == "norm" else width // 2
    sets = rotation(lambda: {"x": rand(rows, width), "weight": rand(width)})
    plan = CompiledGraph(partial(_quantized, prologue, block_size), sets[0])
    case = f"{prologue} and quantize m{rows} k{length} block {block_size or length}"
    report.time(case, OURS, plan, sets, Work(size_bytes=rows * (2 * width + length)))

    x, weight = sets[-1]["x"][-CHECKED_ROWS:].double(), sets[-1]["weight"].double()
    if prologue == "norm":
        exact = torch.nn.functional.rms_norm(x, [width], weight, 1e-5)
    else:
        exact = torch.nn.functional.silu(x[:, :length]) * x[:, length:]
    blocks = exact.unflatten(1, (-1, block_size or length))
    exact = (blocks / blocks.abs().amax(-1, keepdim=True) * torch.finfo(E4M3).max).flatten(1)
    check(case, plan.output[-CHECKED_ROWS:], exact, exact.float().to(E4M3))


def fp8(report: Report) -> None:
    for n, k in SHAPES:
        for scaling in SCALINGS:
            _time_products(report, scaling, n, k)
    for block_size in (0, BLOCK):
        _time_quantization(report, "norm", 4096, block_size)
        _time_quantization(report, "gate", 2 * 14336, block_size)
