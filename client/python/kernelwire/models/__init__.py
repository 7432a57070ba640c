"""Runs Hugging Face checkpoints on a server. Needs `pip install kernelwire[models]`."""

from kernelwire.models.bert import Encoder
from kernelwire.models.checkpoint import Checkpoint
from kernelwire.models.language_model import LanguageModel, Sampling

__all__ = ["Checkpoint", "Encoder", "LanguageModel", "Sampling"]
