"""The work of a call grows with the number of its bindings, and no faster."""

import numpy as np

import kernelwire as kw
from kernelwire._execution.graph_io import IoTensor


def test_no_binding_is_compared_with_every_other(client, monkeypatch):
    count, comparisons = 300, []
    g = kw.Graph(np.float32)
    for index in range(count):
        g.output(f"y{index}", -g.input(f"x{index}", [1]))
    monkeypatch.setattr(IoTensor, "__eq__", lambda a, b: comparisons.append(a) or a is b)

    outputs = client.compile(g)({f"x{index}": [index] for index in range(count)})
    assert [outputs[f"y{index}"].item() for index in range(count)] == list(range(0, -count, -1))
    assert len(comparisons) < 10 * count
