"""A stub for KernelService, built from its descriptor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from kernelwire import proto
from kernelwire._error import Error, from_rpc_error

# The server sets the limit on messages.
_CHANNEL_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


class Replies:
    """The replies of a streaming call."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._call
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None

    def cancel(self) -> None:
        self._call.cancel()


class Stub:
    """Has each RPC as a method: `stub.Compile(request, timeout=None)`. They raise `Error`."""

    def __init__(
        self,
        target: str,
        credentials: grpc.ChannelCredentials | None,
        metadata: Sequence[tuple[str, str]],
        timeout: float | None,
    ) -> None:
        if credentials is None:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        self._metadata = tuple(metadata)
        self._timeout = timeout
        self.closed = False
        # Names the replica that holds the lease, for proxies.
        self.route = ""

    def close(self) -> None:
        self.closed = True
        self._channel.close()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = proto.KernelService.methods_by_name.get(name)
        if method is None:
            raise AttributeError(f"KernelService has no method {name}")
        arity = {False: "unary", True: "stream"}
        kind = f"{arity[method.client_streaming]}_{arity[method.server_streaming]}"
        path = f"/{proto.KernelService.full_name}/{name}"

        def call(request: Any, timeout: float | None = self._timeout) -> Any:
            if self.closed:
                raise Error(grpc.StatusCode.FAILED_PRECONDITION, "the client is closed")
            invoke = getattr(self._channel, kind)(
                path,
                getattr(proto, method.input_type.name).SerializeToString,
                getattr(proto, method.output_type.name).FromString,
            )
            route = (("kernelwire-route", self.route),) if self.route else ()
            try:
                reply = invoke(request, timeout=timeout, metadata=self._metadata + route)
            except grpc.RpcError as error:
                raise from_rpc_error(error) from None
            return Replies(reply) if method.server_streaming else reply

        setattr(self, name, call)
        return call
