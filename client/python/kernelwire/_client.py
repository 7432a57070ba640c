"""The connection to a server."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import grpc

from kernelwire import _dtypes, _resident, _single_op, proto
from kernelwire._cache import LruCache
from kernelwire._dtypes import Array, DTypeLike
from kernelwire._explanation import Explanation
from kernelwire._plan import Plan
from kernelwire._resident import ResidentTensor
from kernelwire._rpc import Stub
from kernelwire._session import Session
from kernelwire._stream import Stream
from kernelwire.builder import Graph, files

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from kernelwire.builder.attention import AttentionOptions

_MAX_SINGLE_OP_PLANS = 256


class MatmulOptions(TypedDict, total=False):
    """Scales stretch over their operand: [1] per tensor, [m, 1] per row, [k / 32, n] per block."""

    a_scale: Any
    b_scale: Any
    b_zero_point: Any
    c_scale: Any
    dtype: DTypeLike  # Of the result. It defaults to x's; to bfloat16 for FP8, int32 for int8.
    allow_tf32: bool


class Client:
    """Talks to one server. Thread-safe.

    Wherever a call takes an array, that may be a NumPy array with any strides, a CPU PyTorch
    tensor or a resident tensor. Failures raise `Error`.

    Args:
        target: "host:port", or any other gRPC target.
        timeout: The deadline of each RPC, in seconds. Streams have none.
        lease_ttl: How many seconds resident tensors outlive a client that vanishes.
        credentials: For TLS.
        metadata: Sent with every RPC.
    """

    def __init__(
        self,
        target: str = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        lease_ttl: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        metadata: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.rpc = Stub(target, credentials, metadata, timeout)
        self._session = Session(self.rpc, lease_ttl)
        self._single_op_plans: LruCache[Plan] = LruCache(_MAX_SINGLE_OP_PLANS)

    def close(self) -> None:
        """Frees the client's resident tensors and bound plans."""
        self._session.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def lease_id(self) -> str:
        """The client's lease, which this opens if nothing has needed it yet."""
        return self._session.lease.id

    def server_info(self) -> proto.GetServerInfoResponse:
        self._session.lease.collect_garbage()
        return self.rpc.GetServerInfo(proto.GetServerInfoRequest())

    def upload(self, array: Any) -> ResidentTensor:
        """Copies an array to the server, where it is packed row-major."""
        return _resident.upload(self._session, _dtypes.as_array(array))

    def allocate(self, shape: Sequence[int], dtype: DTypeLike) -> ResidentTensor:
        """Makes a resident tensor of zeros."""
        dims = [operator.index(size) for size in shape] or [1]
        return _resident.allocate(self._session, dims, _dtypes.as_dtype(dtype))

    def compile(self, graph: Graph | str | os.PathLike[str] | Mapping[str, Any]) -> Plan:
        """Takes a builder, a graph file's path, its JSON as a dict, or a `proto.Graph`."""
        if isinstance(graph, Graph):
            return Plan(self._session, graph.proto)
        if isinstance(graph, (str, os.PathLike)):
            return Plan(self._session, files.read(graph))
        return Plan(self._session, files.from_dict(graph) if isinstance(graph, Mapping) else graph)

    def stream(self) -> Stream:
        return Stream(self.rpc)

    def matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Array:
        """activation(x @ w + bias), with "relu", "gelu", "gelu_tanh" or "swish"."""
        op = _single_op.matmul({"x": x, "w": w, "bias": bias, "activation": activation, **options})
        return self._plan_for(op).run(op.operands)["y"]

    def explain_matmul(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        activation: str | None = None,
        **options: Unpack[MatmulOptions],
    ) -> Explanation:
        op = _single_op.matmul({"x": x, "w": w, "bias": bias, "activation": activation, **options})
        return self._plan_for(op).explain()

    def attention(self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
        """softmax(q k^T) v, for operands of [batch, length, heads, head_dim].

        Returns the output, or a tuple of it, the log-sum-exp and the weights, as asked for.
        """
        op = _single_op.attention({"q": q, "k": k, "v": v, **options})
        results = [array for _, array in sorted(self._plan_for(op).run(op.operands).items())]
        return results[0] if len(results) == 1 else tuple(results)

    def explain_attention(
        self, q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]
    ) -> Explanation:
        return self._plan_for(_single_op.attention({"q": q, "k": k, "v": v, **options})).explain()

    def _plan_for(self, op: _single_op.SingleOp) -> Plan:
        return self._single_op_plans.get(op.key(), lambda: self.compile(op.make_graph(op)))
