"""Holds a server of its own at ten times its capacity. docs/testing.md has the method."""

import argparse
import itertools
import json
import random
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rig import Process, Rig

OVERLOAD = 10
LEAST_GOODPUT_SHARE = 0.8
# Calls so heavy that sending and refusing nine more takes little from the device's own cores.
SEQ = {"cpu": 512, "cuda": 8192}
# For all that comes before and after the overload.
SPARE_SECONDS = {"cpu": 90, "cuda": 18}
# What each tenant offers, in multiples of the peak. A little to spare keeps the sum above OVERLOAD.
RATES = {"alice": 4.75, "bob": 4.75, "hasty": 1}
DOOMED = "doomed"
# These generate text meanwhile. Their calls count toward no goodput.
WRITERS = ("poet", "scribe")
WRITERS_CALLS_PER_SECOND = 4
CANCEL_PERCENT = 10
# In the times of a lone call, which takes about seven times as long when every slot is busy.
DEADLINES = {"alice": 40, "bob": 100, "hasty": 3}
LEASE_TTL_SECONDS = 5
WARMUP_SECONDS = 1
EXPECTED_FAILURES = {"RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED", "NOT_SENT"}
# What is level may still grow by this much from the second quarter to the last, and the pool by
# the one segment that a rare coincidence of calls can add.
LEVEL_GROWTH = 1.05
SLACK_BYTES = {"rss_bytes": 0, "memory_reserved_bytes": 32 << 20}
MEMORY = {"rss_bytes": "RSS", "memory_reserved_bytes": "pool", "memory_used_bytes": "in use"}
HELD = (
    *("leases", "resident_bytes", "inflight_bytes", "queued_calls", "busy_streams"),
    *("running_requests", "waiting_requests", "kv_cache_used_tokens"),
)
CALLS_RUN = "device_seconds_count"
COUNTS = ("leases", "queued_calls", "replay_graphs")
SAMPLED = (*MEMORY, *HELD, *COUNTS, CALLS_RUN)

Samples = list[dict[str, float]]


@dataclass
class Findings:
    device: str = ""
    lone_call_ms: float = 0
    peaks: list[float] = field(default_factory=list)  # Before the overload, and after it.
    tenants: dict[str, dict[str, Any]] = field(default_factory=dict)  # A report's step for each.
    writers: dict[str, dict[str, Any]] = field(default_factory=dict)  # Likewise.
    samples: Samples = field(default_factory=list)
    killed: int = 0
    killed_at_work: int = 0
    faults: list[str] = field(default_factory=list)  # Of what must hold on any machine.
    misses: list[str] = field(default_factory=list)  # Of targets, which need a quiet one.

    def total(self, figure: str) -> float:
        return float(sum(step[figure] for step in self.tenants.values()))


class Soak:
    def __init__(self, rig: Rig, args: argparse.Namespace, findings: Findings) -> None:
        self._rig = rig
        self._args = args
        self._found = findings
        self._seq = args.seq or SEQ[args.device]
        self._random = random.Random(0)

    def run(self) -> None:
        flags = [f"--device={self._args.device}", f"--lease_ttl_ms={LEASE_TTL_SECONDS * 1000}"]
        self._rig.start_server(
            [*RATES, DOOMED, *WRITERS], flags + shlex.split(self._args.server_flags)
        )
        steps = self._measure_peak("1,8")
        self._found.lone_call_ms = steps[0]["latency_ms"]["p50"]
        self._overload(self._found.peaks[0])
        self._measure_peak("8")
        while any(self._rig.gauges()[gauge] for gauge in HELD):  # The time limit bounds this.
            time.sleep(0.1)
        self._rig.server.popen.terminate()
        if status := self._rig.server.popen.wait():
            self._found.faults.append(f"the server exited with {status}")

    def _measure_peak(self, concurrency: str) -> list[dict[str, Any]]:
        seconds = min(max(self._args.seconds / 80, 1), 10)
        report = self._rig.start_client(
            "alice",
            "heavy.load",
            size=f"seq={self._seq}",
            concurrency=concurrency,
            warmup=f"{seconds / 5}s",
            duration=f"{seconds}s",
        ).report()
        steps: list[dict[str, Any]] = report["steps"]
        if report["stopped_because"] or any(step["failures"] for step in steps):
            raise RuntimeError(f"calls failed without overload:\n{self._rig.clients[-1].log()}")
        self._found.device = report["device"]
        self._found.peaks.append(max(step["good_per_second"] for step in steps))
        print(f"peak goodput: {self._found.peaks[-1]:.1f} calls/s", flush=True)
        return steps

    def _overload(self, peak: float) -> None:
        deadlines_ms = {name: n * self._found.lone_call_ms for name, n in DEADLINES.items()}
        clients = {
            tenant: self._rig.start_client(
                tenant,
                "heavy.load",
                size=f"seq={self._seq}",
                rate=max(multiple * peak, 1),
                timeout=f"{deadlines_ms[tenant]:.3f}ms",
                cancel_percent=CANCEL_PERCENT,
                connections=2,
                warmup=f"{WARMUP_SECONDS}s",
                duration=f"{self._args.seconds}s",
            )
            for tenant, multiple in RATES.items()
        }
        writers = {
            tenant: self._rig.start_generating(
                tenant,
                rate=WRITERS_CALLS_PER_SECOND,
                timeout="5s",
                cancel_percent=CANCEL_PERCENT,
                warmup=f"{WARMUP_SECONDS}s",
                duration=f"{self._args.seconds}s",
            )
            for tenant in WRITERS
        }
        self._start = time.monotonic()
        self._next_sample = 0.0
        # The last lease that a killed client leaves expires about when the overload ends.
        last_kill = max(self._args.seconds - LEASE_TTL_SECONDS, self._args.seconds / 2)
        while self._elapsed() < last_kill:
            self._kill_a_client(max(peak / 4, 1))
        while any(client.is_running() for client in clients.values()):
            self._watch()
        self._found.writers = {name: each.report()["steps"][0] for name, each in writers.items()}
        for tenant, client in clients.items():
            step = self._found.tenants[tenant] = client.report()["steps"][0]
            step["deadline_ms"] = deadlines_ms[tenant]
            if step["seconds"] < self._args.seconds - 0.001:
                self._found.faults.append(f"{tenant} stopped early: {client.log()[-500:]}")

    def _kill_a_client(self, rate: float) -> None:
        """Most die while they make calls under a lease, and the others while they set up."""
        number = self._found.killed
        victim = self._rig.start_client(
            DOOMED,
            "victim.load",
            size=f"seq={self._seq // 4}",  # Nobody counts its answers, so they must cost little.
            rate=rate,
            streams=number % 2,
            connections=1,
            duration=f"{self._args.limit}s",
        )
        dies_at_work = number % 3 != 2
        while dies_at_work and victim.is_running() and not _is_at_work(victim):
            self._watch()
        end = self._elapsed() + self._random.uniform(0, 2 if dies_at_work else 0.3)
        while self._elapsed() < end:
            self._watch()
        if not victim.is_running():
            raise RuntimeError(f"a client failed by itself:\n{victim.log()}")
        victim.kill()
        self._found.killed += 1
        self._found.killed_at_work += _is_at_work(victim)

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _watch(self) -> None:
        time.sleep(0.05)
        now = self._elapsed()
        if self._next_sample <= now < WARMUP_SECONDS + self._args.seconds:
            self._next_sample = now + min(self._args.seconds / 20, 1)
            gauges = self._rig.gauges()
            self._found.samples.append({"seconds": now} | {n: gauges[n] for n in SAMPLED})


def _is_at_work(client: Process) -> bool:
    return "step 1 of 1" in client.log()


def divide(samples: Samples, parts: int) -> list[Samples]:
    """So many consecutive parts of the overload, or none unless all have samples."""
    edges = [len(samples) * part // parts for part in range(parts + 1)]
    spans = [samples[start:end] for start, end in itertools.pairwise(edges)]
    return spans if all(spans) else []


def maxima(samples: Samples, gauge: str, parts: int) -> list[float]:
    return [max(sample[gauge] for sample in span) for span in divide(samples, parts)]


def print_pace(samples: Samples) -> None:
    """Shows whether the server slows down as the overload goes on."""
    spans = divide(samples, min(len(samples) // 2, 10) or 1)
    rates = [
        (span[-1][CALLS_RUN] - span[0][CALLS_RUN]) / (span[-1]["seconds"] - span[0]["seconds"])
        for span in spans
        if len(span) > 1
    ]
    print(f"\nCalls run in each of {len(rates)} parts, the doomed tenant's among them:")
    print(f"  {'a second':14}" + "".join(f"{rate:8.1f}" for rate in rates))


def judge_memory(found: Findings) -> None:
    parts = min(len(found.samples), 10)
    print(f"\nThe most in each of {parts} parts of the overload:")
    for gauge, label in MEMORY.items():
        row = "".join(f"{value / 2**20:8.1f}" for value in maxima(found.samples, gauge, parts))
        print(f"  {label + ', MiB':14}{row}")
    for gauge in COUNTS:
        print(f"  {gauge:14}" + "".join(f"{n:8.0f}" for n in maxima(found.samples, gauge, parts)))
    for gauge, slack in SLACK_BYTES.items():
        quarters = maxima(found.samples, gauge, 4)
        if not quarters or quarters[3] > LEVEL_GROWTH * quarters[1] + slack:
            found.misses.append(f"{MEMORY[gauge]} memory has not levelled off")


def judge_calls(found: Findings) -> None:
    print(f"\nOn {found.device}, where a lone call takes {found.lone_call_ms:.2f} ms:")
    for tenant, step in found.tenants.items():
        counts = Counter({code: each["count"] for code, each in step["failures"].items()})
        print(
            f"  {tenant}, deadline {step['deadline_ms']:.1f} ms: sent {step['sent_per_second']:.1f}"
            f"/s, good {step['good_per_second']:.1f}/s, "
            + ", ".join(f"{count} {code}" for code, count in counts.most_common())
        )
    for tenant, step in found.writers.items():
        print(f"  {tenant} generated {step['output_tokens_per_second']:.0f} tokens/s")
    for tenant, step in (found.tenants | found.writers).items():
        for code in step["failures"].keys() - EXPECTED_FAILURES:
            found.faults.append(f"{tenant} got {code}: {step['failures'][code]['first_message']}")
    peak = max(found.peaks)
    offered, goodput = found.total("sent_per_second"), found.total("good_per_second")
    print(f"  killed: {found.killed} clients, {found.killed_at_work} making calls under a lease")
    print(f"  wrong answers: {found.total('wrong'):.0f} of {found.total('checked'):.0f}")
    print(f"  offered: {offered:.1f} calls/s, {offered / peak:.1f} times the peak of {peak:.1f}")
    print(f"  goodput: {goodput:.1f} calls/s, {goodput / peak:.0%} of the peak")
    if offered < 0.9 * OVERLOAD * peak:
        found.misses.append(f"much less than {OVERLOAD} times the peak was offered")
    if goodput < LEAST_GOODPUT_SHARE * peak:
        found.misses.append(f"goodput is under {LEAST_GOODPUT_SHARE:.0%} of the peak")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SEQ, required=True)
    parser.add_argument("--seconds", type=float, default=120, help="of overload; 120 by default")
    parser.add_argument("--limit", type=float, help="seconds after which it gives up")
    parser.add_argument("--seq", type=int, help="makes each call heavier or lighter")
    parser.add_argument("--server-flags", default="", help="more flags for the server")
    parser.add_argument("--report", type=Path, help="a JSON file for all that was measured")
    args = parser.parse_args()
    args.limit = args.limit or max(1.15 * args.seconds, args.seconds + SPARE_SECONDS[args.device])
    if not 0 < args.seconds < args.limit < 1e6:
        parser.error("--seconds must be positive, and less than --limit")
    return args


def give_up(number: int, _frame: object) -> None:
    why = "--limit has passed" if number == signal.SIGALRM else "interrupted"
    raise RuntimeError(why)


def main() -> int:
    """Returns 1 for a fault, and 3 if only a target was missed."""
    args = parse_arguments()
    found = Findings()
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, give_up)
    signal.setitimer(signal.ITIMER_REAL, args.limit)
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        try:
            Soak(rig, args, found).run()
        except (RuntimeError, OSError) as error:
            found.faults.append(str(error))
        signal.setitimer(signal.ITIMER_REAL, 0)
        for client in rig.clients:  # A killed one has left nothing but its log.
            found.faults += [line for line in client.log().splitlines() if "wrong answer" in line]

    if found.samples:
        judge_memory(found)
        print_pace(found.samples)
    if found.tenants:
        judge_calls(found)
    if args.report:
        args.report.write_text(json.dumps(asdict(found), indent=1))
    for complaint in found.faults + found.misses:
        print(f"FAILED: {complaint}")
    return 1 if found.faults else 3 if found.misses else 0


if __name__ == "__main__":
    sys.exit(main())
