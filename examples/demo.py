"""Generates text with a small language model whose weights and KV cache stay on the server.

Where the model cannot be downloaded, it runs a self-checking attention and matmul job instead.
"""

import argparse
import sys
import time

import numpy as np

import kernelwire as kw
from kernelwire.models import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is a GPU faster than a CPU at multiplying matrices?"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def generate(client: kw.Client, source: str, prompt: str, max_new_tokens: int) -> None:
    model = LanguageModel(client, source, cache_tokens=2048)
    print(f"Model: {source}, in {model.dtype}\n\n> {prompt}\n")
    if model.tokenizer.token_to_id("<|im_start|>") is not None:
        prompt = CHAT.format(prompt)
    tokens: list[int] = []
    shown = ""

    def show(_prompt_index: int, token: int) -> None:
        nonlocal shown
        tokens.append(token)
        # A character may span tokens, and decodes to U+FFFD until it is whole.
        text = model.tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text

    start = time.perf_counter()
    model.generate([prompt], max_new_tokens, on_token=show)
    print(f"\n\n{len(tokens)} tokens in {time.perf_counter() - start:.2f} s")


def self_check(client: kw.Client) -> bool:
    tokens, heads, head_dim = 256, 4, 64
    width = heads * head_dim
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, tokens, heads, head_dim)).astype(np.float16)
    w = (rng.standard_normal((width, width)) / np.sqrt(width)).astype(np.float16)

    g = kw.Graph(np.float16)
    inputs = [g.input(name, q.shape) for name in "qkv"]
    attended = g.attention(inputs[0], inputs[1], inputs[2], causal=True)
    g.output("y", g.relu(attended.reshape(tokens, width) @ g.input("w", w.shape)))
    plan = client.compile(g)
    y = plan(q=q, k=k, v=v, w=client.upload(w))["y"]

    scores = np.einsum("qhd,khd->hqk", q[0], k[0], dtype=np.float64) / np.sqrt(head_dim)
    weights = np.tril(np.exp(scores))
    weights /= weights.sum(axis=-1, keepdims=True)
    expected = np.maximum(np.einsum("hqk,khd->qhd", weights, v[0]).reshape(tokens, width) @ w, 0)
    error = float(np.abs(y - expected).max())
    bound = 2 * float(np.finfo(np.float16).eps * expected.max())
    print(f"relu(attention(q, k, v) @ w), {tokens} tokens in float16:\n{plan.explain()}")
    print(f"Largest error {error:.2g}, bound {bound:.2g}: {'PASS' if error <= bound else 'FAIL'}")
    return error <= bound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--prompt", default=QUESTION)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    arguments = parser.parse_args()

    with kw.Client(arguments.server) as client:
        info = client.server_info()
        print(f"Server: kernelwire {info.version} at {arguments.server}, on {info.device.name}")
        try:
            generate(client, arguments.model, arguments.prompt, arguments.max_new_tokens)
        except kw.Error as error:
            if error.reason != "MODEL_UNAVAILABLE":
                raise
            print(f"{error.message}\nRunning a self-checking job instead.\n")
            return 0 if self_check(client) else 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except kw.Error as failure:
        sys.exit(f"demo: {failure}")
