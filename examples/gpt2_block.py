"""Runs the first block of GPT-2 as one graph, and checks it against transformers.

    python examples/gpt2_block.py --server=HOST:PORT

For a machine with no network, write the weights and activations with --export FILE elsewhere, and
run with --data FILE.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelwire as kw

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from reference.accuracy import measure

Arrays = dict[str, NDArray[Any]]

MODEL = "openai-community/gpt2"
WIDTH, HEADS, MAX_TOKENS = 768, 12, 1024
LAYERS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
# Charles Dickens, A Tale of Two Cities.
SENTENCE = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age "
    "of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the "
    "season of Light, it was the season of Darkness, it was the spring of hope, it was the winter "
    "of despair, we had everything before us, we had nothing before us, we were all going direct "
    "to Heaven, we were all going direct the other way - in short, the period was so far like the "
    "present period, that some of its noisiest authorities insisted on its being received, for "
    "good or for evil, in the superlative degree of comparison only."
)


def build_block(weights: Arrays, dtype: str) -> kw.Graph:
    g = kw.Graph(dtype, name="gpt2_block")
    w = {name: g.input(name, array.shape) for name, array in weights.items()}

    def norm(x: kw.Tensor, layer: str) -> kw.Tensor:
        return g.layer_norm(x, w[f"{layer}.weight"], w[f"{layer}.bias"], name=layer)

    def dense(x: kw.Tensor, layer: str) -> kw.Tensor:
        return g.matmul(x, w[f"{layer}.weight"], name=layer) + w[f"{layer}.bias"]

    tokens = g.dim("tokens", MAX_TOKENS)
    x = g.input("x", [tokens, WIDTH])
    qkv = dense(norm(x, "ln_1"), "attn.c_attn").reshape(1, tokens, 3, HEADS, -1)
    attended = g.attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], causal=True, name="attn")
    x = x + dense(attended.reshape(tokens, WIDTH), "attn.c_proj")
    x = x + dense(g.gelu_tanh(dense(norm(x, "ln_2"), "mlp.c_fc")), "mlp.c_proj")
    g.output("y", x)
    return g


def download() -> Arrays:
    """The block's weights, and under "x" what the embeddings make of the sentence."""
    from kernelwire.models import Checkpoint

    checkpoint = Checkpoint(MODEL)
    ids = checkpoint.tokenizer().encode(SENTENCE).ids
    names = [f"{layer}.{part}" for layer in LAYERS for part in ("weight", "bias")]
    x = checkpoint.read("wte.weight")[ids] + checkpoint.read("wpe.weight")[: len(ids)]
    return {"x": x, **{name: checkpoint.read(f"h.0.{name}") for name in names}}


def run_transformers(weights: Arrays, x: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Runs a one-block GPT2Model that adds no positions and has no final norm."""
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=1, vocab_size=1, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2Model(config).eval().requires_grad_(False)
    model.wpe.weight.zero_()
    model.ln_f = torch.nn.Identity()
    for name, array in weights.items():
        model.h[0].get_parameter(name).copy_(torch.from_numpy(array))
    model.to(getattr(torch, dtype))
    inputs = torch.from_numpy(x.astype(dtype))[None]
    return np.asarray(model(inputs_embeds=inputs).last_hidden_state[0])


def check(client: kw.Client, data: Arrays) -> bool:
    device = client.server_info().device
    dtype = "float32" if device.kind == "cpu" else "float16"
    weights = {name: array.astype(dtype) for name, array in data.items()}
    x = weights.pop("x")

    plan = client.compile(build_block(weights, dtype))
    block = plan.bind(weights)  # Uploads them, once.
    first, second = block(x=x), block(x=x)

    reference = run_transformers(weights, x, "float64")
    accuracy = measure(first["y"], reference, baseline=run_transformers(weights, x, dtype))
    repeats = np.array_equal(first["y"], second["y"])
    print(f"{MODEL}, block 0, {len(x)} tokens, {dtype} on {device.name}")
    print(plan.explain(tokens=len(x)))
    print(f"against transformers: {accuracy}")
    print(f"second call: cache hit {second.cache_hit}, same bits {repeats}")
    return accuracy.ok and second.cache_hit and repeats


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--export", type=Path, metavar="FILE", help="write float16 data and exit")
    parser.add_argument("--data", type=Path, metavar="FILE", help="read what --export wrote")
    arguments = parser.parse_args()

    data = dict(np.load(arguments.data)) if arguments.data else download()
    if arguments.export:
        halves: dict[str, Any] = {name: array.astype("float16") for name, array in data.items()}
        with arguments.export.open("wb") as file:
            np.savez(file, **halves)
        return 0
    with kw.Client(arguments.server) as client:
        passed = check(client, data)
    print("PASS" if passed else "FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
