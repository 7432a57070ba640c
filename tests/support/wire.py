"""Wire messages written as dicts, so that tests can send what no client would."""

import contextlib
import time

import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto

FLOAT32 = proto.DATA_TYPE_FLOAT32


def pointwise(mode, tensors, data_type=FLOAT32):
    """A graph of one node, whose last tensor is the output."""
    uids = range(len(tensors))
    mode = getattr(proto, f"POINTWISE_MODE_{mode}")
    return proto.Graph(
        io_data_type=data_type,
        compute_data_type=FLOAT32,
        tensors=[{"uid": uid, **tensor} for uid, tensor in zip(uids, tensors, strict=True)],
        nodes=[{"pointwise": {"mode": mode, "inputs": uids[:-1], "output": uids[-1]}}],
    )


def subtract(a="a", b="b"):
    """y = a - b over [n, 4], for n up to 8."""
    shape = {"dims": [8, 4], "dim_names": ["n", ""]}
    return pointwise("SUB", [{"name": a, **shape}, {"name": b, **shape}, {"name": "y"}])


def inline(name, array):
    array = np.asarray(array, np.float32)
    return {"name": name, "data": {"dims": array.shape, "raw": array.tobytes()}}


def view(name, tensor, **fields):
    return {"name": name, "resident": {"tensor_id": tensor.id, **fields}}


def execute(client, *bindings, **fields):
    return client.rpc.Execute(proto.ExecuteRequest(bindings=bindings, **fields))


def floats(response):
    data = response.outputs[0].data
    return np.frombuffer(data.raw, np.float32).reshape(data.dims)


@contextlib.contextmanager
def refused(code, reason, field="", match=None):
    with pytest.raises(kw.Error, match=match) as caught:
        yield caught
    error = caught.value
    assert (error.code.name, error.reason, error.faults[0].field) == (code, reason, field), error


def wait_until(condition):
    """Only pytest's own timeout ends the wait."""
    while not condition():
        time.sleep(0.01)
