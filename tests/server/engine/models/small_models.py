"""Models that are small enough to check by eye, and what they compute."""

import numpy as np

import kernelwire as kw
from kernelwire import proto

TABLE = np.arange(1, 25, dtype=np.float32).reshape(8, 3)
EMBEDDER_BATCHING = {"padded_dims": ["seq"], "length_inputs": {"lengths": "seq"}}


def embedder():
    """Gives the vectors of tokens in "table", and the scaled sum of each row's first few."""
    g = kw.Graph(batch_dim="batch")
    batch, seq = g.dim("batch", 16), g.dim("seq", 40)
    tokens, lengths = g.input("tokens", [batch, seq], "int32"), g.input("lengths", [batch], "int32")
    vectors = g.gather(g.input("table", TABLE.shape), tokens, name="look_up")
    kept = g.select((g.iota(seq) < lengths[:, None])[..., None], vectors, 0.0)
    g.output("sums", g.reduce("sum", kept, 1) * g.scalar("scale", 1.0))
    g.output("vectors", vectors)
    return g


def save_embedder(client, folder):
    client.compile(embedder()).save(folder, {"table": TABLE}, **EMBEDDER_BATCHING)


def embedded(tokens, lengths, scale=1.0):
    vectors = TABLE[np.asarray(tokens)]
    is_kept = np.arange(vectors.shape[1]) < np.asarray(lengths)[:, None]
    return {"sums": scale * (vectors * is_kept[..., None]).sum(1), "vectors": vectors}


def model_call(model, inputs, **fields):
    """An ExecuteRequest with arrays as raw data."""
    request = proto.ExecuteRequest(model=model, **fields)
    for name, array in inputs.items():
        request.bindings.add(name=name, data={"dims": array.shape, "raw": array.tobytes()})
    return request


def float_outputs(response):
    return {
        each.name: np.frombuffer(each.data.raw, np.float32).reshape(each.data.dims)
        for each in response.outputs
    }
