"""What kernelwire.torch.compile and the back end for torch.compile promise, on small modules."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernelwire as kw
import kernelwire.torch
from kernelwire import onnx_backend
from kernelwire.torch._weights import WeightWatch


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 256)
        self.register_buffer("shift", torch.randn(256))

    def forward(self, x, extra, scale=2, *, unused=None):
        y = self.linear(x * extra["gain"]) * scale + self.shift
        return {"scores": y, "rest": (y.argmax(-1), None, x.shape[0], y.sum())}


class Function(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def arguments(rows):
    return torch.randn(rows, 8), {"gain": torch.randn(rows, 8)}


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def shared(launcher):
    """A module, and the same on the server. Its example has one row, and one tensor twice."""
    module, x = Scorer().eval(), torch.randn(1, 8)
    shapes = {"x": {0: torch.export.Dim("rows", max=100)}, "extra": {"gain": {0: "rows"}}}
    client = launcher.shared()[1]
    with kernelwire.torch.compile(module, (x, {"gain": x}), None, shapes, client=client) as remote:
        yield module, remote


def test_a_call_has_the_modules_arguments_and_result(shared):
    module, remote = shared
    for rows in (1, 5):
        x, extra = arguments(rows)
        assert_close(remote(x, extra), module(x, extra))
        assert_close(remote(unused=None, scale=2, extra=extra, x=x), module(x, extra))
    assert "linear" in remote.explain(rows=5).format(all=True)


def test_a_call_that_is_unlike_the_example_is_refused(shared):
    _, remote = shared
    x, extra = arguments(2)
    for reason, call in {
        "scale is 3, but was 2": (x, extra, 3),
        r"extra\['gain'\] is absent, but was a tensor": (x, {}),
        "expected float32": (x.double(), extra),
        r"\[2, 7\]; expected \[rows, 8\]. Axis 1 .* dynamic_shapes": (x[:, :7], extra),
        r"\[3, 8\]; expected \[rows, 8\]": (x, arguments(3)[1]),
        "rows is 101, above its maximum of 100": arguments(101),
    }.items():
        with pytest.raises(kw.Error, match=reason):
            remote(*call)


def test_gradients_are_refused(shared):
    _, remote = shared
    x, extra = arguments(2)
    with torch.enable_grad():
        with pytest.raises(NotImplementedError, match="no backward pass"):
            remote(x, extra)["scores"].sum().backward()
        with pytest.raises(kw.Error, match="x requires gradients"):
            remote(x.requires_grad_(), extra)


def test_a_saved_module_is_served(shared, start_server, tmp_path):
    module, remote = shared
    remote.save(tmp_path / "scorer")
    x, extra = arguments(3)
    with start_server(f"--model_dir={tmp_path}").connect() as client:
        outputs = client.model("scorer")(x=x, extra_gain=extra["gain"])
    assert_close(torch.tensor(outputs["scores"]), module(x, extra)["scores"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("linear.weight", lambda m: m.linear.weight[200, 3].add_(1)),
        ("linear.weight", lambda m: m.linear.weight.data.mul_(2)),
        ("linear.bias", lambda m: setattr(m.linear.bias, "data", torch.zeros(256))),
        ("linear.bias", lambda m: setattr(m.linear, "bias", None)),
        ("linear", lambda m: setattr(m, "linear", nn.Linear(8, 256))),
        ("shift", lambda m: m.load_state_dict(Scorer().state_dict())),
        ("shift", lambda m: m.shift.numpy().fill(0)),
        ("shift", lambda m: m.share_memory()),
        ("the training mode", lambda m: m.train()),
        ("linear.weight", lambda m: setattr(m.linear.weight, "data", m.linear.weight.data.T)),
        ("linear", lambda m: m.linear.register_buffer("gain", torch.ones(1))),
        ("the set of weights and submodules", lambda m: m.add_module("next", nn.ReLU())),
        ("tables.rows.0", lambda m: m.tables["rows"][0].add_(1)),
        ("tables.rows.0", lambda m: m.tables["rows"].clear()),
        ("tables.rows", lambda m: m.tables["rows"].append(torch.ones(2))),
    ],
)
def test_a_change_to_the_module_is_noticed(name, change):
    module = Scorer().eval()
    module.tables = {"rows": [torch.ones(2)]}
    module.tables["itself"] = module.tables
    module.odd = [torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(0)]
    watch = WeightWatch(module)
    assert watch.first_change() is None
    change(module)
    assert watch.first_change() == name


def test_an_unrecorded_write_to_one_element_is_noticed():
    module = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 8))
    small = WeightWatch(module[1])
    module[1].weight.data[3, 5] += 1
    assert small.first_change() == "weight"

    saved, large = WeightWatch(module), WeightWatch(module)
    module[0].weight.data[3000].neg_()
    assert saved.first_change(reads_all=True) == "0.weight"
    # A call for each 256 KiB finds it, and every later one does too.
    assert [large.first_change() for _ in range(8)][4:] == ["0.weight"] * 4


def test_a_tensor_from_outside_the_module_is_never_used_stale(client):
    gain, x = torch.ones(4), torch.ones(4)
    with kernelwire.torch.compile(Function(lambda _, x: x * gain), x, client=client) as remote:
        assert_close(remote(x), x)
        gain.add_(1)
        with pytest.raises(kw.Error, match="changed after"):
            remote(x)


def test_tied_weights_are_uploaded_once_and_never_used_stale(start_server, tmp_path):
    module = nn.Sequential(nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False))
    module[1].weight = module[0].weight
    ids = torch.tensor([[1, 2]])
    with start_server().connect() as client:
        remote = kernelwire.torch.compile(module, (ids,), client=client, dtype=torch.float16)
        assert client.server_info().memory.resident_bytes == 4096 * 64 * 2
        module[0].weight.zero_()
        for use in (lambda: remote(ids), lambda: remote.save(tmp_path / "tied")):
            with pytest.raises(kw.Error, match=r"0\.weight changed after"):
                use()


def test_an_exported_program_keeps_the_branches_that_it_traced(client):
    module = Function(lambda _, x: x + 1 if x.shape[0] % 2 == 0 and x.shape[0] > 5 else x)
    shapes = {"args": ({0: torch.export.Dim.AUTO},)}
    program = torch.export.export(module, (torch.ones(8),), dynamic_shapes=shapes)
    remote = kernelwire.torch.compile(program, client=client)
    assert_close(remote(torch.ones(10)), torch.full([10], 2.0))
    for size in (4, 7):
        with pytest.raises(kw.Error, match="was traced for"):
            remote(torch.ones(size))


@pytest.mark.parametrize(
    ("condition", "same", "other"),
    [
        (lambda x: x.shape[1] % 2, (3, 9), (2, 8)),
        (lambda x: x.shape[1] // 8 != 1, (3, 20), (2, 8)),
        (lambda x: x.numel() != x.shape[1], (3, 9), (1, 7)),
    ],
)
def test_a_call_that_would_take_the_other_branch_is_refused(client, condition, same, other):
    module, shapes = Function(lambda _, x: x * (2 if condition(x) else 3)), [({0: "m", 1: "n"},)]
    with kernelwire.torch.compile(module, torch.ones(2, 7), None, shapes, client=client) as remote:
        assert_close(remote(torch.ones(same)), module(torch.ones(same)))
        with pytest.raises(kw.Error, match="was traced for"):
            remote(torch.ones(other))


@torch.library.custom_op("example::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


def test_every_missing_op_is_named_with_its_place(client):
    steps = [lambda _, x: x.tan(), lambda _, x: twice(x), lambda _, x: x.asin()]
    module = nn.Sequential(*map(Function, steps))
    with pytest.raises(kw.Error, match=r'(?s)"0/.*Tan.*"1/.*example\.twice.*"2/.*Asin') as refusal:
        kernelwire.torch.compile(module, (torch.ones(2),), client=client)
    assert len(refusal.value.faults) == 3
    with pytest.raises(kw.Error, match=r'(?s)"module/0/tan.*"module/1/twice.*"module/2/asin'):
        torch.compile(module, backend="kernelwire", options={"client": client})(torch.ones(2))


def test_ops_that_pytorch_can_spell_in_simpler_ones_run(client):
    turns = torch.polar(torch.ones(100, 4), torch.randn(100, 4))

    def idioms(self, x):
        q = x.unflatten(-1, (2, 8))
        pairs = torch.view_as_complex(q.unflatten(-1, (4, 2)))
        k = torch.view_as_real(pairs * turns[: x.shape[1]].view(-1, 1, 4)).flatten(-2)
        probabilities = (torch.einsum("bihd,bjhd->bhij", q, k) / 3).softmax(-1)
        return [
            torch.einsum("bhij,bjhd->bihd", probabilities, q),
            nn.functional.mish(x).logsumexp(1),
            nn.functional.pad(x.roll(1, 1), (2, 3), "reflect"),
            self.patches(x.reshape(-1, 1, 2, 2, 4)),
        ]

    module = Function(idioms, patches=nn.Conv3d(1, 3, 2, 2, bias=False)).eval()
    x, shapes = torch.randn(2, 7, 16), [({0: "batch", 1: "length"},)]
    with kernelwire.torch.compile(module, x, None, shapes, client=client) as remote:
        for x in (torch.randn(1, 5, 16), torch.randn(3, 12, 16)):
            assert_close(remote(x), module(x))
        assert "recognized: attention" in remote.explain(batch=2).format(all=True)


def test_attention_in_einsums_can_be_saved(client, tmp_path):
    def attend(_, x):
        q, k, v = x.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        probabilities = torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1)
        return torch.einsum("bhij,bhjd->bihd", probabilities, v).flatten(2)

    x, shapes = torch.randn(2, 5, 192), [({0: "batch", 1: "length"},)]
    with kernelwire.torch.compile(Function(attend), x, None, shapes, client=client) as remote:
        remote.save(tmp_path / "attend", batch_dim="batch")
    assert (tmp_path / "attend/model.json").is_file()


def test_a_negative_index_fails_where_it_does_in_pytorch(client):
    def lookups(self, a, b, c, d):
        table = self.table.weight
        return self.table(a), table.index_select(0, b), table.gather(0, c[None]), table[d]

    module = Function(lookups, table=nn.Embedding(200, 2)).eval()
    good, negative = torch.tensor([1, 2]), torch.tensor([1, -100])
    with kernelwire.torch.compile(module, [good] * 4, client=client) as remote:
        assert_close(remote(good, good, good, negative), module(good, good, good, negative))
        for place in range(3):
            with pytest.raises(kw.Error, match="-100"):
                remote(*(negative if i == place else good for i in range(4)))


def test_a_module_that_updates_itself_is_refused(client):
    with pytest.raises(kw.Error, match=r"writes to running_mean.*eval\(\)"):
        kernelwire.torch.compile(nn.BatchNorm1d(3), (torch.randn(4, 3),), client=client)


def test_a_mistaken_example_is_explained(client):
    module, x = Function(lambda _, x: x + 1 if x.shape[0] > 1 else x), torch.ones(1)
    for reason, example in {
        "pass it as kwargs": [{"x": x}],
        "no call of the module.*'x'": [(), {"x": x}],
        r"dynamic_shapes has \['x'\]": [x, None, {"x": {0: "rows"}}],
        "rows is 1 in the example": [x, None, [({0: "rows"},)]],
    }.items():
        with pytest.raises(kw.Error, match=reason):
            kernelwire.torch.compile(module, *example, client=client)


def test_dynamic_shapes_go_by_keyword_and_may_omit_arguments(client):
    class Open(nn.Module):
        def forward(self, x, fixed, y, **rest):
            return x.sum() + fixed[0] + y.sum() + rest["z"] * rest["scale"]

    def call(m, n):
        z, y, x = torch.randn(m, 3), torch.randn(2, n), torch.randn(m)
        return {"scale": 2, "z": z, "y": y, "fixed": [torch.randn(3)], "x": x}

    module, shapes = Open(), {"y": {1: "n"}, "z": {0: "m"}, "x": {0: "m"}}
    with kernelwire.torch.compile(module, (), call(4, 5), shapes, client=client) as remote:
        other = call(6, 7)
        assert_close(remote(**other), module(**other))
        assert remote.explain(m=6, n=7).kernels


def test_attention_of_any_rank_broadcasts_as_in_pytorch(client):
    attend = nn.functional.scaled_dot_product_attention

    def attentions(_, q, k, mask):
        return [
            attend(q[0, 0], k[0, 0], k[0, 1], mask[0, 0]),
            attend(q[:, 0], k[:, 0], k[:, 1], mask[:, 0]),
            attend(q[:, 0], k[0, 0], k[0, 1], is_causal=True),
            attend(q[0], k[0, :2], k[0, 2:], mask[0], enable_gqa=True),
            attend(q, k, k, mask[0, 0], enable_gqa=True),
            attend(q, k[:, :1], k[:, 1:2], mask),
            attend(q[:, :1], k, k[:1, :1]),
            attend(q[:1], k[:, :1], k, scale=0.1),
            attend(q.unflatten(1, (2, 2)), k[:, None, :2], k[:, None, 2:], mask[:, None]),
        ]

    def call(batch, length):
        q, k = torch.randn(batch, 4, 5, 8), torch.randn(batch, 4, length, 8)
        return q, k, torch.rand(batch, 1, 5, length) > 0.5

    module = Function(attentions).eval()
    shapes = [({0: "batch"}, {0: "batch", 2: "length"}, {0: "batch", 3: "length"})]
    with kernelwire.torch.compile(module, call(3, 7), None, shapes, client=client) as remote:
        for each in (call(1, 2), call(5, 9)):
            assert_close(remote(*each), module(*each))
        assert not any("softmax" in kernel for kernel in remote.explain(batch=2).kernels)


def test_dropout_in_attention_is_refused(client):
    module = Function(lambda _, x: nn.functional.scaled_dot_product_attention(x, x, x, None, 0.5))
    with pytest.raises(kw.Error, match="Dropout"):
        kernelwire.torch.compile(module, torch.ones(1, 2, 3, 8), client=client)


def test_torch_compile_runs_the_layers_that_pytorch_fuses(client):
    def layers(self, x, padding, hidden):
        return [
            self.post(x, src_key_padding_mask=padding),
            self.pre(x, hidden, padding),
            self.attention(x, x, x, padding),
            self.attention(x, x, x, attn_mask=hidden, average_attn_weights=False),
            self.attention(x, x, x, need_weights=False),
        ]

    module = Function(
        layers,
        post=nn.TransformerEncoderLayer(16, 2, 24, batch_first=True),
        pre=nn.TransformerEncoderLayer(16, 2, 24, 0, "gelu", batch_first=True, norm_first=True),
        attention=nn.MultiheadAttention(16, 2, batch_first=True),
    ).eval()
    for weight in module.parameters():
        weight.add_(torch.randn_like(weight) / 10)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    call = torch.randn(3, 5, 16), padding, torch.ones(5, 5, dtype=torch.bool).triu(1)
    remote = torch.compile(module, backend="kernelwire", options={"client": client})
    assert_close(remote(*call), module(*call))


def test_interpolation_with_aligned_corners_is_pytorchs(client):
    module, x = nn.Upsample(None, 1.5, "bilinear", True), torch.randn(1, 2, 5, 7)
    program = torch.onnx.export(module.eval(), (x,), verbose=False)
    (y,) = onnx_backend.run_model(program, [x], client=client)
    assert_close(torch.tensor(y), module(x))


def test_splits_are_pytorchs(client):
    def splits(_, x):
        even = *x.split(3, -1), *x.chunk(2, 1), *x.unsafe_chunk(3, 1), *x.split(9, 1)
        return *even, *x.split([1, x.shape[0] - 1])

    module, shapes = Function(splits).eval(), [({0: "rows"},)]
    with kernelwire.torch.compile(module, torch.randn(4, 8), None, shapes, client=client) as remote:
        x = torch.randn(6, 8)
        assert_close(remote(x), module(x))


def test_torch_compile_follows_sizes_weights_and_modules(start_server):
    first, second = Scorer().eval(), Scorer().eval()
    with start_server().connect() as client:
        options = {"backend": "kernelwire", "dynamic": True, "options": {"client": client}}

        def check(module, rows, *scale):
            call = *arguments(rows), *scale
            assert_close(torch.compile(module, **options)(*call), module(*call))
            gc.collect()
            return client.server_info().memory.resident_bytes

        assert check(first, 3, 0.5) == check(first, 6, 0.5) > 0
        first.shift.add_(1)
        check(first, 3, 0.5)
        check(second, 3, 0.5)
        check(second, 3, 1.5)
