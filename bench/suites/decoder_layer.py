"""A Llama-3-8B layer's four matmuls, each with the work around it, for a batch of decodes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from harness.compiled_graph import CompiledGraph, Formula, Tensors
from harness.timing import OURS, Report, Work, check, rand, rotation
from suites.dense import PROJECTIONS
from suites.llama import EPSILON, HEAD_DIM, HEADS, KV_HEADS

ROWS = (17, 32, 64, 128, 256)
SLOTS = 16  # Of each sequence's cache.
# Wraps each of the peer's pointwise functions.
Fuse = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], scale, EPSILON)


def _gate(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def _rope_and_append(
    qkv: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    qk, v = qkv.view(len(qkv), -1, HEAD_DIM).split((HEADS + KV_HEADS, KV_HEADS), 1)
    low, high = qk.chunk(2, -1)
    cos, sin = cos[positions, None], sin[positions, None]
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin), -1)
    sequences = torch.arange(len(qkv), device=qkv.device)
    keys[sequences, positions] = rotated[:, HEADS:]
    values[sequences, positions] = v
    return rotated[:, None]


def _our_qkv(g: Any, x: Any, w: Any, scale: Any, keys: Any, values: Any, **rope: Any) -> Any:
    heads = (g.rms_norm(x, scale, epsilon=EPSILON) @ w.T).reshape(x.shape[0], 1, -1, HEAD_DIM)
    positions = rope["positions"]
    rotated = g.rope(heads[:, :, :-KV_HEADS], rope["cos"], rope["sin"], positions.reshape(-1, 1))
    g.cache_append(keys, rotated[:, :, HEADS:], positions)
    g.cache_append(values, heads[:, :, -KV_HEADS:], positions)
    return rotated


def _our_gate(g: Any, x: Any, w: Any, scale: Any) -> Any:
    both = g.rms_norm(x, scale, epsilon=EPSILON) @ w.T
    half = w.shape[0] // 2
    return g.swish(both[:, :half]) * both[:, half:]


def _heads_inputs(rows: int) -> Tensors:
    angles = rand(SLOTS, HEAD_DIM // 2)
    caches = {name: rand(rows, SLOTS, KV_HEADS, HEAD_DIM) for name in ("keys", "values")}
    positions = torch.randint(SLOTS, (rows,), dtype=torch.int32, device="cuda")
    return {"cos": angles.cos(), "sin": angles.sin(), "positions": positions, **caches}


@dataclass(frozen=True)
class Part:
    formula: Formula
    peer: Callable[..., Tensor]
    inputs: Callable[[int, int, int], Tensors]  # Beside x and w, given the rows, N and K.


def _parts(fuse: Fuse) -> dict[str, Part]:
    norm, gate, heads = fuse(_norm), fuse(_gate), fuse(_rope_and_append)
    with_residual = Part(
        lambda _, x, w, residual: x @ w.T + residual,
        lambda x, w, residual: torch.addmm(residual, x, w.T),
        lambda rows, n, _: {"residual": rand(rows, n)},
    )
    return {
        "qkv": Part(
            _our_qkv,
            lambda x, w, scale, **rest: heads(functional.linear(norm(x, scale), w), **rest),
            lambda rows, _, k: {"scale": rand(k), **_heads_inputs(rows)},
        ),
        "out": with_residual,
        "gate_up": Part(
            _our_gate,
            lambda x, w, scale: gate(functional.linear(norm(x, scale), w)),
            lambda _rows, _n, k: {"scale": rand(k)},
        ),
        "down": with_residual,
    }


def _weights(n: int, k: int) -> list[Tensors]:
    return rotation(lambda: {"w": rand(n, k) * k**-0.5})


def decoder_layer(report: Report) -> None:
    compiled = _parts(lambda function: torch.compile(function, dynamic=False))
    eager = _parts(lambda function: function)
    for (name, n, k), rows in itertools.product(PROJECTIONS, ROWS):
        part, case = compiled[name], f"layer {name} m{rows} n{n} k{k}"
        inputs = {"x": rand(rows, k), **part.inputs(rows, n, k)}
        sets = [{**inputs, **w} for w in _weights(n, k)]
        work = Work(size_bytes=sets[0]["w"].nbytes)
        plan = CompiledGraph(part.formula, sets[0])
        theirs = report.time(case, "cublas+triton", part.peer, sets, work)
        ours = report.time(case, OURS, plan, sets, work)
        wide = {key: t.double() if t.is_floating_point() else t for key, t in sets[-1].items()}
        check(case, plan.output, eager[name].peer(**wide), eager[name].peer(**sets[-1]))
        report.compare(f"layer with {rows} rows against cublas and fused kernels", theirs, ours)
