"""Seeded random attention problems, to find the corners that the fixed suites miss.

Each is timed against PyTorch's best back end or, where none has its options, against our own plain
problem of the same size. A problem depends only on its seed, and consecutive seeds take the phases
in turn, so any run of seeds is a fair sample.
"""

import itertools
import math
import random
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from harness.timing import OURS, Report
from suites.attention_problem import Problem

CASES = 300
WORST_SHOWN = 20
LEAST_RATIO = 0.6

PHASES = ("decode", "prefill", "few queries", "short", "decode", "chunk", "mixed", "cross")
HEAD_DIMS = [(d, d) for d in (32, 40, 64, 64, 64, 72, 80, 96, 112, 128, 128, 128, 128, 128, 160)]
HEAD_DIMS += [(192, 128), (192, 192), (256, 256), (256, 256), (512, 512), (576, 512)]
TYPES = [torch.bfloat16] * 7 + [torch.float16] * 4 + [torch.float32]
PAGE_SIZES = (1, 4, 12, 16, 16, 32, 64, 100, 256)
# A problem has at most one option from each line.
OPTIONS = (
    ("paged", "paged", "paged", "ragged", "ragged", "lengths", "heads first"),
    ("bool mask", "additive mask", "padding mask", "bias per head"),
    ("fp8 cache", "fp8 cache", "fp8"),
    ("window", "sinks"),
    ("softcap", "alibi"),
    ("lse", "dropout"),
)
# Larger problems are drawn again.
MOST_FLOPS, MOST_FLOAT32_FLOPS, MOST_ELEMENTS = 2e11, 2e10, 1e8


def _between(rng: random.Random, low: int, high: int) -> int:
    """Even on a logarithmic scale, and a power of two half of the time."""
    exponent = rng.uniform(math.log2(low), math.log2(high))
    return max(low, round(2 ** (round(exponent) if rng.random() < 0.5 else exponent)))


def _sizes(rng: random.Random, phase: str) -> tuple[int, int, int]:
    """The batch, the queries and the keys."""
    if phase in ("prefill", "short"):
        batches, lengths = ((1, 16), (256, 8192)) if phase == "prefill" else ((16, 512), (8, 256))
        length = _between(rng, *lengths)
        return _between(rng, *batches), length, length
    ranges = {
        "decode": ((1, 256), (1, 1), (128, 32768)),
        "few queries": ((1, 64), (2, 64), (512, 32768)),
        "chunk": ((1, 8), (65, 1024), (1024, 32768)),
        "mixed": ((4, 128), (32, 1024), (1024, 8192)),
        "cross": ((1, 32), (256, 4096), (16, 1024)),
    }
    batch, q_len, kv_len = (_between(rng, *bounds) for bounds in ranges[phase])
    return batch, q_len, kv_len


def _draw(rng: random.Random, phase: str) -> Problem:
    head_dim, value_dim = rng.choice(HEAD_DIMS)
    dtype = rng.choice(TYPES)
    lines = rng.sample(OPTIONS, rng.choice((0, 0, 1, 1, 1, 2, 2, 3)))
    options = {rng.choice(line) for line in lines}
    if phase == "mixed":
        options = options - {*OPTIONS[0], *OPTIONS[1]} | {"ragged", "paged"}
    if dtype == torch.float32:
        options -= set(OPTIONS[2])
    causal = phase not in ("decode", "cross") and rng.random() < (0.3 if phase == "short" else 0.7)
    while True:
        batch, q_len, kv_len = _sizes(rng, phase)
        kv_heads = rng.choice((1, 2, 4, 5, 8, 8, 12, 16, 32))
        heads = kv_heads * rng.choice((1, 1, 1, 2, 3, 4, 4, 7, 8, 16))
        if head_dim == 576:
            heads, kv_heads = rng.choice((16, 32, 128)), 1
        q_lens, kv_lens = [q_len] * batch, [kv_len] * batch
        if phase == "mixed":
            q_lens = [1] * (batch - 1) + [q_len]
        elif options & {"ragged", "lengths", "padding mask"}:
            kv_lens[1:] = (rng.randint(max(kv_len // 2, 1), kv_len) for _ in range(batch - 1))
            if q_len == kv_len and options & {"ragged", "lengths"}:
                q_lens = kv_lens
        problem = Problem(
            q_lens=tuple(q_lens),
            kv_lens=tuple(kv_lens),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            dtype=dtype,
            causal=causal or phase == "mixed",
            options=frozenset(options),
            page_size=rng.choice(PAGE_SIZES),
            window=_between(rng, 64, 4096),
        )
        most_flops = MOST_FLOAT32_FLOPS if dtype == torch.float32 else MOST_FLOPS
        if 4 <= heads <= 128 and problem.flops <= most_flops and problem.elements <= MOST_ELEMENTS:
            return problem


def problems(seeds: Iterable[int]) -> Iterator[tuple[int, str, Problem]]:
    for seed in seeds:
        phase = PHASES[seed % len(PHASES)]
        yield seed, phase, _draw(random.Random(seed), phase)


def _plain_parts(problem: Problem) -> Iterator[Problem]:
    """Without options. A mixed step's decodes and its chunk become a call each."""
    plain = replace(problem, options=frozenset())
    if min(problem.q_lens) > 1:
        batch = problem.batch
        yield replace(plain, q_lens=(problem.q_len,) * batch, kv_lens=(problem.kv_len,) * batch)
        return
    for q_len, alike in itertools.groupby(problem.q_lens):
        batch = len(list(alike))
        yield replace(plain, q_lens=(q_len,) * batch, kv_lens=(problem.kv_len,) * batch)


def sweep(report: Report, seeds: Iterable[int] | None = None, seconds: float = math.inf) -> None:
    """Takes the first CASES seeds by default, and starts no problem after `seconds`."""
    deadline = time.monotonic() + seconds
    results = []
    for seed, phase, problem in problems(range(CASES) if seeds is None else seeds):
        if time.monotonic() > deadline:
            break
        case = f"sweep {seed} {phase} {problem}"
        ours, kernels = problem.time_ours(case)
        peers = problem.time_peers() or {
            "our plain": sum(part.time_ours(case)[0] for part in _plain_parts(problem))
        }
        peer, theirs = min(peers.items(), key=lambda item: item[1])
        report.row(case, OURS, ours, f"{theirs / ours:.2f}x {peer}", kernels)
        results.append((theirs / ours, peer, case, kernels))
        for kind in ("all", phase, *sorted(problem.options)):
            report.compare(f"sweep, {kind}", theirs, ours)
    slow = sum(ratio < LEAST_RATIO for ratio, *_ in results)
    print(f"# {slow} of {len(results)} problems are under {LEAST_RATIO}. The worst:")
    for ratio, peer, case, kernels in sorted(results)[:WORST_SHOWN]:
        print(f"# {ratio:.2f}x {peer}: {case}: {kernels}")
