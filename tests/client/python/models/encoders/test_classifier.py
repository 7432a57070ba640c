"""Texts and pairs become the logits that transformers gives."""

import functools
import json

import numpy as np
import pytest

from kernelwire.models import Classifier
from reference.accuracy import assert_accurate
from support.checkpoints import edit_json, refused

DOCUMENTS = ["dog", "", "bird fish " * 9, "fish : cat", *("bird " * n + "cat" for n in range(12))]
PAIRS = [(query, text) for query in ("cat", "dog fish " * 4, "fish " * 20) for text in DOCUMENTS]
# In float32, the order of the layers' longest sum decides the error of so few values.
assert_outputs = functools.partial(assert_accurate, sum_length=80)


@pytest.mark.parametrize(
    "settings", [{}, {"truncation_side": "left"}, {"model_input_names": ["input_ids"]}], ids=str
)
def test_pairs_are_cut_and_typed_as_transformers_does_it(client, oracle, reranker, settings):
    edit_json(reranker / "tokenizer_config.json", **settings)
    inputs = oracle.tokenized(reranker, PAIRS) + oracle.tokenized(reranker, DOCUMENTS)
    logits = Classifier(client, reranker, dtype="float32").logits(PAIRS + DOCUMENTS)
    assert_outputs(logits, *oracle.logits(reranker, inputs, "float32"))


def test_max_length_overrides_the_checkpoints(client, oracle, reranker):
    classifier = Classifier(client, reranker, dtype="float32", max_length=17)
    inputs = oracle.tokenized(reranker, PAIRS, max_length=17)
    assert_outputs(classifier.logits(np.array(PAIRS)), *oracle.logits(reranker, inputs, "float32"))
    with refused("INVALID_ARGUMENT", "max_length is 161; the model reads at most 160"):
        Classifier(client, reranker, max_length=161)


def test_rank_puts_the_best_document_first(client, oracle, reranker):
    documents = DOCUMENTS[:8]
    classifier = Classifier(client, reranker, dtype="float32")
    inputs = oracle.tokenized(reranker, [("cat", text) for text in documents])
    scores = oracle.logits(reranker, inputs, "float32")[0][:, 0]
    ranked = classifier.rank("cat", iter(documents))
    assert [each.index for each in ranked] == np.argsort(-scores).tolist()
    np.testing.assert_allclose([each.score for each in ranked], -np.sort(-scores), atol=1e-5)
    assert classifier.rank("cat", []) == []


def test_labels_name_the_columns(client, saved, reranker):
    edit_json(reranker / "config.json", id2label={"0": "relevant"})
    assert Classifier(client, reranker).labels == ["relevant"]
    classifier = Classifier(client, saved("bert", "SequenceClassification"))
    assert classifier.labels == ["LABEL_0", "LABEL_1"]
    assert classifier.logits([]).shape == (0, 2)
    with refused("INVALID_ARGUMENT", "one label, and this has 2"):
        classifier.rank("cat", [])


def test_the_files_of_a_cross_encoder_are_applied(client, reranker):
    expected = Classifier(client, reranker).logits([("query: cat", "dog")])
    module = {"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}
    (reranker / "modules.json").write_text(json.dumps([module]))
    edit_json(reranker / "sentence_bert_config.json", transformer_task="sequence-classification")
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    edit_json(reranker / "config_sentence_transformers.json", model_type="CrossEncoder", **prompts)
    np.testing.assert_array_equal(Classifier(client, reranker).logits([("cat", "dog")]), expected)

    dense = {"path": "1_Dense", "type": "sentence_transformers.models.Dense"}
    (reranker / "modules.json").write_text(json.dumps([module, dense]))
    with refused("UNIMPLEMENTED", "Dense"):
        Classifier(client, reranker)


def test_bad_input_is_refused_and_harms_nothing(client, reranker):
    classifier = Classifier(client, reranker, max_batch=1)
    before = classifier.logits(PAIRS[:5])
    for items, cause in [
        ("cat", "one string"),
        ({"input_ids": [[2, 3]]}, "an item for each sequence"),
        (["cat", ("cat", "dog", "bird")], "sequence 1 is"),
        ([("cat", None)], "sequence 0 is"),
        ([("cat", "\udc80")], "surrogates"),
        ([[]], "no tokens"),
        ([{"ids": [2]}], r"has \['ids'\]"),
        ([{"input_ids": [2, 0], "attention_mask": [1, 0]}], "hides tokens"),
        ([{"input_ids": [2, 3], "token_type_ids": [0]}], "a type for each of its 2 tokens"),
        ([{"input_ids": [2], "token_type_ids": [2**32]}], "a type for each"),
        ([{"input_ids": [2], "token_type_ids": [3]}], "3"),
        ([*PAIRS[:5], [2, 96, 5, 5, 5, 3]], "96"),
    ]:
        with refused("INVALID_ARGUMENT", cause):
            classifier.logits(items)
    with refused("INVALID_ARGUMENT", "a query and a document are"):
        classifier.rank("cat", [[2, 3]])
    np.testing.assert_array_equal(classifier.logits(PAIRS[:5]), before)
