"""Runs Hugging Face checkpoints on a server. Needs `pip install kernelwire[models]`."""

from kernelwire import Sampling
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.encoder import Encoder
from kernelwire.models.language_model import LanguageModel

__all__ = ["Checkpoint", "Encoder", "LanguageModel", "Sampling"]
