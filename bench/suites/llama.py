"""Llama-3-8B with random weights: one decode step in PyTorch, and the same step as a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import kernelwire as kw
from harness.timing import rand
from suites.dense import PROJECTIONS

LAYERS, HIDDEN, VOCABULARY = 32, 4096, 128256
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
KEYS = 2048  # In the cache, once the step has appended its own.
EPSILON = 1e-5
WEIGHT_SCALE = 0.02
GROUP = 128  # INT4 weights to a scale.

Cache = tuple[Tensor, Tensor]  # Keys and values, each [batch, heads, keys, head_dim].


@dataclass(frozen=True)
class Int4:
    """A matrix whose codes lie two to a byte, the even one in the low nibble."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def random(cls, rows: int, k: int) -> "Int4":
        codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8, device="cuda")
        # Uniform codes have a deviation of 4.6. Random signs keep the weights' mean at 0.
        return cls(codes, rand(rows, k // GROUP) * (WEIGHT_SCALE / 4.6))

    def to(self, dtype: torch.dtype) -> Tensor:
        signed = self.codes.view(torch.int8)
        groups = torch.stack((signed << 4 >> 4, signed >> 4), -1).view(*self.scales.shape, GROUP)
        return (groups.to(dtype) * self.scales.to(dtype)[..., None]).flatten(1)


Weights = Mapping[str, Tensor | Int4]
LAYER_WEIGHTS = ["norm1", "norm2", *(name for name, _, _ in PROJECTIONS)]


def random_weights(int4: bool) -> Weights:
    frequencies = 500000 ** -torch.arange(0, 1, 2 / HEAD_DIM, device="cuda")
    angles = torch.outer(torch.arange(KEYS, device="cuda"), frequencies)
    weights: dict[str, Tensor | Int4] = {
        "embedding": rand(VOCABULARY, HIDDEN),
        "head": rand(VOCABULARY, HIDDEN) * WEIGHT_SCALE,
        "norm": rand(HIDDEN),
        "cos": angles.cos().bfloat16(),
        "sin": angles.sin().bfloat16(),
    }
    for layer in range(LAYERS):
        weights |= {f"{layer}.{name}": rand(HIDDEN) for name in ("norm1", "norm2")}
        for name, *shape in PROJECTIONS:
            matrix = Int4.random(*shape) if int4 else rand(*shape) * WEIGHT_SCALE
            weights[f"{layer}.{name}"] = matrix
    return weights


def random_caches(batch: int) -> list[Cache]:
    shape = batch, KV_HEADS, KEYS, HEAD_DIM
    return [(rand(*shape), rand(*shape)) for _ in range(LAYERS)]


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(x, (HIDDEN,), scale, EPSILON)


def decoder_layer(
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


def logits(x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return functional.linear(_norm(x, norm), head)


def next_tokens(x: Tensor, norm: Tensor, head: Tensor) -> Tensor:
    return logits(x, norm, head).argmax(-1)


def torch_step(
    weights: Weights,
    caches: Sequence[Cache],
    layer: Callable[..., Tensor] = decoder_layer,
    last: Callable[..., Tensor] = logits,
    dtype: torch.dtype = torch.bfloat16,
) -> Callable[[Tensor], Tensor]:
    """From token ids to the result of `last`. Another type converts each weight as it is used."""

    def weight(name: str) -> Tensor:
        return weights[name].to(dtype)

    cos, sin = (weight(name)[-1].repeat(2) for name in ("cos", "sin"))
    turn = cos, sin, torch.tensor([KEYS - 1], device="cuda")

    def step(tokens: Tensor) -> Tensor:
        x = weight("embedding")[tokens]
        for index, cache in enumerate(caches):
            own = [weight(f"{index}.{name}") for name in LAYER_WEIGHTS]
            x = layer(x, turn, own, [part.to(dtype) for part in cache])
        return last(x, weight("norm"), weight("head"))

    return step


def step_graph(weights: Weights, batch: int) -> kw.Graph:
    """Takes `tokens` and their `positions`, and gives `next_tokens` and `logits`."""
    g = kw.Graph("bfloat16")
    tokens, positions = (g.input(name, [batch], "int32") for name in ("tokens", "positions"))
    lengths = positions + 1

    def weight(name: str) -> kw.Tensor:
        tensor = weights[name]
        assert isinstance(tensor, Tensor)
        return g.input(name, tensor.shape)

    def linear(x: kw.Tensor, name: str) -> kw.Tensor:
        matrix = weights[name]
        if isinstance(matrix, Tensor):
            return x @ weight(name).T
        codes = g.input(name, [len(matrix.codes), x.shape[-1]], "int4")
        return g.matmul(x, codes.T, b_scale=g.input(f"{name}.scales", matrix.scales.shape).T)

    def norm(x: kw.Tensor, name: str) -> kw.Tensor:
        return g.rms_norm(x, weight(name), epsilon=EPSILON)

    def append(name: str, rows: kw.Tensor) -> kw.Tensor:
        cache = g.input(name, [batch, KEYS, KV_HEADS, HEAD_DIM])
        return g.cache_append(cache, rows[:, None], positions)

    cos, sin = weight("cos"), weight("sin")
    x = g.gather(weight("embedding"), tokens)
    for layer in range(LAYERS):
        qkv = linear(norm(x, f"{layer}.norm1"), f"{layer}.qkv").reshape(batch, -1, HEAD_DIM)
        qk = g.rope(qkv[:, :-KV_HEADS], cos, sin, positions)
        keys = append(f"{layer}.keys", qk[:, HEADS:])
        values = append(f"{layer}.values", qkv[:, -KV_HEADS:])
        attended = g.attention(qk[:, None, :HEADS], keys, values, kv_lens=lengths)
        x = x + linear(attended.reshape(batch, HIDDEN), f"{layer}.out")
        both = linear(norm(x, f"{layer}.norm2"), f"{layer}.gate_up")
        half = both.shape[-1] // 2
        x = x + linear(g.swish(both[:, :half]) * both[:, half:], f"{layer}.down")
    g.output("next_tokens", g.argmax(g.output("logits", linear(norm(x, "norm"), "head"))))
    return g
