"""Runs PyTorch modules, and PyTorch's attention, on a kernelwire server."""

import importlib.metadata

import torch

from kernelwire.torch._attention import scaled_dot_product_attention
from kernelwire.torch._compiled import CompiledModule, compile
from kernelwire.torch._dynamo import backend

__all__ = ["CompiledModule", "backend", "compile", "scaled_dot_product_attention"]

# A checkout that is only on the path has no entry point for PyTorch to find.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="kernelwire"):
    torch._dynamo.register_backend(backend, name="kernelwire")
