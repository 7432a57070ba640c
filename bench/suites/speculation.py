"""One greedy request to a real small model, with speculation and without. It needs the hub."""

import contextlib
import statistics

import torch

from harness import loopback
from harness.timing import Report, wall_microseconds
from kernelwire.models import LanguageModel, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, RUNS = 128, 3
_TEXT = (
    "The harbour master opened the gates at six, when the tide had lifted the boats off the mud."
    " Anna had already loaded the nets, two barrels of salt and a week's bread. Her brother came"
    " late, as he always did, and forgot the charts on the kitchen table. They sailed north along"
    " the cliffs until the lighthouse sank behind them, and by noon the wind had turned. Anna took"
    " in a reef and told him to watch for the buoy that marks the sandbank. He saw three seals, a"
    " floating door and no buoy at all, which worried neither of them until the keel touched."
)
TASKS = {
    "copying": f"{_TEXT}\n\nThe same text again:\n\n{_TEXT[:40]}",
    "a new text": "Here is a short account of how bread is made, from the field to the table.",
}
# Left to itself, so small a model soon repeats its own sentences.
_FRESH = Sampling(temperature=1, top_p=0.95, seed=0)


def time_task(report: Report, task: str, models: dict[str, LanguageModel]) -> None:
    sampling = _FRESH if task == "a new text" else None

    def run(model: LanguageModel) -> float:
        return wall_microseconds(lambda: model.generate([TASKS[task]], NEW_TOKENS, sampling, []))

    # The sides alternate, and each first run fills the prefix cache.
    runs = [[run(model) for model in models.values()] for _ in range(1 + RUNS)][1:]
    times = [statistics.median(side) / NEW_TOKENS for side in zip(*runs, strict=True)]
    for name, microseconds in zip(models, times, strict=True):
        report.row(f"a token of {task}", name, microseconds)
    report.compare(f"speculation on {task}", *times)


def speculation(report: Report) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with contextlib.ExitStack() as stack:
        models = {}
        for flag in ("--speculation=false", "--speculation=true"):
            server = stack.enter_context(loopback.serve(f"--device={device}", flag))
            models[flag] = LanguageModel(server.client, MODEL, cache_tokens=4096, progress=False)
        for task in TASKS:
            time_task(report, task, models)
