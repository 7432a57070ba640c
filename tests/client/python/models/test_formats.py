"""A quantized checkpoint gives what transformers gives for the weights that it stands for."""

import itertools
import re
import shutil
import zlib
from functools import partial

import numpy as np
import pytest

from reference import quantized_files as writers
from support.checkpoints import PROMPTS, edit_json, load, read_tensors, refused, write_tensors

SIZES = {"hidden_size": 128, "intermediate_size": 160}
# Every token takes every expert, so that no near tie of the router's can spoil a test in 16 bits.
EXPERTS = {**SIZES, "num_local_experts": 3, "num_experts_per_tok": 3}
MODELS = {
    "llama": SIZES,
    "mixtral": EXPERTS,
    "gpt_oss": {**EXPERTS, "head_dim": 32},
    "deepseek_v3": {
        **EXPERTS,
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 96,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 24,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 96,
        "first_k_dense_replace": 1,
    },
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]}
QUERY = "model.layers.0.self_attn.q_proj"


def compressed(kind, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": {"int": "pack-quantized", "float": "float-quantized"}[kind],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"type": kind, **weights}}},
        "ignore": ["lm_head"],
    }


INT4 = compressed("int", num_bits=4, strategy="group", group_size=32)
# The settings, and the writer.
FORMATS = {
    "gptq": (GPTQ, writers.gptq),
    "gptq symmetric": ({**GPTQ, "sym": True}, partial(writers.gptq, symmetric=True)),
    "gptq desc_act": ({**GPTQ, "desc_act": True}, partial(writers.gptq, order_seed=1)),
    "gptq with a short last group": (
        {**GPTQ, "group_size": 64, "checkpoint_format": "gptq_v2"},
        partial(writers.gptq, group_size=64, version=2),
    ),
    "gptq of 8 bits by output": (
        {**GPTQ, "bits": 8, "group_size": -1},
        partial(writers.gptq, bits=8, group_size=0),
    ),
    "awq": (AWQ, writers.awq),
    "compressed int4": (INT4, partial(writers.pack_quantized, symmetric=True)),
    "compressed int4 with zero points and g_idx": (
        INT4,
        partial(writers.pack_quantized, order_seed=1),
    ),
    "compressed fp8 by output": (
        compressed("float", strategy="channel"),
        partial(writers.fp8, block="output"),
    ),
    "compressed fp8 by block": (
        compressed("float", strategy="block", block_structure=[48, 64]),
        partial(writers.fp8, block=(48, 64)),
    ),
    "fp8 by tensor": (FP8, partial(writers.fp8, block="tensor")),
    "fp8 by block": (FP8_BLOCKS, partial(writers.fp8, block=(48, 64), scale="weight_scale_inv")),
    "fp8 by half": (FP8, lambda rng, shape: writers.fp8(rng, shape, (shape[0] // 2, shape[1]))),
    "mxfp4": ({"quant_method": "mxfp4"}, writers.mxfp4),
}
ONLY_FOR_EXPERTS = ["fp8 by half", "mxfp4"]


@pytest.fixture
def save(decoders, rng, tmp_path):
    """Gives the folder of a quantized checkpoint, and that of its twin with plain weights."""

    def save(family, format_name, layers=r"_proj|_mqa|w\d", own_orders=False, stacked=False):
        (settings, write), plain = FORMATS[format_name], tmp_path / "plain"
        decoders.save_random(plain, family, stacked=stacked, **MODELS[family])
        weights, tensors = read_tensors(plain), {}
        for name, weight in weights.items():
            layer = name.removesuffix(".weight")
            order = {"order_seed": zlib.crc32(name.encode())} if own_orders else {}
            if not re.search(f"({layers})$", layer):
                tensors[name] = weight
            elif weight.ndim == 2:
                parts, weight[...] = write(rng, weight.shape, **order)
                tensors |= {f"{layer}.{part}": tensor for part, tensor in parts.items()}
            else:
                experts = weight.mT if family == "gpt_oss" else weight
                parts, experts[...] = zip(*(write(rng, e.shape) for e in experts), strict=True)
                for part in parts[0]:
                    suffix = part.removeprefix("weight") if "weight" in part else f"_{part}"
                    tensors[layer + suffix] = np.stack([each[part] for each in parts])
        write_tensors(plain, weights)
        folder = shutil.copytree(plain, tmp_path / "quantized")
        write_tensors(folder, {name: tensor.copy() for name, tensor in tensors.items()})
        edit_json(folder / "config.json", quantization_config=settings)
        return folder, plain

    return save


@pytest.mark.parametrize("format_name", [name for name in FORMATS if name not in ONLY_FOR_EXPERTS])
def test_a_format_gives_the_weights_that_it_stands_for(assert_generates_alike, save, format_name):
    assert_generates_alike(*save("llama", format_name))


@pytest.mark.parametrize(
    ("family", "format_name", "layout"),
    [
        ("llama", "gptq desc_act", {"own_orders": True}),
        ("llama", "gptq symmetric", {"layers": r"0\.self_attn\.k_proj|1\.mlp\..*_proj|lm_head"}),
        ("mixtral", "awq", {}),
        ("mixtral", "gptq desc_act", {"own_orders": True}),
        ("mixtral", "fp8 by block", {"stacked": True}),
        ("mixtral", "fp8 by tensor", {"stacked": True}),
        ("mixtral", "fp8 by half", {"stacked": True, "layers": "gate_up_proj"}),
        ("deepseek_v3", "fp8 by block", {}),
        ("deepseek_v3", "gptq desc_act", {}),
        ("gpt_oss", "mxfp4", {"layers": r"experts\..*_proj"}),
    ],
    ids=str,
)
def test_layers_of_any_mix_are_accurate_in_16_bits(
    assert_steps_alike, save, family, format_name, layout
):
    assert_steps_alike(*save(family, format_name, **layout))


@pytest.mark.parametrize(("format_name", "bits"), [("awq", 4), ("fp8 by block", 8)])
def test_weights_stay_quantized_on_the_device_and_in_a_saved_model(
    start_server, save, tmp_path, format_name, bits
):
    folder, plain = save("mixtral", format_name)
    tensors = read_tensors(plain)
    quantized = sum(t.size for name, t in tensors.items() if re.search(r"_proj|\.w\d", name))
    others = sum(tensor.size for tensor in tensors.values()) - quantized
    load(None, folder).save(tmp_path / "models" / "model")
    # The scales and zero points of these small groups take up to another 1.5 bits a weight.
    size_bytes = (tmp_path / "models/model/weights.safetensors").stat().st_size
    assert size_bytes < quantized * (bits + 1.5) / 8 + 4 * others + 2**14

    with start_server(f"--model_dir={tmp_path / 'models'}").connect() as client:
        served = client.language_model("model").generate(PROMPTS, 4, stop_tokens=[])
        assert served == load(client, plain).generate(PROMPTS, 4, stop_tokens=[])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({**GPTQ, "bits": 3}, "bits is 3"),
        ({**GPTQ, "checkpoint_format": "marlin"}, "marlin"),
        ({**GPTQ, "dynamic": {"+:.*down_proj": {"bits": 2}}}, "down_proj: bits is 2"),
        ({**AWQ, "version": "gemv"}, "gemv"),
        ({**FP8, "fmt": "e5m2"}, "e5m2"),
        ({**INT4, "format": "marlin-24"}, "marlin-24"),
        ({**INT4, "kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({**FP8, "kv_cache_scheme": "static"}, "kv_cache_scheme"),
        ({**INT4, "transform_config": {"config_groups": {}}}, "transform_config"),
        ({**INT4, "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (compressed("float", num_bits=4, strategy="tensor_group"), "num_bits is 4"),
    ],
)
def test_a_format_is_refused_by_name_without_the_weights(client, tmp_path, settings, named):
    edit_json(tmp_path / "config.json", model_type="llama", quantization_config=settings)
    with refused("UNIMPLEMENTED", named):
        load(client, tmp_path)


@pytest.mark.parametrize(
    ("format_name", "changes", "code", "named"),
    [
        ("gptq", {"sym": True}, "UNIMPLEMENTED", "qzeros contradicts"),
        ("gptq desc_act", {"desc_act": False}, "UNIMPLEMENTED", "g_idx contradicts"),
        ("gptq", {"dynamic": {"+:*down": {}}}, "INVALID_ARGUMENT", "no regular expression"),
        ("gptq", {"group_size": 64}, "INVALID_ARGUMENT", r"scales is \[4, 128\]"),
        ("fp8 by block", {"weight_block_size": [128, 128]}, "INVALID_ARGUMENT", "weight_scale_inv"),
        ("fp8 by tensor", {"quant_method": "awq"}, "UNIMPLEMENTED", "F8_E4M3"),
    ],
)
def test_tensors_that_contradict_the_settings_are_named(
    client, save, format_name, changes, code, named
):
    folder, _ = save("llama", format_name)
    edit_json(folder / "config.json", quantization_config=FORMATS[format_name][0] | changes)
    with refused(code, named):
        load(client, folder)


def test_gptq_may_store_a_bias_of_zeros_for_a_layer_that_has_none(
    client, assert_generates_alike, save
):
    folder, plain = save("llama", "gptq")
    write_tensors(folder, read_tensors(folder) | {f"{QUERY}.bias": np.zeros(128, np.float16)})
    assert_generates_alike(folder, plain)
    write_tensors(folder, read_tensors(folder) | {f"{QUERY}.bias": np.ones(128, np.float16)})
    with refused("UNIMPLEMENTED", "q_proj.bias contradicts"):
        load(client, folder)


def test_gptq_layers_take_the_first_dynamic_rule_that_matches(assert_generates_alike, save, rng):
    folder, plain = save("llama", "gptq", layers=r"mlp\..*_proj")
    dynamic = {
        "-:.*self_attn.*": {},
        "up_proj": {"group_size": 16},  # A pattern must match from the start of a name.
        r"+:model\.layers\.1\..*up_proj$": {"bits": 8, "sym": True},
        ".*(up|down)_proj": {"group_size": 64},
    }
    tensors, weights = read_tensors(folder), read_tensors(plain)
    for index, projection in itertools.product((0, 1), ("up", "down")):
        layer = f"model.layers.{index}.mlp.{projection}_proj"
        is_wide = (index, projection) == (1, "up")
        options = {"bits": 8, "symmetric": True} if is_wide else {"group_size": 64}
        weight = weights[f"{layer}.weight"]
        parts, weight[...] = writers.gptq(rng, weight.shape, **options)
        tensors |= {f"{layer}.{part}": tensor.copy() for part, tensor in parts.items()}
    write_tensors(folder, tensors)
    write_tensors(plain, weights)
    edit_json(folder / "config.json", quantization_config=GPTQ | {"dynamic": dynamic})
    assert_generates_alike(folder, plain)


def test_an_input_scale_is_refused_where_the_format_has_none(client, save):
    folder, _ = save("llama", "awq")
    write_tensors(folder, read_tensors(folder) | {f"{QUERY}.input_scale": np.float32([0.3])})
    with refused("UNIMPLEMENTED", "q_proj.input_scale"):
        load(client, folder)


def test_experts_that_are_quantized_unlike_each_other_are_refused(client, save):
    folder, _ = save("mixtral", "awq", layers=r"1\.w2")
    with refused("UNIMPLEMENTED", "experts.1.w2.weight is not quantized like"):
        load(client, folder)


def test_a_quantized_checkpoint_is_not_rounded_again(client, save):
    with refused("INVALID_ARGUMENT", "quantized already"):
        load(client, save("llama", "awq")[0], quantize="fp8")
