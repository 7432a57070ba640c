"""Each family of encoders against transformers, in the ragged graph and in the saved one."""

import functools
import json
import shutil

import numpy as np
import pytest

from kernelwire.models import Classifier, Encoder
from reference.accuracy import assert_accurate
from support.checkpoints import edit_json, read_tensors, refused, write_tensors

FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
FAMILIES += ["qwen3", "qwen2", "mistral", "llama"]
HAVE_TOKEN_TYPES = FAMILIES[:3]
# The first reaches MPNet's last bucket. They hold the ids that the families pad with.
SEQUENCES = [[7 * index % 96 for index in range(140)], [7], [9, 1, 3, 95, 0, 11, 30], [5] * 20]
LABELS = 24  # Enough logits for their largest error to be a fair measure.
# In float32, the order of the layers' longest sum decides the error of so few values.
assert_outputs = functools.partial(assert_accurate, sum_length=80)


def dtypes(device):
    return ["float32"] if device == "cpu" else ["float32", "float16", "bfloat16"]


def inputs_of(family):
    inputs = [{"input_ids": ids} for ids in SEQUENCES]
    for each in inputs if family in HAVE_TOKEN_TYPES else []:
        each["token_type_ids"] = [index // 2 % 3 for index in range(len(each["input_ids"]))]
    return inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_match_transformers(client, device, reference, saved, family):
    for dtype in dtypes(device):
        encoder = Encoder(client, saved(family), dtype=dtype, max_batch=3, progress=False)
        expected = reference.hidden_states(saved(family), SEQUENCES, dtype)
        assert_accurate(np.concatenate(encoder.hidden_states(SEQUENCES)), *expected, label=dtype)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(client, device, oracle, saved, family):
    folder, inputs = saved(family, "SequenceClassification", LABELS), inputs_of(family)
    for dtype in dtypes(device):
        logits = Classifier(client, folder, dtype=dtype, progress=False).logits(inputs)
        assert_outputs(logits, *oracle.logits(folder, inputs, dtype), label=dtype)


def test_saved_models_match_transformers(start_server, device, oracle, saved, tmp_path):
    options = {"dtype": "float32" if device == "cpu" else "float16", "progress": False}
    for family in FAMILIES:
        Encoder(None, saved(family), **options).save(tmp_path / f"{family}-embedder")
        classifier = Classifier(None, saved(family, "SequenceClassification", LABELS), **options)
        classifier.save(tmp_path / f"{family}-classifier")
    with start_server(f"--model_dir={tmp_path}").connect() as client:
        for family in FAMILIES:
            embeddings = client.encoder(f"{family}-embedder").embed(SEQUENCES)
            expected = oracle.embeddings(
                saved(family), SEQUENCES, options["dtype"], lambda states: states.mean(0)
            )
            assert_outputs(embeddings, *expected, label=family)
            folder, inputs = saved(family, "SequenceClassification", LABELS), inputs_of(family)
            logits = client.classifier(f"{family}-classifier").logits(inputs)
            assert_outputs(logits, *oracle.logits(folder, inputs, options["dtype"]), label=family)


def test_modernbert_at_its_defaults_and_with_its_first_config(client, oracle, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 4}
    task, inputs = "SequenceClassification", inputs_of("modernbert")
    oracle.save_random(
        tmp_path, "modernbert", task, **sizes, num_hidden_layers=4, num_labels=LABELS
    )
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    for older in ({}, {"global_attn_every_n_layers": 2, "local_rope_theta": 70.0}):
        (tmp_path / "config.json").write_text(json.dumps(config | older))
        logits = Classifier(client, tmp_path, dtype="float32").logits(inputs)
        assert_outputs(logits, *oracle.logits(tmp_path, inputs, "float32"))


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("bert", "PreTraining"),
        ("qwen3", "CausalLM"),
        *((each, "MaskedLM") for each in FAMILIES[:6]),
    ],
)
def test_the_heads_of_pre_training_are_harmless(client, reference, saved, family, task):
    folder = saved(family, task)
    hidden = Encoder(client, folder, dtype="float32").hidden_states(SEQUENCES[1:])
    expected = reference.hidden_states(folder, SEQUENCES[1:], "float32")
    assert_accurate(np.concatenate(hidden), *expected)


@pytest.mark.parametrize(
    ("kind", "family", "task", "named"),
    [
        (Encoder, "bert", "SequenceClassification", "classifier.weight"),
        (Encoder, "bert", "TokenClassification", "classifier.weight"),
        (Encoder, "bert", "QuestionAnswering", "qa_outputs.weight"),
        (Classifier, "bert", "", "architectures has 'BertModel'"),
        (Classifier, "modernbert", "TokenClassification", "ModernBertForTokenClassification"),
    ],
)
def test_another_tasks_head_is_refused(client, saved, kind, family, task, named):
    with refused("UNIMPLEMENTED", named):
        kind(client, saved(family, task))


def test_a_language_model_is_pooled_at_its_last_token(client, oracle, saved):
    folder = saved("qwen3", "CausalLM")
    expected = oracle.embeddings(folder, SEQUENCES, "float32", lambda states: states[-1])
    assert_outputs(Encoder(client, folder, dtype="float32").embed(SEQUENCES), *expected)


@pytest.mark.parametrize("family", FAMILIES[:7])
def test_a_tensor_that_would_go_unused_is_refused(client, saved, tmp_path, family):
    shutil.copytree(saved(family), tmp_path, dirs_exist_ok=True)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"linear.weight": np.ones(4, np.float32)})
    with refused("UNIMPLEMENTED", "linear.weight"):
        Encoder(client, tmp_path)


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("bert", "model_type", "deberta-v2"),
        ("bert", "is_causal", True),
        ("qwen3", "is_causal", False),
        ("roberta", "is_decoder", True),
        ("xlm-roberta", "position_embedding_type", "rotary"),
        ("distilbert", "activation", "mish"),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert", "rope_scaling", {"rope_type": "yarn"}),
        ("modernbert", "rope_parameters", {"full_attention": {"rope_type": "dynamic"}}),
        ("modernbert", "rope_parameters", {"rope_theta": 5.0}),
        ("modernbert", "layer_types", ["full_attention", "linear_attention", "full_attention"]),
    ],
    ids=str,
)
def test_an_unknown_setting_is_refused(client, saved, tmp_path, family, setting, value):
    shutil.copytree(saved(family), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", **{setting: value})
    with refused("UNIMPLEMENTED", setting):
        Encoder(client, tmp_path)


def test_robertas_first_positions_are_not_for_text(client, saved):
    encoder = Encoder(client, saved("roberta"))
    assert np.isfinite(encoder.embed([[5] * 156])).all()
    with refused("INVALID_ARGUMENT", "157 tokens; the model reads at most 156"):
        encoder.embed([[5] * 157])
