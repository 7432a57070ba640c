"""Has several callers stream from one small language model at once.

Where the model cannot be downloaded, it runs a self-checking attention and matmul job instead.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Sequence
from concurrent import futures

import numpy as np

import kernelwire as kw
from kernelwire.models import LanguageModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is a GPU faster than a CPU at multiplying matrices?",
    "What is the capital of France?",
    "Write one sentence about a lighthouse.",
    "How do I reverse a list in Python?",
]
REDRAW_SECONDS = 0.05


def generate(client: kw.Client, source: str, prompts: Sequence[str], max_new_tokens: int) -> None:
    model = LanguageModel(client, source, cache_tokens=8192)
    print(f"Model: {source}, in {model.dtype}\n")
    answers = [""] * len(prompts)

    def ask(caller: int) -> int:
        chat = [{"role": "user", "content": prompts[caller]}]
        tokens = 0
        for piece in model.stream(chat if model.can_chat else prompts[caller], max_new_tokens):
            answers[caller] += piece.text
            tokens += len(piece.tokens)
        return tokens

    start = time.perf_counter()
    with futures.ThreadPoolExecutor(len(prompts)) as pool:
        callers = [pool.submit(ask, caller) for caller in range(len(prompts))]
        while futures.wait(callers, REDRAW_SECONDS).not_done:
            if sys.stdout.isatty():
                show_progress(answers)
    tokens, seconds = sum(caller.result() for caller in callers), time.perf_counter() - start
    if sys.stdout.isatty():
        print("\x1b[J", end="")
    for prompt, answer in zip(prompts, answers, strict=True):
        print(f"> {prompt}\n{answer}\n")
    print(f"{len(prompts)} callers got {tokens} tokens in {seconds:.2f} s")


def show_progress(answers: Sequence[str]) -> None:
    """Draws the end of each answer on a line of its own, and moves the cursor back up."""
    width = shutil.get_terminal_size().columns - 14
    for caller, answer in enumerate(answers, 1):
        print(f"\x1b[KCaller {caller}: {' '.join(answer.split())[-width:]}")
    print(f"\x1b[{len(answers)}A", end="", flush=True)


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
    parser.add_argument("--prompt", action="append", help="a caller's question; may be repeated")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args()

    with kw.Client(arguments.server) as client:
        info = client.server_info()
        print(f"Server: kernelwire {info.version} at {arguments.server}, on {info.device.name}")
        try:
            generate(
                client, arguments.model, arguments.prompt or QUESTIONS, arguments.max_new_tokens
            )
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
