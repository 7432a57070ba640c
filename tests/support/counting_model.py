"""A language model that counts, and raw calls to Generate on it."""

import math

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto

VOCABULARY, PAGE, CONTEXT = 16, 4, 4096
# Tokens count round below CYCLE. POISON has NaN keys and values, and follows DOOMED.
CYCLE, DOOMED, POISON = 10, 14, 15


def counter(**options):
    g = kw.StepGraph(**{"max_length": CONTEXT, "page_size": PAGE, "max_batch": 8, **options})
    successors = (np.arange(VOCABULARY) + 1) % CYCLE
    successors[DOOMED] = POISON
    weights = {
        "rows": np.ones((VOCABULARY, 1, 8), np.float32),
        "logits_of": 20 * np.eye(VOCABULARY, dtype=np.float32)[successors],
    }
    weights["rows"][POISON] = math.nan
    rows, logits = (g.input_like(name, weight)[g.tokens] for name, weight in weights.items())
    g.output_logits(g.last(logits * g.attend(rows, rows, rows)[:, :1]))
    return g, weights


def count(start, tokens):
    return [(start + 1 + i) % CYCLE for i in range(tokens)]


def save(folder, **options):
    g, weights = counter(**options)
    g.save_model(folder, weights)


def start(peer, prompt, tokens=None, model="counter", timeout=None, **fields):
    request = proto.GenerateRequest(model=model, prompt=prompt, max_new_tokens=tokens, **fields)
    return peer.start("Generate", request, timeout)


def tokens_of(replies):
    return [token for reply in replies for token in reply.tokens]


def failure_of(replies):
    """The tokens that came before the error, and the error."""
    tokens = []
    with pytest.raises(grpc.RpcError) as raised:  # noqa: PT012
        for reply in replies:
            tokens += reply.tokens
    return tokens, raised.value
