"""The matmul and pointwise suites."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, rand, rotation

# The four projections of a Llama-3-8B layer: name, N (columns), K.
PROJECTIONS = [
    ("qkv", 6144, 4096),
    ("out", 4096, 4096),
    ("gate_up", 28672, 4096),
    ("down", 4096, 14336),
]
CHECKED_ROWS = 32

ENCODER_WIDTHS, ENCODER_ROWS = (384, 768, 1024), (32, 512, 4096)

POINTWISE_SHAPE = 16384, 8192
# A name, the inputs, and the same chain for us and for PyTorch.
CHAINS: list[tuple[str, str, Callable[..., Any], Callable[..., Any]]] = [
    ("neg", "a", lambda _, a: -a, lambda a: -a),
    ("a*b+c", "abc", lambda _, a, b, c: a * b + c, lambda a, b, c: a * b + c),
    ("swiglu", "ab", lambda g, a, b: g.swish(a) * b, lambda a, b: functional.silu(a) * b),
    (
        "bias+gelu",
        "ar",
        lambda g, a, r: g.gelu_tanh(a + r),
        lambda a, r: functional.gelu(a + r, approximate="tanh"),
    ),
    ("erf-gelu", "a", lambda g, a: g.gelu(a), lambda a: functional.gelu(a)),  # noqa: PLW0108
    (
        "five-ops",
        "ab",
        lambda g, a, b: g.tanh(a * b + a) * g.relu(b),
        lambda a, b: torch.tanh(a * b + a) * torch.relu(b),
    ),
]


def _weights(columns: int, k: int) -> Tensors:
    return {"w": rand(columns, k)}


def linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, w)


def gemm(report: Report) -> None:
    for name, columns, k in PROJECTIONS:
        weights = rotation(partial(_weights, columns, k))
        for rows in (1, 16, 128, 4096):
            x = rand(rows, k)
            sets = [{"x": x, **w} for w in weights]
            case = f"gemm {name} m{rows} n{columns} k{k}"
            plan = CompiledGraph(lambda _, x, w: x @ w.T, sets[0])
            w = sets[-1]["w"]
            work = Work(flops=2 * rows * w.numel()) if rows > 128 else Work(size_bytes=w.nbytes)
            theirs = report.time(case, "cublas", linear, sets, work)
            ours = report.time(case, OURS, plan, sets, work)
            last = x[-CHECKED_ROWS:]
            check(case, plan.output[-CHECKED_ROWS:], last.double() @ w.double().T, last @ w.T)
            report.compare(f"gemm with {rows} rows against cublas", theirs, ours)
            if rows <= 16:
                report.compare("gemm with 1 and 16 rows against cublas", theirs, ours)


def _gate(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def swiglu(report: Report) -> None:
    """The gate and up projections and their product, against cuBLAS and one kernel after it."""
    _, columns, k = PROJECTIONS[2]
    rows, half = 4096, columns // 2

    def formula(g: Any, x: Any, w: Any) -> Any:
        both = x @ w.T
        return g.swish(both[:, :half]) * both[:, half:]

    x = rand(rows, k) * k**-0.5
    sets = [{"x": x, **w} for w in rotation(partial(_weights, columns, k))]
    case, work = f"swiglu m{rows} n{columns} k{k}", Work(flops=2 * rows * columns * k)
    fused_gate = torch.compile(_gate, dynamic=False)
    plan = CompiledGraph(formula, sets[0])
    theirs = report.time(case, "cublas+triton", lambda x, w: fused_gate(linear(x, w)), sets, work)
    ours = report.time(case, OURS, plan, sets, work)
    last, w = x[-CHECKED_ROWS:], sets[-1]["w"]
    check(case, plan.output[-CHECKED_ROWS:], _gate(last.double() @ w.double().T), _gate(last @ w.T))
    report.compare("swiglu against cublas and a fused pointwise kernel", theirs, ours)


def _feed_forward(g: Any, x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return g.layer_norm(x + (g.gelu(x @ w1.T + b1) @ w2.T + b2))


def _torch_feed_forward(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> torch.Tensor:
    h = functional.gelu(functional.linear(x, w1, b1))
    return functional.layer_norm(x + functional.linear(h, w2, b2), x.shape[-1:])


def encoder(report: Report) -> None:
    """A BERT layer's feed-forward half, with its residual and norm, against eager PyTorch."""
    for width, rows in itertools.product(ENCODER_WIDTHS, ENCODER_ROWS):
        inner = 4 * width
        weights = {"w1": rand(inner, width) * width**-0.5, "w2": rand(width, inner) * inner**-0.5}
        weights |= {"b1": rand(inner), "b2": rand(width)}
        sets = [{"x": rand(rows, width), **weights} for _ in range(16)]
        case, work = f"encoder m{rows} width{width}", Work(flops=4 * rows * width * inner)
        plan = CompiledGraph(_feed_forward, sets[0])
        theirs = report.time(case, "torch", _torch_feed_forward, sets, work)
        ours = report.time(case, OURS, plan, sets, work)
        last = {**weights, "x": sets[-1]["x"][-CHECKED_ROWS:]}
        exact = _torch_feed_forward(**{name: tensor.double() for name, tensor in last.items()})
        check(case, plan.output[-CHECKED_ROWS:], exact, _torch_feed_forward(**last))
        report.compare(f"encoder with {rows} rows against eager PyTorch", theirs, ours)


def pointwise(report: Report) -> None:
    for name, inputs, formula, peer in CHAINS:
        shapes = {n: POINTWISE_SHAPE[-1:] if n == "r" else POINTWISE_SHAPE for n in inputs}
        sets = [{n: rand(*shape) for n, shape in shapes.items()} for _ in range(2)]
        case = f"pointwise {name}"
        plan = CompiledGraph(formula, sets[0])
        work = Work(size_bytes=plan.output.nbytes + sum(t.nbytes for t in sets[0].values()))
        report.time(case, "torch", peer, sets, work)
        report.time(case, OURS, plan, sets, work)
        last = {n: t[-CHECKED_ROWS:] if t.dim() > 1 else t for n, t in sets[-1].items()}
        exact = peer(**{n: t.double() for n, t in last.items()})
        check(case, plan.output[-CHECKED_ROWS:], exact, peer(**last))
