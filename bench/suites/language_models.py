"""A token of each of several published models, as a share of the memory's speed.

They have their full size and random weights, and are called from the stock client over loopback.
"""

import math
from collections.abc import Mapping
from typing import Any

import kernelwire as kw
from harness.random_models import step_graph
from harness.served_model import ServedModel, serving
from harness.timing import OURS, Report, memory_bytes_per_us
from kernelwire._tensors.dtypes import size_bytes
from suites import llama

_QWEN3 = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": llama.CONFIG,
    "Qwen3-8B": {
        **_QWEN3,
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "Gemma-3-12B": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 48,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "vocab_size": 262208,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "vocab_size": 201088,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
# The tokens that each sequence has cached, by batch size. Only mixtures are timed in a batch.
KEYS = {1: 2048, 64: 512}


def batches_of(config: Mapping[str, Any]) -> list[int]:
    return list(KEYS) if "num_experts_per_tok" in config else [1]


def graph_of(config: Mapping[str, Any]) -> kw.StepGraph:
    tokens = max(batch * (KEYS[batch] + 256) for batch in batches_of(config))
    return step_graph(config, cache_tokens=tokens)


def step_bytes(graph: kw.StepGraph, batch: int, keys: int) -> float:
    """What a step must read: its matrices, the experts that even routing reaches, and its keys."""
    tensors = {tensor.uid: tensor for tensor in graph.proto.tensors}
    weights = {io.uid: io for io in graph.weight_inputs().values()}
    sizes = {
        uid: size_bytes(io.dtype, math.prod(io.descriptor.dims)) for uid, io in weights.items()
    }
    origins: dict[int, int] = {}  # Of transposed weights and of updated pools.
    total, slots = 0.0, 0
    for node in graph.proto.nodes:
        kind = node.WhichOneof("op")
        op = getattr(node, kind)
        if kind in ("transpose", "cache_append"):
            origins[op.output] = op.input if kind == "transpose" else op.cache
        elif kind == "top_k":
            slots = op.k
        elif kind in ("matmul", "grouped_matmul"):
            uids = [origins[getattr(op, role)] for role in ("b", "b_scale") if op.HasField(role)]
            experts = tensors[uids[0]].dims[0]
            share = 1 if kind == "matmul" else 1 - (1 - slots / experts) ** batch
            total += share * sum(sizes[uid] for uid in uids)
        elif kind == "attention":
            seen = min(keys, op.window_left + 1) if op.HasField("window_left") else keys
            # Each layer has a second such node, for prompts. K and V have 2 bytes an element.
            total += batch * seen * 2 * math.prod(tensors[origins[op.k]].dims[2:])
    return total


def time_token(report: Report, served: ServedModel, graph: kw.StepGraph, batch: int) -> None:
    microseconds = served.decode_microseconds(batch, KEYS[batch])
    speed = step_bytes(graph, batch, KEYS[batch]) / microseconds
    share = f"{speed / memory_bytes_per_us():.1%} of the memory's speed"
    report.row(
        f"{served.name} token b{batch}", OURS, microseconds, f"{speed / 1e3:.0f} GB/s", share
    )


def language_models(report: Report) -> None:
    for name, config in CONFIGS.items():
        graph = graph_of(config)
        with serving(name, graph) as served:
            for batch in batches_of(config):
                time_token(report, served, graph, batch)
