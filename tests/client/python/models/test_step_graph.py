"""The step graph by itself: its logits through ordinary calls, and its kernels on an H100."""

import json
import subprocess

import pytest

import kernelwire as kw
from kernelwire.models import Checkpoint
from kernelwire.models.families import family_of
from kernelwire.models.weights import Weights
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS
from support.linear_layers import NORM, SKINNY, SWAP_AB
from support.steps import run_mixed_steps

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 2,
}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_decodes_and_chunks_in_any_mix_give_the_logits_of_transformers(
    client, reference, tmp_path, family
):
    reference.save_random(tmp_path, family)
    weights = Weights.of(client, Checkpoint(tmp_path, progress=False), "float32")
    graph = family_of(weights.checkpoint.config)(weights, {"page_size": 4})
    logits, prompts = run_mixed_steps(client, graph, PROMPTS[0], [5, 6])
    assert_accurate(logits, *reference.next_logits(tmp_path, prompts, "float32"))


class AnyTensors:
    """Stands for weights that are never read."""

    def claim(self, _name, shape, _types=()):
        return [size or LLAMA_3_8B["intermediate_size"] for size in shape]


@pytest.fixture
def explain(tmp_path):
    """The launches of a step of Llama-3-8B's first two layers, at 2,048 cached tokens."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B))
    checkpoint = Checkpoint(tmp_path)
    checkpoint.tensors = AnyTensors()

    def explain(decodes, chunks=0, chunk_tokens=0, **step):
        graph = family_of(checkpoint.config)(Weights.of(None, checkpoint, "bfloat16"), step)
        kw.Graph.save(graph, tmp_path / "graph.json")
        sizes = {"decodes": decodes, "chunks": chunks, "chunk_tokens": chunk_tokens, "pages": 32}
        flags = [f"--size={name}={size}" for name, size in sizes.items()]
        command = ["kernelwire", "explain", tmp_path / "graph.json", "--target=h100", "--json"]
        output = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
        steps = json.loads(output.stdout)["explanation"]["steps"]
        return [step["kernel"] for step in steps if step["kernel"] != "view"]

    return explain


DECODE, PREFILL = "flash_attn/hopper/decode", "flash_attn/hopper"
FALLBACKS = ("mem_efficient", "math", "plain_matmul", "copy")
LAYERS = {
    1: [SKINNY, DECODE, SKINNY, SKINNY, SKINNY],
    **{rows: [NORM, SWAP_AB, DECODE, SWAP_AB, NORM, SWAP_AB, SWAP_AB] for rows in (16, 64)},
}


@pytest.mark.parametrize("decodes", LAYERS)
def test_a_step_of_decodes_launches_nothing_for_chunks(explain, decodes):
    kernels = explain(decodes)
    layers = ["gather", *2 * LAYERS[decodes]]
    assert kernels[: len(layers)] == layers
    assert len(kernels) <= len(layers) + 3  # The last rows, their norm and the head.


@pytest.mark.parametrize(
    ("decodes", "chunks", "tokens", "for_chunks"),
    [(32, 2, 512, DECODE), (1, 1, 2, DECODE), (32, 1, 512, PREFILL), (0, 1, 2048, PREFILL)],
)
def test_a_mixed_step_splits_the_keys_of_chunks_that_may_be_short(
    explain, decodes, chunks, tokens, for_chunks
):
    kernels = explain(decodes, chunks, tokens)
    attention = [kernel for kernel in kernels if "attn" in kernel or kernel in FALLBACKS]
    assert attention == 2 * ([DECODE, for_chunks] if decodes else [for_chunks])
