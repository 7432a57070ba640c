"""The connection to a server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kernelwire import proto
from kernelwire._client import single_op
from kernelwire._client.base import BaseClient, GraphLike, MatmulOptions
from kernelwire._execution import runner
from kernelwire._execution.call import Values
from kernelwire._execution.explanation import Explanation
from kernelwire._generation.conventions import Conventions
from kernelwire._generation.runner import bind_language_model, find_language_model
from kernelwire._generation.step_graph import StepGraph
from kernelwire._tensors import resident
from kernelwire._tensors.dtypes import Array, DTypeLike
from kernelwire.aio._generator import Generator
from kernelwire.aio._plan import Model, Plan
from kernelwire.aio._resident import ResidentTensor
from kernelwire.aio._stream import Stream
from kernelwire.aio._transport import AsyncioTransport

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kernelwire.builder.attention import AttentionOptions
    from kernelwire.models.encoders.aio import AsyncServedClassifier, AsyncServedEncoder


class Client(BaseClient):
    """Like `kernelwire.Client`, for the tasks of one event loop."""

    _transport_type = AsyncioTransport

    async def close(self) -> None:
        await self._session.close()

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def server_info(self) -> proto.GetServerInfoResponse:
        return await self._session.server_info()

    async def upload(self, array: Any) -> ResidentTensor:
        return await resident.upload(ResidentTensor, self._session, array)

    async def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> ResidentTensor:
        return await resident.allocate(ResidentTensor, self._session, shape, dtype)

    async def compile(self, graph: GraphLike) -> Plan:
        return Plan(await self._compile(graph))

    async def model(self, name: str) -> Model:
        return Model(await runner.find_model(self._session, name))

    async def language_model(self, name: str, *, use_files: bool = True) -> Generator:
        return Generator(await find_language_model(self._session, name, use_files))

    async def encoder(self, name: str) -> AsyncServedEncoder:
        from kernelwire.models.encoders.aio import AsyncServedEncoder

        return await AsyncServedEncoder._find(self._session, name)

    async def classifier(self, name: str) -> AsyncServedClassifier:
        from kernelwire.models.encoders.aio import AsyncServedClassifier

        return await AsyncServedClassifier._find(self._session, name)

    async def bind_language_model(self, graph: StepGraph, weights: Values) -> Generator:
        return Generator(await bind_language_model(self._session, graph, weights, Conventions()))

    async def load_model(self, name: str) -> None:
        await self._load_model(name)

    async def unload_model(self, name: str) -> None:
        await self._unload_model(name)

    async def stream(self) -> Stream:
        await self._session.lease.id()
        return Stream(self._session)

    async def matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Array:
        y: Array = await self._run(single_op.matmul(x, w, bias, activation, options))
        return y

    async def explain_matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Explanation:
        return await self._explain(single_op.matmul(x, w, bias, activation, options))

    async def attention(self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
        return await self._run(single_op.attention(q, k, v, options))

    async def explain_attention(
        self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]
    ) -> Explanation:
        return await self._explain(single_op.attention(q, k, v, options))
