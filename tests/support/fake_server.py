"""A real server process whose device does as the test says, and calls that do not wait for it."""

import subprocess

import grpc

import kernelwire as kw
from kernelwire import proto
from support.servers import Server
from support.wire import inline, pointwise, wait_until

SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
PUSHBACK = "grpc-retry-pushback-ms"


class FakeDeviceServer(Server):
    STDIN = subprocess.PIPE

    def __init__(self, flags, log_path):
        super().__init__("cpu", flags, [], log_path, name="fake-device-server")

    def order(self, order):
        """One of those in fake_device_server/main.cc. Returns once it has been carried out."""
        echo = f"device: {order}\n"
        before = self.log().count(echo)
        self.process.stdin.write(f"{order}\n".encode())
        self.process.stdin.flush()
        wait_until(lambda: self.log().count(echo) > before or self.process.poll() is not None)


class Peer:
    """A stock gRPC channel of its own."""

    def __init__(self, server, metadata=(), options=()):
        options = [("grpc.use_local_subchannel_pool", 1), *options]
        options.append(("grpc.max_receive_message_length", -1))
        self.channel = grpc.insecure_channel(server.address, options)
        self._metadata = metadata

    def start(self, method, request, timeout=None):
        """A future of the reply, or for a method that streams its replies, an iterator of them."""
        described = proto.KernelService.methods_by_name[method]
        arity = {False: "unary", True: "stream"}
        kind = f"{arity[described.client_streaming]}_{arity[described.server_streaming]}"
        invoke = getattr(self.channel, kind)(
            f"/{proto.KernelService.full_name}/{method}",
            lambda each: each if isinstance(each, bytes) else each.SerializeToString(),
            getattr(proto, described.output_type.name).FromString,
        )
        invoke = invoke if described.server_streaming else invoke.future
        return invoke(request, timeout=timeout, metadata=self._metadata)

    def call(self, method, **fields):
        return self.start(method, getattr(proto, f"{method}Request")(**fields)).result()

    def info(self):
        return self.call("GetServerInfo")

    def health(self, service=""):
        request = bytes([0x0A, len(service)]) + service.encode()
        check = self.channel.unary_unary("/grpc.health.v1.Health/Check")
        return check(request, metadata=self._metadata)

    def await_pool(self, busy, queued=0):
        def matches():
            pool = self.info().stream_pool
            return (pool.busy_slots, pool.queued_calls) == (busy, queued)

        wait_until(matches)

    def submit(self, request, timeout=None):
        """Starts an Execute, and returns once the scheduler has it."""

        def calls():
            pool = self.info().stream_pool
            return pool.busy_slots + pool.queued_calls

        before = calls()
        future = self.start("Execute", request, timeout)
        wait_until(lambda: future.done() or calls() > before)
        return future

    def allocate(self, lease_id, floats=1):
        request = {"lease_id": lease_id, "data_type": proto.DATA_TYPE_FLOAT32, "dims": [floats]}
        return self.call("Allocate", **request).tensor.tensor_id


NEGATE = pointwise("NEG", [{"name": "x", "dims": [1]}, {"name": "y"}])


def small(value=1, into=None):
    """Gives -value, in the reply or in the resident tensor `into`."""
    request = proto.ExecuteRequest(graph=NEGATE, bindings=[inline("x", [value])])
    if into is not None:
        request.bindings.add(name="y", resident={"tensor_id": into})
    return request


def product(size=512):
    """A tiny request for a matmul of this size. It gives size^3."""
    g = kw.Graph("float32")
    ones = g.broadcast(g.input("x", [1, 1]), [size, size])
    g.output("y", g.reduce("sum", ones @ ones, [0, 1]))
    return proto.ExecuteRequest(graph=g.proto, bindings=[inline("x", [[1]])])


def chain(nodes, outputs=1):
    """Asks to compile this many negations in a row, of which the last ones are outputs."""
    g = kw.Graph("float32")
    x = g.input("x", [1])
    for index in range(nodes):
        x = -x
        if index >= nodes - outputs:
            g.output(f"y{index}", x)
    return proto.CompileRequest(graph=g.proto)


def large_reply(floats):
    """A tiny request for this many ones."""
    g = kw.Graph("float32")
    g.output("y", g.broadcast(g.input("x", [1]), [floats]))
    return proto.ExecuteRequest(graph=g.proto, bindings=[inline("x", [1])])


def failure(call):
    """The code and the reason with which a future or a stream ends."""
    code = call.code().name
    trailers = dict(call.trailing_metadata() or ())
    status = proto.RpcStatus.FromString(trailers.get("grpc-status-details-bin", b""))
    if not status.details:
        return code, ""
    return code, proto.RpcErrorInfo.FromString(status.details[0].value).reason


def pushback_ms(call):
    value = dict(call.trailing_metadata()).get(PUSHBACK)
    return None if value is None else int(value)
