"""Generate on Llama-3-8B with random weights, from the stock clients over loopback."""

import contextlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.random_models import step_graph
from harness.served_model import TOP_P, ServedModel, serving
from harness.timing import OURS, Report, wall_microseconds
from kernelwire.models import Sampling
from suites import llama

# Each cache holds the largest batch that its model is timed at.
MODELS: dict[str, dict[str, Any]] = {
    "bfloat16": {"cache_tokens": 160_000},
    "int4": {"cache_tokens": 80_000, "quantize": "int4"},
    "fp8": {
        "cache_tokens": 800_000,
        "quantize": "fp8",
        "cache_dtype": "fp8_e4m3",
        "fp8_activations": True,
    },
}


def serving_llama(name: str) -> contextlib.AbstractContextManager[ServedModel]:
    return serving(f"llama-{name}", step_graph(llama.CONFIG, **MODELS[name]))


def time_decodes(report: Report, served: ServedModel, batches: list[int]) -> dict[int, float]:
    times = {}
    for batch in batches:
        times[batch] = served.decode_microseconds(batch, llama.KEYS)
        report.row(f"{served.name} token b{batch}", OURS, times[batch])
    return times


def generate(report: Report) -> None:
    theirs = llama.torch_step_microseconds([1, 16, 64])
    torch.cuda.empty_cache()
    with serving_llama("bfloat16") as served:
        ours = time_decodes(report, served, [1, 16, 17, 32, 64])
    for batch, us in theirs.items():
        report.row(f"{served.name} token b{batch}", "torch.compile+graph", us)
        report.compare(f"a token at batch {batch} against torch.compile", us, ours[batch])
    with serving_llama("int4") as served:
        for batch, us in time_decodes(report, served, [1, 32]).items():
            report.compare(f"INT4 weights at batch {batch} against bfloat16", ours[batch], us)


def _prompts(count: int, tokens: int) -> list[list[int]]:
    prompts: list[list[int]]
    prompts = np.random.default_rng().integers(llama.VOCABULARY, size=(count, tokens)).tolist()
    return prompts


def time_callers(report: Report, served: ServedModel) -> None:
    """Threads with a prompt each, against one call with as many prompts."""
    model = served.model

    def run(prompts: list[list[int]]) -> None:
        model.generate(prompts, 128, Sampling(temperature=1, top_p=0.9), stop_tokens=[])

    def time_count(count: int, pool: ThreadPoolExecutor) -> None:
        def median_of(call: Callable[[list[list[int]]], object]) -> float:
            calls = [partial(call, _prompts(count, 128)) for _ in range(3)]
            return statistics.median(map(wall_microseconds, calls))

        together = median_of(run)
        apart = median_of(lambda prompts: list(pool.map(run, [[p] for p in prompts])))
        report.row(f"{count} prompts of 128 + 128", "one call", together)
        report.row(f"{count} prompts of 128 + 128", "a caller each", apart)
        report.compare(f"{count} callers against one batch", together, apart)

    with ThreadPoolExecutor(64) as pool:
        for count in (8, 64):
            time_count(count, pool)


def time_first_token(report: Report, served: ServedModel) -> None:
    model = served.model
    prefix = _prompts(1, 8000)[0]

    def first_token() -> float:
        prompt = prefix + _prompts(1, 16)[0]
        return wall_microseconds(lambda: model.generate([prompt], 1))

    report.row("first token of 8,016", "none cached", first_token())
    cached = statistics.median(first_token() for _ in range(9))
    report.row("first token of 8,016", "8,000 cached", cached)


def time_beside_long_prompts(report: Report, served: ServedModel) -> None:
    model = served.model
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(served.load, **TOP_P, concurrency=32, warmup="0.5s", duration="2s")
        while not running.done():
            model.generate(_prompts(1, 8000), 1)
            time.sleep(0.2)
    gaps = running.result()["between_tokens_ms"]
    report.row("32 running beside prompts of 8,000", "p99 between tokens", gaps["p99"] * 1e3)


def time_idle(report: Report, served: ServedModel) -> None:
    traffic = {"concurrency": 256, "warmup": "0s", "duration": "3s"}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(served.load, **TOP_P, **traffic, prompt_tokens=128, new_tokens=128)
        time.sleep(0.5)
        began, busy = time.perf_counter(), -served.server.metric("device_seconds_sum")
        time.sleep(2.5)
        busy = (busy + served.server.metric("device_seconds_sum")) / (time.perf_counter() - began)
    step_us = running.result()["between_tokens_ms"]["p50"] * 1e3
    report.row("256 callers of 128 + 128", "a step", step_us, f"GPU idle {1 - busy:.1%}")


def time_saturated(report: Report, served: ServedModel, calls: int, prompt: int, new: int) -> None:
    """The calls all come at once, and the time until the last has ended counts for their output."""
    traffic = {"concurrency": calls, "warmup": "0s", "duration": "0.5s"}
    step = served.load(**TOP_P, **traffic, prompt_tokens=prompt, new_tokens=new)
    assert step["ok"] == calls, "a call ended early enough to be followed by another"
    rate = calls * new / step["latency_ms"]["max"] * 1e3
    case = f"{served.name} {calls} calls of {prompt} + {new}"
    report.row(case, OURS, 1e6 / rate, f"{rate:.0f} tokens/s")


def scheduling(report: Report) -> None:
    with serving_llama("bfloat16") as served:
        time_callers(report, served)
        time_first_token(report, served)
        time_beside_long_prompts(report, served)
        time_idle(report, served)


def saturated(report: Report) -> None:
    with serving_llama("fp8") as served:
        for calls, prompt, new in [(2048, 128, 128), (384, 1000, 1000), (512, 2048, 128)]:
            time_saturated(report, served, calls, prompt, new)
