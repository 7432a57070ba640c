"""A decode step of Llama-3-8B: kernelwire over loopback against PyTorch in this process."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

import kernelwire as kw
from harness.loopback import Server, request_for, serve, time_calls
from harness.timing import OURS, Report, check
from suites import llama
from suites.llama import Cache, Int4, Weights

CALLS = 100  # The first fifth only warms up.
CHUNK_BYTES = 1 << 20


def _upload_int4(client: kw.Client, codes: torch.Tensor) -> kw.ResidentTensor:
    """Sends the bytes as they are: `upload` would want one byte for each code."""
    tensor = client.allocate((len(codes), 2 * codes.shape[1]), "int4")

    def requests() -> Iterator[kw.proto.UploadRequest]:
        yield kw.proto.UploadRequest(region=kw.proto.UploadRequest.Region(tensor_id=tensor.id))
        for chunk in codes.cpu().flatten().split(CHUNK_BYTES):
            yield kw.proto.UploadRequest(chunk=chunk.numpy().tobytes())

    client.rpc.Upload(requests())
    return tensor


def _upload(client: kw.Client, tensors: Weights) -> dict[str, kw.ResidentTensor]:
    resident = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Int4):
            resident[name] = _upload_int4(client, tensor.codes)
            resident[f"{name}.scales"] = client.upload(tensor.scales.cpu())
        else:
            # Pinned memory is reused from one tensor to the next, and so takes no page faults.
            on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            resident[name] = client.upload(on_host.copy_(tensor))
    return resident


@dataclass(frozen=True)
class RemoteModel:
    server: Server
    weights: Weights
    resident: Mapping[str, kw.ResidentTensor]

    def time(
        self, report: Report, case: str, tokens: torch.Tensor, caches: Sequence[Cache]
    ) -> float:
        """Also checks the logits and the tokens. Returns the low-latency median."""
        client, batch = self.server.client, len(tokens)
        by_name = {
            f"{layer}.{name}": part.transpose(1, 2)
            for layer, cache in enumerate(caches)
            for name, part in zip(("keys", "values"), cache, strict=True)
        }
        state = _upload(client, by_name)
        state["logits"] = client.allocate((batch, llama.VOCABULARY), "bfloat16")
        plan = client.compile(llama.step_graph(self.weights, batch)).bind(
            {**self.resident, **state}
        )
        positions = np.full(batch, llama.KEYS - 1, np.int32)
        request = request_for(plan, tokens=tokens.int().cpu().numpy(), positions=positions)

        medians = []
        for name, low_latency in ((OURS, True), (f"{OURS} (default client)", False)):
            timed = time_calls(self.server, [request], calls=CALLS, low_latency=low_latency)
            report.row(case, name, timed.median_us, f"p99 {timed.p99_us:.1f} us")
            medians.append(timed.median_us)
            assert timed.changed_replies == 0

        logits = state["logits"].numpy().astype(np.float32)
        np.testing.assert_array_equal(np.frombuffer(timed.outputs[0], np.int64), logits.argmax(-1))
        exact = llama.torch_step(self.weights, caches, dtype=torch.float64)(tokens)
        check(case, torch.from_numpy(logits), exact, llama.torch_step(self.weights, caches)(tokens))
        for tensor in state.values():
            tensor.release()
        return medians[0]


def _tuned(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    tuned: Callable[..., torch.Tensor]
    tuned = torch.compile(function, dynamic=False, mode="max-autotune-no-cudagraphs")
    return tuned


def _time_peer(weights: Weights, tokens: torch.Tensor, caches: Sequence[Cache]) -> float:
    """The whole step is one CUDA graph, with token ids copied in and out."""
    step = llama.torch_step(weights, caches, _tuned(llama.decoder_layer), _tuned(llama.next_tokens))
    on_host, on_device = tokens.cpu().pin_memory(), tokens.clone()
    step(on_device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step(on_device)
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        on_device.copy_(on_host, non_blocking=True)
        graph.replay()
        on_host.copy_(result)
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[CALLS // 5 :])


def _case(batch: int) -> tuple[str, torch.Tensor, list[Cache]]:
    tokens = torch.randint(llama.VOCABULARY, (batch,), device="cuda")
    return f"step b{batch} kv{llama.KEYS}", tokens, llama.random_caches(batch)


def step(report: Report) -> None:
    ours = {}
    with serve() as server:
        weights = llama.random_weights(int4=False)
        model = RemoteModel(server, weights, _upload(server.client, weights))
        for batch in (1, 16):
            case, tokens, caches = _case(batch)
            theirs = _time_peer(weights, tokens, caches)
            report.row(case, "torch.compile+graph", theirs)
            ours[batch] = model.time(report, case, tokens, caches)
            report.compare(f"step at batch {batch} against torch.compile", theirs, ours[batch])

        weights = llama.random_weights(int4=True)
        model = RemoteModel(server, weights, _upload(server.client, weights))
        case, tokens, caches = _case(1)
        quantized = model.time(report, f"{case} int4", tokens, caches)
        report.compare("step with INT4 weights against our bfloat16", ours[1], quantized)
