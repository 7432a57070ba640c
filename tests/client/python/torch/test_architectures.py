"""Whole models against PyTorch, each from one compilation at several sizes."""

import copy

import pytest
import torch

import kernelwire.torch
from kernelwire._tensors.dtypes import as_array
from reference.accuracy import assert_accurate
from support.architectures import ARCHITECTURES

CASES = [
    (name, attention)
    for name in ARCHITECTURES
    for attention in (["eager"] if name == "resnet" else ["eager", "sdpa"])
]
# An export takes seconds, so the others need --large.
QUICK = {("whisper", "sdpa"), ("wav2vec2", "eager")}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def compiled(client, architecture, model, **options):
    example, shapes = architecture.arguments(model, 2, 5)
    return kernelwire.torch.compile(model, (), example, shapes, client=client, **options)


def assert_matches(remote, model, arguments):
    """Every tensor of the result, to 1e-4 of its largest element."""
    actual, expected = remote(**arguments), model(**arguments)
    assert (type(actual), actual.keys()) == (type(expected), expected.keys())
    for name, wanted in expected.items():
        if isinstance(wanted, torch.Tensor):
            tolerance = 1e-4 * wanted.abs().max().item()
            torch.testing.assert_close(actual[name], wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "attention"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.large) for case in CASES],
)
def test_a_tiny_random_model_matches_pytorch(client, name, attention):
    architecture = ARCHITECTURES[name]
    model = architecture.random(attention)
    with compiled(client, architecture, model) as remote:
        for batch, length in [(1, 1), (3, 9), (2, 20)]:
            assert_matches(remote, model, architecture.arguments(model, batch, length)[0])
        # So every attention layer runs as our attention op.
        assert not any("softmax" in kernel for kernel in remote.explain().kernels)


@pytest.mark.large
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "attention"), [case for case in CASES if ARCHITECTURES[case[0]].checkpoint]
)
def test_a_checkpoint_matches_pytorch(client, name, attention):
    architecture = ARCHITECTURES[name]
    model = architecture.pretrained(attention)
    with compiled(client, architecture, model) as remote:
        for batch, length in [(1, 24), (3, 9)]:
            assert_matches(remote, model, architecture.arguments(model, batch, length)[0])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("dinov2", torch.float16),
        *(
            pytest.param(name, dtype, marks=pytest.mark.large)
            for name, dtype in [
                ("distilbert", torch.float16),
                ("whisper", torch.float16),
                ("wav2vec2", torch.bfloat16),
                ("t5", torch.bfloat16),
                ("resnet", torch.bfloat16),
            ]
        ),
    ],
    ids=str,
)
def test_a_narrower_type_is_as_accurate_as_in_pytorch(client, name, dtype):
    architecture = ARCHITECTURES[name]
    model = architecture.random("eager" if name == "resnet" else "sdpa")
    arguments, _ = architecture.arguments(model, 3, 9)

    def in_pytorch(run_as):
        def retyped(x):
            is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
            return x.to(dtype).to(run_as) if is_float else x

        rounded = copy.deepcopy(model).to(dtype).to(run_as)
        return as_array(rounded(**{name: retyped(x) for name, x in arguments.items()})[0])

    with compiled(client, architecture, model, dtype=dtype) as remote:
        actual = remote(**arguments)[0]
    assert actual.dtype == next(model.parameters()).dtype == torch.float32
    assert_accurate(as_array(actual.to(dtype)), in_pytorch(torch.float64), in_pytorch(dtype))
