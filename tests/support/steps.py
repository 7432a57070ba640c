"""Runs a step graph through ordinary calls, with its inputs laid out as generation.proto says."""

import itertools

import numpy as np

from kernelwire._tensors.dtypes import FROM_WIRE


class Steps:
    """Gives each sequence its own pages, in an order that is not theirs."""

    def __init__(self, client, graph, weights, sequences=4):
        self._plan, self._lengths = client.compile(graph), [0] * sequences
        pools = [tensor for tensor in graph.proto.tensors if tensor.uid in graph.generation.pools]
        self._page_size = pools[0].dims[1]
        pages = sequences * -(-min(graph.max_length, 256) // self._page_size)
        self._table = np.random.default_rng(0).permutation(pages).reshape(sequences, -1)
        self._fixed = weights | {
            pool.name: client.allocate([pages, *pool.dims[1:]], FROM_WIRE[pool.data_type])
            for pool in pools
        }

    def run(self, new_tokens):
        """The logits of the sequences, which are given by their numbers with their new tokens."""
        counts = [len(tokens) for tokens in new_tokens.values()]
        starts = [self._lengths[sequence] for sequence in new_tokens]
        positions = np.concatenate(
            [np.arange(s, s + n) for s, n in zip(starts, counts, strict=True)]
        )
        owners = np.repeat(list(new_tokens), counts)
        for sequence, tokens in new_tokens.items():
            self._lengths[sequence] += len(tokens)
        inputs = {
            "tokens": np.concatenate(list(new_tokens.values())),
            "positions": positions,
            "token_pages": self._table[owners, positions // self._page_size],
            "token_slots": positions % self._page_size,
            "offsets": np.cumsum([0, *counts]),
            "lengths": np.add(starts, counts),
            "page_table": self._table[list(new_tokens)],
        }
        decodes = len(list(itertools.takewhile(lambda count: count == 1, counts)))
        inputs = {name: array.astype(np.int32) for name, array in inputs.items()}
        return self._plan.run(inputs | self._fixed, dim_sizes={"decodes": decodes})["logits"]


def run_mixed_steps(client, graph, long_prompt, short_prompt):
    """Runs chunks, both kinds and decodes. Gives each row's logits, and the tokens behind it."""
    steps, read, logits, prompts = Steps(client, graph, graph.upload()), [[], [], []], [], []
    for step in (
        {0: long_prompt[:9], 1: short_prompt},
        {1: [7], 0: long_prompt[9:], 2: [8]},
        {2: [9], 0: [10], 1: [11]},
    ):
        logits.append(steps.run(step))
        for sequence, tokens in step.items():
            read[sequence] = read[sequence] + tokens
            prompts.append(read[sequence])
    return np.concatenate(logits), prompts
