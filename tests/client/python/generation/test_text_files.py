"""The files that a saved language model has for the gateway's sake."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from kernelwire._generation.text_files import token_bytes
from support.scripted_model import scripted, tokenizer_files

TEXT = " a naïve\tcat\n\n says 猫 and 🐈, twice\x00"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=270, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["a naïve cat says 犬 and 🐕"], trainer)
    return tokenizer


def sentencepiece():
    entries = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "ï", "▁a"]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_texts_tokens_spell_it_without_the_special_ones(make):
    tokenizer = make()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(["<think>"])
    table = token_bytes(tokenizer, after="a")
    ids = tokenizer.encode(f"{TEXT}<end><think>").ids
    assert b"".join(table[token] for token in ids) == f"{TEXT}<think>".encode()


@pytest.mark.parametrize(("make", "spelling"), [(byte_level, b" "), (sentencepiece, b"")])
def test_a_texts_first_token_keeps_its_space_if_the_decoder_does(make, spelling):
    tokenizer = make()
    [token] = tokenizer.encode(" ").ids
    assert token_bytes(tokenizer, after="")[token] == spelling


def test_a_model_whose_tokenizer_cannot_be_read_is_saved_with_a_warning(tmp_path):
    graph, weights = scripted(b"a")
    with pytest.warns(UserWarning, match="run on past a stop string.*auto_map"):
        graph.save_model(tmp_path, weights, tokenizer_files(auto_map={"AutoTokenizer": "own"}))
    assert (tmp_path / "tokenizer.json").exists()
    assert not (tmp_path / "token_bytes.bin").exists()
