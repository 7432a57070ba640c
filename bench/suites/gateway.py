"""Llama-3-8B with random weights behind the gateway smg, against Generate on the same server."""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tokenizers

from harness.loopback import serve
from harness.random_models import DEVIATION, step_graph
from harness.served_model import TOP_P, ServedModel
from harness.timing import Report
from kernelwire._endpoint.gateway import Gateway, Port
from suites import llama

MODEL = "llama"
PROMPT_TOKENS = 128
# Every word is one token, and starts with this. Counting it spares the callers any parsing.
MARK = "#"


@dataclass(frozen=True)
class Traffic:
    callers: int
    new_tokens: int
    warm_up_seconds: float
    seconds: float


ALONE, SATURATED = Traffic(1, 1, 0.2, 0.5), Traffic(256, 128, 2.5, 5)


@dataclass
class Tally:
    """Of what arrives between two times."""

    start: float
    end: float
    tokens: int = 0
    first_token_seconds: list[float] = field(default_factory=list)


def save_model(folder: Path) -> None:
    graph = step_graph(llama.CONFIG, cache_tokens=SATURATED.callers * 320)
    inputs = graph.weight_inputs()
    largest = max(np.prod(io.descriptor.dims) for io in inputs.values())
    pool = np.random.default_rng(0).standard_normal(1 << 20, np.float32) * DEVIATION
    numbers = np.resize(pool.astype(graph.dtype), largest)
    weights = {}
    for name, io in inputs.items():
        shape = io.descriptor.dims
        is_factor = "norm" in name or io.dtype != graph.dtype
        weights[name] = (
            np.ones(shape, io.dtype) if is_factor else np.ndarray(shape, io.dtype, numbers)
        )
    words = {f"{MARK}{token}": token for token in range(graph.vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, f"{MARK}0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    graph.save_model(folder, weights, {"tokenizer.json": tokenizer.to_str().encode()})


async def _complete(port: int, prompt: str, new_tokens: int, tally: Tally) -> None:
    """Speaks HTTP itself, since a stock client could not read as fast as the GPU writes."""
    settings = {"max_tokens": new_tokens, "ignore_eos": True, "stream": True, **TOP_P}
    body = json.dumps({"model": MODEL, "prompt": prompt, **settings})
    head = "Host: localhost\r\nContent-Type: application/json\r\nConnection: close"
    request = f"POST /v1/completions HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n"
    sent, received = time.perf_counter(), 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write((request + body).encode())
        while data := await reader.read(1 << 16):
            now, tokens = time.perf_counter(), data.count(MARK.encode())
            if now > tally.end:
                return
            if now > tally.start:
                tally.tokens += tokens
                tally.first_token_seconds += [now - sent] if tokens and not received else []
            received += tokens
    assert received == new_tokens, f"a reply had {received} tokens"


async def _through_gateway(port: int, vocabulary: int, traffic: Traffic) -> Tally:
    start = time.perf_counter() + traffic.warm_up_seconds
    tally, random = Tally(start, start + traffic.seconds), np.random.default_rng()

    async def call() -> None:
        while time.perf_counter() < tally.end:
            tokens = random.integers(vocabulary, size=PROMPT_TOKENS)
            prompt = " ".join(f"{MARK}{token}" for token in tokens)
            await _complete(port, prompt, traffic.new_tokens, tally)

    await asyncio.gather(*(call() for _ in range(traffic.callers)))
    return tally


def compare(report: Report, served: ServedModel, port: int, traffic: Traffic) -> None:
    direct = served.load(
        **TOP_P,
        concurrency=traffic.callers,
        prompt_tokens=PROMPT_TOKENS,
        new_tokens=traffic.new_tokens,
        warmup=f"{traffic.warm_up_seconds}s",
        duration=f"{traffic.seconds}s",
    )
    tally = asyncio.run(_through_gateway(port, served.model.vocabulary, traffic))
    case = f"first token, {traffic.callers} callers of {PROMPT_TOKENS} + {traffic.new_tokens}"
    rate, gateway_rate = direct["output_tokens_per_second"], tally.tokens / traffic.seconds
    report.row(case, "Generate", direct["first_token_ms"]["p50"] * 1e3, f"{rate:.0f} tokens/s")
    first_us = statistics.median(tally.first_token_seconds) * 1e6
    report.row(case, "smg", first_us, f"{gateway_rate:.0f} tokens/s")
    if traffic.callers > 1:
        report.compare("the gateway's tokens a second", 1 / rate, 1 / gateway_rate)


def gateway(report: Report) -> None:
    with tempfile.TemporaryDirectory() as models:
        save_model(Path(models, MODEL))
        with (
            serve(f"--model_dir={models}", "--speculation=false") as server,
            contextlib.closing(Port("127.0.0.1", 0)) as port,
            Gateway(port, [server.address], ["--shutdown-grace-period-secs=1"]),
        ):
            served = ServedModel(MODEL, server, server.client.language_model(MODEL))
            for traffic in (ALONE, SATURATED):
                compare(report, served, port.number, traffic)
