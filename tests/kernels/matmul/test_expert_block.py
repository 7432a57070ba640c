"""A whole mixture of experts, which Hopper runs as one block of a few launches."""

import dataclasses

import numpy as np
import pytest

import kernelwire as kw
from reference import matmul as reference
from reference.accuracy import assert_accurate
from reference.quantization import saturate
from support.one_call import BFLOAT16, E2M1, E4M3, E8M0, INT4, assert_same_bits, random_codes

LIMIT, BETA, EPSILON = 1.5, 1.702, 0.1
# The weights' type and spread, and the type of their scales.
FORMATS = {
    "16 bits": (None, 1, None),
    "mxfp4": (E2M1, 1, E8M0),
    "int4": (INT4, 4, BFLOAT16),
    "fp8": (E4M3, 1, np.float32),
    "int8": (np.int8, 64, np.float32),
}


def tables_of(name):
    return f"{name}_scale", f"{name}_zero"


@dataclasses.dataclass
class Block:
    experts: int = 6
    slots: int = 3
    width: int = 288
    inner: int = 160
    form: str = "16 bits"
    dtype: type = BFLOAT16
    clamped: bool = False
    softmax: bool = True
    residual: bool = True
    zero_points: bool = False
    normalizes: bool = False  # The logits then come from a router.

    def inputs(self, rng, tokens):
        """Logits are whole numbers, so many tie."""
        values = {
            "x": saturate(rng.standard_normal((tokens, self.width)), self.dtype),
            "logits": rng.integers(-3, 3, (tokens, self.experts)).astype(np.float32),
        }
        b_type, spread, scale_type = FORMATS[self.form]
        shapes = {"up": (2 * self.inner, self.width), "down": (self.width, self.inner)}
        for name, (n, k) in shapes.items():
            shape = self.experts, n, k
            numbers = rng.standard_normal(shape, np.float32)
            if b_type is None:
                values[name] = saturate(numbers * k**-0.5, self.dtype)
            else:
                is_integer = spread > 1
                values[name] = (
                    random_codes(rng, shape, b_type) if is_integer else numbers.astype(b_type)
                )
                scales = rng.uniform(0.5, 2, (self.experts, n, k // 32)) * k**-0.5 / spread
                values[f"{name}_scale"] = scales.astype(scale_type)
            if self.zero_points:
                values[f"{name}_zero"] = random_codes(rng, scales.shape, b_type)
            if self.clamped:
                values[f"{name}_bias"] = saturate(rng.standard_normal(shape[:2]), self.dtype)
        return values

    def graph(self, values, also=None):
        """`also` names an intermediate that is an output too."""
        g = kw.Graph(self.dtype)
        t = {name: g.input_like(name, value) for name, value in values.items()}

        def project(name, rows):
            scale, zero = (t[key].T if key in t else None for key in tables_of(name))
            bias = t.get(f"{name}_bias")
            return g.grouped_matmul(
                rows, t[name].T, t["ids"], bias, b_scale=scale, b_zero_point=zero
            )

        h = t["x"]
        if self.normalizes:
            h = g.rms_norm(h, t["scale"], epsilon=EPSILON)
            t["logits"] = g.matmul(h, t["router"].T, dtype="float32")
        if "ids" not in t:
            best, t["ids"] = g.top_k(t["logits"], self.slots, index_dtype="int32")
            t["shares"] = g.softmax(best) if self.softmax else best
        t["both"] = project("up", h[:, None])
        gate, up = t["both"][..., : self.inner], t["both"][..., self.inner :]
        if self.clamped:
            gate, up = g.minimum(gate, LIMIT), g.relu(up, lower=-LIMIT, upper=LIMIT) + 1
        t["terms"] = project("down", g.swish(gate, BETA if self.clamped else 1) * up)
        weighted = g.pointwise("mul", t["terms"], t["shares"][..., None], dtype=self.dtype)
        t["sum"] = g.reduce("sum", weighted, 1)
        g.output("y", t["x"] + t["sum"] if self.residual else t["sum"])
        if also:
            g.output(also, t[also])
        return g

    def choose(self, logits):
        ids = np.argsort(-logits, 1, kind="stable")[:, : self.slots].copy()
        shares = np.take_along_axis(logits.astype(np.float64), ids, 1)
        if self.softmax:
            shares = np.exp(shares) / np.exp(shares).sum(1, keepdims=True)
        return ids, shares

    def expected(self, values, rounding=np.float64):
        def rounded(x):
            return x.astype(rounding).astype(np.float64)

        def project(name, rows):
            tables = (values[key].mT if key in values else None for key in tables_of(name))
            b = reference.scaled(values[name].mT, *tables)
            return rounded(
                reference.grouped_matmul(rows, rounded(b), ids, values.get(f"{name}_bias"))
            )

        h = x = values["x"].astype(np.float64)
        if self.normalizes:
            h = rounded(x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * values["scale"])
        logits = h @ values["router"].T if self.normalizes else values["logits"]
        ids, shares = self.choose(logits)
        gate, up = np.split(project("up", h[:, None]), 2, -1)
        if self.clamped:
            gate, up = gate.clip(max=LIMIT), rounded(up.clip(-LIMIT, LIMIT) + 1)
        swish = rounded(gate / (1 + np.exp(-(BETA if self.clamped else 1) * gate)))
        y = rounded(rounded(project("down", rounded(swish * up)) * shares[..., None]).sum(1))
        return (y + x * self.residual).astype(rounding)

    def check(self, client, values, also=None):
        plan = client.compile(self.graph(values, also))
        y = plan(values)["y"]
        exact, baseline = self.expected(values), self.expected(values, self.dtype)
        assert_accurate(y, exact, baseline, label=plan.explain().kernels)
        assert_same_bits(plan(values)["y"], y)


@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(np.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "tokens",
    [pytest.param(1, marks=pytest.mark.sanitize), 9, pytest.param(300, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("form", FORMATS)
def test_every_format(client, rng, form, tokens, dtype):
    block = Block(form=form, dtype=dtype, clamped=tokens > 1)
    block.check(client, block.inputs(rng, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts", "slots"), [(32, 128, 8), (33, 33, 1), (256, 130, 11), (257, 32, 32)]
)
def test_any_number_of_experts_and_slots(client, rng, tokens, experts, slots):
    block = Block(experts, slots)
    block.check(client, block.inputs(rng, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["16 bits", "mxfp4"])
def test_the_second_product_never_overtakes_the_first(client, rng, form):
    # More short tiles than run at once. Each call finds the rows of the one before in its scratch.
    block = Block(experts=32, slots=4, width=256, inner=640, form=form)
    values = block.inputs(rng, 90)
    plan = client.compile(block.graph(values))
    calls = [values | {"x": rng.permutation(values["x"])} for _ in range(2)]
    results = [plan(each)["y"] for each in calls]
    for each, y in zip(calls, results, strict=True):
        assert_accurate(y, block.expected(each), block.expected(each, BFLOAT16))
    for each, y in zip(calls * 5, results * 5, strict=True):
        assert_same_bits(plan(each)["y"], y)


def test_weights_without_a_softmax_and_a_sum_without_a_residual(client, rng):
    block = Block(softmax=False, residual=False)
    block.check(client, block.inputs(rng, 5))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("also", ["ids", "shares", "both", "terms", "sum"])
def test_an_intermediate_may_be_an_output(client, rng, also, tokens):
    block = Block()
    block.check(client, block.inputs(rng, tokens), also)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("experts", "slots", "width", "inner"),
    [(3, 2, 4128, 352), (200, 32, 32, 32), (4, 1, 96, 1568), (33, 32, 32, 1120)],
)
def test_one_token_of_any_shape(client, rng, form, experts, slots, width, inner):
    block = Block(experts, slots, width, inner, form, clamped=True)
    block.check(client, block.inputs(rng, 1))


@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(np.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("form", ["int4", "int8"])
def test_zero_points(client, rng, form, tokens, dtype):
    block = Block(form=form, dtype=dtype, zero_points=True)
    block.check(client, block.inputs(rng, tokens))


@pytest.mark.parametrize("scale_type", [np.float32, np.float16, E8M0])
@pytest.mark.parametrize(("columns", "blocks", "order"), [(1, 1, "C"), (4, 3, "C"), (96, 2, "F")])
def test_one_token_with_any_table_of_scales(client, rng, columns, blocks, order, scale_type):
    block = Block(width=192, inner=384, form="fp8")
    values = block.inputs(rng, 1)
    for name in ("up_scale", "down_scale"):
        values[name] = values[name][:, :columns, :blocks].astype(scale_type, order=order)
    block.check(client, values)


def test_one_token_with_fp8_weights_and_no_scales(client, rng):
    block = Block(form="fp8")
    values = block.inputs(rng, 1)
    del values["up_scale"], values["down_scale"]
    block.check(client, values)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("exponent", [-90, 20, 90])
def test_mxfp4_scales_may_make_up_for_rows_of_any_size(client, rng, exponent, tokens):
    block = Block(form="mxfp4", residual=False)
    values = block.inputs(rng, tokens)
    for name, factor in {"x": 2.0**exponent, "up_scale": 2.0**-exponent}.items():
        values[name] = (values[name].astype(np.float64) * factor).astype(values[name].dtype)
    block.check(client, values)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_bad_id_fails_only_its_call(client, rng, tokens):
    block = Block()
    values = block.inputs(rng, tokens)
    exact, baseline = block.expected(values), block.expected(values, BFLOAT16)
    ids, shares = block.choose(values.pop("logits"))
    values |= {"ids": ids, "shares": shares.astype(np.float32)}
    plan = client.compile(block.graph(values))
    for bad in (block.experts, -1, 2**32):
        with pytest.raises(kw.Error, match=f"index {bad} .* expected 0 to 5"):
            plan(values | {"ids": np.where(ids == ids[-1, 1], bad, ids)})
    assert_accurate(plan(values)["y"], exact, baseline)


@pytest.mark.parametrize("form", ["16 bits", "mxfp4", "fp8"])
@pytest.mark.parametrize(
    ("tokens", "width"),
    [(1, 288), (1, 4128), (2, 4128), pytest.param(37, 1056, marks=pytest.mark.sanitize)],
)
def test_a_norm_and_a_router(client, rng, form, tokens, width):
    block = Block(experts=32, width=width, inner=32, form=form, normalizes=True)
    values = block.inputs(rng, tokens)
    for row in values["x"]:  # No rounding can change these choices.
        row[rng.permutation(32)[:3]] = 7, 9, 5.5
    values["scale"] = saturate(rng.uniform(0.95, 1.05, block.width), BFLOAT16)
    values["router"] = np.eye(32, block.width, dtype=BFLOAT16)
    del values["logits"]
    block.check(client, values)


@pytest.mark.parametrize("tokens", [1, 9])
def test_an_infinite_weight_makes_only_its_column_infinite(client, rng, tokens):
    block = Block(slots=1)
    values = block.inputs(rng, tokens)
    values["down"][:, 7, 50] = np.inf
    y = client.compile(block.graph(values))(values)["y"].astype(float)
    assert np.isinf(y[:, 7]).all()
    assert np.isfinite(np.delete(y, 7, 1)).all()


def test_logits_that_are_not_finite_affect_only_their_tokens(client, rng):
    block = Block()
    values = block.inputs(rng, 4)
    values["logits"][0] = -np.inf  # Its softmax is 0.
    values["logits"][1, 4] = np.nan
    values["logits"][2, 1:] = -np.inf
    y = client.compile(block.graph(values))(values)["y"]
    assert_same_bits(y[0], values["x"][0])
    assert np.isnan(y[1].astype(float)).all()
    rest = values | {name: values[name][2:] for name in ("x", "logits")}
    assert_accurate(y[2:], block.expected(rest), block.expected(rest, BFLOAT16))
