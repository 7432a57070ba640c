"""Published checkpoints against transformers, from text."""

import numpy as np
import pytest

from kernelwire.models import Classifier, Encoder
from reference.accuracy import assert_accurate
from support import manual

TEXTS = [
    "Hi",
    "A man plays <pad> the guitar.",
    "Wo ist der Bahnhof? 车站",
    "The tide came in. " * 60,
]
TEXTS += [" ".join(["cache"] * count) for count in (2, 9, 31)]
large = pytest.mark.large


@pytest.mark.parametrize(
    ("name", "max_length", "is_normalized"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, True),
        pytest.param("sentence-transformers/all-mpnet-base-v2", 384, True, marks=large),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, False, marks=large
        ),
        pytest.param("intfloat/e5-small-v2", 512, True, marks=large),
        pytest.param("FacebookAI/roberta-base", 512, False, marks=large),
        pytest.param("FacebookAI/xlm-roberta-base", 512, False, marks=large),
        pytest.param("answerdotai/ModernBERT-base", 8192, False, marks=large),
    ],
)
def test_an_embedder(client, oracle, download, name, max_length, is_normalized):
    def head(states):
        mean = states.mean(0)
        return mean / mean.norm() if is_normalized else mean

    folder = download(name)
    encoder = Encoder(client, name, progress=False)
    ids = [each["input_ids"] for each in oracle.tokenized(folder, TEXTS, max_length=max_length)]
    assert_accurate(encoder.embed(TEXTS), *oracle.embeddings(folder, ids, encoder.dtype.name, head))
    encoder.release()


def test_the_manuals_page_runs(server, start_server, download, tmp_path, monkeypatch):
    download("sentence-transformers/all-MiniLM-L6-v2")
    download("cross-encoder/ms-marco-MiniLM-L6-v2")
    monkeypatch.chdir(tmp_path)
    loading, saving, serving = manual.blocks("embedders.md", "python")
    loaded = manual.run_python(loading + saving, server)
    documents = f"documents = {loaded['documents']}\n"
    served = manual.run_python(documents + serving, start_server("--model_dir=models"))
    assert served["kitten"][0] @ loaded["kitten"] > 0.9999


@large
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
)
def test_a_classifier(client, oracle, download, name):
    folder = download(name)
    classifier = Classifier(client, name, progress=False)
    pairs = [(a, b) for a in TEXTS[1:4] for b in TEXTS]
    inputs = oracle.tokenized(folder, pairs) + oracle.tokenized(folder, TEXTS)
    if "distilbert" in name:
        inputs = [{"input_ids": each["input_ids"]} for each in inputs]
    logits = classifier.logits(pairs + TEXTS)
    assert_accurate(logits, *oracle.logits(folder, inputs, classifier.dtype.name))
    assert np.ptp(logits) > 1
    classifier.release()
