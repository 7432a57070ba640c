"""A graph's tensors and nodes, on which each family of ops builds."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, cast

import numpy as np

from kernelwire import proto
from kernelwire._error import invalid
from kernelwire._execution.graph_io import DEFAULT_ALIGNMENT, alignment_of
from kernelwire._tensors import dtypes
from kernelwire._tensors.dim import Dim, Shape, Size, SizeLike, maximum_of, parse
from kernelwire._tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType, DTypeLike
from kernelwire._tensors.layout import dense_strides, is_contiguous
from kernelwire._tensors.resident import Resident
from kernelwire.builder import files
from kernelwire.builder.tensor import Tensor

if TYPE_CHECKING:
    from typing_extensions import Self

    from kernelwire.builder import Graph

# A number becomes a constant.
Operand: TypeAlias = Tensor | dtypes.Number
# A node's output: its shape, and its type, or None for the graph's.
Result: TypeAlias = tuple[Sequence[Size], DType | None]


class NodeOptions(TypedDict, total=False):
    """What every op takes."""

    dtype: DTypeLike  # Of the first result.
    compute: DTypeLike
    name: str  # Shown in errors and explanations.


class GraphCore:
    def __init__(
        self,
        dtype: DTypeLike = "float32",
        *,
        intermediate: DTypeLike = None,
        compute: DTypeLike = None,
        allow_tf32: bool = False,
        batch_dim: str = "",
        name: str = "",
    ) -> None:
        """Starts an empty graph.

        Args:
            dtype: Of inputs and outputs that name none.
            intermediate: Of the tensors between nodes. It defaults to `dtype`.
            compute: What nodes compute in. It defaults to float32, or float64 for float64.
            allow_tf32: Lets float32 matmuls round their inputs to TF32.
            batch_dim: Names the dimension whose rows are independent of each other.
            name: For people.
        """
        self.dtype = dtypes.as_dtype(dtype)
        self._intermediate = self.dtype if intermediate is None else dtypes.as_dtype(intermediate)
        if compute is None:
            compute = FLOAT64 if self.dtype == FLOAT64 else FLOAT32
        # The message being built. Edit it for anything that the builder has no words for.
        self.proto = proto.Graph(
            name=name,
            io_data_type=dtypes.TO_WIRE[self.dtype],
            intermediate_data_type=dtypes.TO_WIRE[self._intermediate],
            compute_data_type=dtypes.TO_WIRE[dtypes.as_dtype(compute)],
            allow_tf32=bool(allow_tf32),
            batch_dim_name=batch_dim,
        )
        self._maxima: dict[str, int] = {}
        # The names whose maxima the server can read from some tensor's dims.
        self._declared_names: set[str] = set()
        self._last_uid = 0
        # The tensors whose type can still change: results of arithmetic that nothing reads yet.
        self._retypable: set[int] = set()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a graph file: Protobuf JSON, text or binary."""
        message = files.read(path)
        graph = cls(
            dtypes.FROM_WIRE.get(message.io_data_type, FLOAT32),
            intermediate=dtypes.FROM_WIRE.get(message.intermediate_data_type),
        )
        graph.proto = message
        graph._last_uid = max((tensor.uid for tensor in message.tensors), default=0)
        return graph

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON, or text for a .txtpb path, or binary for a .binpb path."""
        files.write(self.proto, path)

    def dim(self, name: str, maximum: int) -> Dim:
        """Declares a dimension whose size each call sets. Shapes may then name it in strings."""
        dim = Dim(name, maximum)
        self._size(dim)
        return dim

    def input(
        self,
        name: str,
        shape: Sequence[SizeLike],
        dtype: DTypeLike = None,
        *,
        strides: Sequence[int] | None = None,
        alignment: int | None = None,
    ) -> Tensor:
        """A tensor that calls supply. Strides count elements, and default to row-major."""
        sizes = self._shape(shape) or (1,)
        return self._add_tensor(
            sizes,
            None if dtype is None else dtypes.as_dtype(dtype),
            name=name,
            strides=dtypes.to_python(strides),
            alignment=dtypes.to_python(alignment),
            **shape_fields(sizes),
        )

    def input_like(self, name: str, value: Any) -> Tensor:
        """An input with the shape, type and layout of an array or a resident tensor."""
        if isinstance(value, Resident):
            strides, alignment = value.strides, alignment_of(value)
        else:
            value = dtypes.as_array(value)
            strides, alignment = dense_strides(value), DEFAULT_ALIGNMENT
        return self.input(
            name,
            value.shape,
            value.dtype,
            strides=None if is_contiguous(value.shape, strides) else strides,
            alignment=None if alignment == DEFAULT_ALIGNMENT else alignment,
        )

    def scalar(
        self, name: str, default: dtypes.Number | None = None, dtype: DTypeLike = None
    ) -> Tensor:
        """A number that calls set without recompiling, and must set if it has no default."""
        dtype = self._number_type(0.0 if default is None else default, dtype)
        value = None if default is None else dtypes.to_scalar(default, dtype)
        return self._add_tensor((1,), dtype, name=name, value=value, is_runtime_value=True)

    def constant(self, value: dtypes.Number, dtype: DTypeLike = None) -> Tensor:
        dtype = self._number_type(value, dtype)
        return self._add_tensor((1,), dtype, value=dtypes.to_scalar(value, dtype))

    def output(
        self,
        name: str,
        tensor: Tensor,
        dtype: DTypeLike = None,
        *,
        strides: Sequence[int] | None = None,
        alignment: int | None = None,
    ) -> Tensor:
        """Makes a tensor a result of the graph. One of the intermediate type gets the I/O type."""
        self._check_owner(tensor)
        if dtype is None:
            dtype = self.dtype if tensor._follows_graph else tensor.dtype
        dtype = dtypes.as_dtype(dtype)
        retypable = tensor.uid in self._retypable
        if not tensor.descriptor.is_virtual or (dtype != tensor.dtype and not retypable):
            tensor = tensor.astype(dtype)
        tensor.dtype = dtype
        descriptor = tensor.descriptor
        descriptor.name, descriptor.is_virtual = name, False
        descriptor.data_type = dtypes.TO_WIRE[dtype]
        if strides is not None:
            del descriptor.dims[:], descriptor.dim_names[:]
            layout = {"strides": dtypes.to_python(strides), **shape_fields(tensor.shape)}
            descriptor.MergeFrom(proto.Tensor(**layout))
        if alignment is not None:
            descriptor.alignment = alignment
        return tensor

    def _size(self, size: SizeLike) -> Size:
        if isinstance(size, str):
            return parse(size, self._maxima)
        if not isinstance(size, Dim):
            return operator.index(size)
        for name, maximum in size.maxima.items():
            if self._maxima.setdefault(name, maximum) != maximum:
                raise invalid(f"dimension {name!r} has maxima {self._maxima[name]} and {maximum}")
        return size

    def _shape(self, shape: Sequence[SizeLike]) -> Shape:
        return tuple(map(self._size, shape))

    def _number_type(self, value: dtypes.Number, dtype: DTypeLike) -> DType:
        if dtype is not None:
            return dtypes.as_dtype(dtype)
        value = dtypes.to_number(value)
        if isinstance(value, np.generic):
            return dtypes.as_dtype(value.dtype)
        if isinstance(value, bool):
            return BOOL
        if isinstance(value, int):
            return INT32 if -(2**31) <= value < 2**31 else INT64
        return FLOAT64 if self.dtype == FLOAT64 else FLOAT32

    def _operand(self, value: Operand, dtype: DType | None = None) -> Tensor:
        """Turns a number into a constant, of `dtype` if that is given."""
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, (int, float)) and not dtypes.is_scalar(value):
            raise invalid(
                f"an operand is a {type(value).__name__}; expected a number or a tensor of the "
                "graph. Declare data with Graph.input, and pass it to the plan"
            )
        return self.constant(value, dtype)

    def _optional(self, value: Operand | None, dtype: DType | None = None) -> Tensor | None:
        return None if value is None else self._operand(value, dtype)

    def _float_type(self, *operands: Tensor) -> DType | None:
        """The type of a float result: the graph's, unless an operand has one of its own."""
        types = {t.dtype for t in operands if dtypes.is_wide_float(t.dtype) and not t._is_weak}
        if types <= {self.dtype, self._intermediate}:
            return None if dtypes.is_wide_float(self._intermediate) else FLOAT32
        if len(types) == 1:
            return types.pop()
        return FLOAT64 if FLOAT64 in types else FLOAT32

    def _wide_float_type(self, *operands: Tensor) -> DType | None:
        """Like `_float_type`, but wide enough for operands that are only integers and numbers."""
        is_narrow = min(self.dtype.itemsize, self._intermediate.itemsize) < FLOAT32.itemsize
        if is_narrow and is_weak(*operands):
            return self._number_type(0.0, None)
        return self._float_type(*operands)

    def _match_weak(self, *operands: Tensor) -> list[Tensor]:
        """Casts weak floats to the float type beside them, for kernels that take only one."""
        floats = [t for t in operands if dtypes.is_wide_float(t.dtype)]
        default = self._float_type() or self._intermediate
        dtype = next((t.dtype for t in floats if not t._is_weak), default)
        weak = {t: t.astype(dtype) for t in floats if t._is_weak and t.dtype != dtype}
        return [weak.get(t, t) for t in operands]

    def _check_owner(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or cast("GraphCore", tensor.graph) is not self:
            raise invalid(f"a {type(tensor).__name__} that was passed is no tensor of this graph")

    def _add_tensor(self, shape: Sequence[Size], dtype: DType | None, **fields: Any) -> Tensor:
        self._last_uid += 1
        names = {name for size in shape if isinstance(size, Dim) for name in size.maxima}
        if not names <= self._declared_names:
            fields.update(shape_fields(shape))
            self._declared_names |= names
        descriptor = self.proto.tensors.add(uid=self._last_uid, **fields)
        if dtype is None:
            dtype = self._intermediate if descriptor.is_virtual else self.dtype
            follows_graph = descriptor.is_virtual
        else:
            descriptor.data_type, follows_graph = dtypes.TO_WIRE[dtype], False
        if descriptor.is_runtime_value or descriptor.HasField("value"):
            descriptor.dims[:] = [1]
        return Tensor(cast("Graph", self), descriptor, tuple(shape) or (1,), dtype, follows_graph)

    def _add_node(
        self,
        op: str,
        fields: Mapping[str, Any],
        results: Mapping[str, Result],
        options: NodeOptions,
        *,
        exact: DType | None = None,
    ) -> list[Tensor]:
        """Adds a node, and a virtual tensor for each result.

        Args:
            op: The field of `Node`.
            fields: The op's attributes and input tensors. None leaves a field unset.
            results: By the op's field.
            options: The caller's.
            exact: The integer type to compute in, if the op is integer arithmetic.
        """
        if unknown := options.keys() - NodeOptions.__annotations__.keys():
            raise TypeError(f"unexpected keyword arguments {sorted(unknown)}")
        inputs: list[Tensor] = []

        def to_wire(value: Any) -> Any:
            if isinstance(value, Tensor):
                self._check_owner(value)
                inputs.append(value)
                return value.uid
            if isinstance(value, (list, tuple)):
                return list(map(to_wire, value))
            return dtypes.to_python(value)

        message = {field: to_wire(value) for field, value in fields.items()}
        try:
            node = proto.Node(name=options.get("name"), **{op: message})
        except (TypeError, ValueError) as error:
            given = ", ".join(f"{name}={v!r}" for name, v in fields.items() if v is not None)
            raise invalid(f"{op} cannot take {given}: {error}") from None
        self._retypable -= {tensor.uid for tensor in inputs}
        outputs: list[Tensor] = []
        for field, (shape, dtype) in results.items():
            chosen = None if outputs else options.get("dtype")
            result_type = dtype if chosen is None else dtypes.as_dtype(chosen)
            outputs.append(self._add_tensor(shape, result_type, is_virtual=True))
            setattr(getattr(node, op), field, outputs[-1].uid)
            if result_type is None:
                self._retypable.add(outputs[-1].uid)
            elif chosen is None and result_type == self._number_type(0.0, None):
                outputs[-1]._is_weak = is_weak(*inputs)

        compute = exact if options.get("compute") is None else options["compute"]
        has_float64 = any(tensor.dtype == FLOAT64 for tensor in inputs + outputs)
        if compute is None and has_float64 and self.dtype != FLOAT64:
            compute = FLOAT64
        if compute is not None:
            node.compute_data_type = dtypes.TO_WIRE[dtypes.as_dtype(compute)]
        self.proto.nodes.append(node)
        return outputs

    def _add_move(
        self,
        op: str,
        fields: Mapping[str, Any],
        source: Tensor,
        shape: Sequence[Size],
        options: NodeOptions,
    ) -> Tensor:
        """Adds a node whose `output` holds elements of `source`, and so has its type."""
        (output,) = self._add_node(op, fields, {"output": (shape, source.dtype)}, options)
        output._follows_graph = source._follows_graph and options.get("dtype") is None
        return output


def shape_fields(shape: Sequence[Size]) -> dict[str, Any]:
    """The `dims` and `dim_names` fields of a message."""
    names = [str(size) if isinstance(size, Dim) else "" for size in shape]
    return {"dims": list(map(maximum_of, shape)), "dim_names": names if any(names) else None}


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    """Takes the largest size in each dimension, whether or not the others broadcast to it."""
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(max(sizes, key=lambda s: (s != 1, maximum_of(s))) for sizes in columns)


def integer_type(*operands: Tensor) -> DType | None:
    """The type that holds every operand, if they are integers and bools, and not only bools."""
    types = {tensor.dtype for tensor in operands} - {BOOL}
    if not types or not all(map(dtypes.is_integer, types)):
        return None
    if len(types) == 1:
        return types.pop()
    return INT64 if INT64 in types else INT32


def is_counted(*operands: Tensor) -> bool:
    """Whether they are all integers or bools."""
    return all(tensor.dtype == BOOL or dtypes.is_integer(tensor.dtype) for tensor in operands)


def is_weak(*operands: Tensor) -> bool:
    """Whether none of them has a float type of its own."""
    return all(tensor._is_weak or is_counted(tensor) for tensor in operands)


def exact_type(*operands: Tensor) -> DType | None:
    """What integer arithmetic on the operands is computed in, or None if it is not that."""
    dtype = integer_type(*operands)
    return None if dtype is None else INT64 if dtype == INT64 else INT32
