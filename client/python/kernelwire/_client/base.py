"""What the blocking client and the asyncio one have in common."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias, TypedDict

import grpc

from kernelwire import proto
from kernelwire._cache import LruCache
from kernelwire._client.single_op import SingleOp
from kernelwire._execution import runner
from kernelwire._execution.explanation import Explanation
from kernelwire._execution.runner import GraphRunner
from kernelwire._rpc.endpoint import Endpoint, Metadata
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Session
from kernelwire._rpc.tls import StrPath, Tls
from kernelwire._rpc.transport import Transport
from kernelwire._tensors.dtypes import DTypeLike, to_python
from kernelwire.builder import Graph, files

GraphLike: TypeAlias = Graph | StrPath | Mapping[str, Any]

_MAX_SINGLE_OP_PLANS = 256
# With these off, the thread that waits for a reply reads the socket, instead of being woken by one
# of gRPC's threads.
_INLINE_IO_EXPERIMENTS = (
    "-event_engine_client,-event_engine_listener,-event_engine_for_all_other_endpoints,"
    "-event_engine_dns"
)


class MatmulOptions(TypedDict, total=False):
    """Scales stretch over their operand: [1] per tensor, [m, 1] per row, [k / 32, n] per block."""

    a_scale: Any
    b_scale: Any
    b_zero_point: Any
    c_scale: Any
    dtype: DTypeLike  # Of the result. It defaults to x's; to bfloat16 for FP8, int32 for int8.
    allow_tf32: bool


class BaseClient:
    _transport_type: ClassVar[type[Transport]]

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        retry_timeout: float = 10,
        lease_ttl: float | None = None,
        low_latency: bool = False,
        upload_connections: int = 4,
        tls: Tls | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        token: str | None = None,
        token_file: StrPath | None = None,
        allow_plaintext_token: bool = False,
        metadata: Metadata = (),
    ) -> None:
        """Connects on first use. Times are in seconds.

        Args:
            target: "host:port", or any other gRPC target.
            timeout: The deadline of each RPC, with its retries. Streams have none.
            retry_timeout: For how long after its first failure a call is repeated, if that is safe.
            lease_ttl: How long resident tensors outlive a client that vanishes.
            low_latency: Lets the thread that waits for a reply read the socket itself. This sets
                GRPC_EXPERIMENTS, unless that is set already. So it holds for all of gRPC in the
                process, and only if nothing has used gRPC yet.
            upload_connections: The most connections that share one large upload.
            tls: None means plaintext.
            credentials: gRPC's own, instead of `tls`.
            token: A bearer token. Without it and `token_file`, KERNELWIRE_TOKEN is used if set.
            token_file: A file that holds the token.
            allow_plaintext_token: Lets it travel without TLS to a target that is not loopback.
            metadata: Sent with every RPC.
        """
        if low_latency:
            os.environ.setdefault("GRPC_EXPERIMENTS", _INLINE_IO_EXPERIMENTS)
        endpoint = Endpoint(
            target,
            tls=tls,
            credentials=credentials,
            token=token,
            token_file=token_file,
            allow_plaintext_token=allow_plaintext_token,
            metadata=metadata,
        )
        transport = self._transport_type(endpoint, to_python(timeout), to_python(retry_timeout))
        self._session = Session(transport, to_python(lease_ttl), to_python(upload_connections))
        self._single_op_runners: LruCache[GraphRunner] = LruCache(_MAX_SINGLE_OP_PLANS)

    async def _compile(self, graph: GraphLike) -> GraphRunner:
        if isinstance(graph, Graph):
            message = graph.proto
        elif isinstance(graph, (str, os.PathLike)):
            message = files.read(graph)
        else:
            message = files.from_dict(graph) if isinstance(graph, Mapping) else graph
        return await runner.compile_graph(self._session, message)

    async def _load_model(self, name: str) -> None:
        request = proto.LoadModelRequest(model=name)
        await self._session.transport.call("LoadModel", request, Idempotence.NONE)

    async def _unload_model(self, name: str) -> None:
        request = proto.UnloadModelRequest(model=name)
        await self._session.transport.call("UnloadModel", request, Idempotence.NONE)

    async def _run(self, op: SingleOp) -> Any:
        """Returns the op's result, or a tuple if it has several."""
        outputs = await (await self._runner_for(op)).run(op.operands)
        results = [outputs[name] for name in sorted(outputs)]
        return results[0] if len(results) == 1 else tuple(results)

    async def _explain(self, op: SingleOp) -> Explanation:
        return await (await self._runner_for(op)).explain({})

    async def _runner_for(self, op: SingleOp) -> GraphRunner:
        key, runners = op.key(), self._single_op_runners
        return runners.find(key) or runners.add(key, await self._compile(op.make_graph(op)))
