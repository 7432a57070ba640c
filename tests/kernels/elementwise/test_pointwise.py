"""Each pointwise mode, on its own."""

import ml_dtypes
import numpy as np
import pytest

from reference import pointwise as reference
from support.one_call import WIDE_FLOATS, assert_same_bits, call, random_codes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

EXTREMES = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, 1, -1, 1e-30, -1e-30, 80, -80, 200, -200, 1e30, -1e30]
EXTREMES += [np.inf, -np.inf, np.nan]
ATTRIBUTES = [
    ("relu", {"relu_lower_clip": -1.0, "relu_upper_clip": 6.0}),
    ("relu", {"relu_slope": 0.25}),
    ("relu", {"relu_lower_clip": -1.0, "relu_upper_clip": 2.0, "relu_slope": 0.5}),
    ("swish", {"swish_beta": 2.0}),
    ("swish", {"swish_beta": -0.5}),
    ("elu", {"elu_alpha": 1.5}),
    ("softplus", {"softplus_beta": 4.0}),
    ("softplus", {"softplus_beta": -2.0}),
]


def samples(rng, dtype, count=1500):
    spread = rng.standard_normal(count) * rng.choice([0.01, 1, 5], count)
    return np.concatenate([EXTREMES, spread]).astype(dtype)


def assert_within_ulps(result, expected, inputs, label, condition=0.0):
    """Holds each element to 0.6 ulp of its own type, plus four of the compute type.

    `condition` is how much the formula itself magnifies an ulp of error in an inner term.
    """
    __tracebackhide__ = True
    info = ml_dtypes.finfo(result.y.dtype)
    compute = np.finfo(np.float64 if result.y.dtype == np.float64 else np.float32)
    relative = 0.6 * float(info.eps) + (4 + condition) * float(compute.eps)
    # A gate may underflow while its product with x is still a hundred times larger.
    floor = max(float(info.smallest_subnormal), 128 * float(compute.smallest_normal))
    actual = result.y.astype(np.float64)
    rounded = expected.astype(result.y.dtype).astype(np.float64)
    is_close = np.abs(actual - expected) <= relative * np.abs(expected) + floor
    is_right = is_close & np.isfinite(expected) | (actual == rounded)
    wrong = np.flatnonzero(~(is_right | np.isnan(actual) & np.isnan(expected)))
    shown = [([float(x[i]) for x in inputs], actual[i], expected[i]) for i in wrong[:6]]
    assert not shown, f"{label}: {len(wrong)} wrong; (inputs, got, expected): {shown}; {result}"


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_functions_of_one_input(client, rng, dtype):
    x = samples(rng, dtype)
    wide = x.astype(np.float64)
    tail = np.clip(np.nan_to_num(-wide), 0, 40)
    # The size of the exponent in each one's negative tail.
    conditions = {"gelu": tail**2, "gelu_tanh": 2 * (1.6 * tail + 0.08 * tail**3)}
    for mode, attributes in [*((mode, {}) for mode in reference.UNARY), *ATTRIBUTES]:
        result = call(
            client, lambda g, x, m=mode, a=attributes: g.pointwise(m, x, **a), x, dtype=dtype
        )
        expected = reference.UNARY[mode](wide, **attributes)
        assert_within_ulps(result, expected, [x], (mode, attributes), conditions.get(mode, 0))


@pytest.mark.parametrize("dtype", WIDE_FLOATS)
def test_functions_of_two_inputs(client, rng, dtype):
    grid = np.array(np.meshgrid(EXTREMES, EXTREMES)).reshape(2, -1)
    a, b = (np.concatenate([row.astype(dtype), samples(rng, dtype)]) for row in grid)
    wide = a.astype(np.float64), b.astype(np.float64)
    for mode, function in reference.BINARY.items():
        result = call(client, lambda g, a, b, m=mode: g.pointwise(m, a, b), a, b, dtype=dtype)
        assert_within_ulps(result, function(*wide), [a, b], mode)
    for mode, function in reference.PREDICATES.items():
        result = call(client, lambda g, a, b, m=mode: g.pointwise(m, a, b), a, b, dtype=dtype)
        assert_same_bits(result.y, function(*wide), f"{mode}; {result}", inputs=a)
    assert_same_bits(call(client, lambda g, a: ~a, a, dtype=dtype).y, wide[0] == 0)


@pytest.mark.parametrize("mode", ["add", "sub", "mul", "div", "max"])
@pytest.mark.parametrize("constant", [0.0, -1.75])
def test_a_constant_on_either_side_is_exact(client, rng, mode, constant):
    x = samples(rng, np.float32)
    x = x[x != 0] if mode == "max" else x  # Which of two zeros is larger is left open.
    function, number = reference.BINARY[mode], np.float32(constant)
    right = call(client, lambda g, x: g.pointwise(mode, x, constant), x)
    left = call(client, lambda g, x: g.pointwise(mode, constant, x), x)
    assert_same_bits(right.y, function(x, number), right, inputs=x, any_nan=True)
    assert_same_bits(left.y, function(number, x), left, inputs=x, any_nan=True)


def test_a_square_is_a_product(client, rng):
    x = samples(rng, np.float32)
    result = call(client, lambda g, x: x**2, x)
    assert_same_bits(result.y, x * x, result, inputs=x, any_nan=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_integer_arithmetic_is_exact_and_wraps(client, rng, dtype):
    a, b = (random_codes(rng, 500, dtype) for _ in range(2))
    a[:50] = b[:50]
    exact = ["add", "sub", "mul", "min", "max"]
    for mode, function in ({m: reference.BINARY[m] for m in exact} | reference.PREDICATES).items():
        result = call(client, lambda g, a, b, m=mode: g.pointwise(m, a, b), a, b)
        assert_same_bits(result.y, function(a, b), f"{mode}; {result}")
    assert_same_bits(call(client, lambda g, a: -a, a).y, -a)
    assert_same_bits(call(client, lambda g, a: abs(a), a).y, np.abs(a))
    clipped = call(client, lambda g, a: g.relu(a, lower=3, dtype=dtype, compute=np.int64), a)
    assert_same_bits(clipped.y, np.maximum(a, 3))


def test_integer_quotients_truncate_and_never_trap(client):
    a = np.array([7, -7, 7, -7, 5, -(2**63), 2**62 + 1])
    b = np.array([2, 2, -2, -2, 0, -1, 1])
    assert call(client, lambda g, a, b: g.pointwise("div", a, b), a, b).y.tolist() == [
        3,
        -3,
        -3,
        3,
        0,
        -(2**63),
        2**62 + 1,
    ]


def test_integer_powers(client):
    base, exponent = np.array([3, -2, 0, 5, -1, -1, 1, 0]), np.array([39, 5, 0, -1, -3, -4, -9, -1])
    options = {"dtype": np.int64, "compute": np.int64}
    result = call(client, lambda g, a, b: g.pointwise("pow", a, b, **options), base, exponent)
    assert result.y.tolist() == [3**39, -32, 1, 0, -1, 1, 1, 0]


def test_a_real_function_of_integers_is_not_truncated(client):
    x = np.arange(1, 40, dtype=np.int32)
    result = call(client, lambda g, x: g.sqrt(x), x)
    assert_within_ulps(result, np.sqrt(x.astype(np.float64)), [x], "sqrt")


@pytest.mark.parametrize("dtype", [*WIDE_FLOATS, np.int64, np.int8, np.bool_])
def test_select_loses_nothing_whatever_the_compute_type(client, rng, dtype):
    condition = rng.random((9, 1)) < 0.5
    a, b = random_codes(rng, (9, 40), dtype), random_codes(rng, 40, dtype)
    options = {"dtype": dtype, "compute": np.float32}
    result = call(client, lambda g, *xs: g.select(*xs, **options), condition, a, b)
    assert_same_bits(result.y, np.where(condition, a, b), result, any_nan=True)
