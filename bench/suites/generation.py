"""Generate on Llama-3-8B with random weights, from the stock clients over loopback.

Speculation is off, since random weights repeat themselves.
"""

import contextlib
import json
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness import loopback
from harness.random_models import save_random_model
from harness.timing import OURS, Report, wall_microseconds
from kernelwire.models import Sampling
from suites import llama

# Each cache holds the largest batch that its model is timed at.
MODELS: dict[str, dict[str, Any]] = {
    "bfloat16": {"cache_tokens": 160_000},
    "int4": {"cache_tokens": 80_000, "quantize": "int4"},
    "fp8": {
        "cache_tokens": 570_000,
        "quantize": "fp8",
        "cache_dtype": "fp8_e4m3",
        "fp8_activations": True,
    },
}
TOP_P = {"temperature": 1, "top_p": 0.9}
DECODED_TOKENS = 256
PROMPT_SECONDS = 0.06  # About what a prompt of llama.KEYS tokens takes.


def saved_model(name: str) -> Path:
    folder = loopback.MODEL_DIR / f"llama-{name}"
    save_random_model(folder, llama.CONFIG, **MODELS[name])
    return folder


@dataclass(frozen=True)
class Served:
    name: str
    server: loopback.Server

    def load(self, **options: object) -> dict[str, Any]:
        """What `kernelwire load --generate` measures."""
        with tempfile.NamedTemporaryFile(suffix=".json") as report:
            options |= {"server": self.server.address, "model": self.name, "report": report.name}
            words = [f"--{option}={value}" for option, value in options.items()]
            command = ["kernelwire", "load", "--generate", *words]
            subprocess.run(command, check=True, capture_output=True)
            step: dict[str, Any] = json.loads(Path(report.name).read_text())["steps"][0]
        assert not step["failures"], step["failures"]
        return step

    def decode_microseconds(self, batch: int) -> float:
        """Most steps hold no prompt, so the median is a decode step's."""
        step = self.load(
            **TOP_P,
            concurrency=batch,
            prompt_tokens=llama.KEYS - DECODED_TOKENS // 2,
            new_tokens=DECODED_TOKENS,
            warmup=f"{0.3 + batch * PROMPT_SECONDS:.2f}s",
            duration="0.7s",
        )
        return float(step["between_tokens_ms"]["p50"]) * 1e3

    def device_seconds(self) -> float:
        """For how long kernels have run, by the GPU's clock."""
        with urllib.request.urlopen(f"http://{self.server.metrics}/metrics") as page:
            text = page.read().decode()
        return float(re.findall(r"^kernelwire_device_seconds_sum (.+)$", text, re.MULTILINE)[0])


@contextlib.contextmanager
def serving(name: str) -> Iterator[Served]:
    folder = saved_model(name)
    with loopback.serve(f"--model_dir={folder}", "--speculation=false") as server:
        yield Served(folder.name, server)


def time_decodes(report: Report, served: Served, batches: list[int]) -> dict[int, float]:
    times = {}
    for batch in batches:
        times[batch] = served.decode_microseconds(batch)
        report.row(f"{served.name} token b{batch}", OURS, times[batch])
    return times


def generate(report: Report) -> None:
    theirs = llama.torch_step_microseconds([1, 16, 64])
    torch.cuda.empty_cache()
    with serving("bfloat16") as served:
        ours = time_decodes(report, served, [1, 16, 17, 32, 64])
    for batch, us in theirs.items():
        report.row(f"{served.name} token b{batch}", "torch.compile+graph", us)
        report.compare(f"a token at batch {batch} against torch.compile", us, ours[batch])
    with serving("int4") as served:
        for batch, us in time_decodes(report, served, [1, 32]).items():
            report.compare(f"INT4 weights at batch {batch} against bfloat16", ours[batch], us)


def _prompts(count: int, tokens: int) -> list[list[int]]:
    prompts: list[list[int]]
    prompts = np.random.default_rng().integers(llama.VOCABULARY, size=(count, tokens)).tolist()
    return prompts


def time_callers(report: Report, served: Served) -> None:
    """Threads with a prompt each, against one call with as many prompts."""
    model = served.server.client.language_model(served.name)

    def run(prompts: list[list[int]]) -> None:
        model.generate(prompts, 128, Sampling(temperature=1, top_p=0.9), stop_tokens=[])

    def time_count(count: int, pool: ThreadPoolExecutor) -> None:
        run(_prompts(count, 128))
        together = wall_microseconds(lambda: run(_prompts(count, 128)))
        apart = wall_microseconds(lambda: list(pool.map(run, [[p] for p in _prompts(count, 128)])))
        report.row(f"{count} prompts of 128 + 128", "one call", together)
        report.row(f"{count} prompts of 128 + 128", "a caller each", apart)
        report.compare(f"{count} callers against one batch", together, apart)

    with ThreadPoolExecutor(64) as pool:
        for count in (8, 64):
            time_count(count, pool)


def time_first_token(report: Report, served: Served) -> None:
    model = served.server.client.language_model(served.name)
    prefix = _prompts(1, 8000)[0]

    def first_token() -> float:
        prompt = prefix + _prompts(1, 16)[0]
        return wall_microseconds(lambda: model.generate([prompt], 1))

    report.row("first token of 8,016", "none cached", first_token())
    cached = statistics.median(first_token() for _ in range(9))
    report.row("first token of 8,016", "8,000 cached", cached)


def time_beside_long_prompts(report: Report, served: Served) -> None:
    model = served.server.client.language_model(served.name)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(served.load, **TOP_P, concurrency=32, warmup="0.5s", duration="2s")
        while not running.done():
            model.generate(_prompts(1, 8000), 1)
            time.sleep(0.2)
    gaps = running.result()["between_tokens_ms"]
    report.row("32 running beside prompts of 8,000", "p99 between tokens", gaps["p99"] * 1e3)


def time_saturated(report: Report, served: Served, prompt: int, new: int, seconds: float) -> None:
    """`seconds` is about what one call takes. The time is for each token of output."""
    traffic = {"concurrency": 256, "warmup": f"{seconds}s", "duration": f"{2 * seconds}s"}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(served.load, **TOP_P, **traffic, prompt_tokens=prompt, new_tokens=new)
        time.sleep(1.2 * seconds)
        began, busy = time.perf_counter(), -served.device_seconds()
        time.sleep(1.6 * seconds)
        busy = (busy + served.device_seconds()) / (time.perf_counter() - began)
    rate = running.result()["output_tokens_per_second"]
    case = f"{served.name} 256 callers of {prompt} + {new}"
    report.row(case, OURS, 1e6 / rate, f"{rate:.0f} tokens/s", f"GPU idle {1 - busy:.1%}")


def scheduling(report: Report) -> None:
    with serving("bfloat16") as served:
        time_callers(report, served)
        time_first_token(report, served)
        time_beside_long_prompts(report, served)
        time_saturated(report, served, 128, 128, seconds=2)


def saturated(report: Report) -> None:
    with serving("fp8") as served:
        for prompt, new, seconds in [(128, 128, 2), (1000, 1000, 25), (2048, 128, 18)]:
            time_saturated(report, served, prompt, new, seconds)
