"""One product of the matmul sweep: its inputs, our graph, its peers and its check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from harness.compiled_graph import CompiledGraph, Tensors, dtype_name
from harness.timing import rotation
from reference.accuracy import assert_accurate
from suites.dense import CHECKED_ROWS

Peer = Callable[..., torch.Tensor]
CHECKED_COLUMNS = 256
MOST_SETS = 12


@dataclass(frozen=True)
class Codes:
    """A format of quantized weights."""

    dtype: str
    numpy: Any
    bits: int
    block_k: int = 0  # 0 is all of K.
    block_n: int = 1
    has_zero_points: bool = False
    wide_scales: bool = False  # Float32 instead of the activations' type.

    def random(self, *shape: int) -> torch.Tensor:
        """As bytes."""
        size = (*shape[:-1], shape[-1] * self.bits // 8)
        codes = torch.randint(0, 256, size, dtype=torch.uint8, device="cuda")
        return codes & 0xBF if self.dtype == "fp8_e4m3" else codes  # Neither NaN nor large.

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        numbers = np.arange(2**self.bits, dtype=np.uint8).view(self.numpy).astype(np.float32)
        if self.bits == 4:
            codes = torch.stack([codes & 0xF, codes >> 4], -1).flatten(-2)
        return torch.from_numpy(numbers).to(codes.device)[codes.int()]


E4M3 = ml_dtypes.float8_e4m3fn
FORMATS = {
    "int4": Codes("int4", ml_dtypes.int4, 4, 128),
    "int4+zeros": Codes("int4", ml_dtypes.int4, 4, 64, has_zero_points=True),
    "fp4": Codes("fp4_e2m1", ml_dtypes.float4_e2m1fn, 4, 32),
    "int8": Codes("int8", np.int8, 8),
    "fp8": Codes("fp8_e4m3", E4M3, 8),
    "fp8-blocks": Codes("fp8_e4m3", E4M3, 8, 128, 128, wide_scales=True),
    "fp8xfp8": Codes("fp8_e4m3", E4M3, 8, wide_scales=True),
}

# Each is written once for both sides. `ops` is our graph or TorchOps.
EPILOGUES: dict[str, Callable[..., Any]] = {
    "none": lambda _ops, y, **_: y,
    "bias": lambda _ops, y, **_: y,
    "bias+relu": lambda ops, y, **_: ops.relu(y),
    "bias+gelu": lambda ops, y, **_: ops.gelu(y),
    "bias+gelu_tanh": lambda ops, y, **_: ops.gelu_tanh(y),
    "swish": lambda ops, y, **_: ops.swish(y),
    "residual": lambda _ops, y, residual, **_: y + residual,
    "bias+residual": lambda _ops, y, residual, **_: y + residual,
    "gate": lambda ops, y, **_: ops.swish(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :],
}


class TorchOps:
    relu, gelu, swish = map(staticmethod, (torch.relu, functional.gelu, functional.silu))

    @staticmethod
    def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
        return functional.gelu(x, approximate="tanh")


def _swapped(x: Any) -> Any:
    """The last two dimensions, of our tensors or PyTorch's."""
    return x.mT if isinstance(x, torch.Tensor) else x.transpose(*range(x.ndim - 2), -1, -2)


@dataclass(frozen=True)
class Case:
    rows: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    weights: str = ""  # Of FORMATS, or else of `dtype`.
    epilogue: str = "none"
    batch: int = 0  # 0 is none.
    shares_b: bool = True
    a_is_transposed: bool = False
    b_is_k_major: bool = True

    def __str__(self) -> str:
        batch = f"{self.batch}{'x' if self.shares_b else ' products of '}" if self.batch else ""
        layouts = f"a[{'K,M' if self.a_is_transposed else 'M,K'}] {self.layout}"
        types = f"{dtype_name(self.dtype)} {self.weights}".strip()
        return f"{batch}m{self.rows} n{self.n} k{self.k} {types} {layouts} {self.epilogue}"

    @property
    def layout(self) -> str:
        return "b[N,K]" if self.b_is_k_major else "b[K,N]"

    @property
    def flops(self) -> int:
        return 2 * max(self.batch, 1) * self.rows * self.n * self.k

    @property
    def codes(self) -> Codes | None:
        return FORMATS.get(self.weights)

    def inputs(self) -> list[Tensors]:
        """Sets that differ in their weights."""
        batch = [self.batch] if self.batch else []
        sides = (self.k, self.rows) if self.a_is_transposed else (self.rows, self.k)
        shared = {"a": self._normal(*batch, *sides)}
        if self.weights == "fp8xfp8":
            shared["a"] = shared["a"].to(torch.float8_e4m3fn)
            shared["a_scale"] = self._normal(*batch, self.rows, 1).float().abs() + 0.5
        if "bias" in self.epilogue:
            shared["bias"] = self._normal(self.n)
        if "residual" in self.epilogue:
            shared["residual"] = self._normal(*batch, self.rows, self.n)
        return [shared | dict(weights) for weights in rotation(self._weights)[:MOST_SETS]]

    def compile(self, example: Tensors, disabled_kernels: str = "") -> CompiledGraph:
        types = dict.fromkeys(("b", "zeros"), self.codes.dtype) if self.codes else {}
        if "a_scale" in example:
            types["a"] = "fp8_e4m3"
        return CompiledGraph(self._formula, example, disabled_kernels, types)

    def peers(self, sets: list[Tensors]) -> dict[str, tuple[Peer, list[Tensors]]]:
        """PyTorch gets quantized weights in 16 bits, unless it has a kernel for them."""
        if "a_scale" in sets[0]:
            return {"_scaled_mm": (self._scaled_mm, sets)}
        if self.codes:
            wide = rotation(lambda: {"b": self._normal(*self._stored(self.k, self.n))})
            sets = [{**sets[0], **weights} for weights in wide[:MOST_SETS]]
        peers: dict[str, tuple[Peer, list[Tensors]]] = {"matmul": (self._unfused, sets)}
        if self.shares_b and not (self.batch and self.a_is_transposed):
            if self.epilogue in ("bias", "bias+relu", "bias+gelu_tanh"):
                return {"addmm": (self._fused, sets)}
            if "bias" in self.epilogue or self.epilogue == "residual":
                peers["addmm"] = self._fused, sets
        return peers

    def check(self, output: torch.Tensor, inputs: Tensors) -> None:
        """The last rows and columns of the last matrix."""
        a, b = self._a(inputs["a"]), self._b(inputs["b"])
        if self.codes:
            b = self._dequantized(self.codes, inputs)
        a, b, output = (x[-1] if x.dim() > 2 else x for x in (a, b, output))
        a = a[-CHECKED_ROWS:].double()
        if "a_scale" in inputs:
            a *= inputs["a_scale"].flatten(0, -2)[-len(a) :]
        columns = torch.arange(output.shape[1], device=output.device)[-CHECKED_COLUMNS:]
        output = output[-CHECKED_ROWS:, columns]
        if self.epilogue == "gate":
            columns = torch.cat([columns, columns + self.n // 2])

        def result(dtype: torch.dtype) -> Any:
            extras = {
                name: inputs[name].reshape(-1, self.n)[-len(a) :, columns].to(dtype)
                for name in ("bias", "residual")
                if name in inputs
            }
            y = self._finish(TorchOps, a.to(dtype) @ b[:, columns].to(dtype), **extras)
            return y.double().cpu().numpy()

        ours = output.float().cpu().numpy().astype(np.dtype(dtype_name(self.dtype)))
        exact, baseline = result(torch.float64), result(self.dtype)
        assert_accurate(ours, exact, baseline, sum_length=self.k, label=self)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=self.dtype)

    def _stored(self, along_k: int, along_n: int) -> tuple[int, ...]:
        sides = (along_n, along_k) if self.b_is_k_major else (along_k, along_n)
        return sides if self.shares_b else (self.batch, *sides)

    def _weights(self) -> Tensors:
        shape, codes = self._stored(self.k, self.n), self.codes
        if codes is None:
            return {"b": self._normal(*shape).mul_(self.k**-0.5)}
        blocks = self._stored(self.k // (codes.block_k or self.k), self.n // codes.block_n)
        size = self.k**-0.5 / (64 if codes.dtype == "int8" else 2)
        scale = (self._normal(*blocks).abs() + 0.5) * size
        weights = {
            "b": codes.random(*shape),
            "scale": scale.float() if codes.wide_scales else scale,
        }
        return weights | ({"zeros": codes.random(*blocks)} if codes.has_zero_points else {})

    def _dequantized(self, codes: Codes, inputs: Tensors) -> torch.Tensor:
        values = self._b(codes.decode(inputs["b"]))
        scale = self._b(inputs["scale"]).double()
        blocks = values.unflatten(-1, (scale.shape[-1], -1)).unflatten(-3, (scale.shape[-2], -1))
        if codes.has_zero_points:
            blocks = blocks - self._b(codes.decode(inputs["zeros"]))[..., None, :, None]
        return (blocks * scale[..., None, :, None]).reshape(values.shape)

    def _a(self, stored: Any) -> Any:
        return _swapped(stored) if self.a_is_transposed else stored

    def _b(self, stored: Any) -> Any:
        return _swapped(stored) if self.b_is_k_major and stored is not None else stored

    def _finish(self, ops: Any, y: Any, bias: Any = None, **others: Any) -> Any:
        return EPILOGUES[self.epilogue](ops, y if bias is None else y + bias, **others)

    def _formula(self, g: Any, a: Any, b: Any, **others: Any) -> Any:
        scale, zeros = (self._b(others.get(name)) for name in ("scale", "zeros"))
        tables = {"a_scale": others.get("a_scale"), "b_scale": scale, "b_zero_point": zeros}
        y = g.matmul(self._a(a), self._b(b), **tables, dtype=dtype_name(self.dtype))
        return self._finish(g, y, **others)

    def _unfused(self, a: Any, b: Any, **others: Any) -> Any:
        return self._finish(TorchOps, self._a(a) @ self._b(b), **others)

    def _fused(self, a: Any, b: Any, bias: Any = None, residual: Any = None, **_: Any) -> Any:
        """With as much of the epilogue as cuBLAS takes."""
        a, b = self._a(a).flatten(0, -2), self._b(b)
        if self.epilogue in ("bias+relu", "bias+gelu_tanh"):
            return torch._addmm_activation(bias, a, b, use_gelu="gelu" in self.epilogue)
        residual = None if residual is None else residual.flatten(0, -2)
        if bias is None:
            return torch.addmm(residual, a, b)
        return self._finish(TorchOps, torch.addmm(bias, a, b), residual=residual)

    def _scaled_mm(self, a: Any, b: Any, a_scale: Any, scale: Any, **others: Any) -> Any:
        b, bias = b.view(torch.float8_e4m3fn).T, others.pop("bias", None)
        y = torch._scaled_mm(
            a.flatten(0, -2), b, a_scale.view(-1, 1), scale.view(1, -1), bias, out_dtype=self.dtype
        )
        return self._finish(TorchOps, y.view(*a.shape[:-1], -1), **others)
