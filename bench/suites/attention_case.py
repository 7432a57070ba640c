"""One attention problem: its inputs, our plan, the peers, and the check of our result."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.compiled_graph import CompiledGraph, Tensors
from harness.timing import Report, Work, check, rand, rotation
from reference.accuracy import FP8_RELATIVE_RMS_ERROR

PEERS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "mem_efficient": SDPBackend.EFFICIENT_ATTENTION,
}
CHECKED_ROWS = 96


@dataclass(frozen=True)
class Attention:
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False
    window: int = 0  # Keys that a causal query sees, itself included.
    page_size: int = 0
    ragged: bool = False
    q_lens: tuple[int, ...] = ()  # Of ragged queries, on keys that are not ragged.
    kv_lens: tuple[int, ...] = ()
    softcap: float | None = None
    alibi: bool = False
    mask_dtype: torch.dtype | None = None  # Of a random [batch, 1, q_len, kv_len].
    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16

    @property
    def work(self) -> Work:
        keys = sum(self.kv_lens) or self.batch * self.kv_len
        if self.q_len < self.kv_len:
            row_bytes = self.kv_heads * self.head_dim * self.kv_dtype.itemsize
            return Work(size_bytes=2 * keys * row_bytes)
        visible = self.q_len / (1 + self.causal)
        if self.window:
            visible = self.window * (1 - self.window / 2 / self.q_len)
        return Work(flops=4 * keys * visible * self.heads * self.head_dim)

    def time_peer(self, report: Report, case: str, peer: str) -> float:
        def call(**inputs: torch.Tensor) -> torch.Tensor:
            q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
            with sdpa_kernel(PEERS[peer]):
                return torch.nn.functional.scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    inputs.get("mask"),
                    is_causal=self.causal,
                    enable_gqa=self.heads != self.kv_heads,
                )

        return report.time(case, peer, call, rotation(self._dense_inputs), self.work)

    def time_ours(self, report: Report, case: str, name: str, disabled_kernels: str = "") -> float:
        sets = rotation(lambda: self._arrange(self._dense_inputs()))
        dense = self._dense_inputs()
        sets[-1] = self._arrange(dense)
        plan = CompiledGraph(self._formula, sets[-1], disabled_kernels)
        us = report.time(case, name, plan, sets, self.work)
        self._check(case, dense, plan.output)
        return us

    def _dense_inputs(self) -> Tensors:
        cache = self.batch, self.kv_len, self.kv_heads, self.head_dim
        inputs = {
            "q": rand(self.batch, self.q_len, self.heads, self.head_dim).to(self.q_dtype),
            "k": rand(*cache).to(self.kv_dtype),
            "v": rand(*cache).to(self.kv_dtype),
        }
        if self.alibi:
            inputs["alibi_slopes"] = torch.logspace(-1, -4, self.heads, device="cuda")
        if self.mask_dtype:
            mask = rand(self.batch, 1, self.q_len, self.kv_len)
            inputs["mask"] = mask > -1 if self.mask_dtype == torch.bool else mask
        return inputs

    def _arrange(self, dense: Tensors) -> Tensors:
        """Lays dense inputs out as the case asks. Pages are scattered at random."""
        inputs = dict(dense)
        indices = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
        if self.kv_lens or self.page_size:
            inputs["kv_lens"] = indices(self.kv_lens or [self.kv_len] * self.batch)
        if self.page_size:
            order = torch.randperm(self.batch * self.kv_len // self.page_size, device="cuda")
            inputs["page_table"] = order.argsort().int().view(self.batch, -1)
            for name in "kv":
                pages = dense[name].view(torch.uint8).unflatten(1, (-1, self.page_size))
                inputs[name] = pages.flatten(0, 1)[order].view(self.kv_dtype)
        if self.q_lens:
            inputs["q"] = torch.cat([q[:n] for q, n in zip(dense["q"], self.q_lens, strict=True)])
            inputs["q_ragged_offsets"] = indices([0, *itertools.accumulate(self.q_lens)])
        if self.ragged:
            inputs |= {name: dense[name].flatten(0, 1) for name in "qkv"}
            for name, length in (("q", self.q_len), ("kv", self.kv_len)):
                inputs[f"{name}_ragged_offsets"] = indices(range(self.batch + 1)) * length
        return inputs

    def _formula(self, graph: Any, **inputs: Any) -> Any:
        window = (self.window - 1, 0) if self.window else None
        return graph.attention(
            **inputs, causal=self.causal, window=window, softcap=self.softcap, dtype="bfloat16"
        )

    def _check(self, case: str, dense: Tensors, output: torch.Tensor) -> None:
        """Compares sampled rows with the plain formula."""
        assert output.float().isfinite().all(), f"{case}: an element was not written"
        sequences = output.flatten(0, -3).split(self.q_lens or self.q_len)
        for index in range(self.batch) if self.kv_lens else {0, self.batch - 1}:
            length = self.kv_lens[index] if self.kv_lens else self.kv_len
            queries = len(sequences[index])
            rows = torch.linspace(0, queries - 1, min(queries, CHECKED_ROWS)).long().cuda()
            behind = rows[:, None] + length - queries - torch.arange(length, device="cuda")
            hidden = (behind < 0) & self.causal | (behind >= (self.window or length))
            q = dense["q"][index].bfloat16()[rows].transpose(0, 1).unflatten(0, (self.kv_heads, -1))
            k, v = (dense[n][index, :length].bfloat16().transpose(0, 1)[:, None] for n in "kv")
            bias = torch.where(hidden, -torch.inf, 0.0)
            if self.alibi:
                bias = bias - dense["alibi_slopes"].view(self.kv_heads, -1, 1, 1) * behind.abs()
            if self.mask_dtype:
                mask = dense["mask"][index, 0, rows, :length]
                bias = bias + (mask.float().log() if self.mask_dtype == torch.bool else mask)
            exact, baseline = (
                self._plain(q.to(t), k.to(t), v.to(t), bias.to(t))
                for t in (torch.float64, torch.bfloat16)
            )
            actual = sequences[index][rows]
            if self.q_dtype == torch.bfloat16:
                check(case, actual, exact, baseline)
            else:
                error = (actual.double() - exact).norm() / exact.norm()
                assert error <= FP8_RELATIVE_RMS_ERROR, f"{case}: relative RMS error {error:.3f}"

    def _plain(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if self.softcap:
            scores = self.softcap * (scores / self.softcap).tanh()
        return ((scores + bias).softmax(-1) @ v).flatten(0, 1).transpose(0, 1)
