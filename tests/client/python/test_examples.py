"""The scripts in examples/, and the manual's pages that download a model."""

import re

import pytest

from support import manual


def test_the_readmes_kernel_call_runs(device, capsys):
    code = manual.block("README.md", "import numpy")
    exec(code.replace("kw.serve()", f"kw.serve(device={device!r})"), {})
    assert {"cpu": "math", "cuda": "flash_attn"}[device] in capsys.readouterr().out


def test_the_readmes_pytorch_module_runs(device, download, capsys):
    download("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    code = manual.block("README.md", "import kernelwire")
    exec(code.replace("kw.serve()", f"kw.serve(device={device!r})"), {})
    assert capsys.readouterr().out.endswith("POSITIVE\n")


def test_getting_started_runs(server, start_server, download, tmp_path, monkeypatch):
    download("distilbert/distilgpt2")
    monkeypatch.chdir(tmp_path)
    left = manual.run_python("\n".join(manual.blocks("getting-started.md", "python")), server)
    assert len(left["reply"]) == 8
    manual.run_shell("getting-started.md", server, start_server)


def test_the_models_page_runs(server, download):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    download("sentence-transformers/all-MiniLM-L6-v2")
    manual.run_python(manual.block("models.md", "import"), server)


def test_the_generation_page_runs(server, download, tmp_path, monkeypatch):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    left = manual.run_python("\n".join(manual.blocks("generation.md", "python")), server)
    assert "Paris" in left["reply"].text


def test_an_architecture_of_ones_own_gives_the_tokens_of_numpy(run_example):
    assert run_example("own_language_model.py").count("PASS") == 3


@pytest.mark.parametrize("exported", [False, True])
def test_gpt2_block_matches_transformers(run_example, download, tmp_path, exported):
    download("openai-community/gpt2")
    arguments = []
    if exported:
        run_example("gpt2_block.py", f"--export={tmp_path / 'block.npz'}")
        arguments = [f"--data={tmp_path / 'block.npz'}"]
    output = run_example("gpt2_block.py", *arguments)
    assert "cache hit True" in output
    assert re.search(r"(?i)bias.*gelu", output), output


def test_demo_generates_text(run_example, download):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = [f"--prompt=What is the capital of {land}?" for land in ("France", "Italy")]
    output = run_example("demo.py", *questions, "--max-new-tokens=9")
    assert re.search(r"France\?\n.*Paris.*\n\n.*Italy\?\n.*Rome", output), output


def test_demo_checks_itself_when_there_is_no_model(run_example, tmp_path):
    output = run_example("demo.py", f"--model={tmp_path}")
    assert "Running a self-checking job instead" in output
    assert "PASS" in output


def test_models_are_accurate_in_float16(run_example, download):
    download("sentence-transformers/all-MiniLM-L6-v2")
    assert run_example("check_models.py", "--dtypes", "float16").count("PASS") == 3
