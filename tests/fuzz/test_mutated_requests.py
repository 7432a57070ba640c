"""Mutated graphs, with hostile bindings and data, leave a server giving right answers.

The program mutated_requests makes and sends them, over several connections at once.
"""

import collections
import contextlib
import subprocess

import numpy as np
from numpy.testing import assert_array_equal

import kernelwire as kw

SENDERS = 8
HOPPER_KERNELS = {
    *("flash_attn/hopper", "flash_attn/hopper/decode", "flash_attn/hopper/fp8"),
    *("skinny_matmul", "swap_ab_matmul", "tiled_matmul", "row_norm", "cluster_sample"),
}


class KnownAnswers:
    """A call on small integers, which every kernel gets exactly right, beside a resident tensor."""

    def __init__(self, client, rng):
        self._rng = rng
        self._weights = rng.integers(-2, 3, (64, 256)).astype(np.float16)
        self._resident = client.upload(self._weights)
        graph = kw.Graph(np.float16)
        weights = graph.input_like("weights", self._weights)
        rows = weights[graph.input("rows", [8], "int32")]
        graph.output("y", rows @ weights.transpose(1, 0))
        self._plan = client.compile(graph)
        self.checks = 0

    def check(self):
        rows = self._rng.integers(0, 64, 8, np.int32)
        y = self._plan(weights=self._resident, rows=rows)["y"]
        exact = self._weights.astype(np.float64)
        assert_array_equal(y, exact[rows] @ exact.T)
        assert_array_equal(self._resident.numpy(), self._weights)
        self.checks += 1


def test_the_server_outlasts_mutated_requests(pytestconfig, start_server, rng, tmp_path):
    each = -(-pytestconfig.getoption("mutations") // SENDERS)
    server = start_server()
    client = server.connect()
    known = KnownAnswers(client, rng)
    resident_bytes = client.server_info().memory.resident_bytes

    logs = [tmp_path / f"sender{number}" for number in range(SENDERS)]
    with contextlib.ExitStack() as stack:
        senders = []
        for number, log in enumerate(logs):
            command = ["mutated_requests", server.address, str(number * each), str(each)]
            senders.append(subprocess.Popen(command, stdout=stack.enter_context(log.open("w"))))
            stack.callback(senders[-1].kill)
        for sender in senders:
            while sender.returncode is None:
                known.check()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    sender.wait(0.01)
    assert [sender.returncode for sender in senders] == [0] * SENDERS, "see stderr"
    known.check()
    assert client.server_info().memory.resident_bytes == resident_bytes

    counts = {"outcome": collections.Counter(), "kernel": collections.Counter()}
    for log in logs:
        for kind, name in (line.split(" ", 1) for line in log.read_text().splitlines()):
            counts[kind][name] += 1
    outcomes, kernels = counts.values()
    print(f"{known.checks} right answers beside {outcomes.total()} trials\n{outcomes}\n{kernels}")
    assert outcomes.total() == each * SENDERS
    assert outcomes["OK"] > outcomes.total() // 4
    assert outcomes["INDEX_OUT_OF_RANGE"] > outcomes.total() // 20
    # A few hundred trials may miss a kernel that only one seed reaches, at only some sizes.
    if client.server_info().device.compute_capability == 90 and outcomes.total() >= 2000:
        assert not HOPPER_KERNELS.difference(kernels)
