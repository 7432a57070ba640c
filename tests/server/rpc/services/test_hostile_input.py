"""The kinds of input that have crashed other inference servers. Each is refused, or is harmless."""

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire import proto
from support.wire import FLOAT32, execute, inline, refused, subtract, view

ROWS = np.ones((2, 4), np.float32)
HUGE = 2**62


def compile_text(client, text):
    graph = proto.Graph(io_data_type=FLOAT32, compute_data_type=FLOAT32)
    text_format.Merge(text + " tensors {uid: 9}", graph)
    return client.rpc.Compile(proto.CompileRequest(graph=graph))


def one_node(node, *tensors):
    """Its inputs are uids 1, 2, ..., and its output is 9."""
    inputs = (f"tensors {{uid: {uid} {fields}}}" for uid, fields in enumerate(tensors, 1))
    return f"nodes {{{node}}} {' '.join(inputs)}"


SOFTMAX = "softmax {x: 1 y: 9}"
ATTENTION = "attention {q: 1 k: 2 v: 2 o: 9}"


@pytest.mark.parametrize(
    ("graph", "field"),
    [
        # Products that wrap to 0, or to something small.
        (one_node(SOFTMAX, f"dims: [{2**32}, {2**32}]"), "tensors[0].dims"),
        (one_node(SOFTMAX, f"dims: [4, {HUGE + 1}]"), "tensors[0].dims"),
        (one_node(SOFTMAX, f"dims: [257, 4] strides: [{2**56}, 1]"), "tensors[0].strides"),
        (
            one_node(SOFTMAX, f"dims: [4, 4] dim_names: ['n', 'n+{HUGE}*n']"),
            "tensors[0].dims",
        ),
        # Only the result is too large.
        (
            one_node("matmul {a: 1 b: 2 c: 9}", f"dims: [{2**32}, 1]", f"dims: [1, {2**32}]"),
            "tensors[2].dims",
        ),
        (
            one_node(f"concatenate {{inputs: {[1] * 256} output: 9}}", f"dims: {2**56}"),
            "tensors[1].dims",
        ),
        (
            one_node(f"slice {{input: 1 output: 9 ranges {{begin: {-(2**63)}}}}}", "dims: 4"),
            "nodes[0].slice.ranges[0].begin",
        ),
    ],
    ids=range(7),
)
def test_a_size_that_overflows_is_refused_in_a_graph(client, graph, field):
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", field):
        compile_text(client, graph)


def test_a_size_that_overflows_is_refused_in_a_call(client):
    resident = client.upload(ROWS)
    a = inline("a", ROWS)
    with refused("INVALID_ARGUMENT", "SHAPE_MISMATCH", "bindings[1].data.dims"):
        execute(client, a, {"name": "b", "data": {"dims": [HUGE + 2, 4]}}, graph=subtract())
    for offset in (HUGE, 2**63 - 4, -4):
        with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[1].resident.offset"):
            execute(client, a, view("b", resident, offset=offset), graph=subtract())
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "size_bytes"):
        past = proto.DownloadRequest(tensor_id=resident.id, offset_bytes=8, size_bytes=2**63 - 1)
        list(client.rpc.Download(past))


@pytest.mark.parametrize(
    ("graph", "field"),
    [
        (one_node(ATTENTION, "dims: [1, 1, 4, 8]", "dims: [1, 1, 0, 8]"), "tensors[1].dims[2]"),
        (
            one_node("slice {input: 1 output: 9 ranges {step: 0}}", "dims: 4"),
            "nodes[0].slice.ranges[0].step",
        ),
        (
            one_node("reshape {input: 1 output: 9 dims: [-1, 0]}", "dims: 4"),
            "nodes[0].reshape.dims",
        ),
        (
            one_node(
                SOFTMAX,
                "dims: [4, 4] ragged_offset_uid: 2 ragged_offset_multiplier: 0",
                "dims: 2 data_type: DATA_TYPE_INT32",
            ),
            "tensors[0].ragged_offset_multiplier",
        ),
        (one_node(SOFTMAX, "dims: 4 alignment: 0"), "tensors[0].alignment"),
    ],
    ids=["heads", "step", "reshape", "multiplier", "alignment"],
)
def test_an_attribute_that_divides_cannot_be_zero(client, graph, field):
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", field):
        compile_text(client, graph)


def test_a_page_size_cannot_become_zero_in_a_call(client):
    graph = kw.Graph(np.float32)
    pool = graph.input("pool", [2, graph.dim("page_size", 8), 1, 4])
    table, lengths = graph.input("table", [1, 2], "int32"), graph.input("lengths", [1], "int32")
    q = graph.input("q", [1, 1, 1, 4])
    graph.output("o", graph.attention(q, pool, pool, page_table=table, kv_lens=lengths))
    with pytest.raises(kw.Error, match="page size"):
        client.compile(graph)(
            q=np.ones((1, 1, 1, 4), np.float32),
            pool=np.ones((2, 0, 1, 4), np.float32),
            table=np.zeros((1, 2), np.int32),
            lengths=np.ones(1, np.int32),
        )


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division_never_traps(client, dtype):
    least = np.iinfo(dtype).min
    graph = kw.Graph(dtype)
    graph.output("y", graph.pointwise("div", graph.input("a", [3]), graph.input("b", [3])))
    y = client.compile(graph)(a=np.array([7, least, 7], dtype), b=np.array([0, -1, 2], dtype))["y"]
    assert_array_equal(y, [0, least, 3])


def test_nesting_is_bounded(client, server):
    deep = "(" * 100_000 + "n" + ")" * 100_000
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "tensors[0].dim_names[0]"):
        compile_text(client, one_node(SOFTMAX, f"dims: 4 dim_names: '{deep}'"))

    # No message of ours holds one of its own kind, but the groups of an unknown field can.
    groups = b"\x7b" * 500_000 + b"\x7c" * 500_000
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{proto.KernelService.full_name}/Compile")(groups)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def enum_fields(descriptor):
    """The path to each enum in a message, as a list of fields."""
    for field in descriptor.fields:
        if field.enum_type:
            yield [field]
        elif field.message_type:
            yield from ([field, *rest] for rest in enum_fields(field.message_type))


@pytest.mark.parametrize("number", [-1, 257, 2**31 - 1])
def test_no_enum_of_a_graph_can_be_out_of_range(client, number):
    paths = list(enum_fields(proto.Graph.DESCRIPTOR))
    assert len(paths) >= 9
    for path in paths:
        value = number
        for field in reversed(path):
            value = {field.name: [value] if field.is_repeated else value}
        spelled = ".".join(field.name + "[0]" * field.is_repeated for field in path)
        with refused("INVALID_ARGUMENT", "INVALID_VALUE", spelled):
            client.rpc.Compile(proto.CompileRequest(graph=value))


@pytest.mark.parametrize("text", ["0x7f0000001000", "139637976731648", "../weights", "/", "a\0b"])
def test_an_id_is_never_taken_for_an_address_or_a_path(client, text):
    bindings = inline("a", ROWS), {"name": "b", "resident": {"tensor_id": text}}
    calls = [
        lambda: execute(client, *bindings, graph=subtract()),
        lambda: execute(client, graph_id=text),
        lambda: execute(client, bound_plan_id=text),
        lambda: execute(client, model=text),
        lambda: list(client.rpc.Download(proto.DownloadRequest(tensor_id=text))),
        lambda: client.rpc.RenewLease(proto.RenewLeaseRequest(lease_id=text)),
    ]
    for call in calls:
        with pytest.raises(kw.Error) as caught:
            call()
        assert caught.value.code == grpc.StatusCode.NOT_FOUND
