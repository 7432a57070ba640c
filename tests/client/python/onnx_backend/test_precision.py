"""An op that becomes several nodes loses nothing between them.

Each case runs with its operands as inputs, and as constants, which the importer may fold. The
expected values are exact ones, which the output's type holds or which are rounded to it once.
"""

import math
from fractions import Fraction

import numpy as np
import onnx
import pytest

import kernelwire as kw
from kernelwire import onnx_backend
from support.one_call import BFLOAT16

f16, f32, f64, i32, i64, u8 = np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8
LAST = 2**63 - 1


def bf16(elements):
    return np.array(elements, BFLOAT16)


def model_of(op, operands, attributes, outputs=1, constant=()):
    """One node. The operands at the indices in `constant` are initializers."""
    arrays = {f"x{index}": np.asarray(operand) for index, operand in enumerate(operands)}
    weights = {f"x{index}" for index in constant}
    results = [f"y{index}" for index in range(outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, arrays, results, **attributes)],
        op,
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
            if name not in weights
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(arrays[name], name) for name in sorted(weights)],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 27)])
    return model, {name: array for name, array in arrays.items() if name not in weights}


def case(name, op, operands, expected, **attributes):
    return pytest.param(op, operands, attributes, expected, id=f"{op}-{name}")


def reduction(name, op, x, expected):
    return case(name, op, [x], np.array([expected], x.dtype))


def l2_norm(name, x):
    return reduction(name, "ReduceL2", x, math.isqrt(sum(n * n for n in x.tolist())))


def mean(name, x):
    return reduction(name, "ReduceMean", x, int(Fraction(sum(x.tolist()), x.size)))


BIG = f16([[256]])
# Its root mean square is 1 and its mean 0, so the norms leave it as it is.
UNIT = f16([[1, -1]])
NEAR_THREE = f16(np.linspace(-3, -2.5, 64))
RAMP = NEAR_THREE.astype(f64) / 6 + 0.5

CASES = [
    case("alpha", "Gemm", [BIG, BIG], f16([[32768]]), alpha=0.5),
    case("alpha-underflow", "Gemm", [f16([[2**-14]])] * 2, f16([[2**-12]]), alpha=2.0**16),
    case("bias", "Gemm", [BIG, BIG, f16([-32768])], f16([[32768]])),
    case("matrix", "Gemm", [f16([[256], [1]]), BIG, f16([[-32768], [1]])], f16([[32768], [257]])),
    case("beta", "Gemm", [BIG, BIG, f16([32768])], f16([[-32768]]), beta=-3.0),
    case("both", "Gemm", [BIG, BIG, f16([-49152])], f16([[32768]]), alpha=2.0, beta=2.0),
    case("bfloat16", "Gemm", [bf16([[256, 1]]), bf16([[1], [1]]), bf16([[-256]])], bf16([[1]])),
    case(
        "int64",
        "Gemm",
        [i64([[2**53 + 1]]), i64([[1]]), i64([1])],
        i64([[3 * 2**53 + 4]]),
        alpha=3.0,
    ),
    case("float16", "MatMul", [f16([[256, 256]]), f16([[256], [-255]])], f16([[256]])),
    case("int64", "MatMul", [i64([[2**31 + 1]])] * 2, i64([[(2**31 + 1) ** 2]])),
    case(
        "zero-points", "MatMulInteger", [u8([[1]]), u8([[2]]), u8(200), u8(255)], i32([[199 * 253]])
    ),
    case("float16", "Sum", [f16([6e4]), f16([6e4]), f16([-6e4])], f16([6e4])),
    case("many", "Sum", [f16([2048])] + [f16([1])] * 40, f16([2088])),
    case("broadcast", "Sum", [f16([6e4]), f16([6e4]), f16([-6e4] * 9)], f16([6e4] * 9)),
    case("many", "Mean", [f16([6e4])] * 20, f16([6e4])),
    case("bfloat16", "Mean", [bf16([3e38])] * 2, bf16([3e38])),
    case("float32", "Mean", [f32([3e38])] * 3, f32([3e38])),
    case("int64", "Max", [i64([2**62]), i64([2**62 + 1]), i64([0])], i64([2**62 + 1])),
    case(
        "int64", "Pow", [i64([3, -3, -1, 2]), i64([39, 39, -3, -1])], i64([3**39, -(3**39), -1, 0])
    ),
    case("float-exponent", "Pow", [i64([3, 10]), f32([39, 0.5])], i64([3**39, 3])),
    case("odd-exponent", "Pow", [f32([-1]), i64([2**24 + 1])], f32([-1])),
    case("large-exponent", "Pow", [f16([-1]), i32([70001])], f16([-1])),
    case("int64", "Div", [i64([LAST, -LAST]), i64([3])], i64([LAST // 3, -(LAST // 3)])),
    case("int64", "Mod", [i64([LAST, -LAST]), i64([10])], i64([LAST % 10, -LAST % 10])),
    case("int64", "Equal", [i64([2**62]), i64([2**62 + 1])], np.array([False])),
    case("int64", "Clip", [i64([LAST]), i64(0), i64(LAST - 1)], i64([LAST - 1])),
    case("int64", "Where", [np.array([True]), i64([LAST - 1]), i64([0])], i64([LAST - 1])),
    case("int64", "ArgMin", [i64([-LAST, -LAST - 1, 0])], i64([1])),
    case(
        "float16",
        "HardSigmoid",
        [NEAR_THREE],
        f16(NEAR_THREE.astype(f64) * 0.1875 + 0.5625),
        alpha=0.1875,
        beta=0.5625,
    ),
    case("float16", "HardSwish", [NEAR_THREE[8:]], f16(NEAR_THREE * RAMP)[8:]),
    case("bfloat16", "Cast", [f64([1 + 2**-8 + 2**-40])], bf16([1 + 2**-7]), to=16),
    case("int32", "Cast", [i32([2**30 + 2**22 + 1])], bf16([2**30 + 2**23]), to=16),
    case(
        "float32",
        "Range",
        [f32(-(2**127)), f32(1.5 * 2**127), f32(2**127)],
        f32([-(2**127), 0, 2**127]),
    ),
    case(
        "stash_type",
        "Range",
        [f16(-6e4), f16(6e4), f16(4e4)],
        f16([-6e4, -2e4, 2e4]),
        stash_type=10,
    ),
    case("int64", "Range", [i64(LAST - 2), i64(LAST), i64(1)], i64([LAST - 2, LAST - 1])),
    case("float16", "CumSum", [f16([6e4, 6e4, -6e4]), i64(0)], f16([6e4, np.inf, 6e4])),
    case("int64", "CumSum", [i64([2**62, 1]), i64(0)], i64([2**62, 2**62 + 1])),
    case("float16", "LogSoftmax", [f16(np.zeros(70_000))], f16([-math.log(70_000)] * 70_000)),
    case("float16", "LayerNormalization", [UNIT * 1024, f16([1, 1])], UNIT, epsilon=0.0),
    case(
        "scale-per-row",
        "LayerNormalization",
        [f16([[4, -1, -1, -1, -1]]), f16([[49152] * 5]), f16([[-49152] + [0] * 4])],
        f16([[49152] + [-24576] * 4]),
        epsilon=0.0,
    ),
    case(
        "scale-per-row",
        "RMSNormalization",
        [f16([[2**15, 2**-14, 0, 0]]), f16([[2**14] * 4])],
        f16([[2**15, 2**-14, 0, 0]]),
        epsilon=0.0,
    ),
    case("int32-scale", "QuantizeLinear", [i32([3 * 2**24 + 4]), i32(2**25 + 3)], u8([1])),
    case("int32", "DequantizeLinear", [i32([2**24 + 1]), f32(3)], f32([3 * 2**24 + 4])),
    case(
        "float32",
        "DynamicQuantizeLinear",
        [f32([-51, 102, 204]) * 2.0**120 * f32(1.125)],
        u8([0, 153, 255]),
    ),
    reduction("float16", "ReduceSum", f16([6e4, 6e4, -6e4]), 6e4),
    reduction("int64", "ReduceSum", i64([2**62, 1]), 2**62 + 1),
    reduction("bfloat16", "ReduceL1", bf16([-1] * 1000), 1000),
    reduction("underflow", "ReduceSumSquare", f16([2**-13] * 1024), 2**-16),
    reduction("float16", "ReduceProd", f16([1024, 1024, 2**-10]), 1024),
    reduction("float32", "ReduceProd", f32([2**100, 2**100, 2**-100, 2**-90]), 1024),
    reduction("int64", "ReduceProd", i64([3] * 39), 3**39),
    reduction("wraps", "ReduceProd", i64([2**62 + 1, 4]), 4),
    reduction("float16", "ReduceMean", f16([6e4] * 70_000), 6e4),
    mean("int32", i32([2**31 - 1] * 3)),
    mean("int64", i64([LAST, LAST, LAST - 1])),
    mean("negative", i64([-LAST, -LAST, 1 - LAST])),
    mean("mixed-signs", i64([9, -1, -1])),
    mean("mixed-signs-negative", i64([-9, 1, 1])),
    l2_norm("int32", i32([30000, 40000])),
    l2_norm("int64", i64([3, 4]) * (10**13 + 1)),
    l2_norm("just-below-a-square", i64([2 * 10**12, 2 * 10**6])),
    l2_norm("zeros", i32([0, 0])),
    reduction("infinity", "ReduceL2", f64([np.inf, 1]), np.inf),
    *(
        reduction(
            f"{np.dtype(dtype)}-{power}",
            "ReduceL2",
            np.array([3 * 2.0**power, 4 * 2.0**power], dtype),
            5 * 2.0**power,
        )
        for dtype, largest in [(f16, 13), (BFLOAT16, 100), (f32, 100), (f64, 1000)]
        for power in (largest, 0, -largest)
    ),
]


@pytest.mark.parametrize("folded", [False, True], ids=["inputs", "constants"])
@pytest.mark.parametrize(("op", "operands", "attributes", "expected"), CASES)
def test_an_op_rounds_only_its_result(client, op, operands, attributes, expected, folded):
    outputs = 3 if op == "DynamicQuantizeLinear" else 1
    constant = range(len(operands)) if folded else ()
    model, inputs = model_of(op, operands, attributes, outputs, constant)
    y = onnx_backend.run_model(model, inputs, client=client)[0]
    np.testing.assert_array_equal(y, expected, strict=True)


def test_integer_reductions_take_named_dimensions(client, rng):
    x = rng.integers(-(2**40), 2**40, (4, 7))
    for op, exact in [
        ("ReduceMean", lambda row: int(Fraction(sum(row), len(row)))),
        ("ReduceL2", lambda row: math.isqrt(sum(n * n for n in row))),
    ]:
        model, _ = model_of(op, [x, i64([1])], {"keepdims": 0}, constant=[1])
        model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
        with onnx_backend.prepare(model, client=client) as prepared:
            for n in (1, 7):
                assert prepared.run(x[:, :n])[0].tolist() == list(map(exact, x[:, :n].tolist()))


@pytest.mark.parametrize("dtype", [f16, f32])
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        ("Gemm", [(32, 64), (64, 64), (64,)], {"transB": 1}),
        ("HardSwish", [(32, 64)], {}),
        ("Sum", [(32, 64)] * 3, {}),
        ("Mean", [(32, 64)] * 3, {}),
        ("LayerNormalization", [(32, 64), (64,), (64,)], {}),
    ],
)
def test_a_common_op_stays_one_kernel(client, op, shapes, attributes, dtype):
    model, _ = model_of(op, [np.ones(shape, dtype) for shape in shapes], attributes)
    with onnx_backend.prepare(model, client=client) as prepared:
        assert len(prepared.plan.explain().kernels) == 1


def test_cumsum_is_one_kernel_at_any_length(client):
    x = np.ones(1_000_000, i32)
    model, inputs = model_of("CumSum", [x, i64(0)], {"reverse": 1}, constant=[1])
    with onnx_backend.prepare(model, client=client) as prepared:
        assert list(prepared.plan.explain().kernels) == ["cumsum"]
        np.testing.assert_array_equal(prepared.run(inputs)[0], np.arange(x.size, 0, -1))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "reason"),
    [
        ("Add", [i32([1]), f32([0.5])], {}, "inputs are int32 and float32"),
        ("Reshape", [f32([1]), f32([1])], {}, "shape is float32; expected integers"),
        ("Range", [f32(0), f32(np.inf), f32(1)], {}, "not finite"),
        ("Gemm", [f32([[1]]), f32([[1]]), f32([1, 2])], {}, r"C is larger than \[1, 1\]"),
        ("Attention", [np.ones((1, 1, 1, 8), f32)] * 3, {"softcap": -1.0}, "softcap is -1"),
    ],
)
def test_what_onnx_gives_no_meaning_is_refused(client, op, operands, attributes, reason):
    with pytest.raises(kw.Error, match=reason):
        onnx_backend.run_model(*model_of(op, operands, attributes), client=client)
