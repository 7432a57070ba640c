"""Attention by the plain formula, one sequence at a time."""

import math
from typing import NamedTuple

import numpy as np


class Result(NamedTuple):
    o: np.ndarray
    lse: np.ndarray
    softmax: np.ndarray | None


def philox(key, counter, rounds=10):
    """Philox4x32. The four words of the counter are arrays that broadcast."""
    low = np.uint64(0xFFFFFFFF)
    shift = np.uint64(32)
    keys = np.array([key & 0xFFFFFFFF, key >> 32], np.uint64)
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for _ in range(rounds):
        x, y = np.uint64(0xD2511F53) * a, np.uint64(0xCD9E8D57) * c
        a, b, c, d = (y >> shift) ^ b ^ keys[0], y & low, (x >> shift) ^ d ^ keys[1], x & low
        keys = (keys + np.array([0x9E3779B9, 0xBB67AE85], np.uint64)) & low
    return a, b, c, d


def kept_by_dropout(probability, seed, offset, batch, shape):
    """Which probabilities of one sequence, [heads, rows, keys], dropout keeps."""
    heads, rows, keys = shape
    seed, offset = seed % 2**64, offset % 2**64
    words = philox(seed, (offset & 0xFFFFFFFF, offset >> 32, 0, 0))
    head, row, draw = np.ogrid[:heads, :rows, : -(-keys // 32) * 4]
    drawn = philox(int(words[1]) << 32 | int(words[0]), (head, draw, batch, row), rounds=7)
    halves = np.stack(drawn, -1).astype("<u4").view("<u2")
    key = np.arange(keys)
    uniform = halves[:, :, key // 32 * 4 + key % 8 // 2, key % 32 // 8 * 2 + key % 2]
    return uniform >= int(np.float32(probability) * 2**16)


def attention(q, k, v, *, round_to=np.float64, **options):
    """Takes the arguments of `Client.attention`, as arrays.

    With `round_to` it is the accuracy rule's baseline: accumulators are float32, and every
    intermediate is rounded to that type.
    """
    formula = _Formula(round_to, options)
    offsets = options.get("q_ragged_offsets")
    batch, rows = q.shape[:2] if offsets is None else (len(offsets) - 1, len(q))
    heads = q.shape[-2]
    o = np.zeros((*q.shape[:-1], v.shape[-1]))
    lse = np.full(q.shape[:-1], -np.inf)
    softmax = None
    if options.get("return_softmax"):
        table = options.get("page_table")
        keys = k.shape[-3] * (1 if table is None else table.shape[1])
        softmax = np.zeros((batch, heads, rows, keys))

    for index in range(batch):
        own = index if offsets is None else slice(offsets[index], offsets[index + 1])
        queries = q[own][: _of_sequence(options.get("q_lens"), index)]
        result = formula(index, queries, _keys(k, index, options), _keys(v, index, options))
        o[own][: len(queries)], lse[own][: len(queries)] = result.o, result.lse
        if softmax is not None:
            softmax[index, :, : len(queries), : result.softmax.shape[-1]] = result.softmax
    return Result(o, lse.swapaxes(-1, -2), softmax)


def merge(outputs, lses):
    """Joins partial results into (o, lse)."""
    lses = np.array(lses, np.float64).swapaxes(-1, -2)
    lse = np.logaddexp.reduce(lses)
    scales = np.exp(lses - np.where(np.isneginf(lse), 0, lse))[..., None]
    o = (scales * np.where(scales == 0, 0, np.array(outputs, np.float64))).sum(0)
    return o, lse.swapaxes(-1, -2)


def _of_sequence(numbers, index):
    if numbers is None:
        return None
    numbers = np.ravel(numbers)
    return int(numbers[index if len(numbers) > 1 else 0])


def _keys(cache, index, options):
    """One sequence's rows of k or v."""
    length = _of_sequence(options.get("kv_lens"), index)
    if (table := options.get("page_table")) is not None:
        page, row = np.divmod(np.arange(length), cache.shape[1])
        return cache[table[index, page], row]
    if (offsets := options.get("kv_ragged_offsets")) is not None:
        return cache[offsets[index] : offsets[index + 1]][:length]
    return cache[index, :length]


class _Formula:
    """Attention of one sequence. Within it, arrays have their heads first."""

    def __init__(self, round_to, options):
        self._type = np.dtype(round_to)
        self._sum_type = np.float64 if self._type == np.float64 else np.float32
        self._options = {name: value for name, value in options.items() if value is not None}

    def __call__(self, index, q, k, v):
        heads = q.shape[1]
        q = q.astype(self._sum_type).swapaxes(0, 1)
        k, v = self._expand(k, "k_scale", heads), self._expand(v, "v_scale", heads)
        scores = self._scores(index, q, k)

        sinks = self._numbers(self._options.get("sinks", -np.inf)).reshape(-1, 1, 1)
        top = scores.max(-1, keepdims=True, initial=-np.inf)
        is_blind = np.isneginf(top)
        top = np.where(is_blind, 0, np.maximum(top, sinks))
        probabilities = self._round(np.exp(self._round(scores - top)))
        total = probabilities.sum(-1, keepdims=True) + np.exp(np.where(is_blind, 0, sinks - top))
        probabilities = self._drop(index, self._round(probabilities / total))
        lse = np.where(is_blind, -np.inf, top + np.log(total))
        return Result(self._round(probabilities @ v).swapaxes(0, 1), lse[..., 0].T, probabilities)

    def _numbers(self, values):
        return np.asarray(values).astype(self._sum_type)

    def _round(self, values):
        with np.errstate(over="ignore"):
            return values.astype(self._type, copy=False).astype(self._sum_type, copy=False)

    def _expand(self, cache, scale, heads):
        scaled = self._numbers(cache) * self._numbers(self._options.get(scale, 1)).reshape(-1, 1)
        return scaled.swapaxes(0, 1).repeat(heads // cache.shape[1], 0)

    def _scores(self, index, q, k):
        options = self._options
        (_, rows, head_dim), keys = q.shape, k.shape[1]
        scale = options.get("scale", 1 / math.sqrt(head_dim))
        scores = self._round(self._round(q @ k.swapaxes(1, 2)) * scale)
        if cap := options.get("softcap"):
            scores = self._round(cap * self._round(np.tanh(scores / cap)))

        first = (
            0 if "top_left" in (options.get("causal"), options.get("alignment")) else keys - rows
        )
        if "q_offset" in options:
            first = _of_sequence(options["q_offset"], index)
        ahead = np.arange(keys) - (first + np.arange(rows))[:, None]
        if "alibi_slopes" in options:
            slopes = self._numbers(options["alibi_slopes"])
            slopes = slopes[index % len(slopes)] if slopes.ndim == 2 else slopes
            scores = self._round(scores - slopes[:, None, None] * self._numbers(abs(ahead)))

        visible = ahead <= 0 if options.get("causal") else np.ones_like(ahead, bool)
        for side, reach in zip((-1, 1), options.get("window", (-1, -1)), strict=True):
            if reach not in (None, -1):
                visible = visible & (side * ahead <= reach)
        if "mask" in options:
            mask = np.array(options["mask"], ndmin=4)
            mask = mask[index % len(mask), :, :rows, :keys]
            if mask.dtype == bool:
                visible = visible & mask
            else:
                scores = self._round(scores + self._numbers(mask))
        return np.where(visible, scores, -np.inf)

    def _drop(self, index, probabilities):
        probability = self._options.get("dropout", 0)
        if not (probability and self._options.get("training")):
            return probabilities
        seed, offset = (
            _of_sequence(self._options.get(n, 0), 0) for n in ("seed", "dropout_offset")
        )
        kept = kept_by_dropout(probability, seed, offset, index, probabilities.shape)
        return self._round(np.where(kept, probabilities / (1 - probability), 0))
