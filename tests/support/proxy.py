"""A gRPC proxy on loopback that fails on cue, in front of real servers."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from kernelwire import proto

NO_LIMIT = [("grpc.max_receive_message_length", -1)]
ANY_PINGS = [("grpc.http2.min_ping_interval_without_data_ms", 5000)]


class Proxy(grpc.GenericRpcHandler):
    """Sends calls to the first server that is alive, but keeps each route where it first went.

    `calls` has each call's method, and whether it had a route.
    """

    def __init__(self, *servers):
        self.calls = []
        self.streamed = []
        self._servers = [(s, grpc.insecure_channel(s.address, NO_LIMIT)) for s in servers]
        self._channels_by_route = {}
        self._failures = collections.defaultdict(collections.deque)
        self._holds = {}
        self._reply_holds = {}
        self._server = grpc.server(ThreadPoolExecutor(16), [self], options=NO_LIMIT + ANY_PINGS)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None).wait()
        for _, channel in self._servers:
            channel.close()

    def fail_next(self, method, code, retry_after_ms=None):
        """On a stream, this fails the next call in its place."""
        self._failures[method].append((grpc.StatusCode[code], retry_after_ms))

    def hold(self, method, event):
        """Until the event is set, requests are taken but not passed on, as on a slow network."""
        self._holds[method] = event

    def hold_replies(self, method, event):
        self._reply_holds[method] = event

    def count(self, method):
        return sum(name == method for name, _ in self.calls)

    def service(self, handler_call_details):
        path = handler_call_details.method
        route = dict(handler_call_details.invocation_metadata).get("kernelwire-route")
        channel = next(each for server, each in self._servers if server.process.poll() is None)
        if route:
            channel = self._channels_by_route.setdefault(route, channel)
        upstream = channel.stream_stream(path)
        method = path.rpartition("/")[2]
        self.calls.append((method, bool(route)))
        if method == "ExecuteStream":
            return grpc.stream_stream_rpc_method_handler(
                lambda requests, _: (self._answer(channel, request) for request in requests)
            )
        return grpc.stream_stream_rpc_method_handler(
            lambda requests, context: self._forward(method, upstream, requests, context)
        )

    def _next_failure(self, method):
        with contextlib.suppress(IndexError):
            return self._failures[method].popleft()
        return None

    def _forward(self, method, upstream, requests, context):
        if failure := self._next_failure(method):
            code, retry_after_ms = failure
            collections.deque(requests, maxlen=0)
            if retry_after_ms is not None:
                context.set_trailing_metadata([("grpc-retry-pushback-ms", str(retry_after_ms))])
            context.abort(code, "on cue")
        if held := self._holds.get(method):
            requests = iter(list(requests))
            held.wait()
        try:
            for reply in upstream(requests):
                if held := self._reply_holds.get(method):
                    held.wait()
                yield reply
        except grpc.RpcError as error:
            context.set_trailing_metadata(error.trailing_metadata())
            context.abort(error.code(), error.details())

    def _answer(self, channel, serialized):
        request = proto.ExecuteStreamRequest.FromString(serialized)
        self.streamed.append(request)
        if held := self._holds.get("ExecuteStream"):
            held.wait()
        reply = proto.ExecuteStreamResponse()
        if failure := self._next_failure("ExecuteStream"):
            reply.error.CopyFrom(proto.Error(code=failure[0].value[0], retry_after_ms=failure[1]))
        else:
            execute = channel.unary_unary("/kernelwire.v1.KernelService/Execute")
            reply.result.MergeFromString(execute(request.call.SerializeToString()))
        return reply.SerializeToString()
