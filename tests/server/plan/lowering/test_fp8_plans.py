"""The kernels of FP8 activations on a GPU, which takes no GPU to test."""

import json
import subprocess

import pytest

import kernelwire as kw

QUANTIZE, MATMUL = "dynamic_quantize", "scaled_fp8_matmul"


@pytest.fixture
def launches(tmp_path):
    """Each kernel that a graph launches, with its notes."""

    def explain(graph, target="h100"):
        graph.save(tmp_path / "graph.binpb")
        command = [
            "kernelwire",
            "explain",
            tmp_path / "graph.binpb",
            f"--target={target}",
            "--json",
        ]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        steps = json.loads(output)["explanation"]["steps"]
        return [
            (s["kernel"], "; ".join(s.get("notes", []))) for s in steps if s["kernel"] != "view"
        ]

    return explain


def kernels(steps):
    return [kernel for kernel, _ in steps]


def linear(g, x, name, outputs, b_scale, block_size=0):
    a, a_scale = g.quantize_dynamic(x, block_size=block_size)
    b = g.input(name, [outputs, x.shape[-1]], "fp8_e4m3").T
    return g.matmul(a, b, a_scale=a_scale, b_scale=g.input(f"{name}.scale", b_scale, "float32"))


def activations(width=512, dtype="bfloat16"):
    g = kw.Graph(dtype)
    return g, g.input("x", [g.dim("batch", 4), g.dim("tokens", 100), width])


@pytest.mark.parametrize(
    ("block_size", "b_scale", "scales"),
    [(0, [1], "row and column"), (128, [4, 4], "128 x 128"), (128, [4, 512], "128 x 1 ")],
)
def test_an_mlp_is_two_products_each_after_one_launch(launches, block_size, b_scale, scales):
    g, x = activations()
    h = linear(g, g.rms_norm(x, g.input("norm", [512])), "up", 1024, b_scale, block_size)
    g.output("y", linear(g, g.swish(h[..., :512]) * h[..., 512:], "down", 512, b_scale, block_size))
    steps = launches(g)
    assert kernels(steps) == [QUANTIZE, MATMUL] * 2
    norm, _, gate, down = (notes for _, notes in steps)
    assert "fused: RMSNorm" in norm
    assert "fused: gate" in gate
    assert scales in down
    assert "copied" not in down
    assert ("rows are padded" in down) == bool(block_size)
    assert kernels(launches(g, "a100")).count("cublaslt") == 2


def test_a_norm_that_has_another_reader_keeps_its_launch(launches):
    g, x = activations()
    h = g.output("normed", g.rms_norm(x))
    g.output("y", linear(g, h, "w", 64, [64]))
    assert kernels(launches(g)) == ["row_norm", QUANTIZE, MATMUL]


@pytest.mark.parametrize("change", ["other values", "sum", "seen maxima", "run-time limit", None])
def test_only_the_exact_pattern_is_fused(launches, change):
    g, x = activations()
    magnitudes = abs(g.input("other", x.shape) if change == "other values" else x)
    largest = g.reduce("sum" if change == "sum" else "max", magnitudes, -1, keep_dims=True)
    if change == "seen maxima":
        g.output("largest", largest)
    limit = g.scalar("limit", 448.0) if change == "run-time limit" else 240.0
    scale = g.maximum(g.pointwise("div", largest, limit, dtype="float32"), 1e-9, dtype="float32")
    g.output("y", g.quantize(x, scale, block_size=512, dtype="fp8_e4m3"))
    assert kernels(launches(g))[-1] == ("quantize" if change else QUANTIZE)


@pytest.mark.parametrize(
    ("width", "dtype", "block_size", "reason"),
    [
        (512, "float32", 0, "it takes float16 or bfloat16"),
        (65536, "bfloat16", 0, "up to 32768"),
        (192, "bfloat16", 96, "a power of two"),
        (512, "bfloat16", 64, "blocks of a multiple of 128"),
        (40, "bfloat16", 0, "in multiples of 16"),
    ],
)
def test_explain_says_why_a_kernel_declined(launches, width, dtype, block_size, reason):
    g, x = activations(width, dtype)
    g.output("y", linear(g, x, "w", 64, [64], block_size))
    assert any(reason in notes for _, notes in launches(g))


@pytest.mark.parametrize(("block_size", "kernel"), [(0, "cublaslt"), (128, MATMUL)])
def test_an_activation_takes_a_second_pass(launches, block_size, kernel):
    g, x = activations()
    g.output("y", g.relu(linear(g, x, "w", 64, [64], block_size)))
    _, (chosen, notes) = launches(g)
    assert chosen == kernel
    assert "second pass" in notes
