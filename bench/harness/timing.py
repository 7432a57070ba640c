"""How every case is timed, checked and printed."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import torch

from harness.compiled_graph import CompiledGraph, Tensors
from reference.accuracy import assert_accurate

OURS = "kernelwire"
# Inputs rotate through more bytes than the L2 cache holds.
ROTATION_BYTES = 200e6
REPLAYS, WARM_UP_REPLAYS = 13, 2
# After a case the GPU rests, so that the next one starts at full clocks.
REST_PER_WORK, LONGEST_REST_S = 4, 0.2


def rand(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def rotation(make: Callable[[], Tensors]) -> list[Tensors]:
    """Enough input sets from `make` that none is still cached when its turn comes again."""
    first = make()
    size = sum(tensor.nbytes for tensor in first.values())
    return [first, *(make() for _ in range(max(1, min(47, int(ROTATION_BYTES // size)))))]


def _evict_l2() -> None:
    """Loads that ask not to be cached would otherwise never displace freshly made inputs."""
    torch.empty(int(ROTATION_BYTES), dtype=torch.uint8, device="cuda").max()


def microseconds(function: Callable[..., torch.Tensor], sets: Sequence[Tensors]) -> float:
    """The median time of one call, from replays of a CUDA graph with a call for each set."""
    calls = [functools.partial(function, **inputs) for inputs in sets]
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    _evict_l2()
    if isinstance(function, CompiledGraph):
        function.poison_output()  # So that a check sees what the replays wrote.
    torch.cuda.synchronize()
    times = []
    for _ in range(REPLAYS):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(float(start.elapsed_time(stop)) * 1e3 / len(calls))
    time.sleep(min(LONGEST_REST_S, REST_PER_WORK * sum(times) * len(calls) / 1e6))
    return statistics.median(times[WARM_UP_REPLAYS:])


@functools.cache
def memory_bytes_per_us() -> float:
    """The speed of a plain read."""
    data = torch.zeros(2**28, device="cuda")
    return int(data.nbytes) / microseconds(torch.sum, [{"input": data}])


def wall_microseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def check(case: str, actual: torch.Tensor, exact: torch.Tensor, baseline: torch.Tensor) -> None:
    """Holds a bfloat16 result to the accuracy rule."""
    ours, theirs = (t.float().cpu().numpy().astype(ml_dtypes.bfloat16) for t in (actual, baseline))
    assert_accurate(ours, exact.cpu().numpy(), baseline=theirs, label=case)


@dataclass(frozen=True)
class Work:
    """What a case does: arithmetic if it names any, and memory traffic otherwise."""

    flops: float = 0
    size_bytes: float = 0

    def rate(self, us: float) -> str:
        if self.flops:
            return f"{self.flops / us / 1e6:.0f} TFLOP/s"
        return f"{self.size_bytes / us / 1e3:.0f} GB/s"


class Report:
    """Prints a row for each timing, and at the end the speed-ups that suites asked for."""

    def __init__(self) -> None:
        self._ratios: dict[str, list[float]] = defaultdict(list)

    def time(
        self,
        case: str,
        name: str,
        function: Callable[..., torch.Tensor],
        sets: Sequence[Tensors],
        work: Work,
    ) -> float:
        us = microseconds(function, sets)
        kernels = [function.kernels] if isinstance(function, CompiledGraph) else []
        self.row(case, name, us, work.rate(us), *kernels)
        return us

    def row(self, case: str, name: str, us: float, *more: str) -> None:
        print(case, name, f"{us:.1f} us", *more, sep="\t", flush=True)

    def compare(self, label: str, theirs_us: float, ours_us: float) -> None:
        self._ratios[label].append(theirs_us / ours_us)

    def summarize(self) -> None:
        for label, ratios in self._ratios.items():
            mean = statistics.geometric_mean(ratios)
            spread = f"{len(ratios)} cases, {min(ratios):.3f} to {max(ratios):.3f}"
            print(f"# {label}: {mean:.3f}x ({spread})")
