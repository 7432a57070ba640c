"""Runs attention, matmul and whole graphs on a kernelwire server."""

from kernelwire import aio, proto
from kernelwire._call import Outputs
from kernelwire._client import Client
from kernelwire._dim import Dim
from kernelwire._error import Error, Fault
from kernelwire._explanation import Explanation
from kernelwire._plan import BoundPlan, Model, Plan
from kernelwire._resident import ResidentTensor
from kernelwire._stream import Stream
from kernelwire._tls import Tls
from kernelwire.builder import Graph, Tensor

__version__ = "0.1.0"

__all__ = [
    "BoundPlan",
    "Client",
    "Dim",
    "Error",
    "Explanation",
    "Fault",
    "Graph",
    "Model",
    "Outputs",
    "Plan",
    "ResidentTensor",
    "Stream",
    "Tensor",
    "Tls",
    "aio",
    "proto",
]
