"""On an H100 every layer of every family gets a fast kernel. Planning for one needs no GPU."""

import json
import subprocess

import pytest

import kernelwire as kw
from kernelwire.models.encoders.families import FAMILIES
from kernelwire.models.encoders.layouts import Padded, Ragged
from kernelwire.models.encoders.recipe import ClassifierRecipe
from kernelwire.models.weights import Weights

FAST = {
    *("flash_attn/hopper", "flash_attn/hopper/decode", "row_norm", "rope", "vector_pointwise"),
    "narrow_matmul",
    *("skinny_matmul", "swap_ab_matmul", "tiled_matmul", "cublaslt", "view"),
    *("rope_append", "residual_norm"),
    # These are the faster norms for thousands of rows, and for rows as short as one head.
    *("layer_norm", "rms_norm"),
}
# As narrow as row_norm takes.
WIDE = {"hidden_size": 512, "intermediate_size": 512}
SIZES = [{"batch": 100, "seq": 125, "tokens": 9999}, {"batch": 1, "seq": 7, "tokens": 7}]


def kernels_of_layers(graph, path, sizes):
    """From the first attention to the last, which passes through every part of a layer."""
    kw.Graph.save(graph, path)
    used = {name for tensor in graph.proto.tensors for name in tensor.dim_names}
    flags = [f"--size={name}={size}" for name, size in sizes.items() if name in used]
    command = ["kernelwire", "explain", "--target=h100", "--json", path, *flags]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    kernels = [step["kernel"] for step in plan["explanation"]["steps"]]
    attentions = [index for index, kernel in enumerate(kernels) if "flash_attn" in kernel]
    assert len(attentions) == graph.config.get("num_hidden_layers", graph.config.get("n_layers"))
    return set(kernels[attentions[0] : attentions[-1] + 1])


@pytest.mark.parametrize("family", FAMILIES)
def test_no_layer_takes_a_fallback_kernel(oracle, tmp_path, family):
    wide = {"dim": 512, "hidden_dim": 512} if family == "distilbert" else WIDE
    settings = oracle.FAMILIES[family] | wide
    oracle.save_random(tmp_path, family, "SequenceClassification", **settings)
    recipe = ClassifierRecipe(tmp_path)
    for layout, dtype in [(Ragged, "float16"), (Ragged, "bfloat16"), (Padded, "float16")]:
        graph = recipe.graph(Weights.of(None, recipe.checkpoint, dtype), layout)
        for sizes in SIZES:
            assert kernels_of_layers(graph, tmp_path / "graph.binpb", sizes) <= FAST
