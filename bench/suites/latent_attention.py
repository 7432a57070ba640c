"""Latent attention, with DeepSeek-V3's sizes: 576-wide keys whose first 512 are the values."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import OURS, Report, Work, check, microseconds, rand, rotation
from suites.attention import FP8

HEAD_DIM, V_HEAD_DIM = 576, 512
SCALE = 192**-0.5
CHECKED_QUERIES = 4


@dataclass(frozen=True)
class Latent:
    """Sequences with so many queries and keys, under a causal mask."""

    name: str
    heads: int
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    page_size: int = 64  # 0 for a cache that is not paged.
    cache_dtype: torch.dtype = torch.bfloat16

    def time(self, report: Report, disabled_kernels: str = "") -> float:
        sets = rotation(self._inputs)
        plan = CompiledGraph(self._formula, sets[-1], disabled_kernels)
        us = microseconds(plan, sets)
        pairs = sum(q * (k - (q - 1) / 2) for q, k in zip(self.q_lens, self.kv_lens, strict=True))
        rates = (
            Work(size_bytes=self.cache_dtype.itemsize * HEAD_DIM * sum(self.kv_lens)).rate(us),
            Work(flops=2 * (HEAD_DIM + V_HEAD_DIM) * self.heads * pairs).rate(us),
        )
        case = f"latent h{self.heads} {self.name}"
        report.row(case, OURS, us, *rates, plan.kernels)
        self._check(case, sets[-1], plan.output)
        return us

    def _inputs(self) -> Tensors:
        batch, keys = len(self.kv_lens), max(self.kv_lens)
        q = rand(sum(self.q_lens), self.heads, HEAD_DIM)
        inputs = {"kv_lens": torch.tensor(self.kv_lens, dtype=torch.int32, device="cuda")}
        if len(set(self.q_lens)) == 1:
            q = q.unflatten(0, (batch, -1))
        else:
            offsets = [0, *itertools.accumulate(self.q_lens)]
            inputs["q_ragged_offsets"] = torch.tensor(offsets, dtype=torch.int32, device="cuda")
        if not self.page_size:
            return inputs | {"q": q, "cache": rand(batch, keys, 1, HEAD_DIM).to(self.cache_dtype)}
        used = torch.arange(0, keys, self.page_size, device="cuda") < inputs["kv_lens"][:, None]
        pages = int(used.sum())
        table = torch.zeros(used.shape, dtype=torch.int32, device="cuda")
        table[used] = torch.randperm(pages, dtype=torch.int32, device="cuda")
        cache = rand(pages, self.page_size, 1, HEAD_DIM).to(self.cache_dtype)
        return inputs | {"q": q, "cache": cache, "page_table": table}

    def _formula(self, graph: Any, q: Any, cache: Any, **inputs: Any) -> Any:
        values = cache[..., :V_HEAD_DIM]
        return graph.attention(q, cache, values, **inputs, causal=True, scale=SCALE)

    def _check(self, case: str, inputs: Tensors, output: torch.Tensor) -> None:
        """Compares the last queries of the first and last sequence with the plain formula."""
        assert output.isfinite().all(), f"{case}: an element was not written"
        for index in {0, len(self.q_lens) - 1}:
            end, count = sum(self.q_lens[: index + 1]), min(self.q_lens[index], CHECKED_QUERIES)
            q, actual = (
                x.view(-1, *x.shape[-2:])[end - count : end] for x in (inputs["q"], output)
            )
            pages = inputs["page_table"][index] if self.page_size else index
            keys = inputs["cache"].bfloat16()[pages].view(-1, HEAD_DIM)[: self.kv_lens[index]]
            hidden = torch.ones(count, len(keys), dtype=torch.bool, device="cuda")
            hidden = hidden.triu(len(keys) - count + 1)[:, None]
            exact, baseline = (
                (q.to(t) @ keys.to(t).T * SCALE).masked_fill(hidden, -torch.inf).softmax(-1)
                @ keys[:, :V_HEAD_DIM].to(t)
                for t in (torch.float64, torch.bfloat16)
            )
            check(case, actual, exact, baseline)


def cases(heads: int) -> list[Latent]:
    def uniform(batch: int, queries: int, keys: int, page_size: int = 64) -> Latent:
        name = f"b{batch} q{queries} kv{keys} page{page_size}"
        return Latent(name, heads, (queries,) * batch, (keys,) * batch, page_size)

    uneven = tuple(round(128 * 256 ** (i * 13 % 32 / 31)) for i in range(32))
    return [
        uniform(32, 1, 4096),
        uniform(1, 1, 4096),
        uniform(1, 1, 65536),
        uniform(128, 1, 1000),
        uniform(32, 1, 4096, page_size=1),
        uniform(32, 1, 4096, page_size=0),
        replace(uniform(32, 1, 4096), name="b32 q1 kv4096 fp8-cache", cache_dtype=FP8),
        uniform(32, 2, 4096),
        Latent("b32 q1 kv128-32768", heads, (1,) * 32, uneven),
        Latent("b32 q1-4 kv4096", heads, (1, 2, 3, 4) * 8, (4096,) * 32),
        Latent("31 decodes and a chunk of 512", heads, (1,) * 31 + (512,), (2048,) * 32),
    ]


def latent(report: Report) -> None:
    for heads in (16, 128):
        for case in cases(heads):
            case.time(report)
