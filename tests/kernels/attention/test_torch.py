"""kernelwire.torch against PyTorch's own function, in float64."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import kernelwire as kw
from kernelwire.torch import scaled_dot_product_attention


@pytest.fixture
def randn(rng):
    return lambda *shape: torch.from_numpy(rng.standard_normal(shape))


def assert_same(client, *arguments, **options):
    torch.testing.assert_close(
        scaled_dot_product_attention(*arguments, **options, client=client),
        functional.scaled_dot_product_attention(*arguments, **options),
    )


def test_it_has_the_parameters_of_pytorch():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    ours = inspect.signature(scaled_dot_product_attention).parameters
    assert list(ours) == [*(argument.name for argument in schema.arguments), "client"]


@pytest.mark.parametrize(
    "leading",
    [
        ([2, 3], [2, 3], [2, 3]),
        ([], [], []),
        ([3], [3], [3]),
        ([2, 2, 3], [2, 2, 3], [2, 2, 3]),
        ([2, 3], [1, 1], [2, 1]),
        ([1, 1], [2, 3], [3]),
        ([2, 1, 3], [4, 3], []),
        ([0, 3], [0, 3], [0, 3]),
    ],
)
def test_leading_dimensions_broadcast(client, randn, leading):
    assert_same(
        client, randn(*leading[0], 5, 8), randn(*leading[1], 7, 8), randn(*leading[2], 7, 4)
    )


@pytest.mark.parametrize(("rows", "keys"), [(3, 9), (9, 3), (4, 0), (0, 4)])
def test_causal_is_aligned_top_left(client, randn, rows, keys):
    q, k, v = randn(2, 2, rows, 8), randn(2, 2, keys, 8), randn(2, 2, keys, 8)
    assert_same(client, q, k, v, is_causal=True, scale=0.7)


@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_stands_for_its_alignment(client, randn, make_bias):
    operands = randn(2, 3, 5, 8), randn(2, 3, 7, 8), randn(2, 3, 7, 8)
    assert_same(client, *operands, make_bias(5, 7))
    with pytest.raises(kw.Error, match="is_causal"):
        scaled_dot_product_attention(*operands, make_bias(5, 7), is_causal=True, client=client)


@pytest.mark.parametrize("shape", [(5, 7), (3, 1, 7), (2, 1, 1, 5, 7), (4, 3, 5, 1)])
def test_masks_broadcast(client, randn, shape):
    operands = randn(2, 4, 3, 5, 8), randn(2, 4, 3, 7, 8), randn(2, 4, 3, 7, 8)
    assert_same(client, *operands, randn(*shape))
    assert_same(client, *operands, randn(*shape) > -0.5)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (2, 3)])
def test_heads_are_grouped_only_when_asked(client, randn, key_heads, value_heads):
    operands = randn(2, 12, 5, 8), randn(2, key_heads, 7, 8), randn(2, value_heads, 7, 8)
    assert_same(client, *operands, enable_gqa=True)
    with pytest.raises(kw.Error, match="do not broadcast"):
        scaled_dot_product_attention(*operands, client=client)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_result_has_the_type_of_the_operands(client, randn, dtype):
    operands = [randn(2, 40, 3, 64).to(dtype).transpose(1, 2) for _ in range(3)]
    o = scaled_dot_product_attention(*operands, client=client)
    expected = functional.scaled_dot_product_attention(*(x.double() for x in operands))
    assert o.dtype == dtype
    np.testing.assert_allclose(o.double(), expected, atol=8 * torch.finfo(dtype).eps)


def test_autocast_chooses_the_type(client, randn):
    q, k, v = randn(2, 5, 8).bfloat16(), randn(2, 7, 8).float(), randn(2, 7, 8).float()
    expected = scaled_dot_product_attention(q, k.bfloat16(), v.bfloat16(), client=client)
    with torch.autocast("cpu"):
        o = scaled_dot_product_attention(q, k, v, client=client)
    torch.testing.assert_close(o, expected, rtol=0, atol=0)


def test_dropout_follows_the_seed_of_pytorch(client, randn):
    operands = [randn(2, 9, 8) for _ in range(3)]

    def attend(probability=0.5):
        return scaled_dot_product_attention(*operands, dropout_p=probability, client=client)

    torch.manual_seed(1)
    first, second = attend(), attend()
    torch.manual_seed(1)
    assert torch.equal(attend(), first)
    assert not torch.equal(second, first)
    assert not attend(1).any()


def test_a_backward_pass_fails_loudly(client, randn):
    x = randn(4, 8).requires_grad_()
    with pytest.raises(NotImplementedError, match="backward"):
        scaled_dot_product_attention(x, x, x, client=client).sum().backward()


def test_the_result_may_be_changed_in_place(client, randn):
    x = randn(4, 8).requires_grad_()
    o = scaled_dot_product_attention(x, x, x, client=client)
    o += 1
    torch.testing.assert_close(o, functional.scaled_dot_product_attention(x, x, x) + 1)


def test_the_environment_names_the_default_server(server, randn, monkeypatch):
    monkeypatch.setenv("KERNELWIRE_SERVER", server.address)
    assert_same(None, randn(5, 8), randn(7, 8), randn(7, 8))
