"""Serves an architecture that kernelwire has never heard of, and checks its tokens against NumPy.

    python examples/own_language_model.py --server=HOST:PORT [--save=models/bytes]

The model reads bytes. It has one key head, ALiBi for positions, and attention and a squared-ReLU
MLP side by side. Its weights are random, so it writes noise.
"""

import argparse
import sys
from typing import Any

import numpy as np

import kernelwire as kw

VOCABULARY, WIDTH, HEADS, HEAD_DIM, LAYERS = 256, 64, 4, 16, 2
PROMPTS = [b"Hello", b"A longer prompt, which takes more than one step to read.", b"?"]
NEW_TOKENS = 12


def random_weights() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    shapes = {"head": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        shapes[f"qkv.{layer}"] = (HEADS + 2) * HEAD_DIM, WIDTH
        shapes[f"up.{layer}"] = shapes[f"down.{layer}"] = WIDTH, WIDTH
    weights: dict[str, Any] = {n: rng.normal(0, WIDTH**-0.5, shape) for n, shape in shapes.items()}
    weights["embedding"] = rng.normal(0, 1, (VOCABULARY, WIDTH))
    weights["slopes"] = 0.25 ** np.arange(1, HEADS + 1)
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def step_graph(weights: dict[str, Any]) -> kw.StepGraph:
    g = kw.StepGraph("float32", max_length=1024, max_tokens=32, cache_tokens=4096)
    w = {name: g.input_like(name, weight) for name, weight in weights.items()}
    x = w["embedding"][g.tokens]
    for layer in range(LAYERS):
        h = g.rms_norm(x)
        qkv = (h @ w[f"qkv.{layer}"].T).reshape(0, -1, HEAD_DIM)
        q, k, v = qkv[:, :HEADS], qkv[:, -2:-1], qkv[:, -1:]
        up = g.relu(h @ w[f"up.{layer}"].T)
        x = x + g.attend(q, k, v, alibi_slopes=w["slopes"]) + (up * up) @ w[f"down.{layer}"].T
    g.output_logits(g.last(x) @ w["head"].T)
    return g


def likeliest_token(w: dict[str, Any], tokens: list[int]) -> int:
    """The same model in NumPy, over the whole sequence and with no cache."""
    x = w["embedding"][tokens].astype(np.float64)
    distances = np.subtract.outer(np.arange(len(tokens)), np.arange(len(tokens)))
    for layer in range(LAYERS):
        h = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
        qkv = (h @ w[f"qkv.{layer}"].T).reshape(len(tokens), -1, HEAD_DIM)
        scores = np.einsum("qhd,kd->hqk", qkv[:, :HEADS], qkv[:, -2]) / HEAD_DIM**0.5
        odds = np.tril(np.exp(scores - w["slopes"][:, None, None] * abs(distances)))
        attended = np.einsum("hqk,kd->qhd", odds / odds.sum(axis=-1, keepdims=True), qkv[:, -1])
        up = np.maximum(h @ w[f"up.{layer}"].T, 0)
        x = x + attended.reshape(x.shape) + (up * up) @ w[f"down.{layer}"].T
    return int(np.argmax(x[-1] @ w["head"].T))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--save", metavar="FOLDER", help="also write it as a saved model")
    arguments = parser.parse_args()

    weights = random_weights()
    graph = step_graph(weights)
    if arguments.save:
        graph.save_model(arguments.save, weights)
    with kw.Client(arguments.server) as client:
        model = client.bind_language_model(graph, weights)
        outputs = model.generate([list(prompt) for prompt in PROMPTS], NEW_TOKENS)

    passed = True
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        expected = [likeliest_token(weights, [*prompt, *output[:n]]) for n in range(NEW_TOKENS)]
        print(f"{prompt!r} -> {bytes(output)!r}: {'PASS' if output == expected else 'FAIL'}")
        passed &= output == expected
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
