"""Transcribes English speech with wav2vec2, a PyTorch module that runs on the server.

    python examples/transcribe.py --server=HOST:PORT speech.wav [more.wav ...]

The files hold 16-bit PCM, at any rate. It needs `transformers` and the client's `torch` extra.
"""

import argparse
import sys
import wave

import numpy as np
import torch
from transformers import AutoModelForCTC, AutoProcessor

import kernelwire as kw
import kernelwire.torch

MODEL = "facebook/wav2vec2-base-960h"
RATE_HZ = 16_000


def read_speech(path: str) -> torch.Tensor:
    """As one channel at the model's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error(f"{path} is not 16-bit PCM")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        samples = frames.reshape(-1, file.getnchannels()).mean(1) / 2**15
        count = len(samples) * RATE_HZ // file.getframerate()
    return torch.tensor(np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="WAV")
    parser.add_argument("--server", default="127.0.0.1:50051")
    arguments = parser.parse_args()
    recordings = list(map(read_speech, arguments.files))
    processor, model = AutoProcessor.from_pretrained(MODEL), AutoModelForCTC.from_pretrained(MODEL)

    with kw.Client(arguments.server) as client, torch.no_grad():
        # One compilation serves recordings of any length up to five minutes.
        samples = torch.export.Dim("samples", max=300 * RATE_HZ)
        example = torch.zeros(1, RATE_HZ)
        remote = kernelwire.torch.compile(model, (example,), None, [{1: samples}], client=client)
        for path, speech in zip(arguments.files, recordings, strict=True):
            inputs = processor(speech, sampling_rate=RATE_HZ, return_tensors="pt")
            letters = remote(inputs.input_values).logits.argmax(-1)
            print(f"{path}: {processor.decode(letters[0])}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (kw.Error, OSError, wave.Error) as failure:
        sys.exit(f"transcribe: {failure}")
