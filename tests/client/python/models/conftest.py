"""Fixtures for the tests of kernelwire.models."""

import numpy as np
import pytest

from kernelwire.models import Checkpoint
from kernelwire.models.families import family_of
from kernelwire.models.weights import Weights
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, load
from support.steps import run_mixed_steps


@pytest.fixture(scope="session")
def decoders():
    """What transformers computes. Imported late, because PyTorch takes seconds to load."""
    from reference import decoders

    return decoders


@pytest.fixture
def assert_generates_alike(client, decoders):
    """Holds prefill and decode in float32, through the scheduler, to transformers on `original`."""

    def check(folder, original=None, **options):
        model = load(client, folder, page_size=4, **options)
        prefilled, decoded = model.logits(PROMPTS), model.logits(PROMPTS, greedy_tokens=9)
        read = map(list.__add__, PROMPTS, model.generate(PROMPTS, 9, stop_tokens=[]))
        model.release()
        expected = decoders.next_logits(original or folder, [*PROMPTS, *read], "float32")
        assert_accurate(np.concatenate([prefilled, decoded]), *expected)

    return check


@pytest.fixture
def assert_steps_alike(client, decoders):
    """The same in bfloat16. The tokens are given, since a near tie could go either way."""

    def check(folder, original=None):
        weights = Weights.of(client, Checkpoint(folder, progress=False), "bfloat16")
        graph = family_of(weights.checkpoint.config, False)(weights, {"page_size": 8})
        logits, prompts = run_mixed_steps(client, graph, PROMPTS[0], PROMPTS[2])
        weights.release()
        expected = decoders.next_logits(original or folder, prompts, "bfloat16")
        assert_accurate(logits, *expected)

    return check
