"""Runs the server's compiled plans in this process, on PyTorch's tensors and stream."""

import ctypes
import shutil
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

import kernelwire as kw

Tensors = Mapping[str, torch.Tensor]
# Given a graph and its inputs by name, returns the output, or a tuple that starts with it.
Formula = Callable[..., kw.Tensor | tuple[kw.Tensor, ...]]


def _load() -> ctypes.CDLL:
    server = shutil.which("kernelwire-server")
    if server is None:
        raise SystemExit("kernelwire-server is not on PATH: use `./dev run`, or a bundle's `run`")
    library = ctypes.CDLL(str(Path(server).parent.parent / "lib" / "libkernelwire_bench.so"))
    signatures: dict[str, list[Any]] = {
        "BenchNew": [c_void_p],
        "BenchDelete": [None, c_void_p],
        "BenchCompile": [c_char_p, c_void_p, c_char_p, c_size_t, c_char_p],
        "BenchScratchBytes": [c_int64, c_void_p],
        "BenchKernels": [c_char_p, c_void_p],
        "BenchBind": [c_char_p, c_void_p, c_char_p, c_void_p],
        "BenchEnqueue": [c_char_p, c_void_p, c_void_p, c_void_p],
        "BenchSamplerGraph": [c_void_p, c_int64, c_int64, c_int, c_bool, c_bool, c_bool, c_void_p],
    }
    for name, (result, *arguments) in signatures.items():
        getattr(library, name).restype = result
        getattr(library, name).argtypes = arguments
    return library


_LIBRARY = _load()


def _check(error: bytes | None) -> None:
    if error is not None:
        raise RuntimeError(error.decode())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def sampler_graph(rows: int, vocabulary: int, logits_type: int, *features: bool) -> bytes:
    """Generate's own, serialized. The features are adjustments, logprobs and top logprobs."""
    size = c_size_t()
    data = _LIBRARY.BenchSamplerGraph(rows, vocabulary, logits_type, *features, ctypes.byref(size))
    return ctypes.string_at(data, size.value)


class CompiledGraph:
    """The plan of `formula` for inputs like `example`. Every call writes the same output tensor.

    `byte_types` names the types that inputs of bytes hold, one or two elements to a byte.
    """

    _handle: int | None = None

    def __init__(
        self,
        formula: Formula,
        example: Tensors,
        disabled_kernels: str = "",
        byte_types: Mapping[str, str] | None = None,
    ) -> None:
        graph = kw.Graph("bfloat16")
        inputs = {}
        for name, tensor in example.items():
            dtype = (byte_types or {}).get(name, dtype_name(tensor.dtype))
            length = tensor.shape[-1] * (2 if dtype in ("int4", "fp4_e2m1") else 1)
            inputs[name] = graph.input(name, [*tensor.shape[:-1], length], dtype)
        results = formula(graph, **inputs)
        outputs = {}
        for index, result in enumerate(results if isinstance(results, tuple) else [results]):
            output = graph.output(f"output{index}", result)
            dtype = getattr(torch, output.dtype.name)
            outputs[f"output{index}"] = torch.empty(output.shape, dtype=dtype, device="cuda")
        self._compile(graph.proto.SerializeToString(), outputs, disabled_kernels)

    def _compile(self, message: bytes, outputs: Tensors, disabled_kernels: str = "") -> None:
        self._handle = _LIBRARY.BenchNew()
        _check(
            _LIBRARY.BenchCompile(self._handle, message, len(message), disabled_kernels.encode())
        )
        self.kernels: str = _LIBRARY.BenchKernels(self._handle).decode()
        size = _LIBRARY.BenchScratchBytes(self._handle)
        self._scratch = torch.zeros(size, dtype=torch.uint8, device="cuda")
        self.outputs = outputs
        self.output = next(iter(outputs.values()))
        self.poison_output()

    def poison_output(self) -> None:
        """Fills it with what no check accepts."""
        self.output.fill_(torch.nan if self.output.is_floating_point() else -1)

    def __call__(self, **inputs: torch.Tensor) -> torch.Tensor:
        for name, tensor in {**inputs, **self.outputs}.items():
            _check(_LIBRARY.BenchBind(self._handle, name.encode(), tensor.data_ptr()))
        stream = torch.cuda.current_stream().cuda_stream
        _check(_LIBRARY.BenchEnqueue(self._handle, stream, self._scratch.data_ptr()))
        return self.output

    def __del__(self) -> None:
        _LIBRARY.BenchDelete(self._handle)
