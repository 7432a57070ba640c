"""The client for asyncio. It mirrors `kernelwire.Client`, with a coroutine wherever that waits."""

from kernelwire.aio._client import Client
from kernelwire.aio._generator import Generator
from kernelwire.aio._plan import BoundPlan, Model, Plan
from kernelwire.aio._resident import ResidentTensor
from kernelwire.aio._stream import Stream

__all__ = ["BoundPlan", "Client", "Generator", "Model", "Plan", "ResidentTensor", "Stream"]
