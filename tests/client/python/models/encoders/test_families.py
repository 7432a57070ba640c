"""Each family of encoders against transformers."""

import numpy as np
import pytest

from kernelwire.models import Encoder
from reference.accuracy import assert_accurate
from support.checkpoints import PROMPTS, refused


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("mean", lambda h: h.mean(axis=0)), ("cls", lambda h: h[0]), ("max", lambda h: h.max(axis=0))],
)
def test_bert_matches_transformers(client, reference, tmp_path, pooling, pool):
    reference.save_random(tmp_path, "bert")
    encoder = Encoder(client, tmp_path, dtype="float32", pooling=pooling, max_batch=2)
    hidden = encoder.hidden_states(PROMPTS)
    assert_accurate(np.concatenate(hidden), *reference.hidden_states(tmp_path, PROMPTS, "float32"))
    pooled = [pool(states.astype(np.float64)) for states in hidden]
    assert_accurate(encoder.embed(PROMPTS), pooled, sum_length=len(PROMPTS[0]))


@pytest.mark.parametrize("task", ["PreTraining", "MaskedLM"])
def test_the_heads_of_pre_training_are_harmless(client, reference, tmp_path, task):
    reference.save_random(tmp_path, "bert", task=task)
    hidden = Encoder(client, tmp_path, dtype="float32").hidden_states(PROMPTS)
    assert_accurate(np.concatenate(hidden), *reference.hidden_states(tmp_path, PROMPTS, "float32"))


@pytest.mark.parametrize(
    ("task", "head"),
    [
        ("SequenceClassification", "classifier"),
        ("TokenClassification", "classifier"),
        ("QuestionAnswering", "qa_outputs"),
    ],
)
def test_an_encoder_with_a_tasks_head_is_refused(client, reference, tmp_path, task, head):
    reference.save_random(tmp_path, "bert", task=task)
    with refused("UNIMPLEMENTED", f"{head}.weight"):
        Encoder(client, tmp_path)


def test_minilm_embeds_as_its_reference_does(client, reference, download):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    encoder = Encoder(client, folder, progress=False)
    texts = ["Hi", "A man is playing the guitar.", "Wo ist der Bahnhof?", "The tide came in. " * 60]
    texts += [" ".join(["cache"] * count) for count in (2, 9, 31)]
    sequences = reference.tokenizer(folder)(texts, truncation=True, max_length=256)["input_ids"]
    hidden, _ = reference.hidden_states(folder, sequences, "float32")
    ends = np.cumsum([len(sequence) for sequence in sequences])
    expected = np.array([states.mean(axis=0) for states in np.split(hidden, ends[:-1])])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for batch in (1, 3, 7):
        embeddings = encoder.embed(texts[:batch])
        np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, rtol=1e-5)
        assert (embeddings * expected[:batch]).sum(axis=1).min() >= 0.999
