"""Convolution, pooling, channel norms and Resize at named sizes, against PyTorch in float64."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import kernelwire as kw
from kernelwire import onnx_backend
from kernelwire.onnx_backend._quotients import Quotients


def model_of(op, shape, weights=(), dtype=np.float32, **attributes):
    """One node on an input x. A weight of None is an input that is left out."""
    names = ["" if weight is None else f"w{index}" for index, weight in enumerate(weights)]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, ["x", *names], ["y"], **attributes)],
        op,
        [onnx.helper.make_tensor_value_info("x", element_type, shape)],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(w, n) for n, w in zip(names, weights, strict=True) if n],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)])


def assert_matches(client, rng, op, rank, reference, weights=(), **attributes):
    shape = ["n", 6, *("h", "w")[:rank]]
    model = model_of(op, shape, weights, **attributes)
    wide = [torch.tensor(weight).double() for weight in weights if weight is not None]
    with onnx_backend.prepare(model, client=client) as prepared:
        for batch, *sizes in [(1, 24, 25), (3, 29, 26), (2, 46, 39)]:
            x = rng.standard_normal([batch, 6, *sizes[:rank]], np.float32)
            expected = reference(torch.tensor(x).double(), *wide)
            np.testing.assert_allclose(prepared.run(x).y, expected, atol=2e-5, strict=False)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "groups"),
    [
        ([3], [2], [1], [1], 1),
        ([21], [1], [10], [1], 2),
        ([2], [3], [0], [4], 6),
        ([1, 1], [2, 2], [0, 0], [1, 1], 1),
        ([4, 3], [4, 3], [0, 1], [1, 1], 3),
        ([3, 2], [2, 1], [2, 0], [2, 3], 2),
        ([5, 5], [1, 1], [2, 2], [1, 1], 6),
    ],
    ids=str,
)
def test_convolution(client, rng, kernel, stride, padding, dilation, groups):
    weights = [rng.standard_normal(s, np.float32) / 4 for s in ([12, 6 // groups, *kernel], [12])]
    convolve = getattr(functional, f"conv{len(kernel)}d")
    assert_matches(
        *(client, rng, "Conv", len(kernel)),
        lambda *operands: convolve(*operands, stride, padding, dilation, groups),
        weights,
        strides=stride,
        pads=padding * 2,
        dilations=dilation,
        group=groups,
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 2, 1), (2, 2, 1), (5, 1, 2)])
@pytest.mark.parametrize("counts_padding", [None, False, True], ids=["max", "mean", "padded"])
def test_pooling(client, rng, counts_padding, kernel, stride, padding, ceil_mode):
    op, pool, options, attributes = "MaxPool", functional.max_pool2d, {}, {}
    if counts_padding is not None:
        op, pool = "AveragePool", functional.avg_pool2d
        options = attributes = {"count_include_pad": counts_padding}
    assert_matches(
        *(client, rng, op, 2),
        lambda x: pool(x, kernel, stride, padding, ceil_mode=ceil_mode, **options),
        kernel_shape=[kernel] * 2,
        strides=[stride] * 2,
        pads=[padding] * 4,
        ceil_mode=ceil_mode,
        **attributes,
    )


@pytest.mark.parametrize(
    ("mode", "theirs"), [("nearest", "nearest"), ("linear", "bilinear"), ("cubic", "bicubic")]
)
def test_resize(client, rng, mode, theirs):
    assert_matches(
        *(client, rng, "Resize", 2),
        lambda x, _: functional.interpolate(x, scale_factor=(2.5, 0.5), mode=theirs),
        [None, np.float32([1, 1, 2.5, 0.5])],
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric" if mode == "nearest" else "half_pixel",
    )


def test_group_norm(client, rng):
    assert_matches(
        *(client, rng, "GroupNormalization", 2),
        lambda x, *affine: functional.group_norm(x, 2, *affine),
        list(rng.standard_normal([2, 6], np.float32)),
        num_groups=2,
    )


def halves(*elements):
    return np.float16(elements)


# Each has a step that float16 cannot hold.
@pytest.mark.parametrize(
    ("op", "x", "weights", "attributes", "expected"),
    [
        ("Conv", [256], [halves([[256]]), halves(-32768)], {}, [32768]),
        ("Conv", [2**15] * 9 + [-(2**15)] * 9, [np.ones([1, 1, 18], "f2")], {}, [0]),
        ("AveragePool", [2**15] * 4, [], {"kernel_shape": [4]}, [2**15]),
        ("GlobalAveragePool", [2**15] * 4, [], {}, [2**15]),
        ("BatchNormalization", [2**15], list(map(halves, [1, 0, -(2**15), 2**14])), {}, [512]),
        ("InstanceNormalization", [-1024, 1024], [halves(1), halves(0)], {}, [-1, 1]),
    ],
)
def test_only_the_result_is_rounded(client, op, x, weights, attributes, expected):
    model = model_of(op, [1, 1, len(x)], weights, np.float16, **attributes)
    (y,) = onnx_backend.run_model(model, halves([x]), client=client)
    np.testing.assert_array_equal(y, halves([expected]), strict=True)


def test_a_patch_embedding_is_one_copy_and_one_matmul(client):
    weights = [np.ones([32, 3, 8, 8], "f4"), np.ones(32, "f4")]
    model = model_of("Conv", ["n", 3, 32, 32], weights, strides=[8, 8])
    model.graph.node.append(onnx.helper.make_node("Transpose", ["y"], ["z"], perm=[0, 2, 3, 1]))
    model.graph.output[0].name = "z"
    assert len(onnx_backend.prepare(model, client=client).explain().kernels) == 2


@pytest.mark.cpu
def test_scratch_does_not_grow_with_the_kernel(client):
    def scratch_bytes(taps):
        model = model_of("Conv", [1, 16, 4096], [np.ones([16, 16, taps], "f4")])
        return onnx_backend.prepare(model, client=client).explain().workspace_bytes

    assert scratch_bytes(256) <= 2 * scratch_bytes(9)


def test_an_input_that_is_shorter_than_the_kernel_is_refused(client):
    model = model_of("Conv", [1, 1, "n"], [np.ones([1, 1, 5], "f4")], strides=[2])
    with pytest.raises(kw.Error, match=r"the model needs .*'n': 4"):
        onnx_backend.prepare(model, client=client).run(np.ones([1, 1, 4], "f4"))


def test_a_size_that_is_rounded_cannot_be_saved(tmp_path):
    model = model_of("MaxPool", [1, 1, "n"], kernel_shape=[2], strides=[2])
    with pytest.raises(kw.Error, match=r"\(n\) // 2.* a fixed n"):
        onnx_backend.save(model, tmp_path / "model")


def test_quotients_agree_with_integer_division(rng):
    n = kw.Dim("n", 1000)
    for steps in rng.integers([1, -3, 1], [4, 9, 7], [50, 3, 3]).tolist():
        quotients, size, expected = Quotients(kw.Graph()), n, np.arange(0, 1000, 37)
        for factor, offset, divisor in steps:
            size = quotients.floor(size * factor + offset, divisor)
            expected = (expected * factor + offset) // divisor
        sizes = [{"n": each} | quotients.evaluate({"n": each}) for each in range(0, 1000, 37)]
        assert [size.evaluate(each) for each in sizes] == expected.tolist()
    assert quotients.floor(quotients.floor(n, 2) - 3, 3) == quotients.floor(n, 6) - 1
