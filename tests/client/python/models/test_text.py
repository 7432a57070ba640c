"""Text becomes the tokens that transformers and sentence-transformers make of it."""

import codecs
import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from kernelwire.models import Checkpoint, Encoder
from support.checkpoints import edit_json, refused, save_words

TEXTS = [
    "The Café sold 1234 crêpes, didn't it?",
    "  two  spaces\n\nand\ta tab  ",
    "cafe\u0301 中文 <s>Inst</s> after [MASK] <|endoftext|> <mask> <new> word",
    "",
]
NEW_TOKEN = {"900": {"content": "<new>", "lstrip": True, "special": False, "normalized": False}}


def save_trained(folder, kind):
    """Saves a tokenizer.json whose steps are unlike those of any class of transformers."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "[UNK]", "[CLS]", "[SEP]"]
    options = {"vocab_size": 200, "special_tokens": special, "show_progress": False}
    model, trainer = {
        "WordPiece": (models.WordPiece(), trainers.WordPieceTrainer(**options)),
        "Unigram": (models.Unigram(), trainers.UnigramTrainer(**options, unk_token="<unk>")),
    }.get(kind, (models.BPE(), trainers.BpeTrainer(**options)))
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Strip()
    tokenizer.pre_tokenizer = {
        "WordPiece": pre_tokenizers.WhitespaceSplit(),
        "bytes": pre_tokenizers.ByteLevel(use_regex=False),
    }.get(kind, pre_tokenizers.Metaspace())
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.train_from_iterator(TEXTS + [text.lower() for text in TEXTS], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))


def assert_same_tokens(reference, folder, max_length=None):
    ours, theirs = Checkpoint(folder).tokenizer(max_length), reference.tokenizer(folder)
    for text in TEXTS:
        expected = theirs.encode(text, truncation=bool(max_length), max_length=max_length)
        assert ours.encode(text).ids == expected, text
        decoded = theirs.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert ours.decode(expected) == decoded


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("bert", "WordPiece", {}),
        ("bert", "WordPiece", {"do_lower_case": False}),
        ("bert", "WordPiece", {"strip_accents": False, "tokenize_chinese_chars": False}),
        ("bert", "WordPiece", {"cls_token": "<s>", "unk_token": "<unk>"}),
        ("bert", "WordPiece", {"split_special_tokens": True}),
        ("bert", "WordPiece", {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("bert", "Unigram", {"tokenizer_class": "XLMRobertaTokenizer"}),
        ("gpt2", "bytes", {}),
        ("gpt2", "bytes", {"add_prefix_space": True, "added_tokens_decoder": NEW_TOKEN}),
        ("qwen2", "bytes", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", "bytes", {"additional_special_tokens": ["<new>"], "add_bos_token": False}),
        ("llama", "bytes", {"tokenizer_class": "GPT2Tokenizer", "image_token": "<new>"}),
        ("llama", "pieces", {"added_tokens_decoder": NEW_TOKEN}),
        ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", "pieces", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        ("llama", "pieces", {"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": False}),
        ("mistral", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
    ],
    ids=str,
)
def test_tokenizer_config_is_applied(reference, tmp_path, model_type, kind, settings):
    save_trained(tmp_path, kind)
    edit_json(tmp_path / "config.json", model_type=model_type)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    assert_same_tokens(reference, tmp_path)


def test_the_older_files_of_tokens_are_applied(reference, tmp_path):
    save_trained(tmp_path, "bytes")
    edit_json(tmp_path / "config.json", model_type="gpt2")
    edit_json(tmp_path / "special_tokens_map.json", pad_token={"content": "<mask>", "lstrip": True})
    edit_json(tmp_path / "added_tokens.json", **{"<new>": 900})
    assert_same_tokens(reference, tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_either_file_may_truncate_on_the_left(reference, tmp_path, file):
    save_trained(tmp_path, "WordPiece")
    edit_json(tmp_path / "config.json", model_type="bert")
    stored = {"direction": "Left", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    settings = {"truncation": stored} if file == "tokenizer.json" else {"truncation_side": "left"}
    edit_json(tmp_path / file, **settings)
    assert_same_tokens(reference, tmp_path, max_length=5)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"auto_map": {"AutoTokenizer": ["my.Own", None]}},
    ],
    ids=str,
)
def test_a_tokenizer_that_needs_other_code_is_refused(llama, settings):
    save_words(llama, **settings)
    with refused("UNIMPLEMENTED", f"tokenizer_config.json: {next(iter(settings))}"):
        Checkpoint(llama).tokenizer()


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
