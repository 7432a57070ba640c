"""Checkpoints become saved models once."""

import pytest

import kernelwire as kw
from kernelwire._endpoint.conversion import Options, convert, convert_once
from kernelwire.models import Encoder, LanguageModel
from support.checkpoints import edit_json, refused, save_words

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
    kind.from_config(config).save_pretrained(folder)
    save_words(folder)


def test_a_checkpoint_is_converted_again_only_when_something_has_changed(
    device, tmp_path, capsys, monkeypatch
):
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
    monkeypatch.setattr(kw, "__file__", str(tmp_path / "__init__.py"))
    for code in ("old", "new"):
        (tmp_path / "__init__.py").write_text(code)
        assert [converts(), converts()] == [True, False]


@pytest.mark.parametrize("flags", [[], ["--dtype=float16"]])
def test_a_missing_device_is_named_before_any_conversion(device, serve, tmp_path, flags):
    command = serve(tmp_path, "--device=cuda:999", *flags)
    assert command.process.wait() == 1
    assert "no GPU 999" in command.log()
    assert "converting" not in command.log()


def test_the_reason_for_using_the_cpu_is_given_once(device, serve, tmp_path):
    save_random(tmp_path / "tiny", "llama")
    command = serve(tmp_path / "tiny", "--device=auto", CUDA_VISIBLE_DEVICES="")
    assert command.url
    assert command.log().count("using the CPU") == 1


@pytest.mark.parametrize(
    ("template", "first"), [(None, "1"), ("{{ bos_token }}cat", "1"), ("cat", None)]
)
def test_a_bos_is_noted_unless_chats_have_none(device, tmp_path, template, first):
    save_random(tmp_path / "tiny", "llama")
    save_words(tmp_path / "tiny", chat_template=template)
    LanguageModel(None, tmp_path / "tiny").save(tmp_path / "saved")
    assert b"fish" in (tmp_path / "saved/token_bytes.bin").read_bytes()
    file = tmp_path / "saved/first_token.txt"
    assert (file.read_text() if file.exists() else None) == first


def test_an_embedder_is_refused(device, serve, tmp_path):
    source = tmp_path / "embedder"
    save_random(source, "bert")
    (source / "modules.json").write_text(
        '[{"idx": 0, "path": "", "type": "sentence_transformers.models.Transformer"},'
        ' {"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    edit_json(source / "1_Pooling/config.json", pooling_mode_mean_tokens=True)

    with refused("INVALID_ARGUMENT", "a list of texts as one"):
        convert(str(source), tmp_path / "saved", Options())
    Encoder(None, source).save(tmp_path / "saved")
    command = serve(tmp_path / "saved")
    assert command.process.wait() == 1
    assert "a list of texts as one" in command.log()
