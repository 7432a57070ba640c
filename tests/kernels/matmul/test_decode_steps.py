"""The models' decode steps: what they fuse, and what quantizing their weights does to them."""

import json

import numpy as np
import pytest
import safetensors.numpy

import kernelwire as kw
from kernelwire.models import LanguageModel
from kernelwire.models.quantization import FORMATS
from reference.accuracy import assert_accurate
from reference.matmul import scaled
from support.linear_layers import SKINNY, kernels_of, normal, weights
from support.one_call import BFLOAT16

HIDDEN, INNER, VOCABULARY, LAYERS = 256, 192, 97, 2
PROMPTS = [[5, 8, 13, 21, 34], [7], [9, 40, 2]]


def llama(rng):
    config = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "max_position_embeddings": 64}
    config |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
    matrices = {
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (HIDDEN // 2, HIDDEN),
        "self_attn.v_proj": (HIDDEN // 2, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    tensors = {
        "embed_tokens.weight": normal(rng, BFLOAT16, VOCABULARY, HIDDEN),
        "norm.weight": normal(rng, BFLOAT16, HIDDEN),
        "lm_head.weight": weights(rng, BFLOAT16, VOCABULARY, HIDDEN),
    }
    for layer in range(LAYERS):
        for name, shape in matrices.items():
            tensors[f"layers.{layer}.{name}.weight"] = weights(rng, BFLOAT16, *shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"layers.{layer}.{name}.weight"] = normal(rng, BFLOAT16, HIDDEN)
    return config, tensors


def gpt2(rng):
    config = {
        "model_type": "gpt2",
        "n_embd": HIDDEN,
        "n_head": 4,
        "n_layer": LAYERS,
        "n_positions": 64,
    }
    matrices = {
        "attn.c_attn": (3 * HIDDEN, HIDDEN),
        "attn.c_proj": (HIDDEN, HIDDEN),
        "mlp.c_fc": (INNER, HIDDEN),
        "mlp.c_proj": (HIDDEN, INNER),
    }
    tensors = {
        "wte.weight": weights(rng, BFLOAT16, VOCABULARY, HIDDEN),
        "wpe.weight": weights(rng, BFLOAT16, 64, HIDDEN),
    }
    norms = ["ln_f"]
    for layer in range(LAYERS):
        norms += [f"h.{layer}.ln_1", f"h.{layer}.ln_2"]
        for name, shape in matrices.items():
            tensors[f"h.{layer}.{name}.weight"] = weights(rng, BFLOAT16, *shape).T.copy()
            tensors[f"h.{layer}.{name}.bias"] = normal(rng, BFLOAT16, shape[0])
    for name in norms:
        tensors[f"{name}.weight"], tensors[f"{name}.bias"] = normal(rng, BFLOAT16, 2, HIDDEN)
    return config, tensors


def load(client, folder, config, tensors, dtype="bfloat16", **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": VOCABULARY}))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return LanguageModel(client, folder, dtype=dtype, cache_tokens=256, progress=False, **options)


def rounded(matrix, quantize):
    quantized = FORMATS[quantize]
    scales = quantized.scales(matrix)
    return scaled(quantized.values(matrix, scales), scales)


@pytest.mark.parametrize("quantize", [None, *FORMATS])
@pytest.mark.parametrize("family", [llama, gpt2])
def test_a_decode_step_is_four_matmuls_and_attention_per_layer(
    layers, rng, tmp_path, family, quantize
):
    config, tensors = family(rng)
    model = load(layers.client, tmp_path / "model", config, tensors, quantize=quantize)
    explanation = model.explain(decodes=1)
    if layers.on_hopper:
        per_step = ("gather", "pointwise", "concatenate")
        kernels = [kernel for kernel in kernels_of(explanation) if kernel not in per_step]
        layer = [SKINNY, "flash_attn/hopper/decode", SKINNY, SKINNY, SKINNY]
        assert kernels == LAYERS * layer + [SKINNY], str(explanation)
        assert kernels_of(explanation).count("pointwise") <= 2, str(explanation)

    # The same weights, unfused and unquantized, are the baseline. In float64, the reference.
    for name, matrix in tensors.items():
        if quantize and matrix.ndim == 2 and name.startswith(("layers.", "h.")):
            by_output = (
                rounded(matrix.T, quantize).T if family is gpt2 else rounded(matrix, quantize)
            )
            tensors[name] = np.ascontiguousarray(by_output)
    plain = [
        load(layers.unfused, tmp_path / dtype, config, tensors, dtype)
        for dtype in ("float64", "bfloat16")
    ]
    for prompts in (PROMPTS[:1], PROMPTS):
        generated = model.generate(prompts, 2, stop_tokens=[])
        read = [prompt + new for prompt, new in zip(prompts, generated, strict=True)]
        expected = [each.logits(read) for each in plain]
        assert_accurate(model.logits(prompts, greedy_tokens=2), *expected, label=explanation)
    for each in (model, *plain):
        each.release()


@pytest.mark.parametrize(
    ("quantize", "step"), [("int4", 1 / 8.5), ("fp8", 1 / 14), ("mxfp4", 1 / 2)]
)
def test_a_weight_moves_by_at_most_half_a_step_of_its_group(rng, quantize, step):
    # The step is the format's widest, as a share of the group's largest weight.
    matrix = normal(rng, np.float32, 40, 384) * 10.0 ** rng.integers(-6, 3, (40, 1))
    matrix[7] = 0
    groups = FORMATS[quantize].groups(384)
    grouped = matrix.reshape(40, groups, -1)
    extreme = np.take_along_axis(grouped, np.abs(grouped).argmax(axis=-1, keepdims=True), -1)
    largest = np.abs(extreme)
    if quantize == "int4":  # The extreme becomes -8, and on the other side the codes end at 7.
        end = 7 * step * largest
        grouped = np.where(grouped * extreme < 0, grouped.clip(-end, end), grouped)
    errors = np.abs(rounded(matrix, quantize).reshape(grouped.shape) - grouped)
    assert (errors <= largest * (step / 2 + np.finfo(np.float32).eps)).all()


def test_an_unknown_format_is_refused(client, rng, tmp_path):
    with pytest.raises(kw.Error, match="quantize is 'int3'"):
        load(client, tmp_path, *llama(rng), quantize="int3")
