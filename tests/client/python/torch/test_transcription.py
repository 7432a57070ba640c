"""examples/transcribe.py, on synthetic speech."""

import shutil
import subprocess

import pytest


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_the_example_transcribes_speech(run_example, tmp_path):
    path = str(tmp_path / "speech.wav")
    subprocess.run(
        ["espeak-ng", "-s130", "-w", path, "The weather is very cold today."], check=True
    )
    # The model mishears some of this voice's words.
    assert "IS VERY COLD" in run_example("transcribe.py", path)
