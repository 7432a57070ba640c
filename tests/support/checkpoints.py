"""Helpers for the tests of kernelwire.models, which save small checkpoints and then edit them."""

import json

import pytest
import safetensors.numpy

import kernelwire as kw
from kernelwire.models import LanguageModel

PROMPTS = [list(range(3, 22)), [7], [9, 40, 2, 95, 0, 11, 30]]


def load(client, folder, **options):
    """With a small cache, since tests share their server and its machine."""
    defaults = {"dtype": "float32", "cache_tokens": 4096, "progress": False}
    return LanguageModel(client, folder, **defaults | options)


def edit_json(path, **settings):
    """Makes the file if there is none."""
    path.parent.mkdir(exist_ok=True)
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(stored | settings))


def read_tensors(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def write_tensors(folder, tensors, file="model.safetensors"):
    safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})


def refused(code, pattern):
    return pytest.raises(kw.Error, match=f"{code}: .*{pattern}")


def save_words(folder, **settings):
    """Saves a tokenizer of a few words, which starts each text with <s>."""
    import tokenizers

    words = ["<unk>", "<s>", "</s>", "cat", "Cat", "dog", "bird", "fish"]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(words[:3])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", **settings}
    edit_json(folder / "tokenizer_config.json", **config)
