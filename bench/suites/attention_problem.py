"""An attention problem with any options: its inputs, our plan, PyTorch's, and the check."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from harness.compiled_graph import CompiledGraph, Tensors, dtype_name
from harness.timing import microseconds, rotation
from reference import attention as oracle
from reference.accuracy import FP8_RELATIVE_RMS_ERROR, assert_accurate
from suites.attention_case import PEERS

MASKS = {"bool mask", "additive mask", "padding mask", "bias per head"}
PYTORCH_OPTIONS = {*MASKS, "heads first", "dropout"}
LATENT_DIM = 576  # Keys this wide hold the values in their first columns.
DROPOUT = 0.125
CHECKED_ROWS = 16


def _indices(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


def _copies(inputs: Tensors) -> list[Tensors]:
    return rotation(lambda: {name: tensor.clone() for name, tensor in inputs.items()})


def _numpy(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).cpu())


@dataclass(frozen=True)
class Problem:
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    dtype: torch.dtype
    causal: bool
    options: frozenset[str]
    page_size: int  # With the option "paged".
    window: int  # With the option "window".

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def q_len(self) -> int:
        return max(self.q_lens)

    @property
    def kv_len(self) -> int:
        return max(self.kv_lens)

    @property
    def flops(self) -> int:
        return 2 * sum(self.q_lens) * self.kv_len * self.heads * (self.head_dim + self.value_dim)

    @property
    def elements(self) -> int:
        """Of the padded operands and the mask."""
        rows = self.batch * (self.q_len * self.heads + self.kv_len * self.kv_heads)
        mask = self.q_len * self.kv_len * max(self.batch, self.heads) if self.options & MASKS else 0
        return rows * (self.head_dim + self.value_dim) + mask

    def __str__(self) -> str:
        sized = {"paged": f"pages of {self.page_size}", "window": f"window of {self.window}"}
        options = ["causal"] * self.causal + [sized.get(o, o) for o in sorted(self.options)]
        sizes = f"b{self.batch} q{self.q_len} kv{self.kv_len} h{self.heads}/{self.kv_heads}"
        dims = f"d{self.head_dim}" + f"/{self.value_dim}" * (self.value_dim != self.head_dim)
        return ", ".join([f"{sizes} {dims} {dtype_name(self.dtype)}", *options])

    def time_ours(self, case: str) -> tuple[float, str]:
        """The time in microseconds, and the kernels."""
        dense = self._dense_inputs()
        sets = _copies(self._arrange(dense))
        plan = CompiledGraph(self._formula, sets[0])
        us = microseconds(plan, sets)
        self._check(case, dense, plan.output)
        return us, plan.kernels

    def time_peers(self) -> dict[str, float]:
        """The time of each of PyTorch's back ends that takes the problem."""
        if not self.options <= PYTORCH_OPTIONS:
            return {}
        dense = self._dense_inputs()
        inputs = {name: dense[name].transpose(1, 2).contiguous() for name in "qkv"}
        if (mask := dense.get("mask")) is not None:
            if self.causal:
                seen = torch.ones(self.q_len, self.kv_len, dtype=torch.bool, device="cuda")
                seen = seen.tril(self.kv_len - self.q_len)
                mask = mask & seen if mask.dtype == torch.bool else mask.where(seen, -torch.inf)
            inputs["mask"] = mask
        times = {}
        for name, backend in PEERS.items():
            call = self._peer
            if name == "mem_efficient" and self.heads != self.kv_heads:
                inputs, call = self._by_kv_head(inputs), functools.partial(call, expands=True)
            with sdpa_kernel(backend), contextlib.suppress(RuntimeError):
                call(**inputs)  # Raises if the back end declines.
                times[name] = microseconds(call, _copies(inputs))
        return times

    def _by_kv_head(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """Makes each KV head a sequence, for the back end that knows no groups of heads."""
        split = {}
        for name, tensor in inputs.items():
            heads = max(tensor.shape[1], self.kv_heads)
            groups = tensor.expand(self.batch, heads, -1, -1).unflatten(1, (self.kv_heads, -1))
            split[name] = groups.flatten(0, 1)
        return split

    def _peer(self, expands: bool = False, **inputs: torch.Tensor) -> torch.Tensor:
        q, k, v, mask = inputs["q"], inputs["k"], inputs["v"], inputs.get("mask")
        if expands:
            k, v = (cache.expand(-1, q.shape[1], -1, -1) for cache in (k, v))
        causal = self.causal and mask is None
        if causal and self.q_len != self.kv_len:
            causal, mask = False, causal_lower_right(self.q_len, self.kv_len)
        dropout = DROPOUT * ("dropout" in self.options)
        grouped = q.shape[1] != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, dropout, causal, enable_gqa=grouped)

    def _dense_inputs(self) -> Tensors:
        rand = functools.partial(torch.randn, dtype=self.dtype, device="cuda")
        batch, heads, q_len, kv_len = self.batch, self.heads, self.q_len, self.kv_len
        q = rand(batch, q_len, heads, self.head_dim)
        k = rand(batch, kv_len, self.kv_heads, self.head_dim)
        is_latent = self.head_dim == LATENT_DIM
        v = k[..., : self.value_dim] if is_latent else rand(*k.shape[:-1], self.value_dim)
        inputs = {"q": q, "k": k, "v": v}
        for name in "qkv" if "fp8" in self.options else "kv" * ("fp8 cache" in self.options):
            inputs[name] = inputs[name].to(torch.float8_e4m3fn)

        def padding() -> torch.Tensor:
            return torch.arange(kv_len, device="cuda") < _indices(self.kv_lens).view(-1, 1, 1, 1)

        extras: dict[str, tuple[str, Callable[[], torch.Tensor]]] = {
            "bool mask": ("mask", lambda: rand(batch, 1, q_len, kv_len) > -2),
            "additive mask": ("mask", lambda: rand(batch, 1, q_len, kv_len)),
            "padding mask": ("mask", padding),
            "bias per head": ("mask", lambda: rand(1, heads, q_len, kv_len)),
            "alibi": ("alibi_slopes", lambda: torch.logspace(-1, -4, heads, device="cuda")),
            "sinks": ("sinks", lambda: rand(heads).float()),
            "dropout": ("seed", lambda: _indices([7]).long()),
        }
        return inputs | {name: make() for o, (name, make) in extras.items() if o in self.options}

    def _arrange(self, dense: Tensors) -> Tensors:
        """Lays dense inputs out as the options ask. Pages are scattered at random."""
        inputs = dict(dense)
        if self.options & {"lengths", "paged"}:
            inputs["kv_lens"] = _indices(self.kv_lens)
        if "lengths" in self.options and min(self.q_lens) < self.q_len:
            inputs["q_lens"] = _indices(self.q_lens)
        if "paged" in self.options:
            pages = -(-self.kv_len // self.page_size)
            order = torch.randperm(self.batch * pages, device="cuda")
            inputs["page_table"] = order.argsort().int().view(self.batch, pages)
            padding = (0, 0, 0, 0, 0, pages * self.page_size - self.kv_len)
            for name in "kv":
                codes = torch.nn.functional.pad(dense[name].view(torch.uint8), padding)
                pool = codes.unflatten(1, (pages, -1)).flatten(0, 1)[order]
                inputs[name] = pool.view(dense[name].dtype)
            if "mask" in dense:
                inputs["mask"] = torch.nn.functional.pad(dense["mask"], padding[-2:])
        if "ragged" in self.options:
            sides = {"q": self.q_lens} | ({} if "paged" in self.options else {"kv": self.kv_lens})
            for side, lengths in sides.items():
                inputs[f"{side}_ragged_offsets"] = _indices(np.cumsum([0, *lengths]))
                used = torch.arange(max(lengths), device="cuda") < _indices(lengths)[:, None]
                for name in side:
                    inputs[name] = dense[name].view(torch.uint8)[used].view(dense[name].dtype)
        if "heads first" in self.options:
            inputs |= {name: dense[name].transpose(1, 2) for name in "qkv"}
        if self.head_dim == LATENT_DIM:
            del inputs["v"]
        return {name: tensor.contiguous() for name, tensor in inputs.items()}

    def _attributes(self) -> dict[str, Any]:
        window = self.window - 1, 0 if self.causal else self.window - 1
        return {
            "causal": self.causal,
            "window": window if "window" in self.options else None,
            "softcap": 30.0 if "softcap" in self.options else None,
            **({"dropout": DROPOUT, "training": True} if "dropout" in self.options else {}),
        }

    def _formula(self, graph: Any, **inputs: Any) -> Any:
        if "heads first" in self.options:
            inputs |= {n: graph.transpose(inputs[n], (0, 2, 1, 3)) for n in "qkv" if n in inputs}
        if "v" not in inputs:
            inputs["v"] = inputs["k"][..., : self.value_dim]
        arguments = inputs | self._attributes() | {"dtype": dtype_name(self.dtype)}
        return graph.attention(**arguments, return_lse="lse" in self.options)

    def _check(self, case: str, dense: Tensors, output: torch.Tensor) -> None:
        """Compares the first rows of the first head, and the last of the last, with the oracle."""
        assert output.isfinite().all(), f"{case}: an element was not written"
        corners = [(0, 0, 0)]
        if "dropout" not in self.options:  # Which depends on the place in the whole problem.
            corners.append((self.batch - 1, self.heads - 1, max(self.q_lens[-1] - CHECKED_ROWS, 0)))
        dtype = ml_dtypes.bfloat16 if self.dtype == torch.bfloat16 else dtype_name(self.dtype)
        samples = []
        for index, head, row in corners:
            rows = slice(row, min(row + CHECKED_ROWS, self.q_lens[index]))
            arguments = self._corner(dense, index, head, rows)
            own = output[sum(self.q_lens[:index]) :] if output.ndim == 3 else output[index]
            expected = (oracle.attention(**arguments, round_to=t).o for t in (np.float64, dtype))
            samples.append([_numpy(own[rows, head]).ravel(), *(o.ravel() for o in expected)])
        actual, exact, baseline = map(np.concatenate, zip(*samples, strict=True))
        if "fp8" in self.options:
            error = np.linalg.norm(actual - exact) / np.linalg.norm(exact)
            assert error <= FP8_RELATIVE_RMS_ERROR, f"{case}: relative RMS error {error:.3f}"
        else:
            sum_length = self.kv_len + self.head_dim if self.dtype == torch.float32 else None
            actual, baseline = actual.astype(dtype), baseline.astype(dtype)
            assert_accurate(actual, exact, baseline, sum_length=sum_length, label=case)

    def _corner(self, dense: Tensors, index: int, head: int, rows: slice) -> dict[str, Any]:
        """The oracle's arguments for some rows of one head of one sequence."""
        keys = self.kv_lens[index] if self.options & {"ragged", "lengths", "paged"} else self.kv_len
        kv_head = head * self.kv_heads // self.heads
        parts = {name: dense[name][None, index, :keys, kv_head, None] for name in "kv"}
        parts["q"] = dense["q"][None, index, rows, head, None]
        parts |= {n: dense[n][head, None] for n in ("alibi_slopes", "sinks") if n in dense}
        if "seed" in dense:
            parts["seed"] = dense["seed"]
        if "mask" in dense:
            mask = dense["mask"].expand(self.batch, self.heads, self.q_len, self.kv_len)
            parts["mask"] = mask[index, head, rows]
        arrays = {name: _numpy(tensor) for name, tensor in parts.items()}
        return arrays | self._attributes() | {"q_offset": keys - self.q_lens[index] + rows.start}
