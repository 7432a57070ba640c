"""Mixtures of experts: the grouped matmul against PyTorch's, and models' whole blocks."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, memory_bytes_per_us, microseconds, rand

EXPERTS, SLOTS, N, K = 128, 8, 1536, 2048
TOKENS = (1, 32, 512, 4096)
BLOCK_TOKENS = (1, 64, 4096)
LAYERS = 6  # Between them they read far more than L2 holds.
EPSILON, LIMIT, BETA = 1e-6, 7.0, 1.702
# The types that each format's tensors of bytes hold.
FORMATS: dict[str, dict[str, str]] = {
    "bfloat16": {},
    "mxfp4": {"w": "fp4_e2m1", "scale": "fp8_e8m0"},
    "int4": {"w": "int4"},
    "fp8": {"w": "fp8_e4m3"},
    "int8": {},
}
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


def _weights(form: str, experts: int, n: int, k: int) -> Tensors:
    """[experts, n, k] in one of FORMATS, with results of about the size of the inputs."""

    def random_bytes(low: int, high: int, length: int) -> torch.Tensor:
        return torch.randint(low, high, (experts, n, length), dtype=torch.uint8, device="cuda")

    def scales(spread: float, *shape: int) -> torch.Tensor:
        return (torch.rand(experts, *shape, device="cuda") + 0.5) * k**-0.5 / spread

    if form == "mxfp4":
        return {"w": random_bytes(0, 256, k // 2), "scale": random_bytes(118, 122, k // 32)}
    if form == "int4":
        return {"w": random_bytes(0, 256, k // 2), "scale": scales(4, n, k // 128).bfloat16()}
    if form == "int8":
        return {"w": random_bytes(0, 256, k).view(torch.int8), "scale": scales(64, n, 1)}
    if form == "fp8":
        codes = rand(experts, n, k).to(torch.float8_e4m3fn).view(torch.uint8)
        return {"w": codes, "scale": scales(1, n // 128, k // 128)}
    return {"w": rand(experts, n, k).mul_(k**-0.5)}


def _dequantized(form: str, weights: Tensors, ids: torch.Tensor) -> torch.Tensor:
    """The [n, k] matrices of some experts, in float64."""
    w = weights["w"][ids]
    if form == "bfloat16":
        return w.double()
    scale = weights["scale"][ids].double()
    if form in ("mxfp4", "int4"):
        dtype = ml_dtypes.int4 if form == "int4" else ml_dtypes.float4_e2m1fn
        numbers = torch.from_numpy(np.arange(16, dtype=np.uint8).view(dtype).astype(np.float64))
        w = numbers.cuda()[torch.stack([w & 0xF, w >> 4], -1).flatten(2).int()]
    elif form == "fp8":
        w = w.view(torch.float8_e4m3fn)
    for axis in (1, 2):
        scale = scale.repeat_interleave(w.shape[axis] // scale.shape[axis], axis)
    return w.double() * ((scale - 127).exp2() if form == "mxfp4" else scale)


def _expert_bytes(ids: torch.Tensor, weights: Tensors) -> int:
    return len(ids.unique()) * sum(int(w[0].nbytes) for w in weights.values())


def _work(ids: torch.Tensor, weights: Tensors) -> Work:
    if len(ids) > 512:
        return Work(flops=2 * ids.numel() * N * K)
    return Work(size_bytes=_expert_bytes(ids, weights))


def grouped_matmuls(report: Report) -> None:
    """PyTorch gets rows that are sorted already."""
    formats = {form: _weights(form, EXPERTS, N, K) for form in FORMATS}
    dense = formats["bfloat16"]
    for tokens in TOKENS:
        x, routings = rand(tokens, 1, K), _routings(tokens)
        sets = [{**_sorted_for_torch(x, ids), **dense} for ids in routings]
        work = _work(routings[0], dense)
        theirs = report.time(f"bfloat16 tokens{tokens}", "grouped_mm", _torch_grouped, sets, work)
        for form, weights in formats.items():
            case = f"{form} tokens{tokens}"
            sets = [{"x": x, "ids": ids, **weights} for ids in routings]
            plan = CompiledGraph(_grouped, sets[0], byte_types=FORMATS[form])
            ours = report.time(case, OURS, plan, sets, _work(routings[0], weights))
            for token in {0, tokens - 1}:
                exact, row = _dequantized(form, weights, routings[-1][token]), x[token, 0]
                check(case, plan.output[token], exact @ row.double(), exact.bfloat16() @ row)
            report.compare(f"{form} experts against grouped_mm in bfloat16", theirs, ours)


@dataclass(frozen=True)
class Block:
    """x + mixture(rms_norm(x)), node for node as kernelwire.models builds it."""

    experts: int
    slots: int
    width: int
    inner: int
    form: str
    is_clamped: bool = False  # It then has biases too.

    def weights(self) -> Tensors:
        tensors = {"norm": rand(self.width) / 8 + 1}
        tensors["router"] = rand(self.experts, self.width) * self.width**-0.5
        shapes = {"up": (2 * self.inner, self.width), "down": (self.width, self.inner)}
        for name, (n, k) in shapes.items():
            parts = _weights(self.form, self.experts, n, k)
            tensors |= {f"{name}_{part}": tensor for part, tensor in parts.items()}
            if self.is_clamped:
                tensors[f"{name}_bias"] = rand(self.experts, n)
        if self.is_clamped:
            tensors["router_bias"] = rand(self.experts).float() / 64
        return tensors

    def byte_types(self) -> dict[str, str]:
        types = FORMATS[self.form].items()
        return {f"{name}_{part}": dtype for name in ("up", "down") for part, dtype in types}

    def __call__(self, g: Any, x: Any, **w: Any) -> Any:
        def project(name: str, rows: Any) -> Any:
            scale = w[f"{name}_scale"].T if f"{name}_scale" in w else None
            return g.grouped_matmul(
                rows, w[f"{name}_w"].T, ids, w.get(f"{name}_bias"), b_scale=scale
            )

        h = g.rms_norm(x, w["norm"], epsilon=EPSILON)
        logits = g.matmul(h, w["router"].T, dtype="float32")
        if self.is_clamped:
            logits = g.pointwise("add", logits, w["router_bias"], dtype="float32")
        best, ids = g.top_k(logits, self.slots, index_dtype="int32")
        shares = g.softmax(best)
        both = project("up", h[:, None])
        gate, up = both[..., : self.inner], both[..., self.inner :]
        if self.is_clamped:
            h = g.swish(g.minimum(gate, LIMIT), BETA) * (g.relu(up, lower=-LIMIT, upper=LIMIT) + 1)
        else:
            h = g.swish(gate) * up
        terms = g.pointwise("mul", project("down", h), shares[..., None], dtype="bfloat16")
        return x + g.reduce("sum", terms, 1)

    def route(self, x: torch.Tensor, w: Tensors) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The normalized rows, and their experts' shares and ids."""
        h = torch.rms_norm(x.double(), [self.width], w["norm"].double(), EPSILON)
        logits = h.bfloat16().double() @ w["router"].double().T + w.get("router_bias", 0)
        best, ids = logits.topk(self.slots)
        return h, best.softmax(-1), ids

    def reference(self, row: torch.Tensor, w: Tensors, dtype: torch.dtype) -> torch.Tensor:
        """For one token, with every intermediate rounded to `dtype`."""

        def project(name: str, rows: torch.Tensor) -> torch.Tensor:
            parts = {part: w[f"{name}_{part}"] for part in ("w", "scale") if f"{name}_{part}" in w}
            y = (_dequantized(self.form, parts, ids).to(dtype) @ rows.to(dtype)[..., None])[..., 0]
            return y + w[f"{name}_bias"][ids] if self.is_clamped else y

        h, shares, ids = self.route(row, w)
        gate, up = project("up", h).chunk(2, -1)
        if self.is_clamped:
            gate = gate.clamp(max=LIMIT)
            h = gate * (BETA * gate).sigmoid() * (up.clamp(-LIMIT, LIMIT) + 1)
        else:
            h = gate * gate.sigmoid() * up
        return row + (project("down", h) * shares[:, None].to(dtype)).sum(0)


BLOCKS = {
    "Qwen3-30B-A3B": Block(128, 8, 2048, 768, "bfloat16"),
    "gpt-oss-20b": Block(32, 4, 2880, 2880, "mxfp4", is_clamped=True),
}


def _chain(block: Block, g: Any, x: Any, **w: Any) -> Any:
    for layer in range(LAYERS):
        prefix = f"{layer}."
        x = block(g, x, **{n.removeprefix(prefix): t for n, t in w.items() if n.startswith(prefix)})
    return x


def _by_layer(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{i}.{name}": each for i, layer in enumerate(layers) for name, each in layer.items()}


def time_block(block: Block, layers: Sequence[Tensors], tokens: int) -> tuple[float, float]:
    """The microseconds and bytes of one block, in a chain where launches overlap as in a model."""
    inputs = [rand(tokens, block.width) for _ in range(4 if tokens == 1 else 1)]
    single = CompiledGraph(block, {"x": inputs[0], **layers[0]}, byte_types=block.byte_types())
    sizes = []
    for x in inputs:
        y = x
        for layer in layers:
            sizes.append(_block_bytes(block, {"x": y, **layer}))
            row, y = y[-1], single(x=y, **layer).clone()
    exact, baseline = (block.reference(row, layer, t) for t in (torch.float64, torch.bfloat16))
    check(str(block), y[-1], exact, baseline)

    sets = [{"x": x, **_by_layer(layers)} for x in inputs]
    byte_types = _by_layer([block.byte_types()] * LAYERS)
    chain = CompiledGraph(functools.partial(_chain, block), sets[0], byte_types=byte_types)
    us = microseconds(chain, sets) / LAYERS
    assert torch.equal(chain.output, y), f"{block} gives another result in a chain"
    return us, statistics.mean(sizes)


def expert_blocks(report: Report) -> None:
    """A share is of the speed at which this GPU reads memory, over the weights that are needed."""
    bytes_per_us = memory_bytes_per_us()
    for name, block in BLOCKS.items():
        layers = [block.weights() for _ in range(LAYERS)]
        for tokens in BLOCK_TOKENS:
            us, size_bytes = time_block(block, layers, tokens)
            rate = f"{size_bytes / us / bytes_per_us:.0%} of the memory's speed"
            if tokens > 512:
                rate = Work(flops=6 * tokens * block.slots * block.width * block.inner).rate(us)
            report.row(f"{name} block tokens{tokens}", OURS, us, rate)


def _block_bytes(block: Block, inputs: Tensors) -> int:
    stacked = {name: w for name, w in inputs.items() if name.startswith(("up", "down"))}
    *_, ids = block.route(inputs["x"], inputs)
    return _expert_bytes(ids, stacked) + int(inputs["router"].nbytes)


def experts(report: Report) -> None:
    grouped_matmuls(report)
    expert_blocks(report)
