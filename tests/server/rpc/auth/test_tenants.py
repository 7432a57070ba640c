"""A tenant that has learnt another's ids can do nothing with them."""

import contextlib

import grpc
import numpy as np
import pytest

from kernelwire import proto
from support.counting_model import counter
from support.wire import FLOAT32, floats, inline, subtract

ONES = np.ones((2, 4), np.float32)


class Tenant:
    """Calls methods by name with requests as keywords, and returns the one reply."""

    def __init__(self, channel, metadata):
        self._channel = channel
        self._metadata = metadata

    def __getattr__(self, name):
        method = proto.KernelService.methods_by_name[name]
        call = self._channel.stream_stream(
            f"/kernelwire.v1.KernelService/{name}",
            getattr(proto, method.input_type.name).SerializeToString,
            getattr(proto, method.output_type.name).FromString,
        )
        request = getattr(proto, method.input_type.name)

        def ask(**fields):
            (reply,) = call(iter([request(**fields)]), metadata=self._metadata)
            return reply

        return ask


@pytest.fixture(params=["tokens", "certificates"])
def tenants(request, start_server):
    proof = request.getfixturevalue(request.param)
    with contextlib.ExitStack() as stack:
        if request.param == "tokens":
            channel = stack.enter_context(grpc.insecure_channel(start_server(*proof.flags).address))
            yield [Tenant(channel, proof.metadata(name)) for name in ("alice", "bob")]
        else:
            address = start_server(*proof.mutual_tls_flags).address
            channels = [proof.channel(address, pair) for pair in proof.clients.values()]
            yield [Tenant(stack.enter_context(channel), ()) for channel in channels]


def resident(name, tensor_id):
    return {"name": name, "resident": {"tensor_id": tensor_id}}


def attempts(own_lease, lease, tensor, bound, graph_id, generator):
    """Every field of every method that takes an id."""
    a, b = inline("a", ONES), inline("b", ONES)
    shape = {"data_type": FLOAT32, "dims": ONES.shape}
    calls = [
        {"graph_id": graph_id, "bindings": [a, b]},
        {"bound_plan_id": bound, "bindings": [b]},
        {"graph": subtract("c"), "bindings": [resident("c", tensor), b]},
        {"graph": subtract("c"), "bindings": [inline("c", ONES), b, resident("y", tensor)]},
    ]
    return [
        *(("Execute", call) for call in calls),
        *(("ExecuteStream", {"call": call}) for call in calls),
        ("Bind", {"lease_id": lease, "graph": subtract("c")}),
        ("Bind", {"lease_id": own_lease, "graph_id": graph_id}),
        (
            "Bind",
            {"lease_id": own_lease, "graph": subtract("c"), "bindings": [resident("c", tensor)]},
        ),
        ("Generate", {"bound_plan_id": generator, "prompt": [1], "max_new_tokens": 1}),
        ("Upload", {"create": {"lease_id": lease, **shape}, "chunk": ONES.tobytes()}),
        ("Upload", {"region": {"tensor_id": tensor}, "chunk": ONES.tobytes()}),
        ("Download", {"tensor_id": tensor}),
        ("Allocate", {"lease_id": lease, **shape}),
        ("Release", {"bound_plan_ids": [bound]}),
        ("Release", {"tensor_ids": [tensor]}),
        ("RenewLease", {"lease_id": lease}),
        ("CloseLease", {"lease_id": lease}),
    ]


def bind_language_model(tenant, lease):
    g, weights = counter(cache_tokens=8)
    bindings = []
    for name, weight in weights.items():
        create = {"lease_id": lease, "data_type": FLOAT32, "dims": weight.shape}
        uploaded = tenant.Upload(create=create, chunk=weight.tobytes())
        bindings.append(resident(name, uploaded.tensor.tensor_id))
    fields = {"graph": g.proto, "generation": g.generation, "bindings": bindings}
    return tenant.Bind(lease_id=lease, **fields).bound_plan_id


def failure(tenant, method, fields):
    try:
        reply = getattr(tenant, method)(**fields)
    except grpc.RpcError as error:
        return error.code().value[0], error.details()
    return (reply.error.code, reply.error.message) if method == "ExecuteStream" else (0, "")


def test_anothers_ids_are_as_good_as_unknown_ones(tenants):
    alice, bob = tenants
    lease = alice.OpenLease().lease_id
    create = {"lease_id": lease, "data_type": FLOAT32, "dims": ONES.shape}
    tensor = alice.Upload(create=create, chunk=(7 * ONES).tobytes()).tensor.tensor_id
    graph_id = alice.Compile(graph=subtract()).graph_id
    fixed = [resident("a", tensor)]
    bound = alice.Bind(lease_id=lease, graph_id=graph_id, bindings=fixed).bound_plan_id
    generator = bind_language_model(alice, lease)

    bobs_lease = bob.OpenLease().lease_id
    stolen = attempts(bobs_lease, lease, tensor, bound, graph_id, generator)
    unknown = attempts(bobs_lease, *["0" * 32] * 5)
    for attempt, guess in zip(stolen, unknown, strict=True):
        code, message = failure(bob, *attempt)
        assert code == grpc.StatusCode.NOT_FOUND.value[0], attempt
        assert (code, message) == failure(bob, *guess)
    without_ids = {"Compile", "OpenLease", "GetServerInfo", "GetModel", "LoadModel", "UnloadModel"}
    assert {name for name, _ in stolen} | without_ids == set(proto.KernelService.methods_by_name)

    # Nothing of Alice's has changed, and each attempt was one that its owner can make.
    assert (floats(alice.Execute(bound_plan_id=bound, bindings=[inline("b", ONES)])) == 6).all()
    for attempt in attempts(lease, lease, tensor, bound, graph_id, generator):
        assert failure(alice, *attempt) == (0, ""), attempt
