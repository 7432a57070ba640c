"""Integer weights in groups, as GPTQ, AWQ and compressed-tensors pack them into 32-bit words."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Collection

import numpy as np

from kernelwire._error import invalid
from kernelwire._saving.saved_model import LazyWeight
from kernelwire._tensors.dtypes import INT32, Array, as_dtype
from kernelwire.models.config import Config
from kernelwire.models.errors import require, unsupported
from kernelwire.models.formats.stored_layer import Reader, StoredLayer, count_blocks, unpack
from kernelwire.models.matrix import Matrix, mapped

_WORDS = ["I32"]
# The nibble of a word that holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def gptq(settings: Config) -> Reader:
    """The first pattern of `dynamic` that matches a layer's name overrides its settings."""
    usual, dynamic = _uniform_gptq(settings), settings.section("dynamic")
    rules = []
    for pattern in dynamic:
        if pattern.startswith("-:"):  # Its layers are stored unquantized.
            continue
        try:
            matches = re.compile(pattern.removeprefix("+:")).match
        except re.error as error:
            raise invalid(f"{dynamic.place}: {pattern} is no regular expression: {error}") from None
        overrides = dynamic.section(pattern)
        rules.append((matches, _uniform_gptq(Config(overrides.place, settings | overrides))))

    def read(layer: StoredLayer) -> Matrix | None:
        if not layer.has("qweight"):
            return None
        name = layer.tensors.key(layer.name_of("qweight")).removesuffix(".qweight")
        return next((reader for matches, reader in rules if matches(name)), usual)(layer)

    return read


def _uniform_gptq(settings: Config) -> Reader:
    bits, group_size = bits_of(settings, "bits"), _group_size(settings)
    is_symmetric, is_sorted = settings.flag("sym", True), settings.flag("desc_act")
    setting = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    # The first version stores each zero point less one.
    zero_offset = int(settings.choice(setting, ["gptq", "gptq_v2"], "gptq") == "gptq")
    settings.require_default("is_marlin_format", False)
    settings.require_default("rotation")

    def read(layer: StoredLayer) -> Matrix:
        size = group_size or layer.inputs
        outputs = layer.claim("qweight", [_words(layer.inputs, bits), layer.outputs], _WORDS)[1]
        groups = layer.claim("scales", [count_blocks(layer.inputs, size), outputs])[0]
        layer.claim("qzeros", [groups, _words(outputs, bits)], _WORDS)

        def zero_points() -> Array:
            stored = unpack(layer.read("qzeros"), bits)[:, :outputs].T
            return np.asarray((stored + zero_offset) & (2**bits - 1))

        # What goes without saying is checked as it loads, and then left out.
        implied: dict[str, tuple[Callable[[], Array], Array | int]] = {}
        if is_symmetric:
            implied["qzeros"] = zero_points, 2 ** (bits - 1)
        if layer.has("g_idx") and not is_sorted:
            layer.claim("g_idx", [layer.inputs], _WORDS)
            implied["g_idx"] = lambda: layer.read("g_idx") - np.arange(layer.inputs) // size, 0
        if layer.has("bias") and not layer.has_bias:  # Older writers give every layer one.
            layer.claim("bias", [outputs])
            implied["bias"] = lambda: layer.read("bias"), 0

        def codes() -> Array:
            for part, (load, expected) in implied.items():
                if (load() != expected).any():
                    name = layer.name_of(part)
                    raise unsupported(name, f"{name} contradicts {settings.place}")
            return unpack(layer.read("qweight").T, bits)

        zeros = None if is_symmetric else zero_points
        matrix = _matrix(layer, outputs, bits, size, codes, lambda: layer.read("scales").T, zeros)
        return _sort_columns(matrix, layer, "g_idx", size) if is_sorted else matrix

    return read


def awq(settings: Config) -> Reader:
    require("bits", settings.integer("bits", 4), [4], settings.place)
    group_size = _group_size(settings)
    for setting in ("version", "format"):
        require(setting, settings.text(setting, "gemm").lower(), ["gemm"], settings.place)
    settings.require_default("zero_point", True)
    if settings.get("backend") == "llm-awq":  # It packs in an order of its own.
        settings.require_default("backend", "autoawq")

    def read(layer: StoredLayer) -> Matrix | None:
        if not layer.has("qweight"):
            return None
        size = group_size or layer.inputs
        groups, outputs = layer.claim("scales", [count_blocks(layer.inputs, size), layer.outputs])
        layer.claim("qweight", [layer.inputs, _words(outputs, 4)], _WORDS)
        layer.claim("qzeros", [groups, _words(outputs, 4)], _WORDS)

        def by_output(part: str) -> Array:
            words = np.ascontiguousarray(layer.read(part).T)
            codes = [(words >> 4 * nibble).astype(np.uint8) & 15 for nibble in _AWQ_NIBBLES]
            return np.stack(codes, axis=1).reshape(-1, words.shape[1])[:outputs]

        return _matrix(
            layer,
            outputs,
            4,
            size,
            lambda: by_output("qweight"),
            lambda: layer.read("scales").T,
            lambda: by_output("qzeros"),
        )

    return read


def pack_quantized(layer: StoredLayer, schemes: Collection[tuple[int, int]]) -> Matrix:
    """compressed-tensors' layout. The shapes tell which (bits, group size) the layer has."""
    outputs, words = layer.claim("weight_packed", [layer.outputs, None], _WORDS)
    groups = layer.claim("weight_scale", [outputs, None])[1]
    for bits, group_size in schemes:
        size = group_size or layer.inputs
        if (words, groups) == (_words(layer.inputs, bits), count_blocks(layer.inputs, size)):
            break
    else:
        found = f"{words} words and {groups} scales for {layer.inputs} inputs"
        raise invalid(f"{layer.name} has {found}, which fits none of the config_groups")
    if layer.has("weight_shape"):
        layer.claim("weight_shape", [2], ["I32", "I64"])
    if has_zero_points := layer.has("weight_zero_point"):
        layer.claim("weight_zero_point", [_words(outputs, bits), groups], _WORDS)

    def zero_points() -> Array:
        return unpack(layer.read("weight_zero_point").T, bits).T

    matrix = _matrix(
        layer,
        outputs,
        bits,
        size,
        lambda: unpack(layer.read("weight_packed"), bits),
        lambda: layer.read("weight_scale"),
        zero_points if has_zero_points else None,
    )
    is_sorted = layer.has("weight_g_idx")
    return _sort_columns(matrix, layer, "weight_g_idx", size) if is_sorted else matrix


def bits_of(settings: Config, name: str) -> int:
    require(name, settings.integer(name), [4, 8], settings.place)
    return settings.integer(name)


def _group_size(settings: Config) -> int:
    """0 is a whole row."""
    return max(settings.integer("group_size", 128, minimum=-1), 0)


def _words(count: int, bits: int) -> int:
    return count_blocks(count, 32 // bits)


def _matrix(
    layer: StoredLayer,
    outputs: int,
    bits: int,
    group_size: int,
    codes: Callable[[], Array],
    scales: Callable[[], Array],
    zero_points: Callable[[], Array] | None,
) -> Matrix:
    """From unsigned codes and zero points, by output. Kernels take both less half their range."""
    dtype, block = as_dtype(f"int{bits}"), (1, group_size)

    def signed(unsigned: Array) -> Array:
        return (unsigned ^ np.uint8(2 ** (bits - 1))).view(dtype)

    return dataclasses.replace(
        layer.matrix(outputs, dtype, lambda: signed(codes()[:, : layer.inputs])),
        scales=layer.by_group(outputs, block, layer.dtype, scales),
        zero_points=zero_points
        and layer.by_group(outputs, block, dtype, lambda: signed(zero_points())),
    )


def _sort_columns(matrix: Matrix, layer: StoredLayer, part: str, group_size: int) -> Matrix:
    """Brings each group's columns together, where the tensor `part` gives each one's group."""
    layer.claim(part, [layer.inputs], _WORDS)

    def order() -> Array:
        groups = layer.read(part)
        order = np.argsort(groups, kind="stable").astype(INT32)
        if (groups[order] != np.arange(layer.inputs) // group_size).any():
            raise invalid(f"{layer.name_of(part)} does not give each group {group_size} inputs")
        return order

    return dataclasses.replace(
        matrix,
        values=mapped(matrix.values, lambda values: np.take(values, order(), axis=1)),
        order=LazyWeight((layer.inputs,), INT32, order),
        order_name=layer.name_of(part),
    )
