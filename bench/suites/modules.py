"""PyTorch modules in float16, on the server against `torch.compile` in a CUDA graph."""

import copy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch

import kernelwire.torch
from harness.loopback import Server, serve
from harness.timing import OURS, Report, microseconds, wall_microseconds
from kernelwire.models import Encoder
from reference.accuracy import assert_accurate

BATCHES = 1, 32
CALLS, WARM_UP_CALLS = 15, 4
TOKENS = 128
CHECKED_ROWS = 2

Inputs = dict[str, torch.Tensor]


def _models() -> Iterator[tuple[str, torch.nn.Module, Callable[[int], Inputs]]]:
    """With random weights, and a function that makes a batch."""
    import transformers
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    bert = transformers.BertModel(transformers.BertConfig())
    yield "bert-base", bert, lambda n: {"input_ids": torch.randint(30_000, (n, TOKENS))}
    vit = transformers.ViTModel(transformers.ViTConfig())
    yield "vit-b", vit, lambda n: {"pixel_values": torch.randn(n, 3, 224, 224).half()}
    small = transformers.WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072
    )
    whisper = WhisperEncoder(small)
    yield "whisper-small", whisper, lambda n: {"input_features": torch.randn(n, 80, 3000).half()}


def _first_rows(model: torch.nn.Module, inputs: Inputs, dtype: torch.dtype) -> torch.Tensor:
    rows = {name: x[:CHECKED_ROWS].cuda() for name, x in inputs.items()}
    rows = {name: x.to(dtype) if x.is_floating_point() else x for name, x in rows.items()}
    return copy.deepcopy(model).to("cuda", dtype)(**rows)[0].cpu()


def _time_peer(model: torch.nn.Module, inputs: Inputs) -> float:
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(model).cuda(), dynamic=False)
    return microseconds(compiled, [{name: x.cuda() for name, x in inputs.items()}] * 4)


def _time_ours(
    report: Report, server: Server, case: str, name: str, call: Callable[[], object]
) -> float:
    """The GPU's time for a call, by the server's own clock."""
    at_client, on_gpu = [], []
    for _ in range(CALLS):
        before = server.metric("device_seconds_sum")
        at_client.append(wall_microseconds(call))
        on_gpu.append((server.metric("device_seconds_sum") - before) * 1e6)
    us, client_us = (statistics.median(times[WARM_UP_CALLS:]) for times in (on_gpu, at_client))
    report.row(case, name, us, f"{client_us:.0f} us at the client")
    return us


def _case(
    report: Report, server: Server, case: str, model: torch.nn.Module, inputs: Inputs
) -> None:
    theirs = _time_peer(model, inputs)
    report.row(case, "torch.compile+graph", theirs)
    with kernelwire.torch.compile(model, kwargs=inputs, client=server.client) as remote:
        ours = _time_ours(report, server, case, OURS, partial(remote, **inputs))
        actual = remote(**inputs)[0][:CHECKED_ROWS]
    exact, baseline = (_first_rows(model, inputs, t) for t in (torch.float64, torch.float16))
    assert_accurate(actual.numpy(), exact.numpy(), baseline.numpy(), label=case)
    report.compare("modules' GPU time against torch.compile", theirs, ours)


class _MeanPooled(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        hidden: torch.Tensor = self.encoder(input_ids)[0]
        return hidden.mean(1)


def _imported_against_built(report: Report, server: Server) -> None:
    """MiniLM's embeddings, from its module and from `kernelwire.models`."""
    import transformers

    client = server.client
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    model = transformers.BertModel(config).half().eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        built = Encoder(client, folder, dtype="float16", normalize=False, progress=False)
        for batch in BATCHES:
            case, ids = f"minilm b{batch}", torch.randint(30_000, (batch, TOKENS))
            embed = partial(built.embed, list(ids.int().numpy()))
            built_us = _time_ours(report, server, case, "built", embed)
            with kernelwire.torch.compile(_MeanPooled(model).eval(), ids, client=client) as remote:
                imported_us = _time_ours(report, server, case, "imported", partial(remote, ids))
            report.compare("the imported MiniLM against ours", built_us, imported_us)


def modules(report: Report) -> None:
    with serve() as server:
        _imported_against_built(report, server)
        for name, model, make_inputs in _models():
            for batch in BATCHES:
                _case(report, server, f"{name} b{batch}", model.half().eval(), make_inputs(batch))
