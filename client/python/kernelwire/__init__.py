"""Runs attention, matmul and whole graphs on a kernelwire server."""

from kernelwire import aio, proto
from kernelwire._client.client import Client
from kernelwire._client.generator import Generator
from kernelwire._client.plan import BoundPlan, Model, Plan
from kernelwire._client.stream import Stream
from kernelwire._error import Error, Fault
from kernelwire._execution.call import Outputs
from kernelwire._execution.explanation import Explanation
from kernelwire._generation.sampling import Sampling
from kernelwire._generation.step_graph import StepGraph
from kernelwire._generation.transcript import Completion, Logprobs
from kernelwire._local.client import LocalClient, serve
from kernelwire._rpc.tls import Tls
from kernelwire._tensors.dim import Dim
from kernelwire._tensors.resident import ResidentTensor
from kernelwire.builder import Graph, Tensor

__version__ = "0.1.0"

__all__ = [
    "BoundPlan",
    "Client",
    "Completion",
    "Dim",
    "Error",
    "Explanation",
    "Fault",
    "Generator",
    "Graph",
    "LocalClient",
    "Logprobs",
    "Model",
    "Outputs",
    "Plan",
    "ResidentTensor",
    "Sampling",
    "StepGraph",
    "Stream",
    "Tensor",
    "Tls",
    "aio",
    "proto",
    "serve",
]
