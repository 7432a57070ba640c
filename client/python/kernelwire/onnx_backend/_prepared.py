"""A converted model, compiled and with its weights on the server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict

from kernelwire._client.client import Client
from kernelwire._client.plan import BoundPlan, Plan
from kernelwire._error import invalid
from kernelwire._execution.explanation import Explanation
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors import dtypes
from kernelwire._tensors.dim import Dim, evaluate, solve
from kernelwire._tensors.dtypes import Array
from kernelwire._tensors.resident import ResidentTensor
from kernelwire.onnx_backend._importer import Importer
from kernelwire.onnx_backend._inputs import by_name
from kernelwire.onnx_backend._value import Value


class PreparedModel(BackendRep):
    """Thread-safe. Releasing it, or dropping it, frees its weights."""

    def __init__(self, model: Importer, client: Client, owns_client: bool) -> None:
        self._inputs = {name: (value.shape, value.dtype) for name, value in model.inputs.items()}
        self._outputs = [_Output(value) for _, value in model.outputs]
        self._size_scalars = {t.uid: size for size, t in model.target.size_scalars.items()}
        self._assumptions = sorted(model.target.assumptions, key=str)
        self._quotients = model.target.quotients
        self._own_client = client if owns_client else None
        self.input_names = list(model.inputs)
        self.output_names = [name for name, _ in model.outputs]
        self._result_type = namedtupledict("Outputs", self.output_names)
        # None if every output was folded.
        self.plan: Plan | None = None
        self._bound: BoundPlan | None = None
        self._joined: dict[int, ResidentTensor] = {}
        if any(output.data is None for output in self._outputs):
            self.plan = client.compile(model.target.graph)
            for uid, weight in model.target.weights.items():
                if isinstance(weight, LazyWeight):
                    self._joined[uid] = client.upload(weight.load())
            self._bound = self.plan.bind(model.target.weights | self._joined)

    def run(self, inputs: Any, *, timeout: float | None = None) -> tuple[Any, ...]:  # type: ignore[override]
        """Takes the inputs by name or in order. The result can be indexed either way too."""
        arrays = {
            name: self._as_input(name, value)
            for name, value in by_name(inputs, self.input_names).items()
        }
        sizes = self._solve_sizes(arrays)
        quotients = self._quotients.evaluate(sizes)
        for margin in self._assumptions:
            if margin.evaluate(sizes | quotients) < 0:
                raise invalid(f"the model needs {margin} >= 0, but the sizes are {sizes}")
        sizes |= quotients
        computed: Mapping[int, Array] = {}
        if self._bound is not None:
            scalars = {uid: size.evaluate(sizes) for uid, size in self._size_scalars.items()}
            fed = {name: array for name, array in arrays.items() if 0 not in self._inputs[name][0]}
            computed = self._bound.run({**fed, **scalars}, dim_sizes=quotients, timeout=timeout)
        return self._result_type(*(output.array(computed, sizes) for output in self._outputs))

    def explain(self, **dim_sizes: int) -> Explanation:
        """What runs at these sizes of named dimensions. The others are at their maxima."""
        if self.plan is None:
            return Explanation([], 0)
        return self.plan.explain(**dim_sizes | self._quotients.evaluate(dim_sizes))

    def release(self) -> None:
        if self._bound is not None:
            self._bound.release()
        for weight in self._joined.values():
            weight.release()
        if self._own_client is not None:
            self._own_client.close()

    def __enter__(self) -> PreparedModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _as_input(self, name: str, value: Any) -> Array | ResidentTensor:
        _, dtype = self._inputs[name]
        array = value if isinstance(value, ResidentTensor) else dtypes.as_array(value, dtype)
        if array.dtype != dtype:
            raise invalid(f"input {name!r} is {array.dtype}; expected {dtype}", "TYPE_MISMATCH")
        return array

    def _solve_sizes(self, arrays: Mapping[str, Array | ResidentTensor]) -> dict[str, int]:
        declared = {name: shape or (1,) for name, (shape, _) in self._inputs.items()}
        pairs = [
            p for name, a in arrays.items() for p in zip(declared[name], a.shape, strict=False)
        ]
        sizes = solve(pairs, {})
        for name, array in arrays.items():
            dims = [size for size in declared[name] if isinstance(size, Dim)]
            is_settled = all(dim.maxima.keys() <= sizes.keys() for dim in dims)
            if not is_settled or array.shape != tuple(evaluate(n, sizes) for n in declared[name]):
                shapes = f"{list(array.shape)}; expected {list(declared[name])}"
                raise invalid(f"input {name!r} is {shapes}, with {sizes}", "SHAPE_MISMATCH")
            for dim, maximum in (item for each in dims for item in each.maxima.items()):
                if sizes[dim] > maximum:
                    raise invalid(f"{dim} is {sizes[dim]}, above its max_dims of {maximum}")
        return sizes


class _Output:
    """Keeps what a call needs of a value, and not the weights that the value leads to."""

    def __init__(self, value: Value) -> None:
        self.data = value.data
        self._uid = value.tensor.uid if value.data is None else 0
        self._shape, self._dtype = value.shape, value.dtype

    def array(self, computed: Mapping[int, Array], sizes: Mapping[str, int]) -> Array:
        elements: Any = computed[self._uid] if self.data is None else self.data.copy()
        if elements.dtype == object:
            elements = [evaluate(size, sizes) for size in elements.flat]
        return np.asarray(elements, self._dtype).reshape([evaluate(n, sizes) for n in self._shape])
