"""The portable kernels for quantized weights: reading them in place, and widening them."""

import numpy as np
import pytest

import kernelwire as kw
from kernels.matmul.test_quantized_matmul import WEIGHTS, check, scales, values
from reference import matmul as reference
from reference.accuracy import assert_accurate
from support.one_call import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    INT4,
    assert_same_bits,
    both_layouts,
    random_codes,
)

pytestmark = pytest.mark.gpu

PACKED, BLAS = "packed_matmul", "cublaslt"
HALVES = [BFLOAT16, np.float16]


def serve_without(launcher, kernel):
    server = launcher.start(
        f"--disable_kernels=skinny_matmul,swap_ab_matmul,scaled_fp8_matmul,{kernel}"
    )
    yield server.connect()
    launcher.finish(server)


@pytest.fixture(scope="session")
def packed(launcher):
    yield from serve_without(launcher, BLAS)


@pytest.fixture(scope="session")
def widening(launcher):
    yield from serve_without(launcher, PACKED)


def tables(rng, shape, b_type, scale_type, has_zero_point):
    zero_point = {"b_zero_point": values(rng, shape, b_type)} if has_zero_point else {}
    return {"b_scale": scales(rng, shape, scale_type), **zero_point}


@pytest.mark.parametrize(
    ("b_type", "scale_type", "has_zero_point"), [*WEIGHTS, (E2M1, E4M3, False)]
)
@pytest.mark.parametrize("a_type", HALVES)
def test_formats_and_blocks(packed, widening, rng, b_type, scale_type, has_zero_point, a_type):
    k, n = 1152, 160
    a, b = values(rng, (5, k), a_type), values(rng, (k, n), b_type)
    for stored in both_layouts(b):
        for shape in [(k // 8, n), (k // 32, n), (k // 128, n // 32), (n,)]:
            options = tables(rng, shape, b_type, scale_type, has_zero_point)
            assert check(widening, a, stored, a_type, **options) == [BLAS]
            if b_type not in (E2M3, E3M2):
                assert check(packed, a, stored, a_type, **options) == [PACKED]


@pytest.mark.parametrize("rows", [1, 17, 49, 81, 129, 170])
@pytest.mark.parametrize(("k", "n"), [(32, 32), (224, 288), (4128, 96)])
@pytest.mark.parametrize("b_type", [INT4, np.int8])
def test_every_tile_and_edge(packed, rng, rows, k, n, b_type):
    a, b = values(rng, (rows, k), BFLOAT16), values(rng, (k, n), b_type)
    options = tables(rng, (k // 32, n), b_type, BFLOAT16, has_zero_point=True)
    row_major, column_major = both_layouts(b)
    assert check(packed, a, row_major, BFLOAT16, **options) == [PACKED]
    bias = values(rng, n - 3, BFLOAT16)
    options = {name: both_layouts(table[:, 3:])[1] for name, table in options.items()}
    assert check(packed, a, column_major[:, 3:], BFLOAT16, bias, "relu", **options) == [PACKED]


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3, 5, 512), (512, 64)), ((4, 20, 512), (2, 512, 64)), ((500, 64), (3, 64, 32))],
)
def test_batches_and_transposed_activations(packed, widening, rng, a_shape, b_shape):
    a, b = values(rng, a_shape, np.float16), values(rng, b_shape, INT4)
    options = tables(rng, (*b_shape[:-2], 2, b_shape[-1]), INT4, np.float16, has_zero_point=True)
    for a_stored in both_layouts(a):
        for b_stored in both_layouts(b):
            assert check(packed, a_stored, b_stored, np.float16, **options) == [PACKED]
            assert check(widening, a_stored, b_stored, np.float16, **options) == [BLAS]


@pytest.mark.parametrize("dtype", HALVES)
def test_block_scales_on_both_inputs_multiply_in_16_bits(packed, widening, rng, dtype):
    a, b = values(rng, (71, 384), E4M3), values(rng, (256, 384), E4M3).T
    blocks = {"a_scale": scales(rng, (71, 3)), "b_scale": scales(rng, (3, 2))}
    assert check(packed, a, b, dtype, dtype=dtype, **blocks) == [PACKED]
    assert check(widening, a, b, dtype, dtype=dtype, **blocks) == [BLAS]


@pytest.mark.parametrize("dtype", [E4M3, np.int8])
def test_the_second_pass_over_many_rows(widening, rng, dtype):
    a, b = values(rng, (3, 343, 32), dtype), values(rng, (1040, 32), dtype).T
    lines = {"a_scale": scales(rng, (3, 343, 1)) / 16, "b_scale": scales(rng, 1040)}
    bias = values(rng, 1040, BFLOAT16)
    assert check(widening, a, b, BFLOAT16, bias, "swish", dtype=BFLOAT16, **lines) == [BLAS]


def test_a_nan_weight_spoils_only_its_column(packed, rng):
    a, b = values(rng, (3, 64), BFLOAT16), values(rng, (64, 64), E4M3)
    b[np.arange(0, 64, 3), np.arange(0, 64, 3)] = np.nan
    for stored in both_layouts(b):
        assert (np.isnan(packed.matmul(a, stored)) == (np.arange(64) % 3 == 0)).all()


@pytest.mark.parametrize("b_type", sorted({b_type for b_type, _, _ in WEIGHTS}, key=str))
@pytest.mark.parametrize("a_type", HALVES)
def test_every_code_is_widened_exactly(packed, rng, a_type, b_type):
    b = random_codes(rng, (32, 256), b_type)
    b[~np.isfinite(b.astype(np.float32))] = 0
    for stored in both_layouts(b):
        y = packed.matmul(np.eye(32, dtype=a_type), stored)
        assert_same_bits(y + a_type(0), b.astype(a_type) + a_type(0))


def test_one_plan_takes_any_number_of_rows(packed, rng):
    b, scale = values(rng, (2048, 64), INT4), scales(rng, (16, 64), BFLOAT16)
    g = kw.Graph(BFLOAT16)
    a = g.input("a", [g.dim("rows", 700), 2048])
    g.output("y", g.matmul(a, g.input_like("b", b), b_scale=g.input_like("scale", scale)))
    plan = packed.compile(g)
    for rows in (1, 33, 70, 130, 256, 257, 700):
        terms = values(rng, (rows, 2048), BFLOAT16), reference.scaled(b, scale)
        y = plan(a=terms[0], b=b, scale=scale)["y"]
        assert_accurate(y, reference.matmul(*terms), reference.matmul(*terms, rounding=BFLOAT16))
