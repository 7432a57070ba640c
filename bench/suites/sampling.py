"""Sampling from Llama 3's vocabulary, against PyTorch with a sort, and as Generate does it."""

from functools import partial
from typing import Any

import torch

import kernelwire as kw
from harness.compiled_graph import CompiledGraph, Tensors, sampler_graph
from harness.timing import OURS, Report, Work, rand, rotation

VOCABULARY = 128_256
SETTINGS: list[dict[str, Any]] = [{}, {"top_p": 0.9}, {"top_k": 50}, {"top_k": 50, "top_p": 0.9}]
SETTINGS += [{"min_p": 0.05}]
# Whether Generate's sampler adjusts logits, gives log-probabilities, and gives the top few.
FEATURES = {
    "a draw": (False, False, False),
    "penalties and bias": (True, False, False),
    "logprobs": (False, True, False),
    "top logprobs": (False, True, True),
    "all": (True, True, True),
}
ADJUSTED_PER_ROW, TOP_LOGPROBS = 256, 20


def _formula(g: Any, logits: Any, **settings: Any) -> Any:
    return g.sample(logits, **settings)


def _kept(logits: torch.Tensor, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> torch.Tensor:
    """The probabilities, with 0 for the tokens that the settings drop."""
    if not top_k and top_p == 1:
        kept = logits.float().softmax(-1)
        return kept * (kept >= min_p * kept.amax(-1, keepdim=True)) if min_p else kept
    best, order = logits.float().sort(descending=True, stable=True)
    kept = best[:, : top_k or None].softmax(-1)
    kept = kept * (kept.cumsum(-1) - kept < top_p)
    return torch.zeros_like(best).scatter(1, order[:, : kept.shape[1]], kept)


def _sample(logits: torch.Tensor, **settings: Any) -> torch.Tensor:
    kept = _kept(logits, **settings)
    return (kept / torch.empty_like(kept).exponential_()).argmax(-1)


def _logits(rows: int) -> dict[str, torch.Tensor]:
    return {"logits": 3 * rand(rows, VOCABULARY)}


def _time_op(report: Report) -> None:
    for rows in (1, 8, 64, 256):
        sets = rotation(partial(_logits, rows))
        work = Work(size_bytes=sets[0]["logits"].nbytes)
        for settings in SETTINGS:
            case = f"sample m{rows} {settings}"
            numbers = {"temperature": 1.0, "seed": 1, **settings}
            tensors = {name: torch.tensor([x], device="cuda") for name, x in numbers.items()}
            plan = CompiledGraph(_formula, {**sets[0], **tensors})
            theirs = report.time(case, "torch", partial(_sample, **settings), sets, work)
            ours = report.time(case, OURS, plan, [{**each, **tensors} for each in sets], work)
            kept = _kept(**sets[-1], **settings)
            assert kept.gather(1, plan.output[:, None].long()).all(), f"{case}: a dropped token"
            report.compare("sampling against torch", theirs, ours)


class _Sampler(CompiledGraph):
    """The graph that each step of Generate ends with, at the sizes of `example`."""

    def __init__(self, example: Tensors, features: tuple[bool, ...]) -> None:
        rows = len(example["logits"])
        typed = kw.Graph("bfloat16")
        graph = type(typed.proto).FromString(
            sampler_graph(rows, VOCABULARY, typed.proto.io_data_type, *features)
        )
        for tensor in graph.tensors:
            if tensor.name in example:
                tensor.dims[:] = example[tensor.name].shape
                del tensor.dim_names[:]
        names = [tensor.name for tensor in graph.tensors if tensor.name]
        self.input_names = [name for name in names if name in example]
        outputs = {
            name: torch.zeros(rows * TOP_LOGPROBS, dtype=torch.int32, device="cuda")
            for name in ["tokens", *names]
            if name not in example
        }
        self._compile(graph.SerializeToString(), outputs)


def _sampler_inputs(rows: int, **settings: float) -> Tensors:
    """All but the logits. Each row has tokens with a bias, and with every penalty."""
    numbers = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | settings
    inputs = {name: torch.full([rows], x) for name, x in numbers.items()}
    each = torch.arange(rows)
    entries = rows * ADJUSTED_PER_ROW
    inputs |= {
        "top_k": inputs["top_k"].int(),
        "seed": each,
        "position": each,
        "entry_offsets": torch.arange(rows + 1) * ADJUSTED_PER_ROW,
        "entry_tokens": torch.randperm(VOCABULARY)[:entries].int(),
        "bias": torch.randn(entries),
        "factor": torch.full([entries], 1.2),
        "penalty": torch.rand(entries),
    }
    return {name: tensor.cuda() for name, tensor in inputs.items()}


def _check_sampler(case: str, plan: _Sampler, inputs: Tensors, **settings: Any) -> None:
    logits = inputs["logits"].float()
    rows, scores = len(logits), logits.clone()
    if "bias" in plan.input_names:
        tokens, bias, factor, penalty = (
            inputs[name].view(rows, -1) for name in ("entry_tokens", "bias", "factor", "penalty")
        )
        biased = scores.gather(1, tokens.long()) + bias
        lowered = torch.where(biased < 0, biased * factor, biased / factor)
        scores.scatter_(1, tokens.long(), lowered - penalty)
    drawn = plan.output[:rows, None].long()
    assert _kept(scores, **settings).gather(1, drawn).all(), f"{case}: a dropped token"
    reals = {name: output.view(torch.float32) for name, output in plan.outputs.items()}
    logprobs = logits.log_softmax(-1)
    if "logprobs" in reals:
        torch.testing.assert_close(reals["logprobs"][:rows, None], logprobs.gather(1, drawn))
    if "top_logprobs" in reals:
        top = reals["top_logprobs"].view(rows, -1)
        torch.testing.assert_close(top, logprobs.topk(top.shape[1]).values)


def _time_sampler(report: Report) -> None:
    """All that a step of Generate runs after its logits."""
    for rows in (1, 64, 256):
        logits = rotation(partial(_logits, rows))
        work = Work(size_bytes=logits[0]["logits"].nbytes)
        for settings in ({"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}):
            inputs = _sampler_inputs(rows, **settings)
            for label, features in FEATURES.items():
                case = f"sampler m{rows} {settings} {label}"
                plan = _Sampler({**inputs, **logits[0]}, features)
                used = {name: inputs[name] for name in plan.input_names if name in inputs}
                report.time(case, OURS, plan, [{**used, **each} for each in logits], work)
                _check_sampler(case, plan, {**inputs, **logits[-1]}, **settings)


def sampling(report: Report) -> None:
    _time_op(report)
    _time_sampler(report)
