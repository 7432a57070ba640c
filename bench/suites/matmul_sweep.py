"""Seeded random products, each against PyTorch's best way to run it. It looks for cliffs.

Nothing is bound here, so [K, N] weights run as they lie. Bound ones run as the [N, K] cases do,
which the layouts suite checks.
"""

import math
import random
from collections.abc import Iterator

import torch

from harness.timing import OURS, Report, Work, microseconds
from suites.matmul_case import EPILOGUES, FORMATS, Case

CASES, SEED, WORST_SHOWN = 300, 0, 20
MOST_ROWS, MOST_FLOPS, MOST_ELEMENTS = 8192, 2e11, 1.2e8
# The sides of real models' weights, and of attention's products.
SIDES = (
    *(384, 512, 768, 896, 1024, 1536, 2048, 2880, 3072, 3584, 4096, 4864, 5120, 6144, 7168),
    *(8192, 11008, 14336, 18944, 28672),
)
BATCHED_SIDES = (64, 80, 128, 256, 512, 1024, 2048)


def _log_uniform(rng: random.Random, least: int, most: int) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def _side(rng: random.Random, multiple: int) -> int:
    """Half are real models'. A few of the others are as odd as the format allows."""
    if rng.random() < 0.5:
        side = rng.choice(SIDES)
    else:
        side = _log_uniform(rng, 32, 16384)
        multiple = max(multiple, rng.choice((1, 8, 8, 64, 64)))
    return max(side // multiple, 1) * multiple


def _draw(rng: random.Random) -> Case:
    rows = _log_uniform(rng, 1, MOST_ROWS)
    rows = rows if rng.random() < 0.6 else 2 ** round(math.log2(rows))
    weights = rng.choice(list(FORMATS)) if rng.random() < 0.45 else ""
    codes = FORMATS.get(weights)
    dtype = rng.choice([torch.bfloat16] * 4 + [torch.float16] * 2 + [torch.float32] * (not codes))
    epilogue = rng.choice(["none", *EPILOGUES])
    if codes:
        k_multiple = max(codes.block_k * (1 + codes.has_zero_points), 32)
        n, k = (
            _side(rng, max(codes.block_n * (1 + (epilogue == "gate")), 32)),
            _side(rng, k_multiple),
        )
    else:
        n, k = _side(rng, 2 if epilogue == "gate" else 1), _side(rng, 1)
    batch = _log_uniform(rng, 2, 64) if rng.random() < 0.3 else 0
    if weights == "fp8xfp8":  # PyTorch takes only this layout and type.
        return Case(rows, n, k, torch.bfloat16, weights, epilogue, batch)
    shares_b = batch == 0 or rng.random() < (0.8 if codes else 0.4)
    if not shares_b and not codes:
        n, k = rng.choice(BATCHED_SIDES), rng.choice(BATCHED_SIDES)
    layouts = rng.random() < 0.1, rng.random() < 0.65
    return Case(rows, n, k, dtype, weights, epilogue, batch, shares_b, *layouts)


def cases() -> Iterator[Case]:
    rng, count = random.Random(SEED), 0
    while count < CASES:
        case = _draw(rng)
        rows = max(case.batch, 1) * case.rows
        weights = case.n * case.k * (1 if case.shares_b else case.batch)
        flops = case.flops * (16 if case.dtype == torch.float32 else 1)
        fits = flops <= MOST_FLOPS and max(weights, rows * max(case.n, case.k)) <= MOST_ELEMENTS
        if fits and (rows <= MOST_ROWS or not case.shares_b):
            count += 1
            yield case


def measure(report: Report, case: Case, disabled_kernels: str = "") -> tuple[float, str]:
    """The best peer's time over ours, and our kernels."""
    sets = case.inputs()
    plan = case.compile(sets[0], disabled_kernels)
    ours = report.time(str(case), OURS, plan, sets, Work(flops=case.flops))
    case.check(plan.output, sets[-1])
    theirs, peer = min((microseconds(*run), name) for name, run in case.peers(sets).items())
    report.row(str(case), peer, theirs)
    return theirs / ours, plan.kernels


def sweep(report: Report) -> None:
    results = []
    for case in cases():
        ratio, kernels = measure(report, case)
        results.append((ratio, str(case), kernels))
        report.compare("matmul sweep against PyTorch", ratio, 1)
        report.compare(f"matmul sweep, {case.weights or 'floats'} {case.layout}", ratio, 1)
    for ratio, name, kernels in sorted(results)[:WORST_SHOWN]:
        print(f"# worst: {ratio:.2f}x", name, kernels, sep="\t")
