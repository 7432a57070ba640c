"""Token sampling. Seeds are fixed, so the statistical tests always draw the same tokens."""

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference.rowwise import token_probabilities
from support.one_call import BFLOAT16, E4M3, call
from support.sampling import assert_drawn_from

SETTINGS = {
    "temperature": np.float32,
    "top_k": np.int32,
    "top_p": np.float32,
    "min_p": np.float32,
    "seed": np.int64,
    "offset": np.int64,
}


def sample(client, logits, **settings):
    arrays = [np.atleast_1d(np.asarray(value, SETTINGS[name])) for name, value in settings.items()]

    def formula(g, logits, *tensors):
        return g.sample(logits, **dict(zip(settings, tensors, strict=True)))

    return call(client, formula, logits, *arrays).y


def draw(client, row, draws, **settings):
    """Samples from one row of logits many times over."""
    logits = client.upload(row).view((draws, row.size), (0, 1), 0)
    return sample(client, logits, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"top_k": 5},
        {"temperature": 9, "top_k": 1},
        {"temperature": 9, "top_p": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(2, 3, 50), (2, 49_152)], ids=str)
def test_greedy(client, rng, settings, shape):
    logits = rng.integers(-20, 20, shape).astype(BFLOAT16)
    assert sample(client, logits, **settings).tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"temperature": 0.4},
        {"temperature": 2, "top_k": 7},
        {"temperature": 2, "top_k": 1000},
        {"temperature": 1, "top_p": 0.7},
        {"temperature": 3, "top_k": 12, "top_p": 0.6},
        {"temperature": 2, "min_p": 0.2},
        {"temperature": 3, "top_k": 30, "top_p": 0.9, "min_p": 0.3},
        {"temperature": 3, "top_p": 0.4, "min_p": 0.1},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution(client, rng, settings):
    row = (rng.standard_normal(41) * 2).astype(np.float32)
    row[3] = -np.inf
    tokens = draw(client, row, 20_000, seed=7, **settings)
    assert_drawn_from(tokens, token_probabilities(row, **settings))


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 6}, {"top_p": 0.5}, {"top_k": 40, "top_p": 0.8}], ids=str
)
def test_a_large_vocabulary(client, rng, settings):
    row = (rng.standard_normal(9001) * 4).astype(BFLOAT16)
    tokens = draw(client, row, 400, temperature=1, **settings)
    assert_drawn_from(tokens, token_probabilities(row, **settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 50},
        {"top_p": 0.3},
        {"top_p": 0.04},
        {"min_p": 0.05},
        {"top_k": 900, "top_p": 0.8},
    ],
    ids=str,
)
def test_few_long_rows_draw_what_they_draw_among_many(client, rng, settings):
    # On Hopper, few rows get a cluster each, whose size follows their number.
    row = (rng.standard_normal(50_257) * 2).astype(BFLOAT16)
    among_many = draw(client, row, 140, temperature=1, seed=3, **settings)
    assert token_probabilities(row, **settings)[among_many].all()
    for rows in (1, 13, 40):
        tokens = draw(client, row, rows, temperature=1, seed=3, **settings)
        assert tokens.tolist() == among_many[:rows].tolist()


@pytest.mark.parametrize("settings", [{"top_k": 3}, {"top_p": 0.25}], ids=str)
def test_among_equals_the_first_are_kept(client, settings):
    row = np.float32([0.0, -0.0] * 5)
    assert set(draw(client, row, 200, temperature=1, **settings)) == {0, 1, 2}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize("center", [-3, 0, 40])
@pytest.mark.parametrize("rows", [3, 70])
def test_the_cut_off_is_exact_in_a_long_row(client, rng, dtype, center, rows):
    row = (center + rng.standard_normal(30_011) / 2).astype(dtype)
    order = np.argsort(-row.astype(np.float64), kind="stable")
    place_of = np.argsort(order)
    free = draw(client, row, rows, temperature=1, seed=5)
    places = place_of[free]
    assert places.all()

    # Top-p keeps the free draw exactly if it is in the nucleus.
    shares = token_probabilities(row)[order]
    midpoints = np.cumsum(shares) - shares / 2
    kept = draw(client, row, rows, temperature=1, seed=5, top_p=midpoints[places])
    assert kept.tolist() == free.tolist()
    cut = draw(client, row, rows, temperature=1, seed=5, top_p=midpoints[places - 1])
    assert (place_of[cut] < places).all()

    # Top-k draws as if the others were masked. These cut-offs pass on each side of a likely winner.
    for top_k in (places + 1, places):
        masked = np.where(place_of < top_k[:, None], row, -np.inf).astype(dtype)
        tokens = draw(client, row, rows, temperature=1, seed=5, top_k=top_k)
        assert tokens.tolist() == sample(client, masked, temperature=1, seed=5).tolist()


@pytest.mark.parametrize("top_p", [0.9, 0.5, 0.05, 0.002])
def test_a_small_nucleus_of_a_flat_row(client, rng, top_p):
    row = (rng.standard_normal(2000) / 4).astype(BFLOAT16)
    tokens = draw(client, row, 3000, temperature=1, top_p=top_p, seed=2)
    assert_drawn_from(tokens, token_probabilities(row, top_p=top_p))


def test_a_small_nucleus_of_equal_logits(client):
    tokens = draw(client, np.zeros(3000, BFLOAT16), 500, temperature=1, top_p=0.0035, seed=2)
    assert set(tokens) == set(range(11))


def report(client, logits, top_count, entries=None, **settings):
    """`entries` are the offsets, tokens, bias, factor and penalty."""
    graph = kw.Graph(np.float32)
    names = ["logits", "offsets", "entry_tokens", "bias", "factor", "penalty"]
    arrays = dict(zip(names, [logits, *(entries or [])], strict=False))
    tensors = {name: graph.input_like(name, array) for name, array in arrays.items()}
    if entries:
        settings["entries"] = tensors.pop("offsets"), tensors.pop("entry_tokens")
    results = graph.sample_with_logprobs(top_count=top_count, **tensors, **settings)
    outputs = ["tokens", "logprobs", "top_tokens", "top_logprobs"]
    for name, result in zip(outputs, results, strict=True):
        graph.output(name, result)
    values = client.compile(graph)(arrays)
    return [values[name] for name in outputs]


def random_entries(rng, logits, counts):
    """And the logits that they make."""
    tokens = np.concatenate([rng.permutation(logits.shape[1])[:count] for count in counts])
    bias, factor, penalty = np.float32(rng.uniform([-4, 0.5, -1], [4, 2, 1], (tokens.size, 3)).T)
    bias[::7] = -np.inf
    at = np.repeat(np.arange(len(counts)), counts), tokens
    adjusted = logits.astype(np.float32)
    x = adjusted[at] + bias
    adjusted[at] = np.where(x < 0, x * factor, x / factor) - penalty
    return [np.cumsum([0, *counts]), tokens, bias, factor, penalty], adjusted


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(
    "shape",
    [(5, 41), pytest.param((4, 30_011), marks=pytest.mark.sanitize), (68, 25_000), (2, 600_000)],
    ids=str,
)
def test_entries_change_the_draw_but_not_the_logprobs(client, rng, dtype, shape):
    rows, vocabulary = shape
    logits = (rng.standard_normal(shape) * 2).astype(dtype)
    counts = np.resize([30, vocabulary, 0, vocabulary // 20], rows)
    entries, adjusted = random_entries(rng, logits, counts)
    exact = np.log([token_probabilities(row) for row in logits])
    top = np.argsort(-logits.astype(np.float64), kind="stable")[:, :20]

    for chosen in ({}, {"top_p": 0.6}, {"top_k": 30, "top_p": 0.9}, {"temperature": 0.0}):
        settings = {"temperature": 1.0, "seed": 4} | chosen
        tokens, logprobs, top_tokens, top_logprobs = report(client, logits, 20, entries, **settings)
        assert tokens.tolist() == sample(client, adjusted, **settings).tolist()
        assert top_tokens.tolist() == top.tolist()
        np.testing.assert_allclose(logprobs, exact[np.arange(rows), tokens], rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(
            top_logprobs, np.take_along_axis(exact, top, 1), rtol=1e-6, atol=1e-6
        )


@pytest.mark.sanitize
@pytest.mark.parametrize("top_count", [1, 512])
def test_the_top_tokens_of_equal_and_masked_logits_keep_their_order(client, top_count):
    logits = np.zeros((2, 30_000), BFLOAT16)
    logits[1, :-1] = -np.inf
    _, _, top_tokens, top_logprobs = report(client, logits, top_count, temperature=1.0)
    assert top_tokens.tolist() == [[*range(top_count)], [29_999, *range(top_count - 1)]]
    np.testing.assert_allclose(top_logprobs[0], -np.log(30_000), rtol=1e-6)
    assert top_logprobs[1].tolist() == [0, *[-np.inf] * (top_count - 1)]


def test_logprobs_do_not_depend_on_the_other_rows(client, rng):
    logits = (rng.standard_normal((70, 25_000)) * 3).astype(BFLOAT16)
    among_many = report(client, logits, 5, temperature=1.0, seed=1)
    for rows in (1, 40):
        alone = report(client, logits[:rows], 5, temperature=1.0, seed=1)
        assert [x.tolist() for x in alone] == [x[:rows].tolist() for x in among_many]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("offsets", "tokens"),
    [
        ([0, 1, 2], [3, 10]),
        ([0, 1, 2], [-1, 3]),
        ([0, 2, 1], [3, 4]),
        ([0, 1, 3], [3, 4]),
        ([0, 11, 11], [3] * 11),
    ],
    ids=str,
)
def test_an_entry_out_of_range_fails_the_call(client, offsets, tokens):
    entries = [np.int32(offsets), np.int32(tokens), np.float32([1])]
    with pytest.raises(kw.Error) as error:
        report(client, np.zeros((2, 10), np.float32), 1, entries)
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_draw_does_not_depend_on_the_layout_or_type_of_equal_logits(client, rng):
    logits = rng.integers(-6, 6, (5, 300)).astype(np.float32)
    settings = {"temperature": 2, "top_k": 40, "top_p": 0.9, "seed": 1}
    expected = sample(client, logits, **settings).tolist()
    others = [logits.astype(dtype) for dtype in (np.float16, BFLOAT16, E4M3, np.float64)]
    for other in [*others, client.upload(logits.T.copy()).view((5, 300), (1, 5), 0)]:
        assert sample(client, other, **settings).tolist() == expected


def test_a_min_p_of_1_keeps_all_the_likeliest(client):
    row = np.float32([2, 1.999, 2, 0])
    assert set(draw(client, row, 200, temperature=1, min_p=1)) == {0, 2}


def test_with_one_seed_a_draw_depends_on_seed_offset_and_row(client):
    def tokens(rows=50, **settings):
        return draw(client, np.zeros(1000, np.float32), rows, temperature=1, **settings).tolist()

    first = tokens(seed=1, offset=2)
    assert tokens(seed=1, offset=2) == first
    assert tokens(10, seed=1, offset=2) == first[:10]
    assert tokens(seed=1, offset=[2] * 50) == first
    for other in (
        tokens(seed=2, offset=2),
        tokens(seed=1, offset=3),
        tokens(seed=1 + 2**32, offset=2),
    ):
        assert np.equal(other, first).sum() < 3


def test_a_row_with_its_own_seed_draws_the_same_wherever_it_stands(client):
    def tokens(seeds, offsets):
        row = np.zeros(1000, np.float32)
        return draw(client, row, len(seeds), temperature=1, seed=seeds, offset=offsets).tolist()

    seeds, offsets = [42, 42, 7, 42, 7], [0, 0, 0, 1, 0]
    alone = [tokens([seed], [offset])[0] for seed, offset in zip(seeds, offsets, strict=True)]
    assert tokens(seeds, offsets) == alone
    assert len(set(alone)) == 3


def test_rows_with_their_own_seeds_follow_the_distribution(client, rng):
    row = (rng.standard_normal(41) * 2).astype(np.float32)
    tokens = draw(client, row, 20_000, temperature=1, seed=np.arange(20_000))
    assert_drawn_from(tokens, token_probabilities(row, temperature=1))


def test_each_row_has_its_own_settings(client):
    row = -np.arange(20, dtype=np.float32) / 100
    settings = {"temperature": [0, 1, 1], "top_k": [0, 2, 0], "top_p": [1, 1, 0.2]}
    tokens = draw(client, row, 300, **{name: values * 100 for name, values in settings.items()})
    assert [set(tokens[i::3]) for i in range(3)] == [{0}, {0, 1}, {0, 1, 2, 3}]


def test_logits_that_are_not_finite_give_the_argmax(client):
    logits = np.float32([[0, np.inf, 1], [0, 1, np.nan], [-np.inf] * 3])
    assert sample(client, logits, temperature=1, top_p=0.9).tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("temperature", np.inf),
        ("top_k", -1),
        ("top_p", -0.1),
        ("top_p", 1.5),
        ("top_p", np.nan),
        ("min_p", -0.1),
        ("min_p", 1.5),
        ("min_p", np.nan),
    ],
)
def test_a_bad_setting_fails_the_call_and_names_the_row(client, name, value):
    with pytest.raises(kw.Error, match="sampling parameter of row 1") as error:
        sample(client, np.zeros((3, 10), np.float32), **{name: [1, value, 1]})
    assert error.value.code == grpc.StatusCode.INVALID_ARGUMENT
