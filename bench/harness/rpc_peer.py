"""What a user would write instead of kernelwire: grpcio around PyTorch, in another process."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.queues import Queue

import grpc
import torch

START_SECONDS = 60
LIFETIME_SECONDS = 120


def _serve(shape: tuple[int, int, int], ports: "Queue[int]") -> None:
    weights = itertools.cycle(torch.randn(shape, device="cuda", dtype=torch.bfloat16).unbind())

    def linear(request: bytes, _context: object) -> bytes:
        x = torch.frombuffer(bytearray(request), dtype=torch.bfloat16).cuda().view(1, -1)
        y = torch.nn.functional.linear(x, next(weights))
        return bytes(y.cpu().view(torch.uint8).numpy().tobytes())

    server = grpc.server(ThreadPoolExecutor(8))
    methods = {"Linear": grpc.unary_unary_rpc_method_handler(linear)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Peer", methods)])
    ports.put(server.add_insecure_port("127.0.0.1:0"))
    server.start()
    server.wait_for_termination(LIFETIME_SECONDS)


@contextlib.contextmanager
def remote_linear(copies: int, n: int, k: int) -> Iterator[Callable[[bytes], bytes]]:
    """Gives a unary call that multiplies a bfloat16 row by [n, k] weights in rotation."""
    context = multiprocessing.get_context("spawn")
    ports: Queue[int] = context.Queue()
    process = context.Process(target=_serve, args=((copies, n, k), ports), daemon=True)
    process.start()
    try:
        with grpc.insecure_channel(f"127.0.0.1:{ports.get(timeout=START_SECONDS)}") as channel:
            yield channel.unary_unary("/Peer/Linear")
    finally:
        process.terminate()
        process.join()
