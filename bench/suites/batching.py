"""Single MiniLM sentences from many clients at once, with batching on and off."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

import kernelwire as kw
from harness.loopback import Timed, serve, time_calls
from harness.timing import OURS, Report
from kernelwire.models import Encoder

# The architecture of all-MiniLM-L6-v2. The weights are random, so that nothing is downloaded.
VOCABULARY, POSITIONS, WIDTH, HEADS, INNER_WIDTH, LAYERS = 30522, 512, 384, 12, 1536, 6
CONFIG = {
    "model_type": "bert",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": POSITIONS,
}
SENTENCES, MEDIAN_TOKENS, MAX_TOKENS = 251, 18, 128
# Each client is a stream. More threads would wait for each other in the client's gRPC.
THREADS, STREAMS_PER_THREAD = 4, 16
CLIENTS = THREADS * STREAMS_PER_THREAD
CALLS = {"off": 40_000, "on": 200_000}
IN_FLIGHT = 1, 4  # Calls of each client.
MIN_COSINE = 0.9999

Weights = dict[str, torch.Tensor]


def _random_weights() -> Weights:
    weights = {
        f"embeddings.{name}_embeddings.weight": torch.randn(count, WIDTH)
        for name, count in [("word", VOCABULARY), ("position", POSITIONS), ("token_type", 2)]
    }
    norms = ["embeddings.LayerNorm"]
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        shapes = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        shapes["attention.output.dense"] = WIDTH, WIDTH
        shapes["intermediate.dense"] = INNER_WIDTH, WIDTH
        shapes["output.dense"] = WIDTH, INNER_WIDTH
        for name, shape in shapes.items():
            weights[f"{layer}.{name}.weight"] = 0.03 * torch.randn(shape)
            weights[f"{layer}.{name}.bias"] = 0.03 * torch.randn(shape[0])
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    for norm in norms:
        weights[f"{norm}.weight"] = 1 + 0.1 * torch.randn(WIDTH)
        weights[f"{norm}.bias"] = 0.1 * torch.randn(WIDTH)
    return {name: tensor.half() for name, tensor in weights.items()}


def _embed(weights: Weights, sentences: list[torch.Tensor]) -> torch.Tensor:
    """What the server should answer, in float32."""

    def linear(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        scale, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, [WIDTH], scale, bias, 1e-12)

    tokens = torch.nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=-1)
    tokens = tokens.to(weights["embeddings.LayerNorm.bias"].device).long()
    is_token = tokens >= 0
    x = weights["embeddings.word_embeddings.weight"][tokens]
    x = x + weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm(x + weights["embeddings.token_type_embeddings.weight"][0], "embeddings.LayerNorm")
    for layer in (f"encoder.layer.{index}" for index in range(LAYERS)):
        q, k, v = (
            linear(x, f"{layer}.attention.self.{name}").unflatten(2, (HEADS, -1)).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        h = functional.scaled_dot_product_attention(q, k, v, is_token[:, None, None])
        h = linear(h.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
        x = norm(x + h, f"{layer}.attention.output.LayerNorm")
        h = linear(
            functional.gelu(linear(x, f"{layer}.intermediate.dense")), f"{layer}.output.dense"
        )
        x = norm(x + h, f"{layer}.output.LayerNorm")
    return functional.normalize((x * is_token[..., None]).sum(1)).cpu()


def _save_model(weights: Weights, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as checkpoint, serve("--device=cpu") as server:
        Path(checkpoint, "config.json").write_text(json.dumps(CONFIG))
        safetensors.torch.save_file(weights, Path(checkpoint, "model.safetensors"))
        encoder = Encoder(
            server.client,
            checkpoint,
            dtype="float16",
            normalize=True,
            max_batch=CLIENTS,
            progress=False,
        )
        encoder.save(folder)


def _request(sentence: torch.Tensor) -> kw.proto.ExecuteRequest:
    request = kw.proto.ExecuteRequest(model="minilm")
    tokens, length = sentence.numpy()[None], np.array([len(sentence)], np.int32)
    for name, array in [("tokens", tokens), ("lengths", length)]:
        request.bindings.add(name=name, data={"dims": array.shape, "raw": array.tobytes()})
    return request


def _check(timed: Timed, expected: torch.Tensor) -> None:
    """Each sentence's last reply is its own embedding, and far closer to that than to any other."""
    replies = np.stack([np.frombuffer(output, np.float32) for output in timed.outputs])
    cosines = torch.from_numpy(replies) @ expected.T
    own, other = cosines.diagonal().min().item(), cosines.fill_diagonal_(0).max().item()
    assert own >= MIN_COSINE > other, f"cosines: {own} with the right answer, {other} with another"


def batching(report: Report) -> None:
    lengths = MEDIAN_TOKENS * torch.exp(0.5 * torch.randn(SENTENCES))
    counts = lengths.round().clamp(4, MAX_TOKENS).int().tolist()
    sentences = [torch.randint(VOCABULARY, [count], dtype=torch.int32) for count in counts]
    weights = _random_weights()
    expected = _embed({name: tensor.cuda().float() for name, tensor in weights.items()}, sentences)
    requests = list(map(_request, sentences))

    case = f"MiniLM, {CLIENTS} clients, {min(counts)} to {max(counts)} tokens"
    clients = {"threads": THREADS, "streams": STREAMS_PER_THREAD, "low_latency": True}
    us_per_call = {}
    with tempfile.TemporaryDirectory() as folder:
        _save_model(weights, Path(folder, "minilm"))
        for (setting, calls), in_flight in itertools.product(CALLS.items(), IN_FLIGHT):
            with serve(f"--model_dir={folder}", f"--batching={int(setting == 'on')}") as server:
                timed = time_calls(server, requests, calls=calls, in_flight=in_flight, **clients)
                replay = server.client.server_info().replay
            _check(timed, expected)
            us_per_call[setting, in_flight] = 1e6 / timed.calls_per_second
            report.row(
                f"{case}, {in_flight} in flight",
                f"{OURS}, batching {setting}",
                timed.median_us,
                f"{timed.calls_per_second:.0f} calls/s",
                f"p99 {timed.p99_us:.0f} us",
                f"{replay.captures} captures, {replay.hits} replays",
            )
    for in_flight in IN_FLIGHT:
        label = f"throughput with batching over without, {in_flight} in flight"
        report.compare(label, us_per_call["off", in_flight], us_per_call["on", in_flight])
