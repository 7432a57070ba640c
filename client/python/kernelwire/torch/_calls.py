"""What every call from PyTorch needs: a client, and results that behave as PyTorch's own."""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch

from kernelwire._client.client import Client
from kernelwire._tensors.dtypes import Array


def default_client() -> Client:
    """For the server that KERNELWIRE_SERVER names, or else the one at 127.0.0.1:50051."""
    return _shared_client(os.environ.get("KERNELWIRE_SERVER"))


@functools.cache
def _shared_client(target: str | None) -> Client:
    return Client(target) if target else Client()


def to_torch(array: Array) -> torch.Tensor:
    # PyTorch knows no NumPy bfloat16, so the bits travel as integers.
    bits = np.require(array.view(f"i{array.itemsize}"), requirements="W")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


class ForwardOnly(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass fail, where a plain result would silently have no gradient."""

    @staticmethod
    def forward(_context: Any, function: Any, *tensors: torch.Tensor | None) -> torch.Tensor:
        # Autograd would forbid writing to a result that is a view.
        return function(*tensors).detach()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> None:
        raise NotImplementedError("kernelwire runs no backward pass")
