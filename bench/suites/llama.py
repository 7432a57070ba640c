"""Llama-3-8B: its shape, and the time of its decode step under torch.compile."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from harness.random_models import DEVIATION
from harness.timing import rand
from suites.dense import PROJECTIONS

LAYERS, HIDDEN, VOCABULARY = 32, 4096, 128256
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
EPSILON, ROPE_BASE = 1e-5, 500000
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": 14336,
    "vocab_size": VOCABULARY,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": EPSILON,
    "rope_theta": ROPE_BASE,
    "max_position_embeddings": 8192,
}
KEYS = 2048  # In the cache, once the step has appended its own.
STEPS, WARM_UP_STEPS = 100, 20


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, (HIDDEN,), scale, EPSILON)


def _layer(
    x: Tensor, turn: Sequence[Tensor], weights: Sequence[Tensor], cache: Sequence[Tensor]
) -> Tensor:
    cos, sin, position = turn
    norm1, norm2, qkv, out, gate_up, down = weights
    keys, values = cache

    def rope(t: Tensor) -> Tensor:
        return t * cos + torch.cat((-t[..., HEAD_DIM // 2 :], t[..., : HEAD_DIM // 2]), -1) * sin

    heads = functional.linear(_norm(x, norm1), qkv).view(len(x), -1, 1, HEAD_DIM)
    q, k, v = heads.split((HEADS, KV_HEADS, KV_HEADS), 1)
    keys.index_copy_(2, position, rope(k))
    values.index_copy_(2, position, v)
    attended = functional.scaled_dot_product_attention(rope(q), keys, values, enable_gqa=True)
    x = x + functional.linear(attended.reshape(-1, HIDDEN), out)
    gate, up = functional.linear(_norm(x, norm2), gate_up).chunk(2, -1)
    return x + functional.linear(functional.silu(gate) * up, down)


def _next_tokens(x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return functional.linear(_norm(x, norm), head).argmax(-1)


def torch_step_microseconds(batches: Iterable[int]) -> dict[int, float]:
    """A greedy step as one CUDA graph in this process, with token ids copied in and out."""
    layer, next_tokens = (
        torch.compile(function, dynamic=False, mode="max-autotune-no-cudagraphs")
        for function in (_layer, _next_tokens)
    )
    embedding, head = (rand(VOCABULARY, HIDDEN) * DEVIATION for _ in range(2))
    norm = torch.ones_like(head[0])
    weights = [
        [norm.clone(), norm.clone(), *(rand(*shape) * DEVIATION for _, *shape in PROJECTIONS)]
        for _ in range(LAYERS)
    ]
    angles = (KEYS - 1) * ROPE_BASE ** -torch.arange(0, 1, 2 / HEAD_DIM, device="cuda").repeat(2)
    turn = angles.cos().bfloat16(), angles.sin().bfloat16(), torch.tensor([KEYS - 1], device="cuda")

    def time_batch(batch: int) -> float:
        caches = [[rand(batch, KV_HEADS, KEYS, HEAD_DIM) for _ in "kv"] for _ in range(LAYERS)]

        def step(tokens: Tensor) -> Tensor:
            x = embedding[tokens]
            for own, cache in zip(weights, caches, strict=True):
                x = layer(x, turn, own, cache)
            return next_tokens(x, norm, head)

        return _time_as_graph(step, torch.randint(VOCABULARY, (batch,), device="cuda"))

    return {batch: time_batch(batch) for batch in batches}


def _time_as_graph(step: Callable[[Tensor], Tensor], tokens: Tensor) -> float:
    on_host = tokens.cpu().pin_memory()
    step(tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(tokens)
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        tokens.copy_(on_host, non_blocking=True)
        graph.replay()
        on_host.copy_(result)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[WARM_UP_STEPS:])
