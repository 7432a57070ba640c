"""PyTorch modules in float16, on the server against `torch.compile` in a CUDA graph."""

import copy
import statistics
from collections.abc import Callable, Iterator

import torch

import kernelwire as kw
import kernelwire.torch
from harness.loopback import serve
from harness.timing import OURS, Report, microseconds, wall_microseconds
from reference.accuracy import assert_accurate

BATCHES = 1, 32
CALLS, WARM_UP_CALLS = 25, 5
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


def _device_microseconds(remote: kernelwire.torch.CompiledModule, inputs: Inputs) -> float:
    """By the server's own clock. Only the plan under the module reports it."""
    plan = remote._model._bound
    assert plan is not None
    runs = (plan.run(inputs, return_timings=True).timings for _ in range(CALLS))
    times = [float(timings.device_ns) / 1e3 for timings in runs if timings is not None]
    return statistics.median(times[WARM_UP_CALLS:])


def _case(
    report: Report, client: kw.Client, case: str, model: torch.nn.Module, inputs: Inputs
) -> None:
    theirs = _time_peer(model, inputs)
    report.row(case, "torch.compile+graph", theirs)
    with kernelwire.torch.compile(model, kwargs=inputs, client=client) as remote:
        ours = _device_microseconds(remote, inputs)
        kernels = remote.explain().kernels
        report.row(case, OURS, ours, f"{len(kernels)} launches", " ".join(sorted(set(kernels))))
        calls = [wall_microseconds(lambda: remote(**inputs)) for _ in range(WARM_UP_CALLS)]
        report.row(case, f"{OURS} (at the client)", statistics.median(calls))
        actual = remote(**inputs)[0][:CHECKED_ROWS]
    exact, baseline = (_first_rows(model, inputs, t) for t in (torch.float64, torch.float16))
    assert_accurate(actual.numpy(), exact.numpy(), baseline.numpy(), label=case)
    report.compare("modules' GPU time against torch.compile", theirs, ours)


def modules(report: Report) -> None:
    with serve() as server:
        for name, model, make_inputs in _models():
            for batch in BATCHES:
                _case(
                    report,
                    server.client,
                    f"{name} b{batch}",
                    model.half().eval(),
                    make_inputs(batch),
                )
