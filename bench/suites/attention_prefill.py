"""Prefill beyond long plain sequences: masks, many short sequences, narrow values, FP8 caches."""

from dataclasses import replace

import torch

from harness.timing import OURS, Report
from suites.attention_problem import MASKS, Problem

SHORT_BATCHES = ((256, 32), (256, 64), (128, 128), (64, 197))


def _encoder(batch: int, length: int) -> Problem:
    lengths = (length,) * batch
    return Problem(
        q_lens=lengths,
        kv_lens=lengths,
        heads=12,
        kv_heads=12,
        head_dim=64,
        value_dim=64,
        dtype=torch.bfloat16,
        causal=False,
        options=frozenset(),
        page_size=16,
        window=0,
    )


def _with(problem: Problem, *options: str) -> Problem:
    return replace(problem, options=problem.options | set(options))


def _time_ours(report: Report, problem: Problem) -> float:
    us, kernels = problem.time_ours(str(problem))
    report.row(str(problem), OURS, us, kernels)
    return us


def _time_cudnn(report: Report, problem: Problem) -> float:
    us = problem.time_peers()["cudnn"]
    report.row(str(problem), "cudnn", us)
    return us


def masks(report: Report) -> None:
    for mask in sorted(MASKS):
        problem = _with(_encoder(32, 512), mask)
        theirs = _time_cudnn(report, problem)
        report.compare(f"{mask} against cudnn", theirs, _time_ours(report, problem))


def short(report: Report) -> None:
    """PyTorch takes no ragged batch, so both of ours meet its padded one."""
    for batch, length in SHORT_BATCHES:
        padded = _encoder(batch, length)
        theirs = _time_cudnn(report, padded)
        for layout, problem in (("padded", padded), ("ragged", _with(padded, "ragged"))):
            report.compare(f"short, {layout}, against cudnn", theirs, _time_ours(report, problem))


def prompts(report: Report) -> None:
    """Keys wider than the values, as latent attention's prompts have, and paged FP8 caches."""
    wide = replace(_encoder(4, 4096), heads=16, kv_heads=16, head_dim=192, value_dim=128)
    for problem in (wide, replace(wide, causal=True)):
        theirs = _time_cudnn(report, problem)
        report.compare("head_dim 192 and 128 against cudnn", theirs, _time_ours(report, problem))

    llama = replace(_encoder(1, 4096), heads=32, kv_heads=8, head_dim=128, value_dim=128)
    for queries in (4096, 512):
        paged = _with(replace(llama, q_lens=(queries,), causal=True), "paged")
        plain = _time_ours(report, paged)
        fp8 = _time_ours(report, _with(paged, "fp8 cache"))
        report.compare("prefill from an FP8 cache against our bfloat16", plain, fp8)
