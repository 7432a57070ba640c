"""A language model that writes a given text, with a tokenizer that has a token for each byte."""

import json

import numpy as np
import tokenizers

import kernelwire as kw

END = 256
VOCABULARY = 257


def byte_tokenizer():
    """Its one special token is <end>."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


def tokenizer_files(**settings):
    return {
        "tokenizer.json": byte_tokenizer().to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def scripted(script, max_length=64, **options):
    """The graph and the weights. After a prompt of n tokens, it goes on from script[n - 1]."""
    g = kw.StepGraph(max_length=max_length, cache_tokens=max_length, stop_tokens=[END], **options)
    weights = {
        "script": np.resize(np.int32(list(script)), max_length),
        "rows": np.ones((VOCABULARY, 1, 8), np.float32),
        "logits_of": 20 * np.eye(VOCABULARY, dtype=np.float32),
    }
    w = {name: g.input_like(name, weight) for name, weight in weights.items()}
    rows = w["rows"][g.tokens]
    ones = g.attend(rows, rows, rows)[:, :1]
    g.output_logits(g.last(w["logits_of"][w["script"][g.positions]] * ones))
    return g, weights


def endless(client):
    """A model that runs one sequence at a time, and for far longer than any test waits."""
    return client.bind_language_model(*scripted(b"abcdefg", 1 << 19, max_batch=1))
