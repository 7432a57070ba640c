"""The grouped matmul of a mixture of experts, against PyTorch's on rows that are sorted already."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, rand

EXPERTS, SLOTS, N, K = 128, 8, 1536, 2048
TOKENS = (1, 32, 512, 4096)
MX_BLOCK = 32
# With one token, this many routings between them read every expert, and far more than L2 holds.
ROUTINGS = EXPERTS // SLOTS


def _routings(tokens: int) -> list[torch.Tensor]:
    """Each is [tokens, SLOTS]. A token's experts differ, within a routing and between them."""
    shuffled = torch.rand(tokens, EXPERTS, device="cuda").argsort(1).int()
    return [ids.contiguous() for ids in shuffled.split(SLOTS, 1)][: ROUTINGS if tokens == 1 else 2]


def _sorted_for_torch(x: torch.Tensor, ids: torch.Tensor) -> Tensors:
    flat = ids.flatten().long()
    ends = flat.bincount(minlength=EXPERTS).cumsum(0).int()
    return {"rows": x[flat.argsort(stable=True) // SLOTS, 0], "ends": ends}


def _torch_grouped(rows: torch.Tensor, ends: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return torch._grouped_mm(rows, w.transpose(1, 2), offs=ends)


def _grouped(g: Any, x: Any, ids: Any, w: Any, scale: Any = None) -> Any:
    return g.grouped_matmul(x, w.T, ids, b_scale=None if scale is None else scale.T)


def _mxfp4() -> Tensors:
    def random_bytes(low: int, high: int, length: int) -> torch.Tensor:
        return torch.randint(low, high, (EXPERTS, N, length), dtype=torch.uint8, device="cuda")

    return {"w": random_bytes(0, 256, K // 2), "scale": random_bytes(118, 122, K // MX_BLOCK)}


def _dequantized(weights: Tensors, ids: torch.Tensor) -> torch.Tensor:
    """The [N, K] matrices of some experts, in float64."""
    w = weights["w"][ids]
    if "scale" not in weights:
        return w.double()
    numbers = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    values = torch.from_numpy(numbers).cuda()[torch.stack([w & 0xF, w >> 4], -1).flatten(2).int()]
    return values * (weights["scale"][ids].double() - 127).exp2().repeat_interleave(MX_BLOCK, 2)


def _work(ids: torch.Tensor, weights: Tensors) -> Work:
    if len(ids) > 512:
        return Work(flops=2 * ids.numel() * N * K)
    return Work(
        size_bytes=len(set(ids.flatten().tolist())) * sum(w[0].nbytes for w in weights.values())
    )


def experts(report: Report) -> None:
    dense = {"w": rand(EXPERTS, N, K) * K**-0.5}
    formats: dict[str, tuple[Tensors, dict[str, str]]] = {
        "bfloat16": (dense, {}),
        "mxfp4": (_mxfp4(), {"w": "fp4_e2m1", "scale": "fp8_e8m0"}),
    }
    for tokens in TOKENS:
        x, routings = rand(tokens, 1, K), _routings(tokens)
        sets = [{**_sorted_for_torch(x, ids), **dense} for ids in routings]
        work = _work(routings[0], dense)
        theirs = report.time(f"bfloat16 tokens{tokens}", "grouped_mm", _torch_grouped, sets, work)
        for name, (weights, byte_types) in formats.items():
            case = f"{name} tokens{tokens}"
            sets = [{"x": x, "ids": ids, **weights} for ids in routings]
            plan = CompiledGraph(_grouped, sets[0], byte_types=byte_types)
            ours = report.time(case, OURS, plan, sets, _work(routings[0], weights))
            for token in {0, tokens - 1}:
                exact, row = _dequantized(weights, routings[-1][token]), x[token, 0]
                check(case, plan.output[token], exact @ row.double(), exact.bfloat16() @ row)
            report.compare(f"{name} experts against grouped_mm in bfloat16", theirs, ours)
