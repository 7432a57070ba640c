"""The node tests of the installed onnx package, without the expanded ones."""

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

DATA = Path(onnx.__file__).parent / "backend/test/data/node"


class Case(NamedTuple):
    name: str
    op: str
    load: object  # Gives the model, its inputs and its outputs.


def node_cases(ops):
    """The cases that are a single node of one of these ops, on tensors."""
    cases = _read() if DATA.is_dir() else _generate(ops)
    return [
        Case(name.removeprefix("test_"), model.graph.node[0].op_type, load)
        for name, model, load in cases
        if "_expanded" not in name
        and len(model.graph.node) == 1
        and model.graph.node[0].op_type in ops
        and model.graph.node[0].domain == ""
        and all(v.type.HasField("tensor_type") for v in [*model.graph.input, *model.graph.output])
    ]


def _read():
    def load(folder, model):
        def tensors(kind, count):
            paths = [folder / f"test_data_set_0/{kind}_{index}.pb" for index in range(count)]
            return [_array(onnx.load_tensor(path)) for path in paths]

        graph = model.graph
        return model, tensors("input", len(graph.input)), tensors("output", len(graph.output))

    for folder in sorted(DATA.iterdir()):
        if "_expanded" not in folder.name:
            model = onnx.load(folder / "model.onnx")
            yield folder.name, model, functools.partial(load, folder, model)


def _generate(ops):
    """From 1.23 on, onnx has only the generators. Each runs when it is imported, seeded."""
    from onnx.backend.test.case import node

    def load(case):
        return case.model, *([_array(each) for each in side] for side in case.data_sets[0])

    wanted = {op.lower() for op in ops}
    for module in pkgutil.iter_modules(node.__path__):
        if module.name.replace("_", "") in wanted:
            importlib.import_module(f"{node.__name__}.{module.name}")
    return [(case.name, case.model, functools.partial(load, case)) for case in node._NodeTestCases]


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value
