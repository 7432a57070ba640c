"""Each family of language models against transformers, on tiny random checkpoints."""

import pytest

from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, load

YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
WINDOWS = {"use_sliding_window": True, "sliding_window": 6}
CASES = {
    "qwen3": (
        "qwen3",
        {**WINDOWS, "max_window_layers": 1, "head_dim": 32, "attention_bias": True},
    ),
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="session")
def oracle():
    from reference import decoders

    return decoders


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers(client, oracle, tmp_path, case):
    oracle.save_random(tmp_path, CASES[case][0], **oracle.tiny(**CASES[case][1]))
    model = load(client, tmp_path, page_size=4)
    assert_accurate(model.logits(PROMPTS), *oracle.next_logits(tmp_path, PROMPTS, "float32"))
