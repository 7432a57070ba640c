"""Attention on the portable kernels: in float32, and decode with the Hopper kernels disabled."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.compiled_graph import CompiledGraph
from harness.timing import OURS, Report, Work, rotation
from reference.accuracy import assert_accurate
from suites.attention import FP8, HOPPER_KERNELS, MIXED_LENGTHS
from suites.attention_case import Attention

# Batch, queries, keys, heads, head_dim, and whether it is causal.
FLOAT32 = [
    (8, 1024, 1024, 16, 64, False),
    (8, 1024, 1024, 16, 128, False),
    (8, 1024, 1024, 4, 256, False),
    (2, 4096, 4096, 12, 64, True),
    (64, 197, 197, 12, 64, False),
    (5, 777, 777, 8, 80, True),
    (8, 1, 4096, 8, 128, False),
]
CHECKED_QUERIES = 64


def time_float32(
    report: Report, batch: int, queries: int, keys: int, heads: int, head_dim: int, causal: bool
) -> None:
    def make() -> dict[str, torch.Tensor]:
        lengths = {"q": queries, "k": keys, "v": keys}
        return {
            name: torch.randn(batch, length, heads, head_dim, device="cuda")
            for name, length in lengths.items()
        }

    def peer(**inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = (inputs[name].transpose(1, 2) for name in "qkv")
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def formula(graph: Any, **inputs: Any) -> Any:
        return graph.attention(**inputs, causal=causal, dtype="float32")

    case = f"float32 b{batch} q{queries} kv{keys} h{heads} d{head_dim} causal={int(causal)}"
    work = Work(flops=4 * batch * queries * keys * heads * head_dim / (1 + causal))
    sets = rotation(make)
    theirs = report.time(case, "mem_efficient", peer, sets, work)
    plan = CompiledGraph(formula, sets[-1])
    report.compare(
        "float32 against mem_efficient", theirs, report.time(case, OURS, plan, sets, work)
    )

    q, k, v = (sets[-1][name][-1, :, -1].cpu() for name in "qkv")
    hidden = torch.ones(queries, keys, dtype=torch.bool).triu(1) & causal
    q, hidden, actual = (x[-CHECKED_QUERIES:] for x in (q, hidden, plan.output[-1, :, -1].cpu()))
    exact, baseline = (
        (q.to(t) @ k.to(t).T * head_dim**-0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v.to(t)
        for t in (torch.float64, torch.float32)
    )
    assert_accurate(actual.numpy(), exact.numpy(), baseline.numpy(), sum_length=keys, label=case)


def float32(report: Report) -> None:
    for shape in FLOAT32:
        time_float32(report, *shape)


def decode_variants(plain: Attention) -> dict[str, Attention]:
    return {
        "ragged": replace(plain, ragged=True),
        "page16": replace(plain, page_size=16),
        "page1": replace(plain, page_size=1),
        "bool-mask": replace(plain, mask_dtype=torch.bool),
        "additive-mask": replace(plain, mask_dtype=torch.bfloat16),
        "softcap": replace(plain, softcap=50.0),
        "fp8-cache": replace(plain, kv_dtype=FP8),
        "q8": replace(plain, q_len=8, causal=True),
        "d64": replace(plain, kv_heads=16, head_dim=64),
        "d256": replace(plain, kv_heads=4, head_dim=256),
        "d512": replace(plain, kv_heads=2, head_dim=512),
    }


def portable_decode(report: Report) -> None:
    """Every variant but the FP8 cache reads as many bytes as the plain case."""
    ours = f"{OURS}/portable"
    for plain in (Attention(1, 1, 8192, 32, 8, 128), Attention(8, 1, 4096, 32, 8, 128)):
        name = f"decode b{plain.batch} kv{plain.kv_len}"
        theirs = plain.time_peer(report, name, "fa2")
        plain_us = plain.time_ours(report, name, ours, HOPPER_KERNELS)
        report.compare("portable decode against fa2", theirs, plain_us)
        for label, case in decode_variants(plain).items():
            us = case.time_ours(report, f"{name} {label}", ours, HOPPER_KERNELS)
            report.compare(f"portable decode {label} against its plain case", plain_us, us)
    mixed = Attention(64, 1, max(MIXED_LENGTHS), 32, 8, 128, kv_lens=MIXED_LENGTHS)
    mixed.time_ours(report, "decode b64 kv128-32768", ours, HOPPER_KERNELS)
