"""Functions of each element."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from kernelwire import proto
from kernelwire._error import enum_value
from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import BOOL, FLOAT32, FLOAT64, DType, DTypeLike
from kernelwire.builder.core import (
    GraphCore,
    NodeOptions,
    Operand,
    broadcast_shapes,
    integer_type,
    is_weak,
)
from kernelwire.builder.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "not", "and", "or", "xor"})
# The modes that take integers to integers. The others make floats of them.
_EXACT = frozenset({"identity", "neg", "abs", "add", "sub", "mul", "div", "min", "max", "select"})
# So do these, unless an attribute has a fraction.
_WHOLE = frozenset({"floor", "ceil", "round", "relu"})


def _keeps_integers(mode: str, attributes: dict[str, Any]) -> bool:
    numbers = (float(value) for value in attributes.values() if value is not None)
    return mode in _EXACT or (mode in _WHOLE and all(map(float.is_integer, numbers)))


class _Function(Protocol):
    def __call__(self, *inputs: Operand, **options: Unpack[NodeOptions]) -> Tensor: ...


class _Mode:
    """A method for a mode that has no attributes."""

    def __init__(self, mode: str) -> None:
        self._mode = mode

    def __get__(self, graph: PointwiseOps, owner: type) -> _Function:
        return lambda *inputs, **options: graph.pointwise(self._mode, *inputs, **options)


class PointwiseOps(GraphCore):
    def pointwise(self, mode: str, *inputs: Operand, **options: Any) -> Tensor:
        """Applies any PointwiseMode, named in lower case.

        Takes the attributes of the Pointwise message by name, and NodeOptions.
        """
        fields = {"mode": enum_value("POINTWISE_MODE", mode)}
        for attribute in options.keys() & proto.Pointwise.DESCRIPTOR.fields_by_name.keys():
            fields[attribute] = options.pop(attribute)
        conditions = 1 if mode == "select" else 0
        values = self._promote_numbers(inputs[conditions:])
        tensors = [*map(self._operand, inputs[:conditions]), *values]

        dtype: DType | None
        if mode in PREDICATES or (mode in _EXACT and all(t.dtype == BOOL for t in values)):
            dtype = BOOL
        elif not _keeps_integers(mode, fields) or (dtype := integer_type(*values)) is None:
            dtype = self._wide_float_type(*values)
        (result,) = self._add_node(
            "pointwise",
            {**fields, "inputs": tensors},
            {"output": (broadcast_shapes(*(tensor.shape for tensor in tensors)), dtype)},
            NodeOptions(**options),  # type: ignore[typeddict-item]
        )
        if conditions and dtype == self._number_type(0.0, None) and options.get("dtype") is None:
            result._is_weak = is_weak(*values)  # Whatever the type of the condition.
        if all(t._is_scalar for t in tensors) and options.get("dtype") is None:
            result._is_scalar = result._is_weak = True
            result._follows_graph = self._float_type() is None and dtypes.is_wide_float(
                result.dtype
            )
        return result

    def _promote_numbers(self, values: tuple[Operand, ...]) -> list[Tensor]:
        """Gives numbers a type that suits the tensors beside them."""
        types = {value.dtype for value in values if isinstance(value, Tensor)} - {BOOL}
        has_only_integers = all(map(dtypes.is_integer, types))

        def constant_type(value: Operand) -> DType | None:
            number = dtypes.to_python(value)
            if type(number) not in (int, float) or not types:
                return None
            if type(number) is int and has_only_integers:
                return None
            return FLOAT64 if FLOAT64 in (*types, self.dtype) else FLOAT32

        return [self._operand(value, constant_type(value)) for value in values]

    def _divide(self, a: Operand, b: Operand) -> Tensor:
        """The / operator. Unlike the mode "div", it gives integers a float quotient."""
        a, b = self._promote_numbers((a, b))
        if integer_type(a, b) is None:
            return self.pointwise("div", a, b)
        a = self.cast(a, self._number_type(0.0, None))
        a._is_weak = True
        return self.pointwise("div", a, b)

    def cast(self, x: Operand, dtype: DTypeLike, *, name: str = "") -> Tensor:
        """Rounds to nearest even."""
        return self.pointwise("cast", x, dtype=dtype, name=name)

    def relu(
        self,
        x: Tensor,
        *,
        lower: float | None = None,
        upper: float | None = None,
        slope: float | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Gives lower + slope * (x - lower) below `lower`, and at most `upper`."""
        return self.pointwise(
            "relu", x, relu_lower_clip=lower, relu_upper_clip=upper, relu_slope=slope, **options
        )

    def swish(self, x: Tensor, beta: float | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        """x * sigmoid(beta * x)."""
        return self.pointwise("swish", x, swish_beta=beta, **options)

    def elu(self, x: Tensor, alpha: float | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        """alpha * (exp(x) - 1) below zero."""
        return self.pointwise("elu", x, elu_alpha=alpha, **options)

    def softplus(
        self, x: Tensor, beta: float | None = None, **options: Unpack[NodeOptions]
    ) -> Tensor:
        """log(1 + exp(beta * x)) / beta."""
        return self.pointwise("softplus", x, softplus_beta=beta, **options)

    identity = _Mode("identity")
    reciprocal = _Mode("reciprocal")
    floor = _Mode("floor")
    ceil = _Mode("ceil")
    round = _Mode("round")
    exp = _Mode("exp")
    log = _Mode("log")
    sqrt = _Mode("sqrt")
    rsqrt = _Mode("rsqrt")
    sin = _Mode("sin")
    cos = _Mode("cos")
    erf = _Mode("erf")
    tanh = _Mode("tanh")
    sigmoid = _Mode("sigmoid")
    gelu = _Mode("gelu")
    gelu_tanh = _Mode("gelu_tanh")
    minimum = _Mode("min")
    maximum = _Mode("max")
    # Takes a condition, the value if it is true and the value if it is false.
    select = _Mode("select")
