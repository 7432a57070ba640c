"""The attention suites."""

from dataclasses import replace

import numpy as np
import torch

from harness.timing import OURS, Report
from suites.attention_case import Attention

FP8 = torch.float8_e4m3fn
HOPPER_KERNELS = "flash_attn/hopper"


def _prefill(
    batch: int, length: int, heads: int, kv_heads: int, dim: int, causal: bool
) -> Attention:
    return Attention(batch, length, length, heads, kv_heads, dim, causal)


PREFILL = [
    _prefill(16384 // length, length, 2048 // dim, 2048 // dim, dim, causal)
    for dim in (64, 128, 256)
    for length in (1024, 4096, 16384)
    for causal in (False, True)
] + [_prefill(1, length, 32, 8, 128, causal=True) for length in (512, 2048, 8192)]
WIDE = _prefill(1, 4096, 4, 4, 512, causal=False)
UNEVEN = [
    _prefill(15, 1100, 28, 28, 64, causal=False),
    _prefill(5, 3001, 25, 25, 64, causal=True),
    _prefill(4, 4000, 14, 2, 128, causal=False),
    _prefill(3, 777, 40, 8, 128, causal=True),
    _prefill(2, 5555, 10, 5, 256, causal=True),
]

DECODE = [
    Attention(batch, 1, keys, 32, 8, 128)
    for batch, keys in ((1, 1024), (1, 8192), (1, 32768), (16, 1024), (16, 8192), (64, 4096))
]
UNEVEN_DECODE = [
    Attention(3, 1, 5000, 28, 4, 128),
    Attention(24, 1, 3333, 40, 10, 128),
    Attention(8, 1, 2500, 12, 12, 64),
    Attention(2, 1, 3000, 72, 72, 128),
]
# From 128 to 32k keys, evenly on a logarithmic scale, in a scrambled order.
MIXED_LENGTHS = tuple(round(128 * 256 ** (i * 37 % 64 / 63)) for i in range(64))


def _name(a: Attention) -> str:
    heads = f"h{a.heads}/{a.kv_heads} d{a.head_dim}"
    if a.q_len == a.kv_len:
        return f"prefill b{a.batch} s{a.q_len} {heads} causal={int(a.causal)}"
    return f"decode b{a.batch} kv{a.kv_len}" + ("" if heads == "h32/8 d128" else f" {heads}")


def _against(report: Report, label: str, case: Attention, peer: str) -> tuple[float, float]:
    theirs = case.time_peer(report, _name(case), peer)
    ours = case.time_ours(report, _name(case), OURS)
    report.compare(f"{label} against {peer}", theirs, ours)
    return theirs, ours


def _variant(report: Report, label: str, case: Attention, plain_us: float) -> None:
    ours = case.time_ours(report, f"{_name(case)} {label}", OURS)
    report.compare(f"{_name(case).split()[0]} {label} against our plain", plain_us, ours)


def prefill(report: Report) -> None:
    for case in PREFILL:
        times = _against(report, "prefill", case, "cudnn")
        if case.head_dim <= 128:
            report.compare("prefill at head_dim 64 and 128 against cudnn", *times)
    _against(report, "head_dim 512", WIDE, "mem_efficient")


def portable(report: Report) -> None:
    for case in PREFILL:
        theirs = case.time_peer(report, _name(case), "fa2")
        ours = case.time_ours(report, _name(case), f"{OURS}/portable", HOPPER_KERNELS)
        report.compare("the portable kernel against fa2", theirs, ours)


def variants(report: Report) -> None:
    for case in PREFILL:
        if case.q_len < 4096 or case.heads != case.kv_heads:
            continue
        others = {}
        if case.causal:
            others["ragged"] = replace(case, ragged=True)
            others["page64"] = replace(case, page_size=64)
        if case.causal and case.q_len == 16384:
            others["window1024"] = replace(case, window=1024)
        if case.head_dim >= 128 and case.q_len == 16384:
            others["fp8"] = replace(case, q_dtype=FP8, kv_dtype=FP8)
        if others:
            plain = case.time_ours(report, _name(case), OURS)
            for label, other in others.items():
                _variant(report, label, other, plain)


def decode(report: Report) -> None:
    for case in DECODE:
        _, plain = _against(report, "decode", case, "cudnn")
        _variant(report, "page16", replace(case, page_size=16), plain)
        if case in DECODE[-2:]:
            _variant(report, "fp8-cache", replace(case, kv_dtype=FP8), plain)
            for queries in (2, 4, 8):
                _variant(report, f"q{queries}", replace(case, q_len=queries, causal=True), plain)
    mixed = Attention(64, 1, max(MIXED_LENGTHS), 32, 8, 128, kv_lens=MIXED_LENGTHS)
    mixed.time_ours(report, "decode b64 kv128-32768", OURS)


def _lengths(batch: int, least: int, most: int) -> tuple[int, ...]:
    return tuple(np.random.default_rng(0).integers(least, most, batch, endpoint=True).tolist())


SERVING = [
    Attention(batch, 1, most, *heads, page_size=64, kv_lens=_lengths(batch, least, most))
    for heads in ((32, 8, 128), (64, 8, 64))
    for batch, least, most in ((16, 1024, 3072), (64, 256, 768), (512, 128, 256))
]


def serving(report: Report) -> None:
    """Decode steps as a server has them: paged, and with sequences of many lengths."""
    for case in SERVING:
        case.time_ours(report, _name(case), OURS)
        replace(case, kv_dtype=FP8).time_ours(report, f"{_name(case)} fp8-cache", OURS)


def _mixed_step(report: Report) -> None:
    decodes = Attention(63, 1, 2048, 32, 8, 128, causal=True, page_size=64)
    chunk = replace(decodes, batch=1, q_len=512)
    both = replace(chunk, batch=64, q_lens=(1,) * 63 + (512,))
    apart = decodes.time_ours(report, "63 decodes", OURS) + chunk.time_ours(report, "a chunk", OURS)
    together = both.time_ours(report, "63 decodes and a chunk", OURS)
    report.compare("a mixed step against two calls", apart, together)


def options(report: Report) -> None:
    """What one option costs a decode step, and masks on an encoder's batch."""
    for case in (Attention(1, 1, 8192, 32, 8, 128), Attention(8, 1, 4096, 32, 8, 128)):
        plain = case.time_ours(report, _name(case), OURS)
        others = {
            "softcap": replace(case, softcap=50.0),
            "alibi": replace(case, alibi=True),
            "bool-mask": replace(case, mask_dtype=torch.bool),
            "additive-mask": replace(case, mask_dtype=torch.bfloat16),
            "ragged": replace(case, q_lens=(1,) * case.batch),
            **{f"page{size}": replace(case, page_size=size) for size in (1, 4)},
            **{f"q{n}": replace(case, q_len=n, causal=True) for n in (8, 16, 32, 64, 128)},
        }
        for label, other in others.items():
            _variant(report, label, other, plain)
        for head_dim in (64, 128, 256):
            wide = replace(case, head_dim=head_dim)
            wide_us = plain if wide == case else wide.time_ours(report, _name(wide), OURS)
            _variant(report, f"fp8-cache d{head_dim}", replace(wide, kv_dtype=FP8), wide_us)
    _mixed_step(report)
    for label, dtype in (("a boolean", torch.bool), ("an additive", torch.bfloat16)):
        case = replace(_prefill(32, 512, 12, 12, 64, causal=False), mask_dtype=dtype)
        _against(report, f"prefill with {label} mask", case, "cudnn")


def uneven(report: Report) -> None:
    for case in UNEVEN:
        _against(report, "uneven prefill", case, "cudnn")
    for case in UNEVEN_DECODE:
        _against(report, "uneven decode", case, "cudnn")
