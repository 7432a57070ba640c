"""Each family of language models against transformers, on tiny random checkpoints."""

import json

import pytest

from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, edit_json, load, read_tensors, refused, write_tensors

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 30.0, "factor": 4.0, ORIGINAL: 16}
BLENDED_YARN = {**YARN, "beta_fast": 2.0, "beta_slow": 0.5}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.1, 1.2, 1.5, 2.0],
    "long_factor": [1.3, 2.0, 4.0, 9.0],
}
WINDOW = {"use_sliding_window": True, "sliding_window": 6}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 5}
GEMMA3 = {
    **GEMMA,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
    },
}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "moe_intermediate_size": 48,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "rope_parameters": {**BLENDED_YARN, "mscale": 0.8, "mscale_all_dim": 1.3},
}
FAMILIES = {
    "qwen3": {**WINDOW, "max_window_layers": 1, "head_dim": 32, "attention_bias": True},
    "qwen3_moe": {**QWEN3_MOE, **WINDOW, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 6},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**GEMMA3, "final_logit_softcapping": 3.0, "attention_bias": True},
    "gemma3": GEMMA3,
    "phi3": {"rope_parameters": LONG_ROPE, ORIGINAL: 32, "sliding_window": 6},
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "head_dim": 32,
        "sliding_window": 5,
        "rope_parameters": {**BLENDED_YARN, "truncate": False},
    },
    "deepseek_v3": DEEPSEEK,
}
# What each changes in its family's settings.
VARIANTS = {
    "yarn": ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "yarn's own amplitude": ("qwen3", {"rope_parameters": {**YARN, "attention_factor": 0.7}}),
    "stacked experts": ("mixtral", {"stacked": True}),
    "routes that add up to less than 1": (
        "qwen3_moe",
        {"norm_topk_prob": False, "mlp_only_layers": [], "decoder_sparse_step": 2, "stacked": True},
    ),
    "no softcaps": (
        "gemma2",
        {
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "tie_word_embeddings": False,
            "hidden_activation": "silu",
        },
    ),
    "partial rope": ("phi3", {"rope_parameters": None, "partial_rotary_factor": 0.75}),
    "queries of full rank": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "attention_bias": True,
            "rope_parameters": None,
        },
    ),
}
# A router's near tie may fall either way in 16 bits, and then no bound holds. So there every token
# takes every expert, each in an order of its own. The choice itself is tested in float32.
EVERY_EXPERT = {
    "qwen3_moe": {"num_experts_per_tok": 6},
    "mixtral": {"num_experts_per_tok": 5},
    "gpt_oss": {"num_experts_per_tok": 5},
    "deepseek_v3": {"num_experts_per_tok": 12, "topk_group": 4},
}


@pytest.fixture
def save(decoders, tmp_path):
    def save(family, **changes):
        decoders.save_random(tmp_path, family, **FAMILIES[family] | changes)
        return tmp_path

    return save


def respell(folder, dropped, **added):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(kept | added))


@pytest.mark.parametrize("case", [*FAMILIES, *VARIANTS])
def test_a_family_generates_as_transformers_does(assert_generates_alike, save, case):
    family, changes = VARIANTS.get(case, (case, {}))
    assert_generates_alike(save(family, **changes), long_rope=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_accurate_in_16_bits(assert_steps_alike, save, family):
    assert_steps_alike(save(family, **EVERY_EXPERT.get(family, {})))


def test_gemma3_as_it_was_first_published(assert_generates_alike, save):
    folder = save("gemma3_text", head_dim=256)
    respell(
        folder,
        ["rope_parameters", "layer_types", "head_dim", "query_pre_attn_scalar"],
        rope_scaling={"rope_type": "linear", "factor": 8.0},
        rope_local_base_freq=50.0,
        sliding_window_pattern=2,
    )
    assert_generates_alike(folder)


def test_deepseek_as_it_was_first_published(assert_generates_alike, save):
    folder = save("deepseek_v3")
    respell(
        folder,
        ["rope_parameters", "rope_interleave"],
        rope_theta=50,
        rope_scaling={"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1, ORIGINAL: 16},
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        scoring_func="sigmoid",
    )
    tensors = read_tensors(folder)
    write_tensors(folder, tensors | {"model.layers.2.enorm.weight": tensors["model.norm.weight"]})
    assert_generates_alike(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gemma2", ["hidden_activation"]), ("mixtral", ["rms_norm_eps", "rope_theta"])],
)
def test_a_null_setting_takes_the_default_of_its_family(client, decoders, save, family, settings):
    folder = save(family)
    respell(folder, ["rope_parameters", *settings])
    expected = decoders.next_logits(folder, PROMPTS, "float32")
    respell(folder, [], **dict.fromkeys(settings))
    assert_accurate(load(client, folder).logits(PROMPTS), *expected)


def test_long_rope_ends_a_sequence_where_transformers_would_change_factors(client, decoders, save):
    folder, longest = save("phi3", **{ORIGINAL: 18}), PROMPTS[0][:18]
    with pytest.warns(UserWarning, match="sequences end at 18 tokens"):
        model = load(client, folder)
    assert_accurate(model.logits([longest]), *decoders.next_logits(folder, [longest], "float32"))
    with refused("INVALID_ARGUMENT", "has 19 tokens.*context"):
        model.logits([[*longest, 5]])


def test_long_rope_gives_what_transformers_does_past_the_original_context(client, decoders, save):
    folder, prompts = save("phi3", **{ORIGINAL: 18}), [PROMPTS[0], PROMPTS[0] * 3]
    logits = load(client, folder, long_rope=True).logits(prompts)
    assert_accurate(logits, *decoders.next_logits(folder, prompts, "float32"))


def test_long_rope_is_refused_for_a_model_without_it(client, llama):
    with refused("INVALID_ARGUMENT", "has no long RoPE"):
        load(client, llama, long_rope=True)


@pytest.mark.parametrize(
    ("family", "setting", "value", "code"),
    [
        ("qwen3", "partial_rotary_factor", 0.5, "UNIMPLEMENTED"),
        ("qwen3", "rope_scaling", {**YARN, "extrapolation_factor": 2}, "UNIMPLEMENTED"),
        ("qwen3", "auto_map", {"AutoModel": "own.Model"}, "UNIMPLEMENTED"),
        ("mixtral", "layer_types", ["full_attention"] * 2, "UNIMPLEMENTED"),
        ("mixtral", "num_experts_per_tok", 6, "INVALID_ARGUMENT"),
        ("gemma3_text", "use_bidirectional_attention", True, "UNIMPLEMENTED"),
        ("gemma3_text", "attn_logit_softcapping", 50, "UNIMPLEMENTED"),
        ("phi3", "rope_scaling", {**LONG_ROPE, "short_factor": [1]}, "INVALID_ARGUMENT"),
        ("phi3", "rope_scaling", {**LONG_ROPE, "short_mscale": 1.2}, "UNIMPLEMENTED"),
        ("gpt_oss", "swiglu_limit", 5, "UNIMPLEMENTED"),
        ("deepseek_v3", "scoring_func", "softmax", "UNIMPLEMENTED"),
        ("deepseek_v3", "n_group", 5, "INVALID_ARGUMENT"),
        ("deepseek_v3", "topk_group", 5, "INVALID_ARGUMENT"),
    ],
)
def test_a_setting_is_refused_by_name_without_the_weights(
    client, save, family, setting, value, code
):
    folder = save(family)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", **{setting: value})
    with refused(code, setting):
        load(client, folder, long_rope=False)
