"""kernelwire.models against transformers: tiny random models of each kind, and two real ones."""

import grpc
import pytest

import kernelwire as kw
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, edit_json, load

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
MIXED_LAYERS = ["full_attention", "sliding_attention"]
DECODERS = {
    "llama": ("llama", {"shard_size": "100KB", "head_dim": 32}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "llama3_context": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 16},
    ),
    "biased": ("llama", {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "no_window": ("mistral", {"sliding_window": None}),
    "mixed_windows": (
        "ministral",
        {"sliding_window": 5, "layer_types": MIXED_LAYERS, "head_dim": 16},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "untied_gpt2": ("gpt2", {"tie_word_embeddings": False, "scale_attn_weights": False}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}


@pytest.mark.parametrize("case", DECODERS)
def test_decoders_match_transformers(client, reference, tmp_path, case):
    model_type, settings = DECODERS[case]
    reference.save_random(tmp_path, model_type, **settings)
    if model_type == "ministral":  # What transformers makes of a "mistral" with layer_types.
        edit_json(tmp_path / "config.json", model_type="mistral")
    model = load(client, tmp_path, page_size=4)
    assert_accurate(model.logits(PROMPTS), *reference.next_logits(tmp_path, PROMPTS, "float32"))
    assert model.generate(PROMPTS, 12, stop_tokens=[]) == reference.greedy(tmp_path, PROMPTS, 12)


@pytest.mark.parametrize(
    "limits", [{"max_tokens": 5, "max_batch": 3}, {"max_batch": 2}, {"cache_tokens": 30}], ids=str
)
def test_work_beyond_one_call_or_the_cache_is_split(client, reference, llama, limits):
    model = load(client, llama, page_size=3, **limits)
    assert model.generate(PROMPTS, 8, stop_tokens=[]) == reference.greedy(llama, PROMPTS, 8)


def test_decode_steps_give_the_logits_of_transformers(client, reference, llama):
    model = load(client, llama, page_size=8, max_batch=2)
    read = [p + new for p, new in zip(PROMPTS, reference.greedy(llama, PROMPTS, 9), strict=True)]
    logits = model.logits(PROMPTS, greedy_tokens=9)
    assert_accurate(logits, *reference.next_logits(llama, read, "float32"))


def test_an_interrupted_call_leaves_the_model_usable(client, llama):
    def interrupt(_index, _token):
        raise KeyboardInterrupt

    model = load(client, llama)
    before = model.generate(PROMPTS, 8)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS[::-1], 8, on_token=interrupt)
    assert model.generate(PROMPTS, 8) == before


@pytest.mark.parametrize(
    "prompt", [[96], [-1], [2**32 + 5], [], [1.5], [1, [2]], None, [1] * 62], ids=repr
)
def test_a_bad_prompt_is_refused_and_harms_nothing(client, llama, prompt):
    model = load(client, llama)
    before = model.generate(PROMPTS, 4)
    with pytest.raises(kw.Error) as failure:
        model.generate([[5], prompt], 4)
    assert failure.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert model.generate(PROMPTS, 4) == before


def test_smollm2_generates_what_transformers_does(client, reference, download):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = load(client, folder, cache_tokens=512, page_size=16)
    texts = [
        "Gravity is",
        "def fibonacci(n):\n    if n < 2:",
        "The lighthouse keeper climbed the stairs for the last time that winter, and he saw",
    ]
    prompts = [model.tokenizer.encode(text).ids for text in texts]
    assert model.generate(texts, 64, stop_tokens=[]) == reference.greedy(folder, prompts, 64)


def test_distilgpt2_generates_what_transformers_does(client, reference, download):
    folder = download("distilbert/distilgpt2")
    model = load(client, folder, cache_tokens=128, generation_config={"repetition_penalty": 1.3})
    texts = ["Gravity is", "The lighthouse keeper climbed the stairs, and"]
    prompts = [reference.tokenizer(folder).encode(text) for text in texts]
    expected = reference.greedy(folder, prompts, 12, repetition_penalty=1.3)
    assert model.generate(texts, 12, stop_tokens=[]) == expected
