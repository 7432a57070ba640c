"""Fresh seeds for sampling and dropout. A server takes 0 for a seed that a node lacks."""

from __future__ import annotations

import copy
import itertools

from kernelwire import proto

# The server draws a scalar with such a name in every call, and lists it in no signature.
_NAME_PREFIX = "kernelwire.fresh_seed."
# Far from the uids that people write, so that no seed covers up a mistyped one.
_FIRST_UID = 1 << 52


def with_seed_scalars(graph: proto.Graph) -> proto.Graph:
    """A copy in which each node that draws numbers and has no seed gets a run-time one."""
    graph = copy.deepcopy(graph)
    taken = {tensor.uid for tensor in graph.tensors}
    uids = (uid for uid in itertools.count(_FIRST_UID) if uid not in taken)

    def add_seed() -> int:
        uid, zero = next(uids), proto.Scalar(int64=0)
        name = f"{_NAME_PREFIX}{uid - _FIRST_UID}"
        graph.tensors.add(uid=uid, name=name, value=zero, is_runtime_value=True)
        return uid

    for node in graph.nodes:
        sample, attention = node.sample, node.attention
        if sample.HasField("temperature") and not sample.HasField("seed"):
            sample.seed = add_seed()
        if attention.training and attention.dropout and not attention.HasField("dropout_seed"):
            attention.dropout_seed = add_seed()
    return graph
