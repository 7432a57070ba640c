"""A language model for the soak: cheap to run, and with a cache too small for its callers."""

from pathlib import Path

import numpy as np

import kernelwire as kw

VOCABULARY, WIDTH = 64, 64
# A call needs 3 of the cache's 8 pages.
REQUEST = {"prompt_tokens": 24, "shared_tokens": 16, "new_tokens": 24, "temperature": 1}


def save(folder: Path) -> None:
    g = kw.StepGraph("float16", max_length=64, page_size=16, cache_tokens=128, max_batch=8)
    embedding = g.input("embedding", [VOCABULARY, WIDTH])
    x = embedding[g.tokens][:, None]
    g.output_logits(g.last(g.attend(x, x, x)) @ embedding.T)
    weight = np.random.default_rng(0).normal(0, 0.3, (VOCABULARY, WIDTH)).astype(np.float16)
    g.save_model(folder, {"embedding": weight})
