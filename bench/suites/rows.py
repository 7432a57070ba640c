"""Norms, softmax, reductions, quantization, gather and RoPE, against eager PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from harness.compiled_graph import CompiledGraph, Formula, Tensors
from harness.timing import OURS, Report, Work, check, rand, rotation

VOCABULARY = 128_256
BLOCK = 128  # The elements that share a scale.
CHECKED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Tensors]
    formula: Formula
    peer: Callable[..., torch.Tensor]
    # Inputs of which the op reads only as much as it writes.
    looked_up: tuple[str, ...] = ()


def _random(**shapes: tuple[int, ...]) -> Callable[[], Tensors]:
    return lambda: {name: rand(*shape) for name, shape in shapes.items()}


def _integers(low: int, high: int, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device="cuda")


def _norms() -> Iterator[Case]:
    for shape in [(1, 4096), (4096, 8192), (16, 32, 128), (4096, 32, 128)]:
        yield Case(
            f"rms_norm {shape}",
            _random(x=shape, w=shape[-1:]),
            lambda g, x, w: g.rms_norm(x, w, epsilon=1e-5),
            lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        )
    for shape in [(4096, 4096), (32768, 768)]:
        yield Case(
            f"layer_norm {shape}",
            _random(x=shape, w=shape[-1:], b=shape[-1:]),
            lambda g, x, w, b: g.layer_norm(x, w, b),
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        )


def _along_axis(op: str, shape: tuple[int, ...], axis: int | None) -> Case:
    def formula(g: Any, x: Any) -> Any:
        return g.reduce(op, x, axis) if op in ("sum", "mean") else getattr(g, op)(x, axis=axis)

    def peer(x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = getattr(x, op)(dim=axis)
        return result

    return Case(f"{op} {shape} axis {axis}", _random(x=shape), formula, peer)


def _quantize(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    quotients = x.unflatten(-1, (-1, BLOCK)).float() / scale[..., None].float()
    return quotients.flatten(-2).clamp(-448, 448).to(torch.float8_e4m3fn)


def _quantizations() -> Iterator[Case]:
    rows, columns = 4096, 8192

    def scale() -> torch.Tensor:
        return rand(rows, columns // BLOCK).abs() + 0.01

    yield Case(
        "quantize to fp8",
        lambda: {"x": rand(rows, columns), "scale": scale()},
        lambda g, x, scale: g.quantize(x, scale, block_size=BLOCK, dtype="fp8_e4m3"),
        _quantize,
    )
    yield Case(
        "dequantize int8",
        lambda: {"x": _integers(-128, 128, rows, columns, dtype=torch.int8), "scale": scale()},
        lambda g, x, scale: g.dequantize(x, scale, block_size=BLOCK),
        lambda x, scale: (x.unflatten(-1, (-1, BLOCK)) * scale[..., None]).flatten(-2),
    )


def _rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def cases() -> Iterator[Case]:
    yield from _norms()
    yield _along_axis("softmax", (16384, 2048), 1)
    yield _along_axis("softmax", (131072, 197), 1)
    yield _along_axis("softmax", (8, VOCABULARY), 1)
    yield _along_axis("softmax", (64, 512, 768), 1)
    for axis in (0, 1, 2):
        yield _along_axis("mean", (64, 512, 768), axis)
    yield _along_axis("sum", (32768, 768), 0)
    yield _along_axis("sum", (32768, 768), None)
    yield _along_axis("argmax", (64, VOCABULARY), 1)
    yield from _quantizations()
    yield Case(
        "gather 8192 rows of 4096",
        lambda: {"x": rand(32768, 4096), "ids": _integers(0, 32768, 8192, dtype=torch.int64)},
        lambda g, x, ids: g.gather(x, ids),
        lambda x, ids: x.index_select(0, ids),
        looked_up=("x",),
    )
    yield Case(
        "rope (4096, 32, 128)",
        _random(x=(4096, 32, 128), cos=(4096, 64), sin=(4096, 64)),
        lambda g, x, cos, sin: g.rope(x, cos, sin),
        _rope,
    )


def _check(case: Case, output: torch.Tensor, inputs: Tensors) -> None:
    theirs = case.peer(**inputs)
    if output.dtype != torch.bfloat16:
        assert torch.equal(output.double(), theirs.double()), case.name
        return
    exact = case.peer(**{n: t.double() if t.is_floating_point() else t for n, t in inputs.items()})
    check(case.name, *(t.flatten()[-CHECKED_ELEMENTS:] for t in (output, exact, theirs)))


def rows(report: Report) -> None:
    for case in cases():
        sets = rotation(case.inputs)
        plan = CompiledGraph(case.formula, sets[0])
        read = (plan.output if name in case.looked_up else t for name, t in sets[0].items())
        work = Work(size_bytes=plan.output.nbytes + sum(t.nbytes for t in read))
        theirs = report.time(case.name, "torch", case.peer, sets, work)
        ours = report.time(case.name, OURS, plan, sets, work)
        _check(case, plan.output, sets[-1])
        report.compare("row ops against torch", theirs, ours)
