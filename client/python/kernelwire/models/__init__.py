"""Runs Hugging Face checkpoints on a server. Needs `pip install kernelwire[models]`."""

from kernelwire import Sampling
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.encoders.aio import AsyncClassifier, AsyncEncoder
from kernelwire.models.encoders.classifier import Classifier
from kernelwire.models.encoders.encoder import Encoder
from kernelwire.models.language_model import LanguageModel

__all__ = [
    "AsyncClassifier",
    "AsyncEncoder",
    "Checkpoint",
    "Classifier",
    "Encoder",
    "LanguageModel",
    "Sampling",
]
