"""The files that sentence-transformers stores beside a model are applied, or refused."""

import codecs
import json

import numpy as np
import pytest

from kernelwire.models import Encoder
from support.checkpoints import edit_json, refused, save_words


@pytest.fixture
def bert(reference, tmp_path):
    reference.save_random(tmp_path, "bert")
    save_words(tmp_path)
    return tmp_path


def save_modules(folder, *kinds, package="sentence_transformers.models"):
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"{package}.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("tokenizer_config", "sentence_config", "kept"),
    [
        ({}, {}, [1, 4] + [5] * 62),
        ({"model_max_length": 10**30}, {}, [1, 4] + [5] * 62),
        ({"model_max_length": 3}, {}, [1, 4, 5]),
        ({"model_max_length": "3", "truncation_side": "left"}, {}, [1, 5, 6]),
        ({"model_max_length": 3}, {"max_seq_length": 4.0}, [1, 4, 5, 5]),
        ({}, {"max_seq_length": 3, "do_lower_case": True}, [1, 3, 5]),
    ],
)
def test_an_encoder_prepares_text_as_its_files_say(
    client, bert, tokenizer_config, sentence_config, kept
):
    edit_json(bert / "tokenizer_config.json", **tokenizer_config)
    edit_json(bert / "sentence_bert_config.json", **sentence_config)
    for path in bert.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    encoder = Encoder(client, bert, max_batch=np.uint8(2))
    text = "Cat " + "dog " * 80 + "bird"
    np.testing.assert_array_equal(encoder.embed(np.array([text])), encoder.embed(np.uint16([kept])))


@pytest.mark.parametrize(
    ("stored", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_max_tokens": True}, "max"),
        ({"pooling_mode": ["max"]}, "max"),
        ({"pooling_mode": "cls", "pooling_mode_max_tokens": True}, "cls"),
        ({}, "mean"),
    ],
)
def test_an_encoder_pools_as_its_files_say(client, bert, stored, mode):
    expected = Encoder(client, bert, pooling=mode, normalize=True).embed(["cat dog"])
    save_modules(bert, "Transformer", "Pooling", "Normalize")
    edit_json(bert / "1_Pooling/config.json", **stored)
    np.testing.assert_array_equal(Encoder(client, bert).embed(["cat dog"]), expected)


@pytest.mark.parametrize(
    ("file", "setting", "value", "named"),
    [
        (
            "config_sentence_transformers.json",
            "default_prompt_name",
            "query",
            "default_prompt_name",
        ),
        ("config_sentence_transformers.json", "truncate_dim", 8, "truncate_dim"),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder", "SparseEncoder"),
        ("sentence_bert_config.json", "transformer_task", "fill-mask", "transformer_task"),
        ("sentence_bert_config.json", "tokenizer_args", {"do_lower_case": True}, "tokenizer_args"),
        ("1_Pooling/config.json", "pooling_mode_mean_sqrt_len_tokens", True, "mean_sqrt_len"),
        ("1_Pooling/config.json", "pooling_mode", ["cls", "mean"], r"cls\+mean"),
        ("2_Normalize/config.json", "module_input_name", "token_embeddings", "module_input_name"),
        ("config.json", "is_causal", True, "is_causal"),
    ],
)
def test_an_unknown_setting_of_an_encoder_is_refused(client, bert, file, setting, value, named):
    save_modules(bert, "Transformer", "Pooling", "Normalize")
    edit_json(bert / "1_Pooling/config.json")
    edit_json(bert / file, **{setting: value})
    with refused("UNIMPLEMENTED", named):
        Encoder(client, bert)


def test_unknown_modules_are_refused(client, bert):
    save_modules(bert, "Transformer", "Pooling", "Dense")
    with refused("UNIMPLEMENTED", "Dense"):
        Encoder(client, bert)
    save_modules(bert, "Transformer", "Pooling", package="custom_code")
    with refused("UNIMPLEMENTED", "custom_code.Transformer"):
        Encoder(client, bert)


@pytest.mark.parametrize(
    "damage",
    [{"model": None}, {"normalizer": {"type": "Precompiled", "precompiled_charsmap": 1}}],
    ids=str,
)
def test_a_tokenizer_with_a_broken_step_is_named(client, bert, damage):
    edit_json(bert / "tokenizer.json", **damage)
    with refused("INVALID_ARGUMENT", "tokenizer.json is no usable tokenizer"):
        Encoder(client, bert).embed(["cat"])


def test_text_that_is_not_unicode_is_refused(client, bert):
    with refused("INVALID_ARGUMENT", "surrogates"):
        Encoder(client, bert).embed(["cat \udc80"])
