"""Compile, Bind, Execute and ExecuteStream, on good and bad requests."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelwire as kw
from kernelwire import proto
from support.wire import execute, floats, inline, pointwise, refused, subtract, view

A = np.arange(8, dtype=np.float32).reshape(2, 4)
B = np.ones((2, 4), np.float32)


def test_a_graph_runs_inline_by_id_and_bound(client):
    compiled = client.rpc.Compile(proto.CompileRequest(graph=subtract()))
    assert [tensor.name for tensor in compiled.inputs] == ["a", "b"]
    assert compiled.outputs[0].dims == [8, 4]
    assert compiled.explanation.steps[0].kernel

    by_graph = execute(client, inline("a", A), inline("b", B), graph=subtract())
    assert by_graph.graph_id == compiled.graph_id
    by_id = execute(client, inline("a", A), inline("b", B), graph_id=compiled.graph_id)
    b = client.upload(B)
    bind = proto.BindRequest(
        lease_id=client.lease_id, graph_id=compiled.graph_id, bindings=[view("b", b)]
    )
    bound = execute(client, inline("a", A), bound_plan_id=client.rpc.Bind(bind).bound_plan_id)
    for response in (by_graph, by_id, bound):
        assert response.cache_hit
        assert (response.outputs[0].name, response.outputs[0].uid) == ("y", 2)
        assert_array_equal(floats(response), A - B)


def test_data_without_dims_takes_the_sizes_of_the_rest_of_the_call(client):
    a, b = ({"uid": uid, "data": {"raw": x.tobytes()}} for uid, x in enumerate((A, B)))
    assert_array_equal(floats(execute(client, a, inline("b", B), graph=subtract())), A - B)
    assert_array_equal(floats(execute(client, a, b, graph=subtract(), dim_sizes={"n": 2})), A - B)
    with refused("INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "dim_sizes"):
        execute(client, a, b, graph=subtract())


def test_a_named_size_may_be_zero(client):
    empty = client.upload(A[:0])
    response = execute(client, inline("a", A[:0]), view("b", empty), graph=subtract())
    assert floats(response).shape == (0, 4)


def test_numbers_are_row_major_whatever_the_strides(client):
    x = {"name": "x", "dims": [2, 3], "strides": [1, 2]}
    graph = pointwise("NEG", [x, {"name": "y", "dims": [2, 3], "strides": [1, 5]}])
    x = {"name": "x", "data": {"numbers": range(6)}}
    response = execute(client, x, graph=graph, outputs_as_numbers=True)
    assert response.outputs[0].data.numbers == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize(
    ("type_name", "good", "bad"),
    [
        ("INT8", -128, 128),
        ("UINT8", 255, -1),
        ("INT32", 7, 0.5),
        ("INT32", 0, np.nan),
        ("INT64", -(2.0**63), 2.0**63),
        ("INT4", -8, 8),
        ("BOOL", 1, 2),
    ],
)
def test_numbers_must_fit_an_integer_type(client, type_name, good, bad):
    data_type = getattr(proto, f"DATA_TYPE_{type_name}")
    graph = pointwise("CAST", [{"name": "x", "dims": [2], "data_type": data_type}, {"name": "y"}])
    response = execute(client, {"name": "x", "data": {"numbers": [0, good]}}, graph=graph)
    assert_array_equal(floats(response), [0, good])
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "bindings[0].data.numbers[1]"):
        execute(client, {"name": "x", "data": {"numbers": [0, bad]}}, graph=graph)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_int64_output_is_refused_as_numbers_rather_than_rounded(client, sign):
    x, y = ({"name": name, "dims": [2], "data_type": proto.DATA_TYPE_INT64} for name in "xy")

    def copy(value, **options):
        binding = {"name": "x", "data": {"raw": np.int64([1, value]).tobytes()}}
        return execute(client, binding, graph=pointwise("CAST", [x, y]), **options).outputs[0].data

    safe, unsafe = sign * 2**53, sign * (2**53 + 1)
    assert copy(safe, outputs_as_numbers=True).numbers == [1, safe]
    assert copy(unsafe).raw == np.int64([1, unsafe]).tobytes()
    with pytest.raises(kw.Error, match=f'"y" holds {unsafe}.* unset outputs_as_numbers'):
        copy(unsafe, outputs_as_numbers=True)


def test_scalars_are_constant_default_or_given(client):
    def run(*bindings, **scalar):
        graph = pointwise("MUL", [{"name": "x", "dims": [4]}, {"name": "s", **scalar}, {}])
        return floats(execute(client, inline("x", B[0]), *bindings, graph=graph))[0]

    two, three = {"float32": 2}, {"name": "s", "scalar": {"int64": 3}}
    assert run(value=two) == 2
    assert run(value=two, is_runtime_value=True) == 2
    assert run(three, value=two, is_runtime_value=True) == 3
    assert run(three, is_runtime_value=True) == 3
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings", match='"s" is missing'):
        run(is_runtime_value=True)
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[1]", match="constant"):
        run(three, value=two)
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", "bindings[1].scalar"):
        run({"name": "s", "scalar": {"int8": 300}}, is_runtime_value=True)
    with refused("INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "bindings[1].scalar"):
        run({"name": "s", "scalar": {}}, is_runtime_value=True)


def test_stride_gaps_never_show_an_earlier_calls_bytes(client):
    dirty = pointwise("NEG", [{"name": "x", "dims": [4096]}, {}])
    execute(client, inline("x", np.full(4096, 7)), graph=dirty)
    gaps = pointwise("NEG", [{"name": "x", "dims": [4]}, {"dims": [4], "strides": [100]}])
    raw = execute(client, inline("x", B[0]), graph=gaps).outputs[0].data.raw
    expected = np.zeros(301, np.float32)
    expected[::100] = -1
    assert_array_equal(np.frombuffer(raw, np.float32), expected)


def test_views_read_and_write_parts_of_one_tensor(client):
    tensor = client.upload(np.concatenate([A, B, B]))
    parts = [view(name, tensor, dims=[2, 4], offset=8 * i) for i, name in enumerate("aby")]
    assert not execute(client, *parts, graph=subtract()).outputs
    assert_array_equal(tensor.numpy(), np.concatenate([A, B, A - B]))


def test_the_stride_of_a_dimension_of_size_one_does_not_matter(client):
    a = client.upload(A)
    row = view("a", a, dims=[1, 4], strides=[999, 1], offset=4)
    response = execute(client, row, inline("b", B[:1]), graph=subtract())
    assert_array_equal(floats(response), A[1:] - 1)


def data(**fields):
    return {"name": "b", "data": {"dims": [2, 4], **fields}}


def resident(name="b", **fields):
    return {"name": name, "resident": {"dims": [2, 4], **fields}}


# Each follows a good binding of "a" to the first half of a resident [4, 4].
BAD_BINDINGS = [
    ({"name": "c", "data": {}}, "TENSOR_NOT_FOUND", ".name"),
    ({"uid": 9, "data": {}}, "TENSOR_NOT_FOUND", ".uid"),
    ({"data": {}}, "ATTRIBUTE_NOT_SET", ".name"),
    ({"name": "b"}, "ATTRIBUTE_NOT_SET", ".source"),
    (inline("a", A), "INVALID_BINDING", ""),
    (inline("y", A), "INVALID_BINDING", ""),
    ({"name": "b", "scalar": {"float32": 1}}, "INVALID_BINDING", ".scalar"),
    (data(data_type=proto.DATA_TYPE_INT32), "TYPE_MISMATCH", ".data.data_type"),
    (data(data_type=99), "TYPE_MISMATCH", ".data.data_type"),
    (data(dims=[3, 4]), "SHAPE_MISMATCH", ".data.dims"),
    (data(dims=[-2, 4]), "SHAPE_MISMATCH", ".data.dims"),
    (data(dims=[1] * 20), "SHAPE_MISMATCH", ".data.dims"),
    (data(raw=bytes(31)), "SHAPE_MISMATCH", ".data.raw"),
    (data(numbers=[1]), "SHAPE_MISMATCH", ".data.numbers"),
    (data(numbers=range(8), raw=bytes(32)), "INVALID_VALUE", ".data"),
    (resident(dims=[]), "SHAPE_MISMATCH", ".resident.dims"),
    (resident(strides=[1]), "INVALID_VALUE", ".resident.strides"),
    (resident(strides=[1, 2]), "INVALID_BINDING", ".resident.strides"),
    (resident(strides=[2**62, 1]), "INVALID_BINDING", ".resident.strides"),
    (resident(offset=12), "INVALID_BINDING", ".resident.offset"),
    (resident(offset=-4), "INVALID_BINDING", ".resident.offset"),
    (resident(offset=2**63 - 4), "INVALID_BINDING", ".resident.offset"),
    (resident(offset=1), "INVALID_BINDING", ".resident.offset"),
    (resident("y", offset=4), "INVALID_BINDING", ".resident"),
]


@pytest.mark.parametrize(("binding", "reason", "field"), BAD_BINDINGS)
def test_a_bad_binding_is_refused_and_harms_nothing(client, binding, reason, field):
    contents = np.concatenate([A, B])
    tensor = client.upload(contents)
    binding = proto.Binding(**binding)
    if binding.HasField("resident"):
        binding.resident.tensor_id = tensor.id
    with refused("INVALID_ARGUMENT", reason, f"bindings[1]{field}") as caught:
        execute(client, view("a", tensor, dims=[2, 4]), binding, graph=subtract())
    assert not caught.value.run_began
    assert_array_equal(tensor.numpy(), contents)


def test_a_resident_tensor_of_another_type_is_refused(client):
    b = client.upload(B.astype(np.int32))
    with refused("INVALID_ARGUMENT", "TYPE_MISMATCH", "bindings[1].resident.tensor_id"):
        execute(client, inline("a", A), view("b", b), graph=subtract())


def test_an_updated_tensor_must_be_resident(client):
    g = kw.Graph(np.float32)
    cache, values = g.input("cache", [1, 2, 1, 4]), g.input("values", [1, 1, 1, 4])
    g.output("y", -g.cache_append(cache, values, g.input("at", [1], dtype=np.int32)))
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[0]", match="updated in place"):
        execute(client, inline("cache", A.reshape(1, 2, 1, 4)), graph=g.proto)


def test_a_call_needs_a_plan_that_the_server_knows(client):
    with refused("INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "plan"):
        execute(client)
    with refused("INVALID_ARGUMENT", "ATTRIBUTE_NOT_SET", "graph"):
        client.rpc.Compile(proto.CompileRequest())
    with refused("NOT_FOUND", "GRAPH_NOT_FOUND", "graph_id"):
        execute(client, graph_id="0" * 64)
    with refused("NOT_FOUND", "BOUND_PLAN_NOT_FOUND", "bound_plan_id"):
        execute(client, bound_plan_id="bound-0")
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", 'dim_sizes["m"]'):
        client.rpc.Compile(proto.CompileRequest(graph=subtract(), dim_sizes={"m": 1}))


def test_a_bad_index_fails_its_call_and_not_the_next(client):
    g = kw.Graph(np.float32)
    g.output("y", g.gather(g.input("a", [2, 4]), g.input("i", [1], dtype=np.int32), axis=0))
    plan = client.compile(g)
    with pytest.raises(kw.Error) as caught:
        plan(a=A, i=np.int32([2]))
    assert (caught.value.reason, caught.value.run_began) == ("INDEX_OUT_OF_RANGE", True)
    assert_array_equal(plan(a=A, i=np.int32([1]))["y"], A[1:])


def test_a_bound_plan_guards_its_tensors_and_dies_with_them(client):
    def bind(*bindings):
        request = proto.BindRequest(lease_id=client.lease_id, graph=subtract(), bindings=bindings)
        return client.rpc.Bind(request).bound_plan_id

    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[0]", match="only resident"):
        bind(inline("b", B))
    b = client.upload(B)
    bound = bind(view("b", b))
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[0]", match="already fixed"):
        execute(client, inline("b", B), bound_plan_id=bound)
    with refused("INVALID_ARGUMENT", "SHAPE_MISMATCH", "bindings[0].data.dims"):
        execute(client, inline("a", A[:1]), bound_plan_id=bound)
    with refused("INVALID_ARGUMENT", "INVALID_BINDING", "bindings[0].resident", match="overlaps"):
        execute(client, view("y", b), bound_plan_id=bound)

    b.release()
    with refused("FAILED_PRECONDITION", "BOUND_PLAN_INVALIDATED", "bound_plan_id"):
        execute(client, inline("a", A), bound_plan_id=bound)
    client.rpc.Release(proto.ReleaseRequest(bound_plan_ids=[bound]))
    with refused("NOT_FOUND", "BOUND_PLAN_NOT_FOUND", "bound_plan_id"):
        execute(client, inline("a", A), bound_plan_id=bound)


def test_a_stream_takes_effect_in_order_and_outlives_failed_calls(client):
    tensors = [client.allocate([2, 4], np.float32) for _ in range(2)]

    def count_down(turn, **fields):
        source, target = tensors[turn % 2], tensors[1 - turn % 2]
        bindings = [view("a", source), inline("b", B), view("y", target)]
        call = {"graph": subtract(), "bindings": bindings}
        return proto.ExecuteStreamRequest(call=call, **fields)

    requests = [count_down(turn) for turn in range(150)]
    requests += [proto.ExecuteStreamRequest(), count_down(150, depends_on_previous=True)]
    requests += [count_down(turn, depends_on_previous=turn > 150) for turn in range(150, 200)]
    replies = list(client.rpc.ExecuteStream(iter(requests)))

    outcomes = [reply.error.faults[0].reason if reply.error.code else "" for reply in replies]
    assert outcomes == [""] * 150 + ["ATTRIBUTE_NOT_SET", "PREVIOUS_CALL_FAILED"] + [""] * 50
    assert_array_equal(tensors[0].numpy(), -200 * B)


def test_an_unknown_type_is_given_by_its_number(client):
    field = "bindings[0].data.data_type"
    with refused("INVALID_ARGUMENT", "TYPE_MISMATCH", field, match="the unknown type 99$"):
        execute(client, {"name": "a", "data": {"data_type": 99}}, graph=subtract())


def test_too_many_strides_are_counted_and_not_repeated(client):
    binding = view("a", client.upload(A), strides=[1] * 10_000)
    field = "bindings[0].resident.strides"
    with refused("INVALID_ARGUMENT", "INVALID_VALUE", field, match="has 10000 strides"):
        execute(client, binding, graph=subtract())
