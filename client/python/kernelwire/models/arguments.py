"""What callers pass, as plain Python values."""

from kernelwire._arguments import Prompt, to_integer, to_real, to_token_ids

__all__ = ["Prompt", "to_integer", "to_real", "to_token_ids"]
