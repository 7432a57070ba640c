"""Small random checkpoints of encoders."""

import functools
import shutil

import pytest

from support.checkpoints import edit_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog", "bird", "fish", "query", ":"]


@pytest.fixture(scope="session")
def oracle():
    """What transformers computes. Imported late, because PyTorch takes seconds to load."""
    from reference import encoders

    return encoders


@pytest.fixture(scope="session")
def saved(oracle, tmp_path_factory):
    """Gives the folder of a family's checkpoint, which tests share and must not change."""

    @functools.cache
    def saved(model_type, task="", labels=2):
        settings = {**oracle.FAMILIES[model_type], "num_labels": labels}
        return oracle.save_random(tmp_path_factory.mktemp(model_type), model_type, task, **settings)

    return saved


def with_words(checkpoint, folder):
    shutil.copytree(checkpoint, folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    edit_json(folder / "tokenizer_config.json", model_max_length=12)
    return folder


@pytest.fixture
def embedder(saved, tmp_path):
    """The test's own BERT, with a tokenizer."""
    return with_words(saved("bert"), tmp_path / "embedder")


@pytest.fixture
def reranker(saved, tmp_path):
    """The test's own BERT of one label, with a tokenizer."""
    return with_words(saved("bert", "SequenceClassification", 1), tmp_path / "reranker")
