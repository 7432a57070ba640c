"""Random shapes, strides, types and combinations of variants, against the float64 oracle.

KERNELWIRE_ATTENTION_CASES sets the number of cases per kernel.
"""

import math
import os

import numpy as np
import pytest

from support.attention_inputs import FP8S, HALVES, normal, offsets_of, paged, poisoned, qkv, ragged

CASES = int(os.environ.get("KERNELWIRE_ATTENTION_CASES", "300"))
CASES_PER_TEST = 25

FLASH_HEAD_DIMS = (1, 7, 32, 33, 64, 64, 64, 80, 96, 100, 128, 128, 128, 160, 192, 255, 256, 256)
WIDE_HEAD_DIMS = (8, 64, 100, 128, 257, 320, 512, 512, 576, 648, 1024)
HEAD_DIMS = {
    "flash_attn": FLASH_HEAD_DIMS,
    "mem_efficient": WIDE_HEAD_DIMS,
    "math": (*FLASH_HEAD_DIMS, 300, 1030),
}
TYPES = {
    "flash_attn": HALVES,
    "mem_efficient": (*HALVES, np.float32),
    "math": (*HALVES, np.float32, np.float64),
}
# Batch and heads shrink until the scores and the operands' elements together are so few.
WORK_LIMIT = 300_000


class Case:
    """The arguments of one call that `kernel` can take."""

    def __init__(self, kernel, seed):
        self._kernel = kernel
        self._rng = np.random.default_rng(seed)
        self._is_hopper = "hopper" in kernel.name
        self._is_decode = kernel.name.endswith("decode")
        self._layouts = {}
        self.arguments = {}
        self._draw_operands()
        self._draw_cache_types()
        self._draw_positions()
        self._draw_score_changes()
        self._draw_query_lengths()
        self._draw_key_lengths()
        self._draw_outputs()

    def __str__(self):
        def describe(name, value):
            if not isinstance(value, np.ndarray):
                return f"{name}={value!r}"
            shown = value.tolist() if value.ndim == 1 and value.size < 9 else list(value.shape)
            return f"{name}={value.dtype}{shown}{self._layouts.get(name, '')}"

        return ", ".join(describe(*item) for item in self.arguments.items())

    def place(self, name, array):
        """The same elements, sometimes in resident memory with other strides."""
        if self._chance(0.75):
            return array
        order = [*self._rng.permutation(array.ndim - 1), array.ndim - 1]
        if self._chance(0.2):
            self._rng.shuffle(order)
        step, gap, offset = self._pick((1, 0, 0), (1, 8, 8), (1, 16, 0), (1, 3, 1), (2, 0, 0))
        strides, end = [0] * array.ndim, step
        for axis in reversed(order):
            first = array.take([0], axis)
            if array.tobytes() != np.broadcast_to(first, array.shape).tobytes():
                strides[axis], end = end, end * array.shape[axis] + gap
        if array.ndim == 3 and name != "mask":
            # Ragged offsets count rows, so those must lie apart.
            strides[0] = strides[0] or end
        codes = array.view(f"u{array.itemsize}")
        places = offset + sum(
            i * s for i, s in zip(np.indices(array.shape, sparse=True), strides, strict=True)
        )
        # All ones is NaN in every float type, and -1 as an index.
        storage = np.full(places.max() + 1, 1 if array.dtype == bool else -1).astype(codes.dtype)
        storage[places] = codes
        self._layouts[name] = f"@{offset}+{strides}"
        resident = self._kernel.client.upload(storage.view(array.dtype))
        return resident.view(array.shape, strides, offset)

    def _chance(self, probability):
        return self._rng.random() < probability

    def _pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def _between(self, low, high, shape=None):
        return self._rng.integers(low, high, shape, endpoint=True)

    def _indices(self, numbers):
        return np.array(numbers, self._pick(np.int32, np.int64))

    def _length(self):
        at_a_tile = self._pick(16, 32, 64, 128, 192, 256, 384, 512) + self._between(-1, 1)
        return int(self._pick(1, at_a_tile, *self._between(2, [20, 150, 300, 600])))

    def _lengths(self, most):
        return [
            int(self._pick(0, 1, most, most, *self._between(1, most, 4)))
            for _ in range(self._batch)
        ]

    def _draw_operands(self):
        head_dims = [self._pick(*HEAD_DIMS[self._kernel.backend]) for _ in range(2)]
        if self._chance(0.7):
            head_dims[1] = head_dims[0]
        self._q_len = self._length()
        self._kv_len = self._q_len if self._chance(0.3) else self._length()
        counts = [self._pick(1, 2, 3, 5), self._pick(1, 2, 3), self._pick(1, 1, 2, 4, 5)]
        if self._is_decode:
            counts = [self._pick(1, 2, 5, 33, 70), self._pick(1, 2, 3), self._pick(1, 2, 4, 5, 16)]
            self._q_len = int(self._pick(1, 1, 64 // counts[2], self._between(1, 64 // counts[2])))
            self._kv_len *= self._pick(1, 1, 5)
            if self._q_len > 8 and counts[0] == 70:
                counts[1] = 1  # More short sequences than multiprocessors would go to prefill.
        work = self._q_len * self._kv_len + (self._q_len + self._kv_len) * max(head_dims) // 2
        while math.prod(counts) > 2 and work * math.prod(counts) > WORK_LIMIT:
            index = self._rng.integers(3)
            counts[index] = max(counts[index] - 1, 1)
        self._batch, self._kv_heads, self._heads = counts[0], counts[1], counts[1] * counts[2]
        self._dtype = self._pick(*TYPES[self._kernel.backend])
        q, k, v = qkv(
            self._rng,
            self._q_len,
            self._kv_len,
            batch=self._batch,
            heads=(self._heads, self._kv_heads),
            head_dims=head_dims,
            dtype=self._dtype,
        )
        if head_dims[1] < 8:
            v = abs(v)  # A few sums that cancel would leave the accuracy rule no scale.
        if self._chance(0.1):
            k, v = (np.broadcast_to(x[:1], x.shape).copy() for x in (k, v))
        self.arguments |= {"q": q, "k": k, "v": v}

    def _draw_cache_types(self):
        narrow = self._pick(*FP8S) if not self._is_hopper and self._chance(0.2) else None
        if self._is_decode and self._chance(0.5):
            narrow = self._pick(*FP8S)
        for name in ("k", "v"):
            if narrow and (self._is_decode or self._chance(0.9)):
                self.arguments[name] = self.arguments[name].astype(narrow)
            if self._chance(0.8 if narrow else 0.05):
                scales = self._rng.uniform(0.3, 1.5, self._pick(1, self._kv_heads))
                self.arguments[f"{name}_scale"] = scales.astype(np.float32)

    def _draw_positions(self):
        causal = self._pick(False, False, True, True, "top_left")
        self.arguments["causal"] = causal
        if not causal and self._chance(0.3):
            self.arguments["alignment"] = "top_left"
        if self._chance(0.3):
            self.arguments["window"] = tuple(
                int(self._pick(-1, 0, 2**40, *self._between(1, [8, 100, 300]))) for _ in range(2)
            )
        if self._chance(0.12):
            offsets = self._between(-self._q_len, self._kv_len, self._pick(1, self._batch))
            self.arguments["q_offset"] = self._indices(offsets)

    def _draw_score_changes(self):
        arguments, heads = self.arguments, self._heads
        if self._chance(0.3):
            arguments["scale"] = self._pick(0, -1, 0.5, 2, 6) / math.sqrt(arguments["q"].shape[-1])
        if self._chance(0.15):
            arguments["sinks"] = 3 * normal(self._rng, heads, np.float32)
        if self._chance(0.15):
            arguments["softcap"] = self._pick(0.5, 5.0, 30.0)
        if self._chance(0.15):
            slopes = self._between(0, 64, self._pick([heads], [self._batch, heads])) / 256
            arguments["alibi_slopes"] = slopes.astype(np.float32)
        if self._chance(0.25):
            arguments["mask"] = self._mask()
        if self._chance(0.15):
            arguments["dropout"] = self._pick(0.125, 0.25, 0.5)
            arguments["training"] = self._chance(0.85)
            arguments["seed"] = 0
            for name in ("seed", "dropout_offset"):
                if self._chance(0.8):
                    arguments[name] = self._between(-(2**63), 2**63 - 1, 1)

    def _mask(self):
        shape = [self._pick(1, size) for size in (self._batch, self._heads)]
        shape += [self._pick(1, size, size, size) for size in (self._q_len, self._kv_len)]
        shape = shape[self._pick(0, 0, 1, 2, 3) :]
        keeps = self._rng.random(shape) < self._pick(0.02, 0.5, 0.9)
        if self._chance(0.5):
            return keeps
        bias = np.where(keeps, 2 * normal(self._rng, shape, np.float32), -np.inf)
        return bias.astype(self._pick(self._dtype, self._dtype, np.float32))

    def _draw_query_lengths(self):
        arguments = self.arguments
        lengths = room = self._lengths(self._q_len)
        if has_lengths := self._chance(0.25):
            arguments["q"] = poisoned(arguments["q"], lengths)
            arguments["q_lens"] = self._indices(lengths)
        if self._chance(0.3):
            if has_lengths:
                room = self._between(lengths, self._q_len)
            spare_rows = self._pick(0, 0, 1, 130) if sum(room) else 1
            if self._is_decode and sum(room) + spare_rows > min(64, self._batch * self._q_len):
                return  # Whether decode takes more depends on the keys.
            arguments["q"] = ragged(arguments["q"], room, spare_rows)
            arguments["q_ragged_offsets"] = self._indices(offsets_of(room))

    def _draw_key_lengths(self):
        arguments = self.arguments
        k, v = arguments["k"], arguments["v"]
        lengths = room = self._lengths(self._kv_len)
        is_ragged = "q_ragged_offsets" in arguments and self._chance(0.6)
        is_paged = not is_ragged and self._chance(0.3)
        if has_lengths := is_paged or self._chance(0.3):
            k, v = poisoned(k, lengths), poisoned(v, lengths)
            arguments["kv_lens"] = self._indices(lengths)
        if is_paged:
            takes_any = self._is_decode or not self._is_hopper
            sizes = (8, 16, 64, 128, 200, 256) + ((1, 3, 100) if takes_any else ())
            page_size = self._pick(*sizes)
            k, v, arguments["page_table"] = paged(self._rng, k, v, lengths, page_size)
            self._widen_mask(arguments["page_table"].shape[1] * page_size)
        elif is_ragged:
            if has_lengths:
                room = self._between(lengths, self._kv_len)
            spare_rows = self._pick(0, 5) if sum(room) else 1
            k, v = ragged(k, room, spare_rows), ragged(v, room, spare_rows)
            arguments["kv_ragged_offsets"] = self._indices(offsets_of(room))
        arguments |= {"k": k, "v": v}

    def _widen_mask(self, keys):
        if (mask := self.arguments.get("mask")) is not None and mask.shape[-1] > 1:
            self.arguments["mask"] = mask.take(np.arange(keys), -1, mode="wrap")

    def _draw_outputs(self):
        arguments = self.arguments
        if self._kernel.backend == "math" and self._chance(0.3):
            arguments["return_softmax"] = True
        if self._dtype in HALVES and not self._is_hopper and self._chance(0.1):
            arguments["dtype"] = self._pick(np.float32, np.float32, *HALVES)
        if arguments["q"].ndim == 4 and self._chance(0.2):
            row = arguments["v"].shape[-1] + self._pick(0, 0, 1, 8)
            head = row * self._q_len
            arguments["o_strides"] = [head * self._heads, row, head, 1]


@pytest.mark.parametrize("first_seed", range(0, CASES, CASES_PER_TEST))
def test_random_cases_match_the_oracle(kernel, first_seed):
    failures = []
    for seed in range(first_seed, first_seed + CASES_PER_TEST):
        case = Case(kernel, seed)
        try:
            kernel.check(**case.arguments, place=case.place)
        except AssertionError as error:
            failures.append(f"seed {seed}: {case}\n{error}")
        except Exception as error:
            error.add_note(f"seed {seed}: {case}")
            raise
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
