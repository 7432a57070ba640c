"""How a converter says that it cannot take its node."""

from __future__ import annotations

import numpy as np
import onnx

from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import DType


class RefusalError(Exception):
    """Carries the reason. The importer adds the node."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)


def supported(dtype: DType) -> DType:
    require(dtype in dtypes.TO_WIRE, f"kernelwire has no data type {dtype}")
    return dtype


def dtype_of(element_type: int) -> DType:
    """The NumPy type for a `TensorProto.DataType`, which kernelwire may lack."""
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    require(known, f"data type {element_type} is unknown")
    if element_type == onnx.TensorProto.STRING:
        return np.dtype(str)
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
