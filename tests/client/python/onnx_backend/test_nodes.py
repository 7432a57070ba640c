"""ONNX's own node tests, for every op that has a converter."""

from fnmatch import fnmatchcase

import numpy as np
import onnx
import onnx.reference
import pytest

import kernelwire as kw
from kernelwire import onnx_backend
from kernelwire.onnx_backend._table import CONVERTERS
from support.onnx_cases import node_cases

CORE_OPS = {
    *("Attention", "RotaryEmbedding", "MatMul", "Gemm", "LayerNormalization", "RMSNormalization"),
    *("Softmax", "Gelu", "Swish", "Clip", "QuantizeLinear", "DequantizeLinear"),
}
CASES = node_cases(set(CONVERTERS))
CORE_CASES = [case for case in CASES if case.op in CORE_OPS]
OTHER_CASES = [case for case in CASES if case.op not in CORE_OPS]

# By case, the type that kernelwire lacks.
CORE_REFUSALS = {
    "dequantizelinear_int16": "int16",
    "dequantizelinear_int2": "int2",
    "dequantizelinear_uint16": "uint16",
    "dequantizelinear_uint2": "uint2",
    "dequantizelinear_uint4": "uint4",
    "quantizelinear_blocked_symmetric": "int16",
    "quantizelinear_int16": "int16",
    "quantizelinear_int2": "int2",
    "quantizelinear_uint16": "uint16",
    "quantizelinear_uint2": "uint2",
    "quantizelinear_uint4": "uint4",
}

# In onnx 1.23 these cases' outputs are up to 1.4 units in the last place from the exact ones, which
# leaves no room for a GPU's float16 probabilities. There they are held to the exact ones instead.
INEXACT_CASES = {"attention_4d_fp16", "attention_4d_causal_fp16"}

# The other ops' cases are refused if they have one of these types, or a name that matches below.
MISSING_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in (
        *("INT2", "UINT2", "UINT4", "INT16", "UINT16", "UINT32", "UINT64", "STRING"),
        *("FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ"),
    )
}
OTHER_REFUSALS = {
    "cast_e8m0_*_to_FLOAT8E8M0": "rounding up",
    "edge_pad": "mode edge",
    "reflect_pad": "mode reflect",
    "wrap_pad": "mode wrap",
    "mod_*float*": "for integers",
    "reduce_*_empty_set*": "always empty",
    "tri[lu]_zero": "always empty",
    "training_dropout*": "training_mode",
}


def assert_outputs_match(outputs, expected):
    """With the tolerances of ONNX's runner."""
    for actual, wanted in zip(outputs, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted)
        else:
            rtol = 2**-6 if wanted.dtype.name == "bfloat16" else 1e-3
            np.testing.assert_allclose(actual.astype("f8"), wanted.astype("f8"), rtol, atol=1e-7)


def exact_outputs(model, inputs):
    """By ONNX's own evaluator in float64, rounded once."""
    wide = {each.name: x.astype("f8") for each, x in zip(model.graph.input, inputs, strict=True)}
    outputs = onnx.reference.ReferenceEvaluator(model).run(None, wide)
    return [output.astype(inputs[0].dtype) for output in outputs]


def assert_refused(client, model, inputs, reason):
    with pytest.raises(kw.Error, match=reason) as refusal:
        onnx_backend.run_model(model, inputs, client=client)
    assert refusal.value.reason == "ONNX_UNSUPPORTED"


def test_nine_in_ten_core_cases_are_expected_to_pass():
    assert {case.op for case in CORE_CASES} == CORE_OPS
    assert CORE_REFUSALS.keys() <= {case.name for case in CORE_CASES}
    assert len(CORE_CASES) >= 179
    assert len(CORE_REFUSALS) <= 0.1 * len(CORE_CASES)


@pytest.mark.parametrize("case", CORE_CASES, ids=lambda case: case.name)
def test_core_op(client, device, case):
    model, inputs, expected = case.load()
    if case.name in CORE_REFUSALS:
        assert_refused(client, model, inputs, f"no data type {CORE_REFUSALS[case.name]}")
        return
    if device == "cuda" and case.name in INEXACT_CASES:
        expected = exact_outputs(model, inputs)
    with onnx_backend.prepare(model, client=client) as prepared:
        assert_outputs_match(prepared.run(inputs), expected)


@pytest.mark.parametrize("case", OTHER_CASES, ids=lambda case: case.name)
def test_other_op(client, case):
    model, inputs, expected = case.load()
    types = {v.type.tensor_type.elem_type for v in [*model.graph.input, *model.graph.output]}
    if types & MISSING_TYPES:
        assert_refused(client, model, inputs, "no data type")
    elif reasons := [why for name, why in OTHER_REFUSALS.items() if fnmatchcase(case.name, name)]:
        assert_refused(client, model, inputs, reasons[0])
    else:
        # These pass their shapes and axes as inputs, which only a single run can take.
        assert_outputs_match(onnx_backend.run_model(model, inputs, client=client), expected)
