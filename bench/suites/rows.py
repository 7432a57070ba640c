"""Norms, softmax, reductions, scans, quantization and data movement, against eager PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from harness.compiled_graph import CompiledGraph, Formula, Tensors, dtype_name
from harness.timing import OURS, Report, Work, check, rand, rotation
from reference.accuracy import assert_accurate

VOCABULARY = 128_256
BLOCK = 128  # The elements that share a scale.
CHECKED_ELEMENTS = 1 << 15
FLOAT32_SUM_LENGTH = 16  # The least that a float32 case adds up.
BF16, F32 = torch.bfloat16, torch.float32
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Callable[[], Tensors]
    formula: Formula
    peer: Callable[..., torch.Tensor]
    # Inputs of which the op reads only as much as it writes.
    looked_up: tuple[str, ...] = ()


def _random(dtype: torch.dtype = BF16, **shapes: tuple[int, ...]) -> Callable[[], Tensors]:
    return lambda: {n: torch.randn(s, dtype=dtype, device="cuda") for n, s in shapes.items()}


def _integers(low: int, high: int, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device="cuda")


def _name(op: str, shape: Shape, dtype: torch.dtype) -> str:
    return f"{op} {shape}" if dtype == BF16 else f"{op} {shape} {dtype_name(dtype)}"


def _norms() -> Iterator[Case]:
    heads = [(16, 32, 128), (4096, 32, 128), (4096, 64, 64)]
    for shape in [(1, 4096), (64, 4096), (4096, 8192), (8192, 5120), (512, 65536), *heads]:
        yield Case(
            f"rms_norm {shape}",
            _random(x=shape, w=shape[-1:]),
            lambda g, x, w: g.rms_norm(x, w, epsilon=1e-5),
            lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
        )
    yield Case(
        "rms_norm of the 32 query heads in (4096, 48, 128)",
        _random(x=(4096, 48, 128), w=(128,)),
        lambda g, x, w: g.rms_norm(x[:, :32], w, epsilon=1e-5),
        lambda x, w: functional.rms_norm(x[:, :32], w.shape, w, 1e-5),
        looked_up=("x",),
    )
    shapes = [(128, 768), (4096, 4096), (32768, 768), (65536, 384), (16384, 1023)]
    for shape, dtype in [*((shape, BF16) for shape in shapes), ((16384, 768), F32)]:
        yield Case(
            _name("layer_norm", shape, dtype),
            _random(dtype, x=shape, w=shape[-1:], b=shape[-1:]),
            lambda g, x, w, b: g.layer_norm(x, w, b, dtype=x.dtype),
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        )
    for shape in [(128, 384), (2048, 768), (65536, 384), (16384, 1024)]:
        yield Case(
            f"layer_norm {shape} with a residual",
            _random(x=shape, r=shape, w=shape[-1:], b=shape[-1:]),
            lambda g, x, r, w, b: g.layer_norm(x + r, w, b),
            lambda x, r, w, b: functional.layer_norm(x + r, w.shape, w, b),
        )


def _along_axis(op: str, shape: Shape, axis: int | None, dtype: torch.dtype = BF16) -> Case:
    def formula(g: Any, x: Any) -> Any:
        if op in ("sum", "mean", "amax"):
            return g.reduce(op.removeprefix("a"), x, axis, dtype=x.dtype)
        if op == "log_softmax":
            shifted = x - g.reduce("max", x, axis, keep_dims=True)
            total = g.reduce("sum", g.exp(shifted), axis, keep_dims=True)
            return g.pointwise("sub", shifted, g.log(total), dtype=x.dtype)
        return g.argmax(x, axis) if op == "argmax" else getattr(g, op)(x, axis=axis, dtype=x.dtype)

    def peer(x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = getattr(x, op)(dim=axis)
        return result

    return Case(f"{_name(op, shape, dtype)} axis {axis}", _random(dtype, x=shape), formula, peer)


def _along_axes() -> Iterator[Case]:
    cube = 64, 512, 768
    short = [(1 << 21, 8), (1 << 19, 32), (131072, 77), (131072, 197)]
    long = [(8, VOCABULARY), (256, VOCABULARY), (1024, 32000), (512, 50257)]
    for shape in [(64, 128), (16384, 2048), *short, *long]:
        yield _along_axis("softmax", shape, 1)
    yield _along_axis("softmax", (8192, 2048), 1, F32)
    yield _along_axis("softmax", (16, 21, 65536), 1, F32)
    yield _along_axis("softmax", (32768, 768), 0)
    yield _along_axis("log_softmax", (1024, 32000), 1)
    yield _along_axis("log_softmax", (64, 1000), 1, F32)
    for axis in (0, 1):
        yield _along_axis("softmax", cube, axis)
    for axis in (0, 1, 2):
        yield _along_axis("mean", cube, axis)
    yield _along_axis("mean", (8, 128, 384), 1)
    yield _along_axis("mean", (256, 2048, 49), 2)
    yield _along_axis("mean", (64, 512, 767), 1)
    yield _along_axis("mean", cube, 1, F32)
    yield _along_axis("amax", (131072, 197), 1)
    yield _along_axis("sum", (4096, 8, 2048), 1)
    yield _along_axis("sum", (1 << 22, 4), 1, F32)
    yield _along_axis("sum", (32768, 768), 0)
    yield _along_axis("sum", (32768, 768), None)
    for shape in [(1, VOCABULARY), (64, VOCABULARY), (1024, 32000), (65536, 512)]:
        yield _along_axis("argmax", shape, 1)
    yield _along_axis("argmax", cube, 1)
    for shape, axis in [((64, 512), 1), ((4096, 4096), 1), ((4096, 4096), 0)]:
        yield _along_axis("cumsum", shape, axis, F32)
    yield _along_axis("cumsum", (1 << 24,), 0, F32)
    yield _along_axis("cumsum", (8192, 4096), 1)
    yield _along_axis("cumsum", (8, VOCABULARY), 1, F32)
    for shape in [(1, VOCABULARY), (64, VOCABULARY)]:
        yield Case(
            f"top_k 50 of {shape}",
            _random(x=shape),
            lambda g, x: g.top_k(x, 50),
            lambda x: x.topk(50).values,
        )


def _transpose(shape: Shape, order: Shape, dtype: torch.dtype = BF16) -> Case:
    return Case(
        f"{_name('transpose', shape, dtype)} to {order}",
        _random(dtype, x=shape),
        lambda g, x: g.pointwise("identity", g.transpose(x, order), dtype=x.dtype),
        lambda x: x.permute(order).contiguous(),
    )


def _gather(count: int, table: Shape) -> Case:
    return Case(
        f"gather {count} rows of {table[1]}",
        lambda: {"x": rand(*table), "ids": _integers(0, table[0], count, dtype=torch.int64)},
        lambda g, x, ids: g.gather(x, ids),
        lambda x, ids: x.index_select(0, ids),
        looked_up=("x",),
    )


def _moves() -> Iterator[Case]:
    yield _transpose((4096, 8192), (1, 0))
    yield _transpose((4096, 4096), (1, 0), F32)
    yield _transpose((128, 197, 768), (0, 2, 1))
    yield _transpose((8, 1024, 32, 128), (0, 2, 1, 3))
    for a, b, axis in [
        ((16, 2048), (16, 1024), 1),
        ((8192, 2048), (8192, 1024), 1),
        ((128, 1, 768), (128, 196, 768), 1),
    ]:
        yield Case(
            f"concatenate {a} and {b}",
            _random(a=a, b=b),
            lambda g, a, b, axis=axis: g.concatenate([a, b], axis),
            lambda a, b, axis=axis: torch.cat([a, b], axis),
        )
    yield _gather(16, (512, 4096))
    yield _gather(8192, (32768, 4096))
    yield _gather(65536, (250_000, 384))
    for tokens in (16, 4096):
        yield Case(
            f"rope ({tokens}, 32, 128)",
            _random(x=(tokens, 32, 128), cos=(tokens, 64), sin=(tokens, 64)),
            lambda g, x, cos, sin: g.rope(x, cos, sin),
            _rope,
        )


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
    for family in (_norms, _along_axes, _quantizations, _moves):
        yield from family()


def _check(case: Case, output: torch.Tensor, inputs: Tensors) -> None:
    theirs = case.peer(**inputs)
    if output.dtype not in (BF16, F32):
        assert torch.equal(output.double(), theirs.double()), case.name
        return
    exact = case.peer(**{n: t.double() if t.is_floating_point() else t for n, t in inputs.items()})
    step = output.numel() // CHECKED_ELEMENTS | 1
    samples = [t.flatten()[::step] for t in (output, exact, theirs)]
    if output.dtype == BF16:
        check(case.name, *samples)
    else:
        arrays = (sample.cpu().numpy() for sample in samples)
        assert_accurate(*arrays, sum_length=FLOAT32_SUM_LENGTH, label=case.name)


def time_case(report: Report, case: Case) -> None:
    sets = rotation(case.inputs)
    plan = CompiledGraph(case.formula, sets[0])
    read = (plan.output if name in case.looked_up else t for name, t in sets[0].items())
    work = Work(size_bytes=plan.output.nbytes + sum(t.nbytes for t in read))
    theirs = report.time(case.name, "torch", case.peer, sets, work)
    ours = report.time(case.name, OURS, plan, sets, work)
    _check(case, plan.output, sets[-1])
    report.compare("row ops against torch", theirs, ours)


def rows(report: Report) -> None:
    for case in cases():
        time_case(report, case)
