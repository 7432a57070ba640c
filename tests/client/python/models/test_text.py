"""Text becomes the tokens that transformers and sentence-transformers make of it."""

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from kernelwire.models import Checkpoint
from kernelwire.models.tokenizer import encode_batch, gives_token_types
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
    pairs = theirs(TEXTS, TEXTS[::-1], truncation=bool(max_length), max_length=max_length)
    encodings = encode_batch(ours, list(zip(TEXTS, TEXTS[::-1], strict=True)))
    assert [each.ids for each in encodings] == pairs["input_ids"]
    types = [each.type_ids for each in encodings] if gives_token_types(Checkpoint(folder)) else None
    assert types == pairs.get("token_type_ids")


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
        ("distilbert", "WordPiece", {"tokenizer_class": "DistilBertTokenizerFast"}),
        ("mpnet", "WordPiece", {}),
        ("roberta", "bytes", {}),
        ("roberta", "bytes", {"add_prefix_space": True, "cls_token": "[CLS]"}),
        ("xlm-roberta", "Unigram", {}),
        ("modernbert", "bytes", {"tokenizer_class": "BertTokenizer"}),
        ("gemma2", "pieces", {}),
        ("gemma3_text", "pieces", {"tokenizer_class": "GemmaTokenizer"}),
        ("qwen3", "bytes", {}),
        ("phi3", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("mixtral", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
        ("deepseek_v3", "pieces", {"tokenizer_class": "LlamaTokenizer"}),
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


def test_a_list_of_words_stands_in_for_tokenizer_json(reference, tmp_path):
    save_trained(tmp_path, "WordPiece")
    Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "config.json", model_type="distilbert")
    assert_same_tokens(reference, tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    with refused("UNIMPLEMENTED", "vocab.txt: .*tokenizer_class"):
        Checkpoint(tmp_path).tokenizer()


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
