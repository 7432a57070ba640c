"""Runs a test on each attention kernel of its device."""

import functools

import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate

HOPPER, PORTABLE = "flash_attn/hopper", "flash_attn/portable"
DECODE = f"{HOPPER}/decode"


class Kernel:
    """Calls attention, and makes sure that one kernel runs it."""

    def __init__(self, name, client):
        self.name = name
        self.backend = name.partition("/")[0]
        self.client = client
        # What the decode kernel declines goes to its sibling, unless a test rules that out.
        self.allowed = {name, HOPPER} if name == DECODE else {name}

    def run(self, q, k, v, *, place=None, o_strides=None, **options):
        """As `Client.attention`, with a log-sum-exp. `place(name, array)` lays out an operand."""
        arguments = {"q": q, "k": k, "v": v, **options}
        operands = {
            name: place(name, value) if place and isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
            if isinstance(value, np.ndarray | kw.ResidentTensor)
        }
        graph = kw.Graph(np.float32)
        arguments |= {name: graph.input_like(name, value) for name, value in operands.items()}
        o, *others = graph.attention(**arguments, return_lse=True, backend=self.backend)
        graph.output("o", o, strides=o_strides)
        for name, tensor in zip(("lse", "softmax"), others, strict=False):
            graph.output(name, tensor)
        plan = self.client.compile(graph)
        explanation = plan.explain()
        (chosen,) = explanation.kernels
        assert chosen in self.allowed, explanation
        outputs = plan(operands)
        return reference.Result(outputs["o"], outputs["lse"], outputs.get("softmax"))

    def check(self, q, k, v, *, place=None, o_strides=None, **options):
        """Runs it, and holds every result to the accuracy rule."""
        result = self.run(q, k, v, place=place, o_strides=o_strides, **options)
        self.assert_matches(result, q, k, v, **options)
        return result

    def assert_matches(self, result, q, k, v, **options):
        expected = reference.attention(q, k, v, **options)
        # The narrowest type that the formula computes in. FP8 is only stored.
        types = [x.dtype for x in (result.o, q, k, v) if x.itemsize > 1]
        narrowest = min(types, key=lambda dtype: ml_dtypes.finfo(dtype).nmant)
        baseline = reference.attention(q, k, v, round_to=narrowest, **options)

        # A score's roundings are relative to its size, and exp makes them relative to its weight.
        table = options.get("page_table")
        roundings = 8 + q.shape[-1] + k.shape[-3] * (1 if table is None else table.shape[1])
        size = 1 + np.abs(expected.lse[np.isfinite(expected.lse)]).max(initial=0)
        for name in ("o", "softmax") if options.get("return_softmax") else ("o",):
            assert_accurate(
                getattr(result, name).astype(narrowest),
                getattr(expected, name),
                getattr(baseline, name),
                sum_length=roundings * size**2 if narrowest.itemsize > 2 else None,
                label=f"{name} of {self.name}",
            )
        np.testing.assert_allclose(
            result.lse,
            expected.lse,
            rtol=0,
            atol=roundings * size * np.finfo(np.float32).eps,
            err_msg=f"lse of {self.name}",
        )


@pytest.fixture(scope="session")
def client_without(launcher):
    """Gives a client of a server on which one kernel is disabled."""
    servers = {}

    @functools.cache
    def connect(name):
        servers[name] = launcher.start(f"--disable_kernels={name}")
        return servers[name].connect()

    yield connect
    for server in servers.values():
        launcher.finish(server)


def is_hopper(client):
    return client.server_info().device.compute_capability == 90


@pytest.fixture
def hopper_client(client):
    if not is_hopper(client):
        pytest.skip("needs sm_90")
    return client


@pytest.fixture
def decode_kernel(hopper_client):
    kernel = Kernel(DECODE, hopper_client)
    kernel.allowed = {DECODE}
    return kernel


@pytest.fixture(
    params=[
        *(
            pytest.param(n, marks=pytest.mark.gpu)
            for n in (DECODE, HOPPER, PORTABLE, "mem_efficient")
        ),
        "math",
    ]
)
def kernel(request, client, client_without):
    if request.param in (DECODE, HOPPER):
        request.getfixturevalue("hopper_client")
    ahead = {HOPPER: DECODE, PORTABLE: HOPPER}.get(request.param)
    return Kernel(request.param, client_without(ahead) if ahead and is_hopper(client) else client)
