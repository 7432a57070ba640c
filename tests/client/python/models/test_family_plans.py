"""The kernels that two layers of each family get on an H100, at a published model's size."""

import json
import math
import subprocess

import pytest

import kernelwire as kw
from kernelwire.models import LanguageModel
from support.checkpoints import edit_json


def sizes(width, inner, heads, kv_heads, vocabulary, **others):
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **others,
    }


# transformers' defaults are the published model's in all else.
PUBLISHED = {
    "Qwen3-8B": ("qwen3", sizes(4096, 12288, 32, 8, 151936)),
    "Qwen3-30B-A3B": ("qwen3_moe", {"head_dim": 128, "norm_topk_prob": True}),
    "Mixtral-8x7B": ("mixtral", {}),
    "gemma-2-9b": ("gemma2", sizes(3584, 14336, 16, 8, 256000)),
    "gemma-3-12b": ("gemma3_text", sizes(3840, 15360, 16, 8, 262208, sliding_window_pattern=2)),
    "Phi-3-mini": ("phi3", {"sliding_window": 2047}),
    "Phi-4-mini": ("phi3", sizes(3072, 8192, 24, 8, 200064, partial_rotary_factor=0.75)),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 1}),
}
STEPS = [
    {"decodes": 1, "chunks": 0, "chunk_tokens": 0},
    {"decodes": 64, "chunks": 0, "chunk_tokens": 0},
    {"decodes": 32, "chunks": 2, "chunk_tokens": 1024},
]
FAST = {
    *("flash_attn/hopper", "flash_attn/hopper/decode", "flash_attn/hopper/latent"),
    *("cache_append", "rope", "rope_append"),
    "narrow_matmul",
    *("skinny_matmul", "swap_ab_matmul", "tiled_matmul", "cublaslt", "expert_block"),
    *("row_norm", "residual_norm", "vector_pointwise", "view"),
    # These see only heads, a router's scores, the experts' results or indices.
    *("rms_norm", "top_k", "softmax", "reduce", "gather", "concatenate", "iota", "pointwise"),
}


ITEM_BYTES = {"BF16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1, "U8": 1}


def gptq(layer, n, k):
    packed = {"qweight": [k // 8, n], "qzeros": [k // 128, n // 8], "g_idx": [k]}
    scales = {f"{layer}.scales": ("BF16", [k // 128, n])}
    return {f"{layer}.{part}": ("I32", shape) for part, shape in packed.items()} | scales


def fp8(layer, n, k, scales):
    return {f"{layer}.weight": ("F8_E4M3", [n, k]), f"{layer}.weight_scale_inv": ("F32", scales)}


def mxfp4(layer, experts, k, n):
    groups = [experts, n, k // 32]
    return {f"{layer}_blocks": ("U8", [*groups, 16]), f"{layer}_scales": ("U8", groups)}


# The layers that each quantizes, their tensors, and its settings.
FORMATS = {
    "gptq": ("_proj", gptq, {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": True}),
    "fp8": ("_proj", lambda layer, n, k: fp8(layer, n, k, [n, 1]), {"quant_method": "fp8"}),
    "fp8 blocks": (
        "_proj",
        lambda layer, n, k: fp8(layer, n, k, [n // 128, k // 128]),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "mxfp4": (("experts.gate_up_proj", "experts.down_proj"), mxfp4, {"quant_method": "mxfp4"}),
}


@pytest.fixture
def plan(decoders, tmp_path):
    """Gives the launches of each of STEPS. The weights are a hole in their file."""

    def plan(model, format_name=None):
        family, settings = PUBLISHED[model]
        config, shapes = decoders.shapes(family, num_hidden_layers=2, **settings)
        endings, tensors_of, quantization = FORMATS.get(format_name, ((), None, None))
        header, end = {}, 0
        for name, shape in shapes.items():
            layer, tensors = name.removesuffix(".weight"), {name: ("BF16", shape)}
            if layer.endswith(endings):
                tensors = tensors_of(layer, *shape)
            for key, (dtype, dims) in tensors.items():
                begin, end = end, end + ITEM_BYTES[dtype] * math.prod(dims)
                header[key] = {"dtype": dtype, "shape": dims, "data_offsets": [begin, end]}
        with (tmp_path / "model.safetensors").open("wb") as file:
            text = json.dumps(header).encode()
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)
        edit_json(tmp_path / "config.json", **json.loads(config), quantization_config=quantization)
        kw.Graph.save(LanguageModel(None, tmp_path, dtype="bfloat16").graph, tmp_path / "g.binpb")
        return [explain(tmp_path / "g.binpb", step) for step in STEPS]

    return plan


def explain(path, step):
    flags = [f"--size={name}={size}" for name, size in {**step, "pages": 32}.items()]
    command = ["kernelwire", "explain", path, "--target=h100", "--json", *flags]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return json.loads(output)["explanation"]["steps"]


def fallbacks(launches):
    """The slow kernels, and the fast ones that first have to copy or dequantize an operand."""
    return {
        launch["kernel"]
        for launch in launches
        if launch["kernel"] not in FAST
        or any("copied" in note or "dequantiz" in note for note in launch.get("notes", []))
    }


@pytest.mark.parametrize(
    ("model", "format_name"),
    [
        *((model, None) for model in PUBLISHED),
        *(("Qwen3-8B", "gptq"), ("Qwen3-8B", "fp8"), ("gpt-oss-20b", "mxfp4")),
    ],
)
def test_no_layer_takes_a_fallback_kernel(plan, model, format_name):
    assert list(map(fallbacks, plan(model, format_name))) == [set()] * len(STEPS)


def test_fp8_blocks_are_dequantized_only_in_large_steps(plan):
    assert list(map(fallbacks, plan("Qwen3-8B", "fp8 blocks"))) == [set(), set(), {"cublaslt"}]
