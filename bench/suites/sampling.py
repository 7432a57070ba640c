"""Sampling from Llama 3's vocabulary, against PyTorch with a sort."""

from functools import partial
from typing import Any

import torch

from harness.compiled_graph import CompiledGraph
from harness.timing import OURS, Report, Work, rand, rotation

VOCABULARY = 128_256
SETTINGS: list[dict[str, Any]] = [{}, {"top_p": 0.9}, {"top_k": 50}, {"top_k": 50, "top_p": 0.9}]


def _formula(g: Any, logits: Any, **settings: Any) -> Any:
    return g.sample(logits, **settings)


def _kept(logits: torch.Tensor, top_k: int = 0, top_p: float = 1) -> torch.Tensor:
    """The probabilities, with 0 for the tokens that the settings drop."""
    if not top_k and top_p == 1:
        return logits.float().softmax(-1)
    best, order = logits.float().sort(descending=True, stable=True)
    kept = best[:, : top_k or None].softmax(-1)
    kept = kept * (kept.cumsum(-1) - kept < top_p)
    return torch.zeros_like(best).scatter(1, order[:, : kept.shape[1]], kept)


def _sample(logits: torch.Tensor, **settings: Any) -> torch.Tensor:
    kept = _kept(logits, **settings)
    return (kept / torch.empty_like(kept).exponential_()).argmax(-1)


def _logits(rows: int) -> dict[str, torch.Tensor]:
    return {"logits": 3 * rand(rows, VOCABULARY)}


def sampling(report: Report) -> None:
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
