"""A checkpoint gives what transformers gives, or is refused with the cause named."""

import codecs
import json

import numpy as np
import pytest

from kernelwire.models import Encoder, LanguageModel
from reference.accuracy import assert_accurate
from support.checkpoints import (
    PROMPTS,
    edit_json,
    load,
    read_tensors,
    refused,
    save_words,
    write_tensors,
)

INDEX = "model.safetensors.index.json"
EMBEDDINGS = {"llama": "model.embed_tokens.weight", "gpt2": "transformer.wte.weight"}
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def assert_like_transformers(client, reference):
    def check(folder):
        expected = reference.next_logits(folder, PROMPTS, "float32")
        assert_accurate(load(client, folder).logits(PROMPTS), *expected)

    return check


@pytest.mark.parametrize("stored", ["both, different", "both, equal", "only the head"])
@pytest.mark.parametrize("model_type", EMBEDDINGS)
def test_tied_embeddings(reference, assert_like_transformers, tmp_path, model_type, stored):
    reference.save_random(tmp_path, model_type, tie_word_embeddings=True)
    tensors = read_tensors(tmp_path)
    embedding = tensors[EMBEDDINGS[model_type]]
    tensors["lm_head.weight"] = embedding[:: -1 if stored == "both, different" else 1].copy()
    if stored == "only the head":
        del tensors[EMBEDDINGS[model_type]]
    write_tensors(tmp_path, tensors)
    assert_like_transformers(tmp_path)


def test_a_single_file_wins_over_stale_shards(reference, assert_like_transformers, llama, tmp_path):
    reference.save_random(tmp_path, "llama", shard_size="100KB")
    write_tensors(tmp_path, {name: -tensor for name, tensor in read_tensors(llama).items()})
    assert (tmp_path / INDEX).exists()
    assert_like_transformers(tmp_path)


def test_stored_buffers_are_harmless(assert_like_transformers, llama):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    write_tensors(llama, read_tensors(llama) | buffer)
    assert_like_transformers(llama)


@pytest.mark.parametrize("model_type", EMBEDDINGS)
def test_a_reward_model_is_refused(client, reference, tmp_path, model_type):
    reference.save_random(
        tmp_path, model_type, task="SequenceClassification", tie_word_embeddings=True
    )
    with refused("UNIMPLEMENTED", "ForSequenceClassification"):
        load(client, tmp_path)
    edit_json(tmp_path / "config.json", architectures=None)
    with refused("UNIMPLEMENTED", "score.weight"):
        load(client, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        f"{QUERY}.weight_scale",
        f"{QUERY}.lora_A.weight",
        f"{QUERY}.bias",
        "lm_head.bias",
        "v_head.weight",
    ],
)
def test_a_tensor_that_would_go_unused_is_refused_before_any_upload(
    client, llama, monkeypatch, name
):
    write_tensors(llama, read_tensors(llama) | {name: np.ones(64, np.float32)})
    monkeypatch.setattr(client, "upload", lambda _: pytest.fail("a weight was uploaded"))
    with refused("UNIMPLEMENTED", name):
        load(client, llama)


@pytest.mark.parametrize(
    ("name", "tensor", "code", "cause"),
    [
        (f"{QUERY}.weight", np.ones((64, 64), np.int8), "UNIMPLEMENTED", "q_proj.weight is 'I8'"),
        (
            f"{QUERY}.weight",
            np.ones(64, np.float32),
            "INVALID_ARGUMENT",
            r"q_proj.weight is \[64\]",
        ),
        ("model.norm.weight", np.ones(1, np.float32), "INVALID_ARGUMENT", r"norm.weight is \[1\]"),
        ("norm.weight", np.ones(64, np.float32), "INVALID_ARGUMENT", "twice.*norm.weight"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(client, llama, name, tensor, code, cause):
    write_tensors(llama, read_tensors(llama) | {name: tensor})
    with refused(code, cause):
        load(client, llama)


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_a_weight_that_would_become_infinite_is_named(client, llama, stored):
    write_tensors(llama, read_tensors(llama) | {"model.norm.weight": np.full(64, 1e5, stored)})
    with refused("INVALID_ARGUMENT", "norm.weight has a value too large for float16"):
        LanguageModel(client, llama, dtype="float16", progress=False)


def test_an_adapter_beside_its_base_is_refused(client, llama):
    edit_json(llama / "adapter_config.json", peft_type="LORA")
    with refused("UNIMPLEMENTED", "adapter_config.json"):
        load(client, llama)


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [
        ("model_type", "mamba", "mamba"),
        ("rope_scaling", {"type": "dynamic", "factor": 4}, "dynamic"),
        ("rope_parameters", {"rope_type": "longrope"}, "longrope"),
        ("rope_scaling", {"factor": 4}, "factor"),
        ("rope_parameters", {"full_attention": {"rope_type": "yarn"}}, "full_attention"),
        ("partial_rotary_factor", 0.5, "0.5"),
        ("layer_types", ["full_attention", "sliding_attention"], "sliding_attention"),
        ("sliding_window", 8, "8"),
        ("attention_chunk_size", 8, "8"),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}, "rms_norm_eps"),
        ("is_causal", False, "False"),
        ("hidden_act", "relu2", "relu2"),
        ("quantization_config", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("compression_config", {"format": "int-quantized"}, "int-quantized"),
        ("transformers_weights", "other.safetensors", "other"),
    ],
)
def test_an_unknown_setting_is_refused_without_the_weights(client, llama, setting, value, named):
    edit_json(llama / "config.json", **{setting: value})
    if setting != "sliding_window":
        (llama / "model.safetensors").unlink()
    with refused("UNIMPLEMENTED", f"{setting}.*{named}"):
        load(client, llama)


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("rope_parameters", {"rope_type": "linear"}, "rope_parameters lacks factor"),
        ("rope_parameters", "linear", "rope_parameters is 'linear'"),
        ("num_hidden_layers", 2.5, "config.json: num_hidden_layers is 2.5"),
        ("num_hidden_layers", 1e30, "config.json: num_hidden_layers is 1e"),
        ("num_hidden_layers", 3, "has no weight 'layers.2"),
        ("num_attention_heads", 0, "config.json: num_attention_heads is 0"),
        ("num_key_value_heads", 1, r"k_proj.weight is \[32, 64\]"),
        ("vocab_size", 90, r"embed_tokens.weight is \[96, 64\]"),
        ("hidden_size", None, "config.json lacks hidden_size"),
        ("rms_norm_eps", "small", "config.json: rms_norm_eps is 'small'"),
        ("tie_word_embeddings", "false", "config.json: tie_word_embeddings is 'false'"),
        ("attention_bias", True, "has no weight .*q_proj.bias"),
        ("model_type", ["llama"], "config.json: model_type is"),
    ],
)
def test_a_mistaken_setting_is_named(client, llama, setting, value, cause):
    edit_json(llama / "config.json", **{setting: value})
    with refused("INVALID_ARGUMENT", cause):
        load(client, llama)


def test_layers_that_the_config_leaves_out_are_refused(client, llama):
    edit_json(llama / "config.json", num_hidden_layers=1)
    with refused("UNIMPLEMENTED", "model.layers.1"):
        load(client, llama)


@pytest.mark.parametrize("spell", [float, str])
@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "gpt2", "bert"])
def test_numbers_spelled_otherwise_and_boms_change_nothing(
    client, reference, tmp_path, model_type, spell
):
    def run():
        if model_type == "bert":
            return Encoder(client, tmp_path).embed(PROMPTS).tolist()
        model = load(client, tmp_path)
        return model.end_tokens, [model.logits([prompt]).tolist() for prompt in PROMPTS]

    windows = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    reference.save_random(tmp_path, model_type, **windows if model_type == "qwen2" else {})
    clean = run()
    for path in tmp_path.glob("*.json"):
        respelled = json.loads(path.read_bytes(), parse_int=spell, parse_float=spell)
        path.write_bytes(codecs.BOM_UTF8 + json.dumps(respelled).encode())
    assert run() == clean


@pytest.mark.parametrize(
    "damage", ["empty", "cut short", "a list", "a pointer", "a folder", "a dead link"]
)
@pytest.mark.parametrize(
    "file",
    [
        *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
        *(INDEX, "model-00001-of-*.safetensors"),
    ],
)
def test_a_broken_file_is_named(client, reference, tmp_path, file, damage):
    reference.save_random(tmp_path, "llama", shard_size="100KB")
    save_words(tmp_path)
    [path] = tmp_path.glob(file)
    contents = {
        "empty": b"",
        "cut short": path.read_bytes()[:-9],
        "a list": b"[1]",
        "a pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    path.unlink()
    if damage == "a folder":
        path.mkdir()
    elif damage == "a dead link":
        path.symlink_to("nowhere")
    else:
        path.write_bytes(contents[damage])
    with refused("INVALID_ARGUMENT", path.name):
        load(client, tmp_path).generate(["cat"], 1)


@pytest.mark.parametrize("weight_map", [None, [], {"lm_head.weight": 1}], ids=str)
def test_an_index_without_file_names_is_named(client, llama, weight_map):
    (llama / "model.safetensors").unlink()
    edit_json(llama / INDEX, weight_map=weight_map)
    with refused("INVALID_ARGUMENT", f"{INDEX}: weight_map"):
        load(client, llama)
