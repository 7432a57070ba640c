"""Checkpoints become saved models once, and an embedder's answers through the gateway."""

import numpy as np
import pytest

from kernelwire._endpoint.conversion import Options, convert, convert_once
from support.checkpoints import edit_json, save_words
from support.gateway import openai_client

pytestmark = pytest.mark.cpu


def save_random(folder, model_type, **sizes):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, **sizes}
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    kind = transformers.AutoModelForCausalLM if model_type == "llama" else transformers.AutoModel
    model = kind.from_config(config).eval()
    model.save_pretrained(folder)
    save_words(folder)
    return model


def test_a_checkpoint_is_converted_again_only_when_something_has_changed(device, tmp_path, capsys):
    source = tmp_path / "tiny"
    save_random(source, "llama")

    def converts(**options):
        folder = convert_once(str(source), tmp_path / "cache", Options(**options))
        assert folder.name == "tiny"
        return "converting" in capsys.readouterr().err

    assert [converts(), converts()] == [True, False]
    assert [converts(dtype="float32"), converts()] == [True, False]
    edit_json(source / "generation_config.json", temperature=0.5)
    assert [converts(), converts()] == [True, False]


@pytest.mark.parametrize(
    ("template", "first"), [(None, "1"), ("{{ bos_token }}cat", "1"), ("cat", None)]
)
def test_a_bos_is_noted_unless_chats_have_none(device, tmp_path, template, first):
    save_random(tmp_path / "tiny", "llama")
    save_words(tmp_path / "tiny", chat_template=template)
    convert(str(tmp_path / "tiny"), tmp_path / "saved", Options())
    file = tmp_path / "saved/first_token.txt"
    assert (file.read_text() if file.exists() else None) == first


def test_an_embedder_serves_embeddings(device, serve, tmp_path):
    import torch

    source = tmp_path / "embedder"
    model = save_random(source, "bert")
    (source / "modules.json").write_text(
        '[{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"},'
        ' {"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    edit_json(source / "1_Pooling/config.json", pooling_mode_mean_tokens=True)

    command = serve(source)
    with openai_client(command.url) as client:
        for text, ids in {"cat dog": [1, 3, 5], "fish": [1, 7]}.items():
            [found] = client.embeddings.create(model="embedder", input=text).data
            expected = model(torch.tensor([ids])).last_hidden_state[0].mean(0).detach()
            np.testing.assert_allclose(found.embedding, expected, atol=1e-5)
        # Once the gateway gets this right, the warning and the manual's line can go.
        assert len(client.embeddings.create(model="embedder", input=["cat", "dog"]).data) == 1
    assert "send one text in each request" in command.log()
