"""What Generate draws, against the distributions that `transformers`' processors give."""

import numpy as np
import pytest

import kernelwire as kw
from support.sampling import assert_drawn_from

LOGITS = np.float32([1.5, -0.4, 0.9, 2.0, -1.2, 0.2, 1.1, -2.5])
PROMPT = [3, 1, 3]
DRAWS = 400


@pytest.fixture
def model(client):
    """It gives LOGITS whatever it reads."""
    g = kw.StepGraph(max_length=16, cache_tokens=4096, max_batch=128)
    weights = {
        "rows": np.ones((LOGITS.size, 1, 8), np.float32),
        "logits_of": np.tile(LOGITS, (LOGITS.size, 1)),
    }
    w = {name: g.input_like(name, weight) for name, weight in weights.items()}
    rows = w["rows"][g.tokens]
    g.output_logits(g.last(w["logits_of"][g.tokens] * g.attend(rows, rows, rows)[:, :1]))
    return client.bind_language_model(g, weights)


def probabilities(sampling, written):
    """Of the token after PROMPT and `written`. `transformers` has no presence or frequency."""
    import torch
    import transformers as t

    read, scores = torch.tensor([PROMPT + written]), torch.tensor(LOGITS)[None]
    if sampling.logit_bias:
        bias = {(token,): value for token, value in sampling.logit_bias.items()}
        scores = t.SequenceBiasLogitsProcessor(bias)(read, scores)
    scores = t.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty or 1.0)(read, scores)
    scores[0, written] -= (sampling.presence_penalty or 0) + (sampling.frequency_penalty or 0)
    warpers = {
        t.TemperatureLogitsWarper: sampling.temperature,
        t.TopKLogitsWarper: sampling.top_k,
        t.TopPLogitsWarper: sampling.top_p,
        t.MinPLogitsWarper: sampling.min_p,
    }
    for warper, setting in warpers.items():
        scores = warper(setting)(read, scores) if setting else scores
    return scores[0].double().softmax(-1).numpy()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5, "min_p": 0.35},
        {"temperature": 0.8, "top_k": 5, "top_p": 0.85},
        {"repetition_penalty": 2.5, "logit_bias": {7: 4.0, 6: -np.inf}},
        {"presence_penalty": 0.9, "frequency_penalty": 0.6, "top_p": 0.8},
        {"repetition_penalty": 1.4, "presence_penalty": -1, "logit_bias": {4: 2.0}, "min_p": 0.3},
    ],
    ids=str,
)
def test_the_first_two_tokens_follow_the_processors(model, settings):
    sampling = kw.Sampling(seed=11, **settings)
    first, second = np.transpose(model.generate([PROMPT] * DRAWS, 2, sampling, stop_tokens=[]))
    after_each = [probabilities(sampling, [token]) for token in range(LOGITS.size)]
    pairs = probabilities(sampling, [])[:, None] * after_each
    assert_drawn_from(first * LOGITS.size + second, pairs.ravel())
